"""Finds the final answer in a text. Searching free text for any match would reward a list of guesses."""

import re
from fractions import Fraction
from typing import Any

_LONGEST_ANSWER = 1000
_MARKS = re.compile(r"\\boxed\s*\{|(?<!#)####(?!#)|<answer>")
_HEADING = re.compile(r"[ \t*]*(?:\d+[.)] +)?\**[^\W\d]{2}.*\n\s*\S")  # Markdown's: words, with more text below
_STATEMENT = re.compile(r"\banswer\**(?: is\b\**:?|\s?:)|^A:", re.IGNORECASE | re.MULTILINE)
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(rf"(?:(?<![\w)])-\$?)?(?:{_DIGITS})(?:/\d+)?")
_OPENING_NUMBER = re.compile(rf"\$?({_NUMBER.pattern})[.,]? +(?!or\b)[A-Za-z]+,? +[A-Za-z]")
_PLAIN_NUMBER = re.compile(rf"([+-]?)\\?[$€£]?\s*({_DIGITS})", re.ASCII)


def text_of(completion: Any) -> str:
    """The text of a plain completion, or of the last message of a chat one."""
    return completion if isinstance(completion, str) else str(completion[-1].get("content") or "")


def gold_answer(value: Any) -> str | None:
    """The final answer in a dataset's cell, which may be a worked solution with a marked one. None if it is empty."""
    if value is None or value != value:  # a missing number is NaN
        return None
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    return tidy(marked_answer(text) or stated_answer(text) or text) or None


def marked_answer(text: str) -> str | None:
    """The contents of the last whole `\\boxed{...}`, `#### ...` line or `<answer>...</answer>`."""
    for mark in list(_MARKS.finditer(text))[:-21:-1]:  # an unclosed mark is passed over, but not without end
        rest = text[mark.end() : mark.end() + _LONGEST_ANSWER]
        if mark[0] == "####":
            found = None if _HEADING.match(rest) else _first_line(rest)
        elif mark[0] == "<answer>":
            found = rest.partition("</answer>")[0] if "</answer>" in rest else None
        else:
            found = _up_to_closing_brace(rest)
        if found is not None:
            return found.strip()
    return None


def stated_answer(text: str) -> str | None:
    """The rest of the sentence after the last "answer is", "Answer:" or leading "A:"."""
    statements = list(_STATEMENT.finditer(text))
    rest = text[statements[-1].end() :][:_LONGEST_ANSWER] if statements else ""
    return _first_line(rest.replace("**", "").lstrip(": "))


def last_number(text: str) -> str | None:
    numbers = _NUMBER.findall(text)
    return numbers[-1] if numbers else None


def number_in_phrase(phrase: str) -> str | None:
    """The only number in a phrase, or one that opens it and is followed by words, but not by a second guess."""
    numbers = _NUMBER.findall(phrase)
    if len(numbers) == 1:
        return str(numbers[0])
    opening = _OPENING_NUMBER.match(phrase)
    return opening[1] if opening else None


def tidy(answer: str) -> str:
    """Without surrounding space, bold marks, maths delimiters or closing punctuation."""
    answer = answer.strip().rstrip(".,;").strip() or answer.strip()
    for left, right in (("**", "**"), ("$$", "$$"), ("$", "$"), ("\\(", "\\)"), ("\\[", "\\]")):
        inner = answer[len(left) : -len(right)]
        if answer.startswith(left) and answer.endswith(right) and inner.strip() and left not in inner:
            answer = inner.strip()
    return answer


def as_number(answer: str) -> Fraction | None:
    """The value of a plain decimal, which may have a currency sign and thousands separators."""
    match = _PLAIN_NUMBER.fullmatch(answer.replace("{,}", ","))
    return Fraction(match[1] + match[2].replace(",", "")) if match and len(answer) <= _LONGEST_ANSWER else None


def _first_line(text: str) -> str | None:
    """Up to the end of the first line or sentence."""
    return re.split(r"\n|(?<=\S)\.\s+(?=[A-Z])", text.lstrip(), maxsplit=1)[0] or None


def _up_to_closing_brace(text: str) -> str | None:
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[: brace.start()]
    return None
