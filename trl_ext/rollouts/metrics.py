"""Joins TRL's metrics over the draws of one batch, so that they are those of its rows whatever the draws' sizes."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from trl_ext.api.types import Group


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
