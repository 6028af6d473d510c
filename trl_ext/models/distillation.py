"""Compares the policy's distributions with another model's, without either's logits.

The other model reads first, and leaves its last hidden states and its head. Then, while the policy's own head is at
work, and so whole on every stack, a kernel goes over both vocabularies tile by tile.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trl_ext.api.plugin import Comparison, Divergence
from trl_ext.backend.records import Backend
from trl_ext.fast.packing import RolloutInput
from trl_ext.kernels.divergence import HeadInputs, compute_divergence, compute_top_k_logps
from trl_ext.kernels.head import GatherWeights
from trl_ext.models.auxiliary import AuxiliaryModels
from trl_ext.models.forward import ForwardRunner, find_row_with_image
from trl_ext.models.log_probs import InferenceModel, plan_no_grad_passes, run_no_grad_pass


class ComparisonTarget(NamedTuple):
    """What to compare of one row of a pass."""

    place: int
    """Among the pass's rows."""
    row: RolloutInput
    """As the other model reads it."""
    tokens: NDArray[np.intp]


@dataclass
class TeacherOutput:
    """Another model at N tokens of one pass. Until that pass runs, its hidden states wait in the host's memory."""

    side: HeadInputs
    logps: Tensor
    rows: Tensor
    columns: Tensor
    """`(N,)`, as are `rows` and `logps`: where each token is in the pass's `(B, T)`."""


class HeadComparison:
    """Pass it to `ForwardRunner.run` as `at_head`, and then read its `fields`."""

    def __init__(self, counterpart: TeacherOutput, comparison: Comparison) -> None:
        self._other, self._comparison = counterpart, comparison
        self._results: dict[str, Tensor] = {}

    def __call__(self, own: HeadInputs, gathering: GatherWeights, places: Tensor) -> None:
        device, comparison, other = own.hidden.device, self._comparison, self._other.side
        positions = places[self._other.rows.to(places.device), self._other.columns.to(places.device)]
        own = own._replace(hidden=own.hidden.index_select(0, positions.to(device)))
        bias = None if other.bias is None else other.bias.to(device)
        other = HeadInputs(other.hidden.to(device), other.weight.to(device), bias, other.curve)
        if isinstance(comparison, Divergence):
            self._results["divergence"] = compute_divergence(own, other, comparison.mix, comparison.cap, gathering)
        else:
            both = compute_top_k_logps(own, other, comparison.k, comparison.of == "other", gathering)
            self._results["top_logps"], self._results["other_top_logps"] = both

    def to_token_fields(self, like: Tensor) -> dict[str, Tensor]:
        """Those of `Tokens`, padded to the `(B, T)` of `like`. Outside the compared tokens the two models agree."""
        index = self._other.rows.to(like.device), self._other.columns.to(like.device)
        fields = {}
        for name, values in (self._results | {"other_logps": self._other.logps}).items():
            filler = 0.0 if values.dim() == 1 else -math.log(values.shape[1] + 1)
            padded = values.new_full((*like.shape, *values.shape[1:]), filler, device=like.device)
            fields[name] = padded.index_put(index, values.to(like.device))
        return fields

    def zero_loss(self) -> Tensor:
        """A loss of 0 whose backward pass runs the kernel's. That may gather the head, so every rank must run it."""
        return next(iter(self._results.values()))[:0].sum()


class TeacherRunner:
    def __init__(self, backend: Backend, forward: ForwardRunner, others: AuxiliaryModels) -> None:
        self._backend, self._forward, self._others = backend, forward, others

    def compute_teacher_outputs(
        self, key: str, passes: Sequence[Sequence[ComparisonTarget]], all_rows: Sequence[RolloutInput]
    ) -> list[TeacherOutput]:
        """The model's side of each of this rank's passes. `all_rows` is the same on every rank."""
        counterparts: list[TeacherOutput] = []
        spare = find_row_with_image(all_rows)
        with self._others.open(key, all_rows) as reader:
            for wanted in passes:
                head = counterparts[0].side if counterparts else None
                counterparts.append(self._counterpart(key, reader, wanted, spare, head))
        return counterparts

    def _counterpart(
        self,
        key: str,
        reader: InferenceModel,
        wanted: Sequence[ComparisonTarget],
        spare: RolloutInput | None,
        head: HeadInputs | None,
    ) -> TeacherOutput:
        counts = torch.tensor([len(one.tokens) for one in wanted], dtype=torch.long)
        columns = torch.from_numpy(np.concatenate([np.empty(0, np.int64), *(one.tokens for one in wanted)]))
        index = torch.arange(len(wanted)).repeat_interleave(counts), columns
        sides = []

        def keep(side: HeadInputs, _: GatherWeights, places: Tensor) -> None:
            positions = places[index[0].to(places.device), columns.to(places.device)]
            hidden = side.hidden.index_select(0, positions.to(side.hidden.device)).cpu()
            sides.append((head or self._lasting(key, side))._replace(hidden=hidden))

        output = run_no_grad_pass(self._backend, self._forward, reader, [one.row for one in wanted], spare, keep)
        logps = output.logps[index[0].to(output.logps.device), columns.to(output.logps.device)]
        rows = torch.tensor([one.place for one in wanted], dtype=torch.long).repeat_interleave(counts)
        return TeacherOutput(sides[0], logps, rows, columns)

    def _lasting(self, key: str, side: HeadInputs) -> HeadInputs:
        """With a head that outlives the pass. A sharded one is freed, and a copy's gives way to the policy's again."""
        is_lent = key in self._others.copies.versions and side.weight.requires_grad
        bias = None if side.bias is None else side.bias.detach().clone()
        if is_lent or self._backend.trainer_info.setup.is_sharded:
            return side._replace(weight=side.weight.detach().to(side.hidden.dtype, copy=True), bias=bias)
        return side._replace(weight=side.weight.detach(), bias=bias)

    def compute_divergences(
        self, key: str, rows: Sequence[RolloutInput], tokens: Sequence[NDArray[np.intp]], kind: Divergence
    ) -> list[NDArray[np.float32]]:
        """Without gradient, and on every rank: a value for each token of each row, which is 0 but at its `tokens`."""
        if not rows:
            return []
        backend, spare = self._backend, find_row_with_image(rows)
        passes = plan_no_grad_passes(backend, self._forward, rows)
        wanted = [
            [ComparisonTarget(place, rows[i], tokens[i]) for place, i in enumerate(members)] for members in passes
        ]
        counterparts = self.compute_teacher_outputs(key, wanted, rows)
        own: list[tuple[int, NDArray[np.float32]]] = []
        with backend.policy.no_grad_model(reference=False) as model:
            for members, counterpart in zip(passes, counterparts, strict=True):
                comparer = HeadComparison(counterpart, kind)
                output = run_no_grad_pass(
                    backend, self._forward, InferenceModel(model), [rows[i] for i in members], spare, comparer
                )
                values = comparer.to_token_fields(output.logps)["divergence"].float().cpu().numpy()
                own += [(i, values[place, : len(rows[i].completion_ids)].copy()) for place, i in enumerate(members)]
        results = dict(backend.ranks.gather(own))
        return [results[i] for i in range(len(rows))]
