"""A few groups of a batch, beside what plain GRPO would have made of them, for people to look at."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trl_ext.types import Group, Rollout

GROUPS, ROWS, TOKENS, CHARACTERS = 4, 32, 1024, 4000
"""The most groups of a batch, rows of a group, tokens of a row, and characters of a prompt or a note."""

Weights = Sequence[float] | None
_Row = tuple[str, Rollout, float | None, Weights]  # its fate, itself, plain GRPO's advantage, its token weights


def sample_batch(
    plain: Sequence[Group],
    trained: Sequence[Group],
    weights: Sequence[Weights],
    pieces: Callable[[Sequence[int]], list[str]],
) -> list[dict[str, Any]]:
    """One entry for each of a few prompts, chosen to show as many kinds of change as possible.

    `plain` holds the fresh groups with their default advantages, and `weights` each trained row's token weights.
    """
    sources = {group.prompt_id: group for group in (*trained, *plain)}
    waiting: dict[int, list[Rollout]] = {prompt_id: [] for prompt_id in sources}
    for group in plain:
        waiting[group.prompt_id] += group.rollouts
    rows: dict[int, list[_Row]] = {prompt_id: [] for prompt_id in sources}
    pairs = [(group.prompt_id, rollout) for group in trained for rollout in group.rollouts]
    for (prompt_id, rollout), row_weights in reversed(list(zip(pairs, weights, strict=True))):
        twins = [i for i, r in enumerate(waiting[prompt_id]) if r.completion_ids == rollout.completion_ids]
        before = waiting[prompt_id].pop(twins[-1]).mean_advantage if twins and rollout.fresh else None
        rows[prompt_id].insert(0, ("trained", rollout, before, row_weights))
    for prompt_id, left in waiting.items():
        fate = "replaced" if rows[prompt_id] else "dropped"
        rows[prompt_id] += [(fate, rollout, rollout.mean_advantage, None) for rollout in left]
    return [
        {
            "prompt_id": prompt_id,
            "prompt": _prompt_text(sources[prompt_id])[-CHARACTERS:],
            "rows": [_entry(*row, pieces) for row in _bounded(rows[prompt_id])],
        }
        for prompt_id in _varied({prompt_id: _changes(listed) for prompt_id, listed in rows.items()})
    ]


def _changes(rows: Sequence[_Row]) -> set[str]:
    changes = {f"{fate} {r.origin} {r.has_advantage}" for fate, r, _, _ in rows}
    changes |= {"weights" for _, _, _, weights in rows if weights and any(weight != 1 for weight in weights)}
    return changes | {"advantage" for _, r, before, _ in rows if before is not None and before != r.mean_advantage}


def _varied(changes: Mapping[int, set[str]]) -> list[int]:
    left, chosen, shown = dict(changes), list[int](), set[str]()
    while left and len(chosen) < GROUPS:
        chosen.append(max(left, key=lambda prompt_id: len(left[prompt_id] - shown)))
        shown |= left.pop(chosen[-1])
    return chosen


def _bounded(rows: Sequence[_Row]) -> list[_Row]:
    """In order. Past the limit, the policy's own rows are the first to go."""
    kept = sorted(range(len(rows)), key=lambda i: rows[i][1].fresh)[:ROWS]
    return [rows[i] for i in sorted(kept)]


def _entry(
    fate: str, rollout: Rollout, before: float | None, weights: Weights, pieces: Callable[[Sequence[int]], list[str]]
) -> dict[str, Any]:
    applied = [w * kept for w, kept in zip(weights or [1.0] * len(rollout.mask), rollout.mask, strict=True)]
    return {
        "fate": fate,
        "origin": rollout.origin,
        "reward": rollout.reward,
        "correct": rollout.correct,
        "advantage_before": before,
        "advantage": rollout.mean_advantage if fate == "trained" else None,
        "length": len(rollout.completion_ids),
        "tokens": pieces(rollout.completion_ids[:TOKENS]),
        "weights": [round(w, 4) for w in applied[:TOKENS]] if any(w != 1 for w in applied) else None,
        "notes": {name: note[:CHARACTERS] for name, note in rollout.meta.items() if isinstance(note, str)},
    }


def _prompt_text(group: Group) -> str:
    if isinstance(group.prompt, str):
        return group.prompt
    return "\n".join(f"{message['role']}: {message.get('content')}" for message in group.prompt)
