"""Random draws that do not depend on how rows are batched, and random selection with them."""

import torch
from torch import Tensor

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
