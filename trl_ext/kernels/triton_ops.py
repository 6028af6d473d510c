"""The Triton twin of each torch kernel, under the same name. Only the dispatcher imports this."""

import math
from contextlib import nullcontext
from typing import Any

import torch
import triton
from torch import Tensor

from trl_ext.kernels.divergence import sweep_divergence, sweep_top_k
from trl_ext.kernels.divergence_tiles import DivergenceFormula, HeadInputs, Outputs, Steps
from trl_ext.kernels.head import LOWEST_EXPONENT, GatherWeights, Head, LogitTransform, RunningSoftmax, no_gather, run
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
    sums, counts = _apply(_RowDot, values, values.new_ones(()), mask)
    mean: Tensor = sums / counts.clamp(min=1)
    return mean


def weighted_sum(values: Tensor, /, weights: Tensor, mask: Tensor) -> Tensor:
    sums: Tensor = _apply(_RowDot, values, weights.detach(), mask)[0]
    return sums.sum()


def token_covariance(x: Tensor, /, y: Tensor, mask: Tensor) -> Tensor:
    covariance: Tensor = _apply(_Covariance, x.expand_as(mask), y.expand_as(mask), mask)
    return covariance


def clipped_surrogate(
    log_ratio: Tensor, /, advantages: Tensor, weights: Tensor, mask: Tensor, lower: float = 0.0, upper: float = math.inf
) -> Tensor:
    bounds = math.log(lower) if lower > 0 else -1e30, min(math.log(upper), 1e30)  # an infinity would be passed as fp64
    loss: Tensor = _apply(_Surrogate, log_ratio.expand_as(mask), advantages.detach(), weights.detach(), mask, bounds)
    return loss


def trainable_head(
    hidden: Tensor,
    /,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None,
    curve: LogitTransform,
    gathering: GatherWeights = no_gather,
) -> tuple[Tensor, Tensor]:
    return run(hidden, targets, Head(weight, bias, curve, _fold), gathering, _scale_rows)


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
    return sweep_divergence(HeadInputs(hidden, weight, bias, curve), other, formula, gathering, _STEPS)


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
    return sweep_top_k(HeadInputs(hidden, weight, bias, curve), other, k, of_other, gathering, _STEPS)


class _RowDot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weights: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(weights, mask)
        return _row_dot(values, weights, mask)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        return _product(upstream[:, None], *ctx.saved_tensors), None, None


class _Covariance(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, mask: Tensor) -> Tensor:
        x_mean, y_mean = _mean(x, x.new_ones(()), mask), _mean(y, y.new_ones(()), mask)
        ctx.save_for_backward(x, y, mask, x_mean, y_mean)
        return _product(x, y, mask, torch.stack([x_mean, y_mean, torch.zeros_like(x_mean)]))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        x, y, mask, x_mean, y_mean = ctx.saved_tensors
        upstream_mean = _mean(upstream, upstream.new_ones(()), mask)

        def through(other: Tensor, other_mean: Tensor) -> Tensor:
            """g · (other − its mean), less the mean of that, which flows back through the centring."""
            offset = _mean(upstream, other, mask) - upstream_mean * other_mean
            return _product(upstream, other, mask, torch.stack([torch.zeros_like(offset), other_mean, offset]))

        return through(y, y_mean), through(x, x_mean), None


class _Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, log_ratio: Tensor, advantages: Tensor, weights: Tensor, mask: Tensor, bounds: tuple[float, float]
    ) -> Tensor:
        sums, gradient = _empty(mask, len(mask)), _empty(mask, *mask.shape)
        _launch(surrogate_kernel, mask, False, *_strided(log_ratio, advantages, weights, mask), sums, gradient, *bounds)
        ctx.save_for_backward(gradient, mask)
        return sums.sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None, None]:
        return _product(upstream, *ctx.saved_tensors), None, None, None, None


def _fold(
    output: Tensor, columns: Tensor, state: RunningSoftmax, curve: LogitTransform
) -> tuple[Tensor, Tensor, RunningSoftmax]:
    tile, out = output.contiguous(), _empty(output, 5, len(output))
    numbers = float(curve.scale), float(curve.cap or 0), LOWEST_EXPONENT
    _launch(fold_kernel, tile, False, tile, columns.contiguous(), *state, out, *numbers)
    return tile, out[4], RunningSoftmax(*out[:4])


def _scale_rows(rows: Tensor, factors: Tensor) -> Tensor:
    return _product(rows, factors[:, None], rows.new_ones((), dtype=torch.bool).expand_as(rows))


def _normalise(outputs: Outputs) -> None:
    values, _, *curve = _unpacked(outputs)
    peaks, totals = _empty(values, 2, len(values), triton.cdiv(values.shape[1], BLOCK))
    _launch(totals_kernel, values, True, values, peaks, totals, *curve)
    peak = peaks.amax(dim=1, keepdim=True)
    total = (totals * (peaks - peak).exp()).sum(dim=1, keepdim=True)
    torch.cat([peak, total.log()], dim=1, out=outputs.normaliser)


def _write_probabilities(outputs: Outputs) -> None:
    _launch(probabilities_kernel, outputs.values, True, *_unpacked(outputs))


def _add_up(own: Outputs, other: Outputs, formula: DivergenceFormula, with_terms: bool) -> Tensor:
    _normalise(own)
    _normalise(other)
    by_block = _empty(own.values, len(own.values), triton.cdiv(own.values.shape[1], BLOCK), 2)
    _launch(divergence_kernel, own.values, True, *_unpacked(own), *_unpacked(other), *_numbers(formula), by_block)
    sums = by_block.sum(dim=1)
    if with_terms:
        _write_terms(own, other, formula, sums)
    return sums


def _write_terms(own: Outputs, other: Outputs, formula: DivergenceFormula, sums: Tensor) -> None:
    _launch(terms_kernel, own.values, True, *_unpacked(own), *_unpacked(other), *_numbers(formula), sums)


_STEPS = Steps(_normalise, _write_probabilities, _add_up, _write_terms)


def _unpacked(outputs: Outputs) -> tuple[Tensor, Tensor, float, float]:
    return outputs.values, outputs.normaliser, float(outputs.curve.scale), float(outputs.curve.cap or 0)


def _numbers(formula: DivergenceFormula) -> tuple[float, ...]:
    cap = 1e38 if formula.cap is None else min(formula.cap, 1e38)  # an infinity would be passed as fp64
    return float(formula.mix), 1.0 - formula.mix, float(cap), LOWEST_EXPONENT


def _row_dot(a: Tensor, b: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    sums, counts = _empty(mask, len(mask)), mask.new_empty(len(mask), dtype=torch.int32)
    _launch(row_dot_kernel, mask, False, *_strided(a, b, mask), sums, counts)
    return sums, counts


def _mean(a: Tensor, b: Tensor, mask: Tensor) -> Tensor:
    sums, counts = _row_dot(a, b, mask)
    return sums.sum() / counts.sum().clamp(min=1)


def _product(a: Tensor, b: Tensor, mask: Tensor, shifts: Tensor | None = None) -> Tensor:
    out = _empty(mask, *mask.shape)
    _launch(product_kernel, mask, True, *_strided(a, b, mask), out.new_zeros(3) if shifts is None else shifts, out)
    return out


def _strided(*operands: Tensor) -> list[Any]:
    """Each operand, broadcast to the shape of the mask, which comes last, and followed by its strides."""
    views = [operand.expand_as(operands[-1]) for operand in (*operands[:-1], operands[-1].view(torch.uint8))]
    return [part for view in views for part in (view, *view.stride())]


def _launch(kernel: Any, like: Tensor, by_block: bool, *arguments: Any) -> None:
    """One program for each row of `like`, or for each block of each row."""
    rows, width = like.shape
    with torch.cuda.device(like.device) if like.is_cuda else nullcontext():
        kernel[(rows, triton.cdiv(width, BLOCK)) if by_block else (rows,)](*arguments, width, BLOCK=BLOCK)


def _empty(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _apply(function: Any, *arguments: Any) -> Any:
    """`Function.apply`, which has no annotations."""
    return function.apply(*arguments)
