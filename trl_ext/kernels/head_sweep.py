"""The one-pass head's sweep over tiles of the vocabulary, which its torch path and its Triton twin share."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from trl_ext.kernels.head_tiles import Head, RunningSoftmax, add_product, sum_dtype, tile_shape, without_autocast
from trl_ext.kernels.head_training import Chunk, GatherWeights, HeadGradient, Store


def no_gather(weight: Tensor, bias: Tensor | None) -> AbstractContextManager[None]:
    """The `GatherWeights` of a head that is not sharded."""
    return nullcontext()


def run(
    hidden: Tensor,
    targets: Tensor,
    head: Head,
    gathering: GatherWeights,
    scale_rows: Callable[[Tensor, Tensor], Tensor],
) -> tuple[Tensor, Tensor]:
    """The targets' log-probs, with a gradient for whatever requires one, and the entropy."""
    with_gradient, trains_weight, trains_bias = map(takes_gradient, (hidden, head.weight, head.bias))
    with torch.no_grad(), without_autocast(hidden):
        store = Store(head.weight, hidden, sum_dtype(hidden)) if trains_weight else None
        cuts = cut(len(hidden), tile_shape(hidden)[0], store.capacity if store else 0)
        swept = [_sweep(hidden, targets, tokens, head, with_gradient, store) for tokens in cuts]
        softmaxes, gradients = zip(*swept, strict=True)
        logps, entropy = (torch.cat(part) for part in zip(*map(_logps_and_entropy, softmaxes), strict=True))
    if with_gradient:
        logps = _KnownGradient.apply(hidden, logps, torch.cat(gradients), scale_rows)  # type: ignore[no-untyped-call]
    if trains_weight or trains_bias:
        sweep = head, list(map(Chunk, cuts, softmaxes)), store
        arguments = logps, head.weight, head.bias, hidden.detach(), targets, sweep, gathering
        logps = HeadGradient.apply(*arguments)  # type: ignore[no-untyped-call]
    return logps, entropy


def takes_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def cut(count: int, most: int, kept: int) -> list[slice]:
    """At least one chunk, each of at `most` so many tokens. One of them ends where the `kept` tokens do."""
    kept = min(kept, count)
    starts = [*range(0, kept, most), *range(kept, count, most)] or [0]
    return [slice(start, stop) for start, stop in pairwise([*starts, count])]


def _sweep(
    hidden: Tensor, targets: Tensor, tokens: slice, head: Head, with_gradient: bool, store: Store | None
) -> tuple[RunningSoftmax, Tensor]:
    """The softmax of some of the tokens, and the gradient of each one's log-prob for its hidden state."""
    hidden, targets, wide = hidden[tokens], targets[tokens], sum_dtype(hidden)
    state = RunningSoftmax(*(hidden.new_full(targets.shape, start, dtype=wide) for start in (-1e30, 0, 0, 0)))
    pull = hidden.new_zeros(hidden.shape if with_gradient else (len(hidden), 0), dtype=wide)  # Σ term[v] · W[v]
    for tile in head.tiles():
        weight = head.weight[tile].to(hidden.dtype)
        terms, decay, state = head.fold_tile(hidden, targets, tile, weight, state)
        if with_gradient:
            add_product(pull.mul_(decay[:, None]), terms, weight)
        if store:
            store.put(tokens, tile, terms, state.peak)
        del weight, terms  # before the next tile's are made
    if with_gradient:
        push = head.weight[targets].to(hidden.dtype) * (state.others * head.curve.slope(state.target))[:, None]
        pull = (push - pull) * (head.curve.scale / state.total[:, None])
    return state, pull


def _logps_and_entropy(softmax: RunningSoftmax) -> tuple[Tensor, Tensor]:
    gap = softmax.target - softmax.peak
    log_total = torch.log1p(softmax.others + gap.expm1())
    return gap - log_total, log_total - (softmax.moment + gap.exp() * gap) / softmax.total


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, logps: Tensor, gradient: Tensor, scale_rows: Any) -> Tensor:
        ctx.save_for_backward(gradient)
        ctx.scale_rows, ctx.dtype = scale_rows, hidden.dtype
        return logps.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.scale_rows(ctx.saved_tensors[0], upstream).to(ctx.dtype), None, None, None
