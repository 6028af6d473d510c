"""The Triton implementation of each kernel. `dispatch` finds it by the name of the torch function.

The torch functions in `head` and `divergence` document the arguments and results. Only `dispatch` imports this
module, so that Triton stays optional.
"""

from contextlib import nullcontext
from typing import Any

import torch
import triton
from torch import Tensor

from trl_ext.kernels.divergence import sweep_divergence, sweep_top_k
from trl_ext.kernels.divergence_tiles import ComparisonSteps, DivergenceFormula, HeadInputs, HeadOutputs
from trl_ext.kernels.head import (
    LOWEST_EXPONENT,
    GatherWeights,
    LogitTransform,
    RunningSoftmax,
    TiledHead,
    no_gather,
    sweep_head,
)
from trl_ext.kernels.triton_kernels import (
    divergence_kernel,
    fold_kernel,
    probabilities_kernel,
    terms_kernel,
    totals_kernel,
)

BLOCK = 1024


def trainable_head(
    hidden: Tensor,
    /,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None,
    transform: LogitTransform,
    gather_weights: GatherWeights = no_gather,
) -> tuple[Tensor, Tensor]:
    """Compute `head.trainable_head` with Triton."""
    return sweep_head(hidden, targets, TiledHead(weight, bias, transform, _fold_tile), gather_weights)


def head_divergence(
    hidden: Tensor,
    /,
    weight: Tensor,
    bias: Tensor | None,
    transform: LogitTransform,
    other: HeadInputs,
    formula: DivergenceFormula,
    gather_weights: GatherWeights,
) -> Tensor:
    """Compute `divergence.head_divergence` with Triton."""
    return sweep_divergence(HeadInputs(hidden, weight, bias, transform), other, formula, gather_weights, _STEPS)


def head_top_k(
    hidden: Tensor,
    /,
    weight: Tensor,
    bias: Tensor | None,
    transform: LogitTransform,
    other: HeadInputs,
    k: int,
    rank_by_other: bool,
    gather_weights: GatherWeights,
) -> tuple[Tensor, Tensor]:
    """Compute `divergence.head_top_k` with Triton."""
    return sweep_top_k(HeadInputs(hidden, weight, bias, transform), other, k, rank_by_other, gather_weights, _STEPS)


def _fold_tile(
    output: Tensor, columns: Tensor, state: RunningSoftmax, transform: LogitTransform
) -> tuple[Tensor, Tensor, RunningSoftmax]:
    """Add one tile to the online softmax. This is the Triton implementation of `FoldTile`."""
    tile, out = output.contiguous(), _empty(output, 5, len(output))
    numbers = float(transform.scale), float(transform.cap or 0), LOWEST_EXPONENT
    _launch(fold_kernel, tile, False, tile, columns.contiguous(), *state, out, *numbers)
    return tile, out[4], RunningSoftmax(*out[:4])


def _normalise(outputs: HeadOutputs) -> None:
    """Compute `divergence_tiles.normalise` with Triton."""
    values, _, *transform = _outputs_arguments(outputs)
    peaks, totals = _empty(values, 2, len(values), triton.cdiv(values.shape[1], BLOCK))
    _launch(totals_kernel, values, True, values, peaks, totals, *transform)
    peak = peaks.amax(dim=1, keepdim=True)
    total = (totals * (peaks - peak).exp()).sum(dim=1, keepdim=True)
    torch.cat([peak, total.log()], dim=1, out=outputs.normaliser)


def _write_probabilities(outputs: HeadOutputs) -> None:
    """Compute `divergence_tiles.write_probabilities` with Triton."""
    _launch(probabilities_kernel, outputs.values, True, *_outputs_arguments(outputs))


def _sum_divergence(own: HeadOutputs, other: HeadOutputs, formula: DivergenceFormula, with_terms: bool) -> Tensor:
    """Compute `divergence_tiles.sum_divergence` with Triton."""
    _normalise(own)
    _normalise(other)
    by_block = _empty(own.values, len(own.values), triton.cdiv(own.values.shape[1], BLOCK), 2)
    _launch(
        divergence_kernel,
        own.values,
        True,
        *_outputs_arguments(own),
        *_outputs_arguments(other),
        *_formula_arguments(formula),
        by_block,
    )
    sums = by_block.sum(dim=1)
    if with_terms:
        _write_terms(own, other, formula, sums)
    return sums


def _write_terms(own: HeadOutputs, other: HeadOutputs, formula: DivergenceFormula, sums: Tensor) -> None:
    """Compute `divergence_tiles.write_terms` with Triton."""
    _launch(
        terms_kernel,
        own.values,
        True,
        *_outputs_arguments(own),
        *_outputs_arguments(other),
        *_formula_arguments(formula),
        sums,
    )


_STEPS = ComparisonSteps(_normalise, _write_probabilities, _sum_divergence, _write_terms)


def _outputs_arguments(outputs: HeadOutputs) -> tuple[Tensor, Tensor, float, float]:
    """Return the kernel arguments for a head's outputs: values, normaliser, scale and cap. A cap of 0 means no cap."""
    return outputs.values, outputs.normaliser, float(outputs.transform.scale), float(outputs.transform.cap or 0)


def _formula_arguments(formula: DivergenceFormula) -> tuple[float, ...]:
    """Return the kernel arguments for a formula: mix, 1 − mix, the cap and the lowest exponent."""
    cap = 1e38 if formula.cap is None else min(formula.cap, 1e38)  # an infinity would be passed as fp64
    return float(formula.mix), 1.0 - formula.mix, float(cap), LOWEST_EXPONENT


def _launch(kernel: Any, like: Tensor, by_block: bool, *arguments: Any) -> None:
    """Launch a kernel with one program per row of `like`, or with `by_block` one per block of each row."""
    rows, width = like.shape
    with torch.cuda.device(like.device) if like.is_cuda else nullcontext():
        kernel[(rows, triton.cdiv(width, BLOCK)) if by_block else (rows,)](*arguments, width, BLOCK=BLOCK)


def _empty(like: Tensor, *shape: int) -> Tensor:
    """Allocate a float32 tensor on the device of `like`."""
    return like.new_empty(shape, dtype=torch.float32)
