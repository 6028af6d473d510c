"""Notices when `correct_threshold` does not fit the scores of the reward that decides what is correct."""

from collections.abc import Iterable

import numpy as np

_USUAL_VERDICTS = (-1.0, 0.0, 1.0)
_DEFAULT_THRESHOLD = 1.0


def describe_threshold_problem(reward: str, scores: Iterable[float | None], threshold: float) -> str | None:
    """Why these scores of the deciding reward give no usable verdicts, with the key to set. None if they may.

    Scores that are all 0 or all 1 are no fault: the task may just be hard, or easy.
    """
    values = sorted({score for score in scores if score is not None})
    if not values or (len(values) == 1 and values[0] in _USUAL_VERDICTS):
        return None
    low, high, reached = values[0], values[-1], float(np.float32(threshold))  # as the scores, in float32
    if high < reached:
        outcome = "none reaches it, so every completion counts as wrong"
    elif low >= reached:
        outcome = "all reach it, so every completion counts as correct"
    elif threshold == _DEFAULT_THRESHOLD and _gap_at(reached, values) < (high - low) / 2:
        outcome = "that is its default, which is meant for scores of 0 and 1"
    else:
        return None
    return (
        f"The reward {reward!r} gave scores from {low:g} to {high:g}, and correct_threshold is {threshold:g}: "
        f"{outcome}. If the scores are graded, set correct_threshold to the score from which a completion is good."
    )


def _gap_at(threshold: float, values: list[float]) -> float:
    """How far apart the nearest scores on its two sides are. Verdicts with a small bonus leave a wide gap."""
    return min(value for value in values if value >= threshold) - max(value for value in values if value < threshold)
