"""Turns some rows of a batch into this rank's passes, with all that other models must have read beforehand."""

from collections.abc import Sequence

import numpy as np

from trl_ext.adapter.comparing import Comparing, Counterpart, Wanted
from trl_ext.adapter.forward import Forward
from trl_ext.adapter.loss import Pass, model_inputs
from trl_ext.adapter.other_models import OtherModels
from trl_ext.adapter.protocol import Backend
from trl_ext.engine.batch import Batch, is_live
from trl_ext.engine.other_models import Compared
from trl_ext.engine.pipeline import Pipeline
from trl_ext.fast.packing import Row
from trl_ext.fast.passes import Plan, in_turn, packed_plan, padded_plan, padded_positions
from trl_ext.packed import floats, stored
from trl_ext.shares import token_scales
from trl_ext.types import covered, in_context


class Updating:
    """One batch, for as long as it is trained on."""

    def __init__(
        self, backend: Backend, forward: Forward, others: OtherModels, pipeline: Pipeline, batch: Batch
    ) -> None:
        self._backend, self._forward, self._others, self._pipeline = backend, forward, others, pipeline
        self.batch = batch
        self.inputs = model_inputs(batch, backend.policy.has_aux_loss)
        lengths, args = [covered(rollout) for rollout in batch.rollouts], backend.args
        self._scales = token_scales(args.loss_type, lengths, batch.micro_batches, args.max_completion_length)
        self._reference_read_at: dict[int, int] = {}
        """For a row, how often the reference had moved when it last read the row."""

    def follow_reference(self, rows: Sequence[int]) -> None:
        """If a snapshot stands in for the reference model, bring these rows' `ref_logps` up to date with it."""
        key = self._pipeline.models.reference
        if key is None or not self._pipeline.uses_reference:
            return
        moves = self._others.copies.moves[key]
        stale = [i for i in rows if self._reference_read_at.get(i) != moves and covered(self.batch.rollouts[i])]
        with self._pipeline.ledger.timed(self._pipeline.models.owner(key)):
            for i, logps in zip(stale, self._others.logps(key, [self.inputs[i] for i in stale]), strict=True):
                self.batch.ref_logps[i], self._reference_read_at[i] = floats(logps), moves

    def passes(self, micro_batches: list[list[int]]) -> list[Pass]:
        """This rank's passes for the update that holds these micro-batches."""
        plan = self._plan(micro_batches)
        own, compared = plan[self._backend.ranks.index], self._pipeline.models.compared
        counterparts = [None] * len(own) if compared is None else self._counterparts(compared, own)
        return [
            Pass(self.batch, self.inputs, members, self._scales, share, counterpart)
            for members, share, counterpart in zip(own, self._shares(plan, micro_batches), counterparts, strict=True)
        ]

    def _shares(self, plan: Plan, micro_batches: list[list[int]]) -> list[float]:
        """Each pass's share of the update's tokens, or of its rows where the importance ratio is one for each row.

        Dead rows that were left out make the shares add up to less than 1. TRL's own micro-batches count equally.
        """
        passes = [rows_of(list(of_all_ranks)) for of_all_ranks in zip(*plan, strict=True)]
        if plan == in_turn(micro_batches, self._backend.ranks.count):
            return [bool(rows) / len(passes) for rows in passes]
        by_row = self._backend.args.importance_sampling_level == "sequence"
        sizes = {i: 1 if by_row else covered(self.batch.rollouts[i]) for i in rows_of(micro_batches)}
        total = max(sum(sizes.values()), 1)
        return [sum(sizes[i] for i in rows) / total for rows in passes]

    def _plan(self, micro_batches: list[list[int]]) -> Plan:
        """Every rank's passes for an update. None needs more memory than the batch's largest padded micro-batch."""
        paths, ranks, rows = self._forward.paths, self._backend.ranks.count, rows_of(micro_batches)
        if "dead_rows" in paths:
            rows = [i for i in rows if is_live(self.batch.rollouts[i])]
        trained = [self.inputs[i] for i in rows]
        if paths.can_regroup and self._forward.packs(self.inputs):
            sizes = [padded_positions([self.inputs[i] for i in members]) for members in self.batch.micro_batches]
            plan = packed_plan(trained, max(sizes, default=0), ranks)
        elif "dead_rows" in paths:
            plan = padded_plan(trained, self._backend.args.per_device_train_batch_size, ranks)
        else:
            return in_turn(micro_batches, ranks)
        return [[sorted(rows[i] for i in members) for members in passes] for passes in plan]

    def _counterparts(self, compared: Compared, passes: list[list[int]]) -> list[Counterpart]:
        """The other model on the rows that the plugin's loss reaches, each under its context."""
        reaches_all = compared.plugin in self._pipeline.owners("extra_loss")
        wanted: list[list[Wanted]] = [[] for _ in passes]
        for of_pass, members in zip(wanted, passes, strict=True):
            for place, i in enumerate(members):
                rollout = self.batch.rollouts[i]
                if covered(rollout) and (reaches_all or rollout.objective == compared.plugin):
                    row = Row.of(in_context(rollout, rollout.context_ids))
                    of_pass.append(Wanted(place, row, np.flatnonzero(stored(rollout, "mask").array)))
        with self._pipeline.ledger.timed(compared.plugin):
            return Comparing(self._backend, self._forward, self._others).counterparts(compared.key, wanted, self.inputs)


def rows_of(micro_batches: list[list[int]]) -> list[int]:
    """In order, so that a group's rows are adjacent."""
    return sorted(i for micro_batch in micro_batches for i in micro_batch)
