"""A frozen language-model head in one pass over the vocabulary.

With z = (W h + b) / τ and p = softmax(z), the gradient of log p[y] for h is (W[y] − Σ p[v] W[v]) / τ. That comes out
of the same sweep as the log-prob, so the backward pass is one multiplication, and no logits are kept or recomputed.
The target is left out of the sum and enters as (1 − p[y]) W[y], so that confident tokens lose nothing to cancellation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trl_ext.kernels.dispatch import with_triton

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


def _example(random: Callable[..., Tensor]) -> tuple[Any, ...]:
    return random(9, 32), random(4500, 32) / 3, random(9, 4500).argmax(dim=1), random(4500), 0.7


@with_triton(_example)
def one_pass_head(
    hidden: Tensor, /, weight: Tensor, targets: Tensor, bias: Tensor | None = None, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    """The log-prob of each target, with its gradient for `hidden`, and the entropy, without gradient.

    `hidden` is `(N, D)`, `weight` is `(V, D)` and constant, and `targets` is `(N,)`. The products have the dtype of
    `hidden`. Memory is one tile of logits, and `(N, D)` for the gradient.
    """
    return run(hidden, weight, targets, bias, temperature, _fold, _scale_rows)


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


def _fold(logits: Tensor, columns: Tensor, state: Running, scale: float) -> tuple[Tensor, Tensor, Running]:
    z = logits.to(state.peak.dtype)
    if scale != 1:
        z *= scale
    here, column = (columns >= 0) & (columns < z.shape[1]), columns.clamp(0, z.shape[1] - 1)[:, None]
    target = torch.where(here, z.gather(1, column)[:, 0], state.target)
    peak = torch.maximum(state.peak, z.amax(dim=1))
    terms = z.sub_(peak[:, None]).clamp_(min=LOWEST_EXPONENT).exp()
    terms.scatter_(1, column, terms.gather(1, column) * ~here[:, None])
    drop = state.peak - peak
    decay = drop.exp()
    moment = decay * (state.moment + drop * state.others) + z.mul_(terms).sum(dim=1)
    return terms, decay, Running(peak, decay * state.others + terms.sum(dim=1), moment, target)


def _scale_rows(rows: Tensor, factors: Tensor) -> Tensor:
    return rows * factors[:, None]


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, logps: Tensor, gradient: Tensor, scale_rows: Any) -> Tensor:
        ctx.save_for_backward(gradient)
        ctx.scale_rows, ctx.dtype = scale_rows, hidden.dtype
        return logps.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.scale_rows(ctx.saved_tensors[0], upstream).to(ctx.dtype), None, None, None
