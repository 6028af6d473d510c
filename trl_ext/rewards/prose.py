"""Finds the values that a sentence gives, each as a whole expression: the 7 of 3/7 is no answer."""

import re
from typing import NamedTuple

from trl_ext.rewards.extraction import LONGEST_ANSWER
from trl_ext.rewards.notation import normalised, without_fonts

_FUNCTION = r"(?:(?:arc)?(?:sin|cos|tan)|log|ln|exp|sqrt|pi)\b"
_SHORT_UNIT = r"(?:[ckm]m|[km]g|m[lL]|ft|in|yd|mi|oz|lbs?|hrs?|min|sec|mph|st|nd|rd|th)\b"
_PRODUCT = rf"(?<=\d)(?!{_SHORT_UNIT})[a-zA-Z]{{2,3}}\b"  # the letters of 2ab, but not those of 2kg
_WORD = "|".join(
    [
        rf"(?<![\\a-zA-Z])(?<!\\begin\{{)(?<!\\end\{{)(?!{_PRODUCT}|{_FUNCTION})[a-zA-Z]{{2,}}",
        r"[\u0400-\u04ff\u3040-\ud7ff]+",  # Cyrillic, Japanese, Chinese and Korean
        r"(?:(?<=[\d}] )[mgshlLNJKVW]|(?<=\d)[mgsL])\b(?! ?[-+*=\\_]|\(| [b-z]\b)",  # a unit of one letter
        r"(?<![^\s'’])(?<![-+*/=] )[aIs](?= [a-zA-Z\d])",  # "a", "I", and the end of "it's"
    ]
)
_UNIT_TAIL = r"(?:/[a-zA-Z]+|\^\{?-?\d\}?|-(?=\w))*"  # as in km/h and cm^2
_PUNCTUATION = r"[.:;!](?!\S)|(?<!\d)!|[\n?\"“”`|—。]"
_PROSE = re.compile(rf"((?:{_WORD}){_UNIT_TAIL}|{_PUNCTUATION})")
_IN_WORDS = (
    (r"<<[^<>]*>>|</?\w+>|(?m:^ ?[-*•] )", ""),  # GSM8K's calculator notes, tags and bullets
    (r"(?<=\d) (?:out of|over|divided by) (?=\d)", "/"),
    (r"(?<=\d) times (?=\d)", "*"),
    (r"(?<=\d) plus (?=\d)", "+"),
    (r"\b(?:minus|negative) (?=\d)", "-"),
    (r"\bsquare root of (\d+)", r"\\sqrt{\1}"),
    (r"(?<=\d) squared\b", "^2"),
    (r"(?<=\d) and a half\b", ".5"),
    (r"(?<=\d) (thousand|million|billion)\b", r"\\\1"),  # part of the number, and not a word
)
_VALUE = re.compile(r"\d|\\pi|\\infty")
_HEDGE = re.compile(r"\W*(?:and|(?:\w+\W+){0,2}(?:or|maybe|perhaps|possibly)(?:\W+\w+){0,4}|或者?)\W*", re.IGNORECASE)
_DOUBT = re.compile(r"\b(?:or|could|might|maybe|perhaps|possibly|alternatively)\b", re.IGNORECASE)
_DENIAL = re.compile(r"(?:\bnot|n['’]t|\bnever|\b(?:more|less|greater|fewer) than)(?: be| equal to)?\W*$")
_BOUND = re.compile(
    r"^(?:at (?:most|least)|up to|over|under|above|below)\b"
    r"|\d(?: \w+)?,? \(?(?:at (?:most|least)|or (?:more|less|fewer|greater|higher|lower|above|below))\W*\w*$",
    re.IGNORECASE,
)
_LISTED = re.compile(r"(?: +[^\s,;]+){0,2} *[,;] *")  # no more than a unit between two values
_CONCLUSION = re.compile(r"\b(?:so|therefore|thus|hence|total)\b", re.IGNORECASE)


class _Value(NamedTuple):
    before: str
    """The words since the value before it."""
    text: str


def has_words(text: str) -> bool:
    return bool(re.search(_WORD, text))


def last_values(reply: str) -> list[str]:
    """The last value of a reply that marks and states no answer, after any others that it offers in the same breath."""
    digit = re.search(r"[\d¼-¾π∞]|ip\\", reply[::-1])  # the search runs backwards, and so does `\pi`
    if not digit:
        return []
    end = len(reply) - digit.start()
    values = _values(without_fonts(normalised(reply[max(end - LONGEST_ANSWER // 2, 0) : end + 50])))
    return _offered_with(values, len(values) - 1)


def values_given(phrase: str) -> list[str]:
    """What a stated answer such as "58 apples in 3 boxes" gives. It is empty if that is unclear."""
    if _BOUND.search(phrase):
        return []
    values = _values(phrase)
    if len({value.text for value in values}) == 1 or (values and _CONCLUSION.search(values[-1].before)):
        return _offered_with(values, len(values) - 1)
    if values and not has_words(values[0].before):
        return _offered_with(values, 0)
    return []


def _offered_with(values: list[_Value], index: int) -> list[str]:
    """One value, and its neighbours as far as an "or" joins them. Nothing, if it is denied."""
    if not values or _DENIAL.search(values[index].before):
        return []
    first = last = index
    while first > 0 and _HEDGE.fullmatch(values[first].before):
        first -= 1
    while last + 1 < len(values) and _is_second_guess(values[last + 1]):
        last += 1
    return [value.text for value in values[first : last + 1]]


def _is_second_guess(value: _Value) -> bool:
    return bool(_HEDGE.fullmatch(value.before) or _LISTED.fullmatch(value.before) or _DOUBT.search(value.before))


def _values(text: str) -> list[_Value]:
    """The stretches of maths between the words."""
    for pattern, replacement in _IN_WORDS:
        text = re.sub(pattern, replacement, text)
    values, words = [], ""
    pieces = _PROSE.split(text)
    for maths, prose in zip(pieces[::2], [*pieces[1::2], ""], strict=True):
        if not _VALUE.search(maths):
            words += maths + prose
            continue
        if maths.startswith(","):
            words += ","
        clauses = maths.split(", ")
        if len(clauses) == 2 and clauses[1].strip() and "(" not in maths and has_words(words) and has_words(prose):
            maths = clauses[1]  # "if she eats 5, 14 are left"
        values.append(_Value(words, _result(maths)))
        words = " " + prose
    return values


def _result(maths: str) -> str:
    """What follows the last equals sign, without the punctuation and the brackets of the sentence around it."""
    if maths.count("=") > 1 and ", " in maths:  # "x = 2, x = 3"
        return maths.strip(" ,")
    sides = re.split(r"[-=]>|(?<![<>!])=|\\approx|\\(?:Right|right)arrow|→", maths)
    maths = [side for side in sides if _VALUE.search(side)][-1]  # "20 = x" gives 20
    maths = re.sub(r"^(?:[ ,*_:)]|- )+|[ ,*_/(-]+$", "", maths)
    if maths.count("(") + maths.count("[") != maths.count(")") + maths.count("]"):
        maths = maths.strip("()[] ")
    return maths
