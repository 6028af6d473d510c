"""The one-pass head: log-probs, entropy and their gradient from a single sweep over the vocabulary.

Logits are computed one tile at a time, with an online softmax, and are never held in full. The torch and Triton
implementations share this sweep, and differ only in how they process a tile. The notation is: N tokens, hidden size D,
vocabulary size V, hidden state h, weight W, bias b, temperature τ and target y.

With z = (W h + b) / τ and p = softmax(z), the gradient of log p[y] with respect to h is (W[y] − Σ p[v] W[v]) / τ. The
sweep that computes the log-prob also accumulates this sum, so the backward pass of a frozen head is one elementwise
multiplication. The target is left out of the sum and enters as (1 − p[y]) W[y], so that confident tokens lose no
precision to cancellation. With a soft cap, each W[v] is weighted by the cap's slope at its logit.

A "term" is one token's unnormalised probability of one vocabulary entry, exp(z − peak), times the cap's slope. It is 0
at the target.

A trained head also needs the gradient of W. A token whose log-prob has the upstream gradient g adds g · (1[v = y] −
p[v]) · dz/da · h to row v, where a = W h + b. Only the backward pass knows g, and it then needs the terms again. They
are stored in the memory of W's gradient, which is unused until then. That has room for D tokens in float32, and for 2 D
tokens in half precision. The terms of any further tokens are recomputed.

In total, a frozen head takes two matrix products where TRL takes three. A trained head takes three where TRL takes
four, plus a fourth for the tokens whose terms are recomputed.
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
"""The number of tokens and of vocabulary entries in a tile. On a GPU, two tiles are as large as one of TRL's."""
LOWEST_EXPONENT = -60.0
"""Exponents are clamped to this. Smaller terms vanish in a float32 sum, and lead to slow subnormal numbers on a CPU."""
GatherWeights = Callable[[Tensor, Tensor | None], AbstractContextManager[object]]
"""Takes a sharded weight and bias, and returns a context manager inside which both are fully gathered."""


def no_gather(weight: Tensor, bias: Tensor | None) -> AbstractContextManager[None]:
    """Do nothing. This is the `GatherWeights` of a head that is not sharded."""
    return nullcontext()


class LogitTransform(NamedTuple):
    """Maps a head's raw output a to the logit z: z = scale · a, or with a soft cap z = scale · cap · tanh(a / cap)."""

    scale: float
    cap: float | None = None

    def slope(self, logits: Tensor) -> Tensor | float:
        """Return dz/da divided by `scale`, at these values of z."""
        return 1.0 if self.cap is None else 1 - (logits / (self.scale * self.cap)).square()


def one_pass_head(
    hidden: Tensor, /, weight: Tensor, targets: Tensor, bias: Tensor | None = None, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Return each target's log-prob and the entropy at each position, without materialising the full logits.

    The log-probs have a gradient with respect to `hidden` only, and the entropy has none. The matrix products use the
    dtype of `hidden`. The memory needed is one tile of logits, plus `(N, D)` for the gradient.

    Args:
        hidden: The final hidden states, `(N, D)`.
        weight: The weight of the language-model head, `(V, D)`.
        targets: The token ids to score, `(N,)`.
    """
    return trainable_head(
        hidden, weight.detach(), targets, None if bias is None else bias.detach(), LogitTransform(1 / temperature)
    )


def _frozen_example(random: Callable[..., Tensor]) -> tuple[Any, ...]:
    """Build self-check arguments for a frozen head."""
    return random(9, 32), random(4500, 32) / 3, random(9, 4500).argmax(dim=1), random(4500), LogitTransform(1.4)


def _trained_and_capped_example(random: Callable[..., Tensor]) -> tuple[Any, ...]:
    """Build self-check arguments for a trained, soft-capped head, with more tokens than `TermStore` can hold."""
    weight, bias = (random(1100, 8) / 2).requires_grad_(), random(1100).requires_grad_()
    return random(20, 8), weight, random(20, 1100).argmax(dim=1), bias, LogitTransform(1.4, cap=3.0)


@with_triton(_frozen_example, _trained_and_capped_example)
def trainable_head(
    hidden: Tensor,
    /,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None,
    transform: LogitTransform,
    gather_weights: GatherWeights = no_gather,
) -> tuple[Tensor, Tensor]:
    """Compute `one_pass_head` with any `transform`, and with gradients for `weight` and `bias` if they require one.

    A sharded weight and bias must be gathered during this call. The backward pass of a trained head reads them again,
    inside `gather_weights`, so every rank must run it.
    """
    return sweep_head(hidden, targets, TiledHead(weight, bias, transform, _fold_tile), gather_weights)


class RunningSoftmax(NamedTuple):
    """The state of an online softmax. Each field is `(N,)`, and e stands for exp(z − peak)."""

    peak: Tensor
    """The highest logit so far."""
    non_target_sum: Tensor
    """Σ e over all entries except the target."""
    moment: Tensor
    """Σ e · (z − peak) over all entries except the target, from which the entropy is computed."""
    target: Tensor
    """The target's logit, once the sweep has reached it."""

    @property
    def total(self) -> Tensor:
        """Σ e over all entries. It is valid once the sweep has reached the target."""
        return self.non_target_sum + (self.target - self.peak).exp()


FoldTile = Callable[[Tensor, Tensor, RunningSoftmax, LogitTransform], tuple[Tensor, Tensor, RunningSoftmax]]
"""Adds one tile to a `RunningSoftmax`.

It takes the head's raw output on the tile, which it may overwrite, the targets' columns relative to the tile, the state
and the transform. It returns the tile's terms, the factor that rescales earlier sums to the new peak, and the new
state.
"""


class TiledHead(NamedTuple):
    """A head's parameters, with the torch or Triton function that processes its tiles."""

    weight: Tensor
    bias: Tensor | None
    transform: LogitTransform
    fold: FoldTile

    def tiles(self) -> list[slice]:
        """Return the slices that divide the vocabulary into tiles."""
        columns = tile_shape(self.weight)[1]
        return [slice(start, start + columns) for start in range(0, len(self.weight), columns)]

    def fold_tile(
        self, hidden: Tensor, targets: Tensor, tile: slice, weight: Tensor, state: RunningSoftmax
    ) -> tuple[Tensor, Tensor, RunningSoftmax]:
        """Compute one tile's output and pass it to `fold`. Return the same as `FoldTile`.

        `weight` is the tile's rows of the weight. It must have the dtype of `hidden`, as the returned terms do.
        """
        bias = None if self.bias is None else self.bias[tile].to(hidden.dtype)
        output = torch.nn.functional.linear(hidden, weight, bias)
        terms, decay, state = self.fold(output, targets - tile.start, state, self.transform)
        return terms.to(hidden.dtype), decay, state


class TermStore:
    """Stores terms in the memory of the weight's gradient, between the forward and the backward pass.

    Each tile's terms are stored in that tile's rows, until the backward pass overwrites those rows with their gradient.
    """

    def __init__(self, weight: Tensor, hidden: Tensor, dtype: torch.dtype) -> None:
        self.memory = weight.new_empty(weight.shape, dtype=dtype)
        self._entries = self.memory.view(hidden.dtype)
        self.capacity = self._entries.shape[1]
        """The number of tokens whose terms fit."""
        self._peaks: dict[tuple[int, int], Tensor] = {}

    def put(self, tokens: slice, tile: slice, terms: Tensor, peak: Tensor) -> None:
        """Store a chunk's terms for one tile if they fit, along with the peak that they are relative to."""
        if tokens.stop <= self.capacity:
            self.slot(tokens, tile).copy_(terms)
            self._peaks[tokens.start, tile.start] = peak

    def get(self, tokens: slice, tile: slice) -> tuple[Tensor, Tensor] | None:
        """Return the stored terms and their peak, or None if they did not fit."""
        peak = self._peaks.get((tokens.start, tile.start))
        return None if peak is None else (self.slot(tokens, tile), peak)

    def slot(self, tokens: slice, tile: slice) -> Tensor:
        """Return a view of the memory for these tokens' terms in this tile. It omits tokens beyond the capacity."""
        return self._entries[tile].view(self.capacity, -1)[tokens]


def sweep_head(
    hidden: Tensor,
    targets: Tensor,
    head: TiledHead,
    gather_weights: GatherWeights,
) -> tuple[Tensor, Tensor]:
    """Return the targets' log-probs, with gradients attached for whatever requires one, and the entropy."""
    with_gradient, trains_weight, trains_bias = map(needs_gradient, (hidden, head.weight, head.bias))
    with torch.no_grad(), without_autocast(hidden):
        store = TermStore(head.weight, hidden, sum_dtype(hidden)) if trains_weight else None
        chunks = split_tokens(len(hidden), tile_shape(hidden)[0], store.capacity if store else 0)
        results = [_sweep_chunk(hidden, targets, tokens, head, with_gradient, store) for tokens in chunks]
        softmaxes, gradients = zip(*results, strict=True)
        logps, entropy = (torch.cat(part) for part in zip(*map(_compute_logps_and_entropy, softmaxes), strict=True))
    if with_gradient:
        logps = _AttachHiddenGradient.apply(hidden, logps, torch.cat(gradients))  # type: ignore[no-untyped-call]
    if trains_weight or trains_bias:
        sweep = head, list(map(_TokenChunk, chunks, softmaxes)), store
        arguments = logps, head.weight, head.bias, hidden.detach(), targets, sweep, gather_weights
        logps = _AttachWeightGradient.apply(*arguments)  # type: ignore[no-untyped-call]
    return logps, entropy


def _sweep_chunk(
    hidden: Tensor, targets: Tensor, tokens: slice, head: TiledHead, with_gradient: bool, store: TermStore | None
) -> tuple[RunningSoftmax, Tensor]:
    """Sweep the vocabulary for one chunk of tokens.

    Returns:
        The chunk's final softmax, and the gradient of each log-prob with respect to its hidden state. Without
        `with_gradient`, that gradient has no columns.
    """
    hidden, targets, dtype = hidden[tokens], targets[tokens], sum_dtype(hidden)
    state = RunningSoftmax(*(hidden.new_full(targets.shape, start, dtype=dtype) for start in (-1e30, 0, 0, 0)))
    # This accumulates Σ term[v] · W[v].
    weighted_rows = hidden.new_zeros(hidden.shape if with_gradient else (len(hidden), 0), dtype=dtype)
    for tile in head.tiles():
        weight = head.weight[tile].to(hidden.dtype)
        terms, decay, state = head.fold_tile(hidden, targets, tile, weight, state)
        if with_gradient:
            add_product(weighted_rows.mul_(decay[:, None]), terms, weight)
        if store:
            store.put(tokens, tile, terms, state.peak)
        del weight, terms  # free them before the next tile allocates its own
    if with_gradient:
        target_rows = (
            head.weight[targets].to(hidden.dtype) * (state.non_target_sum * head.transform.slope(state.target))[:, None]
        )
        weighted_rows = (target_rows - weighted_rows) * (head.transform.scale / state.total[:, None])
    return state, weighted_rows


def _fold_tile(
    output: Tensor, columns: Tensor, state: RunningSoftmax, transform: LogitTransform
) -> tuple[Tensor, Tensor, RunningSoftmax]:
    """Add one tile to the online softmax. This is the torch implementation of `FoldTile`."""
    z, slope = output.to(state.peak.dtype), None
    if transform.cap is not None:
        slope = z.div_(transform.cap).tanh_().square().neg_().add_(1)
        z *= transform.cap * transform.scale
    elif transform.scale != 1:
        z *= transform.scale
    in_tile, column = (columns >= 0) & (columns < z.shape[1]), columns.clamp(0, z.shape[1] - 1)[:, None]
    target = torch.where(in_tile, z.gather(1, column)[:, 0], state.target)
    peak = torch.maximum(state.peak, z.amax(dim=1))
    terms = z.sub_(peak[:, None]).clamp_(min=LOWEST_EXPONENT).exp()
    terms.scatter_(1, column, terms.gather(1, column) * ~in_tile[:, None])
    peak_change = state.peak - peak
    decay = peak_change.exp()
    moment = decay * (state.moment + peak_change * state.non_target_sum) + z.mul_(terms).sum(dim=1)
    state = RunningSoftmax(peak, decay * state.non_target_sum + terms.sum(dim=1), moment, target)
    return terms if slope is None else terms.mul_(slope), decay, state


def _compute_logps_and_entropy(softmax: RunningSoftmax) -> tuple[Tensor, Tensor]:
    """Return the targets' log-probs and the entropy, from a finished softmax."""
    gap = softmax.target - softmax.peak
    log_total = torch.log1p(softmax.non_target_sum + gap.expm1())
    return gap - log_total, log_total - (softmax.moment + gap.exp() * gap) / softmax.total


class _AttachHiddenGradient(torch.autograd.Function):
    """Returns the log-probs unchanged. Its backward pass scales the hidden states' gradient from the sweep."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, logps: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        ctx.dtype = hidden.dtype
        return logps.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return (ctx.saved_tensors[0] * upstream[:, None]).to(ctx.dtype), None, None


class _TokenChunk(NamedTuple):
    """A chunk of tokens, and their softmax at the end of the sweep."""

    tokens: slice
    softmax: RunningSoftmax


class _AttachWeightGradient(torch.autograd.Function):
    """Returns the log-probs unchanged, and computes the gradients of the weight and bias in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        logps: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        hidden: Tensor,
        targets: Tensor,
        sweep: tuple[TiledHead, list[_TokenChunk], TermStore | None],
        gather_weights: GatherWeights,
    ) -> Tensor:
        ctx.save_for_backward(weight, bias, hidden, targets)
        head, ctx.chunks, ctx.store = sweep
        ctx.transform, ctx.fold, ctx.gather_weights = head.transform, head.fold, gather_weights
        return logps.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        weight, bias, hidden, targets = ctx.saved_tensors
        _, trains_weight, trains_bias, *_ = ctx.needs_input_grad
        store, ctx.store = ctx.store, None  # the terms are about to be overwritten
        # A rank gathers even if it has kept all its terms, since another rank may have more tokens.
        with ctx.gather_weights(weight, bias), without_autocast(hidden):
            if trains_weight and store is None:  # a second backward pass
                store = TermStore(weight, hidden, sum_dtype(hidden))
            grad_bias = hidden.new_zeros(len(weight), dtype=sum_dtype(hidden)) if trains_bias else None
            head = TiledHead(weight, bias, ctx.transform, ctx.fold)
            gradients = _WeightGradientWriter(head, hidden, targets, upstream * ctx.transform.scale, store, grad_bias)
            for tile in head.tiles():
                gradients.write_tile(tile, ctx.chunks)
            for chunk in ctx.chunks:
                gradients.add_targets(chunk)
        grad_weight = None if store is None else store.memory.to(weight.dtype)
        return upstream, grad_weight, None if grad_bias is None else grad_bias.to(bias.dtype), None, None, None, None


@dataclass
class _WeightGradientWriter:
    """Writes the weight's gradient into the memory of `store`, and the bias's gradient into `grad_bias`.

    `store` is None if the weight is frozen, and `grad_bias` is None if the bias is frozen or absent.
    """

    head: TiledHead
    hidden: Tensor
    targets: Tensor
    upstream: Tensor
    """The gradient g of each log-prob, times the transform's scale."""
    store: TermStore | None
    grad_bias: Tensor | None

    def write_tile(self, tile: slice, chunks: list[_TokenChunk]) -> None:
        """Write one tile's share of the −p[v] part of the gradient, which covers all entries except the target."""
        grad_tile = None if self.store is None else torch.zeros_like(self.store.memory[tile])
        for tokens, softmax in chunks:
            stored = None if self.store is None else self.store.get(tokens, tile)
            terms, peak = stored or self._recompute_terms(tokens, tile, softmax)
            factors = (-self.upstream[tokens] * (peak - softmax.peak).exp() / softmax.total)[:, None]
            if grad_tile is not None:
                add_product(grad_tile, terms.T, (factors * self.hidden[tokens]).to(terms.dtype))
            if self.grad_bias is not None:
                add_product(self.grad_bias[tile, None], terms.T, factors.to(terms.dtype))
        if self.store is not None and grad_tile is not None:
            self.store.memory[tile] = grad_tile

    def add_targets(self, chunk: _TokenChunk) -> None:
        """Add the 1 − p[y] part of the gradient to each token's target row."""
        tokens, softmax = chunk
        factors = (
            self.upstream[tokens] * softmax.non_target_sum / softmax.total * self.head.transform.slope(softmax.target)
        )
        if self.store is not None:
            self.store.memory.index_add_(0, self.targets[tokens], factors[:, None] * self.hidden[tokens])
        if self.grad_bias is not None:
            self.grad_bias.index_add_(0, self.targets[tokens], factors)

    def _recompute_terms(self, tokens: slice, tile: slice, softmax: RunningSoftmax) -> tuple[Tensor, Tensor]:
        """Recompute terms that are not stored. Return them with the peak that they are relative to."""
        weight = self.head.weight[tile].to(self.hidden.dtype)
        terms, _, state = self.head.fold_tile(self.hidden[tokens], self.targets[tokens], tile, weight, softmax)
        return terms, state.peak


def tile_shape(like: Tensor) -> tuple[int, int]:
    """Return the (tokens, vocabulary entries) of a tile on this tensor's device."""
    return TILES["cpu" if like.is_cpu else "other"]


def split_tokens(count: int, max_size: int, boundary: int) -> list[slice]:
    """Divide `count` tokens into chunks of at most `max_size`, so that no chunk crosses `boundary`.

    There is always at least one chunk, which is empty if there are no tokens.
    """
    boundary = min(boundary, count)
    starts = [*range(0, boundary, max_size), *range(boundary, count, max_size)] or [0]
    return [slice(start, stop) for start, stop in pairwise([*starts, count])]


def needs_gradient(tensor: Tensor | None) -> bool:
    """Return whether autograd will want a gradient for this tensor."""
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def sum_dtype(like: Tensor) -> torch.dtype:
    """Return the dtype in which to accumulate sums: the tensor's dtype, but at least float32."""
    return torch.promote_types(like.dtype, torch.float32)


def without_autocast(like: Tensor) -> AbstractContextManager[object]:
    """Return a context manager that disables autocast on this tensor's device."""
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add `a @ b` to `total` in place. `total` may have a wider dtype than `a` and `b`."""
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    elif a.is_cuda:  # a GPU can keep a half-precision product unrounded
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total += a @ b
