"""The sheets of an Excel workbook, as rows of text."""

import datetime
import io
import logging
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from trl_ext.errors import UsageError

_FORMULA_CELL, _NUMBER_CELL = "f", "n"  # openpyxl's types of cell
logger = logging.getLogger("trl_ext")


@dataclass(frozen=True)
class _Sheet:
    path: Path
    results: Any
    formulas: Any
    """The same sheet, with each formula in place of its result."""

    @property
    def name(self) -> str:
        return str(self.results.title)

    def records(self) -> Iterator[tuple[str, list[str]]]:
        """Each row that is not empty, after its place."""
        for number, row in enumerate(self.results.iter_rows(), 1):
            cells = [_cell_text(cell) for cell in row]
            if any(cell.strip() for cell in cells):
                yield f"row {number}", cells

    def check(self) -> None:
        """Refuse a formula that has no result, and warn of dates, since Excel makes one of an answer such as 1/2."""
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
    """Those that are not hidden."""
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which are not read
            results = openpyxl.load_workbook(io.BytesIO(data), data_only=True)
            formulas = openpyxl.load_workbook(io.BytesIO(data))
    except Exception as error:  # the archive, its XML and each part have errors of their own
        raise UsageError(f"Cannot read {path} as a workbook: {error}. Save it as .xlsx, with no password.") from None
    return [
        _Sheet(path, sheet, formulas[sheet.title]) for sheet in results.worksheets if sheet.sheet_state == "visible"
    ]


def _cell_text(cell: Any) -> str:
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
    """In full, whatever the sheet rounds it to. Leading zeros and a percent sign are kept."""
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # a spreadsheet's precision
    if re.fullmatch(r"0(\.0+)?%", number_format):
        return f"{number.scaleb(2):f}%"
    if re.fullmatch("0+", number_format):
        return f"{number:f}".zfill(len(number_format))
    return f"{number:f}"
