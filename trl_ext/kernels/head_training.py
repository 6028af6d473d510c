"""The gradient of a trained head's weight and bias.

A token whose log-prob has the gradient g adds g · (1[v = y] − p[v]) · dz/da · h to row v of the weight's gradient. The
loss decides g, so this product must wait for the backward pass, and needs the sweep's terms again. They wait in the
memory of the gradient itself, which is idle until then. That has room for D tokens in float32, and for 2 D in half
precision. Each further token costs one more product, which makes its terms anew.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trl_ext.kernels.head_tiles import Head, Running, add_product, sum_dtype, without_autocast

Gathering = Callable[[Tensor, Tensor | None], AbstractContextManager[object]]
"""Makes a sharded weight and bias whole for the length of a block."""


class Store:
    """The memory of the weight's gradient. Until a tile's rows get their gradient, they hold the tile's terms."""

    def __init__(self, weight: Tensor, hidden: Tensor) -> None:
        self.memory = weight.new_empty(weight.shape, dtype=sum_dtype(hidden))
        self._entries = self.memory.view(hidden.dtype)
        self.capacity = self._entries.shape[1]
        """The number of tokens whose terms fit."""
        self._peaks: dict[tuple[int, int], Tensor] = {}

    def put(self, tokens: slice, tile: slice, terms: Tensor, peak: Tensor) -> None:
        """Keep the terms, if they fit, with the peak to which they are relative."""
        if tokens.stop <= self.capacity:
            self._place(tokens, tile).copy_(terms)
            self._peaks[tokens.start, tile.start] = peak

    def get(self, tokens: slice, tile: slice) -> tuple[Tensor, Tensor] | None:
        peak = self._peaks.get((tokens.start, tile.start))
        return None if peak is None else (self._place(tokens, tile), peak)

    def _place(self, tokens: slice, tile: slice) -> Tensor:
        return self._entries[tile].view(self.capacity, -1)[tokens]


class Chunk(NamedTuple):
    """Some tokens, and their softmax at the end of the sweep."""

    tokens: slice
    softmax: Running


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
        gathering: Gathering,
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
        # A rank gathers even if all its terms were kept, since another rank may have more tokens.
        with ctx.gathering(weight, bias), without_autocast(hidden):
            if trains_weight and store is None:  # a second backward pass
                store = Store(weight, hidden)
            head = Head(weight, bias, ctx.curve, ctx.fold)
            of_bias = hidden.new_zeros(len(weight), dtype=sum_dtype(hidden)) if trains_bias else None
            _write_gradients(head, hidden, targets, ctx.chunks, upstream, store, of_bias)
        of_weight = None if store is None else store.memory.to(weight.dtype)
        return upstream, of_weight, None if of_bias is None else of_bias.to(bias.dtype), None, None, None, None


def _write_gradients(
    head: Head,
    hidden: Tensor,
    targets: Tensor,
    chunks: list[Chunk],
    upstream: Tensor,
    store: Store | None,
    of_bias: Tensor | None,
) -> None:
    """Write the weight's gradient over the `store`'s memory, and add the bias's to `of_bias`. Either may be frozen."""
    shares = [upstream[tokens] * head.curve.scale / softmax.total for tokens, softmax in chunks]

    # 1. Every entry of the vocabulary but a token's target falls, in proportion to its term.
    for tile in head.tiles():
        of_tile = None if store is None else torch.zeros_like(store.memory[tile])
        for chunk, share in zip(chunks, shares, strict=True):
            terms, peak = _terms(head, hidden, targets, chunk, tile, store)
            falls = (-share * (peak - chunk.softmax.peak).exp())[:, None]
            if of_tile is not None:
                add_product(of_tile, terms.T, (falls * hidden[chunk.tokens]).to(terms.dtype))
            if of_bias is not None:
                add_product(of_bias[tile, None], terms.T, falls.to(terms.dtype))
        if store is not None and of_tile is not None:
            store.memory[tile] = of_tile

    # 2. The target rises, in proportion to 1 − p[y].
    for (tokens, softmax), share in zip(chunks, shares, strict=True):
        rises = share * softmax.others * head.curve.slope(softmax.target)
        if store is not None:
            store.memory.index_add_(0, targets[tokens], rises[:, None] * hidden[tokens])
        if of_bias is not None:
            of_bias.index_add_(0, targets[tokens], rises)


def _terms(
    head: Head, hidden: Tensor, targets: Tensor, chunk: Chunk, tile: slice, store: Store | None
) -> tuple[Tensor, Tensor]:
    """A chunk's terms on a tile, and the peak to which they are relative: as they were kept, or else made anew."""
    if store is not None and (kept := store.get(chunk.tokens, tile)):
        return kept
    weight = head.weight[tile].to(hidden.dtype)
    terms, _, state = head.fold_tile(hidden[chunk.tokens], targets[chunk.tokens], tile, weight, chunk.softmax)
    return terms, state.peak
