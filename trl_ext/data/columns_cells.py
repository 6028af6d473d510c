"""What one cell of a dataset may hold: text, a chat, or a struct with fields. A table holds the last two as text."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from trl_ext.api.types import is_chat
from trl_ext.prompts import message_text

_JSON_STRUCT_START, _PYTHON_STRUCT_START = (re.compile(rf"\s*(\[\s*)?\{{\s*{quote}") for quote in "\"'")
_VALID_MESSAGE_ROLE = re.compile(r"[a-z][a-z0-9_-]*")


def is_same_name(one: str, other: str) -> bool:
    """Column names match whatever their case and spacing."""
    return "_".join(one.casefold().split()) == "_".join(other.casefold().split())


def leads_to(column: str, name: str) -> bool:
    """Whether a name, which may be dotted, is that of a column or leads into it."""
    parts = name.split(".")
    return any(is_same_name(column, ".".join(parts[:end])) for end in range(1, len(parts) + 1))


def parse_struct(cell: Any, number: Callable[[str], Any] | None = str) -> Any:
    """The struct or list of structs that a text spells, as JSON or as pandas writes it. Any other cell is unchanged.

    As in any cell of a table, numbers stay as typed, unless `number` is None.
    """
    if not isinstance(cell, str):
        return cell
    try:
        if _JSON_STRUCT_START.match(cell):
            return json.loads(cell, parse_int=number, parse_float=number)
        if _PYTHON_STRUCT_START.match(cell):
            return json.loads(json.dumps(ast.literal_eval(cell.strip())), parse_int=number, parse_float=number)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # text that only starts like a struct
        pass
    return cell


def nesting_depth(cell: Any) -> int:
    """Count the levels of lists and structs in a cell, without recursion. A text or a number has none."""
    levels, values = 0, [cell]
    while nested := [value for value in values if isinstance(value, list | dict)]:
        levels += 1
        values = [item for value in nested for item in (value.values() if isinstance(value, dict) else value)]
    return levels


def parse_chat(cell: Any) -> Any:
    """The messages that a text spells. Any other cell is unchanged."""
    value = parse_struct(cell, number=None)
    return value if is_chat(value) else cell


def last_reply(chat: Sequence[Mapping[str, Any]]) -> str | None:
    """The text of the assistant's message that ends a chat, if one does."""
    return message_text({"content": None, **chat[-1]}) if chat[-1]["role"] == "assistant" else None


def find_path(name: str, row: Mapping[str, Any]) -> tuple[str, ...] | None:
    """The column, and the fields within it, that a name stands for. A column of that very name comes first."""
    if name in row:
        return (name,)
    for key in row:
        if is_same_name(key, name):
            return (key,)
    for key, cell in row.items():
        parts = name.split(".", key.count(".") + 1)
        if len(parts) > 1 and is_same_name(key, ".".join(parts[:-1])):
            fields = parse_struct(cell)
            if isinstance(fields, dict) and (rest := find_path(parts[-1], fields)):
                return (key, *rest)
    return None


def value_at(path: Sequence[str], row: Mapping[str, Any]) -> Any:
    """What `row` holds at a result of `find_path`, or None."""
    value: Any = row
    for key in path:
        fields = parse_struct(value)
        if not isinstance(fields, Mapping):
            return None
        value = fields.get(key)
    return value


def dotted_names(row: Mapping[str, Any], levels: int = 8) -> Iterator[str]:
    """The name of each column, and of each field within one, down to so many `levels`."""
    for key, cell in row.items():
        yield key
        fields = parse_struct(cell)
        if isinstance(fields, dict) and levels > 1:
            yield from (f"{key}.{name}" for name in dotted_names(fields, levels - 1))


def find_prompt_problem(prompt: Any, first: Any, may_be_blank: bool = False) -> str | None:
    """What is wrong with a prompt, given the dataset's first one."""
    contents = [message.get("content") or "" for message in prompt] if is_chat(prompt) else [prompt]
    is_blank = all(isinstance(content, str) and not content.strip() for content in contents)
    if prompt is None or prompt == [] or (is_blank and not may_be_blank):
        return "is empty. Fill it in, or remove the row"
    if not isinstance(prompt, str) and not is_chat(prompt):
        return 'must be text, or a list of messages such as {"role": "user", "content": "..."}'
    if isinstance(prompt, str) != isinstance(first, str):
        return "differs in kind from the first row's. Use text in every row, or chat messages in every row"
    for message in prompt if is_chat(prompt) else ():
        if not _VALID_MESSAGE_ROLE.fullmatch(
            str(message["role"] or "")
        ):  # many chat templates would silently leave the message out
            return f"has a message with the role {message['role']!r}. Write it in plain lower case, as in 'user'"
        if message["role"] == "user" and message.get("content") is None and not may_be_blank:
            return "has a user's message without `content`. Fill it in, or remove the row"
    return None
