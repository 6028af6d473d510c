"""TBA: the trajectory-balance regression, which holds for samples of any policy, and its replay buffer."""

from itertools import cycle
from statistics import fmean

import numpy as np
import torch
from pydantic import Field, PrivateAttr
from torch import Tensor

from trl_ext import Buffer, BufferSize, Group, Needs, Plugin, Rollout, Run, Tokens, UsageError
from trl_ext.kernels import masked_row_mean


def imbalance(log_ratios: Tensor, rewards: Tensor, mask: Tensor, beta: float) -> Tensor:
    """Σ_t log(π / π_ref) − r / β for each row. Its mean over a group is −log Z, and the loss is (it + log Z)²."""
    return torch.where(mask, log_ratios, 0.0).sum(dim=1) - rewards / beta


def _key(row: Rollout) -> tuple[object, ...]:
    return row.prompt_ids, row.completion_ids, row.origin


class Tba(Plugin):
    """Fits the policy to the reference tilted by exp(r / β), on fresh groups and on some from a buffer."""

    paper = "TBA, arXiv 2503.18929"
    sourcing = "authors' code; matches their outputs"
    departures = (
        "There are no asynchronous generators: a stored group takes the place of one that was just sampled.",
        "β moves once for each generation batch, and stored prompts may repeat from one batch to the next.",
    )

    initial_beta: float = Field(0.012, gt=0)
    """β at the start. The loss grows as 1 / β², so keep max_grad_norm on."""
    final_beta: float = Field(0.004, gt=0)
    """β at the end of its slope."""
    slope_steps: int = Field(500, ge=1)
    """U: the optimiser steps of that slope."""
    cut_over: int | None = Field(None, ge=1)
    """U_stop: the update from which β is final. By default, slope_steps."""
    recent_share: float = Field(0.95, ge=0, le=1)
    """m: the chance that a fresh group is trained on, and not a stored one. At 1 there is no buffer."""
    reward_priority: float = Field(0.0, ge=0)
    """η: stored rollouts are drawn in proportion to exp(η · r)."""
    group_size: int | None = Field(None, ge=2)
    """K: the rows of a group that are trained on. By default, num_generations."""
    buffer_size: int = Field(100, ge=2)
    """The newest distinct rollouts kept for each prompt."""
    max_buffer_tokens: BufferSize = 20_000_000

    _buffer: Buffer = PrivateAttr()
    _log_z: Tensor = PrivateAttr()
    _estimated: set[tuple[object, ...]] = PrivateAttr()

    def setup(self, run: Run) -> Needs:
        if self.cut_over and self.cut_over > self.slope_steps:
            raise UsageError("β would go past final_beta. Lower cut_over to slope_steps at most.")
        self.load_state_dict({})
        edits = self.recent_share < 1 or self.group_size
        return Needs(
            indexed_data=self.recent_share < 1,
            reference=True,
            all_rows=True,
            token_scope="row",
            whole_groups=True,
            # The loss is of whole rows, and a filter would refill the place of each stored group.
            conflicts=("d3s", "text2grad") + ("keep_group",) * (self.recent_share < 1),
            before=("edit_groups",) if edits else (),
            unused_hooks=("edit_groups",) * (not edits) + ("end_step",) * (self.recent_share == 1),
            cost="a pass of the reference model, and a forward pass before each update",
        )

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        size, stored = self.group_size or run.args.num_generations, cycle(run.rng.permutation(list(self._buffer)))
        for i, group in enumerate(groups):
            if self._buffer and run.rng.random() >= self.recent_share:
                prompt_id = int(next(stored))
                rows = self._buffer[prompt_id]
                scores = self.reward_priority * np.array([row.reward for row in rows])
                odds = np.exp(np.maximum(scores - scores.max(), -700))
                chosen = run.rng.choice(len(rows), size, replace=len(rows) < size, p=odds / odds.sum())
                replayed = [rows[j].replace(origin=run.name) for j in chosen]
                groups[i] = run.group(prompt_id, replayed)
                run.count("groups_replayed", 1)
            elif size < len(group.rollouts):
                kept = sorted(run.rng.permutation(len(group.rollouts))[:size])
                groups[i] = group.with_rollouts([group.rollouts[j] for j in kept])
        return groups

    def estimate_advantages(self, groups: list[Group]) -> list[list[float]]:
        """The mean only moves log Z. Taking it out spares float32 the large r / β."""
        self._estimated = {_key(row) for group in groups for row in group.rollouts}
        return [[reward - fmean(group.total_rewards) for reward in group.total_rewards] for group in groups]

    def shape_advantages(self, groups: list[Group]) -> list[Group]:
        """Mark the rows whose advantage was preset. It is no reward, so it must stay out of log Z."""
        return [
            g.with_rollouts([r.replace(meta={**r.meta, "preset": _key(r) not in self._estimated}) for r in g.rollouts])
            for g in groups
        ]

    def end_step(self, drawn: list[Group], run: Run) -> None:
        for group in drawn:
            rows = [*self._buffer.remove(group.prompt_id), *(row for row in group.rollouts if row.reward is not None)]
            newest = {row.completion_ids: row for row in rows}
            self._buffer.add(group.prompt_id, sorted(newest.values(), key=lambda row: row.step))
        self._buffer.report(run)

    def start_update(self, tokens: Tokens, run: Run) -> None:
        values = self._imbalance(tokens, run)
        counted = tokens.mask.any(dim=1) & tokens.mask.new_tensor([bool(row.objective) for row in tokens.rollouts])
        shares = counted & ~tokens.mask.new_tensor([row.meta.get("preset", False) for row in tokens.rollouts])
        peers = (tokens.groups[:, None] == tokens.groups) & shares & shares[:, None]
        # A row that stands alone has no log Z. It keeps any advantage that another plugin gave it, as in REINFORCE.
        alone = values + masked_row_mean(tokens.advantages, tokens.mask) / self._beta(run)
        means = torch.where(peers.sum(dim=1) > 1, masked_row_mean(values.expand_as(peers), peers), alone)
        self._log_z = means.new_zeros(int(tokens.rows.max()) + 1).index_put((tokens.rows,), -means)
        run.log("beta", self._beta(run))
        run.count("rows_regressed", counted.sum())

    def objective(self, tokens: Tokens, run: Run) -> Tensor:
        return (self._imbalance(tokens, run) + self._log_z[tokens.rows]) ** 2

    def state_dict(self) -> dict[int, list[Rollout]]:
        return dict(self._buffer)

    def load_state_dict(self, state: dict[int, list[Rollout]]) -> None:
        self._buffer = Buffer(self.max_buffer_tokens, self.buffer_size, state)

    def _imbalance(self, tokens: Tokens, run: Run) -> Tensor:
        assert tokens.ref_logps is not None
        rewards = masked_row_mean(tokens.advantages, tokens.mask)
        return imbalance(tokens.logps - tokens.ref_logps, rewards, tokens.mask, self._beta(run))

    def _beta(self, run: Run) -> float:
        if run.step + 1 >= (self.cut_over or self.slope_steps):
            return self.final_beta
        return self.initial_beta + (self.final_beta - self.initial_beta) * run.step / self.slope_steps
