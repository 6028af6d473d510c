"""Feeds the training loop: builds a block when one is due, and hands out its passes."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import trl

from trl_ext.adapter import completions_log
from trl_ext.adapter.loss import Pass
from trl_ext.adapter.seams import sorts_by_length
from trl_ext.adapter.services import Services
from trl_ext.engine import checkpoint, token_hooks
from trl_ext.engine.block import Block, deal, flattened, passes_of_rank, regroup, split_evenly, token_scales
from trl_ext.engine.pipeline import Pipeline
from trl_ext.errors import PluginError
from trl_ext.fast.packing import Row
from trl_ext.patching import patched
from trl_ext.types import Group, Rollout


def _sorting_length(rollout: Rollout) -> int:
    """The length by which TRL orders a row. A wholly masked completion has none."""
    return len(rollout.completion_ids) if any(rollout.mask) else 0


class Driver:
    """TRL's `_step`, which counts micro-steps, is the position: a block lasts for a fixed number of them."""

    def __init__(self, trainer: Any, pipeline: Pipeline, services: Services) -> None:
        self._trainer, self._pipeline, self._services = trainer, pipeline, services
        self._ranks, args = services.ranks, trainer.args
        self._segment_steps = math.gcd(args.steps_per_generation, args.gradient_accumulation_steps)
        self._segments: int = args.steps_per_generation // self._segment_steps
        self.block_steps: int = args.steps_per_generation * args.num_iterations
        self._block: Block | None = None
        self._scales: list[float] = []
        self._applied: list[tuple[list[int], torch.Tensor]] = []
        self.groups: list[Group] = []
        """Those of the current block, unless it came from a checkpoint."""

    def passes(self, loader_batch: Sequence[Mapping[str, Any]]) -> list[Pass]:
        """This rank's work for the current micro-step. All of a segment's work falls on its last micro-step."""
        args, position = self._trainer.args, self._trainer._step % self.block_steps
        if position == 0 or self._block is None:
            self._use(self._build(loader_batch))
        assert self._block is not None
        if (position + 1) % self._segment_steps:
            return []
        block, paths = self._block, self._trainer.fast_paths
        iteration, segment = divmod(position // self._segment_steps, self._segments)
        passes = block.segments[segment]
        self._pipeline.iteration, self._pipeline.update = iteration, position // self._segment_steps + 1
        self._start_update(block, sorted(i for batch in passes for i in batch))
        live = sorted(i for batch in passes for i in batch if self._is_trained(block, i))  # a group's rows are adjacent
        if len(live) < sum(map(len, passes)) or ("shared_prompt" in paths and paths.can_regroup):
            passes = regroup(live, args.per_device_train_batch_size, self._ranks.count)
        return [
            Pass(block, rows, self._scales, not passes, [] if iteration else self._applied)
            for rows in passes_of_rank(passes, self._ranks.index, self._ranks.count)
        ]

    @property
    def sampled_entropy(self) -> float | None:
        return None if self._block is None else self._block.sampled_entropy

    @property
    def all_rows_seen(self) -> bool:
        """Whether every row of the block has had its first pass."""
        return not 0 < self._trainer._step % self.block_steps < self._trainer.args.steps_per_generation

    def token_weights(self) -> list[Sequence[float] | None]:
        """Each row's, in its first pass on any rank. None for a row that had no pass."""
        assert self._block is not None
        own = [pair for rows, weights in self._applied for pair in zip(rows, weights.tolist(), strict=True)]
        seen = dict(self._ranks.gather(own))
        return [seen[i][: len(r.completion_ids)] if i in seen else None for i, r in enumerate(self._block.rollouts)]

    def position(self) -> dict[str, Any]:
        """Where training stands, with the block if later steps use it again. Any number of ranks can resume from it."""
        in_use = self._block is not None and self._trainer._step % self.block_steps
        segments = self._trainer._step // self._segment_steps
        return {"segments": segments, "shape": self._shape(), "block": vars(self._block) if in_use else None}

    def restore(self, folder: Path | None, step: int) -> None:
        """Go to a checkpoint of that step, or to the start."""
        pipeline = self._pipeline
        pipeline.rewind()
        position = checkpoint.load(folder, pipeline) if folder else None
        self._resume(step, position)
        if folder and position is None:
            if pipeline.plugins:
                pipeline.warn(f"{folder} holds no state of plugins, so they start afresh.")
            pipeline.batches = self._trainer._step // self.block_steps
            for _ in range(pipeline.batches if pipeline.size else 0):
                pipeline.cursor.take(pipeline.batch_prompts)

    def _resume(self, global_step: int, position: dict[str, Any] | None) -> None:
        self._block, self.groups = None, []
        if position is None or position["shape"] != self._shape():
            self._trainer._step = global_step * self._trainer.args.gradient_accumulation_steps
            return
        self._trainer._step = position["segments"] * self._segment_steps  # an epoch's last step may have been short
        if position["block"] is not None:
            self._use(Block(**position["block"]))

    def _start_update(self, block: Block, rows: list[int]) -> None:
        pipeline, services = self._pipeline, self._services
        owners = pipeline.hooks.owners("start_update")
        if not owners or not rows:
            return
        with pipeline.ledger.timed(owners[0]):
            if self._trainer.state.global_step != pipeline.step:
                services.policy_moved()
            rollouts = [block.rollouts[i] for i in rows]
            current = services.policy_logprobs([Row(r.prompt_ids, r.completion_ids) for r in rollouts])
            groups = [block.groups[i] for i in rows]
            old, ref = ([logps[i] for i in rows] for logps in (block.old_logps, block.ref_logps))
            tokens = token_hooks.as_tokens(rollouts, groups, current, old, services.device)
            ref_logps = token_hooks.padded_or(ref, tokens.logps, tokens.mask) if pipeline.uses_reference else None
            tokens = replace(tokens, rows=torch.tensor(rows, device=services.device), ref_logps=ref_logps)
        for name in owners:
            pipeline.call(name, "start_update", lambda _: None, tokens=tokens)

    def _use(self, block: Block) -> None:
        args, lengths = self._trainer.args, [sum(rollout.mask) for rollout in block.rollouts]
        micro_batches = [batch for batches in block.segments for batch in batches]
        self._block = block
        self._scales = token_scales(args.loss_type, lengths, micro_batches, args.max_completion_length)

    def _is_trained(self, block: Block, index: int) -> bool:
        return "dead_rows" not in self._trainer.fast_paths or block.is_live(index)

    def _shape(self) -> tuple[int, int, bool]:
        return self._segments, self._trainer.args.num_iterations, self._pipeline.uses_reference

    def _build(self, loader_batch: Sequence[Mapping[str, Any]]) -> Block:
        trainer, pipeline, services = self._trainer, self._pipeline, self._services
        services.start_batch(pipeline.batches)
        streamed = None
        if pipeline.size is None:
            streamed = self._ranks.gather(list(loader_batch))[:: trainer.num_generations]
        state = trainer.state
        groups = pipeline.next_batch(state.global_step, state.global_step / max(state.max_steps, 1), streamed)
        rollouts, indices = flattened(groups)
        self.groups, self._applied = groups, []
        services.count_injected(rollouts, state.global_step)
        sampled = [services.sampled(rollout) for rollout in rollouts]
        corrects = trainer.use_vllm and trainer.args.vllm_importance_sampling_correction
        block = Block(
            rollouts=rollouts,
            groups=indices,
            segments=self._deal(rollouts, indices) if pipeline.plugins else self._deal_as_trl(rollouts),
            weights=token_hooks.batch_weights(pipeline, groups),
            left_pads=[0] * len(rollouts) if pipeline.plugins else self._pads_as_trl(rollouts),
            sampler_logps=[row.logps for row in sampled] if corrects or any(row.logps for row in sampled) else None,
            old_logps=[rollout.behaviour_logps for rollout in rollouts],
            ref_logps=[None] * len(rollouts),
        )
        if pipeline.plugins:
            self._check_ranks_agree(groups)
            completions_log.write(trainer, groups, [row.log_columns for row in sampled])
        self._add_logprobs(block)
        block.sampled_entropy = services.sampled_entropy(pipeline.drawn)
        pipeline.end_step(groups)
        return block

    def _add_logprobs(self, block: Block) -> None:
        """Old and reference log-probs, for just the rows that will use them."""
        args, services = self._trainer.args, self._services
        every = {i: Row(r.prompt_ids, r.completion_ids, block.left_pads[i]) for i, r in enumerate(block.rollouts)}
        rows = {i: row for i, row in every.items() if self._is_trained(block, i)}
        if args.gradient_accumulation_steps % self.block_steps:  # the policy will move while the block is in use
            wanted = [i for i in rows if block.old_logps[i] is None]
            for i, result in zip(wanted, services.policy_logprobs([rows[i] for i in wanted]), strict=True):
                block.old_logps[i] = result.logps
        if self._pipeline.uses_reference:
            rows = every if self._pipeline.hooks.owners("start_update") else rows  # which sees skipped rows too
            for i, result in zip(rows, services.reference_logprobs(list(rows.values())), strict=True):
                block.ref_logps[i] = result.logps

    def _deal(self, rollouts: Sequence[Rollout], groups: Sequence[int]) -> list[list[list[int]]]:
        """As TRL would on one rank, but for any number of rows, and alike on any number of ranks."""
        units = [[row] for row in range(len(rollouts))]
        if any(needs.whole_groups for needs in self._pipeline.needs.values()):
            units = [list(rows) for _, rows in groupby(range(len(rollouts)), groups.__getitem__)]
        order = [units[i] for i in self._ranks.first(torch.randperm(len(units)).tolist())]
        lengths = [_sorting_length(r) if sorts_by_length() else 0 for r in rollouts]
        return deal(order, lengths, self._segments, self._trainer.args.per_device_train_batch_size)

    def _deal_as_trl(self, rollouts: Sequence[Rollout]) -> list[list[list[int]]]:
        """Let TRL shuffle and split a batch of row numbers, so that without plugins the update is TRL's own."""
        trainer = self._trainer
        rows = self._ranks.shard(range(len(rollouts)))
        lengths = torch.tensor([_sorting_length(rollouts[i]) for i in rows])
        mask = torch.arange(max(int(lengths.max()), 1)) < lengths[:, None]
        batch = {"rows": torch.tensor(rows), "completion_ids": mask, "completion_mask": mask}
        start = trainer._step - trainer._step % self.block_steps
        with patched(trainer, _generate_and_score_completions=lambda _: batch, _step=start, _buffered_inputs=[]):
            trl.GRPOTrainer._prepare_inputs(trainer, batch)
            by_rank = self._ranks.gather([[part["rows"].tolist() for part in trainer._buffered_inputs]])
        return split_evenly([part for step in zip(*by_rank, strict=True) for part in step], self._segments)

    def _pads_as_trl(self, rollouts: Sequence[Rollout]) -> list[int]:
        """TRL pads each rank's prompts on the left, which a model with absolute positions can tell."""
        pads = []
        for lengths in split_evenly([len(rollout.prompt_ids) for rollout in rollouts], self._ranks.count):
            width = max(lengths) + -max(lengths) % (self._trainer.pad_to_multiple_of or 1)
            pads += [width - length for length in lengths]
        return pads

    def _check_ranks_agree(self, groups: Sequence[Group]) -> None:
        if self._ranks.count == 1:
            return
        rows = [
            (group.prompt_id, hash(r.prompt_ids + r.completion_ids), hash(r.mask), hash(r.advantage), r.objective)
            for group in groups
            for r in group.rollouts
        ]
        if len(set(self._ranks.gather([zlib.crc32(repr(rows).encode())]))) > 1:
            raise PluginError(
                f"At step {self._pipeline.step} the ranks built different batches. "
                f"One of {list(self._pipeline.plugins)} depends on its process: "
                "it must take randomness from run.rng, and call the outside through run.once."
            )
