"""Turns groups of rollouts into the forward and backward passes that train on them.

`BatchBuilder` runs once for each batch. It partitions the rollouts into updates and micro-batches, and adds the old and
reference log-probs. `PassPlanner` then decides, for each update, which rollouts each rank runs in each pass.
"""

import math
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch

from trl_ext.api.host import normalization_weights
from trl_ext.api.types import Group, Rollout, count_loss_tokens, flatten_groups, with_context
from trl_ext.backend.facade import Backend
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
from trl_ext.pipeline.batch import Batch, PerToken, Truncation, Updates, is_trainable, partition_batch, split_evenly
from trl_ext.pipeline.compatibility import ComparisonRequest
from trl_ext.pipeline.pipeline import Pipeline
from trl_ext.rollouts.services import Services
from trl_ext.training.loss import TrainingPass, build_model_inputs
from trl_ext.utils.packed import get_packed_field, pack_floats


class BatchBuilder:
    """Builds a `Batch` from groups that have their advantages. Every rank must call its methods."""

    def __init__(self, backend: Backend, services: Services, pipeline: Pipeline) -> None:
        self._backend, self._services, self._pipeline = backend, services, pipeline
        args = backend.args
        self.micro_steps_per_update = math.gcd(args.steps_per_generation, args.gradient_accumulation_steps)
        """The most consecutive micro-steps that always fall within both one batch and one optimiser step."""
        self.updates_per_iteration = args.steps_per_generation // self.micro_steps_per_update
        self.micro_steps_per_batch = args.steps_per_generation * args.num_iterations

    def build(self, groups: Sequence[Group], skips_dead_rows: bool, is_extra_step: bool = False) -> Batch:
        """Return the groups as a `Batch` that is ready to train on.

        Without plugins, the rollouts are partitioned and padded as TRL would do it, so that the gradient is TRL's.

        Args:
            skips_dead_rows: Whether the passes will leave out the rollouts that cannot affect the gradient. Those
                rollouts then need no log-probs.
            is_extra_step: Whether the batch is for a plugin's extra optimiser step, and so has a single update.
        """
        pipeline, services = self._pipeline, self._services
        groups = token_hooks.add_token_values(pipeline, groups)
        rollouts, group_indices = flatten_groups(groups)
        if pipeline.plugin_names:
            updates = self._partition(rollouts, group_indices, 1 if is_extra_step else self.updates_per_iteration)
            left_pads = [0] * len(rollouts)
        else:
            updates = self._partition_like_trl(rollouts)
            left_pads = self._left_pad_like_trl(rollouts)
        batch = Batch(
            rollouts=rollouts,
            groups=group_indices,
            updates=updates,
            weights=token_hooks.compute_batch_weights(pipeline, groups, services.logprobs_without_entropy),
            left_pads=left_pads,
            sampler_logps=self._collect_sampler_logps(rollouts),
            old_logps=[get_packed_field(rollout, "behaviour_logps") for rollout in rollouts],
            ref_logps=[None] * len(rollouts),
            sampled_entropy=services.log_probs.sampled_entropy(pipeline.sampled_groups),
            truncations=self._collect_truncations(rollouts),
        )
        fits_in_one_step = self._backend.args.gradient_accumulation_steps % self.micro_steps_per_batch == 0
        if is_extra_step or not fits_in_one_step:
            self.add_old_logps(batch, skips_dead_rows)
        self._add_ref_logps(batch, skips_dead_rows)
        return batch

    def add_old_logps(self, batch: Batch, skips_dead_rows: bool) -> None:
        """Fill in the missing old log-probs. They are needed only if the policy changes before the batch is used up."""
        truncations = batch.truncations or [Truncation()] * len(batch.rollouts)
        indices = [
            i
            for i in _find_trained_indices(batch, skips_dead_rows)
            if batch.old_logps[i] is None or (truncations[i].candidates and truncations[i].old_log_mass is None)
        ]
        inputs, candidates = _select_inputs(batch, indices), batch.get_candidates(indices)
        results = self._services.log_probs.compute_with_log_mass(inputs, candidates)
        for i, (logps, log_mass) in zip(indices, results, strict=True):
            batch.old_logps[i] = batch.old_logps[i] or logps
            truncations[i] = truncations[i]._replace(old_log_mass=log_mass)

    def _add_ref_logps(self, batch: Batch, skips_dead_rows: bool) -> None:
        """Fill in the reference log-probs of the trained rollouts, or of all if a `start_update` hook will see them."""
        pipeline = self._pipeline
        # A reference that is a copy of the policy may change, so `PassPlanner.refresh_ref_logps` handles that case.
        if not pipeline.uses_reference or pipeline.models.reference_key:
            return
        needs_all = bool(pipeline.plugins_with("start_update"))
        indices = range(len(batch.rollouts)) if needs_all else _find_trained_indices(batch, skips_dead_rows)
        inputs, candidates = _select_inputs(batch, indices), batch.get_candidates(indices)
        results = self._services.log_probs.compute_with_log_mass(inputs, candidates, reference=True)
        for i, (logps, log_mass) in zip(indices, results, strict=True):
            batch.ref_logps[i] = logps
            if batch.truncations:
                batch.truncations[i] = batch.truncations[i]._replace(ref_log_mass=log_mass)

    def _partition(self, rollouts: Sequence[Rollout], group_indices: Sequence[int], num_updates: int) -> Updates:
        """Shuffle the rollouts, and split them into updates and micro-batches.

        This is how TRL does it on one rank. But the result is the same on any number of ranks, and no rollout is lost
        if the sizes do not divide evenly.
        """
        indices = range(len(rollouts))
        if any(needs.whole_groups for needs in self._pipeline.registry.needs.values()):
            units = [list(members) for _, members in groupby(indices, lambda i: group_indices[i])]
        else:
            units = [[i] for i in indices]
        order = self._backend.ranks.broadcast(torch.randperm(len(units)).tolist())
        shuffled_units = [units[i] for i in order]
        lengths = [_length_for_sorting(rollout) for rollout in rollouts]
        return partition_batch(shuffled_units, lengths, num_updates, self._backend.args.per_device_train_batch_size)

    def _partition_like_trl(self, rollouts: Sequence[Rollout]) -> Updates:
        """Have TRL shuffle and split each rank's shard of the rollouts, and interleave the ranks' micro-batches."""
        ranks = self._backend.ranks
        indices = ranks.shard(range(len(rollouts)))
        lengths = [_length_for_sorting(rollouts[i]) for i in indices]
        local_micro_batches = self._backend.loop.split_like_trl(indices, lengths)
        by_micro_step = zip(*ranks.gather([local_micro_batches]), strict=True)
        micro_batches = [micro_batch for one_per_rank in by_micro_step for micro_batch in one_per_rank]
        return split_evenly(micro_batches, self.updates_per_iteration)

    def _left_pad_like_trl(self, rollouts: Sequence[Rollout]) -> list[int]:
        """Return the number of padding tokens that TRL would put before each prompt.

        TRL pads each rank's prompts to one length. That changes the output of a model with absolute positions.
        """
        multiple = self._backend.args.pad_to_multiple_of or 1
        left_pads = []
        for lengths in split_evenly([len(rollout.prompt_ids) for rollout in rollouts], self._backend.ranks.count):
            width = math.ceil(max(lengths) / multiple) * multiple
            left_pads += [width - length for length in lengths]
        return left_pads

    def _collect_sampler_logps(self, rollouts: Sequence[Rollout]) -> list[PerToken] | None:
        """Return the log-probs that vLLM or a `rollout_func` reported for each rollout.

        The result is None if no rollout has any, unless vLLM's importance sampling correction is on.
        """
        args = self._backend.args
        logps: list[PerToken] = [self._services.generator.trl_report(rollout).logps for rollout in rollouts]
        uses_correction = args.use_vllm and args.vllm_importance_sampling_correction
        return logps if uses_correction or any(logps) else None

    def _collect_truncations(self, rollouts: Sequence[Rollout]) -> list[Truncation] | None:
        """Return the candidate sets that vLLM reported. The model does not run on a fully masked completion."""
        get_report = self._services.generator.trl_report
        truncations = [get_report(r).truncation if count_loss_tokens(r) else Truncation() for r in rollouts]
        return truncations if any(truncation.candidates for truncation in truncations) else None


def _find_trained_indices(batch: Batch, skips_dead_rows: bool) -> list[int]:
    """Return the indices of the rollouts whose completions will go through a training pass."""
    return [
        i
        for i, rollout in enumerate(batch.rollouts)
        if count_loss_tokens(rollout) and (is_trainable(rollout) or not skips_dead_rows)
    ]


def _select_inputs(batch: Batch, indices: Sequence[int]) -> list[RolloutInput]:
    return [RolloutInput.from_rollout(batch.rollouts[i], batch.left_pads[i]) for i in indices]


def _length_for_sorting(rollout: Rollout) -> int:
    """Return the length by which TRL sorts a rollout. A fully masked completion counts as empty."""
    return len(rollout.completion_ids) if count_loss_tokens(rollout) else 0


class PassPlanner:
    """Plans the passes over one batch, and runs the auxiliary models that those passes depend on.

    Every rank must call its methods.
    """

    def __init__(
        self,
        backend: Backend,
        forward: ForwardRunner,
        auxiliary_models: AuxiliaryModels,
        pipeline: Pipeline,
        batch: Batch,
    ) -> None:
        self.batch = batch
        self._backend, self._forward, self._pipeline = backend, forward, pipeline
        self._auxiliary_models = auxiliary_models
        self._inputs = build_model_inputs(batch, backend.policy.has_aux_loss)
        lengths, args = [count_loss_tokens(rollout) for rollout in batch.rollouts], backend.args
        self._scales = normalization_weights(args.loss_type, lengths, batch.micro_batches, args.max_completion_length)
        self._ref_logps_versions: dict[int, int] = {}
        """By rollout index, the version of the reference model that computed the rollout's `ref_logps`."""

    def refresh_ref_logps(self, indices: Sequence[int]) -> None:
        """Recompute these rollouts' stale `ref_logps`, if the reference model is a snapshot or a moving average."""
        key = self._pipeline.models.reference_key
        if key is None or not self._pipeline.uses_reference:
            return
        version, rollouts = self._auxiliary_models.copies.versions[key], self.batch.rollouts
        stale = [i for i in indices if self._ref_logps_versions.get(i) != version and count_loss_tokens(rollouts[i])]
        with self._pipeline.metrics.timed(self._pipeline.models.owner(key)):
            results = self._auxiliary_models.compute_logps(key, [self._inputs[i] for i in stale])
            for i, logps in zip(stale, results, strict=True):
                self.batch.ref_logps[i], self._ref_logps_versions[i] = pack_floats(logps), version

    def plan_passes(self, micro_batches: list[list[int]]) -> list[TrainingPass]:
        """Return this rank's passes for the update that consists of these micro-batches."""
        plan = self._plan_all_ranks(micro_batches)
        local_passes, request = plan[self._backend.ranks.index], self._pipeline.models.comparison_request
        teacher_outputs = [None] * len(local_passes) if request is None else self._run_teacher(request, local_passes)
        metric_weights = self._compute_metric_weights(plan, micro_batches)
        return [
            TrainingPass(self.batch, self._inputs, indices, self._scales, metric_weight, teacher_output)
            for indices, metric_weight, teacher_output in zip(
                local_passes, metric_weights, teacher_outputs, strict=True
            )
        ]

    def _plan_all_ranks(self, micro_batches: list[list[int]]) -> PassPlan:
        """Return the rollouts' indices in each pass of each rank.

        Without fast paths, each micro-batch is one pass. With them, the update's rollouts are regrouped, but no pass
        needs more memory than `per_device_train_batch_size` padded rollouts.
        """
        paths, num_ranks = self._forward.paths, self._backend.ranks.count
        indices = flatten_micro_batches(micro_batches)
        if "dead_rows" in paths:
            indices = [i for i in indices if is_trainable(self.batch.rollouts[i])]
        inputs = [self._inputs[i] for i in indices]
        if paths.can_regroup and self._forward.can_pack(self._inputs):
            sizes = [count_padded_positions([self._inputs[i] for i in members]) for members in self.batch.micro_batches]
            plan = plan_packed_passes(inputs, max(sizes, default=0), num_ranks)
        elif "dead_rows" in paths:
            plan = plan_padded_passes(inputs, self._backend.args.per_device_train_batch_size, num_ranks)
        else:
            return plan_round_robin(micro_batches, num_ranks)
        # These plans index `inputs`, so convert them to indices in the batch.
        return [[sorted(indices[i] for i in members) for members in passes] for passes in plan]

    def _compute_metric_weights(self, plan: PassPlan, micro_batches: list[list[int]]) -> list[float]:
        """Return the weight of each pass in the update's metrics.

        If the passes are the micro-batches, they count equally, as in TRL. Otherwise a pass counts by its fraction of
        the update's tokens on all ranks, or of its rollouts under sequence-level importance sampling. The weights add
        up to less than 1 if zero-advantage rollouts were left out.
        """
        passes = [flatten_micro_batches(list(one_per_rank)) for one_per_rank in zip(*plan, strict=True)]
        if plan == plan_round_robin(micro_batches, self._backend.ranks.count):
            return [bool(indices) / len(passes) for indices in passes]
        by_rollout, rollouts = self._backend.args.importance_sampling_level == "sequence", self.batch.rollouts
        sizes = {i: 1 if by_rollout else count_loss_tokens(rollouts[i]) for i in flatten_micro_batches(micro_batches)}
        total = max(sum(sizes.values()), 1)
        return [sum(sizes[i] for i in indices) / total for indices in passes]

    def _run_teacher(self, request: ComparisonRequest, passes: list[list[int]]) -> list[TeacherOutput]:
        """Run the model that a plugin compares the policy with, and return its output for each pass.

        The model gets only the rollouts that the plugin's loss applies to. A rollout's `context_ids`, if it has any,
        replace its prompt.
        """
        applies_to_all = request.plugin in self._pipeline.plugins_with("extra_loss")
        targets: list[list[ComparisonTarget]] = [[] for _ in passes]
        for pass_targets, indices in zip(targets, passes, strict=True):
            for index_in_pass, i in enumerate(indices):
                rollout = self.batch.rollouts[i]
                if count_loss_tokens(rollout) and (applies_to_all or rollout.objective == request.plugin):
                    teacher_input = RolloutInput.from_rollout(with_context(rollout, rollout.context_ids))
                    positions = np.flatnonzero(get_packed_field(rollout, "mask").array)
                    pass_targets.append(ComparisonTarget(index_in_pass, teacher_input, positions))
        with self._pipeline.metrics.timed(request.plugin):
            runner = TeacherRunner(self._backend, self._forward, self._auxiliary_models)
            return runner.compute_teacher_outputs(request.key, targets, self._inputs)


def flatten_micro_batches(micro_batches: list[list[int]]) -> list[int]:
    """Return the rollout indices of all the micro-batches, sorted so that a group's rollouts are adjacent."""
    return sorted(i for micro_batch in micro_batches for i in micro_batch)
