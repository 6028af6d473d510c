"""A few groups of a batch, beside what plain GRPO would have made of them, for people to look at."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from trl_ext.api.types import Group, Rollout
from trl_ext.pipeline.requirements import NO_REWARD
from trl_ext.runs.samples_shown import _MAX_CHARACTERS, SampleDecoder, _episode_fields, _prompt_text, _spans_to_store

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
