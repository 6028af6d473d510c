"""The policy loss of a pass, from advantages that already hold the token weights and the normalisation.

TRL's `_compute_loss` defines this loss, but it waits for the device to log each metric. So where the settings make
it PPO's clipped loss and nothing more, `clipped_policy_loss` computes it instead. That function must first match TRL's
on a small example, so a change in TRL turns it off. Everything else goes to TRL, and so does a run without fast paths.

In shapes, `B` is the number of rollouts in the pass, and `T` the length of their longest completion.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trl_ext.api.host import normalization_weights
from trl_ext.api.tensors import pad_with_fallback
from trl_ext.backend.facade import Backend
from trl_ext.backend.records import ForwardOutput, Settings
from trl_ext.kernels.ops import clip_log_ratio, masked_row_mean, pad_rows
from trl_ext.pipeline.batch import PerToken
from trl_ext.training.pass_metrics import PassMetrics
from trl_ext.utils.devices import upload_arrays


class PolicyInputs(NamedTuple):
    """What the policy loss needs of a pass."""

    output: ForwardOutput
    old_logps: Tensor
    advantages: Tensor
    """`(B, T)` or `(B, 1)`: each advantage times the factor that its token's loss has in the optimiser step's loss."""
    mask: Tensor
    lengths: Sequence[int]
    """The number of tokens in each row of the mask."""
    sampler_logps: Sequence[PerToken] | None
    """What vLLM or a `rollout_func` reported for each rollout, as in `Batch.sampler_logps`."""
    micro_batches: int
    """The number of micro-batches in the whole batch, on all ranks."""


def clipped_policy_loss(
    output: ForwardOutput,
    old_logps: Tensor,
    advantages: Tensor,
    mask: Tensor,
    bounds: tuple[float, float],
    level: str,
) -> tuple[Tensor, Tensor]:
    """Return PPO's loss, Σ −min(ρA, clip(ρ, *bounds) · A), and the sums for its metrics. It never waits for the device.

    At the "sequence" `level`, ρ has the value of the rollout's mean log-ratio, and the gradient of the token's own.
    That is GSPO-token, which equals GSPO unless a rollout's tokens differ in their advantages.

    Returns:
        The loss, and `(B, 3)` sums over each rollout: its entropy, its clipped tokens, and how many more of those were
        clipped at the upper bound than at the lower.
    """
    logps, advantages = output.logps.to(torch.promote_types(output.logps.dtype, torch.float32)), advantages * mask
    log_ratio = logps - old_logps
    if level == "sequence":
        log_ratio = logps - logps.detach() + masked_row_mean(log_ratio.detach(), mask)[:, None]
    log_ratio, is_clipped = clip_log_ratio(log_ratio, advantages, *bounds)
    sides = advantages.sign() * is_clipped
    sums = torch.stack([output.entropy.detach() * mask, sides.abs(), sides], dim=1).sum(dim=2)
    return -(log_ratio.exp() * advantages).sum(), sums


def compute_vllm_correction(log_ratio: Tensor, mask: Tensor, args: Settings) -> Tensor:
    """Return the weights of TRL's correction for vLLM, `(B, T)` or `(B, 1)`, from each token's log(π_old / π_vLLM)."""
    level, _, remedy = args.vllm_importance_sampling_mode.partition("_")
    log_ratio = torch.where(mask, log_ratio, 0.0)
    ratio = (log_ratio.sum(dim=1, keepdim=True) if level == "sequence" else log_ratio).exp()
    low, high = args.vllm_importance_sampling_clip_min, args.vllm_importance_sampling_clip_max
    truncated = ratio.clamp(low or 0.0, high)
    return truncated if remedy == "truncate" else torch.where(truncated == ratio, ratio, 0.0)


class PolicyLoss:
    """Computes the policy loss of one run's passes, with the entropy bonus and the router loss if the run has them."""

    def __init__(self, backend: Backend, metrics: PassMetrics) -> None:
        self._backend, self._metrics = backend, metrics

    def compute(self, inputs: PolicyInputs, may_bypass_trl: bool) -> Tensor:
        """Return the loss, and log or record its metrics. Every rank must call this."""
        if may_bypass_trl and self._backend.loss.is_plain_ppo and self._matches_trl:
            return self._compute_clipped(inputs, self._metrics)
        return self._compute_with_trl(inputs)

    def _compute_clipped(self, inputs: PolicyInputs, metrics: PassMetrics) -> Tensor:
        level, bounds = self._backend.args.importance_sampling_level, self._backend.loss.clip_bounds
        loss, sums = clipped_policy_loss(inputs.output, inputs.old_logps, inputs.advantages, inputs.mask, bounds, level)
        metrics.add_policy_sums(
            sums, inputs.lengths, by_rollout=level == "sequence" and inputs.advantages.shape[1] == 1
        )
        return loss

    def _compute_with_trl(self, inputs: PolicyInputs) -> Tensor:
        """Return the result of TRL's `_compute_loss`.

        TRL normalises a pass as if it were one of its own micro-batches. The advantages are normalised already, so each
        rollout's are divided by the weight that TRL will give it.
        """
        backend, (output, old_logps, advantages, mask, lengths, reported_logps, micro_batches) = self._backend, inputs
        args, trl_micro_batches = backend.args, backend.loop.micro_batches_per_batch
        # This factor multiplies TRL's whole loss, so that it also reaches the entropy bonus and an MoE's router loss.
        micro_batch_factor = trl_micro_batches / max(micro_batches, 1)
        trl_scales = normalization_weights(args.loss_type, lengths, [range(len(lengths))], args.max_completion_length)
        corrections = [[backend.loop.accumulation_steps / (scale * micro_batch_factor)] for scale in trl_scales]
        advantages = advantages * pad_rows(corrections, device=backend.device)

        level, shift = args.importance_sampling_level, torch.zeros_like(old_logps)
        if level == "sequence" and advantages.shape[1] > 1:
            # One ratio for the sequence would spread each token's advantage over the whole rollout. GSPO-token has the
            # same value and keeps the tokens apart: it is the token-level loss, with each token's log-ratio shifted to
            # the rollout's mean log-ratio.
            log_ratio = output.logps.detach() - old_logps
            level, shift = "token", log_ratio - masked_row_mean(log_ratio, mask)[:, None]
        sampler_logps = None
        if reported_logps is not None:
            # Where the sampler's log-probs are unknown, NaN tells TRL to apply no correction. But TRL's off-policy mask
            # would then never mask such a rollout, so with that mask the old log-probs stand in.
            has_off_policy_mask = args.off_policy_mask_threshold is not None
            fallback = old_logps if has_off_policy_mask else torch.full_like(shift, torch.nan)
            sampler_logps = pad_with_fallback(reported_logps, fallback, mask) + shift
        # dapo, cispo and vespo divide by the batch's token count. With this count they normalise as `trl_scales` says.
        batch_tokens = max(sum(lengths), 1) * trl_micro_batches
        return micro_batch_factor * backend.loss.policy_loss(
            output, mask, advantages, old_logps + shift, sampler_logps, level, batch_tokens
        )

    @cached_property
    def _matches_trl(self) -> bool:
        """Whether `clipped_policy_loss` gives TRL's loss, gradient and metrics on an example. If not, this warns."""
        backend, inputs, metrics = self._backend, _make_example(self._backend.device), PassMetrics(self._backend.ranks)
        with backend.log.capture_metrics() as trl_metrics:
            losses = self._compute_clipped(inputs, metrics), self._compute_with_trl(inputs)
        ours, trls = (
            {"loss": loss.tolist(), "gradient": torch.autograd.grad(loss, inputs.output.logps)[0].tolist()} | logged
            for loss, logged in zip(losses, (metrics.pop(), trl_metrics), strict=True)
        )
        differences = sorted(ours.keys() ^ trls.keys()) or [
            name for name in ours if not np.allclose(ours[name], trls[name], rtol=1e-4, atol=1e-5)
        ]
        if differences := backend.ranks.gather(differences):
            backend.log.warn(
                f"trl-ext's faster policy loss differs from this TRL's in {differences[0]!r}, so TRL's is used."
            )
        return not differences


def _make_example(device: torch.device) -> PolicyInputs:
    """Return ragged rollouts with ratios at 1, near it and far from it, for advantages of either sign."""
    lengths = [5, 4, 3, 5, 2, 4, 0]
    log_ratios = np.outer([1.1, -1.3, 1e-3, 0.9, -1.7, -1e-3, 0], [1, 0.013, 0, -0.47, 2.3])
    advantages = [[1.0], [0.4], [0.7], [-0.3], [-1.2], [-0.6], [0.5]]
    logps = -4 - np.sin(log_ratios.cumsum(axis=1))
    arrays = [logps, -logps, logps - log_ratios, advantages, np.arange(5) < np.c_[lengths]]
    current, entropy, old, weighted, mask = upload_arrays(arrays, device, np.float32)
    return PolicyInputs(ForwardOutput(current.requires_grad_(), entropy), old, weighted, mask.bool(), lengths, None, 1)
