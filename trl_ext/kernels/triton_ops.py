"""The Triton implementation of each kernel. `dispatch` finds it by the name of the torch function.

The torch functions in `ops`, `head` and `divergence` document the arguments and results. Only `dispatch` imports this
module, so that Triton stays optional.
"""

import math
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
    product_kernel,
    row_dot_kernel,
    surrogate_kernel,
    terms_kernel,
    totals_kernel,
)

BLOCK = 1024


def masked_row_mean(values: Tensor, /, mask: Tensor) -> Tensor:
    """Compute `ops.masked_row_mean` with Triton."""
    sums, counts = _apply(_RowDot, values, values.new_ones(()), mask)
    mean: Tensor = sums / counts.clamp(min=1)
    return mean


def weighted_sum(values: Tensor, /, weights: Tensor, mask: Tensor) -> Tensor:
    """Compute `ops.weighted_sum` with Triton."""
    sums: Tensor = _apply(_RowDot, values, weights.detach(), mask)[0]
    return sums.sum()


def token_covariance(x: Tensor, /, y: Tensor, mask: Tensor) -> Tensor:
    """Compute `ops.token_covariance` with Triton."""
    covariance: Tensor = _apply(_Covariance, x.expand_as(mask), y.expand_as(mask), mask)
    return covariance


def clipped_surrogate(
    log_ratio: Tensor, /, advantages: Tensor, weights: Tensor, mask: Tensor, lower: float = 0.0, upper: float = math.inf
) -> Tensor:
    """Compute `ops.clipped_surrogate` with Triton."""
    bounds = math.log(lower) if lower > 0 else -1e30, min(math.log(upper), 1e30)  # an infinity would be passed as fp64
    loss: Tensor = _apply(_Surrogate, log_ratio.expand_as(mask), advantages.detach(), weights.detach(), mask, bounds)
    return loss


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
    return sweep_head(hidden, targets, TiledHead(weight, bias, transform, _fold_tile), gather_weights, _scale_rows)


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


class _RowDot(torch.autograd.Function):
    """Each row's Σ values · weights inside the mask, and its number of tokens. Only `values` gets a gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, weights: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(weights, mask)
        return _row_dot(values, weights, mask)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        return _product(upstream[:, None], *ctx.saved_tensors), None, None


class _Covariance(torch.autograd.Function):
    """The forward and backward pass of `token_covariance`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, mask: Tensor) -> Tensor:
        x_mean, y_mean = _mean(x, x.new_ones(()), mask), _mean(y, y.new_ones(()), mask)
        ctx.save_for_backward(x, y, mask, x_mean, y_mean)
        return _product(x, y, mask, torch.stack([x_mean, y_mean, torch.zeros_like(x_mean)]))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        x, y, mask, x_mean, y_mean = ctx.saved_tensors
        upstream_mean = _mean(upstream, upstream.new_ones(()), mask)

        def gradient_from(other: Tensor, other_mean: Tensor) -> Tensor:
            """Return upstream · (other − other_mean), minus its own mean, which flows back through the centring."""
            offset = _mean(upstream, other, mask) - upstream_mean * other_mean
            return _product(upstream, other, mask, torch.stack([torch.zeros_like(offset), other_mean, offset]))

        return gradient_from(y, y_mean), gradient_from(x, x_mean), None


class _Surrogate(torch.autograd.Function):
    """The clipped loss. Its gradient is computed in the forward pass, and only scaled in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, log_ratio: Tensor, advantages: Tensor, weights: Tensor, mask: Tensor, bounds: tuple[float, float]
    ) -> Tensor:
        sums, gradient = _empty(mask, len(mask)), _empty(mask, *mask.shape)
        _launch(
            surrogate_kernel, mask, False, *_with_strides(log_ratio, advantages, weights, mask), sums, gradient, *bounds
        )
        ctx.save_for_backward(gradient, mask)
        return sums.sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None, None]:
        return _product(upstream, *ctx.saved_tensors), None, None, None, None


def _fold_tile(
    output: Tensor, columns: Tensor, state: RunningSoftmax, transform: LogitTransform
) -> tuple[Tensor, Tensor, RunningSoftmax]:
    """Add one tile to the online softmax. This is the Triton implementation of `FoldTile`."""
    tile, out = output.contiguous(), _empty(output, 5, len(output))
    numbers = float(transform.scale), float(transform.cap or 0), LOWEST_EXPONENT
    _launch(fold_kernel, tile, False, tile, columns.contiguous(), *state, out, *numbers)
    return tile, out[4], RunningSoftmax(*out[:4])


def _scale_rows(rows: Tensor, factors: Tensor) -> Tensor:
    """Multiply each row by its factor."""
    return _product(rows, factors[:, None], rows.new_ones((), dtype=torch.bool).expand_as(rows))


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


def _row_dot(a: Tensor, b: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's Σ a · b inside the mask, and its number of tokens inside the mask."""
    sums, counts = _empty(mask, len(mask)), mask.new_empty(len(mask), dtype=torch.int32)
    _launch(row_dot_kernel, mask, False, *_with_strides(a, b, mask), sums, counts)
    return sums, counts


def _mean(a: Tensor, b: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of a · b over all tokens inside the mask."""
    sums, counts = _row_dot(a, b, mask)
    return sums.sum() / counts.sum().clamp(min=1)


def _product(a: Tensor, b: Tensor, mask: Tensor, shifts: Tensor | None = None) -> Tensor:
    """Return (a − s₀)(b − s₁) − s₂ inside the mask, and 0 outside it. The three `shifts` s default to 0."""
    out = _empty(mask, *mask.shape)
    _launch(product_kernel, mask, True, *_with_strides(a, b, mask), out.new_zeros(3) if shifts is None else shifts, out)
    return out


def _with_strides(*operands: Tensor) -> list[Any]:
    """Return each operand, broadcast to the mask's shape and followed by its strides. The mask is the last operand."""
    views = [operand.expand_as(operands[-1]) for operand in (*operands[:-1], operands[-1].view(torch.uint8))]
    return [part for view in views for part in (view, *view.stride())]


def _launch(kernel: Any, like: Tensor, by_block: bool, *arguments: Any) -> None:
    """Launch a kernel with one program per row of `like`, or with `by_block` one per block of each row."""
    rows, width = like.shape
    with torch.cuda.device(like.device) if like.is_cuda else nullcontext():
        kernel[(rows, triton.cdiv(width, BLOCK)) if by_block else (rows,)](*arguments, width, BLOCK=BLOCK)


def _empty(like: Tensor, *shape: int) -> Tensor:
    """Allocate a float32 tensor on the device of `like`."""
    return like.new_empty(shape, dtype=torch.float32)


def _apply(function: Any, *arguments: Any) -> Any:
    """Call `function.apply`, which has no type annotations."""
    return function.apply(*arguments)
