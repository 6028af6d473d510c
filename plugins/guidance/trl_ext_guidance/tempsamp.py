"""TempSamp-R1: the solution joins each group, and rewards are transformed so that it does not dominate."""

import math
from typing import Self

from pydantic import Field, model_validator

from trl_ext import Group, Needs, Plugin, Remedy, Rollout, Run


def softened(reward: float, threshold: float, slope: float, curvature: float) -> float:
    """Return τ + a · ln(1 + r − τ) if r ≥ τ, and otherwise τ − (exp(b(τ − r)) − 1) / (exp(b) − 1)."""
    if reward >= threshold:
        return threshold + slope * math.log1p(reward - threshold)
    return threshold - math.expm1(curvature * (threshold - reward)) / math.expm1(curvature)


class TempSamp(Plugin):
    """Replaces the last rollout of each group with the solution, and compresses the highest rewards."""

    paper = "TempSamp-R1, arXiv 2509.18056"
    sourcing = "authors' code, read through a fork; matches its outputs"
    departures = ("The paper's mixed training, with and without reasoning, is not in the code that could be read.",)
    remedies = (
        Remedy(
            "all-wrong",
            needs="worked solutions",
            shown="It clearly beat plain GRPO on a tiny task.",
            columns=("solution",),
        ),
    )

    column: str = "solution"
    """The column with the solution, formatted as a completion. A prompt without one keeps all its rollouts."""
    threshold: float = Field(0.8, gt=0, le=1)
    """τ: the correctness reward above which the curve is nearly flat, as a fraction of `score_range`."""
    slope: float = Field(0.01, ge=0)
    """a: the curve's slope above τ."""
    curvature: float = Field(1.0, gt=0, le=100)
    """b: how sharply the reward falls below τ."""
    score_range: tuple[float, float] = (0.0, 1.0)
    """The lowest and highest scores of the correctness reward. They are mapped to 0 and 1 for the curve."""

    @model_validator(mode="after")
    def _range_rises(self) -> Self:
        if self.score_range[0] >= self.score_range[1]:
            raise ValueError("score_range must be [lowest, highest]")
        return self

    def setup(self, run: Run) -> Needs:
        run.explain_idle(f"no sampled prompt had anything in {self.column!r}")
        return Needs(
            columns=(self.column,),
            solutions=(self.column,),
            traits=("acts on first attempts", "retries or replaces rows"),
            before=("shape_rewards",),
        )

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        replaced = 0
        for i, group in enumerate(groups):
            if group.fresh:
                truth = run.solutions(group, self.column, 1)
                groups[i] = group.replacing([group.fresh[-1]], truth)
                replaced += len(truth)
        run.count("rows_replaced", replaced)
        return groups

    def shape_rewards(self, groups: list[Group], run: Run) -> list[Group]:
        return [group.with_rollouts([self._shaped(row, run) for row in group.rollouts]) for group in groups]

    def _shaped(self, row: Rollout, run: Run) -> Rollout:
        """Return the rollout with its correctness reward transformed, and its total reward updated to match."""
        name = run.correctness_reward
        raw = row.rewards.get(name)
        if raw is None or row.reward is None or row.advantage is not None:
            return row
        low, high = self.score_range
        if not low <= raw <= high:
            run.warn(
                f"its reward curve expects scores from {low:g} to {high:g}, but {name!r} gave one outside that range. "
                "Set score_range."
            )
        share = (raw - low) / (high - low)
        # Far below the range, the exponential would dominate every group, so the curve continues linearly there.
        curved = softened(max(share, -1.0), self.threshold, self.slope, self.curvature) + min(share + 1, 0.0)
        soft = low + (high - low) * curved
        return row.replace(
            rewards={**row.rewards, name: soft}, reward=row.reward + run.reward_weights[name] * (soft - raw)
        )
