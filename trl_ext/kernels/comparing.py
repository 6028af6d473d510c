"""Two models' distributions at the same positions, from their hidden states and heads.

Each side's products have the dtype of its hidden states, and the results are float32 at least. The weight of `own` must
be whole during the call. The backward pass reads it again, within `gathering`, for a top k and for a trained head. For
a trained head it also reads `other` again, which must be whole and unchanged until then.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from trl_ext.kernels.compare_sweep import sweep_divergence, sweep_top_k
from trl_ext.kernels.compare_tiles import HeadInputs
from trl_ext.kernels.dispatch import with_triton
from trl_ext.kernels.divergence_tiles import TORCH_STEPS, DivergenceFormula
from trl_ext.kernels.head_sweep import no_gather
from trl_ext.kernels.head_tiles import LogitTransform
from trl_ext.kernels.head_training import GatherWeights

__all__ = ["HeadInputs", "compute_divergence", "compute_top_k_logps"]


def compute_divergence(
    own: HeadInputs, other: HeadInputs, mix: float, cap: float | None, gathering: GatherWeights = no_gather
) -> Tensor:
    """`(N,)`: what `models.Divergence` describes, with gradient for `own` alone."""
    return head_divergence(
        own.hidden, own.weight, own.bias, own.curve, _constant(other), DivergenceFormula(mix, cap), gathering
    )


def compute_top_k_logps(
    own: HeadInputs, other: HeadInputs, k: int, rank_by_other: bool, gathering: GatherWeights = no_gather
) -> tuple[Tensor, Tensor]:
    """`(N, k)` each, likeliest first: both models' log-probs of one's top k, with gradient for `own` alone.

    If the vocabulary has fewer than k entries, there is a column for each.
    """
    return head_top_k(own.hidden, own.weight, own.bias, own.curve, _constant(other), k, rank_by_other, gathering)


def _constant(side: HeadInputs) -> HeadInputs:
    return HeadInputs(
        side.hidden.detach(), side.weight.detach(), None if side.bias is None else side.bias.detach(), side.curve
    )


def _example(soft_cap: float | None, request: tuple[Any, ...], random: Callable[..., Tensor]) -> tuple[Any, ...]:
    """A trained head, with more tokens than can keep their terms."""
    other = HeadInputs(random(6, 8), random(1100, 8) / 2, None, LogitTransform(0.8, soft_cap))
    weight, bias = random(1110, 4).requires_grad_(), random(1110).requires_grad_()
    return random(6, 4), weight, bias, LogitTransform(1.4, soft_cap), other, *request, no_gather


@with_triton(
    partial(_example, None, (DivergenceFormula(0.0, 0.05),)),
    partial(_example, None, (DivergenceFormula(1.0, 0.05),)),
    partial(_example, 3.0, (DivergenceFormula(0.3, None),)),
)
def head_divergence(
    hidden: Tensor,
    /,
    weight: Tensor,
    bias: Tensor | None,
    curve: LogitTransform,
    other: HeadInputs,
    formula: DivergenceFormula,
    gathering: GatherWeights,
) -> Tensor:
    """`compute_divergence`, with `own` in parts, as `dispatch` needs it."""
    return sweep_divergence(HeadInputs(hidden, weight, bias, curve), other, formula, gathering, TORCH_STEPS)


@with_triton(partial(_example, 3.0, (3, True)))
def head_top_k(
    hidden: Tensor,
    /,
    weight: Tensor,
    bias: Tensor | None,
    curve: LogitTransform,
    other: HeadInputs,
    k: int,
    of_other: bool,
    gathering: GatherWeights,
) -> tuple[Tensor, Tensor]:
    """`compute_top_k_logps`, with `own` in parts, as `dispatch` needs it."""
    return sweep_top_k(HeadInputs(hidden, weight, bias, curve), other, k, of_other, gathering, TORCH_STEPS)
