"""From the scores of held-out samples to the mean of the total reward and of each function, overall and by column."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from trl_ext.runs import folder_shapes as shapes
from trl_ext.runs import statistics_breakdown as breakdown
from trl_ext.runs import statistics_intervals as intervals
from trl_ext.runs.statistics_breakdown import Columns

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

    return breakdown._break_down([prompt for prompt, row in enumerate(known) if row], columns, measure) | {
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
    return {name: part for name, part in found.items() if shapes.matches_schema(part, _SCORED_REWARD_SCHEMA)}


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
    parts = {name: breakdown._label_subsets(reward) for name, reward in rewards.items()}
    rows = []
    for label in breakdown._label_subsets(summary[TOTAL_REWARD]):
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
        return dict.fromkeys(intervals.Estimate._fields)
    means = [fmean(row) for row in rows]
    if seen == {0.0, 1.0}:  # so that it agrees with pass@1
        estimate = intervals.proportion_interval(means, min(map(len, rows)))
    else:
        estimate = intervals.graded_interval(means, min(seen), max(seen))
        estimate = estimate._replace(
            high=estimate.high + unseen_gain * intervals.proportion_interval([0.0] * len(rows)).high
        )
    return {name: value if math.isfinite(value) else None for name, value in estimate._asdict().items()}


def _format_mean_reward(part: Mapping[str, Any], reward: Mapping[str, Any]) -> str:
    if part["mean"] is None:
        return "n/a"
    places = decimal_places(reward["least"], reward["most"])
    if part["low"] is None:
        reason = "too few prompts" if part["prompts"] < intervals.MIN_GRADED_PROMPTS else "constant"
        return f"{part['mean']:.{places}f} (no interval: {reason})"
    return f"{part['mean']:.{places}f} [{part['low']:.{places}f}, {part['high']:.{places}f}]"
