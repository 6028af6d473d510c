"""BAPO: widen the clipping range until positive advantages carry their share of the loss."""

import math
from typing import Literal, NamedTuple

import torch
from pydantic import Field, PrivateAttr
from torch import Tensor

from trl_ext import Needs, Plugin, Run, Tokens, UsageError


class Search(NamedTuple):
    """The bounds to try in turn, and the P / N at which to stop."""

    bounds: list[tuple[float, float]]
    target: float
    by_probability: bool


def _ladder(start: float, end: float, step: float) -> list[float]:
    return [min(start + i * step, end) for i in range(math.ceil((end - start) / step - 1e-9) + 1)]


def code_search(target: float) -> Search:
    """The lower bound rises first, and then the upper."""
    lows, highs = _ladder(0.6, 0.8, 0.05), _ladder(1.2, 2.0, 0.05)
    return Search([(low, highs[0]) for low in lows] + [(lows[-1], high) for high in highs[1:]], target, False)


def paper_search(target: float) -> Search:
    """The upper bound rises first, and each token counts by its probability when it was sampled."""
    lows, highs = _ladder(0.6, 0.9, 0.02), _ladder(1.2, 3.0, 0.05)
    return Search([(lows[0], high) for high in highs] + [(low, highs[-1]) for low in lows[1:]], target, True)


def balanced_bounds(logps: Tensor, old_logps: Tensor, advantages: Tensor, mask: Tensor, search: Search) -> Tensor:
    """The first (low, high) with Σ₊ min(ρ, high) · A ≥ target · Σ₋ max(ρ, low) · |A|, or else the last."""
    ratio = torch.where(mask, logps - old_logps, 0.0).clamp(-20, 20).exp()
    terms = torch.where(mask, advantages * (old_logps.exp() if search.by_probability else 1), 0.0)
    gains, losses = terms.clamp(min=0), -terms.clamp(max=0)
    positive = {high: (ratio.clamp(max=high) * gains).sum() for high in {high for _, high in search.bounds}}
    negative = {low: (ratio.clamp(min=low) * losses).sum() for low in {low for low, _ in search.bounds}}
    met = torch.stack([positive[high] >= search.target * negative[low] for low, high in search.bounds])
    first = (met.cumsum(0) == 0).sum().clamp(max=len(met) - 1)
    return ratio.new_tensor(search.bounds).index_select(0, first[None])[0]


def clipped_loss(log_ratio: Tensor, advantages: Tensor, bounds: Tensor, dual_clip: float) -> Tensor:
    ratio = log_ratio.clamp(-20, 20).exp()
    floored = ratio.clamp(min=bounds[0]).clamp(max=dual_clip)
    return -advantages * torch.where(advantages > 0, ratio.clamp(max=bounds[1]), floored)


class Bapo(Plugin):
    """Moves PPO's clipping bounds at every update, so that negative advantages do not dominate stale data."""

    paper = "BAPO, arXiv 2510.18927"
    sourcing = "authors' code, which is their own re-implementation; matches its outputs"
    departures = (
        "The bounds are found once for each update, as in the paper, at the cost of a forward pass. The authors' code "
        "searches each micro-batch of all ranks together, which is the same without gradient accumulation.",
    )

    variant: Literal["code", "paper"] = "code"
    """The search of the authors' code, with its dual clip of 3, or that of the paper, which differs in all details."""
    positive_share: float | None = Field(None, gt=0, lt=1)
    """The share of the loss that positive advantages should carry: 0.5 in the code, and 0.4 in the paper."""

    _bounds: Tensor = PrivateAttr(default_factory=lambda: torch.tensor([0.6, 1.2]))

    def setup(self, run: Run) -> Needs:
        if run.on_policy:
            raise UsageError(
                "with one update for each generation every ratio is 1, so no bound is ever reached. "
                "Set num_iterations to 2 or more, or steps_per_generation above gradient_accumulation_steps."
            )
        run.explain_idle("positive advantages always carried their share at the first bounds")
        return Needs(all_rows=True, token_scope="row", cost="a forward pass before each update")

    def start_update(self, tokens: Tokens, run: Run) -> None:
        share = self.positive_share or (0.5 if self.variant == "code" else 0.4)
        search = (code_search if self.variant == "code" else paper_search)(share / (1 - share))
        weights = tokens.logps.new_tensor([[row.weight * (row.objective == run.name)] for row in tokens.rollouts])
        self._bounds = balanced_bounds(tokens.logps, tokens.old_logps, tokens.advantages * weights, tokens.mask, search)
        run.log("clip_low", self._bounds[0])
        run.log("clip_high", self._bounds[1])
        run.count("updates_rebalanced", (self._bounds != self._bounds.new_tensor(search.bounds[0])).any())

    def objective(self, tokens: Tokens) -> Tensor:
        bounds, dual_clip = self._bounds.to(tokens.logps), 3.0 if self.variant == "code" else math.inf
        return clipped_loss(tokens.logps - tokens.old_logps, tokens.advantages, bounds, dual_clip)
