"""The task `running-sums`: write the last digit of each running sum. The answer to `3+5+1+5+5+0+5=` is `894994`.

A problem of level n adds n + 1 four times, and 0 or 1 twice. Every digit is graded, because the last digit alone could
be guessed. The `proving-ground` recipe uses this task.
"""

import itertools
import random
from typing import Any

LEVELS = range(1, 9)
LENGTH = 6
_TRAIN, _HELD_OUT = 32, 32  # prompts of each level


def problems(level: int) -> dict[str, list[tuple[int, ...]]]:
    """Return all 600 lists of terms of one level, split into `train`, `test` and `warm_start`."""
    addends = [a for a in itertools.product((0, 1, level + 1), repeat=LENGTH) if a.count(level + 1) == 4]
    terms = [(first, *rest) for first in range(10) for rest in addends]
    random.Random(level).shuffle(terms)
    return {
        "train": terms[:_TRAIN],
        "test": terms[_TRAIN : _TRAIN + _HELD_OUT],
        "warm_start": terms[_TRAIN + _HELD_OUT :],
    }


def question(terms: tuple[int, ...]) -> str:
    """Return the prompt for a list of terms."""
    return "+".join(map(str, terms)) + "="


def splits() -> dict[str, list[dict[str, Any]]]:
    """Return the task's `train` and `test` rows."""
    return {
        name: [_make_row(t, level) for level in LEVELS for t in problems(level)[name]] for name in ("train", "test")
    }


def _make_row(terms: tuple[int, ...], level: int) -> dict[str, Any]:
    """Return the dataset row for a list of terms."""
    steps = "".join(str(total % 10) for total in itertools.accumulate(terms))[1:]
    return {"prompt": question(terms), "answer": steps, "solution": steps, "level": level}
