"""Makes total rewards that differ only by rounding equal, so that no comparison of totals sees a signal in them.

Advantages for groups of any size: TRL's, or a plugin's.
"""

import math
from collections.abc import Callable, Mapping, Sequence

from trl_ext.api.types import Advantage, Group, Rollout, same_reward

_FLOAT32_ERROR = 2.0**-23
"""The most by which a score times its weight, both rounded to float32, is off: as a share of its size."""


def merge_near_ties(group: Group, weights: Mapping[str, float]) -> Group:
    """The group, with the same `reward` on rows whose totals are equal but for rounding, as 0.1 + 0.2 and 0.3 are."""
    rows = list(group.rollouts)
    scored = sorted((row.reward, i) for i, row in enumerate(rows) if row.reward is not None)
    lowest: Rollout | None = None  # of the current run of tied rows
    for reward, i in scored:
        if lowest is None or not _are_tied(lowest, rows[i], weights):
            lowest = rows[i]
        elif reward != lowest.reward:
            rows[i] = rows[i].replace(reward=lowest.reward)
    return group.with_rollouts(rows)


def _are_tied(one: Rollout, other: Rollout, weights: Mapping[str, float]) -> bool:
    assert one.reward is not None
    assert other.reward is not None
    if same_reward(one.reward, other.reward):
        return True
    sizes = []
    for name, weight in weights.items():
        first, second = one.rewards.get(name) or 0.0, other.rewards.get(name) or 0.0
        if first != second:
            sizes.append(abs(weight) * (abs(first) + abs(second)))
    # Where only one function tells the rows apart, the difference is its own, however small.
    return len(sizes) > 1 and abs(one.reward - other.reward) <= _FLOAT32_ERROR * math.fsum(sizes)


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
