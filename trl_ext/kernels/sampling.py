"""Draws each row's next token from its logits, and gives the token's log-prob and the entropy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trl_ext.kernels.dispatch import Place, is_readable, with_triton_variants

DRAW_BLOCK = 256
"""The number of tokens in a block. A draw first chooses a block, and then a token within it."""


class _Variant(NamedTuple):
    """What the Triton kernels are compiled for."""

    dtype: torch.dtype
    width: int
    has_row_temperatures: bool
    has_top_k: bool
    has_top_p: bool
    has_min_p: bool

    def run_example(self, function: Callable[..., Any], place: Place) -> list[Tensor]:
        """Draw from rows that range from nearly flat to sharply peaked. Their logits are rounded, so many tie."""
        generator = torch.Generator().manual_seed(0)
        logits = (torch.randn(6, self.width, generator=generator) * torch.arange(4, 40, 6)[:, None]).round() / 8
        noise, temperatures = torch.rand(6, 2, generator=generator), torch.tensor([1.3, 0, 0.6, 1, 2, 1.5])
        return list(
            function(
                place(logits.to(self.dtype)),
                place(noise),
                place(temperatures) if self.has_row_temperatures else None,
                0.9,
                min(40, self.width - 1) if self.has_top_k else 0,
                0.83 if self.has_top_p else 1.0,
                0.03 if self.has_min_p else 0.0,
            )
        )


def _get_variant(
    logits: Tensor,
    noise: Tensor,
    row_temperatures: Tensor | None,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
) -> _Variant:
    width = logits.shape[1]
    return _Variant(logits.dtype, width, row_temperatures is not None, 0 < top_k < width, top_p < 1, min_p > 0)


@with_triton_variants("triton_sampling", _get_variant)
def sample_tokens(
    logits: Tensor,
    /,
    noise: Tensor,
    row_temperatures: Tensor | None,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Draw a token from each row of the `(B, V)` logits. Return the tokens, their log-probs and the entropy.

    The log-probs and the entropy are those at `temperature`, before any filter. If a row has a logit of NaN or +∞, one
    of the two is not finite, and the token is still within the vocabulary.

    Args:
        noise: `(B, 2)` uniform random numbers in [0, 1).
        row_temperatures: If given, the `(B,)` temperatures at which the rows are drawn. A row at 0 takes its first
            likeliest token.
        top_k, top_p, min_p: The filters of transformers, in its order. They are off at 0, 1 and 0. Top-k keeps all
            tokens that tie with the k-th. Top-p keeps only as many tied tokens as it needs: those with the highest ids.
    """
    logits = logits.float()
    scores = logits if temperature == 1 else logits / temperature
    logps, probabilities = scores.log_softmax(dim=1), scores.softmax(dim=1)  # on a CPU, faster than `exp`
    filters = top_k, top_p, min_p
    if row_temperatures is None:
        tokens = _draw(_filter(probabilities, logits, *filters), noise)
    else:
        tokens, is_greedy = logits.max(dim=1).indices, row_temperatures == 0
        if not (is_readable(is_greedy) and is_greedy.all()):
            weights = (logits / row_temperatures.masked_fill(is_greedy, 1)[:, None]).softmax(dim=1)
            tokens = tokens.where(is_greedy, _draw(_filter(weights, logits, *filters), noise))
    chosen = logps.gather(1, tokens[:, None])[:, 0]
    return tokens, chosen, -logps.mul_(probabilities).nansum(dim=1)  # a logit of −∞ adds nothing


def _filter(weights: Tensor, logits: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
    """Return the weights, with 0 for each token that a filter removes."""
    if 0 < top_k < logits.shape[1]:
        weights = weights * (logits >= logits.topk(top_k, dim=1).values[:, -1:])
    if top_p < 1:
        weights = weights * _find_nucleus(weights, top_p)
    if min_p > 0:
        weights = weights * (weights >= min_p * weights.amax(dim=1, keepdim=True))
    return weights


def _find_nucleus(weights: Tensor, top_p: float) -> Tensor:
    """Return the mask of the tokens that have less than `top_p` of their row's weight ahead of them.

    Weights of at most 1 are in the same order as their lowest 30 bits. So the last weight to be kept is found without a
    sort, ten bits at a time, from histograms of the weights that still match it.
    """
    bits, matching = weights.view(torch.int32), weights.to(_widest_float(weights), copy=True)
    budget = (top_p * matching.sum(dim=1, keepdim=True)).clamp_(min=1e-30)  # the likeliest token is always kept
    cut = torch.zeros_like(bits[:, :1])
    for shift in (20, 10, 0):
        digits = (bits >> shift).bitwise_and_(1023).long()
        ahead = _sum_later(matching.new_zeros(len(bits), 1024).scatter_add_(1, digits, matching))
        digit = (ahead >= budget).sum(dim=1, keepdim=True).clamp_(max=1023)
        budget, cut = budget - ahead.gather(1, digit), cut + (digit.int() << shift)
        matching.mul_(digits == digit)
    return (bits > cut) | ((bits == cut) & (_sum_later(matching) < budget))


def _sum_later(values: Tensor) -> Tensor:
    """Return, for each entry, the sum of the entries after it in its row."""
    return torch.nn.functional.pad(values[:, 1:].flip(1).cumsum(dim=1).flip(1), (0, 1))


def _draw(weights: Tensor, noise: Tensor) -> Tensor:
    """Draw a column from each row with probability proportional to its weight.

    The CDF is inverted twice: first to choose a block of columns, then to choose within that block. One cumulative sum
    over a whole vocabulary would be slower, and in float32 it could not resolve rare tokens.
    """
    rows, width = weights.shape
    padded = torch.nn.functional.pad(weights, (0, -width % DRAW_BLOCK)) if width % DRAW_BLOCK else weights
    blocks = padded.reshape(rows, -1, DRAW_BLOCK)
    block = _invert_cdf(blocks.sum(dim=2), noise[:, :1])
    within = _invert_cdf(blocks[torch.arange(rows, device=blocks.device), block], noise[:, 1:])
    return (block * DRAW_BLOCK + within).clamp_(max=width - 1)


def _invert_cdf(weights: Tensor, noise: Tensor) -> Tensor:
    """Return, for each row, the first column at which the normalised cumulative weight exceeds `noise`."""
    sums = weights.cumsum(dim=1, dtype=_widest_float(weights))
    return (sums[:, :-1] <= noise * sums[:, -1:]).sum(dim=1)


def _widest_float(like: Tensor) -> torch.dtype:
    """Return the most precise float dtype that the tensor's device supports."""
    return torch.float32 if like.device.type == "mps" else torch.float64
