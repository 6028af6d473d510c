"""Joins TRL's metrics over the draws of one batch, so that they are those of its rows whatever the draws' sizes.

The figures of a batch that a run folder holds, and TRL does not log.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, pstdev, stdev
from typing import NamedTuple

from trl_ext.api.types import Group
from trl_ext.rewards.extraction import count_unscorable_as_wrong
from trl_ext.rollouts.scorer import RewardAggregator


class GenerationRecord(NamedTuple):
    """One call of TRL's generation and scoring."""

    metrics: Mapping[str, Sequence[float]]
    """What TRL logged for it."""
    groups: Sequence[Group]
    lengths: Sequence[int]
    """For each row, the tokens that the policy wrote."""
    padded: bool
    """Whether TRL also saw groups that only made the ranks' shares equal."""


def merge_generation_metrics(draws: Sequence[GenerationRecord], spread_by_group: bool) -> dict[str, float]:
    """Each metric, as TRL would have logged it had it drawn all the rows at once.

    `spread_by_group` says whether `frac_reward_zero_std` is about groups, or about the whole batch.
    """
    if len(draws) == 1 and not draws[0].padded:
        return {name: fmean(values) for name, values in draws[0].metrics.items() if values}
    result = _weighted_means(draws)
    groups = [group for draw in draws for group in draw.groups]
    rows = [row for group in groups for row in group.rollouts]
    result["num_tokens"] = draws[-1].metrics["num_tokens"][-1]
    result["reward"], result["reward_std"] = _moments([row.reward for row in rows])
    for name in rows[0].rewards:
        result[f"rewards/{name}/mean"], result[f"rewards/{name}/std"] = _moments([row.rewards[name] for row in rows])
    if spread_by_group:
        result["frac_reward_zero_std"] = fmean(group.flat and len(group.total_rewards) > 1 for group in groups)

    lengths = [length for draw in draws for length in draw.lengths]
    terminated = [length for length, row in zip(lengths, rows, strict=True) if row.finished]
    result["completions/clipped_ratio"] = 1 - len(terminated) / len(rows)
    for kind, values in (("length", lengths), ("terminated_length", terminated or [0])):
        result[f"completions/mean_{kind}"] = fmean(values)
        result[f"completions/min_{kind}"] = min(values)
        result[f"completions/max_{kind}"] = max(values)
    return result


def _weighted_means(draws: Sequence[GenerationRecord]) -> dict[str, float]:
    """Each draw counts by its rows. This is all that can be done for a metric that a reward function logs."""
    values: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for draw in draws:
        for name, logged in draw.metrics.items():
            values[name] += [(value, len(draw.lengths)) for value in logged if not math.isnan(value)]
    result = {}
    for name, pairs in values.items():
        result[name] = fmean([value for value, _ in pairs], [rows for _, rows in pairs]) if pairs else math.nan
    return result


def _moments(scores: Sequence[float | None]) -> tuple[float, float]:
    """The mean and the standard deviation of the known scores."""
    known = [score for score in scores if score is not None]
    return fmean(known) if known else math.nan, stdev(known) if len(known) > 1 else math.nan


def compute_batch_metrics(
    drawn: Sequence[Group], trained: Sequence[Group], scorer: RewardAggregator, has_groups: bool
) -> dict[str, float]:
    metrics: dict[str, float] = {}
    by_group = (count_unscorable_as_wrong(group.row, [row.correct for row in group.rollouts]) for group in drawn)
    verdicts = [verdict for of_group in by_group for verdict in of_group if verdict is not None]
    if scorer.has_rewards and verdicts:
        metrics["correct"] = fmean(verdicts)
    if trained:
        metrics["live_rows"] = sum(row.has_advantage for group in trained for row in group.rollouts)
    if not scorer.has_rewards or not has_groups:
        return metrics
    if trained:
        metrics["flat_trained"] = fmean(group.flat for group in trained)
    if groups := trained or drawn:  # a filter may have dropped them all
        reasons = [_why_no_gradient(group) for group in groups]
        metrics |= {reason: reasons.count(reason) / len(groups) for reason in ("all_right", "all_wrong", "flattened")}
    if len(scorer.weights) > 1 and drawn:
        for name in scorer.weights:
            metrics[f"rewards/{name}/group_std"] = fmean(_spread(group, name) for group in drawn)
    return metrics


def _why_no_gradient(group: Group) -> str | None:
    """Name the metric that counts this group, or return None if the group gives a gradient.

    Only the rollouts as they were sampled can show that the model solves a prompt. A plugin may have written the rest.
    """
    if not group.flat or any(row.has_advantage for row in group.rollouts):
        return None
    if not any(row.correct for row in (*group.drawn, *group.rollouts)):
        return "all_wrong"
    verdicts = [row.correct for row in group.drawn if row.correct is not None]
    return "all_right" if verdicts and all(verdicts) else "flattened"


def _spread(group: Group, reward: str) -> float:
    scores = [score for row in group.rollouts if (score := row.rewards.get(reward)) is not None]
    return pstdev(scores) if scores else 0.0
