"""SPEAR's bonus for calling tools, which fades out as training goes on."""

import math

from trl_ext import Rollout


def bonus_weight(step: int, end: int) -> float:
    """Return μ(t) = (1 + cos(π · t / T_tool)) / 2 up to T_tool, and then 0."""
    return (1 + math.cos(math.pi * min(step / end, 1))) / 2


def call_bonus(turns: int) -> float:
    """Return 0.1 for each turn that calls a tool, up to 1."""
    return min(0.1 * turns, 1.0)


def calling_turns(row: Rollout) -> int:
    """Count the turns that call a tool. A `rollout_func` reports no calls, so count its turns that got a result."""
    named = sum(bool(message.get("tool_calls")) for message in row.messages)
    answered = sum(turn.end < len(row.completion_ids) for turn in row.turns)
    return max(named, answered)
