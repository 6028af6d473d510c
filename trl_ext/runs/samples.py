"""Choose a few groups of a batch for `groups.jsonl`, so that the report can show what the plugins did to them.

Each rollout is stored as text, beside the advantage that plain GRPO would have given it. Long texts are truncated.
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

_MAX_GROUPS, _MAX_ROLLOUTS = 4, 32
"""The most groups that are stored of a batch, and the most rollouts of a group."""
_MAX_TOKENS, _MAX_CHARACTERS = 1024, 4000
"""The most policy tokens stored of a rollout, and the most characters of a prompt, a note or all its tool results."""
_MIN_TURN_TOKENS, _MIN_RESULT_CHARACTERS = 4, 16
"""The least that is stored of each turn and each tool result, however many an episode has."""
_MAX_STATE_CHARACTERS = 80
IMAGE_PLACEHOLDER = "[image]"

TokenWeights = Sequence[float] | None
"""The loss weight of each completion token of a rollout, or None if all are 1."""


class SampleDecoder(NamedTuple):
    """The two ways in which token ids are decoded for storage."""

    pieces: Callable[[Sequence[int]], list[str]]
    """Returns the text of each token."""
    text: Callable[[Sequence[int]], str]
    """Returns one text for all the tokens, with `IMAGE_PLACEHOLDER` in place of an image's tokens."""


class _TrackedRollout(NamedTuple):
    """A rollout, and what the plugins did to it."""

    fate: str
    """One of "trained", "replaced" (other rollouts of its prompt were trained on) and "dropped" (none were)."""
    rollout: Rollout
    plain_advantage: float | None
    """The advantage under plain GRPO. None for a rollout that a plugin added."""
    weights: TokenWeights


def sample_batch(
    plain_groups: Sequence[Group],
    trained_groups: Sequence[Group],
    weights: Sequence[TokenWeights],
    decoder: SampleDecoder,
) -> list[dict[str, Any]]:
    """Return a record for each of a few prompts of a batch, chosen to show as many kinds of change as possible.

    Args:
        plain_groups: The groups as the policy sampled them, with plain GRPO's advantages.
        trained_groups: The groups that are trained on, after the plugins' edits.
        weights: The token weights of each rollout in `trained_groups`, in order.
        decoder: Turns token ids into text.
    """
    groups = {group.prompt_id: group for group in (*trained_groups, *plain_groups)}
    by_prompt = _track_rollouts(plain_groups, trained_groups, weights)
    changes = {prompt_id: _kinds_of_change(by_prompt[prompt_id]) for prompt_id in groups}
    has_rewards = _has_rewards([tracked.rollout for tracked in chain(*by_prompt.values())])
    records = []
    for prompt_id in _choose_varied_prompts(changes):
        prompt = _prompt_text(groups[prompt_id], decoder)
        rollouts = [_rollout_record(tracked, prompt, decoder) for tracked in _limit_rollouts(by_prompt[prompt_id])]
        if not has_rewards:
            rollouts = [record | {"reward": None} for record in rollouts]
        records.append({"prompt_id": prompt_id, "prompt": prompt[-_MAX_CHARACTERS:], "rows": rollouts})
    return records


def _has_rewards(rollouts: Sequence[Rollout]) -> bool:
    """Return whether there are rewards to show. Without reward functions all are 0, unless a plugin has set some."""
    return any(rollout.reward for rollout in rollouts) or not any(NO_REWARD in rollout.rewards for rollout in rollouts)


def _track_rollouts(
    plain_groups: Sequence[Group], trained_groups: Sequence[Group], weights: Sequence[TokenWeights]
) -> dict[int, list[_TrackedRollout]]:
    """List each prompt's trained rollouts, followed by the rollouts that were sampled but not trained on."""
    unmatched: dict[int, list[Rollout]] = defaultdict(list)
    for group in plain_groups:
        unmatched[group.prompt_id] += group.rollouts
    by_prompt: dict[int, list[_TrackedRollout]] = defaultdict(list)
    trained_rollouts = [(group.prompt_id, rollout) for group in trained_groups for rollout in group.rollouts]
    for (prompt_id, rollout), token_weights in zip(trained_rollouts, weights, strict=True):
        original = _pop_original(rollout, unmatched[prompt_id])
        plain_advantage = None if original is None else original.mean_advantage
        by_prompt[prompt_id].append(_TrackedRollout("trained", rollout, plain_advantage, token_weights))
    for prompt_id, untrained in unmatched.items():
        fate = "replaced" if by_prompt[prompt_id] else "dropped"
        by_prompt[prompt_id] += [_TrackedRollout(fate, rollout, rollout.mean_advantage, None) for rollout in untrained]
    return by_prompt


def _pop_original(rollout: Rollout, sampled: list[Rollout]) -> Rollout | None:
    """Find the unedited version of `rollout` in `sampled`, remove it and return it. Return None if there is none."""
    if rollout.fresh:
        for i, candidate in enumerate(sampled):
            if candidate.completion_ids == rollout.completion_ids and rollout.id in (None, candidate.id):
                return sampled.pop(i)
    return None


def _kinds_of_change(rollouts: Sequence[_TrackedRollout]) -> set[str]:
    """Return a label for each kind of thing that happened to these rollouts. Labels are only compared, never shown."""
    changes = set()
    for tracked in rollouts:
        changes.add(f"{tracked.fate} {tracked.rollout.origin} {tracked.rollout.has_advantage}")
        if tracked.weights and any(weight != 1 for weight in tracked.rollout.own(tracked.weights)):
            changes.add("weights")
        if tracked.plain_advantage not in (None, tracked.rollout.mean_advantage):
            changes.add("advantage")
        if len(tracked.rollout.turns) > 1:
            changes.add("turns")
    return changes


def _choose_varied_prompts(changes: Mapping[int, set[str]]) -> list[int]:
    """Choose prompt ids greedily: each next prompt is the one that adds the most new kinds of change."""
    remaining = dict(changes)
    chosen: list[int] = []
    covered: set[str] = set()
    while remaining and len(chosen) < _MAX_GROUPS:
        best = max(remaining, key=lambda prompt_id: len(remaining[prompt_id] - covered))
        chosen.append(best)
        covered |= remaining.pop(best)
    return chosen


def _limit_rollouts(rollouts: Sequence[_TrackedRollout]) -> list[_TrackedRollout]:
    """Keep at most `_MAX_ROLLOUTS` rollouts, in order. Rollouts that a plugin added are kept first."""
    kept = sorted(range(len(rollouts)), key=lambda i: rollouts[i].rollout.fresh)[:_MAX_ROLLOUTS]
    return [rollouts[i] for i in sorted(kept)]


def _prompt_text(group: Group, decoder: SampleDecoder) -> str:
    """Return a group's prompt as text.

    An episode's prompt is decoded from its first rollout, because the dataset lacks what the environment's reset adds.
    """
    if group.rollouts and group.rollouts[0].episode is not None:
        return decoder.text(group.rollouts[0].prompt_ids)
    if isinstance(group.prompt, str):
        return group.prompt
    return "\n".join(f"{message['role']}: {_content_text(message.get('content'))}" for message in group.prompt)


def _content_text(content: Any) -> str:
    """Return a message's content as text. A part that is not text, such as an image, is shown by its type."""
    return "".join(
        str(part["text"]) if "text" in part else f"[{part.get('type')}]" for part in as_content_parts(content)
    )


def _rollout_record(tracked: _TrackedRollout, group_prompt: str, decoder: SampleDecoder) -> dict[str, Any]:
    """Return the stored form of one rollout. `tokens` and `weights` cover the policy's tokens, and no tool result."""
    rollout, is_trained, spans = tracked.rollout, tracked.fate == "trained", _spans_to_store(tracked.rollout)
    weights = tracked.weights or [1.0] * len(rollout.mask)
    applied = [weight * kept for weight, kept in zip(weights, rollout.mask, strict=True)]
    is_weighted = any(weight != 1 for weight in rollout.own(applied))
    return {
        "fate": tracked.fate,
        "origin": rollout.origin,
        "reward": rollout.reward,
        "correct": rollout.correct,
        "advantage_before": tracked.plain_advantage,
        "advantage": rollout.mean_advantage if is_trained else None,
        "length": rollout.length,
        "tokens": [piece for span in spans for piece in decoder.pieces([rollout.completion_ids[i] for i in span])],
        "weights": [round(applied[i], 4) for span in spans for i in span] if is_weighted else None,
        "notes": {name: note[:_MAX_CHARACTERS] for name, note in rollout.meta.items() if isinstance(note, str)},
    } | _episode_fields(rollout, is_trained, group_prompt, decoder)


def _spans_to_store(rollout: Rollout) -> list[range]:
    """Return the positions of the completion tokens to store.

    An episode has two spans for each turn. A long turn keeps its start and its end, because tool calls come at the end.
    """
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
    """Return the record fields that only an episode has, or no fields for a single-turn rollout.

    `results` holds the text before each turn, and after the last turn. `own_prompt` holds the rollout's prompt from the
    line at which it differs from the group's.
    """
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
            "state": _state_text(turn.state) if states else None,  # the default state repeats the previous result
        }
        for i, turn in enumerate(rollout.turns)
    ]
    own_prompt = _from_first_difference(decoder.text(rollout.prompt_ids), group_prompt)
    return {"turns": turns, "results": _tool_results(rollout, decoder), "own_prompt": own_prompt[:_MAX_CHARACTERS]}


def _turn_advantage(rollout: Rollout, turn: Turn) -> float:
    """Return the mean advantage of a turn's tokens."""
    if not isinstance(rollout.advantage, tuple):
        return rollout.advantage or 0.0
    return fmean(rollout.advantage[turn.start : turn.end])


def _tool_results(rollout: Rollout, decoder: SampleDecoder) -> list[dict[str, Any]]:
    """Return the truncated text around the policy's turns. `more` is the number of characters that were cut."""
    starts = [0, *(turn.end for turn in rollout.turns)]
    ends = [*(turn.start for turn in rollout.turns), len(rollout.completion_ids)]
    texts = [decoder.text(rollout.completion_ids[start:end]) for start, end in zip(starts, ends, strict=True)]
    limit = _truncation_length([len(text) for text in texts], _MAX_CHARACTERS, _MIN_RESULT_CHARACTERS)
    return [{"text": text[:limit], "more": max(len(text) - limit, 0)} for text in texts]


def _truncation_length(lengths: Sequence[int], budget: int, minimum: int) -> int:
    """Return the length at which to cut parts so that together they fit the budget, but at least `minimum`.

    What the short parts do not use of the budget goes to the long ones.
    """
    for i, length in enumerate(sorted(lengths)):
        share = budget // (len(lengths) - i)
        if length > share:
            return max(share, minimum)
        budget -= length
    return max(lengths, default=0)


def _state_text(state: Hashable) -> str | None:
    """Return a turn's state as text, or None unless the state is short and consists of strings and numbers."""
    if not _is_readable(state):
        return None
    return text if len(text := str(state)) <= _MAX_STATE_CHARACTERS else None


def _is_readable(state: Hashable) -> bool:
    return all(map(_is_readable, state)) if isinstance(state, tuple) else isinstance(state, str | int | float)


def _from_first_difference(text: str, other: str) -> str:
    """Return `text` from the first line in which it differs from `other`, or "" if the two are equal."""
    if text == other:
        return ""
    shared = os.path.commonprefix([text, other])  # noqa: RUF071, since these are texts and not paths
    return text[shared.rfind("\n") + 1 :]
