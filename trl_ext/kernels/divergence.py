"""From a comparison's terms to the gradients of the hidden states, the weight and the bias.

The gradient of a token's outputs is its row of terms times one factor, which the loss decides. So the product of the
terms with the weight is taken in the forward pass, and only scaled in the backward pass. A top k adds k entries of its
own to each row. A trained head needs the terms again: as in `head_training`, they wait in the memory of the weight's
gradient, and those that do not fit are made anew, tile by tile.

The sweep of a comparison over chunks of tokens, which its torch path and its Triton twin share.

No entry's share of a divergence is known before both normalisers are. So a chunk keeps both heads' outputs on the whole
vocabulary, and none is computed twice: there is one product for each head, and one for the hidden states' gradient.

Two models' distributions at the same positions, from their hidden states and heads.

Each side's products have the dtype of its hidden states, and the results are float32 at least. The weight of `own` must
be whole during the call. The backward pass reads it again, within `gathering`, for a top k and for a trained head. For
a trained head it also reads `other` again, which must be whole and unchanged until then.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trl_ext.kernels.dispatch import with_triton
from trl_ext.kernels.divergence_tiles import (
    TILE_WEIGHTS,
    TORCH_STEPS,
    DivergenceFormula,
    HeadInputs,
    Outputs,
    Pair,
    Steps,
    logps_at,
    overwrite,
    parts,
    project,
    project_into,
)
from trl_ext.kernels.head import (
    GatherWeights,
    LogitTransform,
    Store,
    add_product,
    cut,
    no_gather,
    sum_dtype,
    takes_gradient,
    without_autocast,
)

TermsAnew = Callable[[HeadInputs, HeadInputs, slice, slice], Tensor]
"""(own, other, tokens, entries of the vocabulary) -> their terms."""


class Picked(NamedTuple):
    """The entries of a top k, each `(N, k)`. They are left out of the terms, so that a likely one keeps its digits."""

    ids: Tensor
    probabilities: Tensor
    slopes: Tensor


class Gradient:
    """Takes the terms of each chunk during the sweep, and then gives the result its backward pass."""

    def __init__(self, own: HeadInputs, other: HeadInputs, pair: Pair) -> None:
        self.own, self.other, self.pair = own, other, pair
        trains_hidden, trains_weight, trains_bias = map(takes_gradient, (own.hidden, own.weight, own.bias))
        self.trains_head = trains_weight or trains_bias
        self.is_wanted = trains_hidden or self.trains_head
        self.pull = _new_pull(own.hidden) if trains_hidden else None
        """Σ term[v] · W[v]."""
        self.store = _new_store(own) if trains_weight else None

    def take(self, tokens: slice, terms: Tensor) -> None:
        if self.pull is not None:
            for entries in self.pair.products(self.own):
                add_product(self.pull[tokens], terms[:, entries], self.own.weight[entries].to(terms.dtype))
        if self.store is not None and tokens.start < self.store.capacity:
            for tile in self.pair.tiles:
                place = self.store.place(tokens, tile)  # it may end before the tokens do
                place.copy_(terms[: len(place), tile])

    def attach(self, result: Tensor, terms_anew: TermsAnew, gathering: GatherWeights, picked: Picked | None) -> Tensor:
        if not self.is_wanted:
            return result
        arguments = self.own.hidden, self.own.weight, self.own.bias, result, self, terms_anew, gathering, picked
        attached: Tensor = _Attached.apply(*arguments)  # type: ignore[no-untyped-call]
        return attached


class _Upstream(NamedTuple):
    """The gradient of each token's outputs is `factors` times its terms, except that it is `direct` at the `ids`."""

    factors: Tensor
    ids: Tensor | None = None
    direct: Tensor | None = None


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        result: Tensor,
        gradient: Gradient,
        terms_anew: TermsAnew,
        gathering: GatherWeights,
        picked: Picked | None,
    ) -> Tensor:
        other = gradient.other[:3] if gradient.trains_head else (None, None, None)
        ctx.save_for_backward(gradient.pull, hidden, weight, bias, *other)
        ctx.curves, ctx.pair, ctx.store = (gradient.own.curve, gradient.other.curve), gradient.pair, gradient.store
        ctx.terms_anew, ctx.gathering, ctx.picked = terms_anew, gathering, picked
        return result.clone()

    @staticmethod
    def backward(ctx: Any, of_result: Tensor) -> tuple[Tensor | None, ...]:
        pull, hidden, weight, bias, other_hidden, other_weight, other_bias = ctx.saved_tensors
        own, other = (
            HeadInputs(hidden, weight, bias, ctx.curves[0]),
            HeadInputs(other_hidden, other_weight, other_bias, ctx.curves[1]),
        )
        _, trains_weight, trains_bias, *_ = ctx.needs_input_grad
        upstream = _upstream(of_result * own.curve.scale, ctx.picked)
        store, ctx.store = ctx.store, None  # the terms are about to be overwritten
        # This depends on no rank's tokens, so all ranks gather or none does.
        reads_head = trains_weight or trains_bias or ctx.picked is not None
        with ctx.gathering(weight, bias) if reads_head else nullcontext(), without_autocast(hidden):
            of_hidden = None if pull is None else _of_hidden(own, pull, upstream)
            of_weight = of_bias = None
            if trains_weight or trains_bias:
                head = _HeadGradient(own, other, ctx.pair, upstream, ctx.terms_anew)
                of_weight, of_bias = head.compute(store, trains_weight, trains_bias)
        return of_hidden, of_weight, of_bias, None, None, None, None, None


def _upstream(of_result: Tensor, picked: Picked | None) -> _Upstream:
    if picked is None:
        return _Upstream(of_result[:, None])
    total = of_result.sum(dim=1, keepdim=True)  # each log-prob gives −p[v] to every logit, and 1 to its own
    return _Upstream(-total, picked.ids, (of_result - picked.probabilities * total) * picked.slopes)


def _of_hidden(own: HeadInputs, pull: Tensor, upstream: _Upstream) -> Tensor:
    gradient, dtype = pull * upstream.factors, own.hidden.dtype
    if upstream.ids is not None and upstream.direct is not None:
        weights_of_a_token = upstream.ids.shape[1] * pull.shape[1]
        for tokens in parts(len(pull), max(TILE_WEIGHTS // weights_of_a_token, 1)):
            rows = own.weight[upstream.ids[tokens]].to(dtype)
            gradient[tokens] += torch.bmm(upstream.direct[tokens, None].to(dtype), rows)[:, 0]
    return gradient.to(dtype)


class _HeadGradient(NamedTuple):
    own: HeadInputs
    other: HeadInputs
    pair: Pair
    upstream: _Upstream
    terms_anew: TermsAnew

    def compute(self, store: Store | None, trains_weight: bool, trains_bias: bool) -> tuple[Tensor | None, ...]:
        """The gradients of the weight and the bias. The `store` is missing in a second backward pass."""
        hidden, weight, bias, _ = self.own
        kept, wide = store.capacity if store else 0, sum_dtype(hidden)
        of_weight = (store or _new_store(self.own)).memory if trains_weight else None
        of_bias = hidden.new_zeros((len(weight), 1), dtype=wide) if trains_bias else None
        for tile in self.pair.tiles:
            of_tile = None if of_weight is None else torch.zeros_like(of_weight[tile], dtype=wide)
            for tokens in cut(len(hidden), self.pair.tile_tokens, kept):
                of_outputs = self._of_outputs(store if tokens.stop <= kept else None, tokens, tile).T
                if of_tile is not None:
                    add_product(of_tile, of_outputs, hidden[tokens])
                if of_bias is not None:
                    add_product(of_bias[tile], of_outputs, torch.ones_like(hidden[tokens, :1]))
                del of_outputs  # before the next are made
            if of_weight is not None and of_tile is not None:
                of_weight[tile] = of_tile
            del of_tile
        if of_weight is not None:
            of_weight[self.pair.size :] = 0
            of_weight = of_weight.to(weight.dtype)
        return of_weight, None if of_bias is None or bias is None else of_bias[:, 0].to(bias.dtype)

    def _of_outputs(self, store: Store | None, tokens: slice, tile: slice) -> Tensor:
        factors, ids, direct = self.upstream
        terms = store.place(tokens, tile) if store else self.terms_anew(self.own, self.other, tokens, tile)
        terms.mul_(factors[tokens].to(terms.dtype))
        if ids is not None and direct is not None:
            overwrite(terms, ids[tokens] - tile.start, direct[tokens])
        return terms


def _new_pull(hidden: Tensor) -> Tensor:
    """Zeros. On a CPU they lie column by column, for the reason given in `project_into`."""
    zeros = hidden.new_zeros(hidden.shape[::-1] if hidden.is_cpu else hidden.shape, dtype=sum_dtype(hidden))
    return zeros.T if hidden.is_cpu else zeros


def _new_store(own: HeadInputs) -> Store:
    return Store(own.weight, own.hidden, torch.promote_types(own.weight.dtype, own.hidden.dtype))


def sweep_divergence(
    own: HeadInputs, other: HeadInputs, formula: DivergenceFormula, gathering: GatherWeights, steps: Steps
) -> Tensor:
    pair = Pair(own, other)
    gradient = Gradient(own, other, pair)
    sums = torch.empty_like(pair.normalisers[0])
    with torch.no_grad(), without_autocast(own.hidden):
        for tokens, ours, theirs in _chunks(own, other, pair):
            sums[tokens] = steps.add_up(ours, theirs, formula, gradient.is_wanted)
            gradient.take(tokens, ours.values)

    def terms_anew(own: HeadInputs, other: HeadInputs, tokens: slice, tile: slice) -> Tensor:
        ours = Outputs(project(own, tokens, tile), own.curve, pair.normalisers[0, tokens])
        theirs = Outputs(project(other, tokens, tile), other.curve, pair.normalisers[1, tokens])
        steps.write_terms(ours, theirs, formula, sums[tokens])
        return ours.values

    return gradient.attach(sums[:, 0].contiguous(), terms_anew, gathering, None)


def sweep_top_k(
    own: HeadInputs, other: HeadInputs, k: int, of_other: bool, gathering: GatherWeights, steps: Steps
) -> tuple[Tensor, Tensor]:
    pair = Pair(own, other)
    gradient = Gradient(own, other, pair)
    shape = len(own.hidden), min(k, pair.size)
    ids = own.hidden.new_empty(shape, dtype=torch.int64)
    logps, other_logps, slopes = (pair.normalisers.new_ones(shape) for _ in range(3))
    with torch.no_grad(), without_autocast(own.hidden):
        for tokens, ours, theirs in _chunks(own, other, pair):
            steps.normalise(ours)
            steps.normalise(theirs)
            ids[tokens] = (theirs if of_other else ours).values.topk(shape[1], dim=1).indices  # a curve keeps the order
            other_logps[tokens], _ = logps_at(theirs, ids[tokens])
            logps[tokens], slope = logps_at(ours, ids[tokens])
            if slope is not None:
                slopes[tokens] = slope
            if gradient.is_wanted:
                steps.write_probabilities(ours)
                overwrite(ours.values, ids[tokens], torch.zeros_like(logps[tokens]))
                gradient.take(tokens, ours.values)

    def terms_anew(own: HeadInputs, other: HeadInputs, tokens: slice, tile: slice) -> Tensor:
        ours = Outputs(project(own, tokens, tile), own.curve, pair.normalisers[0, tokens])
        steps.write_probabilities(ours)
        return ours.values

    return gradient.attach(logps, terms_anew, gathering, Picked(ids, logps.exp(), slopes)), other_logps


def _chunks(own: HeadInputs, other: HeadInputs, pair: Pair) -> Iterator[tuple[slice, Outputs, Outputs]]:
    """Some tokens, and both sides' outputs for them, not yet normalised. Each chunk is written over the one before."""
    count = len(own.hidden)
    rooms = [side.hidden.new_empty(min(count, pair.chunk_tokens), pair.size) for side in (own, other)]
    for tokens in parts(count, pair.chunk_tokens):
        both = []
        for side, room, normaliser in zip((own, other), rooms, pair.normalisers, strict=True):
            outputs = Outputs(room[: tokens.stop - tokens.start], side.curve, normaliser[tokens])
            for entries in pair.products(side):
                project_into(outputs.values[:, entries], side, tokens, entries)
            both.append(outputs)
        yield tokens, both[0], both[1]


__all__ = ["HeadInputs", "compute_divergence", "compute_top_k_logps"]


def compute_divergence(
    own: HeadInputs, other: HeadInputs, mix: float, cap: float | None, gathering: GatherWeights = no_gather
) -> Tensor:
    """`(N,)`: what `models.Divergence` describes, with gradient for `own` alone."""
    return head_divergence(
        own.hidden, own.weight, own.bias, own.curve, _constant(other), DivergenceFormula(mix, cap), gathering
    )


def compute_top_k_logps(
    own: HeadInputs, other: HeadInputs, k: int, rank_by_other: bool, gathering: GatherWeights = no_gather
) -> tuple[Tensor, Tensor]:
    """`(N, k)` each, likeliest first: both models' log-probs of one's top k, with gradient for `own` alone.

    If the vocabulary has fewer than k entries, there is a column for each.
    """
    return head_top_k(own.hidden, own.weight, own.bias, own.curve, _constant(other), k, rank_by_other, gathering)


def _constant(side: HeadInputs) -> HeadInputs:
    return HeadInputs(
        side.hidden.detach(), side.weight.detach(), None if side.bias is None else side.bias.detach(), side.curve
    )


def _example(soft_cap: float | None, request: tuple[Any, ...], random: Callable[..., Tensor]) -> tuple[Any, ...]:
    """A trained head, with more tokens than can keep their terms."""
    other = HeadInputs(random(6, 8), random(1100, 8) / 2, None, LogitTransform(0.8, soft_cap))
    weight, bias = random(1110, 4).requires_grad_(), random(1110).requires_grad_()
    return random(6, 4), weight, bias, LogitTransform(1.4, soft_cap), other, *request, no_gather


@with_triton(
    partial(_example, None, (DivergenceFormula(0.0, 0.05),)),
    partial(_example, None, (DivergenceFormula(1.0, 0.05),)),
    partial(_example, 3.0, (DivergenceFormula(0.3, None),)),
)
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
    """`compute_divergence`, with `own` in parts, as `dispatch` needs it."""
    return sweep_divergence(HeadInputs(hidden, weight, bias, curve), other, formula, gathering, TORCH_STEPS)


@with_triton(partial(_example, 3.0, (3, True)))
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
    """`compute_top_k_logps`, with `own` in parts, as `dispatch` needs it."""
    return sweep_top_k(HeadInputs(hidden, weight, bias, curve), other, k, of_other, gathering, TORCH_STEPS)
