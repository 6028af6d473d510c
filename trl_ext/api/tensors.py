"""Converts rollouts to the padded tensors that token hooks receive."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from trl_ext.api.types import Group, LogProbs, Rollout, Tokens, count_loss_tokens, flatten_groups
from trl_ext.kernels import pad_rows
from trl_ext.utils.packed import PackedValues, get_packed_field

LogProbsFunction = Callable[[list[Rollout]], list[LogProbs]]
"""A function that returns the policy's log-probs for each of the given rollouts."""


def pad_advantages(rollouts: Sequence[Rollout], width: int, device: torch.device) -> Tensor:
    """Return the advantages with shape `(B, 1)`, or `(B, width)` if any rollout has per-token advantages."""
    values = [get_packed_field(rollout, "advantage") or 0.0 for rollout in rollouts]
    if not any(isinstance(value, PackedValues) for value in values):
        return torch.tensor(values, dtype=torch.float32, device=device)[:, None]
    rows = [
        value if isinstance(value, PackedValues) else PackedValues(np.broadcast_to(value, width)) for value in values
    ]
    return pad_rows(rows, width=width, device=device)


def pad_masks(rollouts: Sequence[Rollout], device: torch.device) -> Tensor:
    """Return the loss masks as a boolean `(B, T)` tensor."""
    return pad_rows([get_packed_field(rollout, "mask") for rollout in rollouts], dtype=torch.bool, device=device)


def pad_with_fallback(rows: Sequence[Sequence[float] | None], fallback: Tensor, mask: Tensor) -> Tensor:
    """Pad `rows` to the shape of `mask`, and use `fallback` for rows that are None and outside the mask.

    Padding with `fallback`, and not with 0, keeps a ratio such as exp(fallback − result) from overflowing there.
    """
    if all(row is None for row in rows):
        return fallback
    values = pad_rows([row or () for row in rows], torch.nan, width=mask.shape[1], device=mask.device)
    return torch.where(mask & ~values.isnan(), values, fallback)


def build_tokens(
    rollouts: Sequence[Rollout],
    group_indices: Sequence[int],
    logprobs: Sequence[LogProbs],
    old_logps: Sequence[Sequence[float] | None],
    device: torch.device,
) -> Tokens:
    """Build `Tokens`, without gradient, from log-probs that are already computed. `Tokens.rows` counts from 0.

    Args:
        rollouts: The rollouts, one for each row of the tensors.
        group_indices: The index of each rollout's group.
        logprobs: Each rollout's log-probs and entropy under the current policy.
        old_logps: Each rollout's old log-probs, or None to use the current ones.
        device: Where to put the tensors.
    """
    mask = pad_masks(rollouts, device)
    logps = pad_rows([get_packed_field(result, "logps") for result in logprobs], width=mask.shape[1], device=device)
    return Tokens(
        logps=logps,
        old_logps=pad_with_fallback(old_logps, logps, mask),
        ref_logps=None,
        entropy=pad_rows(
            [get_packed_field(result, "entropy") for result in logprobs], width=mask.shape[1], device=device
        ),
        advantages=pad_advantages(rollouts, mask.shape[1], device).expand_as(mask),
        mask=mask,
        rollouts=tuple(rollouts),
        rows=torch.arange(len(rollouts), device=device),
        groups=torch.tensor(group_indices, device=device),
    )


def compute_tokens(groups: Sequence[Group], compute_logprobs: LogProbsFunction, device: torch.device) -> Tokens:
    """Compute the groups' log-probs, and return their rollouts as `Tokens`. Fully masked rollouts are not computed."""
    rollouts, group_indices = flatten_groups(groups)
    computed = iter(compute_logprobs([rollout for rollout in rollouts if count_loss_tokens(rollout)]))
    empty = LogProbs((), ())
    logprobs = [next(computed) if count_loss_tokens(rollout) else empty for rollout in rollouts]
    old_logps = [get_packed_field(rollout, "behaviour_logps") for rollout in rollouts]
    return build_tokens(rollouts, group_indices, logprobs, old_logps, device)
