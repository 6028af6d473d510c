"""Decide whether a reply's final answer equals the reference answer, for `math_answer`.

The reference decides how the two are compared: as a multiple-choice letter, a number, an expression or a text. A policy
exploits whatever a grader accepts, so an unclear or hedged answer is wrong. A "label" is the unit or noun after an
amount, as in `14 cm` or `37 (marbles)`.
"""

import re
from collections import Counter
from fractions import Fraction

from trl_ext.rewards.extraction import (
    MAX_ANSWER_LENGTH,
    SENTENCE_END,
    json_answer,
    marked_answer,
    normalise_notation,
    read_number,
    stated_answer,
    strip_answer,
    text_after_marks,
)
from trl_ext.rewards.symbolic import equivalent

# Telling an amount from its label.
_SMALL_WORD = r"(?i:an?|as|at|be|by|do|he|if|in|is|it|my|no|of|on|or|so|to|up|we|and|are|for|per|the|was)\b"
_NON_LATIN = r"[\u0400-\u04ff\u3040-\ud7ff]"  # Cyrillic, Japanese, Chinese and Korean
_MONTH = r"(?:Jan(?:uary)?|Feb(?:ruary)?|March|April|May|June|July|August|(?:Septem|Octo|Novem|Decem)ber)"
_UNIT = r"(?:[ckmnμ]m|kg|m[lL]|ft|in|yd|mi|oz|lbs?|hrs?|min|sec|mph|rpm|mol|[kMG]?Hz|k[JWN]|k?Pa|[kM]?eV|st|nd|rd|th)\b"
_SPACED_UNIT = r"(?:m|mg|ms|sq|(?<=[\d}] )[gshlLNJKVW]|\\Omega|\\mu ?[a-zA-Z])\b(?! [a-ln-z]\b)"
# Other short runs of letters are variables, as in `2 xy`, `2 mgh` and `2mg`.
_NOUN = r"[a-zA-Z]{4}|(?!abc|log|sin|cos|tan|exp)(?:[a-zA-Z][aeiour][a-z]|[aeiou][a-z]{2}|[A-Z]{2}s|USD|[KMGT]B|kWh)\b"
_TEXT = r"[^\W\d]|[ /.'’]|-(?=[a-z]{2})"
_LABELLED = re.compile(
    r"(?P<amount>.*?(?:[\d})%]|\\pi))"
    rf"(?:(?P<remark> (?!in\b(?! \w)|a\b(?! \w\w))(?:{_SMALL_WORD}|(?:left|each|more|total)\b)(?:{_TEXT})*+)"
    rf"|(?P<label>(?: ?(?:{_UNIT}|{_NON_LATIN})| (?:{_SPACED_UNIT}|{_NOUN}))(?:{_TEXT}|\\cdot|\^\{{-?\d\}})*+))"
)
_SCALE = r"hundred|thousand|[a-z]+illion|mil|lakh|crore"
_CHANGES_AMOUNT = re.compile(
    rf"(?i)\b(?:(?:{_SCALE})(?:th)?|dozen|ten|hal(?:f|ve)|third|quarter|[a-z]*(?:four|fif|six|[tve]en|eigh|nin|elf|ie)th"
    rf"|squared|cubed|factorial|plus|minus|repeating|or|least|most|zero|(?-i:{_MONTH}))s?\b"
    r"|\b(?:point|root|sqrt|power|base|over(?! the)|times (?:pi|[b-z]))\b|[十百千万亿]"
)
_NOTE = re.compile(rf"(?<=[\d}}%]) ?\((?!.*\b(?:{_SCALE}|or)s?\b)(?:[a-zA-Z -]*[a-z]{{4}}[a-z ]*|\\%|[ck]?m\d|)\)$")
# The keys are words after a final "s" has been removed, hence "inche" and "celsiu".
_ABBREVIATIONS = {"meter": "m", "kilometer": "km", "centimeter": "cm", "millimeter": "mm", "inche": "in"}
_ABBREVIATIONS |= {"inch": "in", "foot": "ft", "feet": "ft", "yard": "yd", "mile": "mi", "gram": "g"}
_ABBREVIATIONS |= {"kilogram": "kg", "pound": "lb", "ounce": "oz", "liter": "l", "milliliter": "ml", "second": "s"}
_ABBREVIATIONS |= {"sec": "s", "minute": "min", "hour": "h", "hr": "h", "celsiu": "c", "fahrenheit": "f"}
_ABBREVIATIONS |= {"square": "^{2}", "sq": "^{2}", "cubic": "^{3}", "per": "/"}
_UNIT_SYMBOL = re.compile(r"\w\w?|min|/|\^.*")

# Finding the values in a sentence.
_VALUE = re.compile(r"[\d¼-¾π∞]|\\pi|\\infty")
_WORD = re.compile(
    r"(?<![\w\\{^*/+-])(?!(?:arc)?(?:sin|cos|tan|log|exp)\b|[aA]\b(?! \w))"
    rf"(?:[a-zA-Z]{{3,}}|{_SMALL_WORD}|[ckm]m\b|ft\b|(?<=['’])s\b)(?:-\w+|/[a-z]+|\^\{{-?\d\}})*|{_NON_LATIN}+"
)
_MATHS = rf"(?:(?!{_WORD.pattern}|[.:](?!\S))[^\n\"“”`—。])*+"
_MATHS_AND_WORDS = re.compile(rf"({_MATHS})((?:{_WORD.pattern}| |[a-zA-Z](?=$|[.,]| [a-z]{{2}}))*+)")
_HEDGE = re.compile(r"\b(?:or|could|might|maybe|perhaps|possibly|alternatively)\b|或", re.IGNORECASE)
_TEXT_BEFORE_CONCLUSION = re.compile(r"^.*\b(?:so|therefore|thus|hence)\b(?=.*\d)", re.IGNORECASE | re.DOTALL)
_REASON = re.compile(r",? (?:since|because)\b.*|, (?:as|not)\b.*|(?<=[a-z]) \([^()]*\)$", re.DOTALL)
_LISTED_LAST = re.compile(r"\d(?: \w+){0,2}(?:[,;]|,? and| to) (?:[a-z] ?= ?)?[^\s=]*\d\S*\D*$")
_NO_ANSWER = re.compile(
    r"\?|\bor\b[^\d\\]*$|\b(?:is|was) (?:not\W*$|not (?:the|right|correct)|wrong|incorrect)"
    r"|(?:(?:\bnot|n['’]t|\bnever|\bcannot)(?: be| equal| equal to)?|(?<!need )(?<!needs )\bat least|\bat most|^up to"
    rf"|(?<!\\)\b(?:than|over|under|above|below|twice|times|plus|sqrt|(?:root|half|third|square) of|divided by"
    rf"|{_MONTH})|分之) ?[-\\\d]\S*\D*$"
)

# Multiple-choice answers.
_REFERENCE_CHOICE = re.compile(r"\(?([A-J])(?:\)(?: [^,]*)?)?")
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

# Corrections, equations and ratios.
_CORRECTION = re.compile(r"\b(?:(?:final|correct) answer|wait|wrong|mistake|actually)\b", re.IGNORECASE)
_RETRACTION = re.compile(
    r"(?is).*\b(?:wait|no|actually|oops)\W+(?:th(?:at|is|ere)(?:['’]s| is| was)|I made) (?:wrong|incorrect|a mistake)"
)
_ASSIGNMENT = re.compile(r"((?:[a-zA-Z]|\\[a-z]+)(?:_\w|_\{\w+\})?(?:\([a-z]\))?) ?= ?([^=]+)")
_WORKING = re.compile(
    r"^(?:\([^()]*\)|,(?=\d{3})|(?!\([^()]*\))[^,;])*(?<![<>!])(?<!\\not)= ?(?![a-z]$| )|(?<=\d) ?= ?[a-z]$"
)
"""Matches the steps before a result (`3 + 4 =`), or its name (`= x`). It never spans a list of guesses."""
_RATIO = re.compile(r"(?!\d\d?:[0-5]\d(?::[0-5]\d)?$)[1-9]\d*(?: ?: ?[1-9]\d*)+")  # but not a time of day


def is_correct_reply(reply: str, parts: list[str], question: str) -> bool:
    """Return whether the reply's final answer equals the reference answer.

    Args:
        reply: A completion without its reasoning.
        parts: The parts of the reference answer. The reply must give all of them, unless they are forms of one value.
        question: The prompt's last message. An answer that only repeats a part of it is wrong.
    """
    reply = reply[retraction.end() :] if (retraction := _RETRACTION.match(reply)) else reply
    reference, (answer, is_marked) = ", ".join(parts), _final_answer(reply)
    if re.search(r"\\[fsp]|/", reference):  # an exact form, to which a reply may add a rounded one
        answer = re.sub(r"(?<=[\w}]) ?(?:\\approx|≈) ?-?[\d.]+$", "", answer)
    reference, answer = (
        normalise_notation(text) if len(text) <= MAX_ANSWER_LENGTH else "" for text in (reference, answer)
    )
    if option := _REFERENCE_CHOICE.fullmatch(reference):
        numbers = {tuple(re.findall(r"\d+", text)) for text in (reference, answer if is_marked else "")} - {()}
        return _chosen_letters(reply, answer, is_marked) == {option[1]} and len(numbers) < 2  # B) 13 is not B) 12
    if _SEVERAL_CHOICES.fullmatch(reference) and _SEVERAL_CHOICES.fullmatch(answer):
        return re.findall("[A-J]", reference) == re.findall("[A-J]", answer)
    if _same_text(reference, answer):
        return True
    reference = re.sub(r"(?<=\d) or (?=-?\d)", ", ", _without_note(reference))
    if ", " in reference and "=" not in reference:  # the roots of an equation
        answer = re.sub(r"(?<=[a-z])_\{\d\}(?= ?=)", "", answer).replace(" and ", ", ")
    given = ", ".join(_offered_values(answer, is_marked))
    if not reference or _is_unsolved(reference, given, is_marked, question):
        return False
    if len(parts) > 1 and re.fullmatch(r"\[[^][]*\]|\([^()]*\)", given):  # within brackets, the order counts
        reference = given[0] + reference + given[-1]
    return _same_value(reference, given) or (
        len(parts) > 1 and all(_same_value(normalise_notation(part), given) for part in parts)
    )


def _final_answer(reply: str) -> tuple[str, bool]:
    """Return the final answer, and whether it is marked or stated. If not, it is the last sentence with a value."""
    marked, rest = marked_answer(reply), text_after_marks(reply)
    corrected = stated_answer(rest) if _CORRECTION.search(rest) else None
    if corrected and not _WORD.search(re.split(r"\d", normalise_notation(corrected).removeprefix("actually "))[0]):
        return strip_answer(corrected), True
    if second_guess := re.match(r"[\\\])$*,( ]*+(or [^\d\n]*+\d.*)", rest):
        return f"{marked} {second_guess[1]}", True
    for answer in (json_answer(marked or reply), marked, stated_answer(reply)):
        if answer is not None:
            return strip_answer(answer), True
    sentences = SENTENCE_END.split(re.sub(r"<<[^<>]*>>|(?<=\n)[-*•] ", "", reply))  # GSM8K's sums; bullets
    return strip_answer(next(filter(_VALUE.search, reversed(sentences)), reply)), False


def _chosen_letters(reply: str, answer: str, is_marked: bool) -> set[str | None]:
    """Return the options that a reply gives as its answer or calls correct. None stands for an unclear answer."""
    called_correct: set[str | None] = set() if marked_answer(reply) else set(_CALLED_CORRECT.findall(reply))
    if called_correct and not is_marked:
        return called_correct
    choice = _CHOICE.fullmatch(answer if is_marked else normalise_notation(reply[:MAX_ANSWER_LENGTH]))
    is_clear = choice and not _SECOND_CHOICE.search(choice[3])
    return called_correct | {(choice[1] or choice[2]).upper() if choice and is_clear else None}


def _offered_values(sentence: str, is_marked: bool) -> list[str]:
    """Return the values that a sentence offers as its answer, each with the words that follow it.

    A value is a whole expression, so 3/7 does not offer 7. A marked answer, a hedge or a list offers all of its values,
    apart from intermediate steps. Any other sentence offers its last value. A question, a denial or a bound offers
    none.
    """
    is_hedged = bool(_HEDGE.search(sentence))
    if not is_hedged:
        claim = _TEXT_BEFORE_CONCLUSION.sub("", sentence)
        sentence = _REASON.sub("", claim) if is_marked else claim
    if _NO_ANSWER.search(sentence):
        return []
    if not _WORD.search(sentence):
        return [sentence.strip(' ,*`"')]
    segments = _MATHS_AND_WORDS.findall(re.sub(r" \(([a-zA-Z][a-zA-Z /]*)\)", r" \1", sentence).replace(" or ", ": "))
    values = [(maths + words).strip(" ,;") for maths, words in segments if _VALUE.search(maths)]
    offers_all = is_hedged or _LISTED_LAST.search(sentence) or (is_marked and "=" not in "".join(values[-1:]))
    return values if offers_all else values[-1:]


def _is_unsolved(reference: str, given: str, is_marked: bool, question: str) -> bool:
    """Return whether the answer is an unevaluated division, or repeats a part of the question instead of solving it."""
    is_quoted = _strip_formatting(given) in _strip_formatting(question)
    if is_quoted and "=" in given and not _ASSIGNMENT.fullmatch(given):
        return True
    if not is_quoted and (", " in reference or re.fullmatch(r"-?\d*\.\d+", reference)):
        return False  # roots, and the fraction for a decimal, are often made of the question's numbers
    given = _WORKING.sub("", given)
    wanted, numbers, asked = (
        " " + " ".join(re.findall(r"\d*\.?\d+", re.sub(r"(?<=\d),(?=\d{3}\b)|(?:\.|(?<=\.\d))0+\b", "", text))) + " "
        for text in (_split_label(reference)[0], _split_label(given)[0], question)
    )
    is_division = not is_marked and re.search(r"\d ?/ ?\d", given) and wanted.strip().isdigit()
    return bool(is_division or (numbers.strip() and not wanted.endswith(numbers) and numbers in asked))


def _strip_formatting(text: str) -> str:
    return re.sub(r"\\[dt]?frac|[\s{}$]", "", text.replace("}{", "/"))


def _same_text(reference: str, given: str) -> bool:
    """Compare two texts. Spaces matter only between words or between numbers, and case only if there are no words."""
    reference, given = (
        re.sub(r"(?<!\w) | (?!\w)|(?<=\d) (?=\D)", "", text.strip('"“”')) for text in (reference, given)
    )
    has_words = re.search(r"(?i)(?<![\\a-z])[a-z]{3}|^no$|[ap]\.m", reference)
    return bool(reference) and (reference.casefold() == given.casefold() if has_words else reference == given)


def _same_value(reference: str, given: str) -> bool:
    """Compare two normalised values. If several guesses are given for one value, every guess must equal it."""
    if ", " in given and not re.search(r"[][()]", given) and not re.search(r",(?!\d{3})|\\pm", reference):
        return all(_same_value(reference, guess) for guess in given.split(", "))
    (reference, reference_label), (given, label) = _split_label(reference), _split_label(given)
    assignment = _ASSIGNMENT.fullmatch(reference)
    wanted, result = assignment[2] if assignment else reference, _WORKING.sub("", given)
    if not _labels_agree(reference_label, label):
        return False
    if assignment and "=" in given and assignment[1] not in re.split(" ?= ?", given):  # another left side
        return read_number(wanted) is None and equivalent(reference, given)
    if (number := read_number(wanted)) is not None:
        value = read_number(result)
        scale = Fraction(100) ** (result.endswith("%") - wanted.endswith("%"))  # 50% is 50 or 0.5
        return value == number * scale or (value == number and (scale <= 1 or abs(number) >= 1))  # 0.5% is not 0.5
    if _RATIO.fullmatch(wanted) and _RATIO.fullmatch(result) and wanted.count(":") == result.count(":"):
        return len({Fraction(int(a), int(b)) for a, b in zip(wanted.split(":"), result.split(":"), strict=True)}) == 1
    if None not in (listed := _listed_numbers(wanted)) and "\\pm" not in result and listed != _listed_numbers(result):
        return False
    pair = (reference, given) if "=" in reference and "=" in given else (wanted, result)
    return _same_text(wanted, result) or equivalent(*pair)


def _listed_numbers(text: str) -> Counter[Fraction | None]:
    """Count the numbers in a list, set, tuple or interval. None stands for an item that is not a plain number."""
    items = re.sub(r"[][()]|\\[{}]|[a-z] ?=", "", text).split(",")
    return Counter(read_number(item.strip()) for item in items)


def _split_label(value: str) -> tuple[str, str]:
    """Split a value into its amount and its label. Words that change the amount, as in `3 fifths`, are not a label."""
    found = _LABELLED.fullmatch(words := re.sub(r"(?<=[\d}%]) \( ?([a-zA-Z][^()+*]*)\)", r" \1", value))
    if not found or _CHANGES_AMOUNT.search(" ".join(words[found.end("amount") :].split()[:5])):
        return value, ""
    has_variables = re.search("[a-zA-Z]", re.sub(r"\\[a-z]+|.*=", "", found["amount"]))  # `x^2 m` is a product
    return (value, "") if found["label"] and has_variables else (found["amount"], found["label"] or "")


def _without_note(reference: str) -> str:
    """Remove a closing note in brackets from a reference answer, unless it is a label. An example is `7 (quarters)`."""
    return reference if _split_label(reference)[1] else _NOTE.sub("", reference)


def _labels_agree(reference: str, given: str) -> bool:
    """Return whether one label only adds words to the other, and their units are the same. Units are not converted."""
    fewer, more = sorted(map(_label_words, (reference, given)), key=len)
    units, other_units = (set(filter(_UNIT_SYMBOL.fullmatch, words)) for words in (fewer, more))
    return fewer <= more and (not units or units == other_units)


def _label_words(label: str) -> set[str]:
    """Return the words of a label in the singular, with each unit replaced by its symbol."""
    label = re.sub(rf"(?<=\w) (?!per){_SMALL_WORD}.*| (?:each|every) .*|(?<=\w\w)s\b", "", label.lower())
    words = re.findall(r"\^\{-?\d\}|/|\w+", label.replace("tre", "ter").replace("mph", "mi/h"))
    return {_ABBREVIATIONS.get(word, word) for word in words}
