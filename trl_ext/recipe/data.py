"""Loads the training and held-out sets, and gives them the columns `prompt`, `answer` and `solution`."""

import json
import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import datasets

from trl_ext import tasks
from trl_ext.adapter import stock
from trl_ext.errors import UsageError, require_columns, unknown
from trl_ext.recipe import tables
from trl_ext.recipe.schema import Extras

logger = logging.getLogger("trl_ext")


def needs_download(script: Any, mixture: Any) -> bool:
    return bool(mixture.datasets) or not script.dataset_name.startswith(tasks.PREFIX)


def load(script: Any, mixture: Any, extras: Extras, held_out: bool) -> tuple[Any, Any]:
    """The training set, and the held-out set if it is wanted."""
    splits = _splits(None if mixture.datasets else script.dataset_name, script, mixture, extras)
    train = _prepared(_split(splits, script.dataset_train_split, "dataset_train_split"), extras)
    return train, load_held_out(script, mixture, extras, splits) if held_out else None


def load_held_out(script: Any, mixture: Any, extras: Extras, splits: Mapping[str, Any] | None = None) -> Any:
    """`splits` are those of the training data, if it is loaded."""
    if extras.eval_dataset_name or splits is None:
        name = extras.eval_dataset_name or (None if mixture.datasets else script.dataset_name)
        splits = _splits(name, script, mixture, extras)
        if len(splits) == 1 and extras.eval_dataset_name:
            return _prepared(next(iter(splits.values())), extras)
    return _prepared(_split(splits, script.dataset_test_split, "eval_dataset_name or dataset_test_split"), extras)


def _splits(name: str | None, script: Any, mixture: Any, extras: Extras) -> Mapping[str, Any]:
    if name is not None and name.startswith(tasks.PREFIX):
        return {split: datasets.Dataset.from_list(rows) for split, rows in tasks.build(name).items()}
    if name is not None and Path(name).suffix.lower() in tables.SUFFIXES and not Path(name).is_dir():
        return {script.dataset_train_split: _from_file(Path(name).expanduser(), extras)}
    if name is not None and Path(name).is_file():
        raise UsageError(f"Cannot tell the format of {name}. Save it as one of {', '.join(tables.SUFFIXES)}.")
    try:
        loaded: Mapping[str, Any] = (
            stock.get_dataset(mixture)
            if name is None
            else datasets.load_dataset(name, name=script.dataset_config, streaming=script.dataset_streaming)
        )
    except Exception as error:  # the hub, the network and each format have errors of their own
        raise UsageError(f"Cannot load the dataset {name or 'mixture'}: {type(error).__name__}: {error}") from None
    return loaded


def _split(splits: Mapping[str, Any], name: str, key: str) -> Any:
    if name not in splits:
        raise UsageError(f"{unknown('dataset split', name, splits)} Set {key}.")
    return splits[name]


def _from_file(path: Path, extras: Extras) -> Any:
    rows = tables.read_rows(path, extras.prompt_column)
    if not rows:
        raise UsageError(f"{path} has no rows.")
    names = list(dict.fromkeys(name for _, row in rows for name in row))
    prompt = _sources(names, extras)["prompt"]
    for place, row in rows:
        row[prompt] = _chat_from_cell(row.get(prompt))
        if fault := _prompt_fault(row[prompt], rows[0][1][prompt]):
            raise UsageError(f"{path}, {place}: {prompt!r} {fault}.")
    columns = {name: _uniform([row.get(name) for _, row in rows]) for name in names}
    try:
        return datasets.Dataset.from_dict(columns)
    except (ValueError, TypeError, OverflowError) as error:
        raise UsageError(
            f"{path} has a column that mixes kinds of value ({error}). Give each column one kind."
        ) from None


def _chat_from_cell(value: Any) -> Any:
    """A spreadsheet can hold chat messages only as JSON text."""
    if isinstance(value, str) and value.startswith("[") and '"role"' in value:
        try:
            return json.loads(value)
        except ValueError:
            pass
    return value


def _prompt_fault(prompt: Any, first: Any) -> str | None:
    is_chat = isinstance(prompt, list) and all(isinstance(message, dict) and "role" in message for message in prompt)
    if prompt is None or prompt == [] or (isinstance(prompt, str) and not prompt.strip()):
        return "is empty. Fill it in, or remove the row"
    if not isinstance(prompt, str) and not is_chat:
        return 'must be text, or a list of messages such as {"role": "user", "content": "..."}'
    if isinstance(prompt, str) != isinstance(first, str):
        return "differs in kind from the first row's. Use text in every row, or chat messages in every row"
    return None


def _uniform(values: list[Any]) -> list[Any]:
    """A column has one type, so numbers beside text, and integers too long for Arrow, become text."""
    scalars = all(isinstance(value, str | int | float | None) for value in values)
    if scalars and any(isinstance(v, str) or (isinstance(v, int) and abs(v) >= 2**53) for v in values):
        return [v if isinstance(v, str | None) else getattr(v, "text", None) or json.dumps(v) for v in values]
    return values


def _sources(names: list[str], extras: Extras) -> dict[str, str]:
    """The column behind each of `prompt`, `answer` and `solution`. The last two may be absent unless named."""
    wanted = {"prompt": extras.prompt_column, "answer": extras.answer_column, "solution": extras.solution_column}
    sources = {}
    for role, name in wanted.items():
        found = name if name in names else next((n for n in names if tables.same_name(n, name)), None)
        if found is not None:
            sources[role] = found
        elif name != role:
            raise UsageError(
                f"{role}_column: {unknown('column', name, names)} The dataset has {', '.join(map(repr, names))}."
            )
        elif role == "prompt":
            require_columns("Training", [role], names)
    return sources


def _prepared(dataset: Any, extras: Extras) -> Any:
    first = next(iter(dataset), None)
    if first is None:
        raise UsageError("The dataset is empty. Check the split and any filter.")
    sources = _sources(list(first), extras)
    if fault := _prompt_fault(first[sources["prompt"]], first[sources["prompt"]]):
        raise UsageError(f"In the dataset's first row, {sources['prompt']!r} {fault}.")
    if extras.system_prompt is None and all(role == name for role, name in sources.items()):
        return dataset
    if sources.get("solution", "solution") != "solution" and "solution" in first:
        logger.warning(
            f"The dataset has a `solution` column, but solution_column puts {sources['solution']!r} in its place."
        )
    replaced = [role for role in sources if role in first]  # their old types must not bind the new values
    return dataset.map(
        partial(_with_roles, sources=sources, system_prompt=extras.system_prompt), remove_columns=replaced
    )


def _with_roles(row: Mapping[str, Any], sources: Mapping[str, str], system_prompt: str | None) -> dict[str, Any]:
    result = {role: row[name] for role, name in sources.items()}
    if system_prompt is not None:
        prompt = result["prompt"]
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        has_own = messages[0]["role"] == "system"
        result["prompt"] = messages if has_own else [{"role": "system", "content": system_prompt}, *messages]
    return result
