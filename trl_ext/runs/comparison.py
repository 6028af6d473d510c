"""Arms against a baseline: a held-out measure at equal steps, equal generated tokens and equal seconds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from scipy.special import stdtrit

from trl_ext.runs import comparison_measures as measures
from trl_ext.runs import statistics as mean_rewards
from trl_ext.runs import statistics_intervals as intervals
from trl_ext.runs.comparison_measures import PASS_AT_1
from trl_ext.runs.folder import COST_FIELDS, RunFolder
from trl_ext.runs.folder_arms import Arm
from trl_ext.runs.statistics_intervals import Estimate

BUDGETS = {"step": "per step", "generated_tokens": "per generated token", "seconds": "per second"}
_MAX_SEEDS = 30
"""A gap that more seeds than this would be needed to show counts as no clear difference."""
_POWER = 0.8


@dataclass(frozen=True)
class ArmResult:
    name: str
    seeds: int
    final_score: float
    """The measure, at the end of the runs."""
    prompt_interval: tuple[float, float] | None
    """The 95% interval of `accuracy` over held-out prompts, if the evaluations have one."""
    costs: dict[str, float]
    differences: dict[str, Estimate | None]
    """From the baseline, at each kind of budget; None if the evaluations are too far apart. Empty for the baseline."""
    verdicts: dict[str, str]
    """Each difference in words."""
    seeds_needed: int | None
    """How many seeds should settle the difference per step, if that is open and the seeds so far can say."""
    tokens_to_match: float
    """The share of the baseline's tokens, injected ones included, at which the arm first has its final accuracy.

    Infinite if it never does, and NaN if the baseline did not improve.
    """
    measure: str
    span: float
    """The width of the measure's scale, which no difference can exceed."""


def learning_curve(run: RunFolder, *costs: str, measure: str = PASS_AT_1) -> tuple[list[float], list[float]]:
    """The sum of these costs at each evaluation, and the measure there."""
    values = measures.measure_by_step(run, measure)
    return [sum(run.series[cost][step] for cost in costs) for step in values], list(values.values())


def choose_measure(arms: Sequence[Arm], by: str | None) -> str:
    """What `--by` names, which some run must have measured; or else what suits the arms' rewards."""
    runs = [run for arm in arms for run in arm.runs]
    if by is None:
        return measures._default_measure(runs)
    measures._check_was_measured(by, runs)
    return by


def why_incomparable(arms: Sequence[Arm], measure: str = PASS_AT_1) -> str | None:
    """Why these arms cannot be compared, if they cannot."""
    return measures._why_runs_incomparable([run for arm in arms for run in arm.runs], measure)


def compare_arms(arms: Sequence[Arm], comparisons: int | None = None, measure: str = PASS_AT_1) -> list[ArmResult]:
    """The first arm is the baseline. By default the intervals are corrected for all that the rows hold."""
    base = arms[0]
    comparisons = comparisons or (len(arms) - 1) * len(BUDGETS)
    span = measures._measure_range([summary for arm in arms for run in arm.runs for summary in run.evals], measure)
    rows = []
    for arm in arms:
        seeds = min(len(arm.runs), len(base.runs))
        differences = {
            b: _difference_at_equal_budget(b, arm, base, comparisons, measure) for b in BUDGETS if arm is not base
        }
        needed = {b: _seeds_needed(estimate, seeds, comparisons) for b, estimate in differences.items()}
        rows.append(
            ArmResult(
                name=arm.name,
                seeds=len(arm.runs),
                final_score=_mean_at_evaluation(-1, arm, measure),
                prompt_interval=_final_prompt_interval(arm, measure),
                costs={
                    cost: fmean(learning_curve(run, cost, measure=measure)[0][-1] for run in arm.runs)
                    for cost in COST_FIELDS
                },
                differences=differences,
                verdicts={b: _judge_given_seeds(d, seeds, needed[b], span) for b, d in differences.items()},
                seeds_needed=needed.get("step"),
                tokens_to_match=_tokens_to_match(arm, base, measure),
                measure=measure,
                span=span,
            )
        )
    return rows


def estimate_difference(
    arm: Arm, base: Arm, measure: Callable[[RunFolder], float], comparisons: int = 1, resolution: float = 0.0
) -> Estimate:
    """Paired if both ran on the same seeds."""
    ours, theirs = ({run.seed: measure(run) for run in side.runs} for side in (arm, base))
    if ours.keys() == theirs.keys():
        return intervals.paired_interval([ours[seed] - theirs[seed] for seed in sorted(ours)], comparisons, resolution)
    return intervals.unpaired_interval([*ours.values()], [*theirs.values()], comparisons, resolution)


def judge_difference(estimate: Estimate | None) -> str:
    if estimate is None:
        return "too few evaluations"
    if math.isinf(estimate.high):
        return "cannot tell from one seed"
    return "better" if estimate.low > 0 else "worse" if estimate.high < 0 else "no clear difference"


def format_difference(estimate: Estimate | None, places: int = 3, span: float = math.inf) -> str:
    """Write out a difference. An interval that reaches beyond ±`span` is cut off there, and given by its bounds."""
    if estimate is None:
        return "n/a"
    mean, low, high = estimate
    if math.isinf(high):
        return f"{mean:+.{places}f}"
    if max(-low, high) > span:
        return f"{mean:+.{places}f} [{max(low, -span):+.{places}f}, {min(high, span):+.{places}f}]"
    return f"{mean:+.{places}f} ± {high - mean:.{places}f}"


def format_ratio(ratio: float) -> str:
    return "n/a" if math.isnan(ratio) else "never" if math.isinf(ratio) else f"{ratio:.2f}×"


def _result_decimal_places(rows: Sequence[ArmResult]) -> int:
    return (
        3
        if measures.parse_pass_at_k(rows[0].measure)
        else mean_rewards.decimal_places(*(row.final_score for row in rows))
    )


def comparison_table(rows: Sequence[ArmResult]) -> tuple[list[str], list[list[str]]]:
    places = _result_decimal_places(rows)

    def cells(row: ArmResult) -> list[str]:
        bounds = ", ".join(f"{bound:.{places}f}" for bound in row.prompt_interval or ())
        differences = [
            f"{format_difference(d, places, row.span)}\n{row.verdicts[b]}" for b, d in row.differences.items()
        ]
        return [
            row.name,
            str(row.seeds),
            f"{row.final_score:.{places}f}" + (f"\n[{bounds}]" if bounds else ""),
            *(differences or ["baseline"] * len(BUDGETS)),
            *(f"{row.costs[cost]:,.0f}" for cost in COST_FIELDS),
            format_ratio(row.tokens_to_match),
        ]

    costs = ["generated", "injected", "seconds", "tokens to match"]
    return ["", "seeds", measures.measure_label(rows[0].measure), *BUDGETS.values(), *costs], [
        cells(row) for row in rows
    ]


def comparison_legend(measure: str = PASS_AT_1) -> str:
    words = measures.measure_label(measure)
    text = (
        f"Under the final held-out {words} is its 95% interval over prompts, if there are enough. Each difference is "
        "from the baseline, once both have spent the same steps, generated tokens or seconds. The differences' 95% "
        "intervals are over seeds, and hold all at once. Tokens to match: what an arm has generated and injected when "
        f"its mean curve first reaches the baseline's final {words}, over all that the baseline spent."
    )
    return (
        text if measures.parse_pass_at_k(measure) else f"{text} To judge by correctness instead, give --by {PASS_AT_1}."
    )


def _mean_at_evaluation(evaluation: int, arm: Arm, measure: str) -> float:
    return fmean(learning_curve(run, measure=measure)[1][evaluation] for run in arm.runs)


def _final_prompt_interval(arm: Arm, measure: str) -> tuple[float, float] | None:
    return measures.prompt_intervals(arm.runs, measure).get(max(measures.measure_by_step(arm.runs[0], measure)))


def _judge_given_seeds(estimate: Estimate | None, seeds: int, needed: int | None, span: float) -> str:
    """Blame an unclear difference on the seeds, if more would settle it or if its interval is wider than the scale."""
    is_too_wide = estimate is not None and span < estimate.high - estimate.mean < math.inf
    return f"cannot tell from {seeds} seeds" if needed or is_too_wide else judge_difference(estimate)


def _seeds_needed(estimate: Estimate | None, seeds: int, comparisons: int) -> int | None:
    """Return the fewest seeds that would show an unclear difference four times in five, if its mean and spread hold."""
    if estimate is None or judge_difference(estimate) != "no clear difference":
        return None
    level = 1 - intervals.ALPHA / 2 / comparisons
    spread = (estimate.high - estimate.mean) * math.sqrt(seeds) / stdtrit(seeds - 1, level)
    for count in range(seeds + 1, _MAX_SEEDS + 1):
        if (stdtrit(count - 1, level) + stdtrit(count - 1, _POWER)) * spread < abs(estimate.mean) * math.sqrt(count):
            return count
    return None


def _difference_at_equal_budget(budget: str, arm: Arm, base: Arm, comparisons: int, measure: str) -> Estimate | None:
    """At the most that every run of both arms spent, so that no curve is extrapolated."""
    runs = [*base.runs, *arm.runs]
    curves = {run: learning_curve(run, budget, measure=measure) for run in runs}
    spent = min(marks[-1] for marks, _ in curves.values())
    for marks, _ in curves.values():
        below, above = max((m for m in marks if m <= spent), default=0), min(m for m in marks if m >= spent)
        if above - below > spent / 2 and min(spent - below, above - spent) > spent / 20:  # a line would be a guess
            return None
    resolution = measures._measure_resolution(runs, measure)
    return estimate_difference(arm, base, lambda run: float(np.interp(spent, *curves[run])), comparisons, resolution)


def _tokens_to_match(arm: Arm, base: Arm, measure: str) -> float:
    final = _mean_at_evaluation(-1, base, measure)
    target = final - 1e-12 * max(abs(final), 1)  # less what rounding may add
    if target <= _mean_at_evaluation(0, base, measure):
        return math.nan
    costs = ("generated_tokens", "injected_tokens")
    marks = {run: learning_curve(run, "step", measure=measure)[0] for run in arm.runs}
    steps = min(marks.values(), key=max)
    curves = [
        [np.interp(steps, marks[run], part) for part in learning_curve(run, *costs, measure=measure)]
        for run in arm.runs
    ]
    tokens, values = np.mean(curves, axis=0)
    reached = np.flatnonzero(values >= target)
    if not len(reached):
        return math.inf
    around = slice(max(reached[0] - 1, 0), reached[0] + 1)
    spent = fmean(learning_curve(run, *costs, measure=measure)[0][-1] for run in base.runs)
    return float(np.interp(target, values[around], tokens[around])) / spent
