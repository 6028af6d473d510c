"""What runs are compared by: `pass@K`, the total `reward`, or one function's, `rewards/NAME`. All are held out.

Arms against a baseline: a held-out measure at equal steps, equal generated tokens and equal seconds.

The sentences that open a comparison: which arm leads, how sure that is, and how many seeds to run.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from scipy.special import stdtrit

from trl_ext.errors import UsageError, describe_unknown
from trl_ext.runs import folder, statistics
from trl_ext.runs.folder import COST_FIELDS, Arm, Record, RunFolder
from trl_ext.runs.statistics import REWARD_PREFIX, TOTAL_REWARD, Estimate

PASS_AT_1 = "pass@1"
_PASS_AT_K = re.compile(r"pass@([1-9][0-9]*)")


def parse_pass_at_k(measure: str) -> int | None:
    """None for a reward."""
    found = _PASS_AT_K.fullmatch(measure)
    return int(found[1]) if found else None


def measure_label(measure: str) -> str:
    return measure if parse_pass_at_k(measure) else f"mean {measure.removeprefix(REWARD_PREFIX)}"


def check_measure_syntax(measure: str) -> None:
    if not (parse_pass_at_k(measure) or measure == TOTAL_REWARD or measure.startswith(REWARD_PREFIX)):
        raise UsageError(
            f"--by is {measure!r}, but must be pass@K (as in pass@8), {TOTAL_REWARD}, or {REWARD_PREFIX}NAME."
        )


def _check_was_measured(measure: str, runs: Sequence[RunFolder]) -> None:
    """Refuse a measure that none of the runs has, and name those that they have."""
    names = {
        name.removeprefix(statistics.HELD_OUT_PREFIX)
        for run in runs
        for name in run.series
        if statistics.HELD_OUT_PREFIX in name
    }
    known = sorted(
        name for name in names if parse_pass_at_k(name) or name == TOTAL_REWARD or name.startswith(REWARD_PREFIX)
    )
    if measure not in known:
        raise UsageError(f"--by: {describe_unknown('held-out measure', measure, known)}")


def measure_by_step(run: RunFolder, measure: str) -> dict[int, float]:
    """By step. The evaluations stand in for any line of the metrics that is lost."""
    name, found = statistics.HELD_OUT_PREFIX + measure, {}
    for summary in filter(folder.is_evaluation_record, run.evals):
        means = statistics.evaluation_metrics(summary)
        if name in means and summary["step"] in run.series.get("step", ()):
            found[summary["step"]] = means[name]
    return dict(sorted((found | run.series.get(name, {})).items()))


def prompt_intervals(runs: Sequence[RunFolder], measure: str) -> dict[int, tuple[float, float]]:
    """Return the 95% interval over held-out prompts at each step, unless a run's evaluation there has none.

    Runs share their prompts, so more seeds do not narrow it: each bound is the mean of the runs' bounds.
    """
    by_step: dict[int, list[Any]] = {}
    for run in runs:
        for summary in filter(folder.is_evaluation_record, run.evals):
            rewards = {name: reward["overall"] for name, reward in statistics.scored_rewards(summary).items()}
            by_step.setdefault(summary["step"], []).append((summary["overall"] | rewards).get(measure))
    return {
        step: (fmean(estimate["low"] for estimate in found), fmean(estimate["high"] for estimate in found))
        for step, found in by_step.items()
        if folder.matches_schema(found, [{"low": int | float, "high": int | float}])
    }


def _default_measure(runs: Sequence[RunFolder]) -> str:
    """pass@1, unless the deciding reward is graded. Then the total, or that reward alone if the total will not do."""
    if not runs[0].evals:
        return PASS_AT_1
    last = runs[0].evals[-1]
    decider = str(last.get("correctness_reward"))
    found = [statistics.scored_rewards(summary).get(REWARD_PREFIX + decider) for run in runs for summary in run.evals]
    if not any(reward and reward["graded"] for reward in found):
        return PASS_AT_1
    counts_in_total = statistics.reward_function_summaries(last).get(decider, {}).get("weight")
    candidates = [TOTAL_REWARD, REWARD_PREFIX + decider] if counts_in_total else [REWARD_PREFIX + decider]
    return next((measure for measure in candidates if not _why_runs_incomparable(runs, measure)), PASS_AT_1)


def is_evaluated(run: RunFolder) -> bool:
    """Whether the run has the two held-out evaluations that a comparison needs."""
    return bool(run.evals) and len(measure_by_step(run, PASS_AT_1)) >= 2


def _why_runs_incomparable(runs: Sequence[RunFolder], measure: str) -> str | None:
    """Why the runs cannot be compared by this measure, if they cannot."""
    for run in runs:
        if not is_evaluated(run):
            return f"{run.path} has fewer than two held-out evaluations. Train with eval_every."
        if len(measure_by_step(run, measure)) < 2:
            return f"{run.path} has fewer than two evaluations of {measure_label(measure)}. Choose another measure with --by."
    for run in runs:
        if run.evals[-1]["protocol"] != runs[0].evals[-1]["protocol"]:
            return f"{runs[0].path} and {run.path} differ in their held-out data, its reward or its temperature."
        if _reward_definition(run, measure) != _reward_definition(runs[0], measure):
            return (
                f"{runs[0].path} and {run.path} differ in the functions, weights or arguments behind {measure!r}. "
                f"Choose one function that they share, with --by {REWARD_PREFIX}NAME."
            )
    return None


def _measure_range(summaries: Sequence[Record], measure: str) -> float:
    """Return the width of the measure's scale: 1 for pass@k, or the range of a reward's scores in these evaluations."""
    if parse_pass_at_k(measure):
        return 1.0
    rewards = [found[measure] for summary in summaries if measure in (found := statistics.scored_rewards(summary))]
    return float(max(r["most"] for r in rewards) - min(r["least"] for r in rewards)) if rewards else math.inf


def _measure_resolution(runs: Sequence[RunFolder], measure: str) -> float:
    """How far the measure moves if one sample goes from the worst score to the best."""
    last, width = runs[0].evals[-1], _measure_range([run.evals[-1] for run in runs], measure)
    prompts = statistics.scored_rewards(last).get(measure, last)["overall"]["prompts"]
    return float((parse_pass_at_k(measure) or width) / (last["samples"] * prompts)) if math.isfinite(width) else 0.0


def _reward_definition(run: RunFolder, measure: str) -> Any:
    """What a reward's scores rest on, beyond the evaluation's protocol."""
    functions = statistics.reward_function_summaries(run.evals[-1])
    if measure == TOTAL_REWARD:
        return {name: (f.get("weight"), f.get("arguments")) for name, f in functions.items() if f.get("weight")}
    return functions.get(measure.removeprefix(REWARD_PREFIX), {}).get("arguments")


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
    values = measure_by_step(run, measure)
    return [sum(run.series[cost][step] for cost in costs) for step in values], list(values.values())


def choose_measure(arms: Sequence[Arm], by: str | None) -> str:
    """What `--by` names, which some run must have measured; or else what suits the arms' rewards."""
    runs = [run for arm in arms for run in arm.runs]
    if by is None:
        return _default_measure(runs)
    _check_was_measured(by, runs)
    return by


def why_incomparable(arms: Sequence[Arm], measure: str = PASS_AT_1) -> str | None:
    """Why these arms cannot be compared, if they cannot."""
    return _why_runs_incomparable([run for arm in arms for run in arm.runs], measure)


def compare_arms(arms: Sequence[Arm], comparisons: int | None = None, measure: str = PASS_AT_1) -> list[ArmResult]:
    """The first arm is the baseline. By default the intervals are corrected for all that the rows hold."""
    base = arms[0]
    comparisons = comparisons or (len(arms) - 1) * len(BUDGETS)
    span = _measure_range([summary for arm in arms for run in arm.runs for summary in run.evals], measure)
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
        return statistics.paired_interval([ours[seed] - theirs[seed] for seed in sorted(ours)], comparisons, resolution)
    return statistics.unpaired_interval([*ours.values()], [*theirs.values()], comparisons, resolution)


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
    return 3 if parse_pass_at_k(rows[0].measure) else statistics.decimal_places(*(row.final_score for row in rows))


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
    return ["", "seeds", measure_label(rows[0].measure), *BUDGETS.values(), *costs], [cells(row) for row in rows]


def comparison_legend(measure: str = PASS_AT_1) -> str:
    words = measure_label(measure)
    text = (
        f"Under the final held-out {words} is its 95% interval over prompts, if there are enough. Each difference is "
        "from the baseline, once both have spent the same steps, generated tokens or seconds. The differences' 95% "
        "intervals are over seeds, and hold all at once. Tokens to match: what an arm has generated and injected when "
        f"its mean curve first reaches the baseline's final {words}, over all that the baseline spent."
    )
    return text if parse_pass_at_k(measure) else f"{text} To judge by correctness instead, give --by {PASS_AT_1}."


def _mean_at_evaluation(evaluation: int, arm: Arm, measure: str) -> float:
    return fmean(learning_curve(run, measure=measure)[1][evaluation] for run in arm.runs)


def _final_prompt_interval(arm: Arm, measure: str) -> tuple[float, float] | None:
    return prompt_intervals(arm.runs, measure).get(max(measure_by_step(arm.runs[0], measure)))


def _judge_given_seeds(estimate: Estimate | None, seeds: int, needed: int | None, span: float) -> str:
    """Blame an unclear difference on the seeds, if more would settle it or if its interval is wider than the scale."""
    is_too_wide = estimate is not None and span < estimate.high - estimate.mean < math.inf
    return f"cannot tell from {seeds} seeds" if needed or is_too_wide else judge_difference(estimate)


def _seeds_needed(estimate: Estimate | None, seeds: int, comparisons: int) -> int | None:
    """Return the fewest seeds that would show an unclear difference four times in five, if its mean and spread hold."""
    if estimate is None or judge_difference(estimate) != "no clear difference":
        return None
    level = 1 - statistics.ALPHA / 2 / comparisons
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
    resolution = _measure_resolution(runs, measure)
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


def write_conclusion(arms: Sequence[Arm], rows: Sequence[ArmResult]) -> list[str]:
    """Return a headline, and then its details. `rows` is the comparison of `arms`, whose first is the baseline.

    The leader is the arm that ends highest. It is tested against the baseline and against the runner-up.
    """
    measure, places = rows[0].measure, _result_decimal_places(rows)
    words = measure_label(measure)
    ends = [f"{row.final_score:.{places}f}" for row in rows]
    if len(arms) == 1:
        start = _mean_at_evaluation(0, arms[0], measure)
        return [f"With {arms[0].name}, held-out {words} went from {start:.{places}f} to {ends[0]}."]
    leader, runner_up, *_ = sorted(range(len(arms)), key=lambda index: -rows[index].final_score)
    rivals = [index for index in dict.fromkeys([0, runner_up]) if index != leader]
    sentences: list[str] = []
    for rival in rivals:
        # Any arm might have led, so the runner-up's interval allows for every pair of arms.
        pairs = 0 if 0 in (leader, rival) else len(arms) * (len(arms) - 1) // 2
        comparisons = max(pairs, (len(arms) - 1) * len(BUDGETS))
        row = compare_arms([arms[rival], arms[leader]], comparisons, measure)[1]
        claim, advice = _describe_lead(row, arms[rival].name, is_level=ends[leader] == ends[rival])
        figures = f"Held-out {words} ends at {ends[leader]} against {ends[rival]}."
        sentences += [f"{claim} {figures} {advice}"] if sentences else [claim, f"{figures} {advice}"]
    return sentences


def _describe_lead(row: ArmResult, rival: str, is_level: bool) -> tuple[str, str]:
    """Return what can be claimed of the leader, whose `row` has `rival` as its baseline, and the evidence or advice."""
    gap, verdict, seeds = row.differences["step"], row.verdicts["step"], row.seeds_needed
    leads = f"{row.name} ends level with {rival}" if is_level else f"{row.name} leads {rival}"
    if gap is None:
        return f"{leads}, but they ran for different steps.", "To compare them at equal steps, train with eval_every."
    evidence = f"At equal steps the difference is {format_difference(gap, _result_decimal_places([row]), row.span)}."
    if verdict in ("better", "worse"):
        joint = "and" if verdict == "better" and not is_level else "but"
        return f"{leads}, {joint} at equal steps it is {verdict} with 95% confidence.", evidence
    if verdict == "no clear difference":
        advice = f"If the gap and the spread between seeds hold, even {_MAX_SEEDS} seeds may not settle it."
        return f"{leads}, with {verdict} at equal steps.", f"{evidence} {advice}"
    if seeds:
        advice = f"{evidence} Run {seeds} seeds of each: that should settle it, if the gap and the spread hold."
    elif math.isinf(gap.high):
        advice = "Run 3 seeds of each to confirm a large gap, and 5 or more for a small one."
    else:
        advice = f"{evidence} Run {row.seeds + 3} seeds of each or more: the gap is small beside their spread."
    return f"{leads}, but you {verdict} which is better.", advice
