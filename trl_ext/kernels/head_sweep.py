"""The one-pass head's sweep over tiles of the vocabulary, which its torch path and its Triton twin share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

TILES = {"cpu": (1024, 1024), "other": (4096, 32768)}
"""Tokens and vocabulary entries whose logits exist at one time."""
LOWEST_EXPONENT = -60.0
"""Smaller terms vanish in float32, and would become subnormal numbers, on which a CPU is very slow."""


class Running(NamedTuple):
    """A softmax in progress. Each is `(N,)`, and the sums are of e = exp(z − peak)."""

    peak: Tensor
    others: Tensor
    """Σ e, over all but the target."""
    moment: Tensor
    """Σ e · (z − peak), over all but the target."""
    target: Tensor
    """The target's z, once it has been seen."""


Fold = Callable[[Tensor, Tensor, Running, float], tuple[Tensor, Tensor, Running]]
"""(logits of a tile, the targets' columns in it, state, 1 / τ) -> (e without the target, decay of old sums, state).
It may overwrite the logits."""


def run(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None,
    temperature: float,
    fold: Fold,
    scale_rows: Callable[[Tensor, Tensor], Tensor],
) -> tuple[Tensor, Tensor]:
    with_gradient = hidden.requires_grad and torch.is_grad_enabled()
    tokens, columns = TILES["cpu" if hidden.is_cpu else "other"]
    with torch.no_grad(), torch.autocast("cpu" if hidden.is_meta else hidden.device.type, enabled=False):
        chunks = zip(torch.split(hidden, tokens), torch.split(targets, tokens), strict=True)
        parts = [_sweep(h, weight, y, bias, 1 / temperature, columns, fold, with_gradient) for h, y in chunks]
        logps, entropy, gradient = (torch.cat(part) for part in zip(*parts, strict=True))
    if with_gradient:
        logps = _KnownGradient.apply(hidden, logps, gradient, scale_rows)  # type: ignore[no-untyped-call]
    return logps, entropy


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None,
    scale: float,
    columns: int,
    fold: Fold,
    with_gradient: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    wide = torch.promote_types(hidden.dtype, torch.float32)
    state = Running(*(hidden.new_full(targets.shape, start, dtype=wide) for start in (-1e30, 0, 0, 0)))
    pull = hidden.new_zeros(hidden.shape if with_gradient else (len(hidden), 0), dtype=wide)  # Σ e · W[v]
    for start in range(0, len(weight), columns):
        tile = weight[start : start + columns].to(hidden.dtype)
        tile_bias = None if bias is None else bias[start : start + columns].to(hidden.dtype)
        terms, decay, state = fold(torch.nn.functional.linear(hidden, tile, tile_bias), targets - start, state, scale)
        if with_gradient:
            _add_product(pull.mul_(decay[:, None]), terms.to(tile.dtype), tile)
    gap = state.target - state.peak
    total = state.others + gap.exp()
    log_total = torch.log1p(state.others + gap.expm1())
    entropy = log_total - (state.moment + gap.exp() * gap) / total
    if with_gradient:
        pull = (weight[targets].to(hidden.dtype) * state.others[:, None] - pull) * (scale / total[:, None])
    return gap - log_total, entropy, pull


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    else:  # a GPU can keep a half-precision product unrounded
        total += torch.mm(a, b, out_dtype=total.dtype) if a.is_cuda else a @ b


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, logps: Tensor, gradient: Tensor, scale_rows: Any) -> Tensor:
        ctx.save_for_backward(gradient)
        ctx.scale_rows, ctx.dtype = scale_rows, hidden.dtype
        return logps.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.scale_rows(ctx.saved_tensors[0], upstream).to(ctx.dtype), None, None, None
