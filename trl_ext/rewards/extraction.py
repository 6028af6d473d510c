"""Find the final answer in a reply, read the reference answer in a dataset, and normalise their notation.

An answer is "marked" by `\\boxed{}`, `####` or a tag such as `<answer>`, and "stated" by words such as "the answer is".
Only the final answer is read: searching the whole reply for the reference answer would reward a list of guesses.
"""

import ast
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from trl_ext.rewards.reasoning import extract_text, without_reasoning

MAX_ANSWER_LENGTH = 1000
"""The most characters that a backtracking pattern is given, so that a long completion is graded in linear time."""
_MAX_MARKS = 20

# Finding the final answer in a reply.
_TAGS = {"<answer>": "</answer>", "<final_answer>": "</final_answer>", "<|begin_of_box|>": "<|end_of_box|>"}
_MARK_OPENING = re.compile(
    rf"\\(?:boxed|fbox|framebox)(?:\s*\{{| (?=[\w\\-]))|(?<!#)####(?!#)|{'|'.join(map(re.escape, _TAGS))}"
)
_HEADING = re.compile(r"[ \t*]*+(?:\d+[.)] +)?\**[^\W\d]{2}.*\n\s*\S")  # a Markdown heading, with text below it
_OR = r"or(?: (?:maybe|perhaps|possibly|else))?"
_BETWEEN_MARKS = re.compile(rf"(?:[\s$,;*~]|\\[][(), ]|\\q?quad|\\text\{{|\}}|\band\b|\b{_OR}\b|\b[a-z] ?=)*+", re.I)
_STATEMENT = re.compile(
    r"\banswer\*{0,2}(?: (?:is|would be|should be|must be)\b| ?[:：])"
    r"(?! (?:helpful|useful|clear|correct|accurate|reasonable|consistent|what)\b)"  # a remark, not an answer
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

# Reading the reference answer.
_LIST_OF_TEXTS = re.compile(r"""\[\s*(?:["'].*["']\s*)?\]""", re.DOTALL)  # `[1, 2]` is an interval
_NAME_IN_WORDS = re.compile(r"[^\\^=\d]*[^\W\d]{2}[^\\^=\d]*")  # words, with neither digits nor maths

# Normalising notation.
_SIGNS = {"−": "-", "–": "-", "‐": "-", "‑": "-", "⁄": "/", "∕": "/", "≈": "=", "\u2009": r"\,", "\u202f": r"\,"}
_COMMANDS = {"×": "times", "·": "cdot", "⋅": "cdot", "÷": "div", "π": "pi", "∞": "infty", "±": "pm", "∪": "cup"}
_COMMANDS |= {"≤": "le", "≥": "ge", "≠": "ne"}
_SYMBOL_TRANSLATION = str.maketrans(_SIGNS | {sign: f"\\{name} " for sign, name in _COMMANDS.items()})
_POWERS_OF_TEN = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_REWRITES = (
    (r"\\displaystyle|\\(?:left|right)\b|\\! ?|(?<!\w)\*\*|\*\*(?![\w(])|__", ""),  # layout, and Markdown's bold
    (r"\\?[$€£¥₹]|(?<!\\)\\[][()]", ""),  # currency signs, and the delimiters of maths
    (r"(?<=\d)(?:\{,\}|\\,)(?=\d{3}(?!\d))", ","),  # thousands separators
    (r"(?:(?<!\\)\\[,;: ]|\\q?quad\b|[~ \t])+", " "),
    (r"\\[dtc]?frac ?(?:(\d)|\{(\d+)\}) ?(?:(\d)|\{(\d+)\})", r"\\frac{\1\2}{\3\4}"),
    (r"\\[dtc]frac", r"\\frac"),
    (r"(?<=\\[gl]eq)slant", ""),
    (r"\\approx|\\in\b", "="),
    (r"\bnp\.(?=[a-z])", r"\\"),  # Minerva writes some of its answers as NumPy calls
    (r" ?(?:\\?%|(?<![a-z])per ?cent\b)", r"\\%"),
    (r" ?(?:°|\^\\circ|\^\{\\circ\}|\\degree) ?", " degrees "),
    (r"(?i)(?<=\d) ?([ap])\.?m\b\.?", r" \1.m"),  # neither a word nor a unit, so it stays with its time
    (r"√ ?(?:\(([^()]*)\)|(\d+(?:\.\d+)?|\w))|(?<![\\\w])sqrt\(([^()]*)\)", r"\\sqrt{\1\2\3}"),  # √2, sqrt(2)
    (r"(?<![\w.^])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),  # 2 1/2
    (r"(?<![\w.])(\d+(?:\.\d*)?|\.\d+)[eE]\+?(-?)0*(\d+)\b", r"\1\\times 10^{\2\3}"),  # 2.5e6
    (r"(?<=\d) ?[x*] ?(?=10\^)", r"\\times "),
    *((rf"(?i)(?<=\d) {word}\b", rf"\\times 10^{power}") for word, power in _POWERS_OF_TEN.items()),
    (r"(?<=\d)/(?=[a-z]{3})", " per "),
    (r"(?<=\d) out of (?=\d)", "/"),
    (r"(?:^ ?- |(?<== )- |\b(?:minus|negative) )(?=[\d\\])", "-"),
    (r"([_^])(-?\d+)", r"\1{\2}"),  # 2^10
)
_FONT = re.compile(r"\\(?:text(?:bf|rm|it|normal)?|math(?:bf|rm|it)|mbox|boldsymbol|bm) ?\{((?:[^{}]|\{[^{}]*\})*)\}")
_DECIMAL = r"(?:[1-9]\d{0,2}(?:[, ]\d{3})+|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(
    rf"(?P<sign>[+-])?(?:(?P<decimal>{_DECIMAL})"
    rf"|(?:(?P<mantissa>{_DECIMAL}) ?\\(?:times|cdot) ?)?10\^\{{(?P<power>-?\d{{1,3}})\}}"
    r"|(?:(?P<whole>\d+) ?(?=\\frac\{\d))?(?P<fraction>\\frac\{-?\d+\}\{\d+\}|\d+ ?/ ?\d+))(?:\\%)?",
    re.ASCII,
)


class _Mark(NamedTuple):
    """A marked answer, with its position in the text and the `opening` that marks it, such as `####`."""

    start: int
    end: int
    opening: str
    answer: str


def marked_answer(text: str) -> str | None:
    """Return the last marked answer outside any reasoning, or None if there is none.

    A mark is a closed `\\boxed{...}` or `<answer>...</answer>`, or a `#### ...` line. Adjacent marks count as one
    answer, so `\\boxed{2} or \\boxed{3}` gives `2, 3`.
    """
    text = without_reasoning(text)
    marks = _find_marks(text)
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
    """Return the sentence or display maths after the last "answer is", "Answer:" or leading "A:", or None."""
    statements = list(_STATEMENT.finditer(text))
    if not statements:
        return None
    last = statements[-1]
    if len(statements) > 1 and re.search(rf"\b{_OR} (?:the )?(?:final )?$", text[: last.start()][-40:], re.IGNORECASE):
        last = statements[-2]  # "the answer is 12, or the answer is 14" is a hedge, so both parts are read
    return _first_sentence(text[last.end() :][:MAX_ANSWER_LENGTH].replace("**", "").lstrip(":： "))


def json_answer(text: str) -> str | None:
    """Return the value of the last JSON `"answer"` field, or None if there is none or a stated answer follows it."""
    fields = list(_JSON_FIELD.finditer(text))
    if not fields or stated_answer(text[fields[-1].end() :]):
        return None
    return fields[-1][1].strip('"').replace("\\\\", "\\")


def text_after_marks(reply: str) -> str:
    """Return the text after a reply's last mark. It is empty if there is no mark, or if a later mark was cut off."""
    marks = _find_marks(reply)
    rest = reply[max(mark.end for mark in marks) :] if marks else ""
    return "" if _MARK_OPENING.search(rest) else rest


def _find_marks(text: str) -> list[_Mark]:
    openings = list(_MARK_OPENING.finditer(text))[-_MAX_MARKS:]  # the limit bounds the work on unclosed marks
    return [mark for opening in openings if (mark := _read_mark(text, opening))]


def _read_mark(text: str, opening: re.Match[str]) -> _Mark | None:
    """Read the mark that starts at `opening`. Return None if it is never closed, or is a Markdown heading."""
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
    """Return the text up to the end of a line or a sentence, continuing past a colon, display maths or an "or"."""
    text = _DISPLAY.sub(lambda display: " ".join((display[1] or display[0]).split()), text.replace("\r", ""))
    return SENTENCE_END.split(text.lstrip(), maxsplit=1)[0] or None


def _up_to_closing_brace(text: str) -> str | None:
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[: brace.start()]
    return None


def gold_answer(value: Any) -> str | None:
    """Return the reference answer in a dataset's cell, or None if the cell is empty.

    The cell may hold a text, a worked solution, a number or a list. The items of a list are joined with commas. If they
    are alternative names for one thing, only the first is returned.
    """
    parts = reference_parts(value)
    if not parts:
        return None
    return parts[0] if holds_aliases(value) else ", ".join(parts)


def reference_parts(value: Any) -> list[str]:
    """Return the reference answer in a dataset's cell as a list: one final answer for each item, and none if empty."""
    if isinstance(value, np.ndarray):
        value = list(value.flat)
    if isinstance(value, Mapping) and "ground_truth" in value:  # verl's `reward_model`
        return reference_parts(value["ground_truth"])
    if isinstance(value, str) and _LIST_OF_TEXTS.fullmatch(value.strip()):
        value = _parse_list(value.strip())
    if isinstance(value, list | tuple):
        if value and all(isinstance(item, Mapping) and "role" in item for item in value):
            return reference_parts(extract_text(value))
        return [part for item in value for part in reference_parts(item)]
    if value is None or value != value:  # a missing number is NaN
        return []
    if isinstance(value, float | np.floating | Decimal):
        return [_format_decimal(Decimal(str(value)))]
    text = str(value)
    reply = without_reasoning(text)
    # Reasoning in a dataset is not a guess, so its answer counts if there is no text outside the reasoning.
    reply = reply if reply.strip() else re.sub(r"</?think>", "", text)
    answer = strip_answer(marked_answer(reply) or stated_answer(reply) or reply)
    return [answer] if answer else []


def reference_items(value: Any) -> list[str]:
    """Return the items in a dataset's cell as they are written: the items of a list, or the lines of a text."""
    if isinstance(value, Mapping):
        value = value.get("ground_truth")
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = _parse_list(value.strip())
    items = value if isinstance(value, list | tuple | np.ndarray) else [value]
    return [line for item in items if item is not None and item == item for line in str(item).split("\n")]


def holds_aliases(value: Any) -> bool:
    """Return whether a cell lists alternative names, any of which is correct, as question-answering datasets do.

    Maths datasets instead list the parts of one answer, all of which are required.
    """
    if isinstance(value, Mapping):
        value = value.get("ground_truth")
    if isinstance(value, str):  # the task may be to write this list, as in sorting
        return False
    parts = reference_parts(value)
    names = [part for part in parts if _NAME_IN_WORDS.fullmatch(part[:MAX_ANSWER_LENGTH])]
    return len(names) > len(parts) / 2


def count_unscorable_as_wrong(row: Mapping[str, Any], correctness: Sequence[bool | None]) -> list[bool | None]:
    """Return the correctness of one prompt's replies, with each unscorable reply (None) counted as wrong.

    Otherwise a policy could raise its accuracy by writing unscorable replies. The values stay None only if all are None
    and the reference answer in the dataset's `row` is empty.
    """
    cells = [row[column] for column in ("answer", "solution") if column in row]
    if all(is_correct is None for is_correct in correctness) and cells and not any(map(reference_parts, cells)):
        return list(correctness)
    return [bool(is_correct) for is_correct in correctness]


def _parse_list(text: str) -> Any:
    """Parse a list that is written in JSON or Python. Return the text unchanged if it cannot be parsed."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text


def _format_decimal(number: Decimal) -> str:
    """Format a number without an exponent, and without the ".0" that a column of floats gives to a whole number."""
    if number.is_infinite():
        return "\\infty" if number > 0 else "-\\infty"
    return format(number, "f").removesuffix(".0")


def normalise_notation(answer: str) -> str:
    """Rewrite an answer as LaTeX with one spelling per symbol, and no fonts, delimiters, spacing or currency signs."""
    answer = re.sub("[⁻⁰¹²³⁴-⁹]+", lambda raised: f"^{{{raised[0]}}}", answer)
    answer = re.sub("[₀-₉]+", lambda lowered: f"_{{{lowered[0]}}}", answer)
    answer = re.sub("(?<=\\d)(?=[¼-¾⅐-⅞])", " ", answer)
    answer = without_fonts(
        unicodedata.normalize("NFKC", answer.translate(_SYMBOL_TRANSLATION)).translate(_SYMBOL_TRANSLATION)
    )
    for pattern, replacement in _REWRITES:
        answer = re.sub(pattern, replacement, answer)
    return strip_answer(answer)


def without_fonts(answer: str) -> str:
    """Remove LaTeX font commands: `14\\text{cm}` becomes `14 cm`, and `\\mathbf{14}` becomes `14`."""
    for _ in range(2):  # font commands may be nested
        answer = _FONT.sub(r" \1", answer)
    return strip_answer(re.sub(" +", " ", answer))


def strip_answer(answer: str) -> str:
    """Remove surrounding whitespace, bold marks, maths delimiters and closing punctuation."""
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


def read_number(text: str) -> Fraction | None:
    """Return the exact value of a decimal, a fraction or scientific notation, or None for any other text.

    The text must be normalised. A percent sign at its end is ignored.
    """
    number = _NUMBER.fullmatch(text)
    if not number:
        return None
    if number["fraction"]:
        numerator, denominator = map(int, re.findall(r"-?\d+", number["fraction"]))
        if not denominator:
            return None
        value = int(number["whole"] or 0) + Fraction(numerator, denominator)
    else:
        digits = re.sub("[, ]", "", number["decimal"] or number["mantissa"] or "1")
        value = Fraction(digits) * Fraction(10) ** int(number["power"] or 0)
    return -value if number["sign"] == "-" else value
