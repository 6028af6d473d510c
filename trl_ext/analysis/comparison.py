"""Arms against a baseline: held-out pass@1 at equal steps, equal generated tokens and equal seconds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from trl_ext.analysis import intervals
from trl_ext.analysis.arms import Arm
from trl_ext.analysis.folder import COSTS, RunFolder
from trl_ext.analysis.intervals import Estimate

ACCURACY = "held_out/pass@1"
BUDGETS = {"step": "per step", "generated_tokens": "per generated token", "seconds": "per second"}


@dataclass(frozen=True)
class Row:
    name: str
    seeds: int
    accuracy: float
    """At the end of the runs."""
    costs: dict[str, float]
    differences: dict[str, Estimate | None]
    """From the baseline, at each kind of budget; None if the evaluations are too far apart. Empty for the baseline."""
    tokens_to_match: float
    """The share of the baseline's tokens, injected ones included, at which the arm first has its final accuracy.

    Infinite if it never does, and NaN if the baseline did not improve.
    """


def curve(run: RunFolder, *costs: str) -> tuple[list[float], list[float]]:
    """The sum of these costs at each evaluation, and the accuracy there."""
    steps = sorted(run.series[ACCURACY])
    return [sum(run.series[cost][step] for cost in costs) for step in steps], [run.series[ACCURACY][s] for s in steps]


def obstacle(arms: Sequence[Arm]) -> str | None:
    """Why these arms cannot be compared, if they cannot."""
    runs = [run for arm in arms for run in arm.runs]
    for run in runs:
        if len(run.series.get(ACCURACY, ())) < 2 or not run.evals:
            return f"{run.path} has fewer than two held-out evaluations. Train with eval_every."
    for run in runs:
        if run.evals[-1]["protocol"] != runs[0].evals[-1]["protocol"]:
            return f"{runs[0].path} and {run.path} differ in their held-out data, its reward or its temperature."
    return None


def compare(arms: Sequence[Arm], comparisons: int | None = None) -> list[Row]:
    """The first arm is the baseline. By default the intervals are corrected for all that the rows hold."""
    base = arms[0]
    comparisons = comparisons or (len(arms) - 1) * len(BUDGETS)
    rows = []
    for arm in arms:
        costs = {cost: fmean(curve(run, cost)[0][-1] for run in arm.runs) for cost in COSTS}
        differences = {b: _at_equal(b, arm, base, comparisons) for b in BUDGETS if arm is not base}
        rows.append(Row(arm.name, len(arm.runs), _final(arm), costs, differences, _tokens_to_match(arm, base)))
    return rows


def difference(
    arm: Arm, base: Arm, measure: Callable[[RunFolder], float], comparisons: int = 1, resolution: float = 0.0
) -> Estimate:
    """Paired if both ran on the same seeds."""
    ours, theirs = ({run.seed: measure(run) for run in side.runs} for side in (arm, base))
    if ours.keys() == theirs.keys():
        return intervals.paired([ours[seed] - theirs[seed] for seed in sorted(ours)], comparisons, resolution)
    return intervals.unpaired([*ours.values()], [*theirs.values()], comparisons, resolution)


def verdict(estimate: Estimate | None) -> str:
    if estimate is None:
        return "too few evaluations"
    return "better" if estimate.low > 0 else "worse" if estimate.high < 0 else "no clear difference"


def describe(estimate: Estimate | None) -> str:
    if estimate is None:
        return "n/a"
    spread = "(one seed)" if math.isinf(estimate.high) else f"± {estimate.high - estimate.mean:.3f}"
    return f"{estimate.mean:+.3f} {spread}"


def describe_ratio(ratio: float) -> str:
    return "n/a" if math.isnan(ratio) else "never" if math.isinf(ratio) else f"{ratio:.2f}×"


def table(rows: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
    headers = ["", "seeds", "pass@1", *BUDGETS.values(), "generated", "injected", "seconds", "tokens to match"]
    return headers, [
        [
            row.name,
            str(row.seeds),
            f"{row.accuracy:.3f}",
            *([f"{describe(d)}\n{verdict(d)}" for d in row.differences.values()] or ["baseline"] * len(BUDGETS)),
            *(f"{row.costs[cost]:,.0f}" for cost in COSTS),
            describe_ratio(row.tokens_to_match),
        ]
        for row in rows
    ]


LEGEND = (
    "Each difference is in held-out pass@1, from the baseline, once both have spent the same steps, generated tokens "
    "or seconds. The 95% intervals are over seeds, and hold all at once. Tokens to match: what an arm has generated "
    "and injected when its mean curve first reaches the baseline's final pass@1, over all that the baseline spent."
)


def _final(arm: Arm) -> float:
    return fmean(curve(run, "step")[1][-1] for run in arm.runs)


def _at_equal(budget: str, arm: Arm, base: Arm, comparisons: int) -> Estimate | None:
    """At the most that every run of both arms spent, so that no curve is extrapolated."""
    runs = [*arm.runs, *base.runs]
    spent = min(curve(run, budget)[0][-1] for run in runs)
    for marks in (curve(run, budget)[0] for run in runs):
        below, above = max((m for m in marks if m <= spent), default=0), min(m for m in marks if m >= spent)
        if above - below > spent / 2 and min(spent - below, above - spent) > spent / 20:  # a line would be a guess
            return None
    last = base.runs[0].evals[-1]
    resolution = 1 / (last["samples"] * last["overall"]["prompts"])
    return difference(arm, base, lambda run: float(np.interp(spent, *curve(run, budget))), comparisons, resolution)


def _tokens_to_match(arm: Arm, base: Arm) -> float:
    costs, target = ("generated_tokens", "injected_tokens"), _final(base) - 1e-12
    if target <= fmean(curve(run, "step")[1][0] for run in base.runs):
        return math.nan
    steps = min((curve(run, "step")[0] for run in arm.runs), key=max)
    curves = [[np.interp(steps, curve(run, "step")[0], values) for values in curve(run, *costs)] for run in arm.runs]
    tokens, accuracy = np.mean(curves, axis=0)
    reached = np.flatnonzero(accuracy >= target)
    if not len(reached):
        return math.inf
    around = slice(max(reached[0] - 1, 0), reached[0] + 1)
    spent = fmean(curve(run, *costs)[0][-1] for run in base.runs)
    return float(np.interp(target, accuracy[around], tokens[around])) / spent
