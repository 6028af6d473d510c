"""Estimates with confidence intervals. tests/runs/test_intervals.py checks their coverage by simulation.

Splits the held-out prompts by the values of the columns in `eval_by`.

From verdicts on held-out samples to pass@k, overall and by column.

From the scores of held-out samples to the mean of the total reward and of each function, overall and by column.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, pstdev, variance
from typing import Any, NamedTuple

from scipy.special import betaincinv, stdtrit

from trl_ext.runs import folder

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


Columns = Mapping[str, Sequence[Any]]
"""Each column has one value for each prompt."""


def _break_down(prompts: Sequence[int], columns: Columns, measure: Callable[[Sequence[int]], Any]) -> dict[str, Any]:
    """The measure of all these prompts as `overall`, and of those that share a column's value as `by`."""
    by = {}
    for column, values in columns.items():
        parts = defaultdict(list)
        for prompt in prompts:
            parts[str(values[prompt])].append(prompt)
        by[column] = {value: measure(parts[value]) for value in sorted(parts, key=_natural_sort_key)}
    return {"overall": measure(prompts), "by": by}


def _label_subsets(result: Mapping[str, Any]) -> dict[str, Any]:
    """The parts of what `_break_down` gave, by their labels in a table."""
    parts = {f"{column} = {value}": part for column, values in result["by"].items() for value, part in values.items()}
    return {"all": result["overall"]} | parts


def _natural_sort_key(text: str) -> list[tuple[int, str]]:
    """So that "level 2" comes before "level 10"."""
    return [(len(part) if part.isdigit() else 0, part) for part in re.split(r"(\d+)", text)]


HELD_OUT_PREFIX = "held_out/"
Correctness = Sequence[bool | None]


def default_eval_samples(is_greedy: bool) -> int:
    return 1 if is_greedy else 8


def default_eval_ks(samples: int) -> list[int]:
    return sorted({2**power for power in range(samples.bit_length())} | {samples})


def summarise_accuracy(verdicts: Sequence[Correctness], ks: Sequence[int], columns: Columns) -> dict[str, Any]:
    """`verdicts` holds each prompt's samples, and each of `columns` one value for each prompt.

    A prompt whose verdicts are None has no reference answer, and is left out.
    """
    scored = [i for i, row in enumerate(verdicts) if None not in row]
    counts = {"samples": len(verdicts[0]), "unscorable": len(verdicts) - len(scored)}
    return counts | _break_down(
        scored, columns, lambda prompts: _estimate_pass_at_ks([verdicts[i] for i in prompts], ks)
    )


def evaluation_metrics(summary: Mapping[str, Any]) -> dict[str, float]:
    """An evaluation's means, its rewards' too, under the names that they are logged by. Columns give pass@1 only."""
    means = {name: value["mean"] for name, value in summary["overall"].items() if name != "prompts"}
    means |= {name: reward["overall"]["mean"] for name, reward in scored_rewards(summary).items()}
    for column, parts in summary["by"].items():
        means |= {f"{column}={value}": scores["pass@1"]["mean"] for value, scores in parts.items()}
    return {HELD_OUT_PREFIX + name: mean for name, mean in means.items()}


def accuracy_table(summary: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    parts = _label_subsets(summary)
    names = [name for name in summary["overall"] if name != "prompts"]
    rows = [[part, str(s["prompts"]), *(_format_accuracy(s[name]) for name in names)] for part, s in parts.items()]
    return ["held out", "prompts", *names], rows


def _format_accuracy(estimate: Mapping[str, float]) -> str:
    return "{mean:.3f} [{low:.3f}, {high:.3f}]".format_map(estimate)


def _estimate_pass_at_ks(verdicts: Sequence[Correctness], ks: Sequence[int]) -> dict[str, Any]:
    result: dict[str, Any] = {"prompts": len(verdicts)}
    for k in sorted({1, *ks}) if verdicts else ():
        scores = [pass_at_k(len(row), row.count(True), k) for row in verdicts]
        result[f"pass@{k}"] = proportion_interval(scores, len(verdicts[0]) // k)._asdict()
    return result


TOTAL_REWARD, REWARD_PREFIX = "reward", "rewards/"
"""The total's name, and what comes before a function's, as in TRL's metrics."""
SampleScores = Sequence[Sequence[float | None]]
"""For each prompt, the score of each of its samples."""
Summary = Mapping[str, Any]

_BINARY_SCALES = ({0.0, 1.0}, {-1.0, 1.0})
_NUMBER = int | float
_SCORED_REWARD_SCHEMA = {
    "overall": {"prompts": int, "mean": _NUMBER},
    "least": _NUMBER,
    "most": _NUMBER,
    "graded": bool,
}


def summarise_reward(scores: SampleScores, columns: Columns, unseen_gain: float = 0.0) -> dict[str, Any]:
    """Of one reward. Each prompt counts once, with the mean of its scored samples, and not at all if it has none.

    If no sample was correct, `unseen_gain` is what a correct one would have added to its score.
    """
    known = [[score for score in row if score is not None] for row in scores]
    seen = {score for row in known for score in row}

    def measure(prompts: Sequence[int]) -> dict[str, Any]:
        return {"prompts": len(prompts)} | _estimate_mean_reward(
            [known[prompt] for prompt in prompts], seen, unseen_gain
        )

    return _break_down([prompt for prompt, row in enumerate(known) if row], columns, measure) | {
        "least": min(seen, default=None),
        "most": max(seen, default=None),
        "graded": not any(seen <= verdicts for verdicts in _BINARY_SCALES),
        "unscored": sum(map(len, scores)) - sum(map(len, known)),
    }


def fill_unscored(scores: SampleScores, counted: Sequence[bool]) -> SampleScores:
    """Give each unscored sample of the `counted` prompts a wrong answer's score: 0, or the lowest seen if that is less.

    If such samples were left out, a policy could raise its mean with replies that cannot be read.
    """
    worst = min([0.0, *(score for row in scores for score in row if score is not None)])
    pairs = zip(scores, counted, strict=True)
    return [[worst if score is None and counts else score for score in row] for row, counts in pairs]


def reward_function_summaries(summary: Summary) -> dict[str, Any]:
    """What an evaluation holds of each reward function. One from an earlier release holds none."""
    found = summary.get("rewards")
    return {name: part for name, part in found.items() if isinstance(part, dict)} if isinstance(found, dict) else {}


def scored_rewards(summary: Summary) -> dict[str, Any]:
    """The rewards that have a mean in an evaluation, by their names as measures."""
    found = {TOTAL_REWARD: summary.get(TOTAL_REWARD)} | {
        REWARD_PREFIX + name: part for name, part in reward_function_summaries(summary).items()
    }
    return {name: part for name, part in found.items() if folder.matches_schema(part, _SCORED_REWARD_SCHEMA)}


def has_graded_reward(summary: Summary) -> bool:
    """Whether any function gave more than verdicts, which pass@k would cover."""
    return any(reward["graded"] for name, reward in scored_rewards(summary).items() if name != TOTAL_REWARD)


def reward_table(summary: Summary) -> tuple[list[str], list[list[str]]]:
    """A row for each reward, in each part of the prompts."""
    rewards = {"total": summary[TOTAL_REWARD]} | {
        f"  {name}": part for name, part in reward_function_summaries(summary).items()
    }
    if [part["weight"] for part in reward_function_summaries(summary).values()] == [1]:  # the total is the one function
        rewards = reward_function_summaries(summary)
    parts = {name: _label_subsets(reward) for name, reward in rewards.items()}
    rows = []
    for label in _label_subsets(summary[TOTAL_REWARD]):
        for name, reward in rewards.items():
            if part := parts[name].get(label):
                rows.append([label, name, str(part["prompts"]), _format_mean_reward(part, reward)])
    return ["held out", "reward", "prompts", "mean"], rows


def reward_table_notes(summary: Summary) -> list[str]:
    """What a reader of the table must know."""
    return [
        f"{name!r} left {reward['unscored']:,} completions unscored, which its mean leaves out."
        for name, reward in reward_function_summaries(summary).items()
        if reward["unscored"]
    ]


def decimal_places(*values: float) -> int:
    """Three, or as many as show two digits of the largest value."""
    size = max(map(abs, values))
    return max(3, 1 - math.floor(math.log10(size))) if size else 3


def _estimate_mean_reward(
    rows: Sequence[Sequence[float]], seen: set[float], unseen_gain: float
) -> dict[str, float | None]:
    """None stands for what these prompts cannot show. `seen` holds the scores of all prompts, other parts' too."""
    if not rows:
        return dict.fromkeys(Estimate._fields)
    means = [fmean(row) for row in rows]
    if seen == {0.0, 1.0}:  # so that it agrees with pass@1
        estimate = proportion_interval(means, min(map(len, rows)))
    else:
        estimate = graded_interval(means, min(seen), max(seen))
        estimate = estimate._replace(high=estimate.high + unseen_gain * proportion_interval([0.0] * len(rows)).high)
    return {name: value if math.isfinite(value) else None for name, value in estimate._asdict().items()}


def _format_mean_reward(part: Mapping[str, Any], reward: Mapping[str, Any]) -> str:
    if part["mean"] is None:
        return "n/a"
    places = decimal_places(reward["least"], reward["most"])
    if part["low"] is None:
        reason = "too few prompts" if part["prompts"] < MIN_GRADED_PROMPTS else "constant"
        return f"{part['mean']:.{places}f} (no interval: {reason})"
    return f"{part['mean']:.{places}f} [{part['low']:.{places}f}, {part['high']:.{places}f}]"
