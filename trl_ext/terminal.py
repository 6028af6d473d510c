"""Tables and text for the terminal. What goes into them stays text, never markup or control codes."""

import re
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""All but the tab and the line feed, with the marks that reorder text, and halves of characters."""


def printable(text: str) -> str:
    """With each control character written out, as in `\\x1b`."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    columns = [Column(printable(header), overflow="fold", no_wrap=i == 0) for i, header in enumerate(headers)]
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(printable, row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 120 if len(headers) < 6 else 200
    console.print(table)
