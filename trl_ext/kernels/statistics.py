"""Masked means, covariance and reductions."""

import math

import torch
from torch import Tensor

from trl_ext.kernels.dispatch import with_triton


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
