"""The loss of one pass.

TRL's own `_compute_loss` gives the policy term and the entropy bonus. Every one of its surrogates is proportional to
the advantage, so the token weights and each row's share of the batch are folded into the advantages. Plugins'
objectives and the KL penalty are added here, since TRL can weight neither by row.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from trl_ext.adapter.forward import Output, forward
from trl_ext.adapter.seams import weighs_kl_by_sequence
from trl_ext.engine import token_hooks
from trl_ext.engine.block import Block, token_scales
from trl_ext.engine.pipeline import Pipeline
from trl_ext.engine.token_hooks import Scales, padded_advantages, padded_or
from trl_ext.errors import PluginError, UsageError
from trl_ext.fast.packing import Row
from trl_ext.kernels import masked_row_mean, pad_rows, weighted_sum
from trl_ext.patching import patched
from trl_ext.types import Tokens


class Pass(NamedTuple):
    block: Block
    rows: list[int]
    """Empty when the rank only has to keep step with the others."""
    scales: list[float]
    """`token_scales` of the whole block."""
    idle: bool
    """Whether no rank has any rows."""
    applied: list[tuple[list[int], Tensor]]
    """Receives the rows and their token weights."""


def pass_loss(trainer: Any, pipeline: Pipeline, model: Any, work: Pass) -> Tensor:
    if not work.rows:
        # With no tokens on any rank, TRL would log an entropy of 0.
        with patched(trainer, _metrics={"train": defaultdict(list)} if work.idle else trainer._metrics):
            return _idle_loss(trainer, model, work.block)
    args, block = trainer.args, work.block
    output, tokens, advantages = _forward(trainer, model, work, pipeline.uses_reference)
    mask, device = tokens.mask, tokens.mask.device
    weights = _column([rollout.weight for rollout in tokens.rollouts], device)
    with _raised_later(trainer):
        weights = weights * token_hooks.micro_batch_weights(pipeline, tokens)
    if any(block.weights[i] is not None for i in work.rows):
        weights = weights * pad_rows(
            [block.weights[i] or () for i in work.rows], 1.0, width=mask.shape[1], device=device
        )
    work.applied.append((work.rows, weights.expand_as(mask)))

    slots = _slots(trainer)
    share = slots / sum(map(len, block.segments))
    lengths = [sum(rollout.mask) for rollout in tokens.rollouts]
    trl_scales = token_scales(args.loss_type, lengths, [range(len(lengths))], args.max_completion_length)
    scales = [work.scales[i] * slots for i in work.rows]
    corrections = [
        0.0 if rollout.objective else scale / (trl_scale * share)
        for rollout, scale, trl_scale in zip(tokens.rollouts, scales, trl_scales, strict=True)
    ]
    advantages = advantages * weights * _column(corrections, device)
    sampler_logps = None if block.sampler_logps is None else [block.sampler_logps[i] for i in work.rows]
    loss: Tensor = share * _trl_loss(trainer, output, mask, advantages, tokens.old_logps, sampler_logps, sum(lengths))

    row_scales = _column(scales, device) / trainer.current_gradient_accumulation_steps
    sequence_scale = slots / len(block.rollouts) / trainer.current_gradient_accumulation_steps
    with _raised_later(trainer):
        loss = sum(token_hooks.objectives(pipeline, tokens, weights, Scales(row_scales, sequence_scale)), loss)
    if trainer.beta and tokens.ref_logps is not None:
        kl_weights = _column([rollout.kl_weight for rollout in tokens.rollouts], device)
        kl = _kl(args, tokens, tokens.ref_logps)
        loss = loss + trainer.beta * weighted_sum(kl, kl_weights * row_scales, mask)
        _log_kl(trainer, kl.detach(), mask & (kl_weights != 0))
    return loss


@contextmanager
def _raised_later(trainer: Any) -> Iterator[None]:
    """The other ranks are in the middle of a pass. They hear of a hook's error just before the optimiser steps."""
    try:
        yield
    except (PluginError, UsageError) as error:
        if trainer.accelerator.num_processes == 1:
            raise
        trainer._hook_error = trainer._hook_error or error


def _slots(trainer: Any) -> int:
    """TRL expects a batch to be this many equal micro-batches, and gives each the same share of the loss."""
    return int(trainer.args.steps_per_generation * trainer.accelerator.num_processes)


def _forward(trainer: Any, model: Any, work: Pass, reference: bool) -> tuple[Output, Tokens, Tensor]:
    """The last result is the advantages before they are spread over the tokens: `(B, 1)`, if the rows allow it."""
    block, device = work.block, trainer.accelerator.device
    rollouts = tuple(block.rollouts[i] for i in work.rows)
    mask = pad_rows([rollout.mask for rollout in rollouts], dtype=torch.bool, device=device)
    hides = trainer.aux_loss_enabled  # TRL hides a wholly masked completion from the model, and so from that loss
    rows = [
        Row(rollout.prompt_ids, () if hides and not any(rollout.mask) else rollout.completion_ids, block.left_pads[i])
        for i, rollout in zip(work.rows, rollouts, strict=True)
    ]
    output = forward(trainer, model, rows, mask.shape[1], trainer.fast_paths, trainer.aux_loss_enabled)
    current = output.logps.detach()
    advantages = padded_advantages(rollouts, mask.shape[1], device)
    tokens = Tokens(
        logps=output.logps,
        old_logps=padded_or([block.old_logps[i] for i in work.rows], current, mask),
        ref_logps=padded_or([block.ref_logps[i] for i in work.rows], current, mask) if reference else None,
        entropy=output.entropy.detach(),
        advantages=advantages.expand_as(mask),
        mask=mask,
        rollouts=rollouts,
        rows=torch.tensor(work.rows, device=device),
        groups=torch.tensor([block.groups[i] for i in work.rows], device=device),
    )
    return output, tokens, advantages


def _idle_loss(trainer: Any, model: Any, block: Block) -> Tensor:
    """Zero, by way of the same collectives as a real pass, and with a gradient of zero on every trained weight."""
    width = 2  # TRL's metrics would take a single column for one value per row, and count it despite the mask
    end = (trainer._tokenizer.eos_token_id,)
    output = forward(trainer, model, [Row(end, end)], width, trainer.fast_paths, trainer.aux_loss_enabled)
    zeros = torch.zeros_like(output.logps)
    sampler_logps = None if block.sampler_logps is None else [None]
    loss = _trl_loss(trainer, output, zeros.bool(), zeros, output.logps.detach(), sampler_logps, 0)
    if trainer.beta:
        _log_kl(trainer, zeros, zeros.bool())
    return loss * 0


def _trl_loss(
    trainer: Any,
    output: Output,
    mask: Tensor,
    advantages: Tensor,
    old_logps: Tensor,
    sampler_logps: Sequence[Sequence[float] | None] | None,
    token_count: int,
) -> Tensor:
    """TRL's loss without its KL penalty, as if every micro-batch were like this one."""
    level, shift = trainer.importance_sampling_level, torch.zeros_like(old_logps)
    if level == "sequence" and advantages.shape[1] > 1:
        # A shared ratio would spread each token's advantage over its whole row. GSPO-token has the same value, and
        # keeps them apart: it is the token-level loss with every token's log-ratio moved to the mean of its row.
        log_ratio = output.logps.detach() - old_logps
        level, shift = "token", log_ratio - masked_row_mean(log_ratio, mask)[:, None]
    ids = torch.zeros_like(mask, dtype=torch.long)  # TRL only hands them to the forward pass, which is done
    inputs = {
        "prompt_ids": ids[:, :0],
        "prompt_mask": ids[:, :0],
        "completion_ids": ids,
        "completion_mask": mask.long(),
        "advantages": advantages,
        "old_per_token_logps": old_logps + shift,
        "num_items_in_batch": torch.tensor(max(token_count, 1) * _slots(trainer), device=mask.device),
    }
    if sampler_logps is not None:  # TRL reads NaN as "no correction"
        inputs["sampling_per_token_logps"] = (
            padded_or(sampler_logps, torch.full_like(old_logps, torch.nan), mask) + shift
        )
    accelerator, gather = trainer.accelerator, trainer.accelerator.gather

    def gather_uneven(values: Tensor) -> Tensor:
        """TRL gathers a metric for each row, and here the ranks differ in rows. It skips NaN."""
        return cast(
            Tensor, gather(accelerator.pad_across_processes(values, pad_index=torch.nan) if values.dim() else values)
        )

    with (
        patched(trainer, beta=0.0, importance_sampling_level=level),
        patched(trainer, _get_per_token_logps_and_entropies=lambda *args, **kwargs: output),
        patched(accelerator, gather=gather_uneven),
    ):
        loss: Tensor = trainer._compute_loss(None, inputs)
    return loss


def _kl(args: Any, tokens: Tokens, ref_logps: Tensor) -> Tensor:
    """The k3 estimator, optionally weighted by the importance ratio."""
    gap, log_ratio = ref_logps - tokens.logps, tokens.logps - tokens.old_logps
    if args.importance_sampling_level == "sequence" and weighs_kl_by_sequence():
        log_ratio = masked_row_mean(log_ratio, tokens.mask)[:, None]
    kl = gap.exp() - gap - 1
    return kl * log_ratio.exp() if args.use_bias_correction_kl else kl


def _log_kl(trainer: Any, kl: Tensor, mask: Tensor) -> None:
    total, count = trainer.accelerator.reduce(torch.stack([torch.where(mask, kl, 0.0).sum(), mask.sum()]), "sum")
    trainer._metrics["train"]["kl"].append((total / count).item())  # TRL skips the NaN of a pass without tokens


def _column(values: Sequence[float], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)[:, None]
