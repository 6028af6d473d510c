"""The loss of one forward and backward pass.

Each of TRL's loss types is proportional to the advantage, so token weights and normalisation weights are multiplied
into the advantages that the policy loss gets. Plugins' objectives and the KL penalty are added here, since TRL can
weight neither for each rollout.

Nothing here waits for the device. The factors that need no forward pass are multiplied on the host, and uploaded once.

In shapes, `B` is the number of rollouts in the pass, and `T` the length of their longest completion.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from trl_ext.api.tensors import pad_advantages, pad_masks, pad_with_fallback
from trl_ext.api.types import Tokens, count_loss_tokens
from trl_ext.backend.facade import Backend
from trl_ext.backend.records import ForwardOutput, Model
from trl_ext.errors import PluginError, UsageError
from trl_ext.fast.packing import RolloutInput
from trl_ext.fast.paths import FAST_PATH_NAMES
from trl_ext.kernels import pad_rows, weighted_sum
from trl_ext.models.candidates import CandidateScorer
from trl_ext.models.distillation import HeadComparison, TeacherOutput
from trl_ext.models.forward import ForwardRunner, find_input_with_image
from trl_ext.pipeline import token_hooks
from trl_ext.pipeline.batch import Batch
from trl_ext.pipeline.pipeline import Pipeline
from trl_ext.training.pass_metrics import PassMetrics
from trl_ext.training.policy_loss import PolicyInputs, PolicyLoss, compute_vllm_correction
from trl_ext.utils.devices import upload, upload_arrays

_HOST = torch.device("cpu")
_LAG_METRIC = "lag/logp_difference"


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
    """`(B, T)`: the token weights that were applied, on the host unless a hook gave some. None for a dummy pass."""
    error: Exception | None = None
    """The first error that a hook raised. The pass is finished without that hook, so that the ranks stay in step."""


class PassLoss:
    """Computes the loss of each `TrainingPass` of one run."""

    def __init__(self, backend: Backend, forward: ForwardRunner, pipeline: Pipeline) -> None:
        self._backend, self._forward, self._pipeline = backend, forward, pipeline
        self._metrics = PassMetrics(backend.ranks)
        self._policy_loss = PolicyLoss(backend, self._metrics)

    def compute(self, model: Model, training_pass: TrainingPass) -> PassResult:
        """Run the model on the pass's rollouts, and return their loss. Every rank must call this equally often."""
        request = self._pipeline.models.comparison_request
        if request is None or training_pass.teacher_output is None:
            return self._compute_terms(model, training_pass, None)
        comparison = HeadComparison(training_pass.teacher_output, request.comparison)
        result = self._compute_terms(model, training_pass, comparison)
        return result._replace(loss=result.loss + comparison.zero_loss().to(result.loss))

    def log_metrics(self) -> None:
        """Log the metrics of each pass since the last call, which waits for the device. Every rank must call this."""
        for name, values in self._metrics.pop().items():
            for value in values:
                self._backend.log.add(name, value)

    def _compute_terms(
        self, model: Model, training_pass: TrainingPass, comparison: HeadComparison | None
    ) -> PassResult:
        """Add up the terms of the loss."""
        if not training_pass.indices:
            return PassResult(self._compute_dummy_loss(model, training_pass, comparison))
        batch, indices, pipeline, loop = training_pass.batch, training_pass.indices, self._pipeline, self._backend.loop
        rollouts, device = [batch.rollouts[i] for i in indices], self._backend.device
        mask, lengths = pad_masks(rollouts, _HOST), [count_loss_tokens(rollout) for rollout in rollouts]
        output, truncated_logps = self._run_model(model, training_pass, mask.shape[1], comparison)

        # 1. What the batch says of each token: its advantage, `Rollout.weight` times the weights of "batch" scope, and
        # its normalisation. A rollout with a plugin's objective has no policy loss.
        advantages = pad_advantages(rollouts, mask.shape[1], _HOST)
        applied_weights = _to_column([rollout.weight for rollout in rollouts])
        if any(batch.weights[i] is not None for i in indices):
            batch_weights = pad_rows([batch.weights[i] or () for i in indices], 1.0, width=mask.shape[1])
            applied_weights = applied_weights * batch_weights
        step_scale = loop.micro_batches_per_batch / loop.accumulation_steps
        scales = _to_column([training_pass.scales[i] * step_scale for i in indices])
        weighted = advantages * applied_weights * (scales * _to_column([not rollout.objective for rollout in rollouts]))
        advantages, weights, scales, weighted = upload_arrays(
            [values.numpy() for values in (advantages, applied_weights, scales, weighted)], device, np.float32
        )
        tokens = self._build_tokens(training_pass, output, advantages, upload(mask, device))
        tokens, trl_tokens = self._apply_truncation(training_pass, tokens, truncated_logps)
        if pipeline.has_lag:
            self._record_lag(trl_tokens, lengths)

        # 2. The weights from the `token_weights` hooks of this pass.
        error: Exception | None = None
        try:
            if (hook_weights := token_hooks.compute_micro_batch_weights(pipeline, tokens)) is not None:
                applied_weights = weights = weights * hook_weights
                weighted = weighted * hook_weights
        except (PluginError, UsageError) as hook_error:
            error = hook_error

        # 3. The policy loss.
        reported = None if batch.sampler_logps is None else [batch.sampler_logps[i] for i in indices]
        output, micro_batches = output._replace(logps=trl_tokens.logps), len(batch.micro_batches)
        loss = self._compute_policy_loss(
            PolicyInputs(output, trl_tokens.old_logps, weighted, tokens.mask, lengths, reported, micro_batches)
        )

        # 4. Plugins' objectives, on the rollouts that name them, and plugins' extra losses, on all rollouts.
        normalization = token_hooks.LossNormalization(token=scales, sequence=step_scale / len(batch.rollouts))
        comparison_fields = {} if comparison is None else comparison.to_token_fields(tokens.mask)
        weights = self._add_vllm_correction(weights, trl_tokens)
        try:
            for term in token_hooks.compute_objectives(pipeline, tokens, comparison_fields, weights, normalization):
                loss = loss + term
            for term in token_hooks.compute_extra_losses(pipeline, tokens, comparison_fields, normalization):
                loss = loss + term
        except (PluginError, UsageError) as hook_error:
            error = error or hook_error

        # 5. The KL penalty, on all rollouts.
        kl_tokens = tokens if pipeline.models.reference_key else trl_tokens  # a snapshot has no log-mass
        if self._backend.loss.beta and kl_tokens.ref_logps is not None:
            loss = loss + self._backend.loss.beta * self._compute_kl_penalty(kl_tokens, kl_tokens.ref_logps, scales)
        return PassResult(loss, applied_weights.expand(mask.shape), error)

    def _run_model(
        self, model: Model, training_pass: TrainingPass, width: int, comparison: HeadComparison | None
    ) -> tuple[ForwardOutput, Tensor]:
        """Do as `_run_forward` does for the pass's rollouts, and return `(B, width)` tensors."""
        inputs = [training_pass.inputs[i] for i in training_pass.indices]
        longest = max(1, *(len(rollout_input.completion_ids) for rollout_input in inputs))
        output, truncated_logps = self._run_forward(model, training_pass, inputs, longest, comparison)
        if missing := width - longest:  # the longest completion is fully masked, so the model did not run on it
            output = ForwardOutput(pad(output.logps, (0, missing)), pad(output.entropy, (0, missing)), output.aux_loss)
            truncated_logps = pad(truncated_logps, (0, missing))
        return output, truncated_logps

    def _build_tokens(
        self, training_pass: TrainingPass, output: ForwardOutput, advantages: Tensor, mask: Tensor
    ) -> Tokens:
        """Return the `Tokens` that hooks see."""
        batch, indices, current_logps = training_pass.batch, training_pass.indices, output.logps.detach()
        ref_logps = None
        if self._pipeline.uses_reference:
            ref_logps = pad_with_fallback([batch.ref_logps[i] for i in indices], current_logps, mask)
        stored_old_logps = batch.select_old_logps(indices, self._pipeline.clock.policy_has_moved)
        old_logps = sampler_logps = pad_with_fallback(stored_old_logps, current_logps, mask)
        if batch.sampler_logps is not None and self._pipeline.plugin_names:
            sampler_logps = pad_with_fallback([batch.sampler_logps[i] for i in indices], old_logps, mask)
        rows, groups = upload_arrays([indices, [batch.groups[i] for i in indices]], mask.device)
        return Tokens(
            logps=output.logps,
            old_logps=old_logps,
            sampler_logps=sampler_logps,
            ref_logps=ref_logps,
            entropy=output.entropy.detach(),
            advantages=advantages.expand_as(mask),
            mask=mask,
            rollouts=tuple(batch.rollouts[i] for i in indices),
            rows=rows,
            groups=groups,
        )

    def _apply_truncation(self, training_pass: TrainingPass, tokens: Tokens, logps: Tensor) -> tuple[Tokens, Tokens]:
        """Return the tokens for hooks, and those for TRL's loss, in which `logps` are normalised over candidate sets.

        vLLM's log-probs are normalised over the sets too. Hooks get them with each set's log-mass added, so that they
        can compare them with their other log-probs.
        """
        batch, indices, mask = training_pass.batch, training_pass.indices, tokens.mask
        if batch.truncations is None:
            return tokens, tokens
        truncations, log_mass = [batch.truncations[i] for i in indices], (tokens.logps - logps).detach()
        old_rows = batch.select_old_logps(indices, self._pipeline.clock.policy_has_moved)
        stored = [row and truncation.old_log_mass for row, truncation in zip(old_rows, truncations, strict=True)]
        old_log_mass = pad_with_fallback(stored, log_mass, mask)
        # Both differences are exactly 0 where the old log-probs are the current ones.
        old_logps = logps.detach() + (tokens.old_logps - tokens.logps.detach()) + (log_mass - old_log_mass)
        reported = [batch.sampler_logps[i] if batch.sampler_logps else None for i in indices]
        sampler_logps, ref_logps = pad_with_fallback(reported, old_logps, mask), tokens.ref_logps
        if ref_logps is not None:
            ref_logps = ref_logps - pad_with_fallback([row.ref_log_mass for row in truncations], log_mass, mask)
        return (
            replace(tokens, sampler_logps=tokens.old_logps + (sampler_logps - old_logps)),
            replace(tokens, logps=logps, old_logps=old_logps, sampler_logps=sampler_logps, ref_logps=ref_logps),
        )

    def _record_lag(self, tokens: Tokens, lengths: Sequence[int]) -> None:
        """Record how far the policy's log-probs of its own rollouts are from those that they were sampled with."""
        is_fresh = [rollout.fresh for rollout in tokens.rollouts]
        differences = torch.where(tokens.mask, tokens.logps.detach() - tokens.old_logps, 0.0).abs().sum(dim=1)
        sums = differences * upload(_to_column(is_fresh)[:, 0], differences.device)
        self._metrics.add_mean(_LAG_METRIC, sums, np.multiply(lengths, is_fresh).tolist())

    def _add_vllm_correction(self, weights: Tensor, tokens: Tokens) -> Tensor:
        """Return the token weights for plugins' objectives. TRL applies vLLM's correction only to its own loss."""
        args, needs = self._backend.args, self._pipeline.registry.needs
        is_corrected = [
            rollout.objective is not None and "corrects for the sampler" not in needs[rollout.objective].traits
            for rollout in tokens.rollouts
        ]
        if not (args.use_vllm and args.vllm_importance_sampling_correction and any(is_corrected)):
            return weights
        assert tokens.sampler_logps is not None
        correction = compute_vllm_correction(tokens.old_logps - tokens.sampler_logps, tokens.mask, args)
        return weights * torch.where(upload(_to_column(is_corrected).bool(), weights.device), correction, 1.0)

    def _run_forward(
        self,
        model: Model,
        training_pass: TrainingPass,
        inputs: Sequence[RolloutInput],
        width: int,
        comparison: HeadComparison | None,
    ) -> tuple[ForwardOutput, Tensor]:
        """Run the forward pass. Also return its log-probs with each normalised over any candidate set that it has."""
        batch = training_pass.batch
        scorer = CandidateScorer(batch.get_candidates(training_pass.indices)) if batch.truncations else None
        output = self._forward.run(
            model,
            inputs,
            width,
            aux_loss=self._backend.policy.has_aux_loss,
            image_input=find_input_with_image(training_pass.inputs),
            head_callback=comparison,
            head_observer=scorer,
        )
        return output, output.logps if scorer is None else scorer.normalize(output.logps)

    def _compute_policy_loss(self, inputs: PolicyInputs) -> Tensor:
        has_fast_paths = any(name in self._forward.paths for name in FAST_PATH_NAMES)
        return self._policy_loss.compute(inputs, may_bypass_trl=has_fast_paths)

    def _compute_kl_penalty(self, tokens: Tokens, ref_logps: Tensor, token_scales: Tensor) -> Tensor:
        """Return the KL penalty, before it is multiplied by β, and record the KL.

        It is the k3 estimator. With `use_bias_correction_kl` it is weighted by each token's importance ratio.
        """
        ref_log_ratio, log_ratio = ref_logps - tokens.logps, tokens.logps - tokens.old_logps
        kl = ref_log_ratio.exp() - ref_log_ratio - 1
        if self._backend.args.use_bias_correction_kl:
            kl = kl * log_ratio.exp()
        kl_weights = upload(_to_column([rollout.kl_weight for rollout in tokens.rollouts]), kl.device)
        lengths = [count_loss_tokens(rollout) if rollout.kl_weight else 0 for rollout in tokens.rollouts]
        self._metrics.add_mean("kl", torch.where(tokens.mask & (kl_weights != 0), kl.detach(), 0.0).sum(dim=1), lengths)
        return weighted_sum(kl, kl_weights * token_scales, tokens.mask)

    def _compute_dummy_loss(
        self, model: Model, training_pass: TrainingPass, comparison: HeadComparison | None
    ) -> Tensor:
        """Return a loss of 0 for a pass without rollouts.

        The pass takes part in the same collective operations as a real pass, and gives every trainable weight a
        gradient of 0.
        """
        width = 2  # TRL's metrics would take a single column for one value per rollout, and count it despite the mask
        eos = (self._backend.generation.tokenizer.eos_token_id,)
        output, logps = self._run_forward(model, training_pass, [RolloutInput(eos, eos)], width, comparison)
        output = output._replace(logps=logps)
        batch, zeros = training_pass.batch, torch.zeros_like(output.logps)
        reported = None if batch.sampler_logps is None else [None]
        loss = self._compute_policy_loss(
            PolicyInputs(output, output.logps.detach(), zeros, zeros.bool(), [0], reported, len(batch.micro_batches))
        )
        if self._backend.loss.beta:
            self._metrics.add_mean("kl", zeros[:, 0], [0])
        if self._pipeline.has_lag:
            self._metrics.add_mean(_LAG_METRIC, zeros[:, 0], [0])
        return loss * 0


def _to_column(values: Sequence[float]) -> Tensor:
    """Return one value for each rollout as a `(B, 1)` tensor on the host."""
    return torch.tensor(values, dtype=torch.float32, device=_HOST)[:, None]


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
