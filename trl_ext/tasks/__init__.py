"""Small generated tasks, which a recipe names as `dataset_name: task:NAME`. They need no download.

Some tasks also have a tiny model, which is named `task:NAME` too and is trained on first use.
"""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trl_ext.errors import UsageError, describe_unknown
from trl_ext.tasks import routes, routes_text, running_sums

PREFIX = "task:"
Splits = dict[str, list[dict[str, Any]]]


def progressions() -> Splits:
    """Build the task of continuing a progression, such as `12, 15, 18,` with `21`. 134 of 534 prompts are held out."""
    rows = [
        {"prompt": f"{start}, {start + step}, {start + 2 * step},", "answer": str(start + 3 * step), "step": step}
        for start in range(1, 90)
        for step in range(1, 7)
    ]
    random.Random(0).shuffle(rows)
    return {"train": rows[134:], "test": rows[:134]}


def reversed_words() -> Splits:
    """Build the task of writing three to five of 20 words in reverse order. 200 of 1,200 prompts are held out."""
    words = "bed box bus car cat cup dog egg fish hat key leg map milk moon pen rain ship sun tree".split()  # noqa: SIM905
    rng, rows = random.Random(0), dict[str, dict[str, Any]]()
    while len(rows) < 1200:
        chosen = rng.sample(words, rng.randint(3, 5))
        question, answer = f"Write these words in reverse order: {' '.join(chosen)}", " ".join(reversed(chosen))
        prompt = [{"role": "user", "content": question}]
        rows[question] = {"prompt": prompt, "answer": answer, "solution": answer, "words": len(chosen)}
    ordered = list(rows.values())
    return {"train": ordered[200:], "test": ordered[:200]}


_TASKS = {
    "progressions": progressions,
    "reversed-words": reversed_words,
    "routes": routes.splits,
    "routes-text": routes_text.splits,
    "running-sums": running_sums.splits,
}


def build_splits(name: str) -> Splits:
    """Return a task's `train` and `test` rows. `name` may have the `task:` prefix."""
    name = name.removeprefix(PREFIX)
    if name not in _TASKS:
        raise UsageError(describe_unknown("task", name, _TASKS))
    return _TASKS[name]()


def resolve_model_path(name: str) -> str:
    """Return a model's name in a form that transformers can load. A task's model is trained here on first use."""
    return str(_find_model(name)[0]()) if name.startswith(PREFIX) else name


def build_tokenizer(name: str) -> Any:
    """Return the tokenizer of a task's model, without training the model."""
    return _find_model(name)[1]()


def _find_model(name: str) -> tuple[Callable[[], Path], Callable[[], Any]]:
    """Return the functions that give a task model's folder and its tokenizer."""
    from trl_ext.tasks import tiny_models

    models = {
        f"{PREFIX}routes": (tiny_models.routes_model_folder, tiny_models.routes_tokenizer),
        f"{PREFIX}routes-teacher": (tiny_models.routes_teacher_model_folder, tiny_models.routes_text_tokenizer),
        f"{PREFIX}routes-text": (tiny_models.routes_text_model_folder, tiny_models.routes_text_tokenizer),
        f"{PREFIX}running-sums": (tiny_models.running_sums_model_folder, tiny_models.running_sums_tokenizer),
    }
    if name not in models:
        raise UsageError(f"There is no model {name!r}. The tasks have only {', '.join(models)}.")
    return models[name]
