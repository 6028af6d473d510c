"""Lays a batch's rows out for training: deals them into micro-batches, and adds the log-probs that they will need.

Turns some rows of a batch into this rank's passes, with all that other models must have read beforehand.
"""

import math
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch

from trl_ext.api.host import normalization_weights
from trl_ext.api.types import Group, Rollout, count_loss_tokens, flatten_groups, with_context
from trl_ext.backend.records import Backend
from trl_ext.fast.packing import (
    PassPlan,
    RolloutInput,
    count_padded_positions,
    plan_packed_passes,
    plan_padded_passes,
    plan_round_robin,
)
from trl_ext.models.auxiliary import AuxiliaryModels
from trl_ext.models.distillation import ComparisonTarget, TeacherOutput, TeacherRunner
from trl_ext.models.forward import ForwardRunner
from trl_ext.pipeline import token_hooks
from trl_ext.pipeline.batch import Batch, PerToken, Updates, is_trainable, partition_batch, split_evenly
from trl_ext.pipeline.compatibility import ComparisonRequest
from trl_ext.pipeline.pipeline import Pipeline
from trl_ext.rollouts.services import Services
from trl_ext.training.loss import TrainingPass, build_model_inputs
from trl_ext.utils.packed import get_packed_field, pack_floats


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


class PassPlanner:
    """One batch, for as long as it is trained on."""

    def __init__(
        self, backend: Backend, forward: ForwardRunner, others: AuxiliaryModels, pipeline: Pipeline, batch: Batch
    ) -> None:
        self._backend, self._forward, self._others, self._pipeline = backend, forward, others, pipeline
        self.batch = batch
        self.inputs = build_model_inputs(batch, backend.policy.has_aux_loss)
        lengths, args = [count_loss_tokens(rollout) for rollout in batch.rollouts], backend.args
        self._scales = normalization_weights(args.loss_type, lengths, batch.micro_batches, args.max_completion_length)
        self._reference_read_at: dict[int, int] = {}
        """For a row, how often the reference had moved when it last read the row."""

    def refresh_ref_logps(self, rows: Sequence[int]) -> None:
        """If a snapshot stands in for the reference model, bring these rows' `ref_logps` up to date with it."""
        key = self._pipeline.models.reference_key
        if key is None or not self._pipeline.uses_reference:
            return
        moves = self._others.copies.versions[key]
        stale = [
            i for i in rows if self._reference_read_at.get(i) != moves and count_loss_tokens(self.batch.rollouts[i])
        ]
        with self._pipeline.metrics.timed(self._pipeline.models.owner(key)):
            for i, logps in zip(stale, self._others.compute_logps(key, [self.inputs[i] for i in stale]), strict=True):
                self.batch.ref_logps[i], self._reference_read_at[i] = pack_floats(logps), moves

    def plan_passes(self, micro_batches: list[list[int]]) -> list[TrainingPass]:
        """This rank's passes for the update that holds these micro-batches."""
        plan = self._plan(micro_batches)
        own, compared = plan[self._backend.ranks.index], self._pipeline.models.comparison_request
        counterparts = [None] * len(own) if compared is None else self._counterparts(compared, own)
        return [
            TrainingPass(self.batch, self.inputs, members, self._scales, share, counterpart)
            for members, share, counterpart in zip(own, self._shares(plan, micro_batches), counterparts, strict=True)
        ]

    def _shares(self, plan: PassPlan, micro_batches: list[list[int]]) -> list[float]:
        """Each pass's share of the update's tokens, or of its rows where the importance ratio is one for each row.

        Dead rows that were left out make the shares add up to less than 1. TRL's own micro-batches count equally.
        """
        passes = [flatten_micro_batches(list(of_all_ranks)) for of_all_ranks in zip(*plan, strict=True)]
        if plan == plan_round_robin(micro_batches, self._backend.ranks.count):
            return [bool(rows) / len(passes) for rows in passes]
        by_row = self._backend.args.importance_sampling_level == "sequence"
        sizes = {
            i: 1 if by_row else count_loss_tokens(self.batch.rollouts[i]) for i in flatten_micro_batches(micro_batches)
        }
        total = max(sum(sizes.values()), 1)
        return [sum(sizes[i] for i in rows) / total for rows in passes]

    def _plan(self, micro_batches: list[list[int]]) -> PassPlan:
        """Every rank's passes for an update. None needs more memory than the batch's largest padded micro-batch."""
        paths, ranks, rows = self._forward.paths, self._backend.ranks.count, flatten_micro_batches(micro_batches)
        if "dead_rows" in paths:
            rows = [i for i in rows if is_trainable(self.batch.rollouts[i])]
        trained = [self.inputs[i] for i in rows]
        if paths.can_regroup and self._forward.can_pack(self.inputs):
            sizes = [count_padded_positions([self.inputs[i] for i in members]) for members in self.batch.micro_batches]
            plan = plan_packed_passes(trained, max(sizes, default=0), ranks)
        elif "dead_rows" in paths:
            plan = plan_padded_passes(trained, self._backend.args.per_device_train_batch_size, ranks)
        else:
            return plan_round_robin(micro_batches, ranks)
        return [[sorted(rows[i] for i in members) for members in passes] for passes in plan]

    def _counterparts(self, compared: ComparisonRequest, passes: list[list[int]]) -> list[TeacherOutput]:
        """The other model on the rows that the plugin's loss reaches, each under its context."""
        reaches_all = compared.plugin in self._pipeline.plugins_with("extra_loss")
        wanted: list[list[ComparisonTarget]] = [[] for _ in passes]
        for of_pass, members in zip(wanted, passes, strict=True):
            for place, i in enumerate(members):
                rollout = self.batch.rollouts[i]
                if count_loss_tokens(rollout) and (reaches_all or rollout.objective == compared.plugin):
                    row = RolloutInput.from_rollout(with_context(rollout, rollout.context_ids))
                    of_pass.append(
                        ComparisonTarget(place, row, np.flatnonzero(get_packed_field(rollout, "mask").array))
                    )
        with self._pipeline.metrics.timed(compared.plugin):
            return TeacherRunner(self._backend, self._forward, self._others).compute_teacher_outputs(
                compared.key, wanted, self.inputs
            )


def flatten_micro_batches(micro_batches: list[list[int]]) -> list[int]:
    """In order, so that a group's rows are adjacent."""
    return sorted(i for micro_batch in micro_batches for i in micro_batch)
