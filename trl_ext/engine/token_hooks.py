"""Calls the token hooks. Their values are checked on the device, and a fault is raised before the optimiser steps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from trl_ext.engine.block import flattened
from trl_ext.engine.pipeline import Pipeline
from trl_ext.kernels import clipped_surrogate, masked_row_mean, pad_rows, weighted_sum
from trl_ext.types import Group, LogProbs, Rollout, Surrogate, Tokens


class Scales(NamedTuple):
    """What turns a sum of losses into the batch's loss."""

    token: Tensor
    """`(B, 1)`"""
    sequence: float


def padded_advantages(rollouts: Sequence[Rollout], width: int, device: torch.device) -> Tensor:
    """`(B, 1)`, or `(B, width)` if any row has them per token."""
    values = [rollout.advantage or 0.0 for rollout in rollouts]
    if not any(isinstance(value, tuple) for value in values):
        return torch.tensor(values, dtype=torch.float32, device=device)[:, None]
    return pad_rows([v if isinstance(v, tuple) else (v,) * width for v in values], width=width, device=device)


def padded_or(rows: Sequence[Sequence[float] | None], fallback: Tensor, mask: Tensor) -> Tensor:
    """`rows` as a tensor, with `fallback` in rows that are None and outside the mask, where nothing may overflow."""
    if all(row is None for row in rows):
        return fallback
    values = pad_rows([row or () for row in rows], torch.nan, width=mask.shape[1], device=mask.device)
    return torch.where(mask & ~values.isnan(), values, fallback)


def as_tokens(
    rollouts: Sequence[Rollout],
    groups: Sequence[int],
    current: Sequence[LogProbs],
    old_logps: Sequence[Sequence[float] | None],
    device: torch.device,
) -> Tokens:
    """Without gradient. The rows are numbered from 0."""
    logps = pad_rows([row.logps for row in current], device=device)
    mask = pad_rows([rollout.mask for rollout in rollouts], dtype=torch.bool, device=device)
    return Tokens(
        logps=logps,
        old_logps=padded_or(old_logps, logps, mask),
        ref_logps=None,
        entropy=pad_rows([row.entropy for row in current], device=device),
        advantages=padded_advantages(rollouts, mask.shape[1], device).expand_as(mask),
        mask=mask,
        rollouts=tuple(rollouts),
        rows=torch.arange(len(rollouts), device=device),
        groups=torch.tensor(groups, device=device),
    )


def batch_weights(pipeline: Pipeline, groups: Sequence[Group]) -> list[tuple[float, ...] | None]:
    """Each row's token weights from the plugins in batch scope, or None where they are all 1."""
    owners = [name for name in pipeline.hooks.owners("token_weights") if pipeline.needs[name].token_scope == "batch"]
    rollouts, _ = flattened(groups)
    if not owners or not rollouts:
        return [None] * len(rollouts)
    with pipeline.ledger.timed(owners[0]):
        tokens = pipeline.runs[owners[0]].tokens(groups)
        weights = torch.where(tokens.mask, _product(pipeline, owners, tokens), 1.0).cpu()
        changed = (weights != 1).any(dim=1).tolist()
        return [
            tuple(weights[i, : len(rollout.completion_ids)].tolist()) if changed[i] else None
            for i, rollout in enumerate(rollouts)
        ]


def micro_batch_weights(pipeline: Pipeline, tokens: Tokens) -> Tensor:
    """The product of the other plugins' token weights, as `(B, T)` or `(B, 1)`."""
    owners = [name for name in pipeline.hooks.owners("token_weights") if pipeline.needs[name].token_scope != "batch"]
    with _on_micro_batch(pipeline):
        return _product(pipeline, owners, replace(tokens, logps=tokens.logps.detach()))


def objectives(pipeline: Pipeline, tokens: Tokens, weights: Tensor, scales: Scales) -> list[Tensor]:
    """The loss under each objective that a row names, as its share of the batch's."""
    with _on_micro_batch(pipeline):
        named = {rollout.objective for rollout in tokens.rollouts}
        owners = [name for name in pipeline.hooks.owners("objective") if name in named]
        return [_objective(pipeline, name, tokens, weights, scales) for name in owners]


def _objective(pipeline: Pipeline, name: str, tokens: Tokens, weights: Tensor, scales: Scales) -> Tensor:
    owned = torch.tensor([rollout.objective == name for rollout in tokens.rollouts], device=tokens.mask.device)
    mask = tokens.mask & owned[:, None]

    def reduce(result: object) -> Tensor:
        if isinstance(result, Surrogate):
            log_ratio = _shaped(result.log_ratio, [mask.shape])
            advantages, factors = _shaped(result.advantages, [mask.shape, owned[:, None].shape]), weights * scales.token
            loss = clipped_surrogate(log_ratio, advantages, factors, mask, result.lower, result.upper)
        elif (losses := _shaped(result, [mask.shape, owned.shape])).dim() == 2:
            loss = weighted_sum(losses, weights * scales.token, mask)
        else:  # a sequence's loss has no term for each token, so the weights go on the tokens' gradients
            logps.register_hook(lambda gradient: gradient * weights)  # type: ignore[no-untyped-call]
            losses = losses + losses.detach() * (masked_row_mean(weights.expand_as(mask), mask) - 1)  # for the log
            loss = torch.where(mask.any(dim=1), losses, 0.0).sum() * scales.sequence
        if not loss.requires_grad:
            raise ValueError("its loss has no gradient; compute it from tokens.logps")
        pipeline.ledger.record(name, "objective: its loss is not finite", "fault", ~loss.isfinite())
        return loss

    # Cut the gradient at the source: a NaN in another row's term would survive a mask on the result.
    logps = torch.where(mask, tokens.logps, tokens.logps.detach())
    return pipeline.call(name, "objective", reduce, tokens=replace(tokens, mask=mask, logps=logps))


def _product(pipeline: Pipeline, owners: Sequence[str], tokens: Tokens) -> Tensor:
    product = torch.ones(len(tokens.rollouts), 1, device=tokens.mask.device)
    check = partial(_shaped, shapes=[tokens.mask.shape, product.shape])
    for name in owners:
        weights = pipeline.call(name, "token_weights", check, tokens=tokens).detach().float()
        valid = weights.isfinite() & (weights >= 0)
        fault = (tokens.mask & ~valid).any()
        pipeline.ledger.record(name, "token_weights: a weight is negative or not finite", "fault", fault)
        product = product * torch.where(valid, weights, 0.0)
    return product


def _shaped(result: object, shapes: Sequence[torch.Size]) -> Tensor:
    if not isinstance(result, Tensor) or result.shape not in shapes:
        got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(f"it must return a tensor of shape {' or '.join(str(tuple(s)) for s in shapes)}, not {got}")
    return result


@contextmanager
def _on_micro_batch(pipeline: Pipeline) -> Iterator[None]:
    pipeline.ledger.on_micro_batch = True
    try:
        yield
    finally:
        pipeline.ledger.on_micro_batch = False
