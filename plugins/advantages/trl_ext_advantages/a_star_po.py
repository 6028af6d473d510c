"""A*-PO: regress the log-ratio to the reference model onto the reward minus a value that is estimated once."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PrivateAttr
from torch import Tensor

from trl_ext import Group, Needs, Plugin, Run, Tokens, UsageError
from trl_ext.kernels import masked_row_mean


def optimal_value(rewards: Sequence[float], temperature: float) -> float:
    """Return V* = β₁ · ln mean exp(r / β₁), the plain mean if β₁ is 0, or NaN if there are no rewards."""
    if not rewards:
        return math.nan
    if temperature == 0:
        return float(np.mean(rewards))
    log_sum_exp = float(np.logaddexp.reduce(np.divide(rewards, temperature)))
    return temperature * (log_sum_exp - math.log(len(rewards)))


def regression_loss(log_ratios: Tensor, advantages: Tensor, mask: Tensor, temperature: float) -> Tensor:
    """Return (β₂ · Σ_t log(π / π_ref) − (r − V*))² for each rollout."""
    return (temperature * torch.where(mask, log_ratios, 0.0).sum(dim=1) - advantages) ** 2


def _has_a_new_task(group: Group, run: Run) -> bool:
    """Return whether another plugin made this group, with a prompt that is not the dataset's."""
    if group.drawn:
        return False
    row = group.rollouts[0]
    if row.episode is None:
        return list(row.prompt_ids) != run.tokenize(run.group(group.prompt_id).prompt)
    # An environment adds to the dataset's prompt, so only the policy's own episodes show what that prompt becomes.
    was_stored = row.step < run.step
    own_prompts = {own.prompt_ids for drawn in run.drawn if drawn.prompt_id == group.prompt_id for own in drawn.drawn}
    return not was_stored and row.prompt_ids not in own_prompts


class AStarPo(Plugin):
    """Replaces the group baseline with each prompt's optimal value, and the surrogate with a regression."""

    paper = "A*-PO, arXiv 2505.20686"
    sourcing = "authors' code; matches their outputs"
    departures = ("The authors' entropy bonus is TRL's `entropy_coef`, which the recipe sets.",)

    column: str | None = None
    """The column with each prompt's V*, or a list of the reference policy's rewards. By default they are sampled."""
    samples: int = Field(8, ge=1)
    """N: how many rollouts of each prompt are sampled to estimate V*, if there is no `column`."""
    value_temperature: float = Field(0.5, ge=0)
    """β₁. As it approaches 0, V* approaches the best reward, but exactly 0 means the plain mean."""
    kl_temperature: float = Field(1e-3, gt=0)
    """β₂, which multiplies the log-ratio. The gradient has a factor of 2β₂, so expect a small gradient norm."""
    drop_unsolved: bool = False
    """Leave out prompts whose rewards, or V*, were all 0."""

    _table: NDArray[np.float64] | None = PrivateAttr()
    """Shape `(prompts, 2)`: each prompt's V*, and its largest absolute reward."""

    def setup(self, run: Run) -> Needs:
        self._table = None
        if self.column and run.dataset_size and self.column in run.dataset[0]:
            rewards = [self._read(cell, number) for number, cell in enumerate(run.dataset[self.column], 1)]
            self._table = self._tabulate(rewards)
        cost = "a pass of the reference model"
        if not self.column:
            cost = f"{self.samples} rollouts of every prompt before the first step, and {cost}"
        loses_groups = "it learns from all-correct and all-wrong groups too, and {other} drops them."
        return Needs(
            columns=(self.column,) if self.column else (),
            indexed_data=True,
            reference=True,
            all_rows=True,
            token_scope="row",
            traits=("acts on first attempts", "learns from single rows"),
            conflicts={
                "shape_rewards": "V* is estimated from the raw rewards, and {other} changes them. Remove one.",
                "masks tokens": "the loss needs whole rollouts, and {other} masks some tokens. Remove one.",
                "rewards spans": "the loss needs one advantage per rollout, and {other} rewards spans. Remove one.",
            },
            cautions={"keep_group": loses_groups, "drops flat groups": loses_groups},
            cost=cost,
        )

    def filter_prompts(self, candidates: NDArray[np.int64], run: Run) -> NDArray[np.int64]:
        if self._table is None:
            self._table = self._tabulate(self._sample_rewards(run))
        if not self.drop_unsolved:
            return candidates
        was_rewarded: NDArray[np.bool_] = self._table[candidates, 1] > 0
        return candidates[was_rewarded]

    def estimate_advantages(self, groups: list[Group], run: Run) -> list[list[float]]:
        run.count("rows_regressed", sum(len(group.rollouts) for group in groups))
        return [np.subtract(group.total_rewards, self._value(group, run)).tolist() for group in groups]

    def shape_advantages(self, groups: list[Group], run: Run) -> list[Group]:
        return run.rebalanced(groups, gain=2 * self.kl_temperature)

    def objective(self, tokens: Tokens) -> Tensor:
        assert tokens.ref_logps is not None
        targets = masked_row_mean(tokens.advantages, tokens.mask)
        return regression_loss(tokens.logps - tokens.ref_logps, targets, tokens.mask, self.kl_temperature)

    def state_dict(self) -> NDArray[np.float64] | None:
        return self._table

    def load_state_dict(self, state: NDArray[np.float64] | None) -> None:
        self._table = self._table if self.column else state

    def _sample_rewards(self, run: Run) -> list[list[float]]:
        """Run the paper's offline stage: sample N rollouts of every prompt, and return their rewards."""
        if run.step:
            run.warn(
                "it was added to a run that is already under way, so V* comes from the current policy instead of the "
                "reference model."
            )
        rewards: list[list[float]] = []
        for start in range(0, run.dataset_size, run.batch_prompts):
            end = min(start + run.batch_prompts, run.dataset_size)
            sampled = run.sample([run.group(prompt_id) for prompt_id in range(start, end)], self.samples)
            rewards += [group.total_rewards for group in sampled]
        return rewards

    def _value(self, group: Group, run: Run) -> float:
        """Return a group's V* from the table, or from its own rewards if the table has none for its task."""
        assert self._table is not None
        value = float(self._table[group.prompt_id, 0])
        if _has_a_new_task(group, run) or math.isnan(value):
            if run.args.num_generations == 1 == len(group.rollouts):
                run.warn(
                    "a group of one rollout has no stored V*, so its own reward is used. Its advantage is then 0, "
                    "and the loss only pulls it towards the reference model."
                )
            return optimal_value(group.total_rewards, self.value_temperature)
        return value

    def _tabulate(self, rewards_by_prompt: Sequence[Sequence[float]]) -> NDArray[np.float64]:
        table = []
        for rewards in rewards_by_prompt:
            largest = max((abs(reward) for reward in rewards), default=0)
            table.append((optimal_value(rewards, self.value_temperature), largest))
        return np.array(table)

    def _read(self, cell: Any, number: int) -> list[float]:
        """Parse one cell of `column` as a list of numbers. `number` is the dataset row, for the error message."""
        try:
            values = np.asarray(json.loads(cell) if isinstance(cell, str) else cell, dtype=np.float64).ravel()
        except (TypeError, ValueError):
            values = np.empty(0)
        if not len(values) or not np.isfinite(values).all():
            raise UsageError(f"in row {number}, {self.column!r} is {cell!r}. It must be a number, or a list of them.")
        return list(values)
