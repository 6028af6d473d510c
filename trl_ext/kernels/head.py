"""A frozen language-model head in one pass over the vocabulary.

With z = (W h + b) / τ and p = softmax(z), the gradient of log p[y] for h is (W[y] − Σ p[v] W[v]) / τ. That comes out
of the same sweep as the log-prob, so the backward pass is one multiplication, and no logits are kept or recomputed.
The target is left out of the sum and enters as (1 − p[y]) W[y], so that confident tokens lose nothing to cancellation.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trl_ext.kernels.dispatch import with_triton
from trl_ext.kernels.head_sweep import LOWEST_EXPONENT, Running, run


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
