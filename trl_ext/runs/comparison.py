"""Compare arms with a baseline, and write the table and the conclusion that `compare` and `report` show.

An arm is a set of runs that differ only in their seed. Arms are compared by a held-out "measure": `pass@K`, the total
`reward`, or one function's `rewards/NAME`. Each difference is taken at an equal "budget" of steps, of generated tokens,
and of seconds.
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
from trl_ext.runs import statistics
from trl_ext.runs.folder import COST_FIELDS, NUMBER, Arm, Record, RunFolder, is_evaluation_record, matches_schema
from trl_ext.runs.statistics import HELD_OUT_PREFIX, REWARD_PREFIX, TOTAL_REWARD, Estimate, Table

PASS_AT_1 = "pass@1"
_PASS_AT_K = re.compile(r"pass@([1-9][0-9]*)")
BUDGETS = {"step": "per step", "generated_tokens": "per generated token", "seconds": "per second"}
"""The metric that holds each kind of budget, and the header of its column."""
_MAX_SEEDS = 30
"""A gap that would need more seeds than this to be significant is reported as "no clear difference"."""
_POWER = 0.8
"""The chance that the advised number of seeds shows the gap."""


@dataclass(frozen=True)
class ArmResult:
    """One arm's result in a comparison, which is one row of the table."""

    name: str
    seeds: int
    final_score: float
    """The measure at the last evaluation, averaged over seeds."""
    prompt_interval: tuple[float, float] | None
    """The 95% interval of `final_score` over held-out prompts, if the evaluations have one."""
    costs: dict[str, float]
    """What a run had spent of each of `COST_FIELDS` at its last evaluation, averaged over seeds."""
    differences: dict[str, Estimate | None]
    """This arm minus the baseline, for each of `BUDGETS`. Empty for the baseline itself.

    A difference is None if the evaluations are too far apart to interpolate between.
    """
    verdicts: dict[str, str]
    """Each difference in words, such as "better" or "no clear difference"."""
    seeds_needed: int | None
    """How many seeds should settle an unclear difference at equal steps, if that can be estimated."""
    tokens_to_match: float
    """The tokens that this arm needed to reach the baseline's final score, as a fraction of all the baseline's.

    Generated and injected tokens both count. It is infinite if the arm never reaches that score, and NaN if the
    baseline did not improve.
    """
    measure: str
    span: float
    """The width of the measure's scale, which no difference can exceed."""


def compare_arms(arms: Sequence[Arm], comparisons: int | None = None, measure: str = PASS_AT_1) -> list[ArmResult]:
    """Compare each arm with the first, which is the baseline. Return one result for each arm, the baseline included.

    Args:
        arms: Arms for which `why_incomparable` gives None.
        comparisons: How many intervals must hold at once. By default, all the differences in the results.
        measure: The held-out measure to compare by.
    """
    baseline = arms[0]
    comparisons = comparisons or (len(arms) - 1) * len(BUDGETS)
    span = _measure_range([summary for arm in arms for run in arm.runs for summary in run.evals], measure)
    results = []
    for arm in arms:
        seeds = min(len(arm.runs), len(baseline.runs))
        differences = {
            budget: _difference_at_equal_budget(budget, arm, baseline, comparisons, measure)
            for budget in BUDGETS
            if arm is not baseline
        }
        seeds_needed = {budget: _seeds_needed(estimate, seeds, comparisons) for budget, estimate in differences.items()}
        results.append(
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
                verdicts={
                    budget: _judge_given_seeds(estimate, seeds, seeds_needed[budget], span)
                    for budget, estimate in differences.items()
                },
                seeds_needed=seeds_needed.get("step"),
                tokens_to_match=_tokens_to_match(arm, baseline, measure),
                measure=measure,
                span=span,
            )
        )
    return results


def estimate_difference(
    arm: Arm, baseline: Arm, measure: Callable[[RunFolder], float], comparisons: int = 1, resolution: float = 0.0
) -> Estimate:
    """Estimate the arm's mean of `measure` minus the baseline's. Runs are paired if both arms have the same seeds."""
    ours, theirs = ({run.seed: measure(run) for run in side.runs} for side in (arm, baseline))
    if ours.keys() == theirs.keys():
        return statistics.paired_interval([ours[seed] - theirs[seed] for seed in sorted(ours)], comparisons, resolution)
    return statistics.unpaired_interval([*ours.values()], [*theirs.values()], comparisons, resolution)


def _difference_at_equal_budget(
    budget: str, arm: Arm, baseline: Arm, comparisons: int, measure: str
) -> Estimate | None:
    """Estimate the difference at the largest budget that every run of both arms reached, so as not to extrapolate.

    Return None if a run has no evaluation near enough to that budget for linear interpolation to be credible.
    """
    runs = [*baseline.runs, *arm.runs]
    curves = {run: learning_curve(run, budget, measure=measure) for run in runs}
    spent = min(costs[-1] for costs, _ in curves.values())
    for costs, _ in curves.values():
        below = max((cost for cost in costs if cost <= spent), default=0)
        above = min(cost for cost in costs if cost >= spent)
        if above - below > spent / 2 and min(spent - below, above - spent) > spent / 20:
            return None
    resolution = _measure_resolution(runs, measure)
    return estimate_difference(
        arm, baseline, lambda run: float(np.interp(spent, *curves[run])), comparisons, resolution
    )


def _tokens_to_match(arm: Arm, baseline: Arm, measure: str) -> float:
    """Compute `ArmResult.tokens_to_match` from the arm's mean curve."""
    final = _mean_at_evaluation(-1, baseline, measure)
    target = final - 1e-12 * max(abs(final), 1)  # allow for rounding error
    if target <= _mean_at_evaluation(0, baseline, measure):
        return math.nan
    costs = ("generated_tokens", "injected_tokens")
    eval_steps = {run: learning_curve(run, "step", measure=measure)[0] for run in arm.runs}
    steps = min(eval_steps.values(), key=max)
    curves = [
        [np.interp(steps, eval_steps[run], part) for part in learning_curve(run, *costs, measure=measure)]
        for run in arm.runs
    ]
    tokens, values = np.mean(curves, axis=0)
    reached = np.flatnonzero(values >= target)
    if not len(reached):
        return math.inf
    crossing = slice(max(reached[0] - 1, 0), reached[0] + 1)
    baseline_tokens = fmean(learning_curve(run, *costs, measure=measure)[0][-1] for run in baseline.runs)
    return float(np.interp(target, values[crossing], tokens[crossing])) / baseline_tokens


def _seeds_needed(estimate: Estimate | None, seeds: int, comparisons: int) -> int | None:
    """Return the fewest seeds that would make an unclear difference significant with probability `_POWER`.

    This assumes that the mean and the standard deviation stay as observed. Return None if the difference is already
    clear or has no interval, or if `_MAX_SEEDS` would not be enough.
    """
    if estimate is None or judge_difference(estimate) != "no clear difference":
        return None
    level = 1 - statistics.ALPHA / 2 / comparisons
    std = (estimate.high - estimate.mean) * math.sqrt(seeds) / stdtrit(seeds - 1, level)
    for count in range(seeds + 1, _MAX_SEEDS + 1):
        if (stdtrit(count - 1, level) + stdtrit(count - 1, _POWER)) * std < abs(estimate.mean) * math.sqrt(count):
            return count
    return None


def judge_difference(estimate: Estimate | None) -> str:
    """Say in a few words whether a difference is significant, and in which direction."""
    if estimate is None:
        return "too few evaluations"
    if math.isinf(estimate.high):
        return "cannot tell from one seed"
    return "better" if estimate.low > 0 else "worse" if estimate.high < 0 else "no clear difference"


def _judge_given_seeds(estimate: Estimate | None, seeds: int, seeds_needed: int | None, span: float) -> str:
    """Like `judge_difference`, but say "cannot tell" if more seeds would help or the interval exceeds the scale."""
    is_too_wide = estimate is not None and span < estimate.high - estimate.mean < math.inf
    return f"cannot tell from {seeds} seeds" if seeds_needed or is_too_wide else judge_difference(estimate)


def is_evaluated(run: RunFolder) -> bool:
    """Return whether the run has at least the two held-out evaluations that a comparison needs."""
    return bool(run.evals) and len(measure_by_step(run, PASS_AT_1)) >= 2


def why_incomparable(arms: Sequence[Arm], measure: str = PASS_AT_1) -> str | None:
    """Return the reason why these arms cannot be compared by the measure, or None if they can."""
    return _why_runs_incomparable([run for arm in arms for run in arm.runs], measure)


def _why_runs_incomparable(runs: Sequence[RunFolder], measure: str) -> str | None:
    for run in runs:
        if not is_evaluated(run):
            return f"{run.path} has fewer than two held-out evaluations. Train it with eval_every set."
        if len(measure_by_step(run, measure)) < 2:
            return (
                f"{run.path} has fewer than two evaluations of {measure_label(measure)}. "
                "Choose another measure with --by."
            )
    for run in runs:
        if run.evals[-1]["protocol"] != runs[0].evals[-1]["protocol"]:
            return (
                f"{runs[0].path} and {run.path} were evaluated with different held-out data, a different reward or a "
                "different temperature. Compare only runs that were evaluated in the same way."
            )
        if _reward_definition(run, measure) != _reward_definition(runs[0], measure):
            return (
                f"{runs[0].path} and {run.path} compute {measure!r} from different reward functions, weights or "
                f"arguments. Choose one function that they share, with --by {REWARD_PREFIX}NAME."
            )
    return None


def _reward_definition(run: RunFolder, measure: str) -> Any:
    """Return the reward weights and arguments that must match between runs for this measure to be comparable."""
    functions = statistics.reward_function_summaries(run.evals[-1])
    if measure == TOTAL_REWARD:
        return {name: (f.get("weight"), f.get("arguments")) for name, f in functions.items() if f.get("weight")}
    return functions.get(measure.removeprefix(REWARD_PREFIX), {}).get("arguments")


def choose_measure(arms: Sequence[Arm], by: str | None) -> str:
    """Return the measure that `--by` names, or the default for these arms if `by` is None.

    Raises:
        UsageError: If no run has the named measure.
    """
    runs = [run for arm in arms for run in arm.runs]
    if by is None:
        return _default_measure(runs)
    _check_was_measured(by, runs)
    return by


def _default_measure(runs: Sequence[RunFolder]) -> str:
    """Return pass@1, unless the correctness reward is graded.

    In that case return the total reward. If the correctness reward has no weight in the total, or the runs' totals are
    not comparable, return the correctness reward alone. If that is not comparable either, fall back to pass@1.
    """
    if not runs[0].evals:
        return PASS_AT_1
    last = runs[0].evals[-1]
    name = str(last.get("correctness_reward"))
    rewards = [statistics.scored_rewards(summary).get(REWARD_PREFIX + name) for run in runs for summary in run.evals]
    if not any(reward and reward["graded"] for reward in rewards):
        return PASS_AT_1
    weight = statistics.reward_function_summaries(last).get(name, {}).get("weight")
    candidates = [TOTAL_REWARD, REWARD_PREFIX + name] if weight else [REWARD_PREFIX + name]
    return next((measure for measure in candidates if not _why_runs_incomparable(runs, measure)), PASS_AT_1)


def check_measure_syntax(measure: str) -> None:
    """Raise a UsageError if the value of `--by` has none of the forms that a measure can have."""
    if not _is_measure(measure):
        raise UsageError(
            f"--by is {measure!r}, but must be pass@K (as in pass@8), {TOTAL_REWARD}, or {REWARD_PREFIX}NAME."
        )


def _check_was_measured(measure: str, runs: Sequence[RunFolder]) -> None:
    """Raise a UsageError, which lists the available measures, if none of the runs has this one."""
    names = {name.removeprefix(HELD_OUT_PREFIX) for run in runs for name in run.series if HELD_OUT_PREFIX in name}
    available = sorted(filter(_is_measure, names))
    if measure not in available:
        raise UsageError(f"--by: {describe_unknown('held-out measure', measure, available)}")


def _is_measure(name: str) -> bool:
    return bool(parse_pass_at_k(name)) or name == TOTAL_REWARD or name.startswith(REWARD_PREFIX)


def parse_pass_at_k(measure: str) -> int | None:
    """Return the k of a measure such as "pass@8", or None for any other measure."""
    found = _PASS_AT_K.fullmatch(measure)
    return int(found[1]) if found else None


def measure_label(measure: str) -> str:
    """Return the name under which a measure is shown to the user."""
    return measure if parse_pass_at_k(measure) else f"mean {measure.removeprefix(REWARD_PREFIX)}"


def measure_by_step(run: RunFolder, measure: str) -> dict[int, float]:
    """Return a measure's values by ascending step. The saved evaluations fill in for lost lines of the metrics file."""
    name, from_evals = HELD_OUT_PREFIX + measure, {}
    for summary in filter(is_evaluation_record, run.evals):
        means = statistics.evaluation_metrics(summary)
        if name in means and summary["step"] in run.series.get("step", ()):
            from_evals[summary["step"]] = means[name]
    return dict(sorted((from_evals | run.series.get(name, {})).items()))


def learning_curve(run: RunFolder, *costs: str, measure: str = PASS_AT_1) -> tuple[list[float], list[float]]:
    """Return the x and y values of a run's curve: at each evaluation, the sum of these costs and the measure."""
    values = measure_by_step(run, measure)
    return [sum(run.series[cost][step] for cost in costs) for step in values], list(values.values())


def _mean_at_evaluation(index: int, arm: Arm, measure: str) -> float:
    """Return the measure at the evaluation with this index, averaged over the arm's runs."""
    return fmean(learning_curve(run, measure=measure)[1][index] for run in arm.runs)


def prompt_intervals(runs: Sequence[RunFolder], measure: str) -> dict[int, tuple[float, float]]:
    """Return the 95% interval over held-out prompts at each step, except where a run's evaluation has no interval.

    The runs share their prompts, so more seeds do not narrow the interval: each bound is the mean of the runs' bounds.
    """
    by_step: dict[int, list[Any]] = {}
    for run in runs:
        for summary in filter(is_evaluation_record, run.evals):
            rewards = {name: reward["overall"] for name, reward in statistics.scored_rewards(summary).items()}
            by_step.setdefault(summary["step"], []).append((summary["overall"] | rewards).get(measure))
    return {
        step: (fmean(estimate["low"] for estimate in estimates), fmean(estimate["high"] for estimate in estimates))
        for step, estimates in by_step.items()
        if matches_schema(estimates, [{"low": NUMBER, "high": NUMBER}])
    }


def _final_prompt_interval(arm: Arm, measure: str) -> tuple[float, float] | None:
    return prompt_intervals(arm.runs, measure).get(max(measure_by_step(arm.runs[0], measure)))


def _measure_range(summaries: Sequence[Record], measure: str) -> float:
    """Return the width of the measure's scale: 1 for pass@k, or the range of a reward's scores in these evaluations."""
    if parse_pass_at_k(measure):
        return 1.0
    rewards = [found[measure] for summary in summaries if measure in (found := statistics.scored_rewards(summary))]
    return float(max(r["most"] for r in rewards) - min(r["least"] for r in rewards)) if rewards else math.inf


def _measure_resolution(runs: Sequence[RunFolder], measure: str) -> float:
    """Return how far the measure moves when one sample goes from the worst score to the best."""
    last, width = runs[0].evals[-1], _measure_range([run.evals[-1] for run in runs], measure)
    prompts = statistics.scored_rewards(last).get(measure, last)["overall"]["prompts"]
    return float((parse_pass_at_k(measure) or width) / (last["samples"] * prompts)) if math.isfinite(width) else 0.0


def write_conclusion(arms: Sequence[Arm], results: Sequence[ArmResult]) -> list[str]:
    """Say which arm leads, how certain the lead is, and how many seeds to run. The first text is the headline.

    The leader is the arm with the highest final score. It is tested against the baseline and against the runner-up.

    Args:
        arms: The arms, with the baseline first.
        results: What `compare_arms` returned for them.
    """
    measure, places = results[0].measure, _result_decimal_places(results)
    label = measure_label(measure)
    finals = [f"{result.final_score:.{places}f}" for result in results]
    if len(arms) == 1:
        start = _mean_at_evaluation(0, arms[0], measure)
        return [f"With {arms[0].name}, held-out {label} went from {start:.{places}f} to {finals[0]}."]
    leader, runner_up, *_ = sorted(range(len(arms)), key=lambda index: -results[index].final_score)
    rivals = [index for index in dict.fromkeys([0, runner_up]) if index != leader]
    sentences: list[str] = []
    for rival in rivals:
        # Any two arms might have come first and second, so that interval is corrected for every pair of arms.
        pairs = 0 if 0 in (leader, rival) else len(arms) * (len(arms) - 1) // 2
        comparisons = max(pairs, (len(arms) - 1) * len(BUDGETS))
        result = compare_arms([arms[rival], arms[leader]], comparisons, measure)[1]
        claim, advice = _describe_lead(result, arms[rival].name, is_tied=finals[leader] == finals[rival])
        figures = f"Held-out {label} ends at {finals[leader]} against {finals[rival]}."
        sentences += [f"{claim} {figures} {advice}"] if sentences else [claim, f"{figures} {advice}"]
    return sentences


def _describe_lead(leader: ArmResult, rival: str, is_tied: bool) -> tuple[str, str]:
    """Return a claim about the leader, and the evidence or advice that goes with it.

    `leader` is the result of a comparison whose baseline is the arm named `rival`.
    """
    gap, verdict, seeds = leader.differences["step"], leader.verdicts["step"], leader.seeds_needed
    leads = f"{leader.name} ties with {rival}" if is_tied else f"{leader.name} leads {rival}"
    if gap is None:
        advice = "To compare them at equal steps, evaluate more often with eval_every."
        return f"{leads}, but they ran for different numbers of steps.", advice
    difference = format_difference(gap, _result_decimal_places([leader]), leader.span)
    evidence = f"At equal steps the difference is {difference}."
    if verdict in ("better", "worse"):
        conjunction = "and" if verdict == "better" and not is_tied else "but"
        return f"{leads}, {conjunction} at equal steps it is {verdict} with 95% confidence.", evidence
    if verdict == "no clear difference":
        advice = f"The seeds vary so much compared with this gap that even {_MAX_SEEDS} seeds may not settle it."
        return f"{leads}, with {verdict} at equal steps.", f"{evidence} {advice}"
    if seeds:
        advice = f"{evidence} Run {seeds} seeds of each. That should settle it, if new seeds behave like these."
    elif math.isinf(gap.high):
        advice = "Run 3 seeds of each to confirm a large gap, and 5 or more for a small one."
    else:
        advice = f"{evidence} Run {leader.seeds + 3} seeds of each or more: the seeds vary a lot compared with the gap."
    return f"{leads}, but you {verdict} which is better.", advice


def comparison_table(results: Sequence[ArmResult]) -> Table:
    """Return the headers and the rows of the comparison table."""
    places = _result_decimal_places(results)

    def cells(result: ArmResult) -> list[str]:
        bounds = ", ".join(f"{bound:.{places}f}" for bound in result.prompt_interval or ())
        differences = [
            f"{format_difference(estimate, places, result.span)}\n{result.verdicts[budget]}"
            for budget, estimate in result.differences.items()
        ]
        return [
            result.name,
            str(result.seeds),
            f"{result.final_score:.{places}f}" + (f"\n[{bounds}]" if bounds else ""),
            *(differences or ["baseline"] * len(BUDGETS)),
            *(f"{result.costs[cost]:,.0f}" for cost in COST_FIELDS),
            format_ratio(result.tokens_to_match),
        ]

    costs = ["generated", "injected", "seconds", "tokens to match"]
    return ["", "seeds", measure_label(results[0].measure), *BUDGETS.values(), *costs], [
        cells(result) for result in results
    ]


def comparison_legend(measure: str = PASS_AT_1) -> str:
    """Return the text that explains the columns of `comparison_table`."""
    label = measure_label(measure)
    text = (
        f"The final held-out {label} is shown with its 95% interval over prompts, if there are enough prompts. "
        '"per step", "per generated token" and "per second" are the difference from the baseline once both have spent '
        "the same number of steps, generated tokens or seconds. Their 95% intervals are over seeds, and are corrected "
        'for multiple comparisons. "generated" counts the tokens that the policy sampled, and "injected" the tokens '
        'that plugins added. "tokens to match" is how many of both were needed to reach the baseline\'s final score, '
        "as a multiple of the baseline's total."
    )
    return text if parse_pass_at_k(measure) else f"{text} To compare by correctness instead, pass --by {PASS_AT_1}."


def format_difference(estimate: Estimate | None, places: int = 3, span: float = math.inf) -> str:
    """Format a difference as mean ± half-width. An interval beyond ±`span` is clipped, and shown by its bounds."""
    if estimate is None:
        return "n/a"
    mean, low, high = estimate
    if math.isinf(high):
        return f"{mean:+.{places}f}"
    if max(-low, high) > span:
        return f"{mean:+.{places}f} [{max(low, -span):+.{places}f}, {min(high, span):+.{places}f}]"
    return f"{mean:+.{places}f} ± {high - mean:.{places}f}"


def format_ratio(ratio: float) -> str:
    """Format an `ArmResult.tokens_to_match`."""
    return "n/a" if math.isnan(ratio) else "never" if math.isinf(ratio) else f"{ratio:.2f}×"


def _result_decimal_places(results: Sequence[ArmResult]) -> int:
    return (
        3
        if parse_pass_at_k(results[0].measure)
        else statistics.decimal_places(*(result.final_score for result in results))
    )
