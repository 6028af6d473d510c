"""Generated tasks, which a recipe names as `dataset_name: task:NAME`. They need no download."""

import random
from pathlib import Path
from typing import Any

from trl_ext.errors import UsageError, unknown
from trl_ext.tasks import running_sums

PREFIX = "task:"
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


_TASKS = {"progressions": progressions, "running-sums": running_sums.splits}


def build(name: str) -> Splits:
    name = name.removeprefix(PREFIX)
    if name not in _TASKS:
        raise UsageError(unknown("task", name, _TASKS))
    return _TASKS[name]()


def check_model(name: str) -> None:
    if name != f"{PREFIX}running-sums":
        raise UsageError(f"There is no model {name!r}. Of the tasks, only {PREFIX}running-sums has one of its own.")


def model(name: str) -> Path:
    """The folder of a task's own model, which is built on first use."""
    from trl_ext.tasks import warm_start

    check_model(name)
    return warm_start.folder()
