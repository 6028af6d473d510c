"""Generated tasks, which a recipe names as `dataset_name: task:NAME`. They need no download."""

import random
from typing import Any

from trl_ext.errors import UsageError, unknown

Splits = dict[str, list[dict[str, Any]]]


def progressions() -> Splits:
    """`12, 15, 18,` is answered by `21`. A quarter of the 534 prompts are held out."""
    rows = [
        {"prompt": f"{start}, {start + step}, {start + 2 * step},", "answer": str(start + 3 * step), "step": step}
        for start in range(1, 90)
        for step in range(1, 7)
    ]
    random.Random(0).shuffle(rows)
    return {"train": rows[134:], "test": rows[:134]}


_TASKS = {"progressions": progressions}


def build(name: str) -> Splits:
    if name not in _TASKS:
        raise UsageError(unknown("task", name, _TASKS))
    return _TASKS[name]()
