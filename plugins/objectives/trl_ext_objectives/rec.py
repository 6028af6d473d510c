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
_LARGEST_WEIGHT = 50


def unclipped(ratio: Tensor, advantages: Tensor, mode: Clip, inner: Band, outer: Band) -> Tensor:
    """Return the mask M of tokens that keep their gradient. A band (low, high) spans ratios 1 − low to 1 + high."""
    gains, loses = advantages >= 0, advantages <= 0
    if mode == "none":
        return torch.ones_like(gains)
    not_too_low, not_too_high = ratio >= 1 - inner[0], ratio <= 1 + inner[1]
    if mode == "one-side":
        return (gains & not_too_high) | (loses & not_too_low)
    inside = not_too_low & not_too_high
    if mode == "two-side":
        return inside
    far_the_wrong_way = (gains & (ratio <= 1 - outer[0])) | (loses & (ratio >= 1 + outer[1]))
    return inside | far_the_wrong_way


def reinforce_loss(logps: Tensor, advantages: Tensor, kept: Tensor, weights: Tensor | float) -> Tensor:
    """Return −M · w · A · log π for each token, without the regulariser R."""
    return -torch.where(kept, advantages * weights, 0.0) * logps


def soft_advantages(group: Group, tau: float) -> list[float]:
    """Return (r − τ · ln mean exp(r / τ)) / (1 + τ) for each rollout."""
    if group.flat:  # the formula would give rounding noise instead of 0
        return [0.0] * len(group.rollouts)
    scaled = np.divide(group.total_rewards, tau)
    return list((scaled - np.logaddexp.reduce(scaled) + math.log(len(scaled))) * tau / (1 + tau))


class Rec(Plugin):
    """REINFORCE with a group baseline, whose clip, importance weight and regulariser are separate choices."""

    paper = "Group-Relative REINFORCE Is Secretly an Off-Policy Algorithm, arXiv 2509.24203"
    sourcing = "authors' code; matches their outputs. OPMD and AsymRE follow their description, so are second-hand"
    departures = (
        "Advantages and loss normalisation follow your TRL settings. The authors use `scale_rewards: none` and bnpo, "
        "as the recipe does. Their optional scaling uses the population standard deviation.",
    )

    clip_mode: Clip = "none"
    """Which tokens lose their gradient once the ratio has moved."""
    epsilon_low: float = Field(0.2, ge=0)
    """The inner band's lowest ratio is 1 minus this. The paper's wide band uses 0.6."""
    epsilon_high: float = Field(0.2, ge=0)
    """The inner band's highest ratio is 1 plus this. The paper's wide band uses 2."""
    epsilon_low_prime: float = Field(0.6, ge=0)
    """For `ring`: the outer band's lowest ratio is 1 minus this. Beyond that band, a token can regain its gradient."""
    epsilon_high_prime: float = Field(2.0, ge=0)
    """For `ring`: the outer band's highest ratio is 1 plus this."""
    weight: Literal["none", "importance_sampling", "advantage"] = "none"
    """w: 1, the ratio, or exp(A / temperature), which is RED-Weight."""
    temperature: float = Field(1.0, gt=0)
    """The scale in exp(A / temperature), for `weight: advantage`."""
    level: Literal["token", "sequence"] = "token"
    """With `sequence`, the clip and the weight use the geometric mean of a rollout's ratios."""
    regularizer: Literal["none", "k2", "sequence-k2", "forward-kl"] = "none"
    """`k2` is τ · (log ρ)² and `sequence-k2` is τ/2 · (Σ log ρ)² (both OPMD). `forward-kl` is −τ · log π (AsymRE)."""
    regularizer_coef: float = Field(0.1, gt=0)
    """τ: the regulariser's weight."""
    drop: bool = False
    """RED-Drop: drop random below-average rollouts, until they no longer outnumber the others."""
    soft_baseline: float | None = Field(None, gt=0)
    """If set to τ, the advantage is (r − τ · ln mean exp(r / τ)) / (1 + τ), as in Trinity's stand-alone OPMD."""

    def setup(self, run: Run) -> Needs:
        acts = self.drop or self.soft_baseline or self.weight == "advantage" or self.regularizer == "forward-kl"
        if run.on_policy and not acts:
            run.warn(
                "with one update for each generation batch, sampled rollouts get plain GRPO's gradient. Raise "
                "num_iterations."
            )
        cautions = {}
        if self.regularizer == "forward-kl":
            loses_groups = "AsymRE also learns from zero-variance groups, and {other} drops them."
            cautions = {"keep_group": loses_groups, "drops flat groups": loses_groups}
        conflicts = {}
        if self.drop:
            conflicts["scores subgroups"] = "{other} would give dropped rollouts an advantage again. Set `drop: false`."
        if self.regularizer == "sequence-k2":
            conflicts["masks tokens"] = "sequence-k2 needs all tokens, and {other} masks some. Set `regularizer: k2`."
        used = {
            "shape_rewards": self.drop,
            "estimate_advantages": self.soft_baseline is not None,
            "shape_advantages": self.regularizer == "sequence-k2",
            "end_step": self.weight == "advantage",
        }
        unused = tuple(hook for hook, is_used in used.items() if not is_used)
        return Needs(all_rows=True, token_scope="row", unused_hooks=unused, conflicts=conflicts, cautions=cautions)

    def shape_rewards(self, groups: list[Group], run: Run) -> list[Group]:
        """Apply RED-Drop. A dropped rollout gets an advantage of 0, which also keeps it out of the baseline."""
        for number, group in enumerate(groups):
            dropped = self._surplus_negatives(group, run)
            rows = [row.replace(advantage=0.0) if i in dropped else row for i, row in enumerate(group.rollouts)]
            groups[number] = group.with_rollouts(rows)
            run.count("rows_dropped", len(dropped))
        return groups

    def estimate_advantages(self, groups: list[Group]) -> list[list[float]]:
        return [soft_advantages(group, self.soft_baseline or 1.0) for group in groups]

    def shape_advantages(self, groups: list[Group], run: Run) -> list[Group]:
        return run.rebalanced(groups)

    def end_step(self, trained: list[Group], run: Run) -> None:
        largest = max((row.mean_advantage for group in trained for row in group.rollouts), default=0.0)
        if largest / self.temperature > math.log(_LARGEST_WEIGHT):
            run.warn(
                f"exp(A / temperature) gives a rollout a weight of over {_LARGEST_WEIGHT}, so it dominates the "
                "others. Raise `temperature` to the size of the advantages."
            )

    def objective(self, tokens: Tokens, run: Run) -> Tensor:
        mask = tokens.mask
        log_ratio = torch.where(mask, tokens.logps - tokens.old_logps, 0.0)
        if self.level == "token":
            ratio = log_ratio.detach().exp()
        else:
            ratio = masked_row_mean(log_ratio, mask)[:, None].detach().exp()

        inner = (self.epsilon_low, self.epsilon_high)
        outer = (self.epsilon_low_prime, self.epsilon_high_prime)
        kept = unclipped(ratio, tokens.advantages, self.clip_mode, inner, outer)
        run.count("tokens_trained", (mask & kept).sum())
        run.log("clipped_share", (mask & ~kept).sum() / mask.sum().clamp(min=1), weight=mask.sum())

        loss = reinforce_loss(tokens.logps, tokens.advantages, kept, self._weights(ratio, tokens.advantages))
        tau = self.regularizer_coef
        if self.regularizer == "k2":
            return loss + tau * log_ratio**2
        if self.regularizer == "sequence-k2":
            return torch.where(mask, loss, 0.0).sum(dim=1) + tau / 2 * log_ratio.sum(dim=1) ** 2
        if self.regularizer == "forward-kl":
            return loss - tau * tokens.logps
        return loss

    def _weights(self, ratio: Tensor, advantages: Tensor) -> Tensor | float:
        """Return the weight w for each token."""
        if self.weight == "importance_sampling":
            return ratio
        if self.weight == "advantage":
            return (advantages / self.temperature).exp()
        return 1.0

    def _surplus_negatives(self, group: Group, run: Run) -> set[int]:
        """Return the indices of random below-average rollouts, as many as they outnumber the others by."""
        rewards = {i: row.reward or 0.0 for i, row in enumerate(group.rollouts) if row.awaits_advantage}
        if group.flat or not rewards:
            return set()
        mean = fmean(rewards.values())
        negatives = [i for i, reward in rewards.items() if reward < mean]
        positives = len(rewards) - len(negatives)
        return set(run.rng.permutation(negatives)[positives:].tolist())
