"""Discovered Policy Optimisation: a smooth drift penalty in place of PPO's clip."""

import torch
from pydantic import Field
from torch import Tensor

from trl_ext import Needs, Plugin, Run, Tokens, UsageError


def drift_loss(log_ratio: Tensor, advantages: Tensor, alpha: float, beta: float) -> Tensor:
    """F - ρA for each token, where F = max(0, x - s tanh(x / s))."""
    ratio, good = log_ratio.exp(), advantages >= 0
    x = torch.where(good, ratio - 1, log_ratio) * advantages
    scale = torch.where(good, alpha, beta)
    return torch.relu(x - scale * torch.tanh(x / scale)) - ratio * advantages


class DiscoveredPo(Plugin):
    """Replaces the clip with a smooth penalty on moving the way that the advantage points."""

    paper = "https://arxiv.org/abs/2210.05639"
    sourcing = "a summary of the authors' code (luchris429/purejaxrl, 31756b1), checked against its outputs"
    departures = (
        "The paper is on continuous control. Here each token is an action.",
        "Advantages are GRPO's, and are not standardised again over the mini-batch.",
        "`loss_type` sets the mean; `dapo` is the authors' mean over actions.",
    )

    alpha: float = Field(2.0, gt=0)
    """The drift's scale where the advantage is at least 0."""
    beta: float = Field(0.6, gt=0)
    """The drift's scale where it is negative. This is not TRL's KL weight."""

    def setup(self, run: Run) -> Needs:
        if run.on_policy:
            raise UsageError("with one update for each batch the drift is always 0. Set num_iterations to 2 or more.")
        if run.args.scale_rewards == "none":
            run.warn("alpha and beta assume advantages of unit scale, but scale_rewards is none.")
        return Needs(all_rows=True, token_scope="row")

    def objective(self, tokens: Tokens, run: Run) -> Tensor:
        log_ratio = tokens.logps - tokens.old_logps
        run.count("tokens_penalised", (tokens.mask & (log_ratio * tokens.advantages > 0)).sum())
        return drift_loss(log_ratio, tokens.advantages, self.alpha, self.beta)
