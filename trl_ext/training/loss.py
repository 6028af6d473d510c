"""The loss of one forward and backward pass.

TRL computes the policy loss and the entropy bonus. Each of its loss types is proportional to the advantage, so token
weights and normalisation weights are multiplied into the advantages that TRL gets. Plugins' objectives and the KL
penalty are added here, since TRL can weight neither for each rollout.

In shapes, `B` is the number of rollouts in the pass, and `T` the length of their longest completion.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from trl_ext.api.host import normalization_weights
from trl_ext.api.tensors import pad_advantages, pad_masks, pad_with_fallback
from trl_ext.api.types import Tokens, count_loss_tokens
from trl_ext.backend.facade import Backend
from trl_ext.backend.records import ForwardOutput, Model
from trl_ext.errors import PluginError, UsageError
from trl_ext.fast.packing import RolloutInput
from trl_ext.kernels import masked_row_mean, pad_rows, weighted_sum
from trl_ext.models.distillation import HeadComparison, TeacherOutput
from trl_ext.models.forward import ForwardRunner, find_input_with_image
from trl_ext.pipeline import token_hooks
from trl_ext.pipeline.batch import Batch
from trl_ext.pipeline.pipeline import Pipeline


class TrainingPass(NamedTuple):
    """The rollouts of a batch that this rank runs forward and backward together."""

    batch: Batch
    inputs: list[RolloutInput]
    """The model's input for each rollout of the whole batch, from `build_model_inputs`."""
    indices: list[int]
    """Which of the batch's rollouts are in this pass. Empty in a dummy pass, which keeps the ranks in step."""
    scales: list[float]
    """The normalisation weight of each rollout of the whole batch, from `normalization_weights`."""
    metric_weight: float
    """The weight of this pass, on all ranks together, in the metrics of its update."""
    teacher_output: TeacherOutput | None = None
    """The auxiliary model's output on this pass, if a plugin compares the policy with one."""


class PassResult(NamedTuple):
    """The loss of a pass, and what else computing it gave."""

    loss: Tensor
    weights: Tensor | None = None
    """`(B, T)`: the token weights that were applied. None for a dummy pass."""
    error: Exception | None = None
    """The first error that a hook raised. The pass is finished without that hook, so that the ranks stay in step."""


class PassLoss:
    """Computes the loss of a `TrainingPass`."""

    def __init__(self, backend: Backend, forward: ForwardRunner, pipeline: Pipeline) -> None:
        self._backend, self._forward, self._pipeline = backend, forward, pipeline
        self._trl_micro_batches = backend.args.steps_per_generation * backend.ranks.count
        """How many micro-batches TRL expects in a batch, over all ranks. It gives each the same weight in the loss."""

    def compute(self, model: Model, training_pass: TrainingPass) -> PassResult:
        """Run the model on the pass's rollouts, and return their loss. Every rank must call this equally often."""
        request = self._pipeline.models.comparison_request
        if request is None or training_pass.teacher_output is None:
            return self._compute_terms(model, training_pass, None)
        comparison = HeadComparison(training_pass.teacher_output, request.comparison)
        result = self._compute_terms(model, training_pass, comparison)
        return result._replace(loss=result.loss + comparison.zero_loss().to(result.loss))

    def _compute_terms(
        self, model: Model, training_pass: TrainingPass, comparison: HeadComparison | None
    ) -> PassResult:
        """Add up the terms of the loss."""
        if not training_pass.indices:
            return PassResult(self._compute_dummy_loss(model, training_pass, comparison))
        batch, indices, pipeline = training_pass.batch, training_pass.indices, self._pipeline
        output, tokens, advantages = self._run_model(model, training_pass, comparison)
        error: Exception | None = None

        # 1. The token weights: `Rollout.weight`, times the `token_weights` hooks of this pass and of the whole batch.
        weights = self._to_column([rollout.weight for rollout in tokens.rollouts])
        try:
            weights = weights * token_hooks.compute_micro_batch_weights(pipeline, tokens)
        except (PluginError, UsageError) as hook_error:
            error = hook_error
        batch_weights = [batch.weights[i] for i in indices]
        if any(row is not None for row in batch_weights):
            width = tokens.mask.shape[1]
            weights = weights * pad_rows([row or () for row in batch_weights], 1.0, width=width, device=weights.device)

        # 2. TRL's policy loss, on the rollouts that have no plugin's objective.
        scales = [training_pass.scales[i] * self._trl_micro_batches for i in indices]
        loss = self._compute_trl_loss(training_pass, output, tokens, advantages * weights, scales)

        # 3. Plugins' objectives, on the other rollouts, and plugins' extra losses, on all rollouts.
        accumulation_steps = self._backend.loop.accumulation_steps  # TRL has divided its own term by this
        token_scales = self._to_column(scales) / accumulation_steps
        sequence_scale = self._trl_micro_batches / len(batch.rollouts) / accumulation_steps
        normalization = token_hooks.LossNormalization(token=token_scales, sequence=sequence_scale)
        comparison_fields = {} if comparison is None else comparison.to_token_fields(tokens.mask)
        try:
            for term in token_hooks.compute_objectives(pipeline, tokens, comparison_fields, weights, normalization):
                loss = loss + term
            for term in token_hooks.compute_extra_losses(pipeline, tokens, comparison_fields, normalization):
                loss = loss + term
        except (PluginError, UsageError) as hook_error:
            error = error or hook_error

        # 4. The KL penalty, on all rollouts.
        if self._backend.loss.beta and tokens.ref_logps is not None:
            loss = loss + self._backend.loss.beta * self._compute_kl_penalty(tokens, tokens.ref_logps, token_scales)
        return PassResult(loss, weights.expand_as(tokens.mask), error)

    def _run_model(
        self, model: Model, training_pass: TrainingPass, comparison: HeadComparison | None
    ) -> tuple[ForwardOutput, Tokens, Tensor]:
        """Run the forward pass.

        Returns:
            The model's output, the `Tokens` that hooks see, and the advantages. The advantages are `(B, 1)`, unless
            some rollout has one for each token. In the `Tokens` they are always `(B, T)`.
        """
        batch, indices, device = training_pass.batch, training_pass.indices, self._backend.device
        rollouts = tuple(batch.rollouts[i] for i in indices)
        mask = pad_masks(rollouts, device)
        inputs = [training_pass.inputs[i] for i in indices]
        width = max(1, *(len(rollout_input.completion_ids) for rollout_input in inputs))
        output = self._run_forward(model, training_pass, inputs, width, comparison)
        if missing := mask.shape[1] - width:  # the longest completion is fully masked, so the model did not run on it
            output = ForwardOutput(pad(output.logps, (0, missing)), pad(output.entropy, (0, missing)), output.aux_loss)

        current_logps = output.logps.detach()
        advantages = pad_advantages(rollouts, mask.shape[1], device)
        ref_logps = None
        if self._pipeline.uses_reference:
            ref_logps = pad_with_fallback([batch.ref_logps[i] for i in indices], current_logps, mask)
        stored_old_logps = batch.select_old_logps(indices, self._pipeline.clock.policy_has_moved)
        old_logps = sampler_logps = pad_with_fallback(stored_old_logps, current_logps, mask)
        if batch.sampler_logps is not None and self._pipeline.plugin_names:
            sampler_logps = pad_with_fallback([batch.sampler_logps[i] for i in indices], old_logps, mask)
        tokens = Tokens(
            logps=output.logps,
            old_logps=old_logps,
            sampler_logps=sampler_logps,
            ref_logps=ref_logps,
            entropy=output.entropy.detach(),
            advantages=advantages.expand_as(mask),
            mask=mask,
            rollouts=rollouts,
            rows=torch.tensor(indices, device=device),
            groups=torch.tensor([batch.groups[i] for i in indices], device=device),
        )
        return output, tokens, advantages

    def _run_forward(
        self,
        model: Model,
        training_pass: TrainingPass,
        inputs: Sequence[RolloutInput],
        width: int,
        comparison: HeadComparison | None,
    ) -> ForwardOutput:
        return self._forward.run(
            model,
            inputs,
            width,
            aux_loss=self._backend.policy.has_aux_loss,
            image_input=find_input_with_image(training_pass.inputs),
            head_callback=comparison,
        )

    def _compute_trl_loss(
        self,
        training_pass: TrainingPass,
        output: ForwardOutput,
        tokens: Tokens,
        advantages: Tensor,
        scales: list[float],
    ) -> Tensor:
        """Return TRL's loss on the pass, with each rollout's token losses weighted by its entry in `scales`.

        TRL normalises a pass as if it were one of its own micro-batches. To correct that, each rollout's advantages are
        multiplied by the weight that the rollout should have, and divided by the weight that TRL will give it. A
        rollout with a plugin's objective gets advantages of 0.
        """
        args, batch, mask = self._backend.args, training_pass.batch, tokens.mask
        # This factor multiplies TRL's whole loss, so that it also reaches the entropy bonus and an MoE's router loss.
        micro_batch_factor = self._trl_micro_batches / len(batch.micro_batches)
        lengths = [count_loss_tokens(rollout) for rollout in tokens.rollouts]
        trl_scales = normalization_weights(args.loss_type, lengths, [range(len(lengths))], args.max_completion_length)
        corrections = [
            0.0 if rollout.objective else scale / (trl_scale * micro_batch_factor)
            for rollout, scale, trl_scale in zip(tokens.rollouts, scales, trl_scales, strict=True)
        ]
        advantages = advantages * self._to_column(corrections)

        level, shift = args.importance_sampling_level, torch.zeros_like(tokens.old_logps)
        if level == "sequence" and advantages.shape[1] > 1:
            # One ratio for the sequence would spread each token's advantage over the whole rollout. GSPO-token has the
            # same value and keeps the tokens apart: it is the token-level loss, with each token's log-ratio shifted to
            # the rollout's mean log-ratio.
            log_ratio = output.logps.detach() - tokens.old_logps
            level, shift = "token", log_ratio - masked_row_mean(log_ratio, mask)[:, None]
        sampler_logps = None
        if batch.sampler_logps is not None:
            # Where the sampler's log-probs are unknown, NaN tells TRL to apply no correction. But TRL's off-policy mask
            # would then never mask such a rollout, so with that mask the old log-probs stand in.
            has_off_policy_mask = args.off_policy_mask_threshold is not None
            fallback = tokens.old_logps if has_off_policy_mask else torch.full_like(shift, torch.nan)
            reported = [batch.sampler_logps[i] for i in training_pass.indices]
            sampler_logps = pad_with_fallback(reported, fallback, mask) + shift
        # dapo, cispo and vespo divide by the batch's token count. With this count they normalise as `trl_scales` says.
        batch_tokens = max(sum(lengths), 1) * self._trl_micro_batches
        return micro_batch_factor * self._backend.loss.policy_loss(
            output, mask, advantages, tokens.old_logps + shift, sampler_logps, level, batch_tokens
        )

    def _compute_kl_penalty(self, tokens: Tokens, ref_logps: Tensor, token_scales: Tensor) -> Tensor:
        """Return the KL penalty, before it is multiplied by β, and log the KL.

        It is the k3 estimator. With `use_bias_correction_kl` it is weighted by each token's importance ratio.
        """
        args, trl_loss = self._backend.args, self._backend.loss
        ref_log_ratio, log_ratio = ref_logps - tokens.logps, tokens.logps - tokens.old_logps
        kl = ref_log_ratio.exp() - ref_log_ratio - 1
        if args.use_bias_correction_kl:
            kl = kl * log_ratio.exp()
        kl_weights = self._to_column([rollout.kl_weight for rollout in tokens.rollouts])
        trl_loss.log_kl(kl.detach(), tokens.mask & (kl_weights != 0))
        return weighted_sum(kl, kl_weights * token_scales, tokens.mask)

    def _compute_dummy_loss(
        self, model: Model, training_pass: TrainingPass, comparison: HeadComparison | None
    ) -> Tensor:
        """Return a loss of 0 for a pass without rollouts.

        The pass takes part in the same collective operations as a real pass, and gives every trainable weight a
        gradient of 0.
        """
        trl_loss = self._backend.loss
        width = 2  # TRL's metrics would take a single column for one value per rollout, and count it despite the mask
        eos = (self._backend.generation.tokenizer.eos_token_id,)
        output = self._run_forward(model, training_pass, [RolloutInput(eos, eos)], width, comparison)
        zeros = torch.zeros_like(output.logps)
        sampler_logps = None if training_pass.batch.sampler_logps is None else torch.full_like(zeros, torch.nan)
        loss = trl_loss.policy_loss(
            output, zeros.bool(), zeros, output.logps.detach(), sampler_logps, "token", self._trl_micro_batches
        )
        if trl_loss.beta:
            trl_loss.log_kl(zeros, zeros.bool())
        return loss * 0

    def _to_column(self, values: Sequence[float]) -> Tensor:
        """Return one value for each rollout as a `(B, 1)` tensor."""
        return torch.tensor(values, dtype=torch.float32, device=self._backend.device)[:, None]


def build_model_inputs(batch: Batch, has_aux_loss: bool) -> list[RolloutInput]:
    """Return the model's input for each rollout. As in TRL, the model does not run on a fully masked completion."""
    inputs = []
    for rollout, left_pad in zip(batch.rollouts, batch.left_pads, strict=True):
        if count_loss_tokens(rollout):
            inputs.append(RolloutInput.from_rollout(rollout, left_pad))
        else:
            # Keep one token, so that the rollout has a position to score, unless an MoE's router loss would count it.
            first_token = () if has_aux_loss else rollout.completion_ids[:1]
            inputs.append(RolloutInput(rollout.prompt_ids, first_token, left_pad, rollout.images))
    return inputs
