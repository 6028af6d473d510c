"""Local data files, as rows that remember their line."""

import csv
import io
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trl_ext.errors import UsageError
from trl_ext.recipe.text import read_text

SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
Rows = list[tuple[str, dict[str, Any]]]
"""Each row, after its place in the file: "line 3", or "row 3"."""

LONGEST_ROW = 10_000_000
_TOTALS = ("total", "totals", "grand total")
logger = logging.getLogger("trl_ext")


class Number(float):
    """A JSON number that remembers how it was typed."""

    text: str

    def __new__(cls, text: str) -> "Number":
        number = super().__new__(cls, text)
        number.text = text
        return number


def same_name(one: str, other: str) -> bool:
    """Column names match whatever their case and spacing."""
    return "_".join(one.casefold().split()) == "_".join(other.casefold().split())


def read_rows(path: Path, prompt_column: str) -> Rows:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _parquet(path)
    text = read_text(path)
    return _json(path, text) if suffix in (".json", ".jsonl") else _delimited(path, text, prompt_column)


def _parquet(path: Path) -> Rows:
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path} as Parquet: {error}") from None
    return [(f"row {number}", row) for number, row in enumerate(rows, 1)]


def _json(path: Path, text: str) -> Rows:
    """One object after another, usually a line each, or one list of objects."""
    rows: Rows = []
    for line, value in _json_values(path, text):
        items = (
            [(f"row {n}", item) for n, item in enumerate(value, 1)]
            if isinstance(value, list)
            else [(f"line {line}", value)]
        )
        for place, item in items:
            if not isinstance(item, dict):
                raise UsageError(f'{path}, {place}: each row must be an object, such as {{"prompt": "..."}}.')
        rows += items
    return rows


def _json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    decoder, position, line = json.JSONDecoder(parse_float=Number), 0, 1
    while position < len(text):
        end = position + 1
        if not text[position].isspace() and text[position] != "\ufeff":  # joined files keep their byte-order marks
            try:
                value, end = decoder.raw_decode(text, position)
            except json.JSONDecodeError as error:
                where = line if path.suffix.lower() == ".jsonl" else error.lineno
                raise UsageError(f"{path}, line {where}: this is not valid JSON ({error.msg}).") from None
            except (RecursionError, ValueError) as error:
                raise UsageError(
                    f"{path}, line {line}: too deep, or a number too long ({type(error).__name__})."
                ) from None
            if not isinstance(value, list) and end - position > LONGEST_ROW:
                raise _too_long(path, line)
            yield line, value
        line += text.count("\n", position, end)
        position = end


def _delimited(path: Path, text: str, prompt_column: str) -> Rows:
    """Every cell stays text. The header is the first line that names the prompt column."""
    csv.field_size_limit(2**31 - 1)
    delimiter, start = _find_header(path, text, prompt_column)
    records = _records(path, text, delimiter, start)
    _, header = next(records, (0, list[str]()))
    names = [name.strip() for name in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UsageError(f"{path} has two columns named {repeated[0]!r}. Rename one.")
    rows: Rows = []
    for line, cells in records:
        if any(cell.strip() for cell in cells[len(names) :]):
            raise UsageError(
                f"{path}, line {line}: {len(cells)} values under {len(names)} columns. "
                f"Put quotes around a value that holds {delimiter!r}."
            )
        if sum(map(len, cells)) > LONGEST_ROW:
            raise _too_long(path, line)
        if cells != header:  # joined files repeat it
            cells += [""] * (len(names) - len(cells))
            rows.append((f"line {line}", {name: cell for name, cell in zip(names, cells, strict=False) if name}))
    if len(rows) > 1 and next(iter(rows[-1][1].values()), "").strip(" :").casefold() in _TOTALS:
        place, _ = rows.pop()
        logger.warning(f"{path}, {place}: this row of totals is left out.")
    return rows


def _too_long(path: Path, line: int) -> UsageError:
    return UsageError(f"{path}, line {line}: the row has over {LONGEST_ROW:,} characters. Shorten it, or remove it.")


def _find_header(path: Path, text: str, prompt_column: str) -> tuple[str, int]:
    """The delimiter, and the number of lines above the header."""
    lines = text.split("\n", 50)[:50]
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    for index, line in enumerate(lines):
        for delimiter in delimiters:
            if any(same_name(cell, prompt_column) for cell in next(csv.reader([line], delimiter=delimiter), [])):
                return delimiter, index
    return max(delimiters, key=lines[0].count), 0  # the missing column is reported with the names found here


def _records(path: Path, text: str, delimiter: str, start: int) -> Iterator[tuple[int, list[str]]]:
    table = text.split("\n", start)[-1]
    spaced = f"{delimiter} " in table.partition("\n")[0]  # as the header has it, so have the rows
    reader = csv.reader(io.StringIO(table), delimiter=delimiter, strict=True, skipinitialspace=spaced)
    line = start + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path}, line {line}: {error}. Close the quote, or double a quote inside a value.") from None
