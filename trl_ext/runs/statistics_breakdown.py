"""Splits the held-out prompts by the values of the columns in `eval_by`."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Columns = Mapping[str, Sequence[Any]]
"""Each column has one value for each prompt."""


def _break_down(prompts: Sequence[int], columns: Columns, measure: Callable[[Sequence[int]], Any]) -> dict[str, Any]:
    """The measure of all these prompts as `overall`, and of those that share a column's value as `by`."""
    by = {}
    for column, values in columns.items():
        parts = defaultdict(list)
        for prompt in prompts:
            parts[str(values[prompt])].append(prompt)
        by[column] = {value: measure(parts[value]) for value in sorted(parts, key=_natural_sort_key)}
    return {"overall": measure(prompts), "by": by}


def _label_subsets(result: Mapping[str, Any]) -> dict[str, Any]:
    """The parts of what `_break_down` gave, by their labels in a table."""
    parts = {f"{column} = {value}": part for column, values in result["by"].items() for value, part in values.items()}
    return {"all": result["overall"]} | parts


def _natural_sort_key(text: str) -> list[tuple[int, str]]:
    """So that "level 2" comes before "level 10"."""
    return [(len(part) if part.isdigit() else 0, part) for part in re.split(r"(\d+)", text)]
