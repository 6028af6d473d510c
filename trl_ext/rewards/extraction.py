"""Brings the many ways of writing a value to one, and reads plain numbers exactly.

Finds where a reply marks or states its final answer. A search for any match would reward a list of guesses.

Reads the gold answer in a dataset's cell.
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

_SIGNS = {"−": "-", "–": "-", "‐": "-", "‑": "-", "⁄": "/", "∕": "/", "≈": "=", "\u2009": r"\,", "\u202f": r"\,"}
_COMMANDS = {"×": "times", "·": "cdot", "⋅": "cdot", "÷": "div", "π": "pi", "∞": "infty", "±": "pm", "∪": "cup"}
_COMMANDS |= {"≤": "le", "≥": "ge", "≠": "ne"}
_TRANSLATION = str.maketrans(_SIGNS | {sign: f"\\{name} " for sign, name in _COMMANDS.items()})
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


def normalise_notation(answer: str) -> str:
    """In LaTeX, with one spelling for each sign, and without fonts, delimiters, spacing or currency signs."""
    answer = re.sub("[⁻⁰¹²³⁴-⁹]+", lambda raised: f"^{{{raised[0]}}}", answer)
    answer = re.sub("[₀-₉]+", lambda lowered: f"_{{{lowered[0]}}}", answer)
    answer = re.sub("(?<=\\d)(?=[¼-¾⅐-⅞])", " ", answer)
    answer = without_fonts(unicodedata.normalize("NFKC", answer.translate(_TRANSLATION)).translate(_TRANSLATION))
    for pattern, replacement in _REWRITES:
        answer = re.sub(pattern, replacement, answer)
    return strip_answer(answer)


def without_fonts(answer: str) -> str:
    """`14\\text{cm}` as `14 cm`, and `\\mathbf{14}` as `14`."""
    for _ in range(2):  # one font may hold another
        answer = _FONT.sub(r" \1", answer)
    return strip_answer(re.sub(" +", " ", answer))


def read_number(text: str) -> Fraction | None:
    """The value of a decimal, a fraction or scientific notation, whatever percent sign follows. None for other text."""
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


_LIST_OF_TEXTS = re.compile(r"""\[\s*(?:["'].*["']\s*)?\]""", re.DOTALL)  # `[1, 2]` is an interval
_NAME = re.compile(r"[^\\^=\d]*[^\W\d]{2}[^\\^=\d]*")  # words, with neither digits nor maths


def gold_answer(value: Any) -> str | None:
    """The final answer in a dataset's cell: a text, a worked solution, a number or a list. None if it is empty.

    A list gives its parts joined by commas, or, if it holds several names of one thing, the first.
    """
    parts = reference_parts(value)
    if not parts:
        return None
    return parts[0] if holds_aliases(value) else ", ".join(parts)


def count_unscorable_as_wrong(row: Mapping[str, Any], verdicts: Sequence[bool | None]) -> list[bool | None]:
    """Count each of a prompt's unscorable replies as wrong, or a policy could gain by writing such replies.

    The verdicts all stay None only if none is known and the dataset row's reference answer is empty.
    """
    cells = [row[column] for column in ("answer", "solution") if column in row]
    if all(verdict is None for verdict in verdicts) and cells and not any(map(reference_parts, cells)):
        return list(verdicts)
    return [bool(verdict) for verdict in verdicts]


def reference_parts(value: Any) -> list[str]:
    """The final answer of each item of a list, or of a single value."""
    if isinstance(value, np.ndarray):
        value = list(value.flat)
    if isinstance(value, Mapping) and "ground_truth" in value:  # verl's `reward_model`
        return reference_parts(value["ground_truth"])
    if isinstance(value, str) and _LIST_OF_TEXTS.fullmatch(value.strip()):
        value = _parsed(value.strip())
    if isinstance(value, list | tuple):
        if value and all(isinstance(item, Mapping) and "role" in item for item in value):
            return reference_parts(extract_text(value))
        return [part for item in value for part in reference_parts(item)]
    if value is None or value != value:  # a missing number is NaN
        return []
    if isinstance(value, float | np.floating | Decimal):
        return [_written_out(Decimal(str(value)))]
    text = str(value)
    reply = without_reasoning(text)
    # A dataset's reasoning is no guess, so its mark counts where the reply is empty.
    reply = reply if reply.strip() else re.sub(r"</?think>", "", text)
    answer = strip_answer(marked_answer(reply) or stated_answer(reply) or reply)
    return [answer] if answer else []


def reference_items(value: Any) -> list[str]:
    """The items in a cell, as they are written: those of a list, or the lines of a text."""
    if isinstance(value, Mapping):
        value = value.get("ground_truth")
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = _parsed(value.strip())
    items = value if isinstance(value, list | tuple | np.ndarray) else [value]
    return [line for item in items if item is not None and item == item for line in str(item).split("\n")]


def holds_aliases(value: Any) -> bool:
    """Question-answering sets list the names that count. Maths sets list the parts of one answer."""
    if isinstance(value, Mapping):
        value = value.get("ground_truth")
    if isinstance(value, str):  # the task may be to write this list, as in sorting
        return False
    parts = reference_parts(value)
    names = [part for part in parts if _NAME.fullmatch(part[:MAX_ANSWER_LENGTH])]
    return len(names) > len(parts) / 2


def _parsed(text: str) -> Any:
    """A list as JSON or Python writes it. Anything else stays text."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text


def _written_out(number: Decimal) -> str:
    """Without an exponent, and without the ".0" that a column of floats gives a whole number."""
    if number.is_infinite():
        return "\\infty" if number > 0 else "-\\infty"
    return format(number, "f").removesuffix(".0")
