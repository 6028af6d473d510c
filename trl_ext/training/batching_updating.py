"""Turns some rows of a batch into this rank's passes, with all that other models must have read beforehand."""

from collections.abc import Sequence

import numpy as np

from trl_ext.api.host_shares import normalization_weights
from trl_ext.api.types import count_loss_tokens, with_context
from trl_ext.backend.records import Backend
from trl_ext.fast.packing import RolloutInput
from trl_ext.fast.passes import (
    PassPlan,
    count_padded_positions,
    plan_packed_passes,
    plan_padded_passes,
    plan_round_robin,
)
from trl_ext.models.auxiliary_other_models import AuxiliaryModels
from trl_ext.models.distillation import ComparisonTarget, TeacherOutput, TeacherRunner
from trl_ext.models.forward import ForwardRunner
from trl_ext.pipeline.batch import Batch, is_trainable
from trl_ext.pipeline.compatibility_other_models import ComparisonRequest
from trl_ext.pipeline.pipeline import Pipeline
from trl_ext.training.loss import TrainingPass, build_model_inputs
from trl_ext.utils.packed import get_packed_field, pack_floats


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
