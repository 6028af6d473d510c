"""Builds one `Dataset` from local data files, reconciling column names and types that differ between rows or files."""

import json
import logging
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
import pyarrow

from trl_ext.api.types import is_chat
from trl_ext.data import columns, formats
from trl_ext.errors import UsageError
from trl_ext.recipe.schema import SAMPLE_ROWS, ExtraKeys

logger = logging.getLogger("trl_ext")

_MAX_DEPTH = 32
"""The deepest nesting of lists and structs allowed in a cell. Arrow and `datasets` fail on much deeper values."""


def load_files(paths: Sequence[Path], extras: ExtraKeys, fills_structs: bool = True) -> Any:
    """Return one dataset with the rows of all the files, in order. An error about a prompt names its file and line.

    Args:
        paths: The files, in any of `formats.FORMATS`.
        extras: The recipe's keys, which name the columns and the encoding.
        fills_structs: Whether a struct gets None for each field that only other rows have. Pass False for data that
            `trl grpo` can load too, since it adds no such fields.
    """
    if all(formats.detect_format(path) == ".parquet" for path in paths):
        return concatenate({str(path): _load_parquet(path, extras) for path in paths}, extras)
    rows: formats.LocatedRows = []
    columns_by_source: dict[str, list[str]] = {}
    for path in paths:
        if file_rows := formats.read_rows(path, extras.prompt_column, extras.dataset_encoding):
            spelling = _match_column_names((name for _, row in file_rows for name in row), columns_by_source)
            columns_by_source[str(path)] = list(spelling.values())
            rows += [
                (f"{path}, {location}", {spelling[name]: row[name] for name in row}) for location, row in file_rows
            ]
    source = str(paths[0]) if len(paths) == 1 else f"The data of {paths[0]} and the other files"
    if not rows:
        raise UsageError(f"{source} has no rows.")
    _warn_of_missing_columns(columns_by_source, extras)
    return _rows_to_dataset(rows, source, extras, fills_structs)


def concatenate(parts: Mapping[str, Any], extras: ExtraKeys) -> Any:
    """Concatenate datasets, which are keyed by a name for error messages.

    Columns whose names differ only in case or spacing are merged. A column that holds numbers in one dataset and text
    in another becomes text.
    """
    if len(parts) == 1:
        return next(iter(parts.values()))
    aligned = []
    columns_by_source: dict[str, list[str]] = {}
    for source, part in parts.items():
        if part.column_names:  # a stream may not know its columns
            spelling = _match_column_names(part.column_names, columns_by_source)
            columns_by_source[source] = list(spelling.values())
            if changes := {old: new for old, new in spelling.items() if old != new}:
                part = part.rename_columns(changes)
        aligned.append(part)
    _warn_of_missing_columns(columns_by_source, extras)
    types_by_part = [
        {name: getattr(feature, "dtype", "") for name, feature in (part.features or {}).items()} for part in aligned
    ]
    for name in dict.fromkeys(name for types in types_by_part for name in types):
        if common := _common_type({types[name] for types in types_by_part if name in types}):
            aligned = [
                part.cast_column(name, datasets.Value(common)) if name in types else part
                for part, types in zip(aligned, types_by_part, strict=True)
            ]
    try:
        return datasets.concatenate_datasets(aligned)
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"Cannot join {', '.join(parts)}. Give each column the same type in all of them. {error}"
        ) from None


def _load_parquet(path: Path, extras: ExtraKeys) -> Any:
    """Load a Parquet file, keeping its column types, such as images."""
    table = formats.read_parquet(path)
    if not table.num_rows:
        raise UsageError(f"{path} has no rows.")
    sample = table.slice(0, SAMPLE_ROWS).to_pylist()
    _check_depth([(f"{path}, row {number}", row) for number, row in enumerate(sample, 1)], ())
    if prompt_path := columns.locate_columns(sample, extras, is_part=True).get("prompt"):
        prompts = (row for batch in table.select(prompt_path[:1]).to_batches(1000) for row in batch.to_pylist())
        _check_prompts(((f"{path}, row {number}", row) for number, row in enumerate(prompts, 1)), prompt_path, extras)
    for index, field in enumerate(table.schema):
        if pyarrow.types.is_map(field.type):  # `datasets` has no map type, so maps become structs
            structs = [None if pairs is None else dict(pairs) for pairs in table[index].to_pylist()]
            table = table.set_column(index, field.name, pyarrow.array(structs))
    try:
        return datasets.Dataset(table)
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} has a column of a type that cannot be read ({error}). Leave it out.") from None


def _rows_to_dataset(rows: formats.LocatedRows, source: str, extras: ExtraKeys, fills_structs: bool) -> Any:
    """Check parsed rows, and build a dataset of them. `source` names their files in error messages."""
    names = dict.fromkeys(name for _, row in rows for name in row)
    paths = columns.locate_columns([names | row for _, row in rows[:SAMPLE_ROWS]], extras, is_part=True)
    _check_depth(rows, {path[0] for path in paths.values()})
    table = {name: _unify_types([row.get(name) for _, row in rows]) for name in names}
    if prompt_path := paths.pop("prompt", None):
        _check_prompts(rows, prompt_path, extras)
        table[prompt_path[0]] = [columns.parse_chat(cell) for cell in table[prompt_path[0]]]
    for column, *fields in paths.values():
        table[column] = _unify_answer_types(table[column], fields)
    # Messages must not gain empty fields, since chat templates test whether a field is present.
    chat_column = prompt_path[0] if prompt_path and len(prompt_path) == 1 else None
    parts = [
        _build_column(name, values, fills_structs and name != chat_column, source) for name, values in table.items()
    ]
    return datasets.concatenate_datasets(parts, axis=1)


def _build_column(name: str, values: list[Any], fills_structs: bool, source: str) -> Any:
    """Return a dataset of one column. Values that no single Arrow type can hold are stored as JSON."""
    if _has_one_type(values, fills_structs):
        return datasets.Dataset.from_dict({name: values})
    texts = [None if value is None else json.dumps(value) for value in values]
    column = datasets.Dataset.from_dict({name: texts}, features=datasets.Features({name: datasets.Json()}))
    for number, (value, stored) in enumerate(zip(values, column[name], strict=True), 1):
        if isinstance(stored, str) and stored != value:
            raise UsageError(
                f"{source}, row {number}: {name!r} holds a number too long to store, or a broken character. "
                "Put the number in quotes, or remove the character."
            )
    return column


# Checks


def _check_depth(rows: formats.LocatedRows, parsed_columns: Container[str]) -> None:
    """Raise a UsageError if a cell is nested too deeply. In `parsed_columns`, text that holds a struct counts too."""
    for location, row in rows:
        for name, cell in row.items():
            if columns.nesting_depth(columns.parse_struct(cell) if name in parsed_columns else cell) > _MAX_DEPTH:
                raise UsageError(
                    f"{location}: {name!r} is nested over {_MAX_DEPTH} levels deep. Flatten it, or remove it."
                )


def _check_prompts(
    rows: Iterable[tuple[str, Mapping[str, Any]]], prompt_path: Sequence[str], extras: ExtraKeys
) -> None:
    """Raise a UsageError for the first invalid prompt, naming its location."""
    first = None
    for location, row in rows:
        prompt = columns.parse_chat(columns.value_at(prompt_path, row))
        if first is None:
            first = prompt
        if problem := columns.find_prompt_problem(prompt, first, may_be_blank=bool(extras.environment_factory)):
            raise UsageError(f"{location}: {'.'.join(prompt_path)!r} {problem}.")


def _warn_of_missing_columns(columns_by_source: Mapping[str, Iterable[str]], extras: ExtraKeys) -> None:
    """Warn if some sources have the answer or solution column and others do not."""
    for wanted in (extras.answer_column, extras.solution_column):
        lacking = [
            source
            for source, names in columns_by_source.items()
            if not any(columns.leads_to(name, wanted) for name in names)
        ]
        if 0 < len(lacking) < len(columns_by_source):
            logger.warning(
                f"{lacking[0]} has no column {wanted!r}, although the other data has. Its rows get None there."
            )


# Reconciling names and types


def _match_column_names(names: Iterable[str], earlier: Mapping[str, list[str]]) -> dict[str, str]:
    """Map each of a file's column names to an earlier file's name for that column, or else to itself."""
    unique_names = dict.fromkeys(names)
    others = [other for earlier_names in earlier.values() for other in earlier_names if other not in unique_names]
    return {name: next((other for other in others if columns.is_same_name(name, other)), name) for name in unique_names}


def _common_type(types: set[str]) -> str | None:
    """Return the Arrow type that can hold all of `types`. None if they agree, or are not all numbers or text."""
    types = types - {"null"}
    text_types = types & {"string", "large_string"}
    if len(types) < 2 or not all(name.startswith(("int", "uint", "float")) for name in types - text_types):
        return None
    if text_types:
        return "string"
    return "float64" if any(name.startswith("float") for name in types) else "int64"


def _has_one_type(values: list[Any], fills_structs: bool) -> bool:
    """Return whether one Arrow type holds all the values, without adding fields to structs unless `fills_structs`."""
    try:
        array = pyarrow.array(values)
    except (ValueError, TypeError, OverflowError):
        return False
    return fills_structs or not pyarrow.types.is_nested(array.type) or bool(array.to_pylist() == values)


def _unify_answer_types(values: list[Any], fields: Sequence[str]) -> list[Any]:
    """Give one type to the answers or solutions in a column, which lie at the path `fields` within each cell.

    If some rows have a list of answers, each single answer becomes a list of one. Structs are changed in place.
    """
    if fields:
        key = fields[0]
        structs = [value for value in values if isinstance(value, dict) and key in value]
        unified = _unify_answer_types([struct[key] for struct in structs], fields[1:])
        for struct, answer in zip(structs, unified, strict=True):
            struct[key] = answer
        return values
    if not any(isinstance(value, list) and not is_chat(value) and value for value in values):
        return _unify_types(values)
    lists = [value if isinstance(value, list | None) else [value] for value in values]
    items = iter(_unify_types([item for answers in lists for item in answers or ()]))
    return [None if answers is None else [next(items) for _ in answers] for answers in lists]


def _unify_types(values: list[Any]) -> list[Any]:
    """Turn a column of scalars into text if it mixes numbers with text, or has an integer too large for a float."""
    given = [value for value in values if value is not None]
    is_scalar = all(isinstance(value, str | int | float) for value in given)
    if is_scalar and any(isinstance(value, str) or (isinstance(value, int) and abs(value) >= 2**53) for value in given):
        return [_to_original_text(value) for value in values]
    return values


def _to_original_text(value: Any) -> str | None:
    """Return a scalar as the text that the file had, so that `1.50` does not become `1.5`."""
    if isinstance(value, str | None):
        return value
    if value != value:  # NaN, which is how pandas writes an empty cell
        return None
    return value.text if isinstance(value, formats.JsonNumber) else json.dumps(value)
