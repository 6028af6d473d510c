"""Tells an amount from its label, as in `14 cm` and `37 (marbles)`, and compares labels."""

import re

SMALL_WORD = r"(?i:an?|as|at|be|by|do|he|if|in|is|it|my|no|of|on|or|so|to|up|we|and|are|for|per|the|was)\b"
SCRIPT = r"[\u0400-\u04ff\u3040-\ud7ff]"  # Cyrillic, Japanese, Chinese and Korean
MONTH = r"(?:Jan(?:uary)?|Feb(?:ruary)?|March|April|May|June|July|August|(?:Septem|Octo|Novem|Decem)ber)"
_UNIT = r"(?:[ckmnμ]m|kg|m[lL]|ft|in|yd|mi|oz|lbs?|hrs?|min|sec|mph|rpm|mol|[kMG]?Hz|k[JWN]|k?Pa|[kM]?eV|st|nd|rd|th)\b"
_SPACED_UNIT = r"(?:m|mg|ms|sq|(?<=[\d}] )[gshlLNJKVW]|\\Omega|\\mu ?[a-zA-Z])\b(?! [a-ln-z]\b)"
# Other short runs of letters are variables, as in `2 xy`, `2 mgh` and `2mg`.
_NOUN = r"[a-zA-Z]{4}|(?!abc|log|sin|cos|tan|exp)(?:[a-zA-Z][aeiour][a-z]|[aeiou][a-z]{2}|[A-Z]{2}s|USD|[KMGT]B|kWh)\b"
_TEXT = r"[^\W\d]|[ /.'’]|-(?=[a-z]{2})"
_LABELLED = re.compile(
    r"(?P<amount>.*?(?:[\d})%]|\\pi))"
    rf"(?:(?P<remark> (?!in\b(?! \w)|a\b(?! \w\w))(?:{SMALL_WORD}|(?:left|each|more|total)\b)(?:{_TEXT})*+)"
    rf"|(?P<label>(?: ?(?:{_UNIT}|{SCRIPT})| (?:{_SPACED_UNIT}|{_NOUN}))(?:{_TEXT}|\\cdot|\^\{{-?\d\}})*+))"
)
_SCALE = r"hundred|thousand|[a-z]+illion|mil|lakh|crore"
_CHANGES_AMOUNT = re.compile(
    rf"(?i)\b(?:(?:{_SCALE})(?:th)?|dozen|ten|hal(?:f|ve)|third|quarter|[a-z]*(?:four|fif|six|[tve]en|eigh|nin|elf|ie)th"
    rf"|squared|cubed|factorial|plus|minus|repeating|or|least|most|zero|(?-i:{MONTH}))s?\b"
    r"|\b(?:point|root|sqrt|power|base|over(?! the)|times (?:pi|[b-z]))\b|[十百千万亿]"
)
_NOTE = re.compile(rf"(?<=[\d}}%]) ?\((?!.*\b(?:{_SCALE}|or)s?\b)(?:[a-zA-Z -]*[a-z]{{4}}[a-z ]*|\\%|[ck]?m\d|)\)$")
_SHORT = {"meter": "m", "kilometer": "km", "centimeter": "cm", "millimeter": "mm", "inche": "in", "inch": "in"}
_SHORT |= {"foot": "ft", "feet": "ft", "yard": "yd", "mile": "mi", "gram": "g", "kilogram": "kg", "pound": "lb"}
_SHORT |= {"ounce": "oz", "liter": "l", "milliliter": "ml", "second": "s", "sec": "s", "minute": "min", "hour": "h"}
_SHORT |= {"hr": "h", "celsiu": "c", "fahrenheit": "f", "square": "^{2}", "sq": "^{2}", "cubic": "^{3}", "per": "/"}
_UNIT_SYMBOL = re.compile(r"\w\w?|min|/|\^.*")


def split_label(value: str) -> tuple[str, str]:
    """The amount and its label. Words that may change the amount, as in `3 fifths`, are no label and stay with it."""
    found = _LABELLED.fullmatch(words := re.sub(r"(?<=[\d}%]) \( ?([a-zA-Z][^()+*]*)\)", r" \1", value))
    if not found or _CHANGES_AMOUNT.search(" ".join(words[found.end("amount") :].split()[:5])):
        return value, ""
    has_variables = re.search("[a-zA-Z]", re.sub(r"\\[a-z]+|.*=", "", found["amount"]))  # `x^2 m` is a product
    return (value, "") if found["label"] and has_variables else (found["amount"], found["label"] or "")


def without_note(gold: str) -> str:
    """A gold answer without a note in brackets that is not read as a label, as in `7 (quarters)`."""
    return gold if split_label(gold)[1] else _NOTE.sub("", gold)


def labels_agree(gold: str, given: str) -> bool:
    """Whether one label only adds words to the other, and any units that both name are the same. None is converted."""
    fewer, more = sorted(map(_words, (gold, given)), key=len)
    units, other_units = (set(filter(_UNIT_SYMBOL.fullmatch, words)) for words in (fewer, more))
    return fewer <= more and (not units or units == other_units)


def _words(label: str) -> set[str]:
    """In the singular, and with a symbol for each unit."""
    label = re.sub(rf"(?<=\w) (?!per){SMALL_WORD}.*| (?:each|every) .*|(?<=\w\w)s\b", "", label.lower())
    words = re.findall(r"\^\{-?\d\}|/|\w+", label.replace("tre", "ter").replace("mph", "mi/h"))
    return {_SHORT.get(word, word) for word in words}
