"""Lays a batch's rows out for training: deals them into micro-batches, and adds the log-probs that they will need."""

import math
from collections.abc import Sequence
from itertools import groupby

import torch

from trl_ext.api.types import Group, Rollout, count_loss_tokens, flatten_groups
from trl_ext.backend.records import Backend
from trl_ext.fast.packing import RolloutInput
from trl_ext.pipeline import token_hooks
from trl_ext.pipeline.batch import Batch, PerToken, Updates, is_trainable, partition_batch, split_evenly
from trl_ext.pipeline.pipeline import Pipeline
from trl_ext.rollouts.services import Services
from trl_ext.utils.packed import get_packed_field


class BatchBuilder:
    """Turns groups into a `Batch`. Its attributes say how the trainer's micro-steps for one batch are spent."""

    def __init__(self, backend: Backend, services: Services, pipeline: Pipeline) -> None:
        self._backend, self._services, self._pipeline = backend, services, pipeline
        args = backend.args
        self.micro_steps_per_update = math.gcd(args.steps_per_generation, args.gradient_accumulation_steps)
        """The micro-steps of one update: the most that always share both a batch and an optimiser step."""
        self.updates_per_iteration = args.steps_per_generation // self.micro_steps_per_update
        """The updates that one iteration over a batch takes."""
        self.micro_steps_per_batch = args.steps_per_generation * args.num_iterations
        """The micro-steps for which one batch is in use."""

    def build(self, groups: Sequence[Group], skips_dead_rows: bool, is_further_step: bool = False) -> Batch:
        """The groups as a `Batch` that is ready to train on. That of a further step has one update.

        Without plugins the rows are dealt and padded as the trainer would, so that the gradient is its own.
        """
        groups = token_hooks.add_token_values(self._pipeline, groups)
        rollouts, group_indices = flatten_groups(groups)
        has_plugins = bool(self._pipeline.plugin_names)
        updates = 1 if is_further_step else self.updates_per_iteration
        batch = Batch(
            rollouts=rollouts,
            groups=group_indices,
            updates=self._deal(rollouts, group_indices, updates) if has_plugins else self._deal_as_trainer(rollouts),
            weights=token_hooks.compute_batch_weights(self._pipeline, groups, self._services.logprobs_without_entropy),
            left_pads=[0] * len(rollouts) if has_plugins else self._pad_as_trainer(rollouts),
            sampler_logps=self._sampler_logps(rollouts),
            old_logps=[get_packed_field(rollout, "behaviour_logps") for rollout in rollouts],
            ref_logps=[None] * len(rollouts),
            sampled_entropy=self._services.log_probs.sampled_entropy(self._pipeline.sampled_groups),
        )
        within_one_step = self._backend.args.gradient_accumulation_steps % self.micro_steps_per_batch == 0
        if is_further_step or not within_one_step:
            self.add_old_logps(batch, skips_dead_rows)
        self._add_ref_logps(batch, _trained(batch, skips_dead_rows))
        return batch

    def _deal(self, rollouts: Sequence[Rollout], group_indices: Sequence[int], updates: int) -> Updates:
        """Shuffle and split the rows as the trainer would on one rank, but alike on any number, and losing none."""
        rows = range(len(rollouts))
        if any(needs.whole_groups for needs in self._pipeline.registry.needs.values()):
            units = [list(members) for _, members in groupby(rows, lambda row: group_indices[row])]
        else:
            units = [[row] for row in rows]
        order = self._backend.ranks.broadcast(torch.randperm(len(units)).tolist())
        lengths = [_trained_length(rollout) if self._backend.loop.sorts_by_length else 0 for rollout in rollouts]
        return partition_batch(
            [units[i] for i in order], lengths, updates, self._backend.args.per_device_train_batch_size
        )

    def _deal_as_trainer(self, rollouts: Sequence[Rollout]) -> Updates:
        """Have the trainer shuffle and split each rank's own rows, and join the ranks' micro-batches in turn."""
        ranks = self._backend.ranks
        rows = ranks.shard(range(len(rollouts)))
        own = self._backend.loop.split_like_trl(rows, [_trained_length(rollouts[i]) for i in rows])
        by_micro_step = zip(*ranks.gather([own]), strict=True)
        micro_batches = [micro_batch for of_all_ranks in by_micro_step for micro_batch in of_all_ranks]
        return split_evenly(micro_batches, self.updates_per_iteration)

    def _pad_as_trainer(self, rollouts: Sequence[Rollout]) -> list[int]:
        """Each row's left padding. TRL pads each rank's prompts, which a model with absolute positions can tell."""
        multiple = self._backend.args.pad_to_multiple_of or 1
        pads = []
        for lengths in split_evenly([len(rollout.prompt_ids) for rollout in rollouts], self._backend.ranks.count):
            width = math.ceil(max(lengths) / multiple) * multiple
            pads += [width - length for length in lengths]
        return pads

    def _sampler_logps(self, rollouts: Sequence[Rollout]) -> list[PerToken] | None:
        """The log-probs that vLLM or a `rollout_func` reported for each row. None if the loss has no use for any."""
        args = self._backend.args
        logps: list[PerToken] = [self._services.generator.trl_report(rollout).logps for rollout in rollouts]
        is_corrected = args.use_vllm and args.vllm_importance_sampling_correction
        return logps if is_corrected or any(logps) else None

    def add_old_logps(self, batch: Batch, skips_dead_rows: bool) -> None:
        """Fill in the old log-probs, which are needed only if the policy will move before the batch is used up."""
        wanted = [i for i in _trained(batch, skips_dead_rows) if batch.old_logps[i] is None]
        for i, result in zip(wanted, self._services.log_probs.compute_policy(_rows(batch, wanted)), strict=True):
            batch.old_logps[i] = get_packed_field(result, "logps")

    def _add_ref_logps(self, batch: Batch, trained: Sequence[int]) -> None:
        """Fill in the reference log-probs: of the trained rows, or of all if a `start_update` hook will see them."""
        if not self._pipeline.uses_reference or self._pipeline.models.reference_key:  # a snapshot reads at each update
            return
        sees_every_row = bool(self._pipeline.plugins_with("start_update"))
        wanted = range(len(batch.rollouts)) if sees_every_row else trained
        for i, result in zip(wanted, self._services.log_probs.compute_reference(_rows(batch, wanted)), strict=True):
            batch.ref_logps[i] = get_packed_field(result, "logps")


def _trained(batch: Batch, skips_dead_rows: bool) -> list[int]:
    return [
        i
        for i, row in enumerate(batch.rollouts)
        if count_loss_tokens(row) and (is_trainable(row) or not skips_dead_rows)
    ]


def _rows(batch: Batch, indices: Sequence[int]) -> list[RolloutInput]:
    return [RolloutInput.from_rollout(batch.rollouts[i], batch.left_pads[i]) for i in indices]


def _trained_length(rollout: Rollout) -> int:
    """The length by which TRL orders a row. A wholly masked completion has none."""
    return len(rollout.completion_ids) if count_loss_tokens(rollout) else 0
