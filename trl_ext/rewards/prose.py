"""Finds the values that a sentence offers, each as a whole expression: the 7 of 3/7 is no answer."""

import re

from trl_ext.rewards.labels import MONTH, SCRIPT, SMALL_WORD

VALUE = re.compile(r"[\d¼-¾π∞]|\\pi|\\infty")
WORD = re.compile(
    r"(?<![\w\\{^*/+-])(?!(?:arc)?(?:sin|cos|tan|log|exp)\b|[aA]\b(?! \w))"
    rf"(?:[a-zA-Z]{{3,}}|{SMALL_WORD}|[ckm]m\b|ft\b|(?<=['’])s\b)(?:-\w+|/[a-z]+|\^\{{-?\d\}})*|{SCRIPT}+"
)
_MATHS = rf"(?:(?!{WORD.pattern}|[.:](?!\S))[^\n\"“”`—。])*+"
_MATHS_AND_WORDS = re.compile(rf"({_MATHS})((?:{WORD.pattern}| |[a-zA-Z](?=$|[.,]| [a-z]{{2}}))*+)")
_HEDGE = re.compile(r"\b(?:or|could|might|maybe|perhaps|possibly|alternatively)\b|或", re.IGNORECASE)
_TEXT_BEFORE_CONCLUSION = re.compile(r"^.*\b(?:so|therefore|thus|hence)\b(?=.*\d)", re.IGNORECASE | re.DOTALL)
_REASON = re.compile(r",? (?:since|because)\b.*|, (?:as|not)\b.*|(?<=[a-z]) \([^()]*\)$", re.DOTALL)
_LISTED_LAST = re.compile(r"\d(?: \w+){0,2}(?:[,;]|,? and| to) (?:[a-z] ?= ?)?[^\s=]*\d\S*\D*$")
_NO_ANSWER = re.compile(
    r"\?|\bor\b[^\d\\]*$|\b(?:is|was) (?:not\W*$|not (?:the|right|correct)|wrong|incorrect)"
    r"|(?:(?:\bnot|n['’]t|\bnever|\bcannot)(?: be| equal| equal to)?|(?<!need )(?<!needs )\bat least|\bat most|^up to"
    rf"|(?<!\\)\b(?:than|over|under|above|below|twice|times|plus|sqrt|(?:root|half|third|square) of|divided by|{MONTH})"
    r"|分之) ?[-\\\d]\S*\D*$"
)


def offered_values(sentence: str, is_marked: bool) -> list[str]:
    """The values that a sentence offers as its answer, each with the words that follow it.

    A marked answer, a hedge or a list offers all of its values, apart from its working. Any other sentence offers
    its last. A question, a denial or a bound offers none.
    """
    is_hedged = bool(_HEDGE.search(sentence))
    if not is_hedged:
        claim = _TEXT_BEFORE_CONCLUSION.sub("", sentence)
        sentence = _REASON.sub("", claim) if is_marked else claim
    if _NO_ANSWER.search(sentence):
        return []
    if not WORD.search(sentence):
        return [sentence.strip(' ,*`"')]
    stretches = _MATHS_AND_WORDS.findall(re.sub(r" \(([a-zA-Z][a-zA-Z /]*)\)", r" \1", sentence).replace(" or ", ": "))
    values = [(maths + words).strip(" ,;") for maths, words in stretches if VALUE.search(maths)]
    offers_all = is_hedged or _LISTED_LAST.search(sentence) or (is_marked and "=" not in "".join(values[-1:]))
    return values if offers_all else values[-1:]
