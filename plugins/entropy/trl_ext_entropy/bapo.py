"""BAPO: raise the clipping bounds until positive advantages make up a target share of the loss."""

import math
from typing import Literal, NamedTuple, Self

import torch
from pydantic import Field, PrivateAttr, model_validator
from torch import Tensor

from trl_ext import Needs, Plugin, Remedy, Run, Tokens, UsageError


class Search(NamedTuple):
    """The clipping bounds to try in order, and the ratio of positive to negative loss at which to stop."""

    bounds: list[tuple[float, float]]
    target: float
    by_probability: bool


class Ladder(NamedTuple):
    """The range of values to try for one clipping bound."""

    start: float
    end: float
    step: float

    def rungs(self) -> list[float]:
        """Return the values from `start` up to `end`, both included."""
        count = math.ceil((self.end - self.start) / self.step - 1e-9) + 1
        return [min(self.start + i * self.step, self.end) for i in range(count)]


_LADDERS = {
    "code": (Ladder(0.6, 0.8, 0.05), Ladder(1.2, 2.0, 0.05)),
    "paper": (Ladder(0.6, 0.9, 0.02), Ladder(1.2, 3.0, 0.05)),
}
_MOST_RUNGS = 1000


def code_search(target: float, lower: Ladder, upper: Ladder) -> Search:
    """Build the search of the authors' code: the lower bound rises first, and then the upper."""
    lows, highs = lower.rungs(), upper.rungs()
    lower_rises = [(low, highs[0]) for low in lows]
    upper_rises = [(lows[-1], high) for high in highs[1:]]
    return Search(lower_rises + upper_rises, target, by_probability=False)


def paper_search(target: float, lower: Ladder, upper: Ladder) -> Search:
    """Build the paper's search: the upper bound rises first, and tokens are weighted by their sampling probability."""
    lows, highs = lower.rungs(), upper.rungs()
    upper_rises = [(lows[0], high) for high in highs]
    lower_rises = [(low, highs[-1]) for low in lows[1:]]
    return Search(upper_rises + lower_rises, target, by_probability=True)


def balanced_bounds(logps: Tensor, old_logps: Tensor, advantages: Tensor, mask: Tensor, search: Search) -> Tensor:
    """Return the first (low, high) with Σ₊ min(ρ, high) · A ≥ target · Σ₋ max(ρ, low) · |A|, or else the last."""
    ratio = torch.where(mask, logps - old_logps, 0.0).clamp(-20, 20).exp()
    if search.by_probability:
        advantages = advantages * old_logps.exp()
    terms = torch.where(mask, advantages, 0.0)
    gains, losses = terms.clamp(min=0), -terms.clamp(max=0)
    lows = {low for low, _ in search.bounds}
    highs = {high for _, high in search.bounds}
    positive = {high: (ratio.clamp(max=high) * gains).sum() for high in highs}
    negative = {low: (ratio.clamp(min=low) * losses).sum() for low in lows}
    met = torch.stack([positive[high] >= search.target * negative[low] for low, high in search.bounds])
    # Count the failures before the first success on the device, to avoid a host sync.
    first = (met.cumsum(0) == 0).sum().clamp(max=len(met) - 1)
    return ratio.new_tensor(search.bounds).index_select(0, first[None])[0]


def clipped_loss(log_ratio: Tensor, advantages: Tensor, bounds: Tensor, dual_clip: float) -> Tensor:
    """Return −A · min(ρ, high) where A > 0, and −A · min(max(ρ, low), dual_clip) elsewhere."""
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
    remedies = (Remedy("heavy-clipping"),)

    variant: Literal["code", "paper"] = "code"
    """Whether to search as the authors' code does, with its dual clip of 3, or as the paper describes."""
    positive_share: float | None = Field(None, gt=0, lt=1)
    """The target share of the loss for positive advantages. By default 0.5 for `code`, and 0.4 for `paper`."""
    lower_start: float = Field(0.6, gt=0, le=1)
    """The first lower bound on the importance ratio that the search tries."""
    lower_max: float | None = Field(None, gt=0, le=1)
    """The last lower bound that the search tries. By default 0.8 for `code`, and 0.9 for `paper`."""
    lower_step: float | None = Field(None, gt=0)
    """The step between lower bounds. By default 0.05 for `code`, and 0.02 for `paper`."""
    upper_start: float = Field(1.2, ge=1)
    """The first upper bound on the importance ratio that the search tries."""
    upper_max: float | None = Field(None, ge=1)
    """The last upper bound that the search tries. By default 2 for `code`, and 3 for `paper`."""
    upper_step: float = Field(0.05, gt=0)
    """The step between upper bounds."""

    _bounds: Tensor = PrivateAttr(default_factory=lambda: torch.tensor([0.6, 1.2]))

    @model_validator(mode="after")
    def _ladders_rise(self) -> Self:
        for bound, ladder in zip(("lower", "upper"), self._ladders(), strict=True):
            if ladder.start > ladder.end:
                raise ValueError(f"{bound}_start ({ladder.start:g}) must not exceed {bound}_max ({ladder.end:g})")
            if (ladder.end - ladder.start) / ladder.step > _MOST_RUNGS:
                raise ValueError(f"the search would try over {_MOST_RUNGS} bounds; raise {bound}_step")
        return self

    def setup(self, run: Run) -> Needs:
        if run.on_policy:
            raise UsageError(
                "with one update per generation batch every ratio is 1, so nothing is ever clipped. Set "
                "num_iterations to 2 or more, or steps_per_generation above gradient_accumulation_steps."
            )
        run.explain_idle("positive advantages always reached positive_share at the starting bounds")
        return Needs(all_rows=True, token_scope="row", cost="a forward pass before each update")

    def start_update(self, tokens: Tokens, run: Run) -> None:
        search = self._search()
        own_weights = [row.weight if row.objective == run.name else 0.0 for row in tokens.rollouts]
        weights = tokens.logps.new_tensor(own_weights)[:, None]
        self._bounds = balanced_bounds(tokens.logps, tokens.old_logps, tokens.advantages * weights, tokens.mask, search)
        run.log("clip_low", self._bounds[0])
        run.log("clip_high", self._bounds[1])
        run.count("updates_rebalanced", (self._bounds != self._bounds.new_tensor(search.bounds[0])).any())

    def objective(self, tokens: Tokens) -> Tensor:
        bounds = self._bounds.to(tokens.logps)
        dual_clip = 3.0 if self.variant == "code" else math.inf
        return clipped_loss(tokens.logps - tokens.old_logps, tokens.advantages, bounds, dual_clip)

    def _search(self) -> Search:
        """Build the variant's search. A positive share s means a positive-to-negative ratio of s / (1 − s)."""
        if self.variant == "code":
            share = self.positive_share or 0.5
            return code_search(share / (1 - share), *self._ladders())
        share = self.positive_share or 0.4
        return paper_search(share / (1 - share), *self._ladders())

    def _ladders(self) -> tuple[Ladder, Ladder]:
        """Return the ranges of the lower and the upper bound, with the variant's defaults for unset options."""
        lower, upper = _LADDERS[self.variant]
        return (
            Ladder(self.lower_start, self.lower_max or lower.end, self.lower_step or lower.step),
            Ladder(self.upper_start, self.upper_max or upper.end, self.upper_step),
        )
