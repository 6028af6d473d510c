"""Reads a dataset's solutions whole. One that is given as a chat keeps its reasoning and its calls of tools."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from trl_ext.api.episodes import encode_solution_turns
from trl_ext.api.types import Group, is_chat, parse_cell
from trl_ext.errors import UsageError
from trl_ext.utils.images import as_content_parts

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
"""Where a message holds its reasoning, in the various chat templates."""
SOLUTION_CHAT = "trl_ext_solution_chat"
"""A recipe gives the rewards a chat's last reply as `solution`, and keeps the chat in this column, as JSON."""


def read_solutions(group: Group, column: str) -> list[str]:
    """As `Group.texts`, but a chat gives all that the assistant wrote since it was last spoken to."""
    chats = parse_cell((column == "solution" and group.row.get(SOLUTION_CHAT)) or group.row.get(column))
    if not all(map(is_chat, chats)):
        return group.texts(column)
    return [text for text in map(_solution_of, chats) if text.strip()]


def _solution_of(chat: Sequence[Mapping[str, Any]]) -> str:
    """A plain reply is its text. Any other is a list of turns, which the policy's chat template will write."""
    chat = [{**message, "role": re.sub("^(model|gpt)$", "assistant", str(message["role"]).lower())} for message in chat]
    if chat[-1]["role"] != "assistant":
        return ""
    ending = list(takewhile(lambda message: message["role"] in ("assistant", "tool"), reversed(chat)))[::-1]
    turns: list[dict[str, Any]] = []
    for before, message in zip([None, *ending], ending, strict=False):
        if message["role"] == "assistant":
            if before is None or before["role"] == "tool" or turns[-1]["tool_calls"]:
                turns.append({"reasoning": "", "content": "", "tool_calls": []})
            _extend(turns[-1], message)
    is_plain = len(turns) == 1 and not (turns[0]["reasoning"] or turns[0]["tool_calls"])
    return str(turns[0]["content"]) if is_plain else encode_solution_turns(turns)


def _extend(turn: dict[str, Any], message: Mapping[str, Any]) -> None:
    """Add an assistant's message to the turn. A dataset gives None for each field that only other messages have."""
    thought, text = next((message[name] for name in REASONING_FIELDS if message.get(name)), ""), ""
    for part in as_content_parts(message.get("content") or ""):
        kind = part.get("type") or "text"
        if kind == "text":
            text += part.get("text") or ""
        elif kind in REASONING_FIELDS:
            thought += part.get(kind) or part.get("text") or ""
        else:
            raise UsageError(
                f"A solution has a part of type {kind!r}, which the policy cannot write. Give text, reasoning, and "
                "calls under `tool_calls`."
            )
    if thought and thought.strip() in text.partition("</think>")[0] and "</think>" in text:  # it is given twice
        text = text.partition("</think>")[2].lstrip()
    for name, more in (("reasoning", thought), ("content", text)):
        turn[name] = "\n\n".join(filter(None, [turn[name], more]))
    turn["tool_calls"] += map(_call, message.get("tool_calls") or filter(None, [message.get("function_call")]))


def _call(given: Mapping[str, Any]) -> dict[str, Any]:
    """A call as chat templates take it. APIs give the arguments as JSON text."""
    try:
        function = given.get("function") or given
        name, arguments = function["name"], function.get("arguments") or {}
        arguments = (
            json.loads(arguments)
            if isinstance(arguments, str)
            else {k: v for k, v in arguments.items() if v is not None}
        )
    except (AttributeError, KeyError, ValueError):
        raise UsageError(
            f"A solution has the call {given!r:.200}. Give each call a `name`, and `arguments` as a JSON object."
        ) from None
    return {"type": "function", "function": {"name": name, "arguments": arguments}}
