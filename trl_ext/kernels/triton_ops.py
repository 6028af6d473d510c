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
    TiledHead,
    no_gather,
    sweep_head,
    tile_shape,
)
from trl_ext.kernels.triton_kernels import (
    divergence_kernel,
    fold_kernel,
    normalise_kernel,
    overwrite_kernel,
    probabilities_kernel,
    terms_kernel,
)

BLOCK, WARPS = 4096, 16
"""With these, each thread loads 16 bytes of half-precision outputs at once."""
FOLD_REGISTERS = 64
"""With this many registers for a thread, a multiprocessor holds two rows of `fold_kernel`, so one can load while the
other computes. A soft cap needs more registers, and only NVIDIA's compiler takes such a limit."""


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
    output: Tensor, targets: Tensor, start: int, state: Tensor, transform: LogitTransform, weighted_rows: Tensor | None
) -> Tensor:
    """Compute `head._fold_tile` with Triton."""
    new_state = torch.empty_like(state)
    rows = (state, 0) if weighted_rows is None else (weighted_rows, weighted_rows.shape[1])
    arguments = output, targets, start, state, new_state, *rows, *_transform_arguments(transform), LOWEST_EXPONENT
    limit = {"maxnreg": FOLD_REGISTERS} if transform.cap is None and torch.version.hip is None else {}
    _launch(fold_kernel, output, False, *arguments, block=triton.next_power_of_2(tile_shape(output)[1]), **limit)
    return new_state


def _normalise(outputs: HeadOutputs) -> None:
    """Compute `divergence_tiles.normalise` with Triton."""
    _launch(normalise_kernel, outputs.values, False, *_outputs_arguments(outputs))


def _write_probabilities(outputs: HeadOutputs) -> None:
    """Compute `divergence_tiles.write_probabilities` with Triton."""
    _launch(probabilities_kernel, outputs.values, True, *_outputs_arguments(outputs))


def _sum_divergence(own: HeadOutputs, other: HeadOutputs, formula: DivergenceFormula, with_terms: bool) -> Tensor:
    """Compute `divergence_tiles.sum_divergence` with Triton."""
    _normalise(own)
    _normalise(other)
    sums = torch.empty_like(own.normaliser)
    arguments = *_outputs_arguments(own), *_outputs_arguments(other), *_formula_arguments(formula), sums
    _launch(divergence_kernel, own.values, False, *arguments)
    if with_terms:
        _write_terms(own, other, formula, sums)
    return sums


def _write_terms(own: HeadOutputs, other: HeadOutputs, formula: DivergenceFormula, sums: Tensor) -> None:
    """Compute `divergence_tiles.write_terms` with Triton."""
    arguments = *_outputs_arguments(own), *_outputs_arguments(other), *_formula_arguments(formula), sums
    _launch(terms_kernel, own.values, True, *arguments)


def _overwrite_entries(tile: Tensor, start: int, ids: Tensor, values: Tensor) -> None:
    """Compute `divergence_tiles.overwrite_entries` with Triton. All three tensors must be contiguous."""
    _launch(overwrite_kernel, ids, True, tile, tile.shape[1], start, ids, values)


_STEPS = ComparisonSteps(_normalise, _write_probabilities, _sum_divergence, _write_terms, _overwrite_entries)


def _outputs_arguments(outputs: HeadOutputs) -> tuple[Tensor, Tensor, float, float | None]:
    """Return the kernel arguments for a head's outputs: values, normaliser, scale and cap."""
    return outputs.values, outputs.normaliser, *_transform_arguments(outputs.transform)


def _transform_arguments(transform: LogitTransform) -> tuple[float, float | None]:
    """Return the scale and the cap. Given None for the cap, Triton compiles a kernel without its arithmetic."""
    return float(transform.scale), None if transform.cap is None else float(transform.cap)


def _formula_arguments(formula: DivergenceFormula) -> tuple[float, ...]:
    """Return the kernel arguments for a formula: mix, 1 − mix, the cap and the lowest exponent."""
    cap = 1e38 if formula.cap is None else min(formula.cap, 1e38)  # an infinity would be passed as fp64
    return float(formula.mix), 1.0 - formula.mix, float(cap), LOWEST_EXPONENT


def _launch(kernel: Any, like: Tensor, by_block: bool, *arguments: Any, block: int = BLOCK, **options: int) -> None:
    """Launch a kernel with one program per row of `like`, or with `by_block` one per block of each row."""
    rows, width = like.shape
    grid = (rows, triton.cdiv(width, block)) if by_block else (rows,)
    with torch.cuda.device(like.device) if like.is_cuda else nullcontext():
        kernel[grid](*arguments, width, BLOCK=block, num_warps=WARPS, **options)
