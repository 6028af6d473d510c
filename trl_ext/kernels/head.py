"""A language-model head, cut into tiles of logits that are made and used up one at a time.

The gradient of a trained head's weight and bias.

A token whose log-prob has the gradient g adds g · (1[v = y] − p[v]) · dz/da · h to row v of the weight's gradient. The
loss decides g, so this product must wait for the backward pass, and needs the sweep's terms again. They wait in the
memory of the gradient itself, which is idle until then. That has room for D tokens in float32, and for 2 D in half
precision. Each further token costs one more product, which makes its terms anew.

The one-pass head's sweep over tiles of the vocabulary, which its torch path and its Triton twin share.

A language-model head in one pass over the vocabulary.

With z = (W h + b) / τ and p = softmax(z), the gradient of log p[y] for h is (W[y] − Σ p[v] W[v]) / τ. That comes out
of the same sweep as the log-prob, so for a frozen head the backward pass is one multiplication, and no logits are kept
or recomputed. The target is left out of the sum and enters as (1 − p[y]) W[y], so that confident tokens lose nothing
to cancellation. Under a soft cap, each W[v] is weighted by the cap's slope there.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trl_ext.kernels.dispatch import with_triton

TILES = {"cpu": (1024, 1024), "other": (4096, 16384)}
"""Tokens and vocabulary entries in a tile. On a GPU, two tiles are as large as TRL's one."""
LOWEST_EXPONENT = -60.0
"""Smaller terms vanish in float32, and would become subnormal numbers, on which a CPU is very slow."""


class LogitTransform(NamedTuple):
    """From a head's output a to the logit z that the softmax takes: z = scale · cap · tanh(a / cap), or scale · a."""

    scale: float
    cap: float | None = None

    def slope(self, logits: Tensor) -> Tensor | float:
        """dz/da over `scale`, at these values of z."""
        return 1.0 if self.cap is None else 1 - (logits / (self.scale * self.cap)).square()


class RunningSoftmax(NamedTuple):
    """A softmax in progress. Each is `(N,)`, and the sums are of e = exp(z − peak)."""

    peak: Tensor
    others: Tensor
    """Σ e, over all but the target."""
    moment: Tensor
    """Σ e · (z − peak), over all but the target."""
    target: Tensor
    """The target's z, once it has been seen."""

    @property
    def total(self) -> Tensor:
        """Σ e, once the target has been seen."""
        return self.others + (self.target - self.peak).exp()


Fold = Callable[[Tensor, Tensor, RunningSoftmax, LogitTransform], tuple[Tensor, Tensor, RunningSoftmax]]
"""(the head's output on a tile, the targets' columns in it, state, curve) -> (terms, decay of old sums, state).

A term is e times the curve's slope, and 0 at the target. The output may be overwritten."""


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    curve: LogitTransform
    fold: Fold

    def tiles(self) -> list[slice]:
        """The vocabulary, in parts."""
        columns = tile_shape(self.weight)[1]
        return [slice(start, start + columns) for start in range(0, len(self.weight), columns)]

    def fold_tile(
        self, hidden: Tensor, targets: Tensor, tile: slice, weight: Tensor, state: RunningSoftmax
    ) -> tuple[Tensor, Tensor, RunningSoftmax]:
        """What `Fold` gives, with the terms in the dtype of `hidden`. `weight` is the tile's rows, in that dtype."""
        bias = None if self.bias is None else self.bias[tile].to(hidden.dtype)
        output = torch.nn.functional.linear(hidden, weight, bias)
        terms, decay, state = self.fold(output, targets - tile.start, state, self.curve)
        return terms.to(hidden.dtype), decay, state


def tile_shape(like: Tensor) -> tuple[int, int]:
    return TILES["cpu" if like.is_cpu else "other"]


def sum_dtype(like: Tensor) -> torch.dtype:
    return torch.promote_types(like.dtype, torch.float32)


def without_autocast(like: Tensor) -> AbstractContextManager[object]:
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    elif a.is_cuda:  # a GPU can keep a half-precision product unrounded
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total += a @ b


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
