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
p[v]) · dz/da · h to row v, where a = W h + b. Only the backward pass knows g, which may depend on the log-probs of
other tokens. The gradient sums over the tokens, so g cannot be applied afterwards, and the backward pass needs the
terms again. `TermStore` keeps as many as fit in the memory that the gradient takes anyway: those of about 3 D tokens
with a half-precision weight, 2 D with a float32 weight under autocast, and D in float32. The rest are recomputed.

In total, a frozen head takes two matrix products where TRL takes three. A trained head takes three where TRL takes
four, plus a fourth for the terms that are recomputed.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trl_ext.kernels.dispatch import with_triton

TILES = {"cpu": (1024, 1024), "other": (4096, 16384)}
"""The number of tokens and of vocabulary entries in a tile. On a GPU, two tiles are as large as one of TRL's."""
LOWEST_EXPONENT = -60.0
"""Exponents are clamped to this. Smaller terms vanish in a float32 sum, and lead to slow subnormal numbers on a CPU."""
UNROUNDED_PRODUCT_DEVICES = ("cuda",)
"""The types of device that can write a product of half-precision matrices in float32."""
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
    """Build self-check arguments for a frozen head whose vocabulary takes two tiles."""
    size = tile_shape(random(1))[1] * 3 // 2
    return random(9, 32), random(size, 32) / 3, random(9, size).argmax(dim=1), random(size), LogitTransform(1.4)


def _trained_and_capped_example(random: Callable[..., Tensor]) -> tuple[Any, ...]:
    """Build self-check arguments for a trained, soft-capped head."""
    weight, bias = (random(1100, 8) / 2).requires_grad_(), random(1100).requires_grad_()
    return random(6, 8), weight, random(6, 1100).argmax(dim=1), bias, LogitTransform(1.4, cap=3.0)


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


FoldTile = Callable[[Tensor, Tensor, int, Tensor, LogitTransform, Tensor | None], Tensor]
"""Adds one tile to an online softmax, in torch or in Triton. `_fold_tile` describes the arguments."""


class TiledHead(NamedTuple):
    """A head's parameters, with the torch or Triton function that processes its tiles."""

    weight: Tensor
    bias: Tensor | None
    transform: LogitTransform
    fold: FoldTile

    def tiles(self) -> list[slice]:
        """Return the slices that divide the vocabulary into tiles."""
        return split_range(len(self.weight), tile_shape(self.weight)[1])

    def parameters(self, tile: slice, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """Return one tile's rows of the weight and the bias, in the dtype of the products."""
        return self.weight[tile].to(dtype), None if self.bias is None else self.bias[tile].to(dtype)


class TermStore:
    """Stores terms in the memory of the weight's gradient, between the forward and the backward pass.

    A tile's terms lie before that tile's rows. So a backward pass that goes from the last tile to the first can write
    each tile's gradient in place, and overwrites only terms that it has finished with. There is also spare memory: one
    tile, and as much as the gradient will take when it is cast to the weight's dtype.
    """

    def __init__(
        self, weight: Tensor, hidden: Tensor, dtype: torch.dtype, tiles: list[slice], chunk_tokens: int
    ) -> None:
        self.memory = weight.new_empty(weight.shape, dtype=dtype)
        self.terms: dict[int, Tensor] = {}
        """By a tile's first entry, the terms of the first tokens: all tokens, some whole chunks, or none."""
        entries, count = self.memory.view(hidden.dtype), len(hidden)
        free, spare = entries.flatten(), min(count, chunk_tokens) * tiles[0].stop
        if dtype != weight.dtype:
            spare += weight.numel() * weight.element_size() // hidden.element_size()
        for tile in reversed(tiles):
            free, width = free[: tile.start * entries.shape[1]], tile.stop - tile.start
            in_free, in_spare = (
                count if count * width <= room else room // width // chunk_tokens * chunk_tokens
                for room in (len(free), spare)
            )
            if in_free >= in_spare:
                start = (len(free) - in_free * width) // 8 * 8  # products are fastest on aligned memory
                self.terms[tile.start] = free[start : start + in_free * width].view(in_free, width)
                free = free[:start]
            else:
                self.terms[tile.start] = hidden.new_empty(in_spare, width)
                spare -= in_spare * width

    def slot(self, tokens: slice, tile: slice) -> Tensor | None:
        """Return the memory for these tokens' terms in this tile, or None if they are not stored."""
        terms = self.terms.get(tile.start)
        return terms[tokens] if terms is not None and tokens.start < len(terms) else None

    def release(self, tile: slice) -> None:
        """Forget one tile's terms, and free any spare memory that they took."""
        self.terms.pop(tile.start, None)


class _TokenChunk:
    """The tokens that go through a tile together, and their online softmax."""

    def __init__(self, tokens: slice, hidden: Tensor) -> None:
        self.tokens = tokens
        self.state = hidden.new_zeros((4, tokens.stop - tokens.start), dtype=sum_dtype(hidden))
        """The fields of a `RunningSoftmax`, stacked."""
        self.state[0].fill_(-1e30)
        self.stored_states: dict[int, Tensor] = {}
        """By the first entry of a tile whose terms are stored, the state whose peak they are relative to."""


def sweep_head(
    hidden: Tensor, targets: Tensor, head: TiledHead, gather_weights: GatherWeights
) -> tuple[Tensor, Tensor]:
    """Return the targets' log-probs, with gradients attached for whatever requires one, and the entropy."""
    trains_hidden, trains_weight, trains_bias = map(needs_gradient, (hidden, head.weight, head.bias))
    chunk_tokens, targets = tile_shape(hidden)[0], targets.contiguous()
    with torch.no_grad(), without_autocast(hidden):
        chunks = [_TokenChunk(tokens, hidden) for tokens in split_range(len(hidden), chunk_tokens)]
        store = TermStore(head.weight, hidden, sum_dtype(hidden), head.tiles(), chunk_tokens) if trains_weight else None
        weighted_rows = hidden.new_zeros(hidden.shape, dtype=sum_dtype(hidden)) if trains_hidden else None
        _sweep_tiles(hidden, targets, head, chunks, weighted_rows, store)
        softmax = RunningSoftmax(*torch.cat([chunk.state for chunk in chunks], dim=1).unbind())
        total = softmax.total
        logps, entropy = _compute_logps_and_entropy(softmax, total)
        if not (trains_hidden or trains_weight or trains_bias):
            return logps, entropy
        target_terms = -softmax.non_target_sum * head.transform.slope(softmax.target)
        if weighted_rows is not None:
            for tokens in (chunk.tokens for chunk in chunks):
                target_rows = head.weight[targets[tokens]].to(hidden.dtype)
                weighted_rows[tokens].addcmul_(target_rows, target_terms[tokens, None])
        factors = -head.transform.scale / total
    if weighted_rows is not None:
        logps = _AttachHiddenGradient.apply(hidden, logps, weighted_rows, factors)  # type: ignore[no-untyped-call]
    if trains_weight or trains_bias:
        sweep = _Sweep(head.transform, head.fold, chunks, target_terms, factors)
        arguments = logps, head.weight, head.bias, hidden.detach(), targets, sweep, store, gather_weights
        logps = _AttachWeightGradient.apply(*arguments)  # type: ignore[no-untyped-call]
    return logps, entropy


def _sweep_tiles(
    hidden: Tensor,
    targets: Tensor,
    head: TiledHead,
    chunks: list[_TokenChunk],
    weighted_rows: Tensor | None,
    store: TermStore | None,
) -> None:
    """Add every tile to each chunk's softmax, add Σ term[v] · W[v] to `weighted_rows`, and fill the store."""
    views = [
        (hidden[chunk.tokens], targets[chunk.tokens], None if weighted_rows is None else weighted_rows[chunk.tokens])
        for chunk in chunks
    ]
    for tile in head.tiles():
        weight, bias = head.parameters(tile, hidden.dtype)
        for chunk, (chunk_hidden, chunk_targets, chunk_rows) in zip(chunks, views, strict=True):
            slot = None if store is None else store.slot(chunk.tokens, tile)
            terms = linear(chunk_hidden, weight, bias, out=slot)
            chunk.state = head.fold(terms, chunk_targets, tile.start, chunk.state, head.transform, chunk_rows)
            if chunk_rows is not None:
                add_product(chunk_rows, terms, weight)
            if slot is not None:
                chunk.stored_states[tile.start] = chunk.state
            del terms  # free it before the next chunk allocates its own
        del weight


def _fold_tile(
    output: Tensor, targets: Tensor, start: int, state: Tensor, transform: LogitTransform, weighted_rows: Tensor | None
) -> Tensor:
    """Add one tile to the online softmax, and return the new state. This is the torch implementation of `FoldTile`.

    Args:
        output: The head's raw output on the tile. It is overwritten with the terms.
        start: The tile's first entry in the vocabulary.
        state: The fields of a `RunningSoftmax`, stacked.
        weighted_rows: Σ term[v] · W[v] over the earlier tiles. It is rescaled to the new peak in place.
    """
    old, z, slope = RunningSoftmax(*state.unbind()), output.to(state.dtype), None
    if transform.cap is not None:
        slope = z.div_(transform.cap).tanh_().square().neg_().add_(1)
        z *= transform.cap * transform.scale
    elif transform.scale != 1:
        z *= transform.scale
    columns = targets - start
    in_tile, column = (columns >= 0) & (columns < z.shape[1]), columns.clamp(0, z.shape[1] - 1)[:, None]
    target = torch.where(in_tile, z.gather(1, column)[:, 0], old.target)
    peak = torch.maximum(old.peak, z.amax(dim=1))
    exponents = (z - peak[:, None]).clamp_(min=LOWEST_EXPONENT)
    terms = torch.exp(exponents, out=z)
    terms.scatter_(1, column, terms.gather(1, column) * ~in_tile[:, None])
    peak_change = old.peak - peak
    decay = peak_change.exp()
    moment = decay * (old.moment + peak_change * old.non_target_sum) + exponents.mul_(terms).sum(dim=1)
    state = torch.stack([peak, decay * old.non_target_sum + terms.sum(dim=1), moment, target])
    output.copy_(terms if slope is None else terms.mul_(slope))  # in float32 they are the same tensor
    if weighted_rows is not None:
        weighted_rows.mul_(decay[:, None])
    return state


def _compute_logps_and_entropy(softmax: RunningSoftmax, total: Tensor) -> tuple[Tensor, Tensor]:
    """Return the targets' log-probs and the entropy, from a finished softmax and its total."""
    gap = softmax.target - softmax.peak
    log_total = torch.log1p(softmax.non_target_sum + gap.expm1())
    return gap - log_total, log_total - (softmax.moment + gap.exp() * gap) / total


class _AttachHiddenGradient(torch.autograd.Function):
    """Returns the log-probs unchanged. Its backward pass scales the hidden states' gradient from the sweep."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, logps: Tensor, weighted_rows: Tensor, factors: Tensor) -> Tensor:
        ctx.save_for_backward(weighted_rows, factors)
        ctx.dtype = hidden.dtype
        return logps.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        weighted_rows, factors = ctx.saved_tensors
        return scale_rows(weighted_rows, upstream * factors, ctx.dtype), None, None, None


class _Sweep(NamedTuple):
    """What the backward pass of a trained head needs from the sweep."""

    transform: LogitTransform
    fold: FoldTile
    chunks: list[_TokenChunk]
    target_terms: Tensor
    """`(N,)`: what each target has in place of a term, which is (p[y] − 1) · Σ e times the cap's slope."""
    factors: Tensor
    """`(N,)`: −scale / Σ e. A token's terms times its factor are its log-prob's gradient with respect to a."""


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
        sweep: _Sweep,
        store: TermStore | None,
        gather_weights: GatherWeights,
    ) -> Tensor:
        ctx.save_for_backward(weight, bias, hidden, targets)
        ctx.sweep, ctx.store, ctx.gather_weights = sweep, store, gather_weights
        return logps.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        weight, bias, hidden, targets = ctx.saved_tensors
        _, trains_weight, trains_bias, *_ = ctx.needs_input_grad
        store, ctx.store = ctx.store, None  # the terms are about to be overwritten
        sweep, dtype = ctx.sweep, sum_dtype(hidden)
        # A rank gathers even if it has kept all its terms, since another rank may have more tokens.
        with ctx.gather_weights(weight, bias), without_autocast(hidden):
            grad_weight = None
            if trains_weight:  # a second backward pass has no store
                grad_weight = store.memory if store else weight.new_empty(weight.shape, dtype=dtype)
            grad_bias = hidden.new_empty(len(weight), dtype=dtype) if trains_bias else None
            head = TiledHead(weight, bias, sweep.transform, sweep.fold)
            writer = _WeightGradientWriter(head, hidden, targets, upstream * sweep.factors, grad_weight, grad_bias)
            for tile in reversed(head.tiles()):
                writer.write_tile(tile, sweep.chunks, store)
            writer.add_targets(sweep.chunks, sweep.target_terms)
        grad_weight = None if grad_weight is None else grad_weight.to(weight.dtype)
        return upstream, grad_weight, None if grad_bias is None else grad_bias.to(bias.dtype), *[None] * 5


class _WeightGradientWriter(NamedTuple):
    """Writes the gradients of the weight and the bias. Either is None if that parameter is frozen or absent."""

    head: TiledHead
    hidden: Tensor
    targets: Tensor
    factors: Tensor
    """`_Sweep.factors` times the upstream gradient g."""
    grad_weight: Tensor | None
    grad_bias: Tensor | None

    def write_tile(self, tile: slice, chunks: list[_TokenChunk], store: TermStore | None) -> None:
        """Write one tile's share of the −p[v] part of the gradient, which covers all entries except the target."""
        parameters, dtype = None, self.hidden.dtype
        for chunk in chunks:
            hidden, is_first = self.hidden[chunk.tokens], chunk is chunks[0]
            terms = None if store is None else store.slot(chunk.tokens, tile)
            if terms is None:
                parameters = parameters or self.head.parameters(tile, dtype)
                terms = linear(hidden, *parameters)
                targets = self.targets[chunk.tokens]
                state = self.head.fold(terms, targets, tile.start, chunk.state, self.head.transform, None)
            else:
                state = chunk.stored_states[tile.start]
            factors = (state[0] - chunk.state[0]).exp_().mul_(self.factors[chunk.tokens])  # moved to the final peak
            if self.grad_weight is not None:
                add_product(self.grad_weight[tile], terms.T, scale_rows(hidden, factors, dtype), is_first)
            if self.grad_bias is not None:
                add_product(self.grad_bias[tile, None], terms.T, factors[:, None].to(dtype), is_first)
            del terms  # free it before the next chunk allocates its own
        if store is not None:
            store.release(tile)

    def add_targets(self, chunks: list[_TokenChunk], target_terms: Tensor) -> None:
        """Add the 1 − p[y] part of the gradient to each token's target row."""
        factors = self.factors * target_terms
        if self.grad_weight is not None:
            for tokens in (chunk.tokens for chunk in chunks):
                self.grad_weight.index_add_(0, self.targets[tokens], factors[tokens, None] * self.hidden[tokens])
        if self.grad_bias is not None:
            self.grad_bias.index_add_(0, self.targets, factors)


def tile_shape(like: Tensor) -> tuple[int, int]:
    """Return the (tokens, vocabulary entries) of a tile on this tensor's device."""
    return TILES["cpu" if like.is_cpu else "other"]


def split_range(count: int, max_size: int) -> list[slice]:
    """Divide `range(count)` into consecutive slices of at most `max_size`. An empty range gives one empty slice."""
    return [slice(start, min(start + max_size, count)) for start in range(0, max(count, 1), max_size)]


def needs_gradient(tensor: Tensor | None) -> bool:
    """Return whether autograd will want a gradient for this tensor."""
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def sum_dtype(like: Tensor) -> torch.dtype:
    """Return the dtype in which to accumulate sums: the tensor's dtype, but at least float32."""
    return torch.promote_types(like.dtype, torch.float32)


def without_autocast(like: Tensor) -> AbstractContextManager[object]:
    """Return a context manager that disables autocast on this tensor's device."""
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    """Return `hidden @ weight.T + bias`, in `out` if that is given."""
    return torch.mm(hidden, weight.T, out=out) if bias is None else torch.addmm(bias, hidden, weight.T, out=out)


def scale_rows(rows: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply each row by its factor, and round the result to `dtype` in the same pass."""
    return torch.mul(rows, factors[:, None], out=torch.empty_like(rows, dtype=dtype))


def add_product(total: Tensor, a: Tensor, b: Tensor, overwrite: bool = False) -> None:
    """Add `a @ b` to `total` in place, or with `overwrite` replace whatever it held. It may have a wider dtype."""
    beta = 0 if overwrite else 1
    if a.dtype == total.dtype:
        total.addmm_(a, b, beta=beta)
    elif a.device.type in UNROUNDED_PRODUCT_DEVICES:
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=beta, out=total)
    elif overwrite:
        total.copy_(a @ b)
    else:
        total += a @ b
