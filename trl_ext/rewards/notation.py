"""Brings the many ways of writing a value to one, and reads plain numbers exactly."""

import re
import unicodedata
from fractions import Fraction

from trl_ext.rewards.extraction import strip_answer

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
