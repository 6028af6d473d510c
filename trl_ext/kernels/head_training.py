"""The gradient of a trained head's weight and bias.

A token whose log-prob has the gradient g adds g · (1[v = y] − p[v]) · dz/da · h to row v of the weight's gradient. The
loss decides g, so this product must wait for the backward pass, and needs the sweep's terms again. They wait in the
memory of the gradient itself, which is idle until then. That has room for D tokens in float32, and for 2 D in half
precision. Each further token costs one more product, which makes its terms anew.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trl_ext.kernels.head_tiles import Head, RunningSoftmax, add_product, sum_dtype, without_autocast

GatherWeights = Callable[[Tensor, Tensor | None], AbstractContextManager[object]]
"""Makes a sharded weight and bias whole for the length of a block."""


class Store:
    """The memory of the weight's gradient. Until a tile's rows get their gradient, they hold the tile's terms."""

    def __init__(self, weight: Tensor, hidden: Tensor, dtype: torch.dtype) -> None:
        self.memory = weight.new_empty(weight.shape, dtype=dtype)
        self._entries = self.memory.view(hidden.dtype)
        self.capacity = self._entries.shape[1]
        """The number of tokens whose terms fit."""
        self._peaks: dict[tuple[int, int], Tensor] = {}

    def put(self, tokens: slice, tile: slice, terms: Tensor, peak: Tensor) -> None:
        """Keep the terms, if they fit, with the peak to which they are relative."""
        if tokens.stop <= self.capacity:
            self.place(tokens, tile).copy_(terms)
            self._peaks[tokens.start, tile.start] = peak

    def get(self, tokens: slice, tile: slice) -> tuple[Tensor, Tensor] | None:
        peak = self._peaks.get((tokens.start, tile.start))
        return None if peak is None else (self.place(tokens, tile), peak)

    def place(self, tokens: slice, tile: slice) -> Tensor:
        return self._entries[tile].view(self.capacity, -1)[tokens]


class Chunk(NamedTuple):
    """Some tokens, and their softmax at the end of the sweep."""

    tokens: slice
    softmax: RunningSoftmax


class HeadGradient(torch.autograd.Function):
    """Passes the log-probs on, and makes them depend on the weight and the bias."""

    @staticmethod
    def forward(
        ctx: Any,
        logps: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        hidden: Tensor,
        targets: Tensor,
        sweep: tuple[Head, list[Chunk], Store | None],
        gathering: GatherWeights,
    ) -> Tensor:
        ctx.save_for_backward(weight, bias, hidden, targets)
        head, ctx.chunks, ctx.store = sweep
        ctx.curve, ctx.fold, ctx.gathering = head.curve, head.fold, gathering
        return logps.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        weight, bias, hidden, targets = ctx.saved_tensors
        _, trains_weight, trains_bias, *_ = ctx.needs_input_grad
        store, ctx.store = ctx.store, None  # the terms are about to be overwritten
        # A rank gathers even if it has kept all its terms, since another rank may have more tokens.
        with ctx.gathering(weight, bias), without_autocast(hidden):
            if trains_weight and store is None:  # a second backward pass
                store = Store(weight, hidden, sum_dtype(hidden))
            of_bias = hidden.new_zeros(len(weight), dtype=sum_dtype(hidden)) if trains_bias else None
            head = Head(weight, bias, ctx.curve, ctx.fold)
            gradients = _Gradients(head, hidden, targets, upstream * ctx.curve.scale, store, of_bias)
            for tile in head.tiles():
                gradients.write_tile(tile, ctx.chunks)
            for chunk in ctx.chunks:
                gradients.add_targets(chunk)
        of_weight = None if store is None else store.memory.to(weight.dtype)
        return upstream, of_weight, None if of_bias is None else of_bias.to(bias.dtype), None, None, None, None


@dataclass
class _Gradients:
    """Writes the weight's gradient over the `store`'s memory, and the bias's into `of_bias`. None is a frozen part."""

    head: Head
    hidden: Tensor
    targets: Tensor
    upstream: Tensor
    """g, times the curve's scale."""
    store: Store | None
    of_bias: Tensor | None

    def write_tile(self, tile: slice, chunks: list[Chunk]) -> None:
        """The part −p[v], which each token gives to all but its target."""
        of_tile = None if self.store is None else torch.zeros_like(self.store.memory[tile])
        for tokens, softmax in chunks:
            kept = None if self.store is None else self.store.get(tokens, tile)
            terms, peak = kept or self._terms_anew(tokens, tile, softmax)
            factors = (-self.upstream[tokens] * (peak - softmax.peak).exp() / softmax.total)[:, None]
            if of_tile is not None:
                add_product(of_tile, terms.T, (factors * self.hidden[tokens]).to(terms.dtype))
            if self.of_bias is not None:
                add_product(self.of_bias[tile, None], terms.T, factors.to(terms.dtype))
        if self.store is not None and of_tile is not None:
            self.store.memory[tile] = of_tile

    def add_targets(self, chunk: Chunk) -> None:
        """The part 1 − p[y], which each token gives to its target."""
        tokens, softmax = chunk
        factors = self.upstream[tokens] * softmax.others / softmax.total * self.head.curve.slope(softmax.target)
        if self.store is not None:
            self.store.memory.index_add_(0, self.targets[tokens], factors[:, None] * self.hidden[tokens])
        if self.of_bias is not None:
            self.of_bias.index_add_(0, self.targets[tokens], factors)

    def _terms_anew(self, tokens: slice, tile: slice, softmax: RunningSoftmax) -> tuple[Tensor, Tensor]:
        weight = self.head.weight[tile].to(self.hidden.dtype)
        terms, _, state = self.head.fold_tile(self.hidden[tokens], self.targets[tokens], tile, weight, softmax)
        return terms, state.peak
