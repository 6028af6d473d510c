"""HBPO: explore each prompt under several token budgets, so that length adapts to difficulty."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field, PositiveInt

from trl_ext import Group, Needs, Plugin, Remedy, Request, Rollout, Run, UsageError, prompts

_SAFE_PUSH = 0.05
"""The largest intra-budget advantage that gives no warning. Standardised advantages are about 1."""


class Curve(NamedTuple):
    """The reward curve f(x) = β · cos(πx / 2L), and the penalty α for each token over the budget."""

    longest: int
    beta: float
    alpha: float

    def at(self, tokens: int) -> float:
        """Return f(x) for a length of x tokens."""
        return self.beta * math.cos(math.pi * tokens / (2 * self.longest))

    def reward(self, correct: bool, length: int, budget: int) -> float:
        """Return f(b) for a correct completion of n ≤ b tokens, f(n) − α · (n − b) if n > b, and 0 if it is wrong."""
        if not correct or length > self.longest:
            return 0.0
        if length <= budget:
            return self.at(budget)
        return self.at(length) - self.alpha * (length - budget)


def intra_advantages(rewards: Sequence[float], budgets: Sequence[int | None], curve: Curve) -> list[float]:
    """Return A_intra: the mean reward under each rollout's budget b, minus f(b). Rollouts without a budget get 0."""
    subgroups: dict[int | None, list[float]] = {}
    for reward, budget in zip(rewards, budgets, strict=True):
        subgroups.setdefault(budget, []).append(reward)
    return [fmean(subgroups[budget]) - curve.at(budget) if budget else 0.0 for budget in budgets]


def _with_intra_advantage(row: Rollout) -> Rollout:
    """Add A_intra to the advantage that the rollout already has, which the paper calls A_inter."""
    return row.replace(advantage=np.add(row.advantage or 0, row.meta.get("intra_advantage", 0.0)))


class Hbpo(Plugin):
    """Splits each group among token budgets, and pays more for a correct answer under a smaller one."""

    paper = "HBPO, arXiv 2507.15844"
    sourcing = "the paper's formula, since the authors' code does not run; its parts match their outputs"
    departures = (
        "The authors' code adds the intra-budget advantage twice, and gives −1 for a missing tag. The paper does not.",
        "The prefix is our own wording. Its reward replaces the total, so other reward functions only get logged.",
        "The intra-budget advantage is left out by default, since it collapses a model that often fails.",
    )
    remedies = (Remedy("runaway-length", needs="token budgets that a right answer can meet"),)

    budgets: Annotated[tuple[PositiveInt, ...], Field(min_length=2)] | None = None
    """The token budgets. By default 1/8, 1/4, 1/2 and 5/8 of max_completion_length, as in the paper for 4096."""
    prefix: Annotated[str, prompts.fields(optional=("budget",))] = "<think>\nI will finish within {budget} tokens.\n"
    """The text that each completion is prefilled with. It is trained on, and counts towards the length."""
    beta: float = Field(4.0, gt=0)
    """β: the scale of the reward."""
    alpha: float | None = Field(None, ge=0)
    """α: the cost of each token over the budget. By default 1 / max_completion_length."""
    intra_weight: float = Field(0.0, ge=0)
    """The weight of the intra-budget advantage. The paper has 1. It is never positive, and can collapse a model."""

    def setup(self, run: Run) -> Needs:
        longest, size = run.args.max_completion_length, run.args.num_generations
        if not longest or max(self._budgets(run)) >= longest:
            raise UsageError("every budget must be below max_completion_length. Raise that, or set `budgets`.")
        if size % len(self._budgets(run)):
            raise UsageError(
                f"{size} rollouts cannot be split evenly among {len(self._budgets(run))} budgets. Change "
                "num_generations."
            )
        push = self.intra_weight * self.beta
        if push > _SAFE_PUSH:
            run.warn(
                "its intra-budget term pushes every rollout of an all-wrong group down, with a negative advantage of "
                f"up to {push:g}. Unless the model solves most prompts, it will collapse. `intra_weight: 0` is safe, "
                "and so is a tiny `beta`."
            )
        traits = ["acts on first attempts", "scores subgroups"]
        if self.intra_weight:
            traits.append("reweights advantages")
        loses_groups = "it also learns from all-correct and all-wrong groups, and {other} drops them."
        return Needs(
            verdicts=True,
            total_reward=True,
            traits=tuple(traits),
            cautions={"keep_group": loses_groups, "drops flat groups": loses_groups},
            before=("shape_rewards",),
        )

    def shape_requests(self, requests: list[Request], group: Group, run: Run) -> list[Request]:
        budgets = self._budgets(run)
        starts = {budget: self._prefix_ids(budget, group, run) for budget in budgets}
        rows_per_budget = len(requests) // len(budgets)
        shaped = []
        for position, request in enumerate(requests):
            budget = budgets[position // rows_per_budget]
            meta = {**request.meta, "budget": budget}
            shaped.append(replace(request, prefix=starts[budget] + request.prefix, meta=meta))
        return shaped

    def shape_rewards(self, groups: list[Group], run: Run) -> list[Group]:
        longest = run.args.max_completion_length
        alpha = 1 / longest if self.alpha is None else self.alpha
        curve = Curve(longest, self.beta, alpha)
        return [self._apply_budget_rewards(group, curve, run) for group in groups]

    def shape_advantages(self, groups: list[Group]) -> list[Group]:
        return [group.with_rollouts([_with_intra_advantage(row) for row in group.rollouts]) for group in groups]

    def _prefix_ids(self, budget: int, group: Group, run: Run) -> tuple[int, ...]:
        """Return the token ids that a completion under this budget is prefilled with."""
        text = self.prefix.format(budget=budget)
        if not text:
            return ()
        start = run.rollout_from_text(group.prompt, text, finished=False).completion_ids
        if len(start) >= run.args.max_completion_length:
            raise UsageError("the prefix fills max_completion_length. Raise that, or shorten `prefix`.")
        return start

    def _apply_budget_rewards(self, group: Group, curve: Curve, run: Run) -> Group:
        """Give the group the curve's rewards, and store each rollout's A_intra in `meta` for `shape_advantages`."""
        rows = list(group.rollouts)
        judged, budgets, rewards = [], [], []
        for i, row in enumerate(group.rollouts):
            if run.correctness_reward not in row.rewards or row.advantage is not None:
                continue  # another plugin has scored it, or given it an advantage
            if row.correct is None:
                rows[i] = row.replace(reward=None)
                continue
            length = len(row.completion_ids)
            judged.append(i)
            budgets.append(row.meta.get("budget"))
            rewards.append(curve.reward(row.correct, length, row.meta.get("budget", length)))

        for i, reward, intra in zip(judged, rewards, intra_advantages(rewards, budgets, curve), strict=True):
            meta = {**rows[i].meta, "intra_advantage": self.intra_weight * intra}
            rows[i] = rows[i].replace(reward=reward, meta=meta)
        run.count("rows_budgeted", sum(bool(budget) for budget in budgets))
        return group.with_rollouts(rows)

    def _budgets(self, run: Run) -> tuple[int, ...]:
        if self.budgets:
            return self.budgets
        return tuple(max(run.args.max_completion_length * eighths // 8, 1) for eighths in (1, 2, 4, 5))
