"""Reads the gold answer in a dataset's cell."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from trl_ext.rewards.extraction import MAX_ANSWER_LENGTH, marked_answer, stated_answer, strip_answer
from trl_ext.rewards.reasoning import extract_text, without_reasoning

_LIST_OF_TEXTS = re.compile(r"""\[\s*(?:["'].*["']\s*)?\]""", re.DOTALL)  # `[1, 2]` is an interval
_NAME = re.compile(r"[^\\^=\d]*[^\W\d]{2}[^\\^=\d]*")  # words, with neither digits nor maths


def gold_answer(value: Any) -> str | None:
    """The final answer in a dataset's cell: a text, a worked solution, a number or a list. None if it is empty.

    A list gives its parts joined by commas, or, if it holds several names of one thing, the first.
    """
    parts = reference_parts(value)
    if not parts:
        return None
    return parts[0] if holds_aliases(value) else ", ".join(parts)


def count_unscorable_as_wrong(row: Mapping[str, Any], verdicts: Sequence[bool | None]) -> list[bool | None]:
    """Count each of a prompt's unscorable replies as wrong, or a policy could gain by writing such replies.

    The verdicts all stay None only if none is known and the dataset row's reference answer is empty.
    """
    cells = [row[column] for column in ("answer", "solution") if column in row]
    if all(verdict is None for verdict in verdicts) and cells and not any(map(reference_parts, cells)):
        return list(verdicts)
    return [bool(verdict) for verdict in verdicts]


def reference_parts(value: Any) -> list[str]:
    """The final answer of each item of a list, or of a single value."""
    if isinstance(value, np.ndarray):
        value = list(value.flat)
    if isinstance(value, Mapping) and "ground_truth" in value:  # verl's `reward_model`
        return reference_parts(value["ground_truth"])
    if isinstance(value, str) and _LIST_OF_TEXTS.fullmatch(value.strip()):
        value = _parsed(value.strip())
    if isinstance(value, list | tuple):
        if value and all(isinstance(item, Mapping) and "role" in item for item in value):
            return reference_parts(extract_text(value))
        return [part for item in value for part in reference_parts(item)]
    if value is None or value != value:  # a missing number is NaN
        return []
    if isinstance(value, float | np.floating | Decimal):
        return [_written_out(Decimal(str(value)))]
    text = str(value)
    reply = without_reasoning(text)
    # A dataset's reasoning is no guess, so its mark counts where the reply is empty.
    reply = reply if reply.strip() else re.sub(r"</?think>", "", text)
    answer = strip_answer(marked_answer(reply) or stated_answer(reply) or reply)
    return [answer] if answer else []


def reference_items(value: Any) -> list[str]:
    """The items in a cell, as they are written: those of a list, or the lines of a text."""
    if isinstance(value, Mapping):
        value = value.get("ground_truth")
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = _parsed(value.strip())
    items = value if isinstance(value, list | tuple | np.ndarray) else [value]
    return [line for item in items if item is not None and item == item for line in str(item).split("\n")]


def holds_aliases(value: Any) -> bool:
    """Question-answering sets list the names that count. Maths sets list the parts of one answer."""
    if isinstance(value, Mapping):
        value = value.get("ground_truth")
    if isinstance(value, str):  # the task may be to write this list, as in sorting
        return False
    parts = reference_parts(value)
    names = [part for part in parts if _NAME.fullmatch(part[:MAX_ANSWER_LENGTH])]
    return len(names) > len(parts) / 2


def _parsed(text: str) -> Any:
    """A list as JSON or Python writes it. Anything else stays text."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text


def _written_out(number: Decimal) -> str:
    """Without an exponent, and without the ".0" that a column of floats gives a whole number."""
    if number.is_infinite():
        return "\\infty" if number > 0 else "-\\infty"
    return format(number, "f").removesuffix(".0")
