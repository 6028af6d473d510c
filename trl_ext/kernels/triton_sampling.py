# mypy: disable-error-code="no-untyped-def,no-untyped-call,untyped-decorator"
"""`sample_tokens` in Triton, as two launches. Only `dispatch` imports this module.

The first sweeps the logits with many programs for each row, and sums up each block of `DRAW_BLOCK` tokens. The second
has one program for each row. It merges the summaries, chooses a block, and reads only that block again.

A filter is a cut: it keeps the logits above the cut, and a quota of those that equal it. The second program finds the
cut by bisection. Each step reads only the blocks whose peak is above its guess, and those are usually few.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trl_ext.kernels.sampling import DRAW_BLOCK

_BLOCK = tl.constexpr(DRAW_BLOCK)
_TILE = tl.constexpr(16)
"""The number of blocks that a program loads at a time."""
_INF = tl.constexpr(float("inf"))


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
    """Compute `sampling.sample_tokens` with Triton."""
    rows, width = logits.shape
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    row_temperatures = None if row_temperatures is None else row_temperatures.contiguous()
    blocks = triton.cdiv(width, DRAW_BLOCK)
    padded = max(triton.next_power_of_2(blocks), _TILE.value)
    summaries = logits.new_empty(rows, 4, padded, dtype=torch.float32)
    listed = logits.new_empty(rows, padded, dtype=torch.int32)
    tokens, logps, entropy = (
        logits.new_empty(rows, dtype=dtype) for dtype in (torch.int64, torch.float32, torch.float32)
    )
    shared = row_temperatures, float(temperature), logits, logits.stride(0), width, summaries
    filters = top_k if 0 < top_k < width else None, float(top_p) if top_p < 1 else None, float(min_p) or None
    with torch.cuda.device_of(logits):
        summary_kernel[rows, triton.cdiv(blocks, _TILE.value)](*shared, BLOCKS=padded, num_warps=4)
        draw_kernel[(rows,)](
            *shared, noise.contiguous(), *filters, listed, tokens, logps, entropy, BLOCKS=padded, num_warps=8
        )
    return tokens, logps, entropy


@triton.jit
def _load_blocks(logits, width, blocks, is_block):
    """Load some blocks of a row as float32, with −∞ past the end of the row and in the blocks that are masked."""
    columns = blocks[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    is_logit = is_block[:, None] & (columns < width)
    return tl.where(is_logit, tl.load(logits + columns, mask=is_logit, other=0).to(tl.float32), -_INF)


@triton.jit
def _draw_temperature(TEMPERATURES, temperature, row):
    """Return the temperature at which a row is drawn, and whether it is greedy. A greedy row is given 1."""
    if TEMPERATURES is not None:
        temperature = tl.load(TEMPERATURES + row).to(tl.float32)
    return tl.where(temperature == 0, 1.0, temperature), temperature == 0


@triton.jit(do_not_specialize=["TEMPERATURES"])
def summary_kernel(TEMPERATURES, temperature, LOGITS, stride, width, SUMMARIES, BLOCKS: tl.constexpr):
    """For each block of a tile, store its peak, Σ exp(z), Σ z · exp(z), and Σ exp(z) at the temperature of the draw.

    z is (logit − peak) / temperature.
    """
    row = tl.program_id(0).to(tl.int64)
    blocks = tl.program_id(1) * _TILE + tl.arange(0, _TILE)
    logits = _load_blocks(LOGITS + row * stride, width, blocks, blocks < BLOCKS)
    peaks = tl.max(logits, 1)
    shifted = logits - tl.where(peaks == -_INF, 0.0, peaks)[:, None]
    z = shifted * (1 / temperature)
    weights = tl.exp(z)
    totals = tl.sum(weights, 1)
    masses = totals
    if TEMPERATURES is not None:
        masses = tl.sum(tl.exp(shifted * (1 / _draw_temperature(TEMPERATURES, temperature, row)[0])), 1)
    at = SUMMARIES + row * 4 * BLOCKS + blocks
    tl.store(at, peaks)
    tl.store(at + BLOCKS, totals)
    tl.store(at + 2 * BLOCKS, tl.sum(weights * tl.where(weights == 0, 0.0, z), 1))
    tl.store(at + 3 * BLOCKS, masses)


@triton.jit(do_not_specialize=["TEMPERATURES", "NOISE", "top_k"])
def draw_kernel(
    TEMPERATURES, temperature, LOGITS, stride, width, SUMMARIES, NOISE, top_k, top_p, min_p,
    LISTED, TOKENS, LOGPS, ENTROPY, BLOCKS: tl.constexpr,
):  # fmt: skip
    """For one row, store the token, its log-prob and the entropy. A filter that is off is None."""
    row = tl.program_id(0).to(tl.int64)
    logits, summaries, listed = LOGITS + row * stride, SUMMARIES + row * 4 * BLOCKS, LISTED + row * BLOCKS
    blocks = tl.arange(0, BLOCKS)
    is_block = blocks * _BLOCK < width
    peaks = tl.load(summaries + blocks, mask=is_block, other=-_INF)
    peak = tl.max(peaks)
    gaps = (peaks - peak) / temperature
    factors, totals = tl.exp(gaps), tl.load(summaries + BLOCKS + blocks, mask=is_block, other=0)
    moments = tl.load(summaries + 2 * BLOCKS + blocks, mask=is_block, other=0)
    total = tl.sum(factors * totals)
    tl.store(
        ENTROPY + row, tl.log(total) - tl.sum(factors * (moments + tl.where(factors == 0, 0.0, gaps) * totals)) / total
    )

    own_temperature, is_greedy = _draw_temperature(TEMPERATURES, temperature, row)
    scale = 1 / own_temperature
    masses = tl.exp((peaks - peak) * scale) * tl.load(summaries + 3 * BLOCKS + blocks, mask=is_block, other=0)
    cut, quota = tl.full((), -_INF, tl.float32), tl.full((), _INF, tl.float32)
    if top_k is not None:
        cut, _ = _find_cut(logits, width, listed, peaks, peak, None, cut, top_k.to(tl.float32))
    if top_p is not None:
        mass = tl.sum(masses)
        if top_k is not None:
            above, ties = _weigh_blocks(logits, width, listed, summaries, peaks, peak, scale, cut)
            mass = tl.sum(above) + tl.sum(ties) * tl.exp((cut - peak) * scale)
        budget = tl.maximum(top_p * mass, 1e-30)  # the likeliest token is always kept
        cut, ahead = _find_cut(logits, width, listed, peaks, peak, scale, cut, budget)
        quota = tl.ceil((budget - ahead) / tl.exp((cut - peak) * scale))
    if min_p is not None:
        lowest = peak + own_temperature * tl.log(min_p)
        cut, quota = tl.maximum(cut, lowest), tl.where(lowest > cut, _INF, quota)
    kept_ties = tl.zeros((BLOCKS,), tl.float32)
    if top_k is not None or (top_p is not None or min_p is not None):
        above, ties = _weigh_blocks(logits, width, listed, summaries, peaks, peak, scale, cut)
        kept_ties = _keep_last(ties, quota)
        masses = above + kept_ties * tl.exp((cut - peak) * scale)

    # A greedy row gives weight only to its peaks, and with a noise of 0 it takes the first.
    masses = tl.where(is_greedy, (peaks == peak).to(tl.float32), masses)
    block = _invert_cdf(masses, tl.where(is_greedy, 0.0, tl.load(NOISE + 2 * row)))
    columns = block * _BLOCK + tl.arange(0, _BLOCK)
    own = tl.where(columns < width, tl.load(logits + columns, mask=columns < width, other=0).to(tl.float32), -_INF)
    is_kept_tie = _keep_last((own == cut).to(tl.float32), tl.sum(tl.where(blocks == block, kept_ties, 0.0))) > 0
    weights = tl.where((own > cut) | is_kept_tie, tl.exp((own - peak) * scale), 0.0)
    weights = tl.where(is_greedy, (own == peak).to(tl.float32), weights)
    token = block * _BLOCK + _invert_cdf(weights, tl.where(is_greedy, 0.0, tl.load(NOISE + 2 * row + 1)))
    token = tl.minimum(token, width - 1)
    tl.store(TOKENS + row, token)
    tl.store(LOGPS + row, (tl.load(logits + token).to(tl.float32) - peak) / temperature - tl.log(total))


@triton.jit
def _invert_cdf(weights, noise):
    """Return the first index at which the normalised cumulative weight exceeds `noise`, or 0 if no weight is positive.

    A parallel sum may round differently at each index, so an index without weight is ruled out explicitly.
    """
    index, wide = tl.arange(0, weights.shape[0]), weights.to(tl.float64)
    is_past = tl.cumsum(wide, 0) > noise.to(tl.float64) * tl.sum(wide)
    return tl.min(tl.where(is_past & (weights > 0), index, tl.max(tl.where(weights > 0, index, 0))))


@triton.jit
def _keep_last(counts, quota):
    """Return how many of each entry's count are among the last `quota` of all."""
    later = tl.sum(counts) - tl.cumsum(counts, 0)
    return tl.minimum(tl.maximum(quota - later, 0.0), counts)


@triton.jit
def _list_blocks(listed, is_listed):
    """Write the numbers of the flagged blocks to `listed`, where the whole program can read them. Return how many."""
    flags = is_listed.to(tl.int32)
    tl.debug_barrier()
    tl.store(listed + tl.cumsum(flags, 0) - 1, tl.arange(0, flags.shape[0]), mask=is_listed)
    tl.debug_barrier()
    return tl.sum(flags)


@triton.jit
def _find_cut(logits, width, listed, peaks, peak, scale, low, budget):
    """Return the lowest logit, from `low` up, that has less than `budget` of weight above it, and that weight.

    A logit's weight is exp((logit − peak) · scale), or 1 if `scale` is None. Each step moves one bound past the guess,
    onto the nearest logit. So the search ends, exactly on a logit, whatever the dtype and the values.
    """
    high = tl.where(peak < _INF, peak, low)  # a row with +∞ has no distribution, and nothing to bisect
    ahead, reach = tl.zeros((), tl.float32), tl.full((), 1.0, tl.float32)
    while low < high:
        reach = tl.maximum(reach, tl.abs(high) * 1e-3)  # or else it could be lost in rounding
        guess = tl.maximum(0.5 * low + 0.5 * high, high - reach)  # guesses near the peak read few blocks
        guess = tl.where((low <= guess) & (guess < high), guess, low)
        count = _list_blocks(listed, peaks > guess)
        weights = tl.zeros((_TILE, _BLOCK), tl.float32)
        next_above, next_below = weights + _INF, weights - _INF
        for first in tl.range(0, count, _TILE, num_stages=5):
            slots = first + tl.arange(0, _TILE)
            tile = _load_blocks(logits, width, tl.load(listed + slots, mask=slots < count, other=0), slots < count)
            weights += tl.where(tile > guess, 1.0 if scale is None else tl.exp((tile - peak) * scale), 0.0)
            next_above = tl.minimum(next_above, tl.where(tile > guess, tile, _INF))
            next_below = tl.maximum(next_below, tl.where(tile <= guess, tile, -_INF))
        weight = tl.sum(weights)
        if weight >= budget:
            low = tl.min(next_above)
        else:
            high = tl.maximum(tl.max(next_below), tl.max(tl.where(peaks <= guess, peaks, -_INF)))
            ahead, reach = weight, 2 * reach
    return low, ahead


@triton.jit
def _weigh_blocks(logits, width, listed, summaries, peaks, peak, scale, cut):
    """Return each block's weight above the cut, and its number of logits at the cut. This overwrites two summaries."""
    BLOCKS: tl.constexpr = peaks.shape[0]
    is_listed = (peaks >= cut) & (peaks > -_INF)
    count = _list_blocks(listed, is_listed)
    for first in tl.range(0, count, _TILE, num_stages=5):
        slots = first + tl.arange(0, _TILE)
        blocks = tl.load(listed + slots, mask=slots < count, other=0)
        tile = _load_blocks(logits, width, blocks, slots < count)
        above = tl.sum(tl.where(tile > cut, tl.exp((tile - peak) * scale), 0.0), 1)
        tl.store(summaries + BLOCKS + blocks, above, mask=slots < count)
        tl.store(summaries + 2 * BLOCKS + blocks, tl.sum((tile == cut).to(tl.float32), 1), mask=slots < count)
    tl.debug_barrier()
    at = summaries + tl.arange(0, BLOCKS)
    return tl.load(at + BLOCKS, mask=is_listed, other=0), tl.load(at + 2 * BLOCKS, mask=is_listed, other=0)
