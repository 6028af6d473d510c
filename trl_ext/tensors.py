"""Rollouts as the padded tensors that token hooks see."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trl_ext.kernels import pad_rows
from trl_ext.types import LogProbs, Rollout, Tokens


def padded_advantages(rollouts: Sequence[Rollout], width: int, device: torch.device) -> Tensor:
    """The rows' advantages: `(B, 1)`, or `(B, width)` if any row has them per token."""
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
    """The rows with their `current` log-probs, without gradient. They are numbered from 0."""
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
