"""HBPO: explore each prompt under several token budgets, so that length adapts to difficulty."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field, PositiveInt

from trl_ext import Group, Needs, Plugin, Request, Run, UsageError, prompts


class Curve(NamedTuple):
    """f(x) = β · cos(πx / 2L), with the slope α for missing a budget."""

    longest: int
    beta: float
    alpha: float

    def at(self, tokens: int) -> float:
        return self.beta * math.cos(math.pi * tokens / (2 * self.longest))

    def reward(self, correct: bool, length: int, budget: int) -> float:
        if not correct or length > self.longest:
            return 0.0
        return self.at(budget) if length <= budget else self.at(length) - self.alpha * (length - budget)


def intra_advantages(rewards: Sequence[float], budgets: Sequence[int | None], curve: Curve) -> list[float]:
    """The mean reward under a row's budget, less f of that budget. A row without a budget gets 0."""
    pairs = list(zip(rewards, budgets, strict=True))
    return [fmean(r for r, b in pairs if b == budget) - curve.at(budget) if budget else 0.0 for budget in budgets]


class Hbpo(Plugin):
    """Splits each group among token budgets, and pays more for a correct answer under a smaller one."""

    paper = "HBPO, arXiv 2507.15844"
    sourcing = "the paper's formula, since the authors' code does not run; its parts match their outputs"
    departures = (
        "The authors' code adds the intra-budget advantage twice, and gives −1 for a missing tag. The paper does not.",
        "The prefix is our own wording. Its reward replaces the total, so other reward functions only get logged.",
    )

    budgets: Annotated[tuple[PositiveInt, ...], Field(min_length=2)] | None = None
    """By default 1/8, 1/4, 1/2 and 5/8 of max_completion_length, which at 4096 are the paper's."""
    prefix: Annotated[str, prompts.fields(optional=("budget",))] = "<think>\nI will finish within {budget} tokens.\n"
    """What each completion is made to start with. It is trained on, and counts in the length."""
    beta: float = Field(4.0, gt=0)
    """β: the scale of the reward."""
    alpha: float | None = Field(None, ge=0)
    """α: the cost of each token over the budget. By default 1 / max_completion_length."""

    def setup(self, run: Run) -> Needs:
        longest, size = run.args.max_completion_length, run.args.num_generations
        if not longest or max(self._budgets(run)) >= longest:
            raise UsageError("every budget must be below max_completion_length. Raise that, or set `budgets`.")
        if size % len(self._budgets(run)):
            raise UsageError(f"{len(self._budgets(run))} budgets cannot share {size} rollouts. Change num_generations.")
        for name in {"clpo", "dynamic-sampling", "vcrl"} & set(run.plugins):
            run.warn(f"all-correct and all-wrong groups carry its signal too, and {name} drops them.")
        return Needs(total_reward=True, before=("shape_rewards",))

    def shape_requests(self, requests: list[Request], group: Group, run: Run) -> list[Request]:
        budgets, starts = self._budgets(run), {}
        for budget in budgets:
            text = self.prefix.format(budget=budget)
            starts[budget] = run.rollout_from_text(group.prompt, text, finished=False).completion_ids if text else ()
            if len(starts[budget]) >= run.args.max_completion_length:
                raise UsageError("the prefix fills max_completion_length. Raise that, or shorten `prefix`.")
        shares = [budget for budget in budgets for _ in range(len(requests) // len(budgets))]
        return [
            replace(request, prefix=starts[budget] + request.prefix, meta={**request.meta, "budget": budget})
            for request, budget in zip(requests, shares, strict=True)
        ]

    def shape_rewards(self, groups: list[Group], run: Run) -> list[Group]:
        longest = run.args.max_completion_length
        curve = Curve(longest, self.beta, 1 / longest if self.alpha is None else self.alpha)
        for number, group in enumerate(groups):
            rows = list(group.rollouts)
            own = {i: r for i, r in enumerate(rows) if run.correctness_reward in r.rewards and r.advantage is None}
            judged = {i: (row, len(row.completion_ids)) for i, row in own.items() if row.correct is not None}
            budgets = [row.meta.get("budget") for row, _ in judged.values()]
            rewards = [curve.reward(bool(r.correct), n, r.meta.get("budget", n)) for r, n in judged.values()]
            for i, reward, intra in zip(judged, rewards, intra_advantages(rewards, budgets, curve), strict=True):
                rows[i] = rows[i].replace(reward=reward, meta={**rows[i].meta, "intra_advantage": intra})
            for i in own.keys() - judged.keys():
                rows[i] = rows[i].replace(reward=None)
            groups[number] = group.with_rollouts(rows)
            run.count("rows_budgeted", sum(map(bool, budgets)))
        return groups

    def shape_advantages(self, groups: list[Group]) -> list[Group]:
        return [
            group.with_rollouts(
                [
                    r.replace(advantage=np.add(r.advantage or 0, r.meta.get("intra_advantage", 0.0)))
                    for r in group.rollouts
                ]
            )
            for group in groups
        ]

    def _budgets(self, run: Run) -> tuple[int, ...]:
        return self.budgets or tuple(max(run.args.max_completion_length * n // 8, 1) for n in (1, 2, 4, 5))
