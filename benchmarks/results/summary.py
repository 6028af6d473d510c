"""Shortens the full tables in benchmarks/results/README.md to the few columns that docs/results.md shows."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

FULL_TABLES = Path(__file__).with_name("README.md")
SUMMARY_PAGE = Path(__file__).parents[2] / "docs" / "results.md"

_CLAIM_COLUMNS = {
    "plugin": "plugin",
    "on": "task",
    "claim": "measure",
    "tuned GRPO → with it": "GRPO → plugin",
    "difference": "difference",
}
_PLUGIN_COLUMNS = {"": "plugin", "pass@1": "pass@1", "per step": "difference", "tokens to match": "tokens to match"}
_DEFAULTS_COLUMNS = {
    "plugin": "plugin",
    "on": "task",
    "plain GRPO": "GRPO",
    "at its defaults": "with our defaults",
    "difference": "difference",
    "with the paper's setting": "with the paper's settings",
}
SUMMARIES: dict[str, tuple[str, Mapping[str, str]]] = {
    "tuned-summary": ("second-round", _CLAIM_COLUMNS),
    "running-sums": ("accuracy", _PLUGIN_COLUMNS),
    "safe-defaults": ("defaults", _DEFAULTS_COLUMNS),
    "agent-summary": ("agents", _PLUGIN_COLUMNS),
}
"""For each table of the summary page: the full table that it shortens, and the columns to keep, with new headers."""


def summary_page() -> str:
    """Return the text of docs/results.md, with its tables rebuilt from the full ones."""
    full_tables, page = (path.read_text(encoding="utf-8") for path in (FULL_TABLES, SUMMARY_PAGE))
    for name, (source, columns) in SUMMARIES.items():
        headers, _, *rows = _parse_table(_find_block(full_tables, source)[1])
        kept = [headers.index(header) for header in columns]
        shortened = [[_shorten(row[index]) for index in kept] for row in rows]
        page = replace_block(page, name, table(list(columns.values()), shortened))
    return page


def replace_block(page: str, name: str, text: str) -> str:
    """Return the page with `text` between the markers `<!-- name -->` and `<!-- end -->`."""
    start, end = _find_block(page, name).span(1)
    return f"{page[:start]}{text}\n{page[end:]}"


def table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headers, ["---"] * len(headers), *rows))


def bold_if(text: str, condition: bool) -> str:
    return f"**{text}**" if condition else text


def _find_block(page: str, name: str) -> re.Match[str]:
    block = re.search(rf"(?s)<!-- {name} -->\n(.*?)<!-- end -->", page)
    if block is None:
        raise ValueError(f"The page has no table marked <!-- {name} -->.")
    return block


def _parse_table(text: str) -> list[list[str]]:
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]


def _shorten(cell: str) -> str:
    """Drop the details that only the full tables give: a claim's budget, and the options of a paper's setting."""
    return re.sub(r" at (equal .*|`.*`)$| in the last quarter$", "", cell)
