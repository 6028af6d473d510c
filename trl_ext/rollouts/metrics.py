"""Metrics about a batch's rollouts.

`merge_generation_metrics` gives TRL's reward and length metrics for a batch that took several generation calls.
`compute_batch_metrics` gives the metrics that the run folder records and TRL does not.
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
    """The outcome of one call to TRL's generation and scoring."""

    metrics: Mapping[str, Sequence[float]]
    """What TRL logged during the call."""
    groups: Sequence[Group]
    lengths: Sequence[int]
    """For each rollout, the number of tokens that the policy wrote."""
    has_dummies: bool
    """Whether TRL's metrics also count padding samples or skipped requests, and so must be computed again."""


def merge_generation_metrics(records: Sequence[GenerationRecord], std_is_per_group: bool) -> dict[str, float]:
    """Return each metric as TRL would have logged it, had it generated all the rollouts in one call.

    Args:
        std_is_per_group: Whether `frac_reward_zero_std` is about each group's rewards, rather than the whole batch's.
    """
    if len(records) == 1 and not records[0].has_dummies:
        return {name: fmean(values) for name, values in records[0].metrics.items() if values}
    merged = _average_logged_metrics(records)
    groups = [group for record in records for group in record.groups]
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    merged["num_tokens"] = records[-1].metrics["num_tokens"][-1]
    merged["reward"], merged["reward_std"] = _mean_and_std([rollout.reward for rollout in rollouts])
    for name in rollouts[0].rewards:
        scores = [rollout.rewards[name] for rollout in rollouts]
        merged[f"rewards/{name}/mean"], merged[f"rewards/{name}/std"] = _mean_and_std(scores)
    if std_is_per_group:
        merged["frac_reward_zero_std"] = fmean(group.flat and len(group.total_rewards) > 1 for group in groups)

    lengths = [length for record in records for length in record.lengths]
    terminated = [length for length, rollout in zip(lengths, rollouts, strict=True) if rollout.finished]
    merged["completions/clipped_ratio"] = 1 - len(terminated) / len(rollouts)
    for kind, values in (("length", lengths), ("terminated_length", terminated or [0])):
        merged[f"completions/mean_{kind}"] = fmean(values)
        merged[f"completions/min_{kind}"] = min(values)
        merged[f"completions/max_{kind}"] = max(values)
    return merged


def _average_logged_metrics(records: Sequence[GenerationRecord]) -> dict[str, float]:
    """Average each logged metric over the calls, weighted by their numbers of rollouts.

    That is the best that can be done for a metric that cannot be computed again, such as one from a reward function.
    """
    weighted_values: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for record in records:
        for name, values in record.metrics.items():
            weighted_values[name] += [(value, len(record.lengths)) for value in values if not math.isnan(value)]
    means = {}
    for name, pairs in weighted_values.items():
        means[name] = fmean([value for value, _ in pairs], [weight for _, weight in pairs]) if pairs else math.nan
    return means


def _mean_and_std(scores: Sequence[float | None]) -> tuple[float, float]:
    """Return the mean and the sample standard deviation of the scores that are not None, or NaN if too few are."""
    known = [score for score in scores if score is not None]
    return fmean(known) if known else math.nan, stdev(known) if len(known) > 1 else math.nan


def compute_batch_metrics(
    sampled: Sequence[Group], trained: Sequence[Group], aggregator: RewardAggregator, has_groups: bool
) -> dict[str, float]:
    """Return the batch's accuracy, and how much of the batch gave no gradient and why.

    Args:
        sampled: The groups as the policy sampled them, including those that plugins dropped.
        trained: The groups that were trained on, after the plugins' edits.
        has_groups: Whether `num_generations` is above 1.
    """
    metrics: dict[str, float] = {}
    by_group = (count_unscorable_as_wrong(group.row, [r.correct for r in group.rollouts]) for group in sampled)
    correctness = [is_correct for values in by_group for is_correct in values if is_correct is not None]
    if aggregator.has_rewards and correctness:
        metrics["correct"] = fmean(correctness)
    if trained:
        metrics["live_rows"] = sum(rollout.has_advantage for group in trained for rollout in group.rollouts)
    if not aggregator.has_rewards or not has_groups:
        return metrics
    if trained:
        metrics["flat_trained"] = fmean(group.flat for group in trained)
    if groups := trained or sampled:  # a filter may have dropped every group
        reasons = [_why_no_gradient(group) for group in groups]
        metrics |= {reason: reasons.count(reason) / len(groups) for reason in ("all_right", "all_wrong", "flattened")}
    if len(aggregator.weights) > 1 and sampled:
        for name in aggregator.weights:
            metrics[f"rewards/{name}/group_std"] = fmean(_reward_std(group, name) for group in sampled)
    return metrics


def _why_no_gradient(group: Group) -> str | None:
    """Return the name of the metric that counts this zero-variance group, or None if the group gives a gradient.

    Only the rollouts as they were sampled can show that the policy solves a prompt. A plugin may have injected others.
    """
    if not group.flat or any(rollout.has_advantage for rollout in group.rollouts):
        return None
    if not any(rollout.correct for rollout in (*group.drawn, *group.rollouts)):
        return "all_wrong"
    correctness = [rollout.correct for rollout in group.drawn if rollout.correct is not None]
    return "all_right" if correctness and all(correctness) else "flattened"


def _reward_std(group: Group, reward_name: str) -> float:
    """Return the population standard deviation of one reward function's scores within the group."""
    scores = [score for rollout in group.rollouts if (score := rollout.rewards.get(reward_name)) is not None]
    return pstdev(scores) if scores else 0.0
