"""The loss of one pass.

The trainer's own loss gives the policy term and the entropy bonus. Every one of its surrogates is proportional to the
advantage, so the token weights and each row's share of the batch are folded into the advantages. Plugins' objectives
and the KL penalty are added here, since the trainer can weight neither by row.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from trl_ext.api.host import normalization_weights
from trl_ext.api.tensors import pad_advantages, pad_masks, pad_with_fallback
from trl_ext.api.types import Tokens, count_loss_tokens
from trl_ext.backend.records import Backend, ForwardOutput, Model
from trl_ext.errors import PluginError, UsageError
from trl_ext.fast.packing import RolloutInput
from trl_ext.kernels import masked_row_mean, pad_rows, weighted_sum
from trl_ext.models.distillation import HeadComparison, TeacherOutput
from trl_ext.models.forward import ForwardRunner, find_row_with_image
from trl_ext.pipeline import token_hooks
from trl_ext.pipeline.batch import Batch
from trl_ext.pipeline.pipeline import Pipeline


class TrainingPass(NamedTuple):
    """The rows of a batch that this rank runs forward and backward at once."""

    batch: Batch
    inputs: list[RolloutInput]
    """`build_model_inputs` of the whole batch."""
    rows: list[int]
    """Empty when the rank only has to keep step with the others."""
    scales: list[float]
    """`normalization_weights` of the whole batch."""
    share: float
    """The share of its update that this pass holds on all ranks together, by which its metrics are weighted."""
    counterpart: TeacherOutput | None = None
    """The other model's side of the run's comparison, if it has one."""


class PassResult(NamedTuple):
    loss: Tensor
    weights: Tensor | None = None
    """`(B, T)`: the token weights that were applied."""
    error: Exception | None = None
    """What a token hook raised. The pass is finished without that hook, so that the ranks stay in step."""


class PassLoss:
    def __init__(self, backend: Backend, forward: ForwardRunner, pipeline: Pipeline) -> None:
        self._backend, self._forward, self._pipeline = backend, forward, pipeline
        self._slots = backend.args.steps_per_generation * backend.ranks.count
        """The trainer expects a batch to be this many micro-batches, or slots, each with the same share of the loss."""

    def compute(self, model: Model, work: TrainingPass) -> PassResult:
        """Run the model on the pass's rows, and add up their loss."""
        compared = self._pipeline.models.comparison_request
        if compared is None or work.counterpart is None:
            return self._of(model, work, None)
        comparer = HeadComparison(work.counterpart, compared.comparison)
        result = self._of(model, work, comparer)
        return result._replace(loss=result.loss + comparer.zero_loss().to(result.loss))

    def _of(self, model: Model, work: TrainingPass, comparer: HeadComparison | None) -> PassResult:
        if not work.rows:
            return PassResult(self._idle_loss(model, work, comparer))
        output, tokens, advantages = self._run_model(model, work, comparer)
        error: Exception | None = None

        # 1. The token weights: each row's own, those of this pass's hooks, and those from batch scope.
        weights = self._column([rollout.weight for rollout in tokens.rollouts])
        try:
            weights = weights * token_hooks.compute_micro_batch_weights(self._pipeline, tokens)
        except (PluginError, UsageError) as failure:
            error = failure
        from_batch = [work.batch.weights[i] for i in work.rows]
        if any(row is not None for row in from_batch):
            width = tokens.mask.shape[1]
            weights = weights * pad_rows([row or () for row in from_batch], 1.0, width=width, device=weights.device)

        # 2. The trainer's surrogate, on the rows that name no plugin's objective.
        scales = [work.scales[i] * self._slots for i in work.rows]
        loss = self._surrogate(work, output, tokens, advantages * weights, scales)

        # 3. Plugins' objectives, on the other rows, and their extra losses, on every row.
        accumulation = self._backend.loop.accumulation_steps  # the trainer has divided its own term by this
        row_scales = self._column(scales) / accumulation
        sequence_scale = self._slots / len(work.batch.rollouts) / accumulation
        objective_scales = token_hooks.LossNormalization(token=row_scales, sequence=sequence_scale)
        compared = {} if comparer is None else comparer.to_token_fields(tokens.mask)
        try:
            for term in token_hooks.compute_objectives(self._pipeline, tokens, compared, weights, objective_scales):
                loss = loss + term
            for term in token_hooks.compute_extra_losses(self._pipeline, tokens, compared, objective_scales):
                loss = loss + term
        except (PluginError, UsageError) as failure:
            error = error or failure

        # 4. The KL penalty, on every row.
        if self._backend.loss.beta and tokens.ref_logps is not None:
            loss = loss + self._backend.loss.beta * self._kl_penalty(tokens, tokens.ref_logps, row_scales)
        return PassResult(loss, weights.expand_as(tokens.mask), error)

    def _run_model(
        self, model: Model, work: TrainingPass, comparer: HeadComparison | None
    ) -> tuple[ForwardOutput, Tokens, Tensor]:
        """The model's output, the `Tokens` that hooks see, and the advantages.

        Those are `(B, 1)`, unless a row has one for each token. In the `Tokens` they are always `(B, T)`.
        """
        batch, device, has_aux_loss = work.batch, self._backend.device, self._backend.policy.has_aux_loss
        rollouts = tuple(batch.rollouts[i] for i in work.rows)
        mask = pad_masks(rollouts, device)
        rows = [work.inputs[i] for i in work.rows]
        width = max(1, *(len(row.completion_ids) for row in rows))
        output = self._forward.run(
            model, rows, width, aux_loss=has_aux_loss, spare=find_row_with_image(work.inputs), at_head=comparer
        )
        if unread := mask.shape[1] - width:
            output = ForwardOutput(pad(output.logps, (0, unread)), pad(output.entropy, (0, unread)), output.aux_loss)

        current = output.logps.detach()
        advantages = pad_advantages(rollouts, mask.shape[1], device)
        ref_logps = None
        if self._pipeline.uses_reference:
            ref_logps = pad_with_fallback([batch.ref_logps[i] for i in work.rows], current, mask)
        known_logps = batch.select_old_logps(work.rows, self._pipeline.clock.policy_has_moved)
        old_logps = sampler_logps = pad_with_fallback(known_logps, current, mask)
        if batch.sampler_logps is not None and self._pipeline.plugin_names:
            sampler_logps = pad_with_fallback([batch.sampler_logps[i] for i in work.rows], old_logps, mask)
        tokens = Tokens(
            logps=output.logps,
            old_logps=old_logps,
            sampler_logps=sampler_logps,
            ref_logps=ref_logps,
            entropy=output.entropy.detach(),
            advantages=advantages.expand_as(mask),
            mask=mask,
            rollouts=rollouts,
            rows=torch.tensor(work.rows, device=device),
            groups=torch.tensor([batch.groups[i] for i in work.rows], device=device),
        )
        return output, tokens, advantages

    def _surrogate(
        self, work: TrainingPass, output: ForwardOutput, tokens: Tokens, advantages: Tensor, scales: list[float]
    ) -> Tensor:
        """The trainer's own loss on the pass, with each row's tokens scaled by its entry in `scales`.

        The trainer normalises a pass as if it were a whole slot, so each row's advantages are multiplied by the scale
        that it should have, over the one that it will get. A row with a plugin's objective gets advantages of 0.
        """
        args, mask = self._backend.args, tokens.mask
        # This factor is on the whole term, so that it also reaches the entropy bonus and the router's loss.
        slots_per_micro_batch = self._slots / len(work.batch.micro_batches)
        lengths = [count_loss_tokens(rollout) for rollout in tokens.rollouts]
        trainers_scales = normalization_weights(
            args.loss_type, lengths, [range(len(lengths))], args.max_completion_length
        )
        corrections = [
            0.0 if rollout.objective else scale / (trainers_scale * slots_per_micro_batch)
            for rollout, scale, trainers_scale in zip(tokens.rollouts, scales, trainers_scales, strict=True)
        ]
        advantages = advantages * self._column(corrections)

        level, shift = args.importance_sampling_level, torch.zeros_like(tokens.old_logps)
        if level == "sequence" and advantages.shape[1] > 1:
            # A shared ratio would spread each token's advantage over its whole row. GSPO-token has the same value, and
            # keeps them apart: it is the token-level loss with every token's log-ratio moved to the mean of its row.
            log_ratio = output.logps.detach() - tokens.old_logps
            level, shift = "token", log_ratio - masked_row_mean(log_ratio, mask)[:, None]
        sampler_logps = None
        if work.batch.sampler_logps is not None:
            # TRL takes NaN for "no correction", but its off-policy mask would then take such a row as never drifting.
            has_mask = args.off_policy_mask_threshold is not None
            unknown = tokens.old_logps if has_mask else torch.full_like(shift, torch.nan)
            sampler_logps = pad_with_fallback([work.batch.sampler_logps[i] for i in work.rows], unknown, mask) + shift
        # dapo, cispo and vespo divide by the batch's tokens. This count makes that the pass's, as in `trainers_scales`.
        batch_tokens = max(sum(lengths), 1) * self._slots
        return slots_per_micro_batch * self._backend.loss.policy_loss(
            output, mask, advantages, tokens.old_logps + shift, sampler_logps, level, batch_tokens
        )

    def _kl_penalty(self, tokens: Tokens, ref_logps: Tensor, row_scales: Tensor) -> Tensor:
        """The KL penalty without β: the k3 estimator, optionally weighted by the importance ratio."""
        args, loss = self._backend.args, self._backend.loss
        gap, log_ratio = ref_logps - tokens.logps, tokens.logps - tokens.old_logps
        if args.importance_sampling_level == "sequence" and loss.weighs_kl_by_sequence:
            log_ratio = masked_row_mean(log_ratio, tokens.mask)[:, None]
        kl = gap.exp() - gap - 1
        if args.use_bias_correction_kl:
            kl = kl * log_ratio.exp()
        kl_weights = self._column([rollout.kl_weight for rollout in tokens.rollouts])
        loss.log_kl(kl.detach(), tokens.mask & (kl_weights != 0))
        return weighted_sum(kl, kl_weights * row_scales, tokens.mask)

    def _idle_loss(self, model: Model, work: TrainingPass, comparer: HeadComparison | None) -> Tensor:
        """The loss of a pass without rows.

        It is zero, by way of the same collectives as a real pass, and has a gradient of zero on every trained weight.
        """
        backend = self._backend
        width = 2  # TRL's metrics would take a single column for one value per row, and count it despite the mask
        end = (backend.generation.tokenizer.eos_token_id,)
        spare = find_row_with_image(work.inputs)
        output = self._forward.run(
            model, [RolloutInput(end, end)], width, aux_loss=backend.policy.has_aux_loss, spare=spare, at_head=comparer
        )
        zeros = torch.zeros_like(output.logps)
        sampler_logps = None if work.batch.sampler_logps is None else torch.full_like(zeros, torch.nan)
        loss = backend.loss.policy_loss(
            output, zeros.bool(), zeros, output.logps.detach(), sampler_logps, "token", self._slots
        )
        if backend.loss.beta:
            backend.loss.log_kl(zeros, zeros.bool())
        return loss * 0

    def _column(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self._backend.device)[:, None]


def build_model_inputs(batch: Batch, has_aux_loss: bool) -> list[RolloutInput]:
    """What the model reads for each row. As in TRL, it is spared a completion that is wholly masked."""
    rows = []
    for rollout, left_pad in zip(batch.rollouts, batch.left_pads, strict=True):
        if count_loss_tokens(rollout):
            rows.append(RolloutInput.from_rollout(rollout, left_pad))
        else:  # one token gives the row a position to score, but a router's loss would count it
            first = () if has_aux_loss else rollout.completion_ids[:1]
            rows.append(RolloutInput(rollout.prompt_ids, first, left_pad, rollout.images))
    return rows
