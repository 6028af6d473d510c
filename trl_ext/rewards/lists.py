"""Scores a list of one item a line against the items that are relevant."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from trl_ext.errors import UsageError
from trl_ext.rewards.golds import reference_items
from trl_ext.rewards.reasoning import extract_replies

_BULLET = re.compile(r"\s*(?:\d+[.)]|[-*•])\s+")


def list_hits(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """How many of the items in `answer` the reply names, each on a line of its own. A repeated item counts once.

    Case, spacing, bold, and a bullet or number in front of a line are ignored.
    """
    return make_list_hits()(completions, answer, **_)


def make_list_hits(*, k: int | None = None) -> Callable[..., list[float | None]]:
    """A `list_hits` that reads only the first `k` lines of a reply, not counting blank ones."""
    if k is not None and k < 1:
        raise UsageError(f"The k of list_hits is {k}, but must be at least 1.")

    def list_hits(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
        scores: list[float | None] = []
        for reply, cell in zip(extract_replies(completions, _.get("prompts")), answer, strict=True):
            relevant = {_plain(item) for item in reference_items(cell)} - {""}
            lines = [line for line in reply.split("\n") if line.strip()]
            named = {_item_on(line, relevant) for line in lines[:k]}
            scores.append(float(len(named & relevant)) if relevant else None)
        return scores

    return list_hits


def _item_on(line: str, relevant: set[str]) -> str:
    """The line without its bullet, unless that is part of a name, as in `1. FC Köln`."""
    bullet = _BULLET.match(line)
    if bullet is None or _plain(line) in relevant:
        return _plain(line)
    return _plain(line[bullet.end() :])


def _plain(text: str) -> str:
    return " ".join(text.replace("**", "").casefold().split())
