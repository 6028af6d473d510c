"""Makes total rewards that differ only by rounding equal, so that no comparison of totals sees a signal in them."""

import math
from collections.abc import Mapping

from trl_ext.api.types import Group, Rollout, same_reward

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
