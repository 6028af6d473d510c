"""A language-model head in one pass over the vocabulary.

With z = (W h + b) / τ and p = softmax(z), the gradient of log p[y] for h is (W[y] − Σ p[v] W[v]) / τ. That comes out
of the same sweep as the log-prob, so for a frozen head the backward pass is one multiplication, and no logits are kept
or recomputed. The target is left out of the sum and enters as (1 − p[y]) W[y], so that confident tokens lose nothing
to cancellation. Under a soft cap, each W[v] is weighted by the cap's slope there.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trl_ext.kernels.dispatch import with_triton
from trl_ext.kernels.head_sweep import no_gather, run
from trl_ext.kernels.head_tiles import LOWEST_EXPONENT, Head, LogitTransform, RunningSoftmax
from trl_ext.kernels.head_training import GatherWeights


def one_pass_head(
    hidden: Tensor, /, weight: Tensor, targets: Tensor, bias: Tensor | None = None, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    """The log-prob of each target, with its gradient for `hidden`, and the entropy, without gradient.

    `hidden` is `(N, D)`, `weight` is `(V, D)` and constant, and `targets` is `(N,)`. The products have the dtype of
    `hidden`. Memory is one tile of logits, and `(N, D)` for the gradient.
    """
    return trainable_head(
        hidden, weight.detach(), targets, None if bias is None else bias.detach(), LogitTransform(1 / temperature)
    )


def _frozen(random: Callable[..., Tensor]) -> tuple[Any, ...]:
    return random(9, 32), random(4500, 32) / 3, random(9, 4500).argmax(dim=1), random(4500), LogitTransform(1.4)


def _trained_and_capped(random: Callable[..., Tensor]) -> tuple[Any, ...]:
    """With more tokens than can keep their terms."""
    weight, bias = (random(1100, 8) / 2).requires_grad_(), random(1100).requires_grad_()
    return random(20, 8), weight, random(20, 1100).argmax(dim=1), bias, LogitTransform(1.4, cap=3.0)


@with_triton(_frozen, _trained_and_capped)
def trainable_head(
    hidden: Tensor,
    /,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None,
    curve: LogitTransform,
    gathering: GatherWeights = no_gather,
) -> tuple[Tensor, Tensor]:
    """`one_pass_head` with any `curve`, and with a gradient for `weight` and `bias` too, if they require one.

    They must be whole during the call. The backward pass of a trained head reads them again, within `gathering`.
    """
    return run(hidden, targets, Head(weight, bias, curve, _fold), gathering, _scale_rows)


def _fold(
    output: Tensor, columns: Tensor, state: RunningSoftmax, curve: LogitTransform
) -> tuple[Tensor, Tensor, RunningSoftmax]:
    z, slope = output.to(state.peak.dtype), None
    if curve.cap is not None:
        slope = z.div_(curve.cap).tanh_().square().neg_().add_(1)
        z *= curve.cap * curve.scale
    elif curve.scale != 1:
        z *= curve.scale
    here, column = (columns >= 0) & (columns < z.shape[1]), columns.clamp(0, z.shape[1] - 1)[:, None]
    target = torch.where(here, z.gather(1, column)[:, 0], state.target)
    peak = torch.maximum(state.peak, z.amax(dim=1))
    terms = z.sub_(peak[:, None]).clamp_(min=LOWEST_EXPONENT).exp()
    terms.scatter_(1, column, terms.gather(1, column) * ~here[:, None])
    drop = state.peak - peak
    decay = drop.exp()
    moment = decay * (state.moment + drop * state.others) + z.mul_(terms).sum(dim=1)
    state = RunningSoftmax(peak, decay * state.others + terms.sum(dim=1), moment, target)
    return terms if slope is None else terms.mul_(slope), decay, state


def _scale_rows(rows: Tensor, factors: Tensor) -> Tensor:
    return rows * factors[:, None]
