"""A*-PO: regress the log-ratio to the reference onto the reward less a value that is estimated once."""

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
    """V* = β₁ · ln mean exp(r / β₁), or at β₁ = 0 the mean. NaN without rewards."""
    if not rewards or not temperature:
        return float(np.mean(rewards)) if rewards else math.nan
    return temperature * (float(np.logaddexp.reduce(np.divide(rewards, temperature))) - math.log(len(rewards)))


def regression_loss(log_ratios: Tensor, advantages: Tensor, mask: Tensor, temperature: float) -> Tensor:
    """(β₂ · Σ_t log(π / π_ref) − (r − V*))² for each row."""
    return (temperature * torch.where(mask, log_ratios, 0.0).sum(dim=1) - advantages) ** 2


class AStarPo(Plugin):
    """Replaces the group baseline with each prompt's optimal value, and the surrogate with a regression."""

    paper = "A*-PO, arXiv 2505.20686"
    sourcing = "authors' code; matches their outputs"
    departures = (
        "TRL needs at least two rollouts a prompt, where the method needs one. Each row still stands alone.",
        "The authors' entropy bonus is TRL's `entropy_coef`, which the recipe sets.",
    )

    column: str | None = None
    """Holds each prompt's V*, or a list of the reference policy's rewards. Without one, they are sampled first."""
    samples: int = Field(8, ge=1)
    """N: the rollouts of each prompt for that."""
    value_temperature: float = Field(0.5, ge=0)
    """β₁: V* tends to the best reward as it falls, but 0 means the plain mean."""
    kl_temperature: float = Field(1e-3, gt=0)
    """β₂. The gradient carries a factor of 2β₂, so it is small."""
    drop_unsolved: bool = False
    """Leave out prompts whose rewards, or V*, were all 0."""

    _table: NDArray[np.float64] | None = PrivateAttr()
    """`(prompts, 2)`: V*, and the largest reward in size."""

    def setup(self, run: Run) -> Needs:
        self._table = None
        if self.column and run.dataset_size and self.column in run.dataset[0]:
            self._table = self._tabulate([self._read(c, n) for n, c in enumerate(run.dataset[self.column], 1)])
        first = "" if self.column else f"{self.samples} rollouts of every prompt before the first step, and "
        return Needs(
            columns=(self.column,) if self.column else (),
            indexed_data=True,
            reference=True,
            all_rows=True,
            token_scope="row",
            conflicts=("shape_rewards", "d3s", "text2grad"),  # V* is of plain rewards, and the loss of whole rows
            cost=f"{first}a pass of the reference model",
        )

    def filter_prompts(self, candidates: NDArray[np.int64], run: Run) -> NDArray[np.int64]:
        if self._table is None:
            if run.step:
                run.warn("it joins a run late, so V* comes from the current policy and not from the reference.")
            rewards: list[list[float]] = []
            for start in range(0, run.dataset_size, run.batch_prompts):
                ids = range(run.dataset_size)[start : start + run.batch_prompts]
                sampled = run.sample([run.group(i) for i in ids], self.samples)
                rewards += [group.total_rewards for group in sampled]
            self._table = self._tabulate(rewards)
        return candidates[self._table[candidates, 1] > 0] if self.drop_unsolved else candidates

    def estimate_advantages(self, groups: list[Group], run: Run) -> list[list[float]]:
        run.count("rows_regressed", sum(len(group.rollouts) for group in groups))
        return [np.subtract(group.total_rewards, self._value(group, run)).tolist() for group in groups]

    def objective(self, tokens: Tokens) -> Tensor:
        assert tokens.ref_logps is not None
        targets = masked_row_mean(tokens.advantages, tokens.mask)
        return regression_loss(tokens.logps - tokens.ref_logps, targets, tokens.mask, self.kl_temperature)

    def state_dict(self) -> NDArray[np.float64] | None:
        return self._table

    def load_state_dict(self, state: NDArray[np.float64] | None) -> None:
        self._table = self._table if self.column else state

    def _value(self, group: Group, run: Run) -> float:
        """From the group itself if another plugin set it a new task, or if no first sample could be scored."""
        assert self._table is not None
        value = float(self._table[group.prompt_id, 0])
        is_known = group.drawn or [*group.rollouts[0].prompt_ids] == run.tokenize(
            run.dataset[group.prompt_id]["prompt"]
        )
        return (
            value if is_known and not math.isnan(value) else optimal_value(group.total_rewards, self.value_temperature)
        )

    def _tabulate(self, rewards: Sequence[Sequence[float]]) -> NDArray[np.float64]:
        return np.array([(optimal_value(r, self.value_temperature), max(map(abs, r), default=0)) for r in rewards])

    def _read(self, cell: Any, number: int) -> list[float]:
        try:
            values = np.asarray(json.loads(cell) if isinstance(cell, str) else cell, dtype=np.float64).ravel()
        except (TypeError, ValueError):
            values = np.empty(0)
        if not len(values) or not np.isfinite(values).all():
            raise UsageError(f"in row {number}, {self.column!r} is {cell!r}. It must be a number, or a list of them.")
        return list(values)
