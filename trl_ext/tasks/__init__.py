"""Generated tasks, which a recipe names as `dataset_name: task:NAME`. They need no download."""

import random
from pathlib import Path
from typing import Any

from trl_ext.errors import UsageError, unknown
from trl_ext.tasks import routes, running_sums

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


_TASKS = {"progressions": progressions, "routes": routes.splits, "running-sums": running_sums.splits}
_WITH_MODELS = (f"{PREFIX}running-sums", f"{PREFIX}routes")


def build(name: str) -> Splits:
    name = name.removeprefix(PREFIX)
    if name not in _TASKS:
        raise UsageError(unknown("task", name, _TASKS))
    return _TASKS[name]()


def model(name: str) -> Path:
    """The folder of a task's own model, which is built on first use."""
    from trl_ext.tasks import routes_model, warm_start

    _check_model(name)
    return routes_model.folder() if name == f"{PREFIX}routes" else warm_start.folder()


def tokenizer(name: str) -> Any:
    """That of a task's own model, without building the model."""
    from trl_ext.tasks import routes_model, warm_start

    _check_model(name)
    return routes_model.tokenizer() if name == f"{PREFIX}routes" else warm_start._tokenizer()


def _check_model(name: str) -> None:
    if name not in _WITH_MODELS:
        raise UsageError(f"There is no model {name!r}. Of the tasks, only {' and '.join(_WITH_MODELS)} have their own.")
