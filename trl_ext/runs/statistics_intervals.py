"""Estimates with confidence intervals. tests/test_intervals.py checks their coverage by simulation."""

import math
from collections.abc import Sequence
from statistics import fmean, pstdev, variance
from typing import NamedTuple

from scipy.special import betaincinv, stdtrit

ALPHA = 0.05
MIN_GRADED_PROMPTS = 30
"""With fewer, the interval of a skewed reward does not hold its level."""


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a correct one. It is unbiased for pass@k."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def proportion_interval(scores: Sequence[float], samples: float = 1) -> Estimate:
    """The mean of one score in [0, 1] for each prompt, each of which rests on `samples` independent tries.

    Tries at one prompt are alike, so the interval is Clopper and Pearson's at the number of independent tries that
    would give the scores' variance (after Korn and Graubard). That variance counts an extra prompt at 0 and one at 1,
    since a few prompts can agree by chance.
    """
    count, mean = len(scores), fmean(scores)
    padded = [*scores, 0.0, 1.0]
    centre = fmean(padded)
    spread = fmean((score - centre) ** 2 for score in padded)
    size = count * min(centre * (1 - centre) / spread, samples)
    hits, misses = size * mean, size * (1 - mean)
    low = float(betaincinv(hits, misses + 1, ALPHA / 2)) if hits else 0.0
    high = float(betaincinv(hits + 1, misses, 1 - ALPHA / 2)) if misses else 1.0
    return Estimate(mean, low, high)


def graded_interval(scores: Sequence[float], least: float, most: float) -> Estimate:
    """The mean of one score for each prompt, on a scale without known bounds. Samples scored from `least` to `most`.

    Student's interval is too short where rare, large scores carry the mean, since most samples lack them. So each end
    is Student's with one more prompt, up to five times as far from the mean as the furthest score on that side: the
    more skewed the scores, the further. Too few prompts, or equal scores, bound nothing.
    """
    mean = fmean(scores)
    if len(scores) < MIN_GRADED_PROMPTS or min(scores) == max(scores):
        return Estimate(mean, -math.inf, math.inf)
    spread = pstdev(scores)
    skewness = fmean(((score - mean) / spread) ** 3 for score in scores)
    reach = min(1 + 2 * abs(skewness), 5)
    below, above = (paired_interval([*scores, mean + reach * (end - mean)]) for end in (min(scores), max(scores)))
    return Estimate(mean, max(below.low, least), min(above.high, most))


def paired_interval(differences: Sequence[float], comparisons: int = 1, resolution: float = 0.0) -> Estimate:
    """Student's interval, widened after Bonferroni so that all `comparisons` intervals hold at once.

    The standard deviation counts as at least `resolution`, the measure's smallest step: a few seeds can tie by chance.
    """
    count = len(differences)
    error = math.sqrt(max(variance(differences), resolution**2) / count) if count > 1 else math.inf
    return _student_interval(fmean(differences), error, count - 1, comparisons)


def unpaired_interval(
    ours: Sequence[float], theirs: Sequence[float], comparisons: int = 1, resolution: float = 0.0
) -> Estimate:
    """As `paired_interval`, for runs that share no seeds. The smaller side gives the degrees of freedom, which errs wide."""
    freedom = min(len(ours), len(theirs)) - 1
    squares = (max(variance(side), resolution**2) / len(side) for side in (ours, theirs))
    return _student_interval(
        fmean(ours) - fmean(theirs), math.sqrt(sum(squares)) if freedom else math.inf, freedom, comparisons
    )


def _student_interval(mean: float, error: float, freedom: int, comparisons: int) -> Estimate:
    half = error * float(stdtrit(max(freedom, 1), 1 - ALPHA / 2 / comparisons))
    return Estimate(mean, mean - half, mean + half)
