"""Log-probs that are normalised over each token's candidate set, and not over the whole vocabulary.

A candidate set holds the tokens that top-k, top-p or a grammar left for the sampler to choose from. The sets of nearby
tokens overlap, so each chunk of tokens is multiplied with only those rows of the head that one of its sets names. The
backward pass computes each chunk again, so no logits are kept.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trl_ext.kernels.divergence_tiles import HeadInputs
from trl_ext.kernels.head import GatherWeights, LogitTransform, no_gather, split_range, sum_dtype, without_autocast
from trl_ext.utils.devices import upload_arrays
from trl_ext.utils.packed import RaggedIds

_CHUNK_TOKENS = 512


class _Chunk(NamedTuple):
    tokens: slice
    entries: Tensor
    """`(U,)`: the distinct candidates of all these tokens."""
    columns: Tensor
    """`(n, K)`: the index in `entries` of each token's candidates, padded with -1."""


def compute_candidate_logps(head: HeadInputs, sets: RaggedIds, gather_weights: GatherWeights = no_gather) -> Tensor:
    """Return the log-prob of the first token in each of N sets, normalised over that set, as `(N,)`.

    No set may be empty, or name a token twice. A sharded head must be gathered during this call. The backward pass
    reads it again inside `gather_weights`, so every rank must run that pass.
    """
    logps: Tensor = _CandidateLogps.apply(*head, sets, gather_weights)  # type: ignore[no-untyped-call]
    return logps


class _CandidateLogps(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        transform: LogitTransform,
        sets: RaggedIds,
        gather_weights: GatherWeights,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.transform, ctx.sets, ctx.gather_weights = transform, sets, gather_weights
        head, logps = (
            HeadInputs(hidden, weight, bias, transform),
            hidden.new_empty(len(hidden), dtype=sum_dtype(hidden)),
        )
        with without_autocast(hidden):
            for chunk in _split_into_chunks(sets, weight):
                logps[chunk.tokens] = _compute_logps(_select(head, chunk), chunk.columns)
        return logps

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        head = HeadInputs(*ctx.saved_tensors, ctx.transform)  # type: ignore[call-arg]
        trained = [i for i in range(3) if ctx.needs_input_grad[i]]
        gradients: list[Tensor | None] = [None] * 6
        with ctx.gather_weights(head.weight, head.bias), without_autocast(upstream):
            totals = [torch.zeros_like(head[i]) for i in trained]  # type: ignore[arg-type]
            for chunk in _split_into_chunks(ctx.sets, head.weight):
                part: Any = _select(head, chunk)
                with torch.enable_grad():
                    leaves = [part[i].requires_grad_() for i in trained]
                    results = torch.autograd.grad(_compute_logps(part, chunk.columns), leaves, upstream[chunk.tokens])
                for i, total, result in zip(trained, totals, results, strict=True):
                    total[chunk.entries if i else chunk.tokens] += result
        for i, total in zip(trained, totals, strict=True):
            gradients[i] = total
        return tuple(gradients)


def _split_into_chunks(sets: RaggedIds, weight: Tensor) -> Iterator[_Chunk]:
    """Index each chunk's candidates. The host does that, so nothing waits for the device."""
    edges = np.concatenate([[0], sets.counts.cumsum()])
    for tokens in split_range(len(sets.counts), _CHUNK_TOKENS) if len(sets.counts) else ():
        ids, counts = sets.ids[edges[tokens.start] : edges[tokens.stop]], sets.counts[tokens]
        is_named = np.zeros(len(weight), np.bool_)
        is_named[ids] = True
        columns = np.full((len(counts), counts.max()), -1)
        columns[np.arange(counts.max()) < counts[:, None]] = is_named.cumsum()[ids] - 1
        yield _Chunk(tokens, *upload_arrays([np.flatnonzero(is_named), columns], weight.device))


def _select(head: HeadInputs, chunk: _Chunk) -> HeadInputs:
    """Return the chunk's hidden states and its rows of the head, without their gradients."""
    hidden, weight, bias, transform = head
    rows_of_bias = None if bias is None else bias.detach()[chunk.entries]
    return HeadInputs(hidden.detach()[chunk.tokens], weight.detach()[chunk.entries], rows_of_bias, transform)


def _compute_logps(head: HeadInputs, columns: Tensor) -> Tensor:
    hidden, weight, bias, (scale, cap) = head
    outputs = torch.nn.functional.linear(hidden, weight.to(hidden), None if bias is None else bias.to(hidden))
    outputs = outputs.gather(1, columns.clamp(min=0)).to(sum_dtype(hidden))
    logits = scale * (outputs if cap is None else cap * (outputs / cap).tanh())
    return logits.masked_fill(columns < 0, -torch.inf).log_softmax(dim=1)[:, 0]
