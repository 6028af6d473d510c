"""NFT: maximum likelihood on right answers, and on wrong ones through an implicit negative policy."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from trl_ext import Group, Needs, Plugin, Rollout, Run, Tokens
from trl_ext.kernels import masked_row_mean

Weighting = Literal["failure_rate", "grpo", "none"]


def success_rate(verdicts: Sequence[bool]) -> float:
    """Return q: the fraction of a group that is correct, clamped away from 0 and 1."""
    return min(max(fmean(verdicts), 0.02), 0.98) if verdicts else 0.5


def row_weight(correct: bool, q: float, weighting: Weighting, negative_weight: float) -> float:
    """Return the rollout's on-policy gradient weight, which serves as its advantage: ω, or −λ · ω · q / (1 − q)."""
    if weighting == "failure_rate":
        omega = 1 - q
    elif weighting == "grpo":
        omega = math.sqrt((1 - q) / q)
    else:
        omega = 1.0
    return omega if correct else -negative_weight * omega * q / (1 - q)


def likelihood_loss(log_ratio: Tensor, advantages: Tensor, q: Tensor, floor: float) -> Tensor:
    """Return −ω · ln ρ if correct, and otherwise −λ · ω · ln z, with z = (1 − qρ) / (1 − q).

    z is clamped from below at `floor`, and the gradient passes straight through the clamp.
    """
    log_ratio = log_ratio.clamp(max=10)
    z = (1 - q * log_ratio.exp()) / (1 - q)
    floored = z.detach().clamp(min=floor) + (z - z.detach())
    return torch.where(advantages > 0, -advantages * log_ratio, advantages * (1 - q) / q * floored.log())


class Nft(Plugin):
    """Trains on both correct and wrong answers with a likelihood loss, instead of PPO's clipped loss."""

    paper = "NFT, arXiv 2505.18116"
    sourcing = "authors' code; matches their outputs"
    departures = (
        "The loss is normalised by loss_type, or by the number of rollouts at the sequence level. The authors divide "
        "a sum by a constant.",
        "Groups that are all correct or all wrong are skipped. The recipe refills the batch with mixed groups.",
    )

    floor: float = Field(1.0, gt=0)
    """ε: the lower bound on the negative policy's ratio, (1 − qρ) / (1 − q)."""
    negative_weight: float = Field(1.0, ge=0)
    """λ: the weight of wrong answers. 0 is rejection fine-tuning."""
    weighting: Weighting = "failure_rate"
    """ω: 1 − q for `failure_rate` (Dr. GRPO's weight), √((1 − q) / q) for `grpo`, or 1 for `none`."""
    level: Literal["token", "sequence"] = "token"
    """Whether ρ is each token's ratio, or the whole completion's."""

    def setup(self, run: Run) -> Needs:
        run.explain_idle("every group was all right or all wrong")
        conflicts = {
            "shape_rewards": "the loss reads only `correct`, so it ignores the rewards of {other}. Remove one."
        }
        if self.level == "sequence":
            conflicts["masks tokens"] = (
                "a sequence's loss needs all tokens, and {other} masks some. Set `level: token`."
            )
            conflicts["rewards spans"] = "a sequence has one advantage, and {other} rewards spans. Set `level: token`."
        return Needs(verdicts=True, all_rows=True, token_scope="row", conflicts=conflicts, after=("shape_advantages",))

    def estimate_advantages(self, groups: list[Group]) -> list[list[float]]:
        return [[self._advantage(row, group.verdicts) for row in group.rollouts] for group in groups]

    def shape_advantages(self, groups: list[Group], run: Run) -> list[Group]:
        """Store q on each rollout for `objective`, and give zero-advantage rollouts a weight of 0."""
        for i, group in enumerate(groups):
            q = success_rate(group.verdicts)
            rows = []
            for row in group.rollouts:
                weight = row.weight if row.has_advantage or row.objective else 0.0
                rows.append(row.replace(meta={**row.meta, "success_rate": q}, weight=weight))
            groups[i] = group.with_rollouts(rows)
            run.count("rows_fitted", sum(row.has_advantage for row in rows))
        return run.rebalanced(groups) if self.level == "sequence" else groups

    def objective(self, tokens: Tokens) -> Tensor:
        q = tokens.logps.new_tensor([row.meta["success_rate"] for row in tokens.rollouts])
        log_ratio = torch.where(tokens.mask, tokens.logps - tokens.old_logps, 0.0)
        if self.level == "sequence":
            return likelihood_loss(log_ratio.sum(dim=1), masked_row_mean(tokens.advantages, tokens.mask), q, self.floor)
        return likelihood_loss(log_ratio, tokens.advantages, q[:, None], self.floor)

    def _advantage(self, row: Rollout, verdicts: Sequence[bool]) -> float:
        """Return the rollout's weight, or 0 if it is unscored or its group is all correct or all wrong."""
        if row.correct is None or len(set(verdicts)) < 2:
            return 0.0
        return row_weight(row.correct, success_rate(verdicts), self.weighting, self.negative_weight)
