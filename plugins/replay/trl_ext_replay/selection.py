"""RePO's rules for choosing among a prompt's stored rollouts."""

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

import numpy as np

Strategy = Literal["highest_k", "max_variance_k", "recent_k", "random_k", "all"]


def select(strategy: Strategy, scores: Sequence[float], k: int, rng: np.random.Generator) -> list[int]:
    """Positions in a queue whose oldest entry comes first. Ties go to older entries."""
    positions, k = list(range(len(scores))), min(k, len(scores))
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
    """The best subset is the j lowest and the k − j highest, for some j. Equal variances go to the larger sum."""

    def rank(subset: list[int]) -> tuple[Fraction, Fraction, list[int]]:
        values = [Fraction(scores[position]) for position in subset]  # exact, so that ties are ties
        total = sum(values, Fraction(0))
        return total**2 - k * sum(value**2 for value in values), -total, subset

    ascending = sorted(scores)
    extremes = {(*ascending[:j], *ascending[len(scores) - k + j :]) for j in range(k + 1)}
    return min((_oldest_with(values, scores) for values in extremes), key=rank)


def _oldest_with(values: Sequence[float], scores: Sequence[float]) -> list[int]:
    wanted, positions = Counter(values), []
    for position, score in enumerate(scores):
        if wanted[score] > 0:
            wanted[score] -= 1
            positions.append(position)
    return positions
