"""PVPO: a baseline that is measured ahead of training, in place of the group's mean."""

from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PrivateAttr

from trl_ext import Group, Needs, Plugin, Run


def estimate(samples: Group) -> tuple[float, float]:
    """V(x) and the accuracy, over the samples that could be scored. Each is NaN if there are none."""
    return fmean(samples.total_rewards or [np.nan]), fmean(samples.verdicts or [np.nan])


class Pvpo(Plugin):
    """Measures rewards against a pre-sampled mean for each prompt, and skips prompts that were always solved."""

    paper = "https://arxiv.org/abs/2508.21104"
    sourcing = "a summary of the paper's text; the authors published no code"
    departures = (
        "No teacher is called: its trajectory is read from `teacher_column`, and is not verified beforehand.",
        "That row's ratio is taken against the old policy, since the column holds no teacher probabilities.",
        "Left open by the paper: a refresh samples the current policy, and sorts every prompt afresh.",
        "Left open by the paper: an unsolved prompt without a solution stays in.",
    )

    samples: int = Field(16, ge=1)
    """M, the completions of each prompt from which V is estimated."""
    refresh: int = Field(500, ge=1)
    """The optimiser steps between estimates."""
    teacher_column: str | None = None
    """A column of solutions. One replaces a rollout of each prompt that no pre-sample solved."""

    _period: int = PrivateAttr()
    _value: NDArray[np.float64] = PrivateAttr()
    _accuracy: NDArray[np.float64] = PrivateAttr()

    def setup(self) -> Needs:
        self._period, self._value, self._accuracy = -1, np.empty(0), np.empty(0)
        return Needs(
            columns=(self.teacher_column,) if self.teacher_column else (),
            indexed_data=True,
            traits=("acts on first attempts",),
            conflicts=("keep_group", "shape_rewards"),  # flat groups carry signal, and V is of the plain rewards
            cost=f"{self.samples} completions of every prompt, at the start and every {self.refresh} steps",
        )

    def filter_prompts(self, candidates: NDArray[np.int64], run: Run) -> NDArray[np.int64]:
        if run.step // self.refresh > self._period:
            self._period = run.step // self.refresh
            groups = run.sample([run.group(i) for i in range(run.dataset_size)], self.samples)
            self._value, self._accuracy = np.array([estimate(group) for group in groups]).T
            run.count("prompts_removed", int((self._accuracy == 1).sum()))
        return candidates[np.flatnonzero(self._accuracy[candidates] != 1)]

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        return [self._taught(group, run) for group in groups]

    def estimate_advantages(self, groups: list[Group], run: Run) -> list[list[float]]:
        run.count("groups_rebased", len(groups))
        return [np.nan_to_num(np.subtract(g.total_rewards, self._value[g.prompt_id])).tolist() for g in groups]

    def state_dict(self) -> tuple[int, NDArray[np.float64], NDArray[np.float64]]:
        return self._period, self._value, self._accuracy

    def load_state_dict(self, state: tuple[int, NDArray[np.float64], NDArray[np.float64]]) -> None:
        self._period, self._value, self._accuracy = state

    def _taught(self, group: Group, run: Run) -> Group:
        if not self.teacher_column or self._accuracy[group.prompt_id] != 0 or not group.fresh:
            return group
        solution = run.solutions(group, self.teacher_column, 1)
        run.count("rows_replaced", len(solution))
        return group.replacing(group.fresh[-1:], solution)
