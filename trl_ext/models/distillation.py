"""Compares the policy's next-token distributions with a teacher's, without building either model's full logits.

The teacher is any auxiliary model. `TeacherRunner` runs it first, and keeps its last hidden states and its head.
`HeadComparison` then runs inside the policy's head, since only there does every distributed backend have that head's
full weight. It calls a kernel that goes through both vocabularies tile by tile.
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
from trl_ext.backend.facade import Backend
from trl_ext.fast.packing import RolloutInput
from trl_ext.kernels.divergence import HeadInputs, compute_divergence, compute_top_k_logps
from trl_ext.kernels.head import GatherWeights
from trl_ext.models.auxiliary import AuxiliaryModels
from trl_ext.models.forward import ForwardRunner, find_input_with_image
from trl_ext.models.log_probs import InferenceModel, plan_no_grad_passes, run_no_grad_pass


class ComparisonTarget(NamedTuple):
    """The tokens of one rollout at which the two models are to be compared."""

    row: int
    """The rollout's row in the policy's pass."""
    teacher_input: RolloutInput
    """The rollout as the teacher sees it, which may be under another prompt."""
    positions: NDArray[np.intp]
    """The tokens' positions in the completion."""


@dataclass
class TeacherOutput:
    """The teacher's output at the N compared tokens of one pass."""

    head: HeadInputs
    """The teacher's head and its last hidden states. The hidden states wait in CPU memory until the pass runs."""
    logps: Tensor
    """`(N,)`: the teacher's log-prob of each token."""
    rows: Tensor
    columns: Tensor
    """`(N,)`, as is `rows`: where each token is in the pass's `(B, T)` tensors."""


class HeadComparison:
    """Compares the policy with the teacher during one forward pass of the policy.

    Pass it to `ForwardRunner.run` as the `head_callback`, and afterwards call `to_token_fields`.
    """

    def __init__(self, teacher: TeacherOutput, comparison: Comparison) -> None:
        self._teacher, self._comparison = teacher, comparison
        self._results: dict[str, Tensor] = {}

    def __call__(self, policy_head: HeadInputs, gather_weights: GatherWeights, hidden_index: Tensor) -> None:
        device, comparison, stored = policy_head.hidden.device, self._comparison, self._teacher.head
        index = hidden_index[self._teacher.rows.to(hidden_index.device), self._teacher.columns.to(hidden_index.device)]
        policy = policy_head._replace(hidden=policy_head.hidden.index_select(0, index.to(device)))
        bias = None if stored.bias is None else stored.bias.to(device)
        teacher = stored._replace(hidden=stored.hidden.to(device), weight=stored.weight.to(device), bias=bias)
        if isinstance(comparison, Divergence):
            divergence = compute_divergence(policy, teacher, comparison.mix, comparison.cap, gather_weights)
            self._results["divergence"] = divergence
        else:
            top_logps = compute_top_k_logps(policy, teacher, comparison.k, comparison.of == "other", gather_weights)
            self._results["top_logps"], self._results["other_top_logps"] = top_logps

    def to_token_fields(self, like: Tensor) -> dict[str, Tensor]:
        """Return the results by their field names in `Tokens`, padded to the `(B, T)` shape of `like`.

        At tokens that were not compared, the divergence is 0, and both models have the same uniform top-k log-probs.
        """
        index = self._teacher.rows.to(like.device), self._teacher.columns.to(like.device)
        fields = {}
        for name, values in (self._results | {"other_logps": self._teacher.logps}).items():
            filler = 0.0 if values.dim() == 1 else -math.log(values.shape[1] + 1)
            padded = values.new_full((*like.shape, *values.shape[1:]), filler, device=like.device)
            fields[name] = padded.index_put(index, values.to(like.device))
        return fields

    def zero_loss(self) -> Tensor:
        """Return a loss of 0 that depends on the comparison, so that the kernel's backward pass always runs.

        That backward pass may gather a sharded head, so every rank must run it, even one whose loss does not use it.
        """
        return next(iter(self._results.values()))[:0].sum()


class TeacherRunner:
    """Runs a teacher for comparisons with the policy. Every rank must call its methods."""

    def __init__(self, backend: Backend, forward: ForwardRunner, auxiliary_models: AuxiliaryModels) -> None:
        self._backend, self._forward, self._auxiliary_models = backend, forward, auxiliary_models

    def compute_teacher_outputs(
        self, key: str, passes: Sequence[Sequence[ComparisonTarget]], all_inputs: Sequence[RolloutInput]
    ) -> list[TeacherOutput]:
        """Run the teacher on each of this rank's passes.

        All passes run in one go, so that a copy of the policy is swapped in only once.

        Args:
            key: The teacher's key among the auxiliary models.
            all_inputs: The inputs of all ranks, which show whether any rank has an image.
        """
        outputs: list[TeacherOutput] = []
        image_input = find_input_with_image(all_inputs)
        with self._auxiliary_models.open(key, all_inputs) as teacher:
            for targets in passes:
                kept_head = outputs[0].head if outputs else None
                outputs.append(self._run_teacher_pass(key, teacher, targets, image_input, kept_head))
        return outputs

    def compute_divergences(
        self, key: str, inputs: Sequence[RolloutInput], positions: Sequence[NDArray[np.intp]], kind: Divergence
    ) -> list[NDArray[np.float32]]:
        """Return, on every rank, the divergence between the policy and the teacher at each token, without gradients.

        Args:
            positions: For each input, the completion tokens to compare. All other tokens get 0.
        """
        if not inputs:
            return []
        backend, image_input = self._backend, find_input_with_image(inputs)
        passes = plan_no_grad_passes(backend, self._forward, inputs)
        targets = [
            [ComparisonTarget(row, inputs[i], positions[i]) for row, i in enumerate(indices)] for indices in passes
        ]
        teacher_outputs = self.compute_teacher_outputs(key, targets, inputs)
        local_results: list[tuple[int, NDArray[np.float32]]] = []
        with backend.policy.no_grad_model(reference=False) as model:
            policy = InferenceModel(model)
            for indices, teacher_output in zip(passes, teacher_outputs, strict=True):
                comparison, pass_inputs = HeadComparison(teacher_output, kind), [inputs[i] for i in indices]
                output = run_no_grad_pass(backend, self._forward, policy, pass_inputs, image_input, comparison)
                values = comparison.to_token_fields(output.logps)["divergence"].float().cpu().numpy()
                for row, i in enumerate(indices):
                    local_results.append((i, values[row, : len(inputs[i].completion_ids)].copy()))
        results = dict(backend.ranks.gather(local_results))
        return [results[i] for i in range(len(inputs))]

    def _run_teacher_pass(
        self,
        key: str,
        teacher: InferenceModel,
        targets: Sequence[ComparisonTarget],
        image_input: RolloutInput | None,
        kept_head: HeadInputs | None,
    ) -> TeacherOutput:
        """Run the teacher on one pass's targets. `kept_head` is from an earlier pass, and its weights are reused."""
        counts = torch.tensor([len(target.positions) for target in targets], dtype=torch.long)
        columns = torch.from_numpy(np.concatenate([np.empty(0, np.int64), *(target.positions for target in targets)]))
        teacher_rows = torch.arange(len(targets)).repeat_interleave(counts)
        heads = []

        def keep_hidden_states(head: HeadInputs, _: GatherWeights, hidden_index: Tensor) -> None:
            index = hidden_index[teacher_rows.to(hidden_index.device), columns.to(hidden_index.device)]
            hidden = head.hidden.index_select(0, index.to(head.hidden.device)).cpu()
            heads.append((kept_head or self._detach_head(key, head))._replace(hidden=hidden))

        inputs = [target.teacher_input for target in targets]
        output = run_no_grad_pass(self._backend, self._forward, teacher, inputs, image_input, keep_hidden_states)
        logps = output.logps[teacher_rows.to(output.logps.device), columns.to(output.logps.device)]
        policy_rows = torch.tensor([target.row for target in targets], dtype=torch.long).repeat_interleave(counts)
        return TeacherOutput(heads[0], logps, policy_rows, columns)

    def _detach_head(self, key: str, head: HeadInputs) -> HeadInputs:
        """Return the head with weights that stay valid after the teacher's pass.

        The weight must be copied if it is sharded, since it is then freed, or if it was swapped into the policy.
        """
        is_swapped_in = key in self._auxiliary_models.copies.versions and head.weight.requires_grad
        bias = None if head.bias is None else head.bias.detach().clone()
        if is_swapped_in or self._backend.trainer_info.setup.is_sharded:
            return head._replace(weight=head.weight.detach().to(head.hidden.dtype, copy=True), bias=bias)
        return head._replace(weight=head.weight.detach(), bias=bias)
