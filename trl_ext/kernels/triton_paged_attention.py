# mypy: disable-error-code="no-untyped-def,no-untyped-call,untyped-decorator"
"""`paged_attention` in Triton, as one launch. Only `dispatch` imports this module.

A program reads one key head's keys and values once, for all the query heads that share it. Few rows would leave most of
a GPU idle, so a long row is split among several programs. Each stores the softmax of its own keys, and the last to
arrive merges them, always in the same order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trl_ext.kernels.page_table import PageTable
from trl_ext.kernels.paged_attention import MAX_PROGRAMS, Pages

MAX_SPLITS = 32
MIN_SPLIT_TOKENS = 256
"""A split has at least this many tokens, so that merging costs little beside reading them."""
_TILE_BYTES = 32 * 1024
"""The most keys and values that a program loads at a time. Two tiles are in shared memory at once."""
_MERGE_FLOATS = tl.constexpr(8192)
"""How many partial results are merged at a time. They are loaded together, and must fit in the registers."""
_STAGES = 5
"""Triton shares all stages but one between the table and the pages that it names, so each is loaded two tiles ahead."""


def paged_attention(
    query: Tensor,
    /,
    key: Tensor,
    value: Tensor,
    pages: Pages,
    table: PageTable,
    scale: float | None,
    window: int | None,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Compute `paged_attention.paged_attention` with Triton."""
    (rows, heads, size), (_, key_heads, value_size) = query.shape, value.shape
    longest = min(table.pages.shape[1], window or table.pages.shape[1])
    splits = max(min(MAX_PROGRAMS // (rows * key_heads), longest // MIN_SPLIT_TOKENS, MAX_SPLITS), 1)
    output = pages.pool.new_empty(rows, heads, value_size)
    partials = output.new_empty(rows, heads, splits, value_size, dtype=torch.float32)
    normalisers = partials.new_empty(rows, heads, splits, 2)
    group = triton.next_power_of_2(heads // key_heads)
    key_block, value_block = (max(triton.next_power_of_2(n), 16) for n in (size, value_size))
    tile = _TILE_BYTES // (2 * max(key_block, value_block) * output.element_size())
    with torch.cuda.device_of(query):
        # The splits are the slowest axis, so that the first ones, which every row has, are spread over the whole GPU.
        attention_kernel[key_heads, rows, splits](
            *(part for operand in (query, key, value, table.pages) for part in (operand, *operand.stride())),
            table.lengths.contiguous(), None if sinks is None else sinks.contiguous(), window,
            float(size**-0.5 if scale is None else scale), None if cap is None else float(cap),
            pages.address, pages.arrivals, partials, normalisers, output,
            GROUP=heads // key_heads, D=size, DV=value_size, BLOCK_G=max(group, 16), MERGE_G=group,
            BLOCK_D=key_block, BLOCK_DV=value_block,
            TILE=min(max(tile, 16), 64), MIN_SPLIT=MIN_SPLIT_TOKENS, num_warps=4, num_stages=_STAGES,
        )  # fmt: skip
    return output


# The caller's strides and addresses do not specialise the kernel, so the self-check covers them all.
@triton.jit(do_not_specialize=range(18))
def attention_kernel(
    QUERY, q_row, q_head, q_col, KEY, k_row, k_head, k_col, VALUE, v_row, v_head, v_col, TABLE, t_row, t_col,
    LENGTHS, SINKS, window, scale, cap, ADDRESS, ARRIVALS, PARTIALS, NORMALISERS, OUT,
    GROUP: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, BLOCK_G: tl.constexpr, MERGE_G: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr, TILE: tl.constexpr, MIN_SPLIT: tl.constexpr,
):  # fmt: skip
    """For one key head of one row, attend to one split of the row's tokens."""
    key_head, row, split = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.program_id(2)
    key_heads, splits = tl.num_programs(0), tl.num_programs(2)
    dtype = OUT.dtype.element_ty
    g, d, dv = tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_DV)
    heads, is_head, first_output = key_head * GROUP + g, g < GROUP, (row * key_heads + key_head) * GROUP
    outputs, is_output = first_output + g, is_head[:, None] & (dv < DV)[None, :]
    # These loads do not depend on the length, so they are in flight together with it.
    length = tl.load(LENGTHS + row)
    pool = tl.multiple_of(tl.load(ADDRESS).to(tl.pointer_type(dtype)), 16) + key_head * (D + DV)
    query_at = QUERY + row * q_row + heads[:, None] * q_head + d[None, :].to(tl.int64) * q_col
    query = tl.load(query_at, mask=is_head[:, None] & (d < D)[None, :], other=0).to(dtype)
    key = tl.load(KEY + row * k_row + key_head * k_head + d.to(tl.int64) * k_col, mask=d < D)
    value = tl.load(VALUE + row * v_row + key_head * v_head + dv.to(tl.int64) * v_col, mask=dv < DV)

    count = length
    if window is not None:
        count = tl.minimum(length, window)
    wanted = tl.maximum(tl.minimum(count // MIN_SPLIT, splits), 1)
    share = tl.maximum(tl.cdiv(count, wanted * TILE), 1) * TILE
    used = tl.cdiv(count, share)
    if split >= used:
        if split == 0:
            tl.store(OUT + outputs[:, None] * DV + dv[None, :], tl.zeros((BLOCK_G, BLOCK_DV), dtype), mask=is_output)
        return
    start = length - count + split * share
    end = tl.minimum(start + share, length)
    table, page_size = TABLE + row * t_row, key_heads * (D + DV)
    if end == length:  # no other program reads the new token, and this one reads it back after the barrier
        own = pool + tl.load(table + (length - 1) * t_col).to(tl.int64) * page_size
        tl.store(own + d, key.to(dtype), mask=d < D)
        tl.store(own + D + dv, value.to(dtype), mask=dv < DV)
    tl.debug_barrier()

    peak = tl.full((BLOCK_G,), float("-inf"), tl.float32)
    totals = tl.zeros((BLOCK_G, TILE), tl.float32)  # summed after the loop, since a sum makes the warps wait
    mixed = tl.zeros((BLOCK_G, BLOCK_DV), tl.float32)
    for first in range(start, end, TILE):
        tokens = first + tl.arange(0, TILE)
        is_token = tokens < end
        at = pool + tl.load(table + tokens * t_col, mask=is_token, other=0).to(tl.int64)[:, None] * page_size
        keys = tl.load(at + d[None, :], mask=is_token[:, None] & (d < D)[None, :], other=0)
        values = tl.load(at + D + dv[None, :], mask=is_token[:, None] & (dv < DV)[None, :], other=0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        if cap is not None:
            scores = cap * (2 * tl.sigmoid(scores * (2 / cap)) - 1)
        scores = tl.where(is_token[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)[:, None]
        mixed = tl.dot(weights.to(dtype), values, mixed * decay, input_precision="ieee")
        peak, totals = new_peak, totals * decay + weights
    total = tl.sum(totals, 1)

    if used == 1:
        _store_output(OUT, SINKS, first_output, key_head * GROUP, peak, total, mixed, GROUP, DV)
        return
    slots = outputs * splits + split
    tl.store(PARTIALS + slots[:, None] * DV + dv[None, :], mixed, mask=is_output)
    tl.store(NORMALISERS + 2 * slots, peak, mask=is_head)
    tl.store(NORMALISERS + 2 * slots + 1, total, mask=is_head)
    tl.debug_barrier()  # one thread announces the arrival, and its release must cover the stores of all threads
    arrivals = ARRIVALS + row * key_heads + key_head
    if tl.atomic_add(arrivals, 1, sem="acq_rel", scope="gpu") == used - 1:
        tl.debug_barrier()  # and its acquire must come before the loads of all threads
        tl.store(arrivals, 0)
        whole_peak, whole_total, whole = _merge(PARTIALS, NORMALISERS, first_output, used, GROUP, DV, MERGE_G, BLOCK_DV)
        _store_output(OUT, SINKS, first_output, key_head * GROUP, whole_peak, whole_total, whole, GROUP, DV)


@triton.jit
def _merge(
    PARTIALS, NORMALISERS, first_output, used,
    GROUP: tl.constexpr, DV: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_DV: tl.constexpr,
):  # fmt: skip
    """Return the peak, the total weight and the weighted values of all splits together.

    Other programs wrote them, so the loads pass by this processor's own cache.
    """
    COUNT: tl.constexpr = min(max(_MERGE_FLOATS // (BLOCK_G * BLOCK_DV), 1), 8)
    g, dv = tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_DV)
    first_slots = (first_output + tl.minimum(g, GROUP - 1)) * tl.num_programs(2)
    peak = tl.full((BLOCK_G,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_G,), tl.float32)
    mixed = tl.zeros((BLOCK_G, BLOCK_DV), tl.float32)
    for first in range(0, used, COUNT):
        numbers = first + tl.arange(0, COUNT)[None, :]
        slots, is_used = first_slots[:, None] + numbers, numbers < used
        peaks = tl.load(NORMALISERS + 2 * slots, mask=is_used, other=float("-inf"), cache_modifier=".cg")
        totals = tl.load(NORMALISERS + 2 * slots + 1, mask=is_used, other=0, cache_modifier=".cg")
        at, is_value = slots[:, :, None] * DV + dv[None, None, :], is_used[:, :, None] & (dv < DV)[None, None, :]
        parts = tl.load(PARTIALS + at, mask=is_value, other=0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, tl.max(peaks, 1))
        weights, decay = tl.exp(peaks - new_peak[:, None]), tl.exp(peak - new_peak)
        mixed = mixed * decay[:, None] + tl.sum(parts * weights[:, :, None], 1)
        peak, total = new_peak, total * decay + tl.sum(totals * weights, 1)
    return peak, total, mixed


@triton.jit
def _store_output(OUT, SINKS, first_output, first_head, peak, total, mixed, GROUP: tl.constexpr, DV: tl.constexpr):
    """Divide the weighted values of one group of query heads by their total weight, with any sinks, and store them."""
    g, dv = tl.arange(0, mixed.shape[0]), tl.arange(0, mixed.shape[1])
    if SINKS is not None:
        total += tl.exp(tl.load(SINKS + first_head + g, mask=g < GROUP, other=0).to(tl.float32) - peak)
    at, is_output = OUT + (first_output + g)[:, None] * DV + dv[None, :], (g < GROUP)[:, None] & (dv < DV)[None, :]
    tl.store(at, (mixed / total[:, None]).to(OUT.dtype.element_ty), mask=is_output)
