"""A check for the plugins that use per-turn rewards."""

import math
from collections.abc import Sequence

from trl_ext import Group, Rollout


def all_add_up(groups: Sequence[Group]) -> bool:
    """Return whether each rollout's reward is the sum of its turn rewards, up to float32 rounding."""
    return all(_adds_up(row) for group in groups for row in group.rollouts if row.turns)


def _adds_up(row: Rollout) -> bool:
    rewards = [turn.reward for turn in row.turns]
    return abs(math.fsum(rewards) - (row.reward or 0.0)) <= 1e-5 * max(math.fsum(map(abs, rewards)), 1e-3)
