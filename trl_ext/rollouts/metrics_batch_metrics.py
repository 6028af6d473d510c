"""The figures of a batch that a run folder holds, and TRL does not log."""

from collections.abc import Sequence
from statistics import fmean, pstdev

from trl_ext.api.types import Group
from trl_ext.rewards.golds import count_unscorable_as_wrong
from trl_ext.rollouts.scorer_scores import RewardAggregator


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
