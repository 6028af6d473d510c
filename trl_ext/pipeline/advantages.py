"""Advantages for groups of any size: TRL's, or a plugin's."""

import math
from collections.abc import Callable, Mapping, Sequence

from trl_ext.api.types import Advantage, Group, Rollout, same_reward

_Scores = Sequence[float | None]
_EPSILON = 1e-4
_CANCELLED = 1e-6
"""Standardised float32 scores whose weighted sum is below this, for each unit of weight, cancel but for rounding."""


def compute_advantages(
    groups: Sequence[Group], scale_rewards: str = "group", per_reward: Mapping[str, float] | None = None
) -> list[Group]:
    """Give an advantage to each rollout that has none.

    It is exactly 0 in a flat group, in a group of one, and on an unscorable row. `per_reward` holds each reward's
    weight when rewards are normalised before they are summed.
    """
    counted = [group.with_rollouts([_as_counted(rollout) for rollout in group.rollouts]) for group in groups]
    scores: list[_Scores]
    if per_reward is None:
        scores = [[rollout.reward for rollout in group.rollouts] for group in counted]
    else:
        scores = [_normalised_sum(group, per_reward) for group in counted]
        scale_rewards = "batch"
    batch_std = _std([score for of_group in scores for score in of_group])

    result = []
    for group, of_group in zip(groups, scores, strict=True):
        if scale_rewards == "none":
            scale = 1.0
        elif scale_rewards == "batch":
            scale = batch_std + _EPSILON
        else:
            scale = _std(of_group) + _EPSILON
        rollouts = []
        for rollout, centred in zip(group.rollouts, _centred(of_group), strict=True):
            rollouts.append(rollout.replace(advantage=centred / scale) if rollout.advantage is None else rollout)
        result.append(group.with_rollouts(rollouts))
    return result


def apply_estimator(groups: Sequence[Group], estimate: Callable[[list[Group]], list[Advantage]]) -> list[Group]:
    """The groups with a plugin's advantages. `estimate` sees only the rows that await one, and returns one for each."""
    asked = []
    for group in groups:
        awaiting = [rollout for rollout in group.rollouts if rollout.awaits_advantage]
        if awaiting:
            asked.append(group.with_rollouts(awaiting))
    estimates = iter(estimate(asked))

    def with_estimate(rollout: Rollout) -> Rollout:
        if rollout.awaits_advantage:
            return rollout.replace(advantage=next(estimates))
        return rollout.replace(advantage=rollout.advantage or 0.0)

    return [group.with_rollouts([with_estimate(rollout) for rollout in group.rollouts]) for group in groups]


def _as_counted(rollout: Rollout) -> Rollout:
    """The row as its group's mean and spread count it: without rewards, if it brings its own advantage."""
    return rollout if rollout.advantage is None else rollout.replace(rewards={}, reward=None)


def _normalised_sum(group: Group, weights: Mapping[str, float]) -> _Scores:
    """Each row's weighted sum of its rewards, each standardised within the group first: TRL's `normalize_then_sum`."""
    totals = [0.0] * len(group.rollouts)
    for name, weight in weights.items():
        scores = [rollout.rewards.get(name) for rollout in group.rollouts]
        scale = weight / (_std(scores) + _EPSILON)
        totals = [total + score * scale for total, score in zip(totals, _centred(scores), strict=True)]
    if max(map(abs, totals), default=0.0) <= _CANCELLED * sum(map(abs, weights.values())):
        totals = [0.0] * len(totals)
    return [None if r.reward is None else total for r, total in zip(group.rollouts, totals, strict=True)]


def _centred(scores: _Scores) -> list[float]:
    """Each score less the mean. It is 0 for a missing score, and for all if they differ by rounding alone."""
    known = [score for score in scores if score is not None]
    if not known or same_reward(min(known), max(known)):
        return [0.0] * len(scores)
    mean = math.fsum(known) / len(known)
    return [0.0 if score is None else score - mean for score in scores]


def _std(scores: _Scores) -> float:
    """The sample standard deviation, with n − 1, of the scores that are not missing."""
    count = sum(score is not None for score in scores)
    return math.sqrt(math.fsum(value**2 for value in _centred(scores)) / max(count - 1, 1))
