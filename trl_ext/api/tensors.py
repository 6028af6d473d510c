"""Rollouts as the padded tensors that token hooks see."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from trl_ext.api.types import Group, LogProbs, Rollout, Tokens, count_loss_tokens, flatten_groups
from trl_ext.kernels import pad_rows
from trl_ext.utils.packed import PackedValues, get_packed_field

LogProbsFunction = Callable[[list[Rollout]], list[LogProbs]]


def pad_advantages(rollouts: Sequence[Rollout], width: int, device: torch.device) -> Tensor:
    """The rows' advantages: `(B, 1)`, or `(B, width)` if any row has them per token."""
    values = [get_packed_field(rollout, "advantage") or 0.0 for rollout in rollouts]
    if not any(isinstance(value, PackedValues) for value in values):
        return torch.tensor(values, dtype=torch.float32, device=device)[:, None]
    rows = [
        value if isinstance(value, PackedValues) else PackedValues(np.broadcast_to(value, width)) for value in values
    ]
    return pad_rows(rows, width=width, device=device)


def pad_masks(rollouts: Sequence[Rollout], device: torch.device) -> Tensor:
    return pad_rows([get_packed_field(rollout, "mask") for rollout in rollouts], dtype=torch.bool, device=device)


def pad_with_fallback(rows: Sequence[Sequence[float] | None], fallback: Tensor, mask: Tensor) -> Tensor:
    """`rows` as a tensor, with `fallback` in rows that are None and outside the mask, where nothing may overflow."""
    if all(row is None for row in rows):
        return fallback
    values = pad_rows([row or () for row in rows], torch.nan, width=mask.shape[1], device=mask.device)
    return torch.where(mask & ~values.isnan(), values, fallback)


def build_tokens(
    rollouts: Sequence[Rollout],
    groups: Sequence[int],
    current: Sequence[LogProbs],
    old_logps: Sequence[Sequence[float] | None],
    device: torch.device,
) -> Tokens:
    """The rows with their `current` log-probs, without gradient. They are numbered from 0."""
    mask = pad_masks(rollouts, device)
    logps = pad_rows([get_packed_field(row, "logps") for row in current], width=mask.shape[1], device=device)
    return Tokens(
        logps=logps,
        old_logps=pad_with_fallback(old_logps, logps, mask),
        ref_logps=None,
        entropy=pad_rows([get_packed_field(row, "entropy") for row in current], width=mask.shape[1], device=device),
        advantages=pad_advantages(rollouts, mask.shape[1], device).expand_as(mask),
        mask=mask,
        rollouts=tuple(rollouts),
        rows=torch.arange(len(rollouts), device=device),
        groups=torch.tensor(groups, device=device),
    )


def compute_tokens(groups: Sequence[Group], read: LogProbsFunction, device: torch.device) -> Tokens:
    """The groups' rows, with log-probs from `read`. Values outside the mask mean nothing, so it gets no masked row."""
    rollouts, indices = flatten_groups(groups)
    results, unread = iter(read([row for row in rollouts if count_loss_tokens(row)])), LogProbs((), ())
    current = [next(results) if count_loss_tokens(row) else unread for row in rollouts]
    return build_tokens(
        rollouts, indices, current, [get_packed_field(row, "behaviour_logps") for row in rollouts], device
    )
