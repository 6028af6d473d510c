"""The torch path, for any device and dtype: one call for each block of a segment's queries."""

import math

import torch
from torch import Tensor

from trl_ext.fast.attention_segments import AttentionOptions, Segments

_FEWEST_QUERIES, _MOST_QUERIES = 64, 512


def attend_in_blocks(query: Tensor, key: Tensor, value: Tensor, segments: Segments, form: AttentionOptions) -> Tensor:
    """From `(queries, heads, D)` and twice `(keys, key heads, D)`, to `(queries, heads, D)`."""
    outputs = []
    runs = zip(*map(torch.split, (query, key, value), (segments.queries, segments.keys, segments.keys)), strict=True)
    for queries, keys, values in runs:
        is_within_window = form.window is None or len(keys) <= form.window
        if len(queries) == len(keys) and is_within_window and not form.changes_softmax:
            outputs.append(_attend(queries, keys, values, None, form))
            continue
        seen = len(keys) - len(queries)
        for block in torch.split(queries, _block_size(min(len(keys), form.window or len(keys)))):
            first = 0 if form.window is None else max(seen + 1 - form.window, 0)
            seen += len(block)
            mask = _mask(segments, form.window, query)[-len(block) :, first - seen :]
            outputs.append(_attend(block, keys[first:seen], values[first:seen], mask, form))
    return torch.cat(outputs)


def _block_size(keys: int) -> int:
    """A block computes half of its own square in vain, so it is kept to a small part of the keys that it sees."""
    return min(max(keys // 8, _FEWEST_QUERIES), _MOST_QUERIES)


def _mask(segments: Segments, window: int | None, like: Tensor) -> Tensor:
    """0 where a key is seen, and else −∞. Every block's mask is a bottom right corner of this one."""
    if (window, like.dtype) not in segments.masks:
        keys = max(segments.keys)
        columns = torch.arange(keys, device=like.device)
        distance = columns[-_block_size(keys) :, None] - columns
        is_hidden = (distance < 0) | (distance >= (window or keys))
        segments.masks[window, like.dtype] = like.new_zeros(distance.shape).masked_fill(is_hidden, -math.inf)
    return segments.masks[window, like.dtype]


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, form: AttentionOptions) -> Tensor:
    """One block, with the tokens in the first dimension. Without a mask it is a causal square."""
    query, key, value = (states.transpose(0, 1)[None] for states in (query, key, value))
    if not query.is_cpu or form.changes_softmax:  # a GPU's lean kernel for masks and for fp32 lacks grouped heads
        key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], dim=1) for states in (key, value))
    if mask is not None and form.changes_softmax:
        return _by_formula(query, key, value, mask, form)[0].transpose(0, 1)
    if mask is not None and not query.is_cpu:  # that kernel also needs the mask to start at an aligned address
        mask = mask.clone()
    is_grouped = query.shape[1] != key.shape[1]
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, form.dropout, is_causal=mask is None, scale=form.scale, enable_gqa=is_grouped
    )
    return output[0].transpose(0, 1)


def _by_formula(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, form: AttentionOptions) -> Tensor:
    """With a cap or sinks, which torch's own attention lacks."""
    scores = query @ key.transpose(2, 3) * (query.shape[3] ** -0.5 if form.scale is None else form.scale)
    if form.cap is not None:
        scores = form.cap * (scores / form.cap).tanh()
    scores = scores + mask
    if form.sinks is not None:
        scores = torch.cat([scores, form.sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)], dim=3)
    weights = scores.softmax(dim=3, dtype=torch.promote_types(scores.dtype, torch.float32))[..., : key.shape[2]]
    return torch.nn.functional.dropout(weights.to(value.dtype), form.dropout) @ value
