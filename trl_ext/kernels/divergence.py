"""Compares two models' next-token distributions, from their hidden states and heads, without the full logits.

`own` is the model being trained, and `other` is the model that it is compared with. Each model's matrix products use
the dtype of its hidden states, and the results are at least float32. `divergence_tiles` has the formulas, and defines a
"term".

The forward pass sweeps over chunks of tokens, and the torch and Triton implementations share that sweep. No entry's
contribution to a divergence is known until both normalisers are, so a chunk holds both heads' outputs over the whole
vocabulary. No output is computed twice: there is one product for each head, and one for the hidden states' gradient.

The gradient of a token's outputs is its row of terms times one factor, which comes from the loss. So the terms are
multiplied with the weight in the forward pass, and the backward pass only scales the result. A top-k adds k separate
entries to each row. A trained head needs the terms again. As in `head`, they are stored in the memory of the weight's
gradient, and any that do not fit are recomputed tile by tile.

If the weight of `own` is sharded, it must be gathered during the call. For a top-k and for a trained head, the backward
pass reads it again inside `gather_weights`. For a trained head the backward pass also reads `other` again, which must
stay gathered and unchanged until then.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trl_ext.kernels.dispatch import with_triton
from trl_ext.kernels.divergence_tiles import (
    TORCH_STEPS,
    ComparisonPlan,
    ComparisonSteps,
    DivergenceFormula,
    HeadInputs,
    HeadOutputs,
    compute_logps,
    find_top_k,
    project,
    project_into,
)
from trl_ext.kernels.head import (
    GatherWeights,
    LogitTransform,
    TermStore,
    add_product,
    needs_gradient,
    no_gather,
    scale_rows,
    split_range,
    sum_dtype,
    without_autocast,
)

__all__ = ["HeadInputs", "compute_divergence", "compute_top_k_logps"]


def compute_divergence(
    own: HeadInputs, other: HeadInputs, mix: float, cap: float | None, gather_weights: GatherWeights = no_gather
) -> Tensor:
    """Return the divergence at each position, `(N,)`, with a gradient for `own` only.

    `trl_ext.Divergence` documents `mix` and `cap`.
    """
    return head_divergence(
        own.hidden, own.weight, own.bias, own.transform, _detach(other), DivergenceFormula(mix, cap), gather_weights
    )


def compute_top_k_logps(
    own: HeadInputs, other: HeadInputs, k: int, rank_by_other: bool, gather_weights: GatherWeights = no_gather
) -> tuple[Tensor, Tensor]:
    """Return the log-probs that `own` and `other` give to the k likeliest tokens, each `(N, k)`, likeliest first.

    The tokens are ranked by `other` if `rank_by_other` is set, and otherwise by `own`. Only `own` gets a gradient. If
    the vocabulary has fewer than k entries, there is one column for each entry.
    """
    return head_top_k(own.hidden, own.weight, own.bias, own.transform, _detach(other), k, rank_by_other, gather_weights)


def _detach(head: HeadInputs) -> HeadInputs:
    """Return the same inputs without gradients."""
    return HeadInputs(
        head.hidden.detach(), head.weight.detach(), None if head.bias is None else head.bias.detach(), head.transform
    )


def _make_example(
    soft_cap: float | None, extra_arguments: tuple[Any, ...], random: Callable[..., Tensor]
) -> tuple[Any, ...]:
    """Build self-check arguments for a trained head."""
    other = HeadInputs(random(3, 8), random(4200, 8) / 2, None, LogitTransform(0.8, soft_cap))
    weight, bias = random(4210, 4).requires_grad_(), random(4210).requires_grad_()
    return random(3, 4), weight, bias, LogitTransform(1.4, soft_cap), other, *extra_arguments, no_gather


@with_triton(
    partial(_make_example, None, (DivergenceFormula(0.0, 0.05),)),
    partial(_make_example, None, (DivergenceFormula(1.0, 0.05),)),
    partial(_make_example, 3.0, (DivergenceFormula(0.3, None),)),
)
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
    """Run `compute_divergence` with `own` unpacked, because `with_triton` needs a tensor as the first argument."""
    return sweep_divergence(HeadInputs(hidden, weight, bias, transform), other, formula, gather_weights, TORCH_STEPS)


@with_triton(partial(_make_example, None, (3, False)), partial(_make_example, 3.0, (3, True)))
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
    """Run `compute_top_k_logps` with `own` unpacked, because `with_triton` needs a tensor as the first argument."""
    return sweep_top_k(
        HeadInputs(hidden, weight, bias, transform), other, k, rank_by_other, gather_weights, TORCH_STEPS
    )


def sweep_divergence(
    own: HeadInputs,
    other: HeadInputs,
    formula: DivergenceFormula,
    gather_weights: GatherWeights,
    steps: ComparisonSteps,
) -> Tensor:
    """Compute `compute_divergence` chunk by chunk, with the given torch or Triton steps."""
    plan = ComparisonPlan(own, other)
    collector = _GradientCollector(own, other, plan)
    sums = torch.empty_like(plan.normalisers[0])
    with torch.no_grad(), without_autocast(own.hidden):
        for tokens, own_outputs, other_outputs in _iterate_chunks(own, other, plan):
            sums[tokens] = steps.sum_divergence(own_outputs, other_outputs, formula, collector.is_needed)
            collector.add_chunk(tokens, own_outputs.values)

    def recompute_terms(own: HeadInputs, other: HeadInputs, tokens: slice, tile: slice) -> Tensor:
        own_outputs = HeadOutputs(project(own, tokens, tile), own.transform, plan.normalisers[0, tokens])
        other_outputs = HeadOutputs(project(other, tokens, tile), other.transform, plan.normalisers[1, tokens])
        steps.write_terms(own_outputs, other_outputs, formula, sums[tokens])
        return own_outputs.values

    return collector.attach(sums[:, 0].contiguous(), recompute_terms, gather_weights, None)


def sweep_top_k(
    own: HeadInputs,
    other: HeadInputs,
    k: int,
    rank_by_other: bool,
    gather_weights: GatherWeights,
    steps: ComparisonSteps,
) -> tuple[Tensor, Tensor]:
    """Compute `compute_top_k_logps` chunk by chunk, with the given torch or Triton steps."""
    plan = ComparisonPlan(own, other)
    collector = _GradientCollector(own, other, plan)
    shape = len(own.hidden), min(k, plan.size)
    ids = own.hidden.new_empty(shape, dtype=torch.int64)
    own_top, other_top = (head.hidden.new_empty(shape) for head in (own, other))
    zeros = plan.normalisers.new_zeros(shape)
    with torch.no_grad(), without_autocast(own.hidden):
        for tokens, own_outputs, other_outputs in _iterate_chunks(own, other, plan):
            # The raw outputs can be ranked, because a `LogitTransform` preserves their order.
            ids[tokens] = find_top_k((other_outputs if rank_by_other else own_outputs).values, shape[1])
            for outputs, top in ((own_outputs, own_top), (other_outputs, other_top)):
                steps.normalise(outputs)
                torch.gather(outputs.values, 1, ids[tokens], out=top[tokens])
            if collector.is_needed:
                steps.write_probabilities(own_outputs)
                steps.overwrite_entries(own_outputs.values, 0, ids[tokens], zeros[tokens])
                collector.add_chunk(tokens, own_outputs.values)
        logps, slopes = compute_logps(HeadOutputs(own_top, own.transform, plan.normalisers[0]))
        other_logps, _ = compute_logps(HeadOutputs(other_top, other.transform, plan.normalisers[1]))

    def recompute_terms(own: HeadInputs, other: HeadInputs, tokens: slice, tile: slice) -> Tensor:
        own_outputs = HeadOutputs(project(own, tokens, tile), own.transform, plan.normalisers[0, tokens])
        steps.write_probabilities(own_outputs)
        return own_outputs.values

    entries = _TopKEntries(ids, logps.exp(), 1.0 if slopes is None else slopes, steps.overwrite_entries)
    return collector.attach(logps, recompute_terms, gather_weights, entries), other_logps


def _iterate_chunks(
    own: HeadInputs, other: HeadInputs, plan: ComparisonPlan
) -> Iterator[tuple[slice, HeadOutputs, HeadOutputs]]:
    """Yield each chunk of tokens with both heads' outputs, not yet normalised. Each chunk overwrites the last."""
    count = len(own.hidden)
    buffers = [head.hidden.new_empty(min(count, plan.chunk_tokens), plan.size) for head in (own, other)]
    for tokens in split_range(count, plan.chunk_tokens):
        both = []
        for head, buffer, normaliser in zip((own, other), buffers, plan.normalisers, strict=True):
            outputs = HeadOutputs(buffer[: tokens.stop - tokens.start], head.transform, normaliser[tokens])
            for entries in plan.product_slices(head):
                project_into(outputs.values[:, entries], head, tokens, entries)
            both.append(outputs)
        yield tokens, both[0], both[1]


RecomputeTerms = Callable[[HeadInputs, HeadInputs, slice, slice], Tensor]
"""Takes `own`, `other`, a slice of tokens and a slice of the vocabulary, and returns their terms."""


class _TopKEntries(NamedTuple):
    """The entries of a top-k, each `(N, k)`.

    They are left out of the terms, so that likely tokens keep their precision.
    """

    ids: Tensor
    probabilities: Tensor
    slopes: Tensor | float
    overwrite: Callable[[Tensor, int, Tensor, Tensor], None]
    """The torch or Triton step `overwrite_entries`."""


class _GradientCollector:
    """Collects what the backward pass needs from each chunk of the sweep, and attaches that pass to the result."""

    def __init__(self, own: HeadInputs, other: HeadInputs, plan: ComparisonPlan) -> None:
        self.own, self.other, self.plan = own, other, plan
        trains_hidden, trains_weight, trains_bias = map(needs_gradient, (own.hidden, own.weight, own.bias))
        self.trains_head = trains_weight or trains_bias
        self.is_needed = trains_hidden or self.trains_head
        self.weighted_rows = _new_weighted_rows(own.hidden) if trains_hidden else None
        """Σ term[v] · W[v] for each token: the hidden states' gradient, up to the factor from the loss."""
        self.store = None
        if trains_weight:
            self.store = TermStore(own.weight, own.hidden, _gradient_dtype(own), plan.tiles, plan.tile_tokens)

    def add_chunk(self, tokens: slice, terms: Tensor) -> None:
        """Multiply one chunk's terms with the weight, and store as many of them as fit if the weight is trained."""
        if self.weighted_rows is not None:
            for entries in self.plan.product_slices(self.own):
                add_product(self.weighted_rows[tokens], terms[:, entries], self.own.weight[entries].to(terms.dtype))
        if self.store is not None:
            for tile in self.plan.tiles:
                slot = self.store.slot(tokens, tile)
                if slot is not None:  # it may have room for only some of the tokens
                    slot.copy_(terms[: len(slot), tile])

    def attach(
        self, result: Tensor, recompute_terms: RecomputeTerms, gather_weights: GatherWeights, top_k: _TopKEntries | None
    ) -> Tensor:
        """Return `result` with its backward pass attached, if anything requires a gradient."""
        if not self.is_needed:
            return result
        hidden, weight, bias, _ = self.own
        arguments = hidden, weight, bias, result, self, recompute_terms, gather_weights, top_k
        attached: Tensor = _AttachGradient.apply(*arguments)  # type: ignore[no-untyped-call]
        return attached


class _OutputGradient(NamedTuple):
    """The gradient of each token's outputs. It is `factors` times the terms, except that a top-k gets `direct`."""

    factors: Tensor
    top_k: _TopKEntries | None = None
    direct: Tensor | None = None


class _AttachGradient(torch.autograd.Function):
    """Returns a comparison's result unchanged, and computes the gradients of `own` in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        result: Tensor,
        collector: _GradientCollector,
        recompute_terms: RecomputeTerms,
        gather_weights: GatherWeights,
        top_k: _TopKEntries | None,
    ) -> Tensor:
        other = collector.other[:3] if collector.trains_head else (None, None, None)
        ctx.save_for_backward(collector.weighted_rows, hidden, weight, bias, *other)
        ctx.transforms = collector.own.transform, collector.other.transform
        ctx.plan, ctx.store = collector.plan, collector.store
        ctx.recompute_terms, ctx.gather_weights, ctx.top_k = recompute_terms, gather_weights, top_k
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad_result: Tensor) -> tuple[Tensor | None, ...]:
        weighted_rows, hidden, weight, bias, other_hidden, other_weight, other_bias = ctx.saved_tensors
        own = HeadInputs(hidden, weight, bias, ctx.transforms[0])
        other = HeadInputs(other_hidden, other_weight, other_bias, ctx.transforms[1])
        _, trains_weight, trains_bias, *_ = ctx.needs_input_grad
        upstream = _make_output_gradient(grad_result * own.transform.scale, ctx.top_k)
        store, ctx.store = ctx.store, None  # the terms are about to be overwritten
        # This does not depend on a rank's tokens, so either all ranks gather or none does.
        reads_head = trains_weight or trains_bias or ctx.top_k is not None
        with ctx.gather_weights(weight, bias) if reads_head else nullcontext(), without_autocast(hidden):
            grad_hidden = (
                None if weighted_rows is None else _compute_grad_hidden(own, ctx.plan, weighted_rows, upstream)
            )
            grad_weight = grad_bias = None
            if trains_weight or trains_bias:
                head = _TrainedHeadBackward(own, other, ctx.plan, upstream, ctx.recompute_terms)
                grad_weight, grad_bias = head.compute(store, trains_weight, trains_bias)
        return grad_hidden, grad_weight, grad_bias, None, None, None, None, None


def _make_output_gradient(grad_result: Tensor, top_k: _TopKEntries | None) -> _OutputGradient:
    """Turn the gradient of a divergence, or of top-k log-probs, into the gradient of the head's outputs."""
    if top_k is None:
        return _OutputGradient(grad_result[:, None])
    total = grad_result.sum(dim=1, keepdim=True)  # each log-prob gives −p[v] to every logit, and 1 to its own
    return _OutputGradient(-total, top_k, ((grad_result - top_k.probabilities * total) * top_k.slopes).contiguous())


def _compute_grad_hidden(
    own: HeadInputs, plan: ComparisonPlan, weighted_rows: Tensor, upstream: _OutputGradient
) -> Tensor:
    """Return the gradient of the hidden states."""
    (factors, top_k, direct), dtype = upstream, own.hidden.dtype
    if top_k is None or direct is None:
        return scale_rows(weighted_rows, factors[:, 0], dtype)
    gradient, direct = weighted_rows * factors, direct[:, None].to(dtype)
    weights_per_token = top_k.ids.shape[1] * weighted_rows.shape[1]
    for tokens in split_range(len(weighted_rows), max(plan.tile_weights // weights_per_token, 1)):
        gradient[tokens].add_(torch.bmm(direct[tokens], own.weight[top_k.ids[tokens]].to(dtype))[:, 0])
    return gradient.to(dtype)


class _TrainedHeadBackward(NamedTuple):
    """Computes the gradients of a trained head's weight and bias, tile by tile."""

    own: HeadInputs
    other: HeadInputs
    plan: ComparisonPlan
    upstream: _OutputGradient
    recompute_terms: RecomputeTerms

    def compute(self, store: TermStore | None, trains_weight: bool, trains_bias: bool) -> tuple[Tensor | None, ...]:
        """Return the gradients of the weight and the bias, with None for a frozen one.

        `store` is None if the weight is frozen, and in a second backward pass. All terms are then recomputed.
        """
        hidden, weight, bias, _ = self.own
        grad_weight = None
        if trains_weight:
            grad_weight = store.memory if store else weight.new_empty(weight.shape, dtype=_gradient_dtype(self.own))
            grad_weight[self.plan.size :].zero_()
        grad_bias = hidden.new_zeros((len(weight), 1), dtype=sum_dtype(hidden)) if trains_bias else None
        for tile in reversed(self.plan.tiles):
            self._write_tile(store, tile, *(None if grad is None else grad[tile] for grad in (grad_weight, grad_bias)))
            if store is not None:
                store.release(tile)
        return (
            None if grad_weight is None else grad_weight.to(weight.dtype),
            None if grad_bias is None or bias is None else grad_bias[:, 0].to(bias.dtype),
        )

    def _write_tile(
        self, store: TermStore | None, tile: slice, grad_weight: Tensor | None, grad_bias: Tensor | None
    ) -> None:
        """Write one tile's rows of the gradients, which are given."""
        hidden, total = self.own.hidden, grad_weight
        chunks = split_range(len(hidden), self.plan.tile_tokens)
        # A single product rounds only its result, so it can write in half precision. A sum of products cannot.
        exact_dtypes = sum_dtype(hidden), hidden.dtype if len(chunks) == 1 else None
        if grad_weight is not None and grad_weight.dtype not in exact_dtypes:
            total = torch.empty_like(grad_weight, dtype=sum_dtype(hidden))
        for tokens in chunks:
            grad_outputs = self._compute_grad_outputs(store, tokens, tile).T
            if total is not None:
                add_product(total, grad_outputs, hidden[tokens], overwrite=tokens.start == 0)
            if grad_bias is not None:
                add_product(grad_bias, grad_outputs, torch.ones_like(hidden[tokens, :1]))
            del grad_outputs  # free it before the next chunk allocates its own
        if grad_weight is not None and total is not None and total is not grad_weight:
            grad_weight.copy_(total)

    def _compute_grad_outputs(self, store: TermStore | None, tokens: slice, tile: slice) -> Tensor:
        """Return the gradient of the head's outputs on one tile, from the stored terms or from recomputed ones."""
        factors, top_k, direct = self.upstream
        terms = None if store is None else store.slot(tokens, tile)
        if terms is None:
            terms = self.recompute_terms(self.own, self.other, tokens, tile)
        terms.mul_(factors[tokens].to(terms.dtype))
        if top_k is not None and direct is not None:
            top_k.overwrite(terms, tile.start, top_k.ids[tokens], direct[tokens])
        return terms


def _new_weighted_rows(hidden: Tensor) -> Tensor:
    """Return zeros in the shape of `hidden`. On a CPU they are column-major, for the reason given in `project_into`."""
    zeros = hidden.new_zeros(hidden.shape[::-1] if hidden.is_cpu else hidden.shape, dtype=sum_dtype(hidden))
    return zeros.T if hidden.is_cpu else zeros


def _gradient_dtype(own: HeadInputs) -> torch.dtype:
    """Return the dtype of the weight's gradient while it is computed. It is wide enough to store terms."""
    return torch.promote_types(own.weight.dtype, own.hidden.dtype)
