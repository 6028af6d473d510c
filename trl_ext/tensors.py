"""Rollouts as the padded tensors that token hooks see."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from trl_ext.kernels import pad_rows
from trl_ext.packed import Packed, stored
from trl_ext.types import Group, LogProbs, Rollout, Tokens, covered, flattened

Reader = Callable[[list[Rollout]], list[LogProbs]]


def padded_advantages(rollouts: Sequence[Rollout], width: int, device: torch.device) -> Tensor:
    """The rows' advantages: `(B, 1)`, or `(B, width)` if any row has them per token."""
    values = [stored(rollout, "advantage") or 0.0 for rollout in rollouts]
    if not any(isinstance(value, Packed) for value in values):
        return torch.tensor(values, dtype=torch.float32, device=device)[:, None]
    rows = [value if isinstance(value, Packed) else Packed(np.broadcast_to(value, width)) for value in values]
    return pad_rows(rows, width=width, device=device)


def padded_masks(rollouts: Sequence[Rollout], device: torch.device) -> Tensor:
    return pad_rows([stored(rollout, "mask") for rollout in rollouts], dtype=torch.bool, device=device)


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
    mask = padded_masks(rollouts, device)
    logps = pad_rows([stored(row, "logps") for row in current], width=mask.shape[1], device=device)
    return Tokens(
        logps=logps,
        old_logps=padded_or(old_logps, logps, mask),
        ref_logps=None,
        entropy=pad_rows([stored(row, "entropy") for row in current], width=mask.shape[1], device=device),
        advantages=padded_advantages(rollouts, mask.shape[1], device).expand_as(mask),
        mask=mask,
        rollouts=tuple(rollouts),
        rows=torch.arange(len(rollouts), device=device),
        groups=torch.tensor(groups, device=device),
    )


def read_tokens(groups: Sequence[Group], read: Reader, device: torch.device) -> Tokens:
    """The groups' rows, with log-probs from `read`. Values outside the mask mean nothing, so it gets no masked row."""
    rollouts, indices = flattened(groups)
    results, unread = iter(read([row for row in rollouts if covered(row)])), LogProbs((), ())
    current = [next(results) if covered(row) else unread for row in rollouts]
    return as_tokens(rollouts, indices, current, [stored(row, "behaviour_logps") for row in rollouts], device)
