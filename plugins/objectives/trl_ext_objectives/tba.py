"""TBA: the trajectory-balance loss, which is valid for samples from any policy, and its replay buffer."""

from collections.abc import Iterator
from itertools import cycle
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PrivateAttr
from torch import Tensor

from trl_ext import Buffer, BufferSize, EarlierRuns, Group, Needs, Plugin, Rollout, Run, Tokens, UsageError
from trl_ext.kernels import masked_row_mean


def imbalance(log_ratios: Tensor, rewards: Tensor, mask: Tensor, beta: float) -> Tensor:
    """Return Σ_t log(π / π_ref) − r / β for each rollout. The group mean of this imbalance is −log Z."""
    return torch.where(mask, log_ratios, 0.0).sum(dim=1) - rewards / beta


def log_partition(imbalances: Tensor, groups: Tensor, counts: Tensor, fallback: Tensor) -> Tensor:
    """Return log Z = mean_j (r_j / β − Σ_t log(π / π_ref)) for each rollout.

    j ranges over the rollouts of its group for which `counts` is True. A rollout gets its `fallback` if it does not
    count, or is the only one in its group that does.
    """
    same_group = groups[:, None] == groups
    both_count = counts[:, None] & counts
    peers = same_group & both_count
    group_means = masked_row_mean(imbalances.expand_as(peers), peers)
    return torch.where(peers.sum(dim=1) > 1, -group_means, fallback)


def _centred(group: Group) -> list[float]:
    """Return each reward minus the group's mean."""
    mean = fmean(group.total_rewards)
    return [0.0 if group.flat else reward - mean for reward in group.total_rewards]


def _key(row: Rollout) -> tuple[object, ...]:
    """Return a key that identifies a rollout across hooks. `Rollout.id` is None on rollouts built by hand."""
    return row.prompt_ids, row.completion_ids, row.origin


class Tba(Plugin):
    """Fits the policy to the reference tilted by exp(r / β), on fresh groups and on some from a buffer."""

    paper = "TBA, arXiv 2503.18929"
    sourcing = "authors' code; matches their outputs"
    departures = (
        "Generation is not asynchronous: a stored group replaces one that was just sampled.",
        "`beta_per_step` and `without_repeats` are off by default. The recipe sets them.",
    )
    state_version = 2

    initial_beta: float = Field(0.012, gt=0)
    """β at the start. The loss grows as 1 / β², so keep max_grad_norm on."""
    final_beta: float = Field(0.004, gt=0)
    """β at the end of its linear schedule."""
    slope_steps: int = Field(500, ge=1)
    """U: the length of that schedule, in optimiser steps."""
    cut_over: int | None = Field(None, ge=1)
    """U_stop: the step at which β jumps to final_beta. The default is slope_steps."""
    beta_per_step: bool = False
    """Whether β is updated at each optimiser step instead of each generation batch."""
    recent_share: float = Field(0.95, ge=0, le=1)
    """m: the probability of training on a newly sampled group instead of a stored one. At 1 there is no buffer."""
    without_repeats: bool = False
    """Whether to replay every stored prompt before repeating any. Otherwise, only a batch avoids repeats."""
    reward_priority: float = Field(0.0, ge=0)
    """η: stored rollouts are sampled in proportion to exp(η · r)."""
    group_size: int | None = Field(None, ge=2)
    """K: how many rollouts of a group are trained on. The default is num_generations."""
    buffer_size: int = Field(100, ge=2)
    """How many distinct rollouts are kept for each prompt. The oldest are evicted first."""
    max_buffer_tokens: BufferSize = 20_000_000
    earlier_runs: EarlierRuns = ()

    _buffer: Buffer = PrivateAttr()
    _replayed: set[int] = PrivateAttr()
    """With `without_repeats`, the stored prompts that have already been replayed in this cycle."""
    _log_z: Tensor = PrivateAttr()
    """log Z for each rollout of the current update, by its index in the generation batch."""
    _estimated: set[tuple[object, ...]] = PrivateAttr()
    """The keys of the batch's rollouts whose advantage was computed from their reward."""

    def setup(self, run: Run) -> Needs:
        if self.cut_over and self.cut_over > self.slope_steps:
            raise UsageError("β would go past final_beta. Lower cut_over to slope_steps at most.")
        if self.initial_beta != self.final_beta:
            option = "cut_over" if self.cut_over else "slope_steps"
            run.warn_if_shorter(
                self.cut_over or self.slope_steps, "steps", f"β never reaches final_beta. Lower {option}."
            )
        self.load_state_dict({"buffer": {}, "replayed": set()}, self.state_version)
        has_buffer = self.recent_share < 1
        if self.earlier_runs and not has_buffer:
            raise UsageError("no rollout from earlier_runs would be trained on. Lower recent_share below 1.")
        edits_groups = has_buffer or self.group_size is not None

        conflicts = {
            "masks tokens": "trajectory balance needs all of a rollout's tokens, and {other} masks some. Remove one.",
            "rewards spans": "trajectory balance needs one reward per rollout, and {other} rewards spans. Remove one.",
        }
        if has_buffer:
            conflicts["keep_group"] = "{other} would sample a replacement for each stored group. Set `recent_share: 1`."
        unused_hooks = []
        if not self.earlier_runs:
            unused_hooks.append("filter_prompts")
        if not edits_groups:
            unused_hooks.append("edit_groups")
        if not has_buffer:
            unused_hooks.append("end_step")
        return Needs(
            indexed_data=has_buffer,
            reference=True,
            all_rows=True,
            token_scope="row",
            whole_groups=True,
            traits=("acts on first attempts",),
            conflicts=conflicts,
            before=("edit_groups",) if edits_groups else (),
            unused_hooks=tuple(unused_hooks),
            cost="a forward pass of the reference model, and one of the policy before each update",
        )

    def filter_prompts(self, candidates: NDArray[np.int64], run: Run) -> NDArray[np.int64]:
        self._buffer.fill_from(self.earlier_runs, run)
        return candidates

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        size = self.group_size or run.args.num_generations
        stored_prompts = self._in_turns(run) if self.without_repeats else cycle(run.rng.permutation(list(self._buffer)))
        for i, group in enumerate(groups):
            if self._buffer and run.rng.random() >= self.recent_share:
                groups[i] = self._stored_group(int(next(stored_prompts)), size, run)
                run.count("groups_replayed", 1)
            elif size < len(group.rollouts):
                kept = sorted(run.rng.permutation(len(group.rollouts))[:size])
                groups[i] = group.with_rollouts([group.rollouts[j] for j in kept])
        return groups

    def estimate_advantages(self, groups: list[Group]) -> list[list[float]]:
        """Centre the rewards. This only shifts log Z, and keeps r / β small enough for float32."""
        self._estimated = {_key(row) for group in groups for row in group.rollouts}
        return [_centred(group) for group in groups]

    def shape_advantages(self, groups: list[Group], run: Run) -> list[Group]:
        """Mark the rollouts whose advantage was preset. That value is not a reward, so log Z must exclude it."""
        marked = []
        for group in groups:
            rows = [
                row.replace(meta={**row.meta, "preset": _key(row) not in self._estimated}) for row in group.rollouts
            ]
            marked.append(group.with_rollouts(rows))
        return run.rebalanced(marked, gain=2 / self._beta(run))

    def end_step(self, drawn: list[Group], run: Run) -> None:
        for group in drawn:
            stored = self._buffer.remove(group.prompt_id)
            scored = [row for row in group.rollouts if row.reward is not None]
            newest = {_key(row): row for row in stored + scored}  # removes duplicates
            self._buffer.add(group.prompt_id, sorted(newest.values(), key=lambda row: row.step))
        self._buffer.report(run)

    def start_update(self, tokens: Tokens, run: Run) -> None:
        """Estimate log Z with the current policy, before the groups are split into micro-batches."""
        beta = self._beta(run)
        has_objective = tokens.mask.new_tensor([bool(row.objective) for row in tokens.rollouts])
        is_preset = tokens.mask.new_tensor([row.meta.get("preset", False) for row in tokens.rollouts])
        is_regressed = tokens.mask.any(dim=1) & has_objective

        imbalances = self._imbalance(tokens, run)
        # A lone rollout has no log Z. It keeps any advantage that another plugin gave it, as in REINFORCE.
        alone = -(imbalances + masked_row_mean(tokens.advantages, tokens.mask) / beta)
        log_z = log_partition(imbalances, tokens.groups, is_regressed & ~is_preset, fallback=alone)
        self._log_z = log_z.new_zeros(int(tokens.rows.max()) + 1).index_put((tokens.rows,), log_z)
        run.log("beta", beta)
        run.count("rows_regressed", is_regressed.sum())

    def objective(self, tokens: Tokens, run: Run) -> Tensor:
        """Return δ² for each rollout, where δ = log Z + Σ_t log(π / π_ref) − r / β."""
        return (self._imbalance(tokens, run) + self._log_z[tokens.rows]) ** 2

    def state_dict(self) -> dict[str, Any]:
        return {"buffer": dict(self._buffer), "replayed": self._replayed}

    def load_state_dict(self, state: dict[Any, Any], version: int) -> None:
        if version == 1:
            state = {"buffer": state, "replayed": set()}
        self._buffer = Buffer(self.max_buffer_tokens, self.buffer_size, state["buffer"])
        self._replayed = state["replayed"]

    def _in_turns(self, run: Run) -> Iterator[int]:
        """Yield stored prompts in random order, without repeating any until all have been replayed."""
        while True:
            for prompt_id in run.rng.permutation(sorted(self._buffer.keys() - self._replayed)).tolist():
                self._replayed.add(prompt_id)
                yield prompt_id
            self._replayed = set()

    def _stored_group(self, prompt_id: int, size: int, run: Run) -> Group:
        """Sample a group from a prompt's stored rollouts, in proportion to exp(η · r)."""
        rows = self._buffer[prompt_id]
        scores = self.reward_priority * np.array([row.reward for row in rows])
        odds = np.exp(np.maximum(scores - scores.max(), -700))  # none may round to 0
        chosen = run.rng.choice(len(rows), size, replace=len(rows) < size, p=odds / odds.sum())
        return run.group(prompt_id, [rows[j].replace(origin=run.name) for j in chosen])

    def _imbalance(self, tokens: Tokens, run: Run) -> Tensor:
        """Return each rollout's `imbalance`. r is the centred reward, which is stored as the advantage."""
        assert tokens.ref_logps is not None
        rewards = masked_row_mean(tokens.advantages, tokens.mask)
        return imbalance(tokens.logps - tokens.ref_logps, rewards, tokens.mask, self._beta(run))

    def _beta(self, run: Run) -> float:
        """Return β = β₀ + (β_end − β₀) · (u − 1) / U at optimiser step u, counted from 1, or β_end from U_stop on."""
        step = run.current_step if self.beta_per_step else run.step
        if step + 1 >= (self.cut_over or self.slope_steps):
            return self.final_beta
        return self.initial_beta + (self.final_beta - self.initial_beta) * step / self.slope_steps
