"""Finds where a reply marks or states its final answer. A search for any match would reward a list of guesses."""

import re
from itertools import pairwise
from typing import NamedTuple

from trl_ext.rewards.reasoning import without_reasoning

MAX_ANSWER_LENGTH = 1000
"""Patterns that may backtrack see no more characters than this, so a long completion takes linear time."""
_MOST_MARKS = 20
_TAGS = {"<answer>": "</answer>", "<final_answer>": "</final_answer>", "<|begin_of_box|>": "<|end_of_box|>"}
_MARKS = re.compile(
    rf"\\(?:boxed|fbox|framebox)(?:\s*\{{| (?=[\w\\-]))|(?<!#)####(?!#)|{'|'.join(map(re.escape, _TAGS))}"
)
_HEADING = re.compile(r"[ \t*]*+(?:\d+[.)] +)?\**[^\W\d]{2}.*\n\s*\S")  # Markdown's: words, with more text below
_OR = r"or(?: (?:maybe|perhaps|possibly|else))?"
_BETWEEN_MARKS = re.compile(rf"(?:[\s$,;*~]|\\[][(), ]|\\q?quad|\\text\{{|\}}|\band\b|\b{_OR}\b|\b[a-z] ?=)*+", re.I)
_STATEMENT = re.compile(
    r"\banswer\*{0,2}(?: (?:is|would be|should be|must be)\b| ?[:：])"
    r"(?! (?:helpful|useful|clear|correct|accurate|reasonable|consistent|what)\b)"  # a remark, which states none
    r"|\bfinal answer\*{0,2}\r?$"  # a heading
    r"|\b(?:correct|right|best) (?:option|choice|one)(?: is\b|:)(?=[ :*$(]{1,6}(?-i:[A-J])\b)"
    r"|\b(?:I|we) (?:choose|pick|select)(?=(?: option)?[ *$(]{1,6}(?-i:[A-J])(?:[).*$]|\r?$))"
    r"|^A:|答案[是为:：]",
    re.IGNORECASE | re.MULTILINE,
)
_JSON_FIELD = re.compile(r'"(?:final[_ ]?)?answer"\s*:\s*("(?:[^"\\]|\\.)*+"|\[[^][]*+\]|[-+.\deE]+)(?=\s*[,}])', re.I)
_DISPLAY = re.compile(r"\\\[.*?\\\]|\$\$.*?\$\$|\\begin\{(?:equation|align)\*?\}(.*?)\\end\{\w+\*?\}", re.DOTALL)
SENTENCE_END = re.compile(
    r"(?:(?<![:\s])(?<!\b[Oo]r)[ \t]*\n|(?:(?<=\S)\.|(?<=\?))\s+(?=[A-Z])(?![A-J](?:\.|$)))(?!\s*[Oo]r\b)"
)


class _Mark(NamedTuple):
    start: int
    end: int
    opening: str
    answer: str


def marked_answer(text: str) -> str | None:
    """The answer in the last whole `\\boxed{...}`, `#### ...` line or `<answer>...</answer>` outside any reasoning.

    Marks that stand side by side, as in `\\boxed{2} or \\boxed{3}`, are one answer: `2, 3`.
    """
    text = without_reasoning(text)
    marks = _marks(text)
    if not marks:
        return None
    answers = [marks[-1].answer]
    for later, earlier in pairwise(reversed(marks)):
        follows = earlier.opening == later.opening and earlier.end <= later.start
        if not (follows and earlier.answer and _BETWEEN_MARKS.fullmatch(text, earlier.end, later.start)):
            break
        answers.insert(0, earlier.answer)
    return ", ".join(dict.fromkeys(answers))


def stated_answer(text: str) -> str | None:
    """The sentence or the display maths after the last "answer is", "Answer:" or leading "A:"."""
    statements = list(_STATEMENT.finditer(text))
    if not statements:
        return None
    last = statements[-1]
    if len(statements) > 1 and re.search(rf"\b{_OR} (?:the )?(?:final )?$", text[: last.start()][-40:], re.IGNORECASE):
        last = statements[-2]  # "the answer is 12, or the answer is 14" is read whole, as the hedge that it is
    return _first_sentence(text[last.end() :][:MAX_ANSWER_LENGTH].replace("**", "").lstrip(":： "))


def text_after_marks(reply: str) -> str:
    """What follows a reply's last mark. It is empty if there is no mark, or if a later one was cut off."""
    marks = _marks(reply)
    rest = reply[max(mark.end for mark in marks) :] if marks else ""
    return "" if _MARKS.search(rest) else rest


def json_answer(text: str) -> str | None:
    """The value of the last `"answer"` field, unless a statement follows it."""
    fields = list(_JSON_FIELD.finditer(text))
    if not fields or stated_answer(text[fields[-1].end() :]):
        return None
    return fields[-1][1].strip('"').replace("\\\\", "\\")


def strip_answer(answer: str) -> str:
    """Without surrounding space, bold marks, maths delimiters or closing punctuation."""
    answer = _without_full_stop(answer)
    for left, right in (("**", "**"), ("$$", "$$"), ("$", "$"), ("\\(", "\\)"), ("\\[", "\\]")):
        inner = answer[len(left) : -len(right)]
        if answer.startswith(left) and answer.endswith(right) and inner.strip() and left not in inner:
            answer = _without_full_stop(inner)
    return answer


def _without_full_stop(answer: str) -> str:
    answer = answer.strip()
    if answer.endswith(("\\right.", "\\,", "\\;")):  # these belong to LaTeX
        return answer
    return answer.rstrip(".,;。").strip() or answer


def _marks(text: str) -> list[_Mark]:
    openings = list(_MARKS.finditer(text))[-_MOST_MARKS:]  # an unclosed mark is passed over, but not without end
    return [mark for opening in openings if (mark := _read(text, opening))]


def _read(text: str, opening: re.Match[str]) -> _Mark | None:
    """None if the mark is never closed, or is a heading."""
    rest = text[opening.end() : opening.end() + MAX_ANSWER_LENGTH]
    if opening[0] in _TAGS:
        inner, closing, _ = text[opening.end() :].partition(_TAGS[opening[0]])
        if not closing:
            return None
        stated = stated_answer(inner)
        length, answer = len(inner + closing), strip_answer(stated) if stated else inner
    elif opening[0] == "####":
        sentence = None if _HEADING.match(rest) else _first_sentence(rest)
        if sentence is None:
            return None
        length, answer = len(rest.partition("\n")[0]), sentence
    elif opening[0].endswith("{"):
        braced = _up_to_closing_brace(rest)
        if braced is None:
            return None
        length, answer = len(braced) + 1, braced
    else:  # `\boxed 7`, as some of MATH's solutions have it
        answer = re.split(r"[\s$]|\\[])]", rest, maxsplit=1)[0]
        length = len(answer)
    return _Mark(opening.start(), opening.end() + length, opening[0], answer.strip())


def _first_sentence(text: str) -> str | None:
    """Up to the end of a line or a sentence, but on past a colon, through display maths, and into an "or"."""
    text = _DISPLAY.sub(lambda display: " ".join((display[1] or display[0]).split()), text.replace("\r", ""))
    return SENTENCE_END.split(text.lstrip(), maxsplit=1)[0] or None


def _up_to_closing_brace(text: str) -> str | None:
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[: brace.start()]
    return None
