"""Decides whether a reply's final answer equals the gold one mathematically."""

import re

from trl_ext.rewards.extraction import LONGEST_ANSWER, corrected_answer, json_answer, marked_answer, stated_answer, tidy
from trl_ext.rewards.notation import is_number, normalised, same_number, without_fonts, without_unit
from trl_ext.rewards.prose import has_words, last_values, values_given
from trl_ext.rewards.symbolic import equivalent

_GOLD_CHOICE = re.compile(r"\(([A-J])\)(?: [^,]*)?|([A-J])\)?|([A-J])\) [^,]*")
_CHOICE = re.compile(
    r"(?i:(?:option|choice) )?(?![AI] (?!is\b|as\b|because|since)[a-z])"  # not the words "A" and "I"
    r"(?:\(([A-Ja-j])\)|([A-Ja-j])(?:$|[).:])|([A-J])(?=,? [a-z]{2}| [-(]))(.*)"
)
_SECOND_CHOICE = re.compile(
    r"\([A-J]\)|\b[A-J]\)|(?<!\S)\(?[a-j]\)|(?<!\S)[A-Ja-j][.:] |^\W*[A-Ja-j]$"
    r"|(?:\b(?i:or|and|maybe|perhaps|option|so|thus|hence|therefore)|[,/;]) ?[A-J]\b|\bor [a-j]$"
)
_SEVERAL_CHOICES = re.compile(r"\(?[A-J]\)?(?:,? ?(?:and )?\(?[A-J]\)?)+")
# Other short runs of letters are variables, as in `2 xy` and `2mg`.
_UNIT = (
    r" ?(?:[ckmn]m|kg|m[lL]|ft|in|yd|mi|oz|lbs?|hrs?|min|sec|mph|mol|[kMG]?Hz|k[JWN]|k?Pa|[kM]?eV|st|nd|rd|th)"
    r"| (?:mg|ms|sq|day|cup|men|[a-zA-Z]|[a-zA-Z]{4,})"
)
_WITH_UNIT = re.compile(rf"[^a-zA-Z]*\d(?:{_UNIT})(?:/[a-z]+| [a-zA-Z]{{2,}})*(?:\^\{{?\d\}}?)?")
_LETTERS = re.compile(r"[a-zA-Z ]+")
_SEQUENCE = re.compile(r"\[[^][]*\]|\([^()]*\)")


def solves(reply: str, parts: list[str]) -> bool:
    """`parts` are those of the gold answer. A reply must give them all, unless they are forms of one answer."""
    given = _final_answer(reply)
    if not given:
        return False
    if all(_matches(part, given) for part in parts):
        return True
    if len(parts) == 1:
        return False
    together = ", ".join(parts)
    if sequence := _SEQUENCE.fullmatch(re.sub(r"\\left|\\right", "", given)):  # within brackets, the order counts
        together = sequence[0][0] + together + sequence[0][-1]
    return _matches(together, given)


def _final_answer(reply: str) -> str:
    corrected = corrected_answer(reply)
    if corrected and _opens_with_value(corrected):
        return tidy(corrected)
    marked = marked_answer(reply)
    for given in (json_answer(marked or reply), marked, stated_answer(reply)):
        if given is not None:
            return tidy(given)
    whole = tidy(reply)
    if re.fullmatch(r"\(?[A-J][.)] [^\n]{,200}", whole):  # an option, copied from the question
        return whole
    if len(whole) <= LONGEST_ANSWER:
        plain = without_fonts(normalised(whole))
        if "\n" not in plain and (not has_words(plain) or not re.search(r"[\d ]", plain)):  # only maths, or one word
            return whole
    return ", ".join(dict.fromkeys(last_values(reply))) or whole


def _opens_with_value(statement: str) -> bool:
    """As "12 apples" and "(C)" do, but not "in the box above"."""
    opening = re.split(r"\d", without_fonts(normalised(statement)), maxsplit=1)[0]
    opening = re.sub(r"^(?:actually|really|about|approximately) ", "", opening)
    return not has_words(opening) and bool(re.search(r"\w", statement))


def _matches(gold: str, given: str) -> bool:
    if gold == given:
        return True
    if len(gold) > LONGEST_ANSWER:
        return False
    gold, given = without_unit(normalised(gold)), without_unit(normalised(given[-LONGEST_ANSWER:]))
    plain_gold, plain = without_fonts(gold), without_fonts(given)
    if plain in (plain_gold, plain_gold.replace(", ", ","), plain_gold.removesuffix("\\%")):
        return True
    if has_words(plain_gold) and plain_gold.casefold() == plain.casefold():
        return True
    if choice := _GOLD_CHOICE.fullmatch(plain_gold):
        return _letter(plain) == (choice[1] or choice[2] or choice[3])
    if (options := _options(plain_gold)) and options == _options(plain):
        return True
    if _is_word(plain_gold) and _LETTERS.fullmatch(plain):  # as products, anagrams would be equal
        return plain.replace(" ", "") == plain_gold.replace(" ", "")
    if _WITH_UNIT.fullmatch(plain_gold) and len(amounts := values_given(plain_gold)) == 1:
        gold = plain_gold = amounts[0]
    if not has_words(plain):
        return _equal(gold if has_words(plain_gold) else plain_gold, plain)
    if not is_number(plain_gold) and has_words(plain_gold):  # such as `4:30 \text{ p.m.}`, where the words matter
        return equivalent(gold, given)
    values = values_given(plain)
    if values and all(_equal(plain_gold, value) for value in values):
        return True
    if is_number(plain_gold):
        return False
    if len(values) > 1 and _equal(plain_gold, ", ".join(values)):
        return True
    return equivalent(gold, given)  # what looked like words may be a product, such as `2ab`


def _is_word(gold: str) -> bool:
    """Small consonants alone, as in `xy` and `mgh`, are a product."""
    return bool(_LETTERS.fullmatch(gold) and has_words(gold) and re.search("[aeiouA-Z]", gold))


def _equal(gold: str, given: str) -> bool:
    same = same_number(gold, given)
    if same is not None:
        return same
    if ", " in given and not re.search(r"[][()]|\\\{", given):  # several guesses, unless all are forms of one value
        if all(_equal(gold, guess) for guess in given.split(", ")):
            return True
        if is_number(gold):
            return False
    return bool(given) and equivalent(gold, given)


def _options(answer: str) -> list[str]:
    """The letters of `AC`, `A, C` or `(A) and (C)`."""
    return re.findall("[A-J]", answer) if _SEVERAL_CHOICES.fullmatch(answer) else []


def _letter(answer: str) -> str | None:
    """The one option that an answer chooses."""
    choice = _CHOICE.match(answer)
    if not choice or _SECOND_CHOICE.search(choice[4]):
        return None
    return (choice[1] or choice[2] or choice[3]).upper()
