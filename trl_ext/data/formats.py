"""Parses one local data file into rows: JSON, JSON Lines, CSV, TSV, Parquet or Excel, compressed or not.

Each row keeps its location in the file, for error messages. The cells of CSV, TSV and Excel files stay text, so that an
answer such as `007` is not turned into a number.
"""

import bz2
import codecs
import csv
import datetime
import gzip
import io
import json
import logging
import lzma
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from trl_ext.data.columns import leads_to
from trl_ext.errors import UsageError
from trl_ext.recipe.parsing import decode_text, read_bytes

logger = logging.getLogger("trl_ext")

_FORMULA_CELL, _NUMBER_CELL = "f", "n"  # openpyxl's types of cell

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx")
LocatedRows = list[tuple[str, dict[str, Any]]]
"""Pairs of a location in the file, such as "line 3" or "row 3", and the row that is there."""

MAX_ROW_CHARACTERS = 10_000_000
_HEADER_SEARCH_LINES = 50
_ENCODING_FIX = "name it, as in `dataset_encoding: cp1252` for a file from Western European Windows or Excel"
_JSON_RULES = "JSON allows no comments, single quotes or trailing commas."
_DECIMAL_COMMA = re.compile(r"-?\d+([. \xa0]\d{3})*,\d+")
_TOTALS_LABELS = ("total", "totals", "grand total")


class JsonNumber(float):
    """A float from a JSON file that keeps its original text."""

    text: str

    def __new__(cls, text: str) -> "JsonNumber":
        number = super().__new__(cls, text)
        number.text = text
        return number


def detect_format(path: Path) -> str | None:
    """Return the file's suffix in `FORMATS`, ignoring any compression suffix. None if it is not a data file."""
    suffix = path.suffix.lower()
    if suffix in _DECOMPRESSORS:
        suffix = Path(path.stem).suffix.lower()
    is_excel_lock_file = path.name.startswith("~$")
    return suffix if suffix in FORMATS and not is_excel_lock_file else None


def read_rows(path: Path, prompt_column: str, encoding: str | None) -> LocatedRows:
    """Parse a data file into rows.

    Args:
        path: A file for which `detect_format` gives a format.
        prompt_column: The recipe's `prompt_column`, by which the header of a table is recognised.
        encoding: The recipe's `dataset_encoding`. It is used only if the file is not valid Unicode.
    """
    suffix = detect_format(path)
    if suffix == ".parquet":
        return [(f"row {number}", row) for number, row in enumerate(read_parquet(path).to_pylist(), 1)]
    if suffix == ".xlsx":
        return _read_workbook(path, prompt_column)
    data = _read_decompressed(path)
    try:
        text = decode_text(data, path, None, _ENCODING_FIX)
    except UsageError:  # dataset_encoding is only for files that are not Unicode, since it would garble the others
        if encoding is None or data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise
        text = decode_text(data, path, encoding, "correct dataset_encoding")
    return _read_delimited(path, text, prompt_column) if suffix in (".csv", ".tsv") else _read_json(path, text)


def read_parquet(path: Path) -> Any:
    """Read a Parquet file as an Arrow table."""
    import pyarrow.parquet

    data = _read_decompressed(path)
    try:
        return pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).read()
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path} as Parquet: {error}") from None


# Compression


def _read_decompressed(path: Path) -> bytes:
    data, decompress = read_bytes(path), _DECOMPRESSORS.get(path.suffix.lower())
    try:
        return decompress(data) if decompress else data
    except (OSError, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"Cannot decompress {path}: {error}. Check that the file is complete, and that its suffix is right."
        ) from None


def _unzstd(data: bytes) -> bytes:
    import pyarrow

    return bytes(pyarrow.input_stream(pyarrow.py_buffer(data), compression="zstd").read())


def _unzip(data: bytes) -> bytes:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
        if len(names) != 1:
            raise ValueError(f"it holds {len(names)} files, and not one")
        return archive.read(names[0])


_DECOMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
    ".zst": _unzstd,
    ".zip": _unzip,
}


# JSON


def _read_json(path: Path, text: str) -> LocatedRows:
    """Read a sequence of JSON objects, usually one on each line, or a JSON list of objects."""
    rows: LocatedRows = []
    for line, value in _iter_json_values(path, text):
        items = (
            [(f"row {n}", item) for n, item in enumerate(value, 1)]
            if isinstance(value, list)
            else [(f"line {line}", value)]
        )
        for location, item in items:
            if not isinstance(item, dict):
                raise UsageError(f'{path}, {location}: each row must be an object, such as {{"prompt": "..."}}.')
        rows += items
    return rows


def _iter_json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Yield each top-level JSON value in the text, with the number of the line on which it starts."""
    decoder, position, line = json.JSONDecoder(parse_float=JsonNumber), 0, 1
    while position < len(text):
        end = position + 1
        if not text[position].isspace() and text[position] != "\ufeff":  # concatenated files keep their BOMs
            try:
                value, end = decoder.raw_decode(text, position)
            except json.JSONDecodeError as error:
                where = error.lineno if detect_format(path) == ".json" else line
                raise UsageError(f"{path}, line {where}: this is not valid JSON ({error.msg}). {_JSON_RULES}") from None
            except (RecursionError, ValueError):
                raise UsageError(
                    f"{path}, line {line}: a value is nested too deep, or a number too long. Simplify it, or remove it."
                ) from None
            if not isinstance(value, list) and end - position > MAX_ROW_CHARACTERS:
                raise _row_too_long_error(path, f"line {line}")
            yield line, value
        line += text.count("\n", position, end)
        position = end


# Tables: CSV and TSV, and what they share with Excel


def _read_delimited(path: Path, text: str, prompt_column: str) -> LocatedRows:
    """Read a CSV or TSV file. Its header is the first line that names the prompt column."""
    csv.field_size_limit(2**31 - 1)
    delimiter, start = _find_header(path, text, prompt_column)
    rows = _records_to_rows(path, _iter_delimited_records(path, text, delimiter, start), delimiter)
    if delimiter == ";":  # spreadsheets use it in countries where the comma is the decimal mark
        _warn_of_decimal_commas(path, rows)
    return rows


def _find_header(path: Path, text: str, prompt_column: str) -> tuple[str, int]:
    """Return the delimiter, and the number of lines above the header."""
    lines = text.split("\n", _HEADER_SEARCH_LINES)[:_HEADER_SEARCH_LINES]
    delimiters = "\t,;|" if detect_format(path) == ".tsv" else ",;\t|"
    for index, line in enumerate(lines):
        for delimiter in delimiters:
            if _is_header(next(csv.reader([line], delimiter=delimiter), []), prompt_column):
                return delimiter, index
    # No line has the prompt column. Take the first line, so that the later error can list its columns.
    return max(delimiters, key=lines[0].count), 0


def _is_header(cells: list[str], prompt_column: str) -> bool:
    return any(leads_to(cell, prompt_column) for cell in cells)


def _iter_delimited_records(path: Path, text: str, delimiter: str, start: int) -> Iterator[tuple[str, list[str]]]:
    """Yield the location and the cells of each record that is not empty, after skipping `start` lines."""
    table = text.split("\n", start)[-1]
    has_space_after_delimiter = f"{delimiter} " in table.partition("\n")[0]  # judged by the header
    reader = csv.reader(
        io.StringIO(table), delimiter=delimiter, strict=True, skipinitialspace=has_space_after_delimiter
    )
    line = start + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield f"line {line}", cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path}, line {line}: {error}. Close the quote, or double a quote inside a value.") from None


def _records_to_rows(path: Path, records: Iterator[tuple[str, list[str]]], delimiter: str | None) -> LocatedRows:
    """Turn lists of cells into rows, with the first list as the header. A final row of totals is dropped."""
    _, header = next(records, ("", list[str]()))
    names = [name.strip() for name in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UsageError(f"{path} has two columns named {repeated[0]!r}. Rename one.")
    rows: LocatedRows = []
    for location, cells in records:
        if any(cell.strip() for cell in cells[len(names) :]):
            raise UsageError(
                f"{path}, {location}: {len(cells)} values under {len(names)} columns. "
                f"Put quotes around a value that holds {delimiter!r}."
            )
        if sum(map(len, cells)) > MAX_ROW_CHARACTERS:
            raise _row_too_long_error(path, location)
        if cells != header:  # concatenated files repeat the header
            cells += [""] * (len(names) - len(cells))
            rows.append((location, {name: cell for name, cell in zip(names, cells, strict=False) if name}))
    if len(rows) > 1 and next(iter(rows[-1][1].values()), "").strip(" :").casefold() in _TOTALS_LABELS:
        location, _ = rows.pop()
        logger.warning(f"{path}, {location}: this row of totals is left out.")
    return rows


def _warn_of_decimal_commas(path: Path, rows: LocatedRows) -> None:
    for location, row in rows:
        for cell in row.values():
            if _DECIMAL_COMMA.fullmatch(cell.strip()):
                logger.warning(
                    f"{path}, {location}: {cell!r} stays as typed. If it is a decimal, write it with a point."
                )
                return


def _row_too_long_error(path: Path, location: str) -> UsageError:
    return UsageError(
        f"{path}, {location}: the row has over {MAX_ROW_CHARACTERS:,} characters. Shorten it, or remove it."
    )


# Excel


def _read_workbook(path: Path, prompt_column: str) -> LocatedRows:
    """Read the first visible sheet whose header names the prompt column."""
    sheets = _load_visible_sheets(path, _read_decompressed(path))
    with_header = []
    for sheet in sheets:
        top = islice(sheet.records(), _HEADER_SEARCH_LINES)
        start = next((index for index, (_, cells) in enumerate(top) if _is_header(cells, prompt_column)), None)
        if start is not None:
            with_header.append((sheet, start))
    if not sheets:
        return []
    # If no sheet has the prompt column, read the first sheet, so that the later error can list its columns.
    sheet, start = with_header[0] if with_header else (sheets[0], 0)
    if len(with_header) > 1:
        others = ", ".join(repr(other.name) for other, _ in with_header[1:])
        logger.warning(f"{path}: only the sheet {sheet.name!r} is read. To use {others}, save each as a file.")
    sheet.check()
    return _records_to_rows(path, islice(sheet.records(), start, None), delimiter=None)


@dataclass(frozen=True)
class _Sheet:
    """One sheet of an Excel workbook."""

    path: Path
    results: Any
    """The openpyxl sheet, with the stored result of each formula."""
    formulas: Any
    """The same sheet, with each formula in place of its result."""

    @property
    def name(self) -> str:
        return str(self.results.title)

    def records(self) -> Iterator[tuple[str, list[str]]]:
        """Yield the location and the cells, as text, of each row that is not empty."""
        for number, row in enumerate(self.results.iter_rows(), 1):
            cells = [_cell_text(cell) for cell in row]
            if any(cell.strip() for cell in cells):
                yield f"row {number}", cells

    def check(self) -> None:
        """Reject a formula without a stored result, and warn of dates: Excel turns an answer such as 1/2 into one."""
        cells = [cell for row in self.results.iter_rows() for cell in row]
        for cell in cells:
            is_blank = cell.value is None and cell.data_type == _NUMBER_CELL
            if is_blank and self.formulas[cell.coordinate].data_type == _FORMULA_CELL:
                raise UsageError(
                    f"{self.path}, cell {cell.coordinate}: the formula has no stored result. "
                    "Open the file in a spreadsheet and save it again, or format the cell as text."
                )
        if dates := [cell for cell in cells if cell.value is not None and cell.is_date]:
            logger.warning(
                f"{self.path}, cell {dates[0].coordinate}: a date or time, the first of {len(dates):,}, is read as "
                f"{_cell_text(dates[0])!r}. If it was typed as something else, such as 1/2, format the column as text."
            )


def _load_visible_sheets(path: Path, data: bytes) -> list[_Sheet]:
    """Open a workbook from its bytes, and return the sheets that are not hidden."""
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # they concern styles and extensions, which are not read
            results = openpyxl.load_workbook(io.BytesIO(data), data_only=True)
            formulas = openpyxl.load_workbook(io.BytesIO(data))
    except Exception as error:  # zipfile, the XML parser and openpyxl each raise different types
        raise UsageError(f"Cannot read {path} as a workbook: {error}. Save it as .xlsx, with no password.") from None
    return [
        _Sheet(path, sheet, formulas[sheet.title]) for sheet in results.worksheets if sheet.sheet_state == "visible"
    ]


def _cell_text(cell: Any) -> str:
    """Return the value of an openpyxl cell as text."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return str(unescape(value)).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number_text(value, cell.number_format)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


def _number_text(value: float, number_format: str) -> str:
    """Format a number without the sheet's rounding, but with the leading zeros or percent sign that the sheet shows."""
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # a spreadsheet's precision
    if re.fullmatch(r"0(\.0+)?%", number_format):
        return f"{number.scaleb(2):f}%"
    if re.fullmatch("0+", number_format):
        return f"{number:f}".zfill(len(number_format))
    return f"{number:f}"
