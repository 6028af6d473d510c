"""Loads the training and held-out sets that a recipe names, with the standard columns.

A dataset's name may be a generated task, a file, a glob pattern, a folder or a hub id. TRL's `datasets` key lists a
mixture of those. Local tables are read by `files.py` wherever the `datasets` library would guess their types.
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

logger = logging.getLogger("trl_ext")

Splits = Mapping[str, Callable[[], Any]]
"""For the name of each split, a function that loads it. Only the splits that are used are ever read."""

_LARGE_JSON_BYTES = 2**30
"""From this total size on, a folder's JSON files are left to `datasets`, which does not hold them in memory."""
_UTF8_FIX = "Save it as UTF-8. Or name the file directly, to see the bad line or to use `dataset_encoding: cp1252`."

_STANDARD_COLUMNS: Final = ("prompt", "answer", "solution")


def load_datasets(script_args: Any, mixture: Any, extras: ExtraKeys, held_out: bool) -> tuple[Any, Any]:
    """Return the training set, and the held-out set if `held_out` is true or else None."""
    splits = _find_training_splits(script_args, mixture, extras)
    train = _standardize(
        _read_split(splits, script_args.dataset_train_split, "dataset_train_split"), script_args, extras
    )
    return train, load_held_out(script_args, mixture, extras, splits) if held_out else None


def load_held_out(script_args: Any, mixture: Any, extras: ExtraKeys, splits: Splits | None = None) -> Any:
    """Return the held-out set. Pass the training data's `splits` if they are at hand, to avoid finding them again."""
    if extras.eval_columns is None:
        return _read_held_out(script_args, mixture, extras, splits)
    names: dict[str, Any] = {f"{name}_column": extras.eval_columns.get(name, name) for name in _STANDARD_COLUMNS}
    try:
        return _read_held_out(script_args, mixture, dataclasses.replace(extras, **names), splits)
    except UsageError as error:
        raise UsageError(f"In the held-out set, whose columns eval_columns names: {error}") from None


def make_blank_prompts(size: int, extras: ExtraKeys) -> Any:
    """Return a training set of empty prompts, for an environment whose `reset` generates each task."""
    return columns.standardize_columns(datasets.Dataset.from_dict({"prompt": [""] * size}), extras, ())


def needs_download(script_args: Any, mixture: Any) -> bool:
    """Return whether loading the data may need files or the network. Only a generated task needs neither."""
    return bool(mixture.datasets) or not script_args.dataset_name.startswith(tasks.PREFIX)


def _read_held_out(script_args: Any, mixture: Any, extras: ExtraKeys, splits: Splits | None) -> Any:
    """Read `eval_dataset_name`, or else the training data's test split. If the former has one split, that is used."""
    if extras.eval_dataset_name:
        splits = find_splits(extras.eval_dataset_name, script_args, extras)
        if len(splits) == 1:
            (read,) = splits.values()
            return _standardize(read(), script_args, extras)
    elif splits is None:
        splits = _find_training_splits(script_args, mixture, extras)
    return _standardize(
        _read_split(splits, script_args.dataset_test_split, "eval_dataset_name or dataset_test_split"),
        script_args,
        extras,
    )


def _find_training_splits(script_args: Any, mixture: Any, extras: ExtraKeys) -> Splits:
    if mixture.datasets:
        return load_mixture(mixture, extras)
    return find_splits(script_args.dataset_name, script_args, extras)


def _read_split(splits: Splits, name: str, key: str) -> Any:
    """Load the split `name`. `key` is the recipe key that chose it, for error messages."""
    if "[" in name:  # a single file would treat it as the name of its one split, and give all its rows
        raise UsageError(f"{key} is {name!r}, but takes no slice. List the data under `datasets`, with that `split`.")
    if name not in splits:
        raise UsageError(f"{describe_unknown('dataset split', name, splits)} Set {key}.")
    return splits[name]()


def _standardize(dataset: Any, script_args: Any, extras: ExtraKeys) -> Any:
    entries = parsing.parse_reward_entries(getattr(script_args, "reward_funcs", None))
    return columns.standardize_columns(dataset, extras, [entry.name for entry in entries])


# One named dataset


def find_splits(name: str, script_args: Any, extras: ExtraKeys) -> Splits:
    """Return the splits of `dataset_name` or `eval_dataset_name`. Data without named splits is the training split."""
    if name.startswith(tasks.PREFIX):
        return {split: partial(datasets.Dataset.from_list, rows) for split, rows in tasks.build_splits(name).items()}
    path = os.path.expanduser(name)
    if paths := _find_data_files(path):
        return {script_args.dataset_train_split: partial(files.load_files, paths, extras)}
    with _explain_load_errors(name):
        saved = _find_saved_splits(Path(path), script_args.dataset_train_split)
        local = saved or _find_table_splits(path, extras, name=script_args.dataset_config)
        if not local:
            return _wrap_loaded_splits(
                datasets.load_dataset(path, name=script_args.dataset_config, streaming=script_args.dataset_streaming)
            )
    if script_args.dataset_streaming:
        return {split: partial(_read_as_stream, read) for split, read in local.items()}
    return local


@contextmanager
def _explain_load_errors(name: str) -> Iterator[None]:
    """Turn any error in the block into a UsageError that names the dataset."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # the hub, the network and each format raise different types
        cause = (error.__cause__ or error) if isinstance(error, DatasetGenerationError) else error
        fix = f". {_UTF8_FIX}" if "utf-8" in str(cause).lower() else ""
        raise UsageError(f"Cannot load the dataset {name}: {type(cause).__name__}: {cause}{fix}") from None


def _wrap_loaded_splits(splits: Mapping[str, Any]) -> Splits:
    return {str(split): partial(splits.__getitem__, split) for split in splits}


def _read_as_stream(read: Callable[[], Any]) -> Any:
    return read().to_iterable_dataset()


def _find_data_files(name: str) -> list[Path]:
    """Return the data files that a file name or a glob pattern refers to. A folder or a hub id gives an empty list."""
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
    """Return the splits of a folder written by `save_to_disk`, or of a folder with one such subfolder for each split.

    A single saved dataset becomes the split `only_split`. Any other folder gives no splits.
    """
    if _is_saved_dataset(folder):
        return {only_split: partial(_load_from_disk, folder)}
    children = sorted(folder.iterdir()) if folder.is_dir() else []
    saved = [child for child in children if _is_saved_dataset(child)]
    if any(detect_format(child) and child.name != "dataset_dict.json" for child in children):
        saved = saved if (folder / "dataset_dict.json").is_file() else []  # data files win over a saved copy
    return {child.name: partial(_load_from_disk, child) for child in saved}


def _is_saved_dataset(folder: Path) -> bool:
    return os.path.isfile(folder / "state.json") and os.path.isfile(folder / "dataset_info.json")


def _load_from_disk(folder: Path) -> Any:
    # Unless the data is in memory, each change of columns leaves a cache file in the user's folder.
    with _explain_load_errors(str(folder)):
        return datasets.load_from_disk(str(folder), keep_in_memory=True).with_format(None)


def _find_table_splits(path: str, extras: ExtraKeys, **options: Any) -> Splits:
    """Return the splits of a folder of data files, or of local `data_files`, to be read by `files.load_files`.

    The result is empty if the data should be left to `datasets.load_dataset`. `options` are that function's.
    """
    is_folder = os.path.isdir(path) and path not in FORMAT_LOADERS
    if not is_folder and path not in FORMAT_LOADERS:
        return {}
    is_plain_folder = is_folder and not any(options.values()) and not _has_dataset_card(Path(path))
    listed = _list_files_by_split(Path(path)) if is_plain_folder else {}
    if not _is_unreadable_by_datasets(listed):
        builder = datasets.load_dataset_builder(path, **options)
        chosen = {
            str(split): [Path(file) for file in split_files] for split, split_files in builder.config.data_files.items()
        }
        _warn_of_other_formats(path, listed, chosen)
        if not _would_guess_types(builder, [file for split_files in chosen.values() for file in split_files]):
            return {}
        listed = chosen
    return {split: partial(files.load_files, paths, extras, fills_structs=False) for split, paths in listed.items()}


def _has_dataset_card(folder: Path) -> bool:
    """Return whether the folder has a dataset card with metadata, which may assign files to splits."""
    readme = folder / "README.md"
    return (folder / ".huggingface.yaml").is_file() or (readme.is_file() and readme.read_bytes().startswith(b"---"))


def _list_files_by_split(folder: Path) -> dict[str, list[Path]]:
    """Return a folder's data files, grouped into the splits that `datasets` infers from their names."""
    base = folder.resolve().as_posix()
    found = DataFilesDict.from_patterns(get_data_patterns(base), base_path=base)
    listed = {
        str(split): [path for path in map(Path, split_files) if detect_format(path)]
        for split, split_files in found.items()
    }
    return {split: paths for split, paths in listed.items() if paths}


def _is_unreadable_by_datasets(listed: Mapping[str, list[Path]]) -> bool:
    """Return whether each split has one format, but `datasets` would reject them: formats differ, or one is Excel."""
    formats = [{detect_format(path) for path in paths} for paths in listed.values()]
    all_formats = {suffix for split_formats in formats for suffix in split_formats}
    return all(len(split_formats) == 1 for split_formats in formats) and (
        len(all_formats) > 1 or ".xlsx" in all_formats
    )


def _warn_of_other_formats(path: str, listed: Mapping[str, list[Path]], chosen: Mapping[str, list[Path]]) -> None:
    """Warn of the `listed` files that `datasets` has not `chosen`, since it reads only one format in a folder."""
    read = {file.resolve() for split_files in chosen.values() for file in split_files}
    left_out = [file.name for split_files in listed.values() for file in split_files if file.resolve() not in read]
    if left_out:
        logger.warning(
            f"{path} holds files of several formats, and only one format is read. Left out: {', '.join(left_out[:5])}. "
            f"To read them all, give a pattern, such as {os.path.join(path, '*')}."
        )


def _would_guess_types(builder: Any, paths: list[Path]) -> bool:
    """Return whether `datasets` would guess the column types of these local files, and so turn `007` into 7."""
    if builder.name not in ("csv", "json") or builder.info.features:
        return False
    if any(
        getattr(builder.config, option, None) for option in ("field", "names", "column_names")
    ):  # set by a dataset card
        return False
    if not all(path.is_file() and detect_format(path) for path in paths):
        return False
    return builder.name == "csv" or sum(path.stat().st_size for path in paths) < _LARGE_JSON_BYTES


# Mixtures


def load_mixture(mixture: Any, extras: ExtraKeys) -> Splits:
    """Load the entries of TRL's `datasets` key into a training split, and a test split if `test_split_size` is set."""
    parts = [_load_mixture_entry(entry, mixture.streaming, extras) for entry in mixture.datasets]
    fractions = [entry.fraction for entry in mixture.datasets]
    if any(fraction is not None for fraction in fractions):
        if mixture.streaming:
            raise UsageError(
                "A streamed mixture cannot have a `fraction`. Remove the `fraction`, or turn `streaming` off."
            )
        parts = _apply_fractions(parts, fractions)
    names = [f"{entry.path} (entry {number})" for number, entry in enumerate(mixture.datasets, 1)]
    combined = files.concatenate(dict(zip(names, parts, strict=True)), extras)
    if mixture.test_split_size is None:
        return _wrap_loaded_splits({"train": combined})
    # The seed is fixed, so that every rank, a resumed run and `trl-ext eval` all hold out the same rows.
    with _explain_load_errors("mixture"):
        return _wrap_loaded_splits(combined.train_test_split(test_size=mixture.test_split_size, seed=0))


def _load_mixture_entry(entry: Any, streaming: bool, extras: ExtraKeys) -> Any:
    """Load the rows of one entry of `datasets`."""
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
    """Return the rows that a `split` such as `train[:10%]+test` selects."""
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
    """Keep the first rows of each dataset: as many as possible in these proportions, without repeating any row."""
    if not all(isinstance(fraction, int | float) and fraction >= 0 for fraction in fractions) or not any(fractions):
        raise UsageError("Give every entry of `datasets` a `fraction` that is a positive number, or give none.")
    proportions = [fraction / sum(fractions) for fraction in fractions]
    size = min(len(part) / proportion for part, proportion in zip(parts, proportions, strict=True) if proportion)
    return [part.select(range(round(proportion * size))) for part, proportion in zip(parts, proportions, strict=True)]
