"""The proving ground's task: the last digit of each running sum. `3+5+1+5+5+0+5=` is answered by `894994`.

Level n adds n + 1 four times, and 0 or 1 twice. Every digit is graded, since the last alone could be guessed.
"""

import itertools
import random
from typing import Any

LEVELS = range(1, 9)
LENGTH = 6
_TRAIN, _HELD_OUT = 32, 32  # prompts of each level


def problems(level: int) -> dict[str, list[tuple[int, ...]]]:
    """All 600 lists of terms of one level, split three ways."""
    addends = [a for a in itertools.product((0, 1, level + 1), repeat=LENGTH) if a.count(level + 1) == 4]
    terms = [(first, *rest) for first in range(10) for rest in addends]
    random.Random(level).shuffle(terms)
    return {
        "train": terms[:_TRAIN],
        "test": terms[_TRAIN : _TRAIN + _HELD_OUT],
        "warm_start": terms[_TRAIN + _HELD_OUT :],
    }


def question(terms: tuple[int, ...]) -> str:
    return "+".join(map(str, terms)) + "="


def splits() -> dict[str, list[dict[str, Any]]]:
    return {name: [_row(t, level) for level in LEVELS for t in problems(level)[name]] for name in ("train", "test")}


def _row(terms: tuple[int, ...], level: int) -> dict[str, Any]:
    steps = "".join(str(total % 10) for total in itertools.accumulate(terms))[1:]
    return {"prompt": question(terms), "answer": steps, "solution": steps, "level": level}
