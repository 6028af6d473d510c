"""Makes one dataset of local data files."""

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

_MAX_DEPTH = 32
"""The most levels of lists and structs in a value. Arrow and `datasets` fail on values that are much deeper."""
logger = logging.getLogger("trl_ext")


def load_files(paths: Sequence[Path], extras: ExtraKeys, fills_structs: bool = True) -> Any:
    """The rows of each file in turn. A faulty prompt is named with its file and line.

    With `fills_structs`, a struct gets None for each field that only other rows have. TRL's loader adds none.
    """
    if all(formats.detect_format(path) == ".parquet" for path in paths):
        return concatenate({str(path): _load_parquet(path, extras) for path in paths}, extras)
    rows: formats.LocatedRows = []
    names: dict[str, list[str]] = {}
    for path in paths:
        if own := formats.read_rows(path, extras.prompt_column, extras.dataset_encoding):
            spelling = _match_column_names((name for _, row in own for name in row), names)
            names[str(path)] = list(spelling.values())
            rows += [(f"{path}, {place}", {spelling[name]: row[name] for name in row}) for place, row in own]
    source = str(paths[0]) if len(paths) == 1 else f"The data of {paths[0]} and the other files"
    if not rows:
        raise UsageError(f"{source} has no rows.")
    _warn_of_missing_columns(names, extras)
    return _rows_to_dataset(rows, source, extras, fills_structs)


def concatenate(parts: Mapping[str, Any], extras: ExtraKeys) -> Any:
    """One dataset after another. A column of numbers in one, and of text in another, becomes text."""
    if len(parts) == 1:
        return next(iter(parts.values()))
    aligned = []
    names: dict[str, list[str]] = {}
    for source, part in parts.items():
        if part.column_names:  # a stream may not know them
            spelling = _match_column_names(part.column_names, names)
            names[source] = list(spelling.values())
            if changes := {old: new for old, new in spelling.items() if old != new}:
                part = part.rename_columns(changes)
        aligned.append(part)
    _warn_of_missing_columns(names, extras)
    kinds = [{name: getattr(kind, "dtype", "") for name, kind in (part.features or {}).items()} for part in aligned]
    for name in dict.fromkeys(name for own in kinds for name in own):
        if common := _common_type({own[name] for own in kinds if name in own}):
            aligned = [
                part.cast_column(name, datasets.Value(common)) if name in own else part
                for part, own in zip(aligned, kinds, strict=True)
            ]
    try:
        return datasets.concatenate_datasets(aligned)
    except (ValueError, TypeError) as error:
        raise UsageError(f"Cannot join {', '.join(parts)}. Give each column one kind of value. {error}") from None


def _common_type(types: set[str]) -> str | None:
    """The type that holds all of these, if they differ and are numbers or text."""
    types = types - {"null"}
    texts = types & {"string", "large_string"}
    if len(types) < 2 or not all(kind.startswith(("int", "uint", "float")) for kind in types - texts):
        return None
    if texts:
        return "string"
    return "float64" if any(kind.startswith("float") for kind in types) else "int64"


def _load_parquet(path: Path, extras: ExtraKeys) -> Any:
    """With the file's own types, such as images."""
    table = formats.read_parquet(path)
    if not table.num_rows:
        raise UsageError(f"{path} has no rows.")
    sample = table.slice(0, SAMPLE_ROWS).to_pylist()
    _check_depth([(f"{path}, row {number}", row) for number, row in enumerate(sample, 1)], ())
    if source := columns.locate_columns(sample, extras, is_part=True).get("prompt"):
        prompts = (row for batch in table.select(source[:1]).to_batches(1000) for row in batch.to_pylist())
        _check_prompts(((f"{path}, row {number}", row) for number, row in enumerate(prompts, 1)), source, extras)
    for index, field in enumerate(table.schema):
        if pyarrow.types.is_map(field.type):  # which `datasets` has no type for
            structs = [None if pairs is None else dict(pairs) for pairs in table[index].to_pylist()]
            table = table.set_column(index, field.name, pyarrow.array(structs))
    try:
        return datasets.Dataset(table)
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} has a column of a type that cannot be read ({error}). Leave it out.") from None


def _rows_to_dataset(rows: formats.LocatedRows, source: str, extras: ExtraKeys, fills_structs: bool) -> Any:
    names = dict.fromkeys(name for _, row in rows for name in row)
    paths = columns.locate_columns([names | row for _, row in rows[:SAMPLE_ROWS]], extras, is_part=True)
    _check_depth(rows, {path[0] for path in paths.values()})
    table = {name: _unify_types([row.get(name) for _, row in rows]) for name in names}
    if prompt := paths.pop("prompt", None):
        _check_prompts(rows, prompt, extras)
        table[prompt[0]] = [columns.parse_chat(cell) for cell in table[prompt[0]]]
    for column, *fields in paths.values():
        table[column] = _unify_answer_types(table[column], fields)
    chats = prompt[0] if prompt and len(prompt) == 1 else None  # chat templates ask whether a message has a field
    parts = [_build_column(name, values, fills_structs and name != chats, source) for name, values in table.items()]
    return datasets.concatenate_datasets(parts, axis=1)


def _build_column(name: str, values: list[Any], fills_structs: bool, source: str) -> Any:
    """A dataset of one column. Values that no one Arrow type holds are stored as JSON, and read back as they were."""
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


def _has_one_type(values: list[Any], fills_structs: bool) -> bool:
    try:
        array = pyarrow.array(values)
    except (ValueError, TypeError, OverflowError):
        return False
    return fills_structs or not pyarrow.types.is_nested(array.type) or bool(array.to_pylist() == values)


def _check_depth(rows: formats.LocatedRows, parsed_columns: Container[str]) -> None:
    """Refuse a value that is nested too deeply. In `parsed_columns`, a text that spells a struct counts as one."""
    for place, row in rows:
        for name, cell in row.items():
            if columns.nesting_depth(columns.parse_struct(cell) if name in parsed_columns else cell) > _MAX_DEPTH:
                raise UsageError(
                    f"{place}: {name!r} is nested over {_MAX_DEPTH} levels deep. Flatten it, or remove it."
                )


def _check_prompts(rows: Iterable[tuple[str, Mapping[str, Any]]], source: Sequence[str], extras: ExtraKeys) -> None:
    first = None
    for place, row in rows:
        prompt = columns.parse_chat(columns.value_at(source, row))
        if first is None:
            first = prompt
        if fault := columns.find_prompt_problem(prompt, first, may_be_blank=bool(extras.environment_factory)):
            raise UsageError(f"{place}: {'.'.join(source)!r} {fault}.")


def _match_column_names(names: Iterable[str], earlier: Mapping[str, list[str]]) -> dict[str, str]:
    """For each of a file's columns, the name that an earlier file gives it, if only case or spacing differs."""
    own = dict.fromkeys(names)
    others = [other for theirs in earlier.values() for other in theirs if other not in own]
    return {name: next((other for other in others if columns.is_same_name(name, other)), name) for name in own}


def _warn_of_missing_columns(names: Mapping[str, Iterable[str]], extras: ExtraKeys) -> None:
    """Of a file that lacks the answers or solutions which another has."""
    for wanted in (extras.answer_column, extras.solution_column):
        lacking = [source for source, own in names.items() if not any(columns.leads_to(name, wanted) for name in own)]
        if 0 < len(lacking) < len(names):
            logger.warning(f"{lacking[0]} has no column {wanted!r}, as the other data does, so its rows get none.")


def _unify_answer_types(values: list[Any], fields: Sequence[str]) -> list[Any]:
    """With the answers or solutions at `fields` all of one kind. One beside lists of several becomes a list of one."""
    if fields:
        key = fields[0]
        holders = [value for value in values if isinstance(value, dict) and key in value]
        for holder, gold in zip(
            holders, _unify_answer_types([holder[key] for holder in holders], fields[1:]), strict=True
        ):
            holder[key] = gold
        return values
    if not any(isinstance(value, list) and not is_chat(value) and value for value in values):
        return _unify_types(values)
    lists = [value if isinstance(value, list | None) else [value] for value in values]
    items = iter(_unify_types([item for own in lists for item in own or ()]))
    return [None if own is None else [next(items) for _ in own] for own in lists]


def _unify_types(values: list[Any]) -> list[Any]:
    """A column has one type, so numbers beside text, and integers too long for Arrow, become text."""
    given = [value for value in values if value is not None]
    is_scalar = all(isinstance(value, str | int | float) for value in given)
    if is_scalar and any(isinstance(value, str) or (isinstance(value, int) and abs(value) >= 2**53) for value in given):
        return [_to_original_text(value) for value in values]
    return values


def _to_original_text(value: Any) -> str | None:
    if isinstance(value, str | None):
        return value
    if value != value:  # NaN, which is how pandas writes an empty cell
        return None
    return value.text if isinstance(value, formats.JsonNumber) else json.dumps(value)
