"""From a comparison's terms to the gradients of the hidden states, the weight and the bias.

The gradient of a token's outputs is its row of terms times one factor, which the loss decides. So the product of the
terms with the weight is taken in the forward pass, and only scaled in the backward pass. A top k adds k entries of its
own to each row. A trained head needs the terms again: as in `head_training`, they wait in the memory of the weight's
gradient, and those that do not fit are made anew, tile by tile.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trl_ext.kernels.compare_tiles import TILE_WEIGHTS, HeadInputs, Pair, overwrite, parts
from trl_ext.kernels.head_sweep import cut, takes_gradient
from trl_ext.kernels.head_tiles import add_product, sum_dtype, without_autocast
from trl_ext.kernels.head_training import GatherWeights, Store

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
