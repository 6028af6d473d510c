"""Reads the worked solutions in a dataset column. A solution in chat format keeps its reasoning and tool calls."""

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
"""The message keys under which different chat templates expect the reasoning."""
SOLUTION_CHAT = "trl_ext_solution_chat"
"""The column in which a recipe keeps a solution's full chat, as JSON. `solution` then holds only the last reply."""


def read_solutions(group: Group, column: str) -> list[str]:
    """Return the solutions in a column of the group's dataset row.

    This is `Group.texts`, except that a chat gives all the assistant's turns since the last user or system message.
    """
    chats = parse_cell((column == "solution" and group.row.get(SOLUTION_CHAT)) or group.row.get(column))
    if not all(map(is_chat, chats)):
        return group.texts(column)
    return [text for text in map(_chat_to_solution, chats) if text.strip()]


def _chat_to_solution(chat: Sequence[Mapping[str, Any]]) -> str:
    """Convert a chat's final assistant turns to a solution. Return "" if the assistant did not write the last message.

    A single reply without reasoning or tool calls becomes its text. Anything else becomes an encoded list of turns,
    which the policy's chat template renders later.
    """
    chat = [{**message, "role": re.sub("^(model|gpt)$", "assistant", str(message["role"]).lower())} for message in chat]
    if chat[-1]["role"] != "assistant":
        return ""
    final_messages = list(takewhile(lambda message: message["role"] in ("assistant", "tool"), reversed(chat)))[::-1]
    turns: list[dict[str, Any]] = []
    for previous, message in zip([None, *final_messages], final_messages, strict=False):
        if message["role"] == "assistant":
            if previous is None or previous["role"] == "tool" or turns[-1]["tool_calls"]:
                turns.append({"reasoning": "", "content": "", "tool_calls": []})
            _append_message(turns[-1], message)
    is_plain = len(turns) == 1 and not (turns[0]["reasoning"] or turns[0]["tool_calls"])
    return str(turns[0]["content"]) if is_plain else encode_solution_turns(turns)


def _append_message(turn: dict[str, Any], message: Mapping[str, Any]) -> None:
    """Append an assistant message's reasoning, text and tool calls to `turn`.

    Any field may be None, because a dataset fills in the fields that only its other messages have.
    """
    reasoning, text = next((message[name] for name in REASONING_FIELDS if message.get(name)), ""), ""
    for part in as_content_parts(message.get("content") or ""):
        kind = part.get("type") or "text"
        if kind == "text":
            text += part.get("text") or ""
        elif kind in REASONING_FIELDS:
            reasoning += part.get(kind) or part.get("text") or ""
        else:
            raise UsageError(
                f"A solution has a part of type {kind!r}, which the policy cannot write. Use only text and reasoning "
                "parts, and put tool calls under `tool_calls`."
            )
    if reasoning and reasoning.strip() in text.partition("</think>")[0] and "</think>" in text:
        text = text.partition("</think>")[2].lstrip()  # the text repeats the reasoning, so keep only one copy
    for name, addition in (("reasoning", reasoning), ("content", text)):
        turn[name] = "\n\n".join(filter(None, [turn[name], addition]))
    turn["tool_calls"] += map(
        _normalize_tool_call, message.get("tool_calls") or filter(None, [message.get("function_call")])
    )


def _normalize_tool_call(call: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a tool call to the format that chat templates expect. APIs give the arguments as a JSON string."""
    try:
        function = call.get("function") or call
        name, arguments = function["name"], function.get("arguments") or {}
        arguments = (
            json.loads(arguments)
            if isinstance(arguments, str)
            else {k: v for k, v in arguments.items() if v is not None}
        )
    except (AttributeError, KeyError, ValueError):
        raise UsageError(
            f"A solution has the call {call!r:.200}. Give each call a `name`, and `arguments` as a JSON object."
        ) from None
    return {"type": "function", "function": {"name": name, "arguments": arguments}}
