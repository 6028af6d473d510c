"""LUFFY: a teacher's solution takes the place of one rollout, under a loss that favours its unlikely tokens."""

import math
from typing import Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from trl_ext import Group, Needs, Plugin, Request, Run, Surrogate, Tokens, UsageError


def guided_loss(logps: Tensor, old_logps: Tensor, advantages: Tensor, guided: Tensor, gamma: float) -> Surrogate:
    """−A · p / (p + γ) on the teacher's tokens, and −A · ρ on any that the policy added. Neither is clipped."""
    shaped = Surrogate.saturating(logps, advantages, gamma).log_ratio
    return Surrogate(torch.where(guided, shaped, logps - old_logps), advantages)


class Luffy(Plugin):
    """Replaces one row of each group with a reference solution, and learns most from its unlikely tokens."""

    paper = "LUFFY, arXiv 2504.14945"
    sourcing = "authors' code; matches their outputs"
    departures = (
        "The sampled rows keep the loss_type's clipping, which the authors switch off; the recipe does as they do.",
        "Of the authors' shaping functions, only the paper's p / (p + γ) is offered.",
    )

    column: str = "solution"
    """Holds a solution, or a list to draw one from at each visit. A prompt without one keeps its own rows."""
    gamma: float = Field(0.1, gt=0)
    """γ in the solution's loss, −A · p / (p + γ)."""
    min_prefix_ratio: float = Field(1.0, ge=0, le=1)
    """The least share of the solution to give. The policy finishes a solution that is cut short."""
    max_prefix_ratio: float = Field(1.0, gt=0, le=1)
    """The largest share. Each row draws its own, uniformly between the two."""

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.min_prefix_ratio > self.max_prefix_ratio:
            raise ValueError("min_prefix_ratio must not exceed max_prefix_ratio")
        return self

    def setup(self, run: Run) -> Needs:
        if math.floor(self.max_prefix_ratio * (run.args.max_completion_length or 2**31)) < 1:
            raise UsageError("no prefix would hold a token. Raise max_prefix_ratio.")
        run.explain_idle(f"no prompt that was drawn had anything in {self.column!r}")
        generation = "the rest of one solution for each prompt" if self.min_prefix_ratio < 1 else ""
        return Needs(columns=(self.column,), cost=generation, token_scope="row")

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        rows = {i: row for i, g in enumerate(groups) if g.fresh for row in run.solutions(g, self.column, 1)}
        shares = run.rng.uniform(self.min_prefix_ratio, self.max_prefix_ratio, len(groups))
        given = {i: math.floor(shares[i] * len(row.completion_ids)) for i, row in rows.items()}
        cut = [i for i, row in rows.items() if given[i] < len(row.completion_ids)]
        finished = run.generate([Request(groups[i].prompt, rows[i].completion_ids[: given[i]]) for i in cut])
        for i, row in (rows | dict(zip(cut, finished, strict=True))).items():
            guided = row.replace(objective=run.name, meta={"guided_tokens": given[i]})
            groups[i] = groups[i].replacing(groups[i].fresh, [guided])
        run.count("rows_replaced", len(rows))
        return groups

    def objective(self, tokens: Tokens) -> Surrogate:
        device = tokens.mask.device
        given = torch.tensor([[row.meta.get("guided_tokens", 0)] for row in tokens.rollouts], device=device)
        guided = torch.arange(tokens.mask.shape[1], device=device) < given
        return guided_loss(tokens.logps, tokens.old_logps, tokens.advantages, guided, self.gamma)
