"""Has TRL's loop play episodes that begin otherwise: under a plugin's prompt, or with turns that are given."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from trl_ext.api.episodes import EpisodeStart
from trl_ext.api.types import Prompt
from trl_ext.backend import trl_api as seams
from trl_ext.utils.images import as_content_parts, prompt_with_images


def build_guided_prompt(start: EpisodeStart, row: dict[str, Any], observed: Prompt) -> Prompt:
    """The prompt to play under. `observed` is the row's own, to which TRL has added what `reset` returned."""
    if start.prompt is None:
        return observed
    own = prompt_with_images(row)
    if isinstance(start.prompt, str) or isinstance(own, str) or isinstance(observed, str):
        return start.prompt
    observation = _added(as_content_parts(own[-1]["content"]), as_content_parts(observed[-1]["content"]))
    *earlier, last = start.prompt
    if isinstance(last["content"], str) and all(part["type"] == "text" for part in observation):
        return [*earlier, last | {"content": last["content"] + "".join(part["text"] for part in observation)}]
    return [*earlier, last | {"content": as_content_parts(last["content"]) + observation}]


def _added(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """What a message has gained: text at the end of its last part, and further parts."""
    last = len(before) - 1
    text = (after[last].get("text") or "")[len(before[last].get("text") or "") :]
    grown = as_content_parts(text) if text else []
    return grown + after[last + 1 :]


class TurnReplayer:
    """Stands in for `_generate_single_turn`. The nth call is the nth turn of every episode that still goes on.

    Args:
        briefly: Within it, sampling may stop early, since all that it gives will be thrown away.
    """

    def __init__(
        self,
        generate: Callable[..., Any],
        starts: Sequence[EpisodeStart],
        briefly: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._generate, self._starts, self._briefly = generate, starts, briefly
        self._turn = 0
        self._so_far: dict[int, list[int]] = {row: [] for row in range(len(starts))}
        """The tokens of each episode that had the previous turn."""

    def __call__(self, contexts: list[list[int]], images: Any, fields: Any, *args: Any, **kwargs: Any) -> Any:
        rows = self._rows_of(contexts)
        scripts = [self._starts[row].turns for row in rows]
        given = {i: list(script[self._turn]) for i, script in enumerate(scripts) if self._turn < len(script)}
        places = list(range(len(contexts)))
        if not images:  # which TRL has already turned into tensors for all the rows
            places = [i for i in places if i not in given] or places[:1]  # other ranks may need this one's call
            fields = {}
        with self._briefly() if len(given) == len(contexts) else nullcontext():
            sampled, sampled_logps, *_ = self._generate([contexts[i] for i in places], images, fields, *args, **kwargs)

        by_place = dict(zip(places, sampled, strict=True)) | given
        ids = [by_place[i] for i in range(len(contexts))]
        logps = None if sampled_logps is None else [[math.nan] * len(turn) for turn in ids]
        self._so_far = {row: [*context, *turn] for row, context, turn in zip(rows, contexts, ids, strict=True)}
        self._turn += 1
        return seams.as_generated(ids, logps)

    def _rows_of(self, contexts: Sequence[list[int]]) -> list[int]:
        """TRL keeps the episodes in order, and leaves out those that have ended."""
        candidates = iter(self._so_far.items())
        return [next(row for row, ids in candidates if context[: len(ids)] == ids) for context in contexts]
