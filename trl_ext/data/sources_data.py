"""Loads the training and held-out sets, with the columns `prompt`, `answer` and `solution`."""

import dataclasses
from typing import Any, Final

import datasets

from trl_ext import tasks
from trl_ext.data import columns, sources
from trl_ext.errors import UsageError, describe_unknown
from trl_ext.recipe import reward_entries
from trl_ext.recipe.schema import ExtraKeys

_STANDARD_COLUMNS: Final = ("prompt", "answer", "solution")


def needs_download(script: Any, mixture: Any) -> bool:
    return bool(mixture.datasets) or not script.dataset_name.startswith(tasks.PREFIX)


def load_datasets(script: Any, mixture: Any, extras: ExtraKeys, held_out: bool) -> tuple[Any, Any]:
    """The training set, and the held-out set if it is wanted."""
    splits = _find_training_splits(script, mixture, extras)
    train = _standardize(_read_split(splits, script.dataset_train_split, "dataset_train_split"), script, extras)
    return train, load_held_out(script, mixture, extras, splits) if held_out else None


def make_blank_prompts(size: int, extras: ExtraKeys) -> Any:
    """Stands for the training set of an environment that makes up its tasks: empty prompts, for `reset` to fill."""
    return columns.standardize_columns(datasets.Dataset.from_dict({"prompt": [""] * size}), extras, ())


def load_held_out(script: Any, mixture: Any, extras: ExtraKeys, splits: sources.Splits | None = None) -> Any:
    """`splits` are those of the training data, if they have been found."""
    if extras.eval_columns is None:
        return _read_held_out(script, mixture, extras, splits)
    names: dict[str, Any] = {f"{role}_column": extras.eval_columns.get(role, role) for role in _STANDARD_COLUMNS}
    try:
        return _read_held_out(script, mixture, dataclasses.replace(extras, **names), splits)
    except UsageError as error:
        raise UsageError(f"In the held-out set, whose columns eval_columns names: {error}") from None


def _read_held_out(script: Any, mixture: Any, extras: ExtraKeys, splits: sources.Splits | None) -> Any:
    if extras.eval_dataset_name:
        splits = sources.find_splits(extras.eval_dataset_name, script, extras)
        if len(splits) == 1:
            (read,) = splits.values()
            return _standardize(read(), script, extras)
    elif splits is None:
        splits = _find_training_splits(script, mixture, extras)
    return _standardize(
        _read_split(splits, script.dataset_test_split, "eval_dataset_name or dataset_test_split"), script, extras
    )


def _find_training_splits(script: Any, mixture: Any, extras: ExtraKeys) -> sources.Splits:
    if mixture.datasets:
        return sources.load_mixture(mixture, extras)
    return sources.find_splits(script.dataset_name, script, extras)


def _read_split(splits: sources.Splits, name: str, key: str) -> Any:
    if "[" in name:  # a single file would take it for its split's name, and give all its rows
        raise UsageError(f"{key} is {name!r}, but takes no slice. List the data under `datasets`, with that `split`.")
    if name not in splits:
        raise UsageError(f"{describe_unknown('dataset split', name, splits)} Set {key}.")
    return splits[name]()


def _standardize(dataset: Any, script: Any, extras: ExtraKeys) -> Any:
    entries = reward_entries.parse_reward_entries(getattr(script, "reward_funcs", None))
    return columns.standardize_columns(dataset, extras, [entry.name for entry in entries])
