"""Finds the splits behind a dataset's name: a task, a file, a pattern, a folder, a hub id, or a mixture of those.

Loads the training and held-out sets, with the columns `prompt`, `answer` and `solution`.
"""

import dataclasses
import glob
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Final

import datasets
from datasets.data_files import DataFilesDict, get_data_patterns
from datasets.exceptions import DatasetGenerationError

from trl_ext import tasks
from trl_ext.data import columns, files
from trl_ext.data.formats import FORMATS, detect_format
from trl_ext.errors import UsageError, describe_unknown
from trl_ext.recipe import parsing
from trl_ext.recipe.loader import FORMAT_LOADERS
from trl_ext.recipe.schema import ExtraKeys

Splits = Mapping[str, Callable[[], Any]]
"""For each split, the function that reads it."""

_LARGE_JSON_BYTES = 2**30
_UTF8_FIX = "Save it as UTF-8. Or name a table's file itself, to see the line or to use `dataset_encoding: cp1252`."
logger = logging.getLogger("trl_ext")


def find_splits(name: str, script: Any, extras: ExtraKeys) -> Splits:
    """Of `dataset_name` or `eval_dataset_name`. Data that names no split is the training split."""
    if name.startswith(tasks.PREFIX):
        return {split: partial(datasets.Dataset.from_list, rows) for split, rows in tasks.build_splits(name).items()}
    path = os.path.expanduser(name)
    if paths := _find_data_files(path):
        return {script.dataset_train_split: partial(files.load_files, paths, extras)}
    with _explain_load_errors(name):
        local = _find_saved_splits(Path(path), script.dataset_train_split) or _find_table_splits(
            path, extras, name=script.dataset_config
        )
        if not local:
            return _wrap_loaded_splits(
                datasets.load_dataset(path, name=script.dataset_config, streaming=script.dataset_streaming)
            )
    if script.dataset_streaming:
        return {split: partial(_read_as_stream, read) for split, read in local.items()}
    return local


def load_mixture(mixture: Any, extras: ExtraKeys) -> Splits:
    """Of TRL's `datasets` key."""
    parts = [_load_mixture_entry(entry, mixture.streaming, extras) for entry in mixture.datasets]
    fractions = [entry.fraction for entry in mixture.datasets]
    if any(fraction is not None for fraction in fractions):
        if mixture.streaming:
            raise UsageError("A streamed mixture cannot have a `fraction`. Remove it, or `streaming`.")
        parts = _apply_fractions(parts, fractions)
    names = [f"{entry.path} (entry {number})" for number, entry in enumerate(mixture.datasets, 1)]
    whole = files.concatenate(dict(zip(names, parts, strict=True)), extras)
    if mixture.test_split_size is None:
        return _wrap_loaded_splits({"train": whole})
    with _explain_load_errors("mixture"):  # seeded, so that every rank, a resumed run and `eval` hold the same rows out
        return _wrap_loaded_splits(whole.train_test_split(test_size=mixture.test_split_size, seed=0))


@contextmanager
def _explain_load_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # the hub, the network and each format have errors of their own
        cause = (error.__cause__ or error) if isinstance(error, DatasetGenerationError) else error
        cure = f". {_UTF8_FIX}" if "utf-8" in str(cause).lower() else ""
        raise UsageError(f"Cannot load the dataset {name}: {type(cause).__name__}: {cause}{cure}") from None


def _wrap_loaded_splits(splits: Mapping[str, Any]) -> Splits:
    return {str(split): partial(splits.__getitem__, split) for split in splits}


def _read_as_stream(read: Callable[[], Any]) -> Any:
    return read().to_iterable_dataset()


def _find_data_files(name: str) -> list[Path]:
    """The data files that a file's name or a pattern stands for. A folder or a hub id stands for none."""
    path, formats = Path(name), ", ".join(FORMATS)
    if path.is_dir():
        return []
    if path.is_file() or not glob.has_magic(name):
        if detect_format(path):
            return [path]
        if path.is_file():
            raise UsageError(f"Cannot tell the format of {name}. Save it as one of {formats}.")
        if name.startswith((".", os.sep)):
            raise UsageError(f"Cannot load the dataset {name}: there is no such file or folder.")
        return []
    found = [Path(match) for match in sorted(glob.glob(name, recursive=True))]
    paths = [path for path in found if path.is_file() and detect_format(path)]
    if not paths:
        raise UsageError(f"The pattern {name} matches no data file ({formats}).")
    return paths


def _find_saved_splits(folder: Path, only_split: str) -> Splits:
    """Of a folder that `save_to_disk` wrote, or that holds one such folder for each split."""
    if _is_saved_dataset(folder):
        return {only_split: partial(_load_from_disk, folder)}
    children = sorted(folder.iterdir()) if folder.is_dir() else []
    saved = [child for child in children if _is_saved_dataset(child)]
    if any(detect_format(child) and child.name != "dataset_dict.json" for child in children):
        saved = saved if (folder / "dataset_dict.json").is_file() else []  # a saved copy beside the data files
    return {child.name: partial(_load_from_disk, child) for child in saved}


def _is_saved_dataset(folder: Path) -> bool:
    return os.path.isfile(folder / "state.json") and os.path.isfile(folder / "dataset_info.json")


def _load_from_disk(folder: Path) -> Any:
    with _explain_load_errors(
        str(folder)
    ):  # in memory, or each change of columns would leave a cache file in the folder
        return datasets.load_from_disk(str(folder), keep_in_memory=True).with_format(None)


def _find_table_splits(path: str, extras: ExtraKeys, **options: Any) -> Splits:
    """Of a folder of data files, or a loader's local `data_files`. Empty for what `datasets` reads as typed."""
    is_folder = os.path.isdir(path) and path not in FORMAT_LOADERS
    if not is_folder and path not in FORMAT_LOADERS:
        return {}
    is_plain_folder = is_folder and not any(options.values()) and not _has_dataset_card(Path(path))
    listed = _list_files_by_split(Path(path)) if is_plain_folder else {}
    if not _is_unreadable_by_datasets(listed):
        builder = datasets.load_dataset_builder(path, **options)
        chosen = {str(split): [Path(file) for file in own] for split, own in builder.config.data_files.items()}
        _warn_of_other_formats(path, listed, chosen)
        if not _would_guess_types(builder, [file for own in chosen.values() for file in own]):
            return {}
        listed = chosen
    return {split: partial(files.load_files, paths, extras, fills_structs=False) for split, paths in listed.items()}


def _has_dataset_card(folder: Path) -> bool:
    """Whether a dataset card may say which files make which split."""
    readme = folder / "README.md"
    return (folder / ".huggingface.yaml").is_file() or (readme.is_file() and readme.read_bytes().startswith(b"---"))


def _list_files_by_split(folder: Path) -> dict[str, list[Path]]:
    """A folder's data files, in the splits that `datasets` infers from their names."""
    base = folder.resolve().as_posix()
    found = DataFilesDict.from_patterns(get_data_patterns(base), base_path=base)
    listed = {str(split): [path for path in map(Path, own) if detect_format(path)] for split, own in found.items()}
    return {split: paths for split, paths in listed.items() if paths}


def _is_unreadable_by_datasets(listed: Mapping[str, list[Path]]) -> bool:
    """Whether each split has one format, yet they are workbooks or differ, which `datasets` refuses."""
    formats = [{detect_format(path) for path in paths} for paths in listed.values()]
    together = {suffix for own in formats for suffix in own}
    return all(len(own) == 1 for own in formats) and (len(together) > 1 or ".xlsx" in together)


def _warn_of_other_formats(path: str, listed: Mapping[str, list[Path]], chosen: Mapping[str, list[Path]]) -> None:
    read = {file.resolve() for own in chosen.values() for file in own}
    left_out = [file.name for own in listed.values() for file in own if file.resolve() not in read]
    if left_out:
        logger.warning(
            f"{path} holds files of several formats, and only one format is read. Left out: {', '.join(left_out[:5])}. "
            f"To read them all, give a pattern, such as {os.path.join(path, '*')}."
        )


def _would_guess_types(builder: Any, paths: list[Path]) -> bool:
    """Whether these are local tables whose types `datasets` would guess, making 7 of `007`."""
    if builder.name not in ("csv", "json") or builder.info.features:
        return False
    if any(getattr(builder.config, option, None) for option in ("field", "names", "column_names")):  # from a card
        return False
    if not all(path.is_file() and detect_format(path) for path in paths):
        return False
    return builder.name == "csv" or sum(path.stat().st_size for path in paths) < _LARGE_JSON_BYTES


def _load_mixture_entry(entry: Any, streaming: bool, extras: ExtraKeys) -> Any:
    """The rows of one entry of a mixture."""
    path = os.path.expanduser(entry.path)
    options = {"name": entry.name, "data_dir": entry.data_dir, "data_files": entry.data_files}
    with _explain_load_errors(entry.path):
        if paths := _find_data_files(path):
            local: Splits = {"train": partial(files.load_files, paths, extras)}
        else:
            saved = {} if entry.data_files else _find_saved_splits(Path(path, entry.data_dir or ""), "train")
            local = saved or _find_table_splits(path, extras, **options)
        if local:
            rows = _select_split_spec(local, entry.split, entry.path, extras)
            rows = rows.to_iterable_dataset() if streaming else rows
        else:
            rows = datasets.load_dataset(path, split=entry.split, streaming=streaming, **options)
        return rows if entry.columns is None else rows.select_columns(entry.columns)


def _select_split_spec(splits: Splits, spec: str, source: str, extras: ExtraKeys) -> Any:
    """The rows that a `split` such as `train[:10%]+test` stands for."""
    if spec == "all":
        spec = "+".join(splits)
    names = [term.partition("[")[0].strip() for term in spec.split("+")]
    for name in names:
        if name not in splits:
            raise UsageError(f"{source}: {describe_unknown('dataset split', name, splits)} Set its `split`.")
    loaded = {name: splits[name]() for name in names}
    spans = datasets.ReadInstruction.from_spec(spec).to_absolute({name: len(rows) for name, rows in loaded.items()})
    pieces = [loaded[span.splitname].select(range(span.from_, span.to)) for span in spans]
    return files.concatenate({f"{source} (part {number})": piece for number, piece in enumerate(pieces, 1)}, extras)


def _apply_fractions(parts: list[Any], fractions: list[Any]) -> list[Any]:
    """The first rows of each part: as many as give these shares with no row used twice."""
    if not all(isinstance(fraction, int | float) and fraction >= 0 for fraction in fractions) or not any(fractions):
        raise UsageError("Give every entry of `datasets` a `fraction` that is a positive number, or give none.")
    shares = [fraction / sum(fractions) for fraction in fractions]
    size = min(len(part) / share for part, share in zip(parts, shares, strict=True) if share)
    return [part.select(range(round(share * size))) for part, share in zip(parts, shares, strict=True)]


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


def load_held_out(script: Any, mixture: Any, extras: ExtraKeys, splits: Splits | None = None) -> Any:
    """`splits` are those of the training data, if they have been found."""
    if extras.eval_columns is None:
        return _read_held_out(script, mixture, extras, splits)
    names: dict[str, Any] = {f"{role}_column": extras.eval_columns.get(role, role) for role in _STANDARD_COLUMNS}
    try:
        return _read_held_out(script, mixture, dataclasses.replace(extras, **names), splits)
    except UsageError as error:
        raise UsageError(f"In the held-out set, whose columns eval_columns names: {error}") from None


def _read_held_out(script: Any, mixture: Any, extras: ExtraKeys, splits: Splits | None) -> Any:
    if extras.eval_dataset_name:
        splits = find_splits(extras.eval_dataset_name, script, extras)
        if len(splits) == 1:
            (read,) = splits.values()
            return _standardize(read(), script, extras)
    elif splits is None:
        splits = _find_training_splits(script, mixture, extras)
    return _standardize(
        _read_split(splits, script.dataset_test_split, "eval_dataset_name or dataset_test_split"), script, extras
    )


def _find_training_splits(script: Any, mixture: Any, extras: ExtraKeys) -> Splits:
    if mixture.datasets:
        return load_mixture(mixture, extras)
    return find_splits(script.dataset_name, script, extras)


def _read_split(splits: Splits, name: str, key: str) -> Any:
    if "[" in name:  # a single file would take it for its split's name, and give all its rows
        raise UsageError(f"{key} is {name!r}, but takes no slice. List the data under `datasets`, with that `split`.")
    if name not in splits:
        raise UsageError(f"{describe_unknown('dataset split', name, splits)} Set {key}.")
    return splits[name]()


def _standardize(dataset: Any, script: Any, extras: ExtraKeys) -> Any:
    entries = parsing.parse_reward_entries(getattr(script, "reward_funcs", None))
    return columns.standardize_columns(dataset, extras, [entry.name for entry in entries])
