"""What runs are compared by: `pass@K`, the total `reward`, or one function's, `rewards/NAME`. All are held out."""

import math
import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from trl_ext.errors import UsageError, describe_unknown
from trl_ext.runs import folder_shapes as shapes
from trl_ext.runs import statistics as mean_rewards
from trl_ext.runs import statistics_accuracy as accuracy
from trl_ext.runs.folder import Record, RunFolder
from trl_ext.runs.statistics import REWARD_PREFIX, TOTAL_REWARD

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
        name.removeprefix(accuracy.HELD_OUT_PREFIX)
        for run in runs
        for name in run.series
        if accuracy.HELD_OUT_PREFIX in name
    }
    known = sorted(
        name for name in names if parse_pass_at_k(name) or name == TOTAL_REWARD or name.startswith(REWARD_PREFIX)
    )
    if measure not in known:
        raise UsageError(f"--by: {describe_unknown('held-out measure', measure, known)}")


def measure_by_step(run: RunFolder, measure: str) -> dict[int, float]:
    """By step. The evaluations stand in for any line of the metrics that is lost."""
    name, found = accuracy.HELD_OUT_PREFIX + measure, {}
    for summary in filter(shapes.is_evaluation_record, run.evals):
        means = accuracy.evaluation_metrics(summary)
        if name in means and summary["step"] in run.series.get("step", ()):
            found[summary["step"]] = means[name]
    return dict(sorted((found | run.series.get(name, {})).items()))


def prompt_intervals(runs: Sequence[RunFolder], measure: str) -> dict[int, tuple[float, float]]:
    """Return the 95% interval over held-out prompts at each step, unless a run's evaluation there has none.

    Runs share their prompts, so more seeds do not narrow it: each bound is the mean of the runs' bounds.
    """
    by_step: dict[int, list[Any]] = {}
    for run in runs:
        for summary in filter(shapes.is_evaluation_record, run.evals):
            rewards = {name: reward["overall"] for name, reward in mean_rewards.scored_rewards(summary).items()}
            by_step.setdefault(summary["step"], []).append((summary["overall"] | rewards).get(measure))
    return {
        step: (fmean(estimate["low"] for estimate in found), fmean(estimate["high"] for estimate in found))
        for step, found in by_step.items()
        if shapes.matches_schema(found, [{"low": int | float, "high": int | float}])
    }


def _default_measure(runs: Sequence[RunFolder]) -> str:
    """pass@1, unless the deciding reward is graded. Then the total, or that reward alone if the total will not do."""
    if not runs[0].evals:
        return PASS_AT_1
    last = runs[0].evals[-1]
    decider = str(last.get("correctness_reward"))
    found = [mean_rewards.scored_rewards(summary).get(REWARD_PREFIX + decider) for run in runs for summary in run.evals]
    if not any(reward and reward["graded"] for reward in found):
        return PASS_AT_1
    counts_in_total = mean_rewards.reward_function_summaries(last).get(decider, {}).get("weight")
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
    rewards = [found[measure] for summary in summaries if measure in (found := mean_rewards.scored_rewards(summary))]
    return float(max(r["most"] for r in rewards) - min(r["least"] for r in rewards)) if rewards else math.inf


def _measure_resolution(runs: Sequence[RunFolder], measure: str) -> float:
    """How far the measure moves if one sample goes from the worst score to the best."""
    last, width = runs[0].evals[-1], _measure_range([run.evals[-1] for run in runs], measure)
    prompts = mean_rewards.scored_rewards(last).get(measure, last)["overall"]["prompts"]
    return float((parse_pass_at_k(measure) or width) / (last["samples"] * prompts)) if math.isfinite(width) else 0.0


def _reward_definition(run: RunFolder, measure: str) -> Any:
    """What a reward's scores rest on, beyond the evaluation's protocol."""
    functions = mean_rewards.reward_function_summaries(run.evals[-1])
    if measure == TOTAL_REWARD:
        return {name: (f.get("weight"), f.get("arguments")) for name, f in functions.items() if f.get("weight")}
    return functions.get(measure.removeprefix(REWARD_PREFIX), {}).get("arguments")
