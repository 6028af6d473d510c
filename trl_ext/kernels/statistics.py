"""Masked means, covariance and reduction."""

import torch
from torch import Tensor


def _masked(values: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, values.to(torch.promote_types(values.dtype, torch.float32)), 0.0)


def masked_row_mean(values: Tensor, mask: Tensor) -> Tensor:
    """`(B,)`: the mean of each row under the mask, and 0 for an empty row."""
    return _masked(values, mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1)


def token_covariance(x: Tensor, y: Tensor, mask: Tensor) -> Tensor:
    """`(B, T)`: (x − x̄)(y − ȳ), with both means over all tokens under the mask, and 0 outside it."""
    count = mask.sum().clamp(min=1)
    x, y = _masked(x, mask), _masked(y, mask)
    return _masked((x - x.sum() / count) * (y - y.sum() / count), mask)


def weighted_sum(values: Tensor, weights: Tensor, mask: Tensor) -> Tensor:
    """Σ values · weights under the mask. `weights` is `(B, T)` or `(B, 1)`, holds any normaliser, and is constant."""
    return (_masked(values, mask) * _masked(weights.detach(), mask)).sum()
