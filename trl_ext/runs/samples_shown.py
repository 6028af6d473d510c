"""Prompts and episodes as a run folder keeps them: readable, and bounded in size."""

import os
from collections.abc import Callable, Hashable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from trl_ext.api.episodes import Turn
from trl_ext.api.types import Group, Rollout
from trl_ext.utils.images import as_content_parts

_MAX_TOKENS, _MAX_CHARACTERS = 1024, 4000
"""The most tokens of the policy in a row; and characters of a prompt, of a note, or of all a row's tools' results."""
IMAGE_PLACEHOLDER = "[image]"
_MIN_TURN_TOKENS, _MIN_RESULT_CHARACTERS = 4, 16
"""What a turn and a tool's result keep, however many there are."""
_MAX_STATE_CHARACTERS = 80


class SampleDecoder(NamedTuple):
    pieces: Callable[[Sequence[int]], list[str]]
    """The text of each token."""
    text: Callable[[Sequence[int]], str]
    """The text of them all, with `IMAGE_PLACEHOLDER` for the tokens of an image."""


def _prompt_text(group: Group, decoder: SampleDecoder) -> str:
    """An episode's prompt is decoded from its first row, since the dataset lacks what an environment's reset adds."""
    if group.rollouts and group.rollouts[0].episode is not None:
        return decoder.text(group.rollouts[0].prompt_ids)
    if isinstance(group.prompt, str):
        return group.prompt
    return "\n".join(f"{message['role']}: {_content_text(message.get('content'))}" for message in group.prompt)


def _content_text(content: Any) -> str:
    """A part that is not text, such as an image, leaves only its type."""
    return "".join(
        str(part["text"]) if "text" in part else f"[{part.get('type')}]" for part in as_content_parts(content)
    )


def _spans_to_store(rollout: Rollout) -> list[range]:
    """The positions of the tokens to show. An episode has two spans for each turn, since a call is at a turn's end."""
    if rollout.episode is None:
        return [range(min(rollout.length, _MAX_TOKENS))]
    spans = []
    limit = _truncation_length([turn.end - turn.start for turn in rollout.turns], _MAX_TOKENS, _MIN_TURN_TOKENS)
    for turn in rollout.turns:
        if turn.end - turn.start <= limit:
            spans += [range(turn.start, turn.end), range(0)]
        else:
            spans += [range(turn.start, turn.start + limit // 2), range(turn.end - limit // 2, turn.end)]
    return spans


def _episode_fields(rollout: Rollout, is_trained: bool, group_prompt: str, decoder: SampleDecoder) -> dict[str, Any]:
    """What an episode has beyond any other row. `results` holds what came before each turn, and after the last."""
    if rollout.episode is None:
        return {}
    spans, states = _spans_to_store(rollout), rollout.episode.states
    turns = [
        {
            "length": turn.end - turn.start,
            "head": len(spans[2 * i]),
            "tail": len(spans[2 * i + 1]),
            "reward": turn.reward,
            "advantage": _turn_advantage(rollout, turn) if is_trained else None,
            "state": _state_text(turn.state) if states else None,  # the default one is the result above the turn
        }
        for i, turn in enumerate(rollout.turns)
    ]
    own_prompt = _from_first_difference(decoder.text(rollout.prompt_ids), group_prompt)
    return {"turns": turns, "results": _tool_results(rollout, decoder), "own_prompt": own_prompt[:_MAX_CHARACTERS]}


def _turn_advantage(rollout: Rollout, turn: Turn) -> float:
    if not isinstance(rollout.advantage, tuple):
        return rollout.advantage or 0.0
    return fmean(rollout.advantage[turn.start : turn.end])


def _tool_results(rollout: Rollout, decoder: SampleDecoder) -> list[dict[str, Any]]:
    starts = [0, *(turn.end for turn in rollout.turns)]
    ends = [*(turn.start for turn in rollout.turns), len(rollout.completion_ids)]
    texts = [decoder.text(rollout.completion_ids[start:end]) for start, end in zip(starts, ends, strict=True)]
    limit = _truncation_length([len(text) for text in texts], _MAX_CHARACTERS, _MIN_RESULT_CHARACTERS)
    return [{"text": text[:limit], "more": max(len(text) - limit, 0)} for text in texts]


def _truncation_length(lengths: Sequence[int], budget: int, least: int) -> int:
    """The length at which to cut parts so that together they fit the budget. The short ones leave more to the long."""
    for i, length in enumerate(sorted(lengths)):
        share = budget // (len(lengths) - i)
        if length > share:
            return max(share, least)
        budget -= length
    return max(lengths, default=0)


def _state_text(state: Hashable) -> str | None:
    """None unless the state is short, and made of texts and numbers."""
    if not _is_readable(state):
        return None
    return text if len(text := str(state)) <= _MAX_STATE_CHARACTERS else None


def _is_readable(state: Hashable) -> bool:
    return all(map(_is_readable, state)) if isinstance(state, tuple) else isinstance(state, str | int | float)


def _from_first_difference(text: str, other: str) -> str:
    """The text from the first line in which it differs from the other. Empty if the two are equal."""
    if text == other:
        return ""
    shared = os.path.commonprefix([text, other])  # noqa: RUF071, since these are texts and not paths
    return text[shared.rfind("\n") + 1 :]
