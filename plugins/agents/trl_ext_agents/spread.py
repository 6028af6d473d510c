"""Weighted means and standard deviations, so that an episode can count once for each of its turns."""

import math
from collections.abc import Sequence
from typing import Literal

from trl_ext import Group

EPSILON = 1e-4
"""What TRL adds to a standard deviation before it divides by it."""

EpisodeMean = Literal["turns", "episodes"]


def centred(values: Sequence[float], counts: Sequence[int] | None = None, noise: float = 1e-12) -> list[float]:
    """Subtract the mean from each value. Return zeros if the values differ only by rounding, or by at most `noise`."""
    counts = counts or [1] * len(values)
    counted = [value for value, count in zip(values, counts, strict=True) if count]
    if not counted or math.isclose(min(counted), max(counted), rel_tol=5e-8, abs_tol=noise):
        return [0.0] * len(values)
    mean = math.fsum(value * count for value, count in zip(values, counts, strict=True)) / sum(counts)
    return [value - mean for value in values]


def std(deviations: Sequence[float], counts: Sequence[int] | None = None) -> float:
    """Return the sample standard deviation (with N − 1) of values that are already centred."""
    counts = counts or [1] * len(deviations)
    squares = math.fsum(value**2 * count for value, count in zip(deviations, counts, strict=True))
    return math.sqrt(squares / max(sum(counts) - 1, 1))


def divided(deviations: Sequence[float], spread: float) -> list[float]:
    """Divide each deviation by (spread + ε)."""
    return [value / (spread + EPSILON) for value in deviations]


def batch_std(groups: Sequence[Group]) -> float:
    """Return TRL's divisor under `scale_rewards: batch`, without its ε. Each episode counts once."""
    return std(centred([reward for group in groups for reward in group.total_rewards]))


def episode_advantages(groups: Sequence[Group], episode_mean: EpisodeMean, scale_rewards: str) -> list[list[float]]:
    """Return (R − μ) / (σ + ε) for each rollout. With "turns", an episode counts in μ and σ once per turn."""
    of_batch, advantages = batch_std(groups), []
    for group in groups:
        counts = [len(row.turns) if episode_mean == "turns" else 1 for row in group.rollouts]
        values = centred(group.total_rewards, counts)
        if scale_rewards == "group":
            values = divided(values, std(values, counts))
        elif scale_rewards == "batch":
            values = divided(values, of_batch)
        advantages.append(values)
    return advantages
