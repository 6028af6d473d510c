"""Prompts and episodes as a run folder keeps them: readable, and bounded in size.

A few groups of a batch, beside what plain GRPO would have made of them, for people to look at.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple

from trl_ext.api.episodes import Turn
from trl_ext.api.types import Group, Rollout
from trl_ext.pipeline.requirements import NO_REWARD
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


_MAX_GROUPS, _MAX_ROLLOUTS = 4, 32
"""The most groups of a batch, and rows of a group."""

TokenWeights = Sequence[float] | None


class _TrackedRollout(NamedTuple):
    fate: str
    """Whether it was trained, replaced or dropped."""
    rollout: Rollout
    plain_advantage: float | None
    """What plain GRPO gives the row. None for one that a plugin added."""
    weights: TokenWeights


def sample_batch(
    plain: Sequence[Group],
    trained: Sequence[Group],
    weights: Sequence[TokenWeights],
    decoder: SampleDecoder,
) -> list[dict[str, Any]]:
    """One entry for each of a few prompts, chosen to show as many kinds of change as possible.

    `plain` holds the fresh groups with their default advantages, and `weights` each trained row's token weights.
    """
    sources = {group.prompt_id: group for group in (*trained, *plain)}
    rows = _track_rollouts(plain, trained, weights)
    changes = {prompt_id: _kinds_of_change(rows[prompt_id]) for prompt_id in sources}
    has_rewards = _has_rewards([row.rollout for row in chain(*rows.values())])
    entries = []
    for prompt_id in _choose_varied_prompts(changes):
        prompt = _prompt_text(sources[prompt_id], decoder)
        shown = [_rollout_record(row, prompt, decoder) for row in _limit_rollouts(rows[prompt_id])]
        if not has_rewards:
            shown = [entry | {"reward": None} for entry in shown]
        entries.append({"prompt_id": prompt_id, "prompt": prompt[-_MAX_CHARACTERS:], "rows": shown})
    return entries


def _has_rewards(rollouts: Sequence[Rollout]) -> bool:
    """Without reward functions every reward is 0, unless a plugin has set some."""
    return any(row.reward for row in rollouts) or not any(NO_REWARD in row.rewards for row in rollouts)


def _track_rollouts(
    plain: Sequence[Group], trained: Sequence[Group], weights: Sequence[TokenWeights]
) -> dict[int, list[_TrackedRollout]]:
    """Each prompt's trained rows, and then those that were drawn and not trained on."""
    unmatched: dict[int, list[Rollout]] = defaultdict(list)
    for group in plain:
        unmatched[group.prompt_id] += group.rollouts
    rows: dict[int, list[_TrackedRollout]] = defaultdict(list)
    trained_rows = [(group.prompt_id, rollout) for group in trained for rollout in group.rollouts]
    for (prompt_id, rollout), row_weights in zip(trained_rows, weights, strict=True):
        original = _pop_original(rollout, unmatched[prompt_id])
        plain_advantage = None if original is None else original.mean_advantage
        rows[prompt_id].append(_TrackedRollout("trained", rollout, plain_advantage, row_weights))
    for prompt_id, left in unmatched.items():
        fate = "replaced" if rows[prompt_id] else "dropped"
        rows[prompt_id] += [_TrackedRollout(fate, rollout, rollout.mean_advantage, None) for rollout in left]
    return rows


def _pop_original(rollout: Rollout, drawn: list[Rollout]) -> Rollout | None:
    """Remove from `drawn` the row that this one was before any edit, and return it."""
    if rollout.fresh:
        for i, candidate in enumerate(drawn):
            if candidate.completion_ids == rollout.completion_ids and rollout.id in (None, candidate.id):
                return drawn.pop(i)
    return None


def _kinds_of_change(rows: Sequence[_TrackedRollout]) -> set[str]:
    """A label for each kind of thing that happened to these rows."""
    changes = set()
    for row in rows:
        changes.add(f"{row.fate} {row.rollout.origin} {row.rollout.has_advantage}")
        if row.weights and any(weight != 1 for weight in row.rollout.own(row.weights)):
            changes.add("weights")
        if row.plain_advantage not in (None, row.rollout.mean_advantage):
            changes.add("advantage")
        if len(row.rollout.turns) > 1:
            changes.add("turns")
    return changes


def _choose_varied_prompts(changes: Mapping[int, set[str]]) -> list[int]:
    """A few prompts, each the one that adds the most kinds of change to those before it."""
    left = dict(changes)
    chosen: list[int] = []
    shown: set[str] = set()
    while left and len(chosen) < _MAX_GROUPS:
        best = max(left, key=lambda prompt_id: len(left[prompt_id] - shown))
        chosen.append(best)
        shown |= left.pop(best)
    return chosen


def _limit_rollouts(rows: Sequence[_TrackedRollout]) -> list[_TrackedRollout]:
    """At most `_MAX_ROLLOUTS` of the rows, in order. The policy's own are the first to go."""
    kept = sorted(range(len(rows)), key=lambda i: rows[i].rollout.fresh)[:_MAX_ROLLOUTS]
    return [rows[i] for i in sorted(kept)]


def _rollout_record(row: _TrackedRollout, group_prompt: str, decoder: SampleDecoder) -> dict[str, Any]:
    """`tokens` and `weights` are of the policy's tokens alone, so a reader that knows no turns shows no tool's."""
    rollout, is_trained, spans = row.rollout, row.fate == "trained", _spans_to_store(row.rollout)
    weights = row.weights or [1.0] * len(rollout.mask)
    applied = [weight * kept for weight, kept in zip(weights, rollout.mask, strict=True)]
    is_weighted = any(weight != 1 for weight in rollout.own(applied))
    return {
        "fate": row.fate,
        "origin": rollout.origin,
        "reward": rollout.reward,
        "correct": rollout.correct,
        "advantage_before": row.plain_advantage,
        "advantage": rollout.mean_advantage if is_trained else None,
        "length": rollout.length,
        "tokens": [piece for span in spans for piece in decoder.pieces([rollout.completion_ids[i] for i in span])],
        "weights": [round(applied[i], 4) for span in spans for i in span] if is_weighted else None,
        "notes": {name: note[:_MAX_CHARACTERS] for name, note in rollout.meta.items() if isinstance(note, str)},
    } | _episode_fields(rollout, is_trained, group_prompt, decoder)
