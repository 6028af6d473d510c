"""REC, RED, OPMD and AsymRE: group-relative REINFORCE with a choice of mask, weight and regulariser."""

import math
from statistics import fmean
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from trl_ext import Group, Needs, Plugin, Run, Tokens
from trl_ext.kernels import masked_row_mean

Clip = Literal["none", "one-side", "two-side", "ring"]
Band = tuple[float, float]


def unclipped(ratio: Tensor, advantages: Tensor, mode: Clip, inner: Band, outer: Band) -> Tensor:
    """M: the tokens that keep their gradient. A band (low, high) spans the ratios from 1 − low to 1 + high."""
    above, below, gains, loses = ratio >= 1 - inner[0], ratio <= 1 + inner[1], advantages >= 0, advantages <= 0
    return {
        "none": torch.ones_like(gains),
        "one-side": (gains & below) | (loses & above),
        "two-side": above & below,
        "ring": (above & below) | (gains & (ratio <= 1 - outer[0])) | (loses & (ratio >= 1 + outer[1])),
    }[mode]


class Rec(Plugin):
    """REINFORCE with a group baseline, whose clip, importance weight and regulariser are separate choices."""

    paper = "Group-Relative REINFORCE Is Secretly an Off-Policy Algorithm, arXiv 2509.24203"
    sourcing = "authors' code; matches their outputs. OPMD and AsymRE are as they restate them, so second-hand"
    departures = (
        "Advantages and the normaliser are TRL's. The authors' are `scale_rewards: none` and bnpo, as in the recipe; "
        "their optional scaling uses the population's standard deviation.",
    )

    clip_mode: Clip = "none"
    """Which tokens lose their gradient once the ratio has moved."""
    epsilon_low: float = Field(0.2, ge=0)
    """The inner band reaches down to 1 less this, ..."""
    epsilon_high: float = Field(0.2, ge=0)
    """... and up to 1 plus this. The paper's wide band is 0.6 and 2."""
    epsilon_low_prime: float = Field(0.6, ge=0)
    """Likewise for the outer band of `ring`, beyond which a token may come back."""
    epsilon_high_prime: float = Field(2.0, ge=0)
    """The outer band's upper end."""
    weight: Literal["none", "importance_sampling", "advantage"] = "none"
    """w: 1, the ratio, or exp(A / temperature), which is RED-Weight."""
    temperature: float = Field(1.0, gt=0)
    """For `weight: advantage`."""
    level: Literal["token", "sequence"] = "token"
    """With `sequence`, the clip and the weight use the geometric mean of a row's ratios."""
    regularizer: Literal["none", "k2", "sequence-k2", "forward-kl"] = "none"
    """τ · (log ρ)² is OPMD by token, τ/2 · (Σ log ρ)² is OPMD by sequence, and −τ · log π is AsymRE."""
    regularizer_coef: float = Field(0.1, gt=0)
    """τ."""
    drop: bool = False
    """RED-Drop: leave out random rows below their group's mean, until they are no more than the others."""
    soft_baseline: float | None = Field(None, gt=0)
    """If set to τ, the advantage is (r − τ · ln mean exp(r / τ)) / (1 + τ), as in Trinity's stand-alone OPMD."""

    def setup(self, run: Run) -> Needs:
        acts = self.drop or self.soft_baseline or self.weight == "advantage" or self.regularizer == "forward-kl"
        if run.on_policy and not acts:
            run.warn("with one update for each generation, fresh rows get plain GRPO's gradient. Raise num_iterations.")
        unused = ("shape_rewards",) * (not self.drop) + ("estimate_advantages",) * (not self.soft_baseline)
        conflicts = ("hbpo",) * self.drop + ("d3s",) * (self.regularizer == "sequence-k2")
        return Needs(all_rows=True, token_scope="row", unused_hooks=unused, conflicts=conflicts)

    def shape_rewards(self, groups: list[Group], run: Run) -> list[Group]:
        for number, group in enumerate(groups):
            rewards = {i: r.reward or 0.0 for i, r in enumerate(group.rollouts) if r.awaits_advantage}
            low = [] if group.flat else [i for i, reward in rewards.items() if reward < fmean(rewards.values())]
            dropped = set(run.rng.permutation(low)[len(rewards) - len(low) :].tolist())
            rows = [row.replace(advantage=0.0) if i in dropped else row for i, row in enumerate(group.rollouts)]
            groups[number] = group.with_rollouts(rows)
            run.count("rows_dropped", len(dropped))
        return groups

    def estimate_advantages(self, groups: list[Group]) -> list[list[float]]:
        tau = self.soft_baseline or 1.0
        scaled = [np.divide(group.total_rewards, tau) for group in groups]
        return [list((x - np.logaddexp.reduce(x) + math.log(len(x))) * tau / (1 + tau)) for x in scaled]

    def objective(self, tokens: Tokens, run: Run) -> Tensor:
        logps, advantages, mask, tau = tokens.logps, tokens.advantages, tokens.mask, self.regularizer_coef
        log_ratio = torch.where(mask, logps - tokens.old_logps, 0.0)
        ratio = (log_ratio if self.level == "token" else masked_row_mean(log_ratio, mask)[:, None]).detach().exp()
        bands = (self.epsilon_low, self.epsilon_high), (self.epsilon_low_prime, self.epsilon_high_prime)
        kept = unclipped(ratio, advantages, self.clip_mode, *bands)
        weights = {"none": 1.0, "importance_sampling": ratio, "advantage": (advantages / self.temperature).exp()}
        loss = -torch.where(kept, advantages * weights[self.weight], 0.0) * logps  # type: ignore[operator]
        run.count("tokens_trained", (mask & kept).sum())
        run.log("clipped_share", (mask & ~kept).sum() / mask.sum().clamp(min=1), weight=mask.sum())
        if self.regularizer == "sequence-k2":
            return torch.where(mask, loss, 0.0).sum(dim=1) + tau / 2 * log_ratio.sum(dim=1) ** 2
        if self.regularizer == "none":
            return loss
        return loss + tau * (log_ratio**2 if self.regularizer == "k2" else -logps)
