"""Decides whether a reply's final answer equals the gold one: as an option, one number, an expression, or a text."""

import re
from collections import Counter
from fractions import Fraction

from trl_ext.rewards import extraction
from trl_ext.rewards.extraction import MAX_ANSWER_LENGTH, marked_answer, stated_answer, strip_answer
from trl_ext.rewards.labels import labels_agree, split_label, without_note
from trl_ext.rewards.notation import normalise_notation, read_number
from trl_ext.rewards.prose import VALUE, WORD, offered_values
from trl_ext.rewards.symbolic import equivalent

_GOLD_CHOICE = re.compile(r"\(?([A-J])(?:\)(?: [^,]*)?)?")
_CHOICE = re.compile(
    r"(?i:(?:option|choice) )?\(? ?(?:([A-Ja-j])(?:$|[).:])|([A-J])(?=,? (?:as|because|since|which|not)\b| [-(]))"
    r"(?! is )((?s:.*))"
)
_SECOND_CHOICE = re.compile(
    r"\([A-J]\)|\b[A-J]\)|(?<!\S)\(?[a-j]\)|(?<!\S)[A-Ja-j][.:] |^\W*(?:[A-Ja-j]$|[A-J] [A-J]\b|incorrect|wrong)"
    r"|(?:\b(?i:or|and|also|well as|maybe|perhaps|option|so|thus|hence|therefore)|[,/;]) ?[A-J]\b|\bor [a-j]$"
)
_CALLED_CORRECT = re.compile(
    r"(?m:^|[.!] |\b(?i:so|thus|hence|therefore|which means),? |(?<![A-J]), (?=option))"
    r"\**(?i:(?:option|choice|answer) )?[*($]{0,4}([A-J])[*)$]{0,4}"
    r" is (?:correct|right|the (?:(?:correct|right|best) )?(?:answer|option|choice|one))"
    r"(?=\**(?m:[.!]|\r?$|,? (?:because|since)\b))(?!\W{0,4}[Oo]r\b)"
)
_SEVERAL_CHOICES = re.compile(r"\(?[A-J]\)?(?:,? ?(?:and )?\(?[A-J]\)?)+")
_CORRECTION = re.compile(r"\b(?:(?:final|correct) answer|wait|wrong|mistake|actually)\b", re.IGNORECASE)
_RETRACTION = re.compile(
    r"(?is).*\b(?:wait|no|actually|oops)\W+(?:th(?:at|is|ere)(?:['’]s| is| was)|I made) (?:wrong|incorrect|a mistake)"
)
_ASSIGNMENT = re.compile(r"((?:[a-zA-Z]|\\[a-z]+)(?:_\w|_\{\w+\})?(?:\([a-z]\))?) ?= ?([^=]+)")
_WORKING = re.compile(
    r"^(?:\([^()]*\)|,(?=\d{3})|(?!\([^()]*\))[^,;])*(?<![<>!])(?<!\\not)= ?(?![a-z]$| )|(?<=\d) ?= ?[a-z]$"
)
"""What leads up to a result, or names it. It never reaches across the items of a list, which would be guesses."""
_RATIO = re.compile(r"(?!\d\d?:[0-5]\d(?::[0-5]\d)?$)[1-9]\d*(?: ?: ?[1-9]\d*)+")  # but not a time of day


def is_correct_reply(reply: str, parts: list[str], question: str) -> bool:
    """`parts` are those of the gold answer. A reply must give them all, unless they are forms of one answer."""
    reply = reply[retraction.end() :] if (retraction := _RETRACTION.match(reply)) else reply
    gold, (answer, is_marked) = ", ".join(parts), _final_answer(reply)
    if re.search(r"\\[fsp]|/", gold):  # an exact form, to which a reply may add a rounded one
        answer = re.sub(r"(?<=[\w}]) ?(?:\\approx|≈) ?-?[\d.]+$", "", answer)
    gold, answer = (normalise_notation(text) if len(text) <= MAX_ANSWER_LENGTH else "" for text in (gold, answer))
    if option := _GOLD_CHOICE.fullmatch(gold):
        numbers = {tuple(re.findall(r"\d+", text)) for text in (gold, answer if is_marked else "")} - {()}
        return _chosen_letters(reply, answer, is_marked) == {option[1]} and len(numbers) < 2  # B) 13 is not B) 12
    if _SEVERAL_CHOICES.fullmatch(gold) and _SEVERAL_CHOICES.fullmatch(answer):
        return re.findall("[A-J]", gold) == re.findall("[A-J]", answer)
    if _same_text(gold, answer):
        return True
    gold = re.sub(r"(?<=\d) or (?=-?\d)", ", ", without_note(gold))
    if ", " in gold and "=" not in gold:  # the roots of an equation
        answer = re.sub(r"(?<=[a-z])_\{\d\}(?= ?=)", "", answer).replace(" and ", ", ")
    given = ", ".join(offered_values(answer, is_marked))
    if not gold or _is_unsolved(gold, given, is_marked, question):
        return False
    if len(parts) > 1 and re.fullmatch(r"\[[^][]*\]|\([^()]*\)", given):  # within brackets, the order counts
        gold = given[0] + gold + given[-1]
    return _equal(gold, given) or (len(parts) > 1 and all(_equal(normalise_notation(part), given) for part in parts))


def _final_answer(reply: str) -> tuple[str, bool]:
    """The answer, and whether the reply marks or states it. If not, it is the last sentence that holds a value."""
    marked, rest = marked_answer(reply), extraction.text_after_marks(reply)
    corrected = stated_answer(rest) if _CORRECTION.search(rest) else None
    if corrected and not WORD.search(re.split(r"\d", normalise_notation(corrected).removeprefix("actually "))[0]):
        return strip_answer(corrected), True
    if second_guess := re.match(r"[\\\])$*,( ]*+(or [^\d\n]*+\d.*)", rest):
        return f"{marked} {second_guess[1]}", True
    for answer in (extraction.json_answer(marked or reply), marked, stated_answer(reply)):
        if answer is not None:
            return strip_answer(answer), True
    sentences = extraction.SENTENCE_END.split(re.sub(r"<<[^<>]*>>|(?<=\n)[-*•] ", "", reply))  # GSM8K's sums; bullets
    return strip_answer(next(filter(VALUE.search, reversed(sentences)), reply)), False


def _chosen_letters(reply: str, answer: str, is_marked: bool) -> set[str | None]:
    """The options that a reply gives as its answer or calls correct. None stands for an unclear answer."""
    called_correct: set[str | None] = set() if marked_answer(reply) else set(_CALLED_CORRECT.findall(reply))
    if called_correct and not is_marked:
        return called_correct
    choice = _CHOICE.fullmatch(answer if is_marked else normalise_notation(reply[:MAX_ANSWER_LENGTH]))
    is_clear = choice and not _SECOND_CHOICE.search(choice[3])
    return called_correct | {(choice[1] or choice[2]).upper() if choice and is_clear else None}


def _is_unsolved(gold: str, given: str, is_marked: bool, question: str) -> bool:
    """Whether an answer stops at a division, or repeats a part of the question in place of the gold numbers."""
    is_quoted = _unformatted(given) in _unformatted(question)
    if is_quoted and "=" in given and not _ASSIGNMENT.fullmatch(given):
        return True
    if not is_quoted and (", " in gold or re.fullmatch(r"-?\d*\.\d+", gold)):
        return False  # roots, and the fraction for a decimal, are often made of the question's numbers
    given = _WORKING.sub("", given)
    wanted, numbers, asked = (
        " " + " ".join(re.findall(r"\d*\.?\d+", re.sub(r"(?<=\d),(?=\d{3}\b)|(?:\.|(?<=\.\d))0+\b", "", text))) + " "
        for text in (split_label(gold)[0], split_label(given)[0], question)
    )
    is_division = not is_marked and re.search(r"\d ?/ ?\d", given) and wanted.strip().isdigit()
    return bool(is_division or (numbers.strip() and not wanted.endswith(numbers) and numbers in asked))


def _unformatted(text: str) -> str:
    return re.sub(r"\\[dt]?frac|[\s{}$]", "", text.replace("}{", "/"))


def _same_text(gold: str, given: str) -> bool:
    """Spaces count only between words or between numbers, and case only if there are no words."""
    gold, given = (re.sub(r"(?<!\w) | (?!\w)|(?<=\d) (?=\D)", "", text.strip('"“”')) for text in (gold, given))
    has_words = re.search(r"(?i)(?<![\\a-z])[a-z]{3}|^no$|[ap]\.m", gold)
    return bool(gold) and (gold.casefold() == given.casefold() if has_words else gold == given)


def _equal(gold: str, given: str) -> bool:
    """Several guesses at one value are right only if all are forms of it."""
    if ", " in given and not re.search(r"[][()]", given) and not re.search(r",(?!\d{3})|\\pm", gold):
        return all(_equal(gold, guess) for guess in given.split(", "))
    (gold, gold_label), (given, label) = split_label(gold), split_label(given)
    assignment = _ASSIGNMENT.fullmatch(gold)
    wanted, result = assignment[2] if assignment else gold, _WORKING.sub("", given)
    if not labels_agree(gold_label, label):
        return False
    if assignment and "=" in given and assignment[1] not in re.split(" ?= ?", given):  # another left side
        return read_number(wanted) is None and equivalent(gold, given)
    if (number := read_number(wanted)) is not None:
        value = read_number(result)
        scale = Fraction(100) ** (result.endswith("%") - wanted.endswith("%"))  # 50% is 50 or 0.5
        return value == number * scale or (value == number and (scale <= 1 or abs(number) >= 1))  # 0.5% is not 0.5
    if _RATIO.fullmatch(wanted) and _RATIO.fullmatch(result) and wanted.count(":") == result.count(":"):
        return len({Fraction(int(a), int(b)) for a, b in zip(wanted.split(":"), result.split(":"), strict=True)}) == 1
    if None not in (listed := _listed_numbers(wanted)) and "\\pm" not in result and listed != _listed_numbers(result):
        return False
    pair = (gold, given) if "=" in gold and "=" in given else (wanted, result)
    return _same_text(wanted, result) or equivalent(*pair)


def _listed_numbers(text: str) -> Counter[Fraction | None]:
    """The items of a list, a set, a tuple or an interval. None stands for an item that is no plain number."""
    items = re.sub(r"[][()]|\\[{}]|[a-z] ?=", "", text).split(",")
    return Counter(read_number(item.strip()) for item in items)
