"""Advantages for groups of any size: TRL's, or a plugin's."""

import math
from collections.abc import Callable, Mapping, Sequence

from trl_ext.types import Group

_Scores = Sequence[float | None]
_EPSILON = 1e-4


def with_advantages(
    groups: Sequence[Group], scale_rewards: str = "group", per_reward: Mapping[str, float] | None = None
) -> list[Group]:
    """Give an advantage to each rollout that has none.

    It is exactly 0 in a flat group, in a group of one, and on an unscorable row. `per_reward` holds each reward's
    weight when rewards are normalised before they are summed.
    """
    scores: list[_Scores]
    counted = [
        group.with_rollouts([r if r.advantage is None else r.replace(rewards={}, reward=None) for r in group.rollouts])
        for group in groups
    ]
    if per_reward is not None:
        scores, scale_rewards = [_normalised_sum(group, per_reward) for group in counted], "batch"
    else:
        scores = [[rollout.reward for rollout in group.rollouts] for group in counted]
    batch_scale = _std([score for row in scores for score in row]) + _EPSILON
    result = []
    for group, row in zip(groups, scores, strict=True):
        scale = {"group": _std(row) + _EPSILON, "batch": batch_scale, "none": 1.0}[scale_rewards]
        pairs = zip(group.rollouts, _centred(row), strict=True)
        result.append(
            group.with_rollouts([r.replace(advantage=a / scale) if r.advantage is None else r for r, a in pairs])
        )
    return result


def estimated(groups: Sequence[Group], estimate: Callable[[list[Group]], list[float]]) -> list[Group]:
    """Likewise by `estimate`, which sees only the rows that it can and should give an advantage."""
    asked = [g.with_rollouts(rows) for g in groups if (rows := [r for r in g.rollouts if r.awaits_advantage])]
    values = iter(estimate(asked))
    return [
        group.with_rollouts(
            [r.replace(advantage=next(values) if r.awaits_advantage else r.advantage or 0.0) for r in group.rollouts]
        )
        for group in groups
    ]


def _normalised_sum(group: Group, weights: Mapping[str, float]) -> _Scores:
    totals = [0.0] * len(group.rollouts)
    for name, weight in weights.items():
        scores = [rollout.rewards.get(name) for rollout in group.rollouts]
        scale = weight / (_std(scores) + _EPSILON)
        totals = [total + score * scale for total, score in zip(totals, _centred(scores), strict=True)]
    return [None if r.reward is None else total for r, total in zip(group.rollouts, totals, strict=True)]


def _centred(scores: _Scores) -> list[float]:
    known = [score for score in scores if score is not None]
    if len(set(known)) <= 1:
        return [0.0] * len(scores)
    mean = math.fsum(known) / len(known)
    return [0.0 if score is None else score - mean for score in scores]


def _std(scores: _Scores) -> float:
    count = sum(score is not None for score in scores)
    return math.sqrt(math.fsum(value**2 for value in _centred(scores)) / max(count - 1, 1))
