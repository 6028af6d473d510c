"""Computes advantages for groups of any size, with GRPO's formula or with a plugin's estimator."""

import math
from collections.abc import Callable, Mapping, Sequence

from trl_ext.api.types import Advantage, Group, Rollout, same_reward

_Scores = Sequence[float | None]
"""One score for each rollout of a group. None means that the rollout has none, or is left out of the baseline."""
_EPSILON = 1e-4
"""Added to the standard deviation before dividing by it, as in TRL."""
_FLOAT32_ERROR = 2.0**-23
"""The largest relative error of a score times its weight, when both are rounded to float32."""
_CANCELLATION_TOLERANCE = 1e-6
"""A weighted sum of standardised scores that is below this, per unit of weight, is float32 rounding error."""


def compute_advantages(
    groups: Sequence[Group], scale_rewards: str = "group", reward_weights: Mapping[str, float] | None = None
) -> list[Group]:
    """Give GRPO's advantage to each rollout that has no advantage yet.

    The advantage is exactly 0 in a zero-variance group, in a group of one, and for a rollout without a reward. A
    rollout that already has an advantage is left out of the mean and the standard deviation.

    Args:
        groups: The batch's groups.
        scale_rewards: TRL's setting: divide by the standard deviation of the "group" or of the "batch", or "none".
        reward_weights: Pass each reward function's weight to get TRL's `normalize_then_sum`, which always scales by the
            batch. By default, the total rewards are used.
    """
    baseline_groups = [
        group.with_rollouts([_hide_preset_rewards(rollout) for rollout in group.rollouts]) for group in groups
    ]
    scores: list[_Scores]
    if reward_weights is None:
        scores = [[rollout.reward for rollout in group.rollouts] for group in baseline_groups]
    else:
        scores = [_normalize_then_sum(group, reward_weights) for group in baseline_groups]
        scale_rewards = "batch"
    batch_std = _std([score for group_scores in scores for score in group_scores])

    result = []
    for group, group_scores in zip(groups, scores, strict=True):
        if scale_rewards == "none":
            scale = 1.0
        elif scale_rewards == "batch":
            scale = batch_std + _EPSILON
        else:
            scale = _std(group_scores) + _EPSILON
        rollouts = []
        for rollout, centred in zip(group.rollouts, _subtract_mean(group_scores), strict=True):
            rollouts.append(rollout.replace(advantage=centred / scale) if rollout.advantage is None else rollout)
        result.append(group.with_rollouts(rollouts))
    return result


def apply_estimator(groups: Sequence[Group], estimate: Callable[[list[Group]], list[Advantage]]) -> list[Group]:
    """Give advantages from `estimate` to the rollouts that await one, and 0 to those without a reward.

    `estimate` receives groups that hold only the waiting rollouts, and returns one flat list of their advantages.
    """
    pending = []
    for group in groups:
        awaiting = [rollout for rollout in group.rollouts if rollout.awaits_advantage]
        if awaiting:
            pending.append(group.with_rollouts(awaiting))
    estimates = iter(estimate(pending))

    def with_estimate(rollout: Rollout) -> Rollout:
        if rollout.awaits_advantage:
            return rollout.replace(advantage=next(estimates))
        return rollout.replace(advantage=rollout.advantage or 0.0)

    return [group.with_rollouts([with_estimate(rollout) for rollout in group.rollouts]) for group in groups]


def _hide_preset_rewards(rollout: Rollout) -> Rollout:
    """Remove the rewards of a rollout that already has an advantage, so that the baseline ignores it."""
    return rollout if rollout.advantage is None else rollout.replace(rewards={}, reward=None)


def _normalize_then_sum(group: Group, weights: Mapping[str, float]) -> _Scores:
    """Standardise each reward within the group, and return the weighted sums. This is TRL's `normalize_then_sum`."""
    totals = [0.0] * len(group.rollouts)
    for name, weight in weights.items():
        scores = [rollout.rewards.get(name) for rollout in group.rollouts]
        scale = weight / (_std(scores) + _EPSILON)
        totals = [total + score * scale for total, score in zip(totals, _subtract_mean(scores), strict=True)]
    if max(map(abs, totals), default=0.0) <= _CANCELLATION_TOLERANCE * sum(map(abs, weights.values())):
        totals = [0.0] * len(totals)
    return [None if rollout.reward is None else total for rollout, total in zip(group.rollouts, totals, strict=True)]


def _subtract_mean(scores: _Scores) -> list[float]:
    """Subtract the mean from each score. A missing score gives 0, and so do scores that differ only by rounding."""
    known = [score for score in scores if score is not None]
    if not known or same_reward(min(known), max(known)):
        return [0.0] * len(scores)
    mean = math.fsum(known) / len(known)
    return [0.0 if score is None else score - mean for score in scores]


def _std(scores: _Scores) -> float:
    """Return the sample standard deviation, with n − 1 in the denominator, of the scores that are not None."""
    count = sum(score is not None for score in scores)
    return math.sqrt(math.fsum(value**2 for value in _subtract_mean(scores)) / max(count - 1, 1))


def merge_near_ties(group: Group, weights: Mapping[str, float]) -> Group:
    """Give the same `reward` to rollouts whose totals differ only by rounding, as 0.1 + 0.2 and 0.3 do.

    Otherwise a plugin that ranks or compares totals would treat the rounding error as a signal. `weights` holds each
    reward function's weight.
    """
    rollouts = list(group.rollouts)
    scored = sorted((rollout.reward, i) for i, rollout in enumerate(rollouts) if rollout.reward is not None)
    lowest: Rollout | None = None  # the lowest of the current run of tied rollouts
    for reward, i in scored:
        if lowest is None or not _are_tied(lowest, rollouts[i], weights):
            lowest = rollouts[i]
        elif reward != lowest.reward:
            rollouts[i] = rollouts[i].replace(reward=lowest.reward)
    return group.with_rollouts(rollouts)


def _are_tied(one: Rollout, other: Rollout, weights: Mapping[str, float]) -> bool:
    """Return whether the two total rewards differ by no more than rounding error."""
    assert one.reward is not None
    assert other.reward is not None
    if same_reward(one.reward, other.reward):
        return True
    magnitudes = []
    for name, weight in weights.items():
        score, other_score = one.rewards.get(name) or 0.0, other.rewards.get(name) or 0.0
        if score != other_score:
            magnitudes.append(abs(weight) * (abs(score) + abs(other_score)))
    # If only one reward function differs, nothing can have cancelled, so the difference is real however small it is.
    return len(magnitudes) > 1 and abs(one.reward - other.reward) <= _FLOAT32_ERROR * math.fsum(magnitudes)
