"""From ragged rows to one tensor.

Masked means, covariance and reductions.

Random draws that do not depend on how rows are batched, and random selection with them.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trl_ext.kernels.dispatch import with_triton
from trl_ext.utils.packed import as_array

_STAGING = {torch.bool: np.bool_, torch.int64: np.int64, torch.float32: np.float32}


def pad_rows(
    rows: Sequence[Sequence[float]],
    fill: float = 0,
    *,
    width: int | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str | None = None,
) -> Tensor:
    """`(B, width)`, padded on the right with `fill`, and sent to the device in one copy."""
    width = max(map(len, rows), default=0) if width is None else width
    padded: NDArray[Any] = np.full((len(rows), width), fill, dtype=_STAGING.get(dtype, np.float64))
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = as_array(row, padded.dtype) if isinstance(row, list | tuple) else row
    return torch.from_numpy(padded).to(device=device, dtype=dtype)


def _masked(values: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, values.to(torch.promote_types(values.dtype, torch.float32)), 0.0)


@with_triton(lambda random: (random(5, 1300), random(5, 1300) > 0))
def masked_row_mean(values: Tensor, /, mask: Tensor) -> Tensor:
    """`(B,)`: the mean of each row under the mask, and 0 for an empty row."""
    return _masked(values, mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1)


@with_triton(lambda random: (random(5, 1300) + 1, random(5, 1300) - 1, random(5, 1300) > 0))
def token_covariance(x: Tensor, /, y: Tensor, mask: Tensor) -> Tensor:
    """`(B, T)`: (x − x̄)(y − ȳ), with both means over all tokens under the mask, and 0 outside it."""
    count = mask.sum().clamp(min=1)
    x, y = _masked(x, mask), _masked(y, mask)
    return _masked((x - x.sum() / count) * (y - y.sum() / count), mask)


@with_triton(lambda random: (random(5, 1300) + 1, random(5, 1).abs(), random(5, 1300) > 0))
def weighted_sum(values: Tensor, /, weights: Tensor, mask: Tensor) -> Tensor:
    """Σ values · weights under the mask. `weights` is `(B, T)` or `(B, 1)`, holds any normaliser, and is constant."""
    return (_masked(values, mask) * _masked(weights.detach(), mask)).sum()


@with_triton(
    lambda random: (random(5, 1300) / 4, random(5, 1300) + 1, random(5, 1).abs(), random(5, 1300) > 0, 0.8, 1.3)
)
def clipped_surrogate(
    log_ratio: Tensor, /, advantages: Tensor, weights: Tensor, mask: Tensor, lower: float = 0.0, upper: float = math.inf
) -> Tensor:
    """Σ −weights · min(ρA, clip(ρ, lower, upper) · A) under the mask, where ρ = exp(log_ratio).

    `advantages` and `weights` are `(B, T)` or `(B, 1)`, and constant.
    """
    log_ratio, advantages = _masked(log_ratio, mask), _masked(advantages.detach(), mask)
    # Clipped before the exponential, so that a huge ratio which is clipped has a gradient of 0 and not NaN.
    floor, ceiling = math.log(lower) if lower > 0 else -math.inf, math.log(upper)
    clipped = torch.where(advantages > 0, log_ratio.clamp(max=ceiling), log_ratio.clamp(min=floor))
    ratio = torch.where(advantages == 0, 0.0, clipped).exp()
    return -(ratio * advantages * _masked(weights.detach(), mask)).sum()


_LOW_32 = 0xFFFFFFFF


def _mix(x: Tensor) -> Tensor:
    """A 32-bit integer hash. The multipliers are below 2**31, so no product leaves int64."""
    x = x ^ (x >> 16)  # a new tensor, which may be as large as a batch, so the rest is done in place
    x.mul_(0x21F0AAAD).bitwise_and_(_LOW_32)
    x.bitwise_xor_(x >> 15).mul_(0x735A2D97).bitwise_and_(_LOW_32)
    return x.bitwise_xor_(x >> 15)


def keyed_uniform(key: int, rows: Tensor, width: int) -> Tensor:
    """`(B, width)` float32 in [0, 1). An entry depends only on the 64-bit `key`, its id in `rows`, and its column."""
    by_row = _mix(_mix(rows.long() & _LOW_32) ^ (key & _LOW_32))
    by_column = _mix(_mix(torch.arange(width, device=rows.device)) ^ ((key >> 32) & _LOW_32))
    return (_mix((by_row[:, None] + by_column * 3) & _LOW_32) >> 8).float() / 2**24


def select_in_window(
    values: Tensor, mask: Tensor, noise: Tensor, lower: float, upper: float, ratio: float, allowed: Tensor | None = None
) -> Tensor:
    """`(B, T)` boolean: a uniform draw, without replacement, from the tokens with lower < value < upper.

    It takes max(1, floor(ratio · N)) of them, or all if there are fewer, where N counts every token under the mask.
    Tokens outside `allowed` count towards N but are never drawn. `noise` holds one uniform draw for each token.
    The lowest are taken, so other values in its place select by rank.
    """
    candidates = mask & (values > lower) & (values < upper)
    if allowed is not None:
        candidates = candidates & allowed
    quota = (mask.sum().to(_widest(mask)) * ratio).floor().clamp(min=1)  # float32 could round it across a whole number
    # The quota lives on the device, so take as many as it could be, and discard the rest there.
    most = min(max(1, int(ratio * mask.numel())), mask.numel())
    order = torch.where(candidates, noise, torch.inf).flatten().topk(most, largest=False).indices
    within_quota = torch.arange(most, device=mask.device) < quota
    return torch.zeros_like(mask).flatten().scatter(0, order, within_quota).view(mask.shape) & candidates


def sample_categorical(weights: Tensor, noise: Tensor) -> Tensor:
    """`(B,)`: a column of each row, with probability proportional to its weight. `noise` is `(B, 2)` and uniform.

    It inverts the cumulative sum twice: for a block of columns, and then within that block. One sum over a whole
    vocabulary would be slower, and in float32 could not tell its rare tokens apart.
    """
    size = 256
    blocks = torch.nn.functional.pad(weights, (0, -weights.shape[1] % size)) if weights.shape[1] % size else weights
    blocks = blocks.reshape(len(weights), -1, size)
    block = _invert(blocks.sum(dim=2), noise[:, :1])
    return block * size + _invert(blocks[torch.arange(len(blocks), device=blocks.device), block], noise[:, 1:])


def _invert(weights: Tensor, noise: Tensor) -> Tensor:
    sums = weights.to(_widest(weights)).cumsum(dim=1)
    return (sums <= noise * sums[:, -1:]).sum(dim=1).clamp(max=weights.shape[1] - 1)


def _widest(like: Tensor) -> torch.dtype:
    return torch.float32 if like.device.type == "mps" else torch.float64
