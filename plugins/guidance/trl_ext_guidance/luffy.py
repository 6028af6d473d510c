"""LUFFY: a reference solution replaces one rollout, with a loss that emphasises its unlikely tokens."""

import math
from typing import Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from trl_ext import Group, Needs, Plugin, Request, Rollout, Run, Surrogate, Tokens, UsageError


def guided_loss(logps: Tensor, old_logps: Tensor, advantages: Tensor, guided: Tensor, gamma: float) -> Surrogate:
    """Return −A · p / (p + γ) on the solution's tokens, and −A · ρ on any that the policy added, without clipping."""
    shaped = Surrogate.saturating(logps, advantages, gamma).log_ratio
    return Surrogate(torch.where(guided, shaped, logps - old_logps), advantages)


class Luffy(Plugin):
    """Replaces one rollout of each group with a reference solution, and learns most from its unlikely tokens."""

    paper = "LUFFY, arXiv 2504.14945"
    sourcing = "authors' code; matches their outputs"
    departures = (
        "The sampled rollouts keep loss_type's clipping. The authors switch clipping off, and so does the recipe.",
        "The authors' code has several shaping functions. Only the paper's, p / (p + γ), is implemented.",
    )

    column: str = "solution"
    """The column with a solution, or a list to sample from. A prompt without one keeps all its rollouts."""
    gamma: float = Field(0.1, gt=0)
    """γ in the solution's loss, −A · p / (p + γ)."""
    shaping: bool = True
    """Whether the solution gets that loss, which hardly moves very unlikely tokens, or the ordinary loss."""
    min_prefix_ratio: float = Field(1.0, ge=0, le=1)
    """The smallest fraction of the solution to use as a prefix. The policy generates the rest."""
    max_prefix_ratio: float = Field(1.0, gt=0, le=1)
    """The largest such fraction. Each rollout's fraction is sampled uniformly between the two."""

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.min_prefix_ratio > self.max_prefix_ratio:
            raise ValueError("min_prefix_ratio must not exceed max_prefix_ratio")
        return self

    def setup(self, run: Run) -> Needs:
        if math.floor(self.max_prefix_ratio * (run.args.max_completion_length or 2**31)) < 1:
            raise UsageError("every prefix would be empty. Raise max_prefix_ratio.")
        run.explain_idle(f"no sampled prompt had anything in {self.column!r}")
        generation = "the rest of one solution for each prompt" if self.min_prefix_ratio < 1 else ""
        traits = ["acts on first attempts", "retries or replaces rows"]
        if self.shaping:
            traits.append("gives rows their own loss")
        if self.min_prefix_ratio < 1:
            traits.append("writes single-turn answers")
        return Needs(
            columns=(self.column,),
            solutions=() if self.min_prefix_ratio < 1 else (self.column,),
            traits=tuple(traits),
            cost=generation,
            token_scope="row",
        )

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        to_guide = {i: group for i, group in enumerate(groups) if group.fresh and group.drawn}
        if self.min_prefix_ratio < 1:
            rows = self._finished_by_policy(to_guide, len(groups), run)
        else:
            rows = self._whole_solutions(to_guide, run)
        for i, row in rows.items():
            guided = row.replace(objective=run.name if self.shaping else None)
            groups[i] = groups[i].replacing([groups[i].fresh[0]], [guided])
        run.count("rows_replaced", len(rows))
        return groups

    def objective(self, tokens: Tokens) -> Surrogate:
        device = tokens.mask.device
        given = torch.tensor([[row.meta.get("guided_tokens", 0)] for row in tokens.rollouts], device=device)
        guided = torch.arange(tokens.mask.shape[1], device=device) < given
        return guided_loss(tokens.logps, tokens.old_logps, tokens.advantages, guided, self.gamma)

    def _whole_solutions(self, groups: dict[int, Group], run: Run) -> dict[int, Rollout]:
        """Return a solution as a rollout for each group that has one within the length limit."""
        rows = {}
        for i, group in groups.items():
            solutions = run.solutions(group, self.column, 1)
            if solutions:
                rows[i] = solutions[0].replace(meta={"guided_tokens": len(solutions[0].completion_ids)})
        return rows

    def _finished_by_policy(self, groups: dict[int, Group], count: int, run: Run) -> dict[int, Rollout]:
        """Sample a continuation of a prefix of each group's solution. Only the prefix has to fit the length limit."""
        starts = {}
        for i, group in groups.items():
            texts = run.solution_texts(group, self.column)
            if texts:
                text = texts[run.rng.permutation(len(texts))[0]]
                starts[i] = run.rollout_from_text(group.prompt, text, finished=False).completion_ids
        shares = run.rng.uniform(self.min_prefix_ratio, self.max_prefix_ratio, count)
        requests = {}
        for i, ids in starts.items():
            length = min(len(ids) + 1, run.args.max_completion_length or math.inf)  # including EOS
            given = math.floor(shares[i] * length)
            requests[i] = Request(groups[i].prompt, ids[:given], meta={"guided_tokens": given})
        return dict(zip(requests, run.generate(list(requests.values())), strict=True))
