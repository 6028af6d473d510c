"""Summarise a held-out evaluation as pass@k and mean rewards, with 95% confidence intervals.

Each figure is given for all prompts, and for each subset of prompts that share a value in an `eval_by` column. A reward
is "graded" if its scores are not just 0 and 1, or -1 and 1. tests/runs/test_intervals.py checks the coverage of every
kind of interval by simulation.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, pstdev, variance
from typing import Any, NamedTuple

from scipy.special import betaincinv, stdtrit

from trl_ext.runs.folder import NUMBER, matches_schema

ALPHA = 0.05
"""The significance level of all intervals."""
MIN_GRADED_PROMPTS = 30
"""With fewer prompts than this, the interval of a skewed reward covers the true mean less than 95% of the time."""
HELD_OUT_PREFIX = "held_out/"
"""The prefix under which the results of an evaluation are logged."""
TOTAL_REWARD, REWARD_PREFIX = "reward", "rewards/"
"""The name of the weighted total reward, and the prefix of each reward function's name, as in TRL's metrics."""
_BINARY_SCALES = ({0.0, 1.0}, {-1.0, 1.0})
_SCORED_REWARD_SCHEMA = {"overall": {"prompts": int, "mean": NUMBER}, "least": NUMBER, "most": NUMBER, "graded": bool}

Columns = Mapping[str, Sequence[Any]]
"""The `eval_by` columns by name. Each has one value for each prompt."""
Correctness = Sequence[bool | None]
"""Whether each sample of one prompt is correct. None means that the prompt has no reference answer."""
SampleScores = Sequence[Sequence[float | None]]
"""For each prompt, the score of each of its samples."""
Summary = Mapping[str, Any]
"""The result of one evaluation, as in a line of `evals.jsonl`."""
Table = tuple[list[str], list[list[str]]]
"""The headers of a table, and its rows."""


class Estimate(NamedTuple):
    """A mean, and the bounds of its confidence interval. The bounds are infinite if the data cannot give any."""

    mean: float
    low: float
    high: float


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """Return the unbiased estimate of pass@k: the chance that a random k of the samples include a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def proportion_interval(scores: Sequence[float], samples: float = 1) -> Estimate:
    """Estimate the mean of per-prompt scores in [0, 1], each of which is based on `samples` independent attempts.

    Attempts at the same prompt are correlated. So this is a Clopper-Pearson interval at an effective sample size (after
    Korn and Graubard): the number of independent attempts that would give the scores' variance. That size lies between
    the number of prompts and the number of attempts. The variance includes two imaginary prompts, with the scores 0 and
    1, because a few prompts can agree by chance.
    """
    count, mean = len(scores), fmean(scores)
    padded = [*scores, 0.0, 1.0]
    padded_mean = fmean(padded)
    padded_variance = fmean((score - padded_mean) ** 2 for score in padded)
    effective_size = count * min(padded_mean * (1 - padded_mean) / padded_variance, samples)
    hits, misses = effective_size * mean, effective_size * (1 - mean)
    low = float(betaincinv(hits, misses + 1, ALPHA / 2)) if hits else 0.0
    high = float(betaincinv(hits + 1, misses, 1 - ALPHA / 2)) if misses else 1.0
    return Estimate(mean, low, high)


def graded_interval(scores: Sequence[float], least: float, most: float) -> Estimate:
    """Estimate the mean of per-prompt scores on a scale without known bounds.

    A Student's t interval is too narrow when rare, large scores dominate the mean, because most samples lack them. So
    each bound is computed with one imaginary prompt added on its side. That prompt is up to five times as far from the
    mean as the most extreme score on that side: the more skewed the scores, the further.

    The interval is clipped to `least` and `most`, the lowest and highest score of any completion. It is infinite if
    there are fewer than `MIN_GRADED_PROMPTS` scores, or if all are equal.
    """
    mean = fmean(scores)
    if len(scores) < MIN_GRADED_PROMPTS or min(scores) == max(scores):
        return Estimate(mean, -math.inf, math.inf)
    std = pstdev(scores)
    skewness = fmean(((score - mean) / std) ** 3 for score in scores)
    reach = min(1 + 2 * abs(skewness), 5)
    below, above = (
        paired_interval([*scores, mean + reach * (extreme - mean)]) for extreme in (min(scores), max(scores))
    )
    return Estimate(mean, max(below.low, least), min(above.high, most))


def paired_interval(differences: Sequence[float], comparisons: int = 1, resolution: float = 0.0) -> Estimate:
    """Estimate the mean of paired differences with a Student's t interval, which is infinite for a single pair.

    Args:
        differences: One difference for each pair.
        comparisons: How many intervals must hold at once. Each is widened by the Bonferroni correction.
        resolution: The smallest change that the measure can show. It is a floor on the standard deviation, because a
            few seeds can tie by chance.
    """
    count = len(differences)
    standard_error = math.sqrt(max(variance(differences), resolution**2) / count) if count > 1 else math.inf
    return _student_interval(fmean(differences), standard_error, count - 1, comparisons)


def unpaired_interval(
    ours: Sequence[float], theirs: Sequence[float], comparisons: int = 1, resolution: float = 0.0
) -> Estimate:
    """Estimate the mean of `ours` minus the mean of `theirs`, for runs that cannot be paired by seed.

    The degrees of freedom are those of the smaller side, which is conservative. The other arguments are those of
    `paired_interval`.
    """
    dof = min(len(ours), len(theirs)) - 1
    squared_errors = (max(variance(side), resolution**2) / len(side) for side in (ours, theirs))
    standard_error = math.sqrt(sum(squared_errors)) if dof else math.inf
    return _student_interval(fmean(ours) - fmean(theirs), standard_error, dof, comparisons)


def _student_interval(mean: float, standard_error: float, dof: int, comparisons: int) -> Estimate:
    half_width = standard_error * float(stdtrit(max(dof, 1), 1 - ALPHA / 2 / comparisons))
    return Estimate(mean, mean - half_width, mean + half_width)


def default_eval_samples(is_greedy: bool) -> int:
    """Return the default for `eval_samples`."""
    return 1 if is_greedy else 8


def default_eval_ks(samples: int) -> list[int]:
    """Return the default for `eval_k`: the powers of two up to `samples`, and `samples` itself."""
    return sorted({2**power for power in range(samples.bit_length())} | {samples})


def summarise_accuracy(correctness: Sequence[Correctness], ks: Sequence[int], columns: Columns) -> dict[str, Any]:
    """Estimate pass@1 and pass@k for each of `ks`, overall and by column.

    `correctness` has one entry for each prompt. A prompt without a reference answer is left out, and is counted
    as `unscorable`.
    """
    scorable = [prompt for prompt, samples in enumerate(correctness) if None not in samples]
    counts = {"samples": len(correctness[0]), "unscorable": len(correctness) - len(scorable)}

    def measure(prompts: Sequence[int]) -> dict[str, Any]:
        return _estimate_pass_at_ks([correctness[prompt] for prompt in prompts], ks)

    return counts | _break_down(scorable, columns, measure)


def _estimate_pass_at_ks(correctness: Sequence[Correctness], ks: Sequence[int]) -> dict[str, Any]:
    result: dict[str, Any] = {"prompts": len(correctness)}
    for k in sorted({1, *ks}) if correctness else ():
        scores = [pass_at_k(len(samples), samples.count(True), k) for samples in correctness]
        result[f"pass@{k}"] = proportion_interval(scores, len(correctness[0]) // k)._asdict()
    return result


def summarise_reward(scores: SampleScores, columns: Columns, unseen_gain: float = 0.0) -> dict[str, Any]:
    """Estimate the mean of one reward, overall and by column.

    Each prompt counts once, with the mean of its scored samples. A prompt without any scored sample is left out.

    Args:
        scores: The score of each sample of each prompt, or None where the reward gave none.
        columns: The columns to break the result down by.
        unseen_gain: If no sample was correct, what a correct sample would have added to its score. The upper bound
            then allows for successes that were too rare to be seen.
    """
    scored = [[score for score in samples if score is not None] for samples in scores]
    seen = {score for samples in scored for score in samples}

    def measure(prompts: Sequence[int]) -> dict[str, Any]:
        estimate = _estimate_mean_reward([scored[prompt] for prompt in prompts], seen, unseen_gain)
        return {"prompts": len(prompts)} | estimate

    return _break_down([prompt for prompt, samples in enumerate(scored) if samples], columns, measure) | {
        "least": min(seen, default=None),
        "most": max(seen, default=None),
        "graded": not any(seen <= scale for scale in _BINARY_SCALES),
        "unscored": sum(map(len, scores)) - sum(map(len, scored)),
    }


def _estimate_mean_reward(
    scores: Sequence[Sequence[float]], seen: set[float], unseen_gain: float
) -> dict[str, float | None]:
    """Return the `mean`, `low` and `high` of a reward over some prompts. A figure that cannot be estimated is None.

    `seen` holds the distinct scores of the whole evaluation, and not only those of these prompts.
    """
    if not scores:
        return dict.fromkeys(Estimate._fields)
    means = [fmean(samples) for samples in scores]
    if seen == {0.0, 1.0}:  # so that it agrees with pass@1
        estimate = proportion_interval(means, min(map(len, scores)))
    else:
        estimate = graded_interval(means, min(seen), max(seen))
        estimate = estimate._replace(high=estimate.high + unseen_gain * proportion_interval([0.0] * len(scores)).high)
    return {name: value if math.isfinite(value) else None for name, value in estimate._asdict().items()}


def fill_unscored(scores: SampleScores, counted: Sequence[bool]) -> SampleScores:
    """Give the unscored samples of the `counted` prompts the score of a wrong answer.

    That is 0, or the lowest score seen if it is less. If such samples were left out, a policy could raise its mean by
    writing replies that cannot be scored.
    """
    worst = min([0.0, *(score for samples in scores for score in samples if score is not None)])
    pairs = zip(scores, counted, strict=True)
    return [[worst if score is None and is_counted else score for score in samples] for samples, is_counted in pairs]


def _break_down(prompts: Sequence[int], columns: Columns, measure: Callable[[Sequence[int]], Any]) -> dict[str, Any]:
    """Apply `measure` to all these prompt indices (`overall`), and to each subset with one column value (`by`)."""
    by = {}
    for column, values in columns.items():
        subsets = defaultdict(list)
        for prompt in prompts:
            subsets[str(values[prompt])].append(prompt)
        by[column] = {value: measure(subsets[value]) for value in sorted(subsets, key=_natural_sort_key)}
    return {"overall": measure(prompts), "by": by}


def _natural_sort_key(text: str) -> list[tuple[int, str]]:
    """Return a key that sorts "level 2" before "level 10"."""
    return [(len(part) if part.isdigit() else 0, part) for part in re.split(r"(\d+)", text)]


def evaluation_metrics(summary: Summary) -> dict[str, float]:
    """Return an evaluation's means as `held_out/*` metrics. For the subsets of prompts, only pass@1 is included."""
    means = {name: value["mean"] for name, value in summary["overall"].items() if name != "prompts"}
    means |= {name: reward["overall"]["mean"] for name, reward in scored_rewards(summary).items()}
    for column, subsets in summary["by"].items():
        means |= {f"{column}={value}": scores["pass@1"]["mean"] for value, scores in subsets.items()}
    return {HELD_OUT_PREFIX + name: mean for name, mean in means.items()}


def reward_function_summaries(summary: Summary) -> dict[str, Any]:
    """Return each reward function's part of an evaluation, by name. An older run folder has no such parts."""
    found = summary.get("rewards")
    return (
        {name: reward for name, reward in found.items() if isinstance(reward, dict)} if isinstance(found, dict) else {}
    )


def scored_rewards(summary: Summary) -> dict[str, Any]:
    """Return the rewards that have a mean in an evaluation, under the names `reward` and `rewards/NAME`."""
    rewards = {TOTAL_REWARD: summary.get(TOTAL_REWARD)}
    rewards |= {REWARD_PREFIX + name: reward for name, reward in reward_function_summaries(summary).items()}
    return {name: reward for name, reward in rewards.items() if matches_schema(reward, _SCORED_REWARD_SCHEMA)}


def has_graded_reward(summary: Summary) -> bool:
    """Return whether any reward function is graded, in which case pass@k does not tell the whole result."""
    return any(reward["graded"] for name, reward in scored_rewards(summary).items() if name != TOTAL_REWARD)


def accuracy_table(summary: Summary) -> Table:
    """Return the table of an evaluation's pass@k, with one row for each subset of the prompts."""
    names = [name for name in summary["overall"] if name != "prompts"]
    rows = [
        [label, str(scores["prompts"]), *(_format_accuracy(scores[name]) for name in names)]
        for label, scores in _label_subsets(summary).items()
    ]
    return ["held out", "prompts", *names], rows


def reward_table(summary: Summary) -> Table:
    """Return the table of an evaluation's mean rewards, with one row for each reward and subset of the prompts."""
    functions = reward_function_summaries(summary)
    rewards = {"total": summary[TOTAL_REWARD]} | {f"  {name}": reward for name, reward in functions.items()}
    if [reward["weight"] for reward in functions.values()] == [1]:  # the total would repeat the only function
        rewards = functions
    subsets = {name: _label_subsets(reward) for name, reward in rewards.items()}
    rows = []
    for label in _label_subsets(summary[TOTAL_REWARD]):
        for name, reward in rewards.items():
            if subset := subsets[name].get(label):
                rows.append([label, name, str(subset["prompts"]), _format_mean_reward(subset, reward)])
    return ["held out", "reward", "prompts", "mean"], rows


def reward_table_notes(summary: Summary) -> list[str]:
    """Return a footnote to `reward_table` for each reward function that left completions unscored."""
    return [
        f"{name!r} left {reward['unscored']:,} completions unscored. They are not included in its mean."
        for name, reward in reward_function_summaries(summary).items()
        if reward["unscored"]
    ]


def decimal_places(*values: float) -> int:
    """Return how many decimal places show two significant digits of the largest value, but at least three."""
    largest = max(map(abs, values))
    return max(3, 1 - math.floor(math.log10(largest))) if largest else 3


def _label_subsets(result: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten a result of `_break_down`. The keys are table labels, such as "all" and "level = 2"."""
    subsets = {
        f"{column} = {value}": subset for column, values in result["by"].items() for value, subset in values.items()
    }
    return {"all": result["overall"]} | subsets


def _format_accuracy(estimate: Mapping[str, float]) -> str:
    return "{mean:.3f} [{low:.3f}, {high:.3f}]".format_map(estimate)


def _format_mean_reward(subset: Mapping[str, Any], reward: Mapping[str, Any]) -> str:
    if subset["mean"] is None:
        return "n/a"
    places = decimal_places(reward["least"], reward["most"])
    if subset["low"] is None:
        reason = "too few prompts" if subset["prompts"] < MIN_GRADED_PROMPTS else "constant"
        return f"{subset['mean']:.{places}f} (no interval: {reason})"
    return f"{subset['mean']:.{places}f} [{subset['low']:.{places}f}, {subset['high']:.{places}f}]"
