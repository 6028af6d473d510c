"""The law R = −a · exp(H) + b between held-out accuracy and entropy (arXiv 2505.22617).

The authors do not publish how they fit it. It is linear in exp(H), so this is ordinary least squares.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from trl_ext.analysis.comparison import ACCURACY
from trl_ext.analysis.folder import RunFolder


class Fit(NamedTuple):
    a: float
    b: float

    @property
    def ceiling(self) -> float | None:
        """The accuracy at zero entropy. None if accuracy did not rise as entropy fell, so that the law fails."""
        return self.b - self.a if self.a > 0 else None


def points(run: RunFolder) -> list[tuple[float, float]]:
    """(entropy, accuracy) at each evaluation. The entropy is the mean over the training steps nearest to it."""
    accuracy, entropies = run.series.get(ACCURACY, {}), defaultdict(list)
    for step, entropy in run.series.get("entropy", {}).items() if accuracy else ():
        entropies[min(accuracy, key=lambda evaluated: abs(evaluated - step))].append(entropy)
    return [(statistics.fmean(values), accuracy[step]) for step, values in entropies.items()]


def fit(points: Sequence[tuple[float, float]]) -> Fit | None:
    """None with fewer than two distinct entropies."""
    if len({entropy for entropy, _ in points}) < 2:
        return None
    slope, intercept = statistics.linear_regression([math.exp(h) for h, _ in points], [r for _, r in points])
    return Fit(-slope, intercept)
