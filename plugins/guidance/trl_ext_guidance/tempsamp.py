"""TempSamp-R1: the ground truth joins each group, under a reward that keeps it from swamping the rest."""

import math

from pydantic import Field

from trl_ext import Group, Needs, Plugin, Rollout, Run


def softened(reward: float, threshold: float, slope: float, curvature: float) -> float:
    """τ + a · ln(1 + r − τ) from τ up, and τ − (exp(b(τ − r)) − 1) / (exp(b) − 1) below it."""
    if reward >= threshold:
        return threshold + slope * math.log1p(reward - threshold)
    return threshold - math.expm1(curvature * (threshold - reward)) / math.expm1(curvature)


class TempSamp(Plugin):
    """Replaces the last row of each group with the solution, and flattens the task's reward near its top."""

    paper = "TempSamp-R1, arXiv 2509.18056"
    sourcing = "authors' code, read through a fork; matches its outputs"
    departures = ("The paper's mixed training, with and without reasoning, is not in the code that could be read.",)

    column: str = "solution"
    """Holds the ground truth, in the answer's format. A prompt without one keeps its own rows."""
    threshold: float = Field(0.8, gt=0, le=1)
    """τ: where the plateau starts. It applies to the correctness reward, which should lie between 0 and 1."""
    slope: float = Field(0.01, ge=0)
    """a: the plateau's slope."""
    curvature: float = Field(1.0, gt=0, le=100)
    """b: how sharply the reward falls below τ."""

    def setup(self, run: Run) -> Needs:
        run.explain_idle(f"no prompt that was drawn had anything in {self.column!r}")
        return Needs(columns=(self.column,), before=("shape_rewards",))

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        truths = [run.solutions(group, self.column, 1) if group.fresh else [] for group in groups]
        run.count("rows_replaced", sum(map(len, truths)))
        return [group.replacing(group.fresh[::-1], rows) for group, rows in zip(groups, truths, strict=True)]

    def shape_rewards(self, groups: list[Group], run: Run) -> list[Group]:
        return [group.with_rollouts([self._shaped(row, run) for row in group.rollouts]) for group in groups]

    def _shaped(self, row: Rollout, run: Run) -> Rollout:
        name = run.correctness_reward
        if (raw := row.rewards.get(name)) is None or row.reward is None or row.advantage is not None:
            return row
        if not 0 <= raw <= 1:
            run.warn(f"its curve is meant for scores from 0 to 1, but {name!r} gives others.")
        soft = softened(raw, self.threshold, self.slope, self.curvature)
        return row.replace(
            rewards={**row.rewards, name: soft}, reward=row.reward + run.reward_weights[name] * (soft - raw)
        )
