"""Draws each row's next token from its logits, and gives the token's log-prob and the entropy."""

import torch
from torch import Tensor

DRAW_BLOCK = 256
"""The number of tokens in a block. A draw first chooses a block, and then a token within it."""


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
    weights = probabilities
    if row_temperatures is not None:
        weights = (logits / row_temperatures.masked_fill(row_temperatures == 0, 1)[:, None]).softmax(dim=1)
    if 0 < top_k < logits.shape[1]:
        weights = weights * (logits >= logits.topk(top_k, dim=1).values[:, -1:])
    if top_p < 1:
        weights = weights * _find_nucleus(weights, top_p)
    if min_p > 0:
        weights = weights * (weights >= min_p * weights.amax(dim=1, keepdim=True))
    tokens = _draw(weights, noise)
    if row_temperatures is not None:
        tokens = torch.where(row_temperatures == 0, logits.max(dim=1).indices, tokens)
    chosen = logps.gather(1, tokens[:, None])[:, 0]
    return tokens, chosen, -logps.mul_(probabilities).nansum(dim=1)  # a logit of −∞ adds nothing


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
