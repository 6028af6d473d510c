"""RePO's rules for choosing among a prompt's stored rollouts."""

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

import numpy as np

Strategy = Literal["highest_k", "max_variance_k", "recent_k", "random_k", "all"]


def select(strategy: Strategy, scores: Sequence[float], k: int, rng: np.random.Generator) -> list[int]:
    """Return the indices of the rollouts to replay. `scores` is ordered oldest first, and older rollouts win ties."""
    positions = list(range(len(scores)))
    k = min(k, len(scores))
    match strategy:
        case "all":
            return positions
        case "recent_k":
            return positions[len(scores) - k :]
        case "random_k":
            return [int(position) for position in rng.choice(len(scores), k, replace=False)]
        case "highest_k":
            return sorted(positions, key=lambda position: -scores[position])[:k]
        case "max_variance_k":
            return _max_variance(scores, k)


def _max_variance(scores: Sequence[float], k: int) -> list[int]:
    """Return the indices of the k scores with the largest variance: the j lowest and k − j highest, for some j."""

    def rank(subset: list[int]) -> tuple[Fraction, Fraction, list[int]]:
        """Return a sort key that prefers larger variance, then a larger sum, and then older entries."""
        values = [Fraction(scores[position]) for position in subset]  # exact, so rounding cannot break ties
        total = sum(values, Fraction(0))
        variance = k * sum(value**2 for value in values) - total**2  # times k²
        return -variance, -total, subset

    ascending = sorted(scores)
    extremes = set()
    for j in range(k + 1):
        lowest, highest = ascending[:j], ascending[len(scores) - k + j :]
        extremes.add((*lowest, *highest))
    return min((_oldest_with(values, scores) for values in extremes), key=rank)


def _oldest_with(values: Sequence[float], scores: Sequence[float]) -> list[int]:
    """Return the indices of the oldest entries whose scores are these values."""
    wanted, positions = Counter(values), []
    for position, score in enumerate(scores):
        if wanted[score] > 0:
            wanted[score] -= 1
            positions.append(position)
    return positions
