"""Tables for the terminal. What goes into them stays text, never markup."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    columns = [Column(header, overflow="fold", no_wrap=i == 0) for i, header in enumerate(headers)]
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 120 if len(headers) < 6 else 200
    console.print(table)
