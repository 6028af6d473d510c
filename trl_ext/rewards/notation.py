"""Brings the many ways of writing a value to one, and reads plain numbers exactly."""

import re
import unicodedata
from fractions import Fraction

from trl_ext.rewards.extraction import tidy

_SIGNS = {"−": "-", "–": "-", "‐": "-", "‑": "-", "⁄": "/", "∕": "/", "\u2009": r"\,", "\u202f": r"\,"}
_COMMANDS = {"×": "times", "·": "cdot", "⋅": "cdot", "÷": "div", "π": "pi", "∞": "infty", "±": "pm", "∪": "cup"}
_COMMANDS |= {"≤": "le", "≥": "ge", "≠": "ne", "≈": "approx"}
_TRANSLATION = str.maketrans(_SIGNS | {sign: f"\\{name} " for sign, name in _COMMANDS.items()})
_REWRITES = (
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\displaystyle|\\! ?|(?<!\w)\*\*|\*\*(?![\w(])|__", ""),  # layout, and Markdown's bold
    (r"\\?[$€£¥₹]|(?<!\\)\\[][()]", ""),  # currency signs, and the delimiters of maths
    (r"(?<=\d)(?:\{,\}|\\,)(?=\d{3}(?!\d))", ","),  # thousands separators
    (r"(?<!\\)\\[,;: ]|\\q?quad\b|~", " "),
    (r"^ ?\\approx", ""),
    (r"\bnp\.(?=[a-z])", r"\\"),  # Minerva writes some of its answers as NumPy calls
    (r"(?<=\d) +(?:\\Omega\b|\\mu ?(?:[A-Za-z]\b|\\(?:text|mathrm)\{ ?[A-Za-z]\}))", r"\\text{unit}"),
    (r"\\mathrm\{([ie])\}", r"\1"),
    (r"\\?%|(?<=\d) ?per ?cent\b", r"\\%"),
    (r"°|\^\\circ|\^\{\\circ\}|\\degree", r"^\\circ "),
    (r"√ ?(?:\(([^()]*)\)|(\d+(?:\.\d+)?|\w))|(?<![\\\w])sqrt\(([^()]*)\)", r"\\sqrt{\1\2\3}"),  # √2, sqrt(2)
    (r"(?<![\w.^])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),  # 2 1/2
    (r"(?<![\w.])(\d+(?:\.\d*)?|\.\d+)[eE]\+?(-?)0*(\d+)\b", r"\1\\times 10^{\2\3}"),  # 2.5e6
    (r"(?<=\d) ?[x*] ?(?=10\^)", r"\\times "),
    (r"\^(-\d+|\d\d+)", r"^{\1}"),  # 2^10
    (r"[ \t]+", " "),
)
_FONT = re.compile(r"\\(?:text(?:bf|rm|it|normal)?|math(?:bf|rm|it)|mbox|boldsymbol|bm) ?\{((?:[^{}]|\{[^{}]*\})*)\}")
_POWER = r"(?:\^\{?-?\d\}?)?"
_PART_OF_THE_VALUE = r" ?[ap]\.?m\.? ?\}|[^{}]*(?:illion|thousand|\b(?:or|at least|at most)\b)"
_UNIT_AS_TEXT = rf"\\(?:text|textrm|mathrm|mbox) ?\{{(?!{_PART_OF_THE_VALUE})[a-zA-Z /.]+{_POWER}\}}{_POWER}"
_UNIT = re.compile(rf"(?<=[\w}})]) ?(?:(?:/|\\cdot)? ?{_UNIT_AS_TEXT} ?){{1,4}}$")
_SCALES: dict[str, Fraction | int] = {"%": Fraction(1, 100), "thousand": 10**3, "million": 10**6, "billion": 10**9}
_NUMBER = re.compile(
    r"(?P<digits>[+-]?(?:(?:\d{1,3}(?:[, ]\d{3})+|\d+)(?:\.\d+)?|\.\d+))"
    r"(?: ?\\(?:times|cdot) ?10\^\{?(?P<power>-?\d{1,3})\}?)?"
    r" ?(?:\\(?P<scale>%|thousand|million|billion)|\^\\circ ?[CF]?)?",
    re.ASCII,
)


def normalised(answer: str) -> str:
    """In LaTeX, with one spelling for each sign, and without delimiters, spacing or currency signs."""
    answer = re.sub("[⁻⁰¹²³⁴-⁹]+", lambda raised: f"^{{{unicodedata.normalize('NFKC', raised[0])}}}", answer)
    answer = re.sub("(?<=\\d)(?=[¼-¾⅐-⅞])", " ", answer)
    answer = unicodedata.normalize("NFKC", answer.translate(_TRANSLATION)).translate(_TRANSLATION)
    for pattern, replacement in _REWRITES:
        answer = re.sub(pattern, replacement, answer)
    return tidy(answer)


def without_unit(answer: str) -> str:
    """`2\\sqrt{3} \\text{ cm}^2` as `2\\sqrt{3}`."""
    amount = _UNIT.sub("", answer)
    return amount if re.search(r"\d|\\pi", amount) else answer


def without_fonts(answer: str) -> str:
    """`14\\text{cm}` as `14 cm`, and `\\mathbf{14}` as `14`."""
    for _ in range(2):  # one font may hold another
        answer = _FONT.sub(r" \1", answer)
    return tidy(re.sub(" +", " ", answer))


def same_number(gold: str, given: str) -> bool | None:
    """None unless both are plain numbers. If only one has a scale, it may be meant as the unit: 50% is 0.5 or 50."""
    first, second = _NUMBER.fullmatch(gold), _NUMBER.fullmatch(given)
    if not first or not second:
        return None
    if bool(first["scale"]) != bool(second["scale"]) and _value(first) == _value(second):
        return True
    return _value(first) * _SCALES.get(first["scale"], 1) == _value(second) * _SCALES.get(second["scale"], 1)


def is_number(answer: str) -> bool:
    return bool(_NUMBER.fullmatch(answer))


def _value(number: re.Match[str]) -> Fraction:
    return Fraction(re.sub("[, ]", "", number["digits"])) * Fraction(10) ** int(number["power"] or 0)
