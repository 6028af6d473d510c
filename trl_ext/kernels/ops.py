"""Small tensor operations: padding, masked reductions, and random numbers that do not depend on batching."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trl_ext.utils.devices import upload
from trl_ext.utils.packed import as_array

_NUMPY_DTYPES = {torch.bool: np.bool_, torch.int64: np.int64, torch.float32: np.float32}
_LOW_32 = 0xFFFFFFFF


def pad_rows(
    rows: Sequence[Sequence[float]],
    fill: float = 0,
    *,
    width: int | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str | None = None,
) -> Tensor:
    """Pad rows of different lengths on the right with `fill`, and return them as one `(B, width)` tensor.

    `width` defaults to the length of the longest row. The result is sent to the device in one copy, without waiting.
    """
    width = max(map(len, rows), default=0) if width is None else width
    padded: NDArray[Any] = np.full((len(rows), width), fill, dtype=_NUMPY_DTYPES.get(dtype, np.float64))
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = as_array(row, padded.dtype) if isinstance(row, list | tuple) else row
    result = torch.from_numpy(padded).to(dtype)
    return result if device is None else upload(result, torch.device(device))


def _zero_outside_mask(values: Tensor, mask: Tensor) -> Tensor:
    """Return the values in at least float32, with 0 outside the mask."""
    return torch.where(mask, values.to(torch.promote_types(values.dtype, torch.float32)), 0.0)


def masked_row_mean(values: Tensor, /, mask: Tensor) -> Tensor:
    """Return the mean of each row's values inside the mask, as `(B,)`. A row with an empty mask gives 0."""
    return _zero_outside_mask(values, mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1)


def token_covariance(x: Tensor, /, y: Tensor, mask: Tensor) -> Tensor:
    """Return each token's term (x − x̄)(y − ȳ) of the covariance of `x` and `y`, as `(B, T)`.

    Both means are taken over all tokens inside the mask. The result is 0 outside the mask.
    """
    count = mask.sum().clamp(min=1)
    x, y = _zero_outside_mask(x, mask), _zero_outside_mask(y, mask)
    return _zero_outside_mask((x - x.sum() / count) * (y - y.sum() / count), mask)


def weighted_sum(values: Tensor, /, weights: Tensor, mask: Tensor) -> Tensor:
    """Return Σ values · weights over the tokens inside the mask.

    `weights` is `(B, T)` or `(B, 1)`, and gets no gradient. The sum is not normalised, so put any normalisation in the
    weights.
    """
    return (_zero_outside_mask(values, mask) * _zero_outside_mask(weights.detach(), mask)).sum()


def clipped_surrogate(
    log_ratio: Tensor, /, advantages: Tensor, weights: Tensor, mask: Tensor, lower: float = 0.0, upper: float = math.inf
) -> Tensor:
    """Return PPO's clipped loss, Σ −weights · min(ρA, clip(ρ, lower, upper) · A), over the tokens inside the mask.

    ρ is exp(log_ratio), and A is the advantage. `advantages` and `weights` are `(B, T)` or `(B, 1)`, and get no
    gradient.
    """
    advantages = _zero_outside_mask(advantages.detach(), mask)
    log_ratio, _ = clip_log_ratio(_zero_outside_mask(log_ratio, advantages != 0), advantages, lower, upper)
    return -(log_ratio.exp() * advantages * _zero_outside_mask(weights.detach(), mask)).sum()


def clip_log_ratio(log_ratio: Tensor, advantages: Tensor, lower: float, upper: float) -> tuple[Tensor, Tensor]:
    """Return the log of the ratio that PPO's loss multiplies by the advantage, and a mask of where it was clipped.

    A ratio is clipped if it lies beyond the bound towards which its advantage pushes it. Clipping comes before the
    exponential, so that a huge ratio which is clipped has a gradient of 0 and not NaN.
    """
    bounded = log_ratio.detach().clamp(math.log(lower) if lower > 0 else -math.inf, math.log(upper))
    is_clipped = (log_ratio.detach() - bounded) * advantages > 0
    return torch.where(is_clipped, bounded, log_ratio), is_clipped


def keyed_uniform(key: int, rows: Tensor, width: int) -> Tensor:
    """Return `(B, width)` uniform random numbers in [0, 1), in float32, for the B integer ids in `rows`.

    Each number depends only on the 64-bit `key`, its row's id and its column. So a row gets the same numbers however
    the rows are batched.
    """
    return keyed_uniform_at(key, rows, torch.arange(width, device=rows.device))


def keyed_uniform_at(key: int, rows: Tensor, columns: Tensor) -> Tensor:
    """Return the `(B, T)` numbers of `keyed_uniform` in any columns, which are given as `(B, T)` or `(T,)` integers."""
    by_row, by_column = _hash32_both(rows.long() & _LOW_32, columns.long())
    by_row, by_column = _hash32_both(by_row ^ (key & _LOW_32), by_column ^ ((key >> 32) & _LOW_32))
    return (_hash32((by_row[:, None] + by_column * 3) & _LOW_32) >> 8).float() / 2**24


def _hash32_both(rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Hash two small tensors as one, which takes half the launches."""
    hashed = _hash32(torch.cat([rows, columns.flatten()]))
    return hashed[: len(rows)], hashed[len(rows) :].view(columns.shape)


def _hash32(x: Tensor) -> Tensor:
    """Hash each 32-bit integer. The multipliers are below 2**31, so no product overflows int64."""
    x = x ^ (x >> 16)  # a new tensor, which may be as large as a batch, so the rest is done in place
    x.mul_(0x21F0AAAD).bitwise_and_(_LOW_32)
    x.bitwise_xor_(x >> 15).mul_(0x735A2D97).bitwise_and_(_LOW_32)
    return x.bitwise_xor_(x >> 15)


def select_in_window(
    values: Tensor, mask: Tensor, noise: Tensor, lower: float, upper: float, ratio: float, allowed: Tensor | None = None
) -> Tensor:
    """Select tokens at random from those with lower < value < upper, and return them as a `(B, T)` boolean mask.

    It selects max(1, floor(ratio · N)) tokens without replacement, where N is the number of tokens inside `mask`. If
    there are fewer candidates than that, it selects them all.

    Args:
        noise: One uniform random number for each token. The candidates with the lowest noise are selected, so passing a
            score here selects by rank.
        allowed: If given, only these tokens can be selected. The other tokens still count towards N.
    """
    candidates = mask & (values > lower) & (values < upper)
    if allowed is not None:
        candidates = candidates & allowed
    # In float32, rounding could move the product across a whole number.
    quota = (mask.sum().to(_widest_float(mask)) * ratio).floor().clamp(min=1)
    # Reading the quota would be a host sync. So take as many tokens as it could allow, and drop the rest on the device.
    max_quota = min(max(1, int(ratio * mask.numel())), mask.numel())
    order = torch.where(candidates, noise, torch.inf).flatten().topk(max_quota, largest=False).indices
    within_quota = torch.arange(max_quota, device=mask.device) < quota
    return torch.zeros_like(mask).flatten().scatter(0, order, within_quota).view(mask.shape) & candidates


def _widest_float(like: Tensor) -> torch.dtype:
    """Return the most precise float dtype that the tensor's device supports."""
    return torch.float32 if like.device.type == "mps" else torch.float64
