"""Attention for a decoding step: one new token of each row attends to keys and values that are kept in pages."""

import math

import torch
from torch import Tensor


class Pages:
    """One layer's keys and values. A page holds one token.

    A CUDA graph keeps the address of every tensor that it uses, but the pool is freed and allocated again while the
    graph lives. So the Triton kernel is given `address`, which never moves, and reads from it where the pool is.

    Args:
        key, value: Examples, `(N, key heads, D)` and `(N, key heads, Dv)`. Under autocast the keys may have a wider
            dtype than the values. Both are stored in that of the values, in which attention is computed.
    """

    def __init__(self, key: Tensor, value: Tensor) -> None:
        self.sizes = key.shape[2], value.shape[2]
        self.pool = value.new_empty(0, key.shape[1], sum(self.sizes))
        """`(pages, key heads, D + Dv)`: each key, followed by its value."""
        self.address = value.new_zeros(1, dtype=torch.int64)
        self.bytes_per_page = math.prod(self.pool.shape[1:]) * value.element_size()

    def resize(self, num_pages: int) -> None:
        """Change the number of pages. The first pages keep their contents, and new pages are not initialised."""
        pool, kept = self.pool.new_empty(num_pages, *self.pool.shape[1:]), min(num_pages, len(self.pool))
        pool[:kept] = self.pool[:kept]
        self.pool.set_(pool)  # type: ignore[call-overload]
        self.address.fill_(pool.data_ptr())

    def store(self, pages: Tensor, key: Tensor, value: Tensor) -> None:
        """Store N keys and values in the pages with these `(N,)` int64 numbers."""
        self.pool.index_copy_(0, pages, torch.cat([key.to(self.pool.dtype), value.to(self.pool.dtype)], dim=2))

    def load(self, pages: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and the values in the pages with these `(N,)` numbers."""
        key, value = self.pool.index_select(0, pages).split_with_sizes(self.sizes, dim=2)
        return key, value


def paged_attention(
    query: Tensor,
    /,
    key: Tensor,
    value: Tensor,
    pages: Pages,
    table: Tensor,
    lengths: Tensor,
    scale: float | None,
    window: int | None,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Store each row's new key and value, and return the `(B, heads, Dv)` attention output of its query.

    Args:
        query, key, value: `(B, heads, D)`, `(B, key heads, D)` and `(B, key heads, Dv)`, with any strides.
        table: `(B, W)` int32: the page of each of a row's tokens. Rows may share all pages but that of the new token.
            Page 0 belongs to no row, and may be overwritten. Entries beyond a row's length are any valid pages.
        lengths: `(B,)` int32: each row's number of tokens, including the new one. A row of length 0 gives zeros.
        scale: The factor on the scores, by default 1 / √D.
        window: If given, a row attends only to this many of its last tokens.
        cap: If given, the scores become cap · tanh(score / cap).
        sinks: If given, `(heads,)`: for each head, the score of an extra key whose value is 0.
    """
    if query.is_cuda and torch.cuda.is_current_stream_capturing():
        raise NotImplementedError("without Triton, a CUDA graph would keep the address of the cache")
    (rows, heads, size), key_heads = query.shape, key.shape[1]
    last = lengths[:, None].long() - 1
    is_padding = last < 0
    own = table.gather(1, last.clamp(min=0)).masked_fill_(is_padding, 0)
    pages.store(own[:, 0].long(), key, value)
    positions = torch.arange(min(table.shape[1], window or table.shape[1]), device=table.device)
    if len(positions) < table.shape[1]:
        positions = positions + (last + 1 - len(positions)).clamp_(min=0)
        table = table.gather(1, positions)
    visible = positions <= last
    # An unused page may hold NaN, which a weight of 0 would not remove. So the row's own page is read in its place.
    keys, values = (
        states.unflatten(0, (rows, -1)).transpose(1, 2) for states in pages.load(table.where(visible, own).flatten())
    )
    # Query heads that share a key head take the place of a sequence of queries, so the keys are read only once.
    queries, visible = query.to(keys.dtype).unflatten(1, (key_heads, -1)), visible[:, None, None]
    if cap is None and sinks is None:
        output = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, visible, scale=scale)
    else:
        scores = (queries @ keys.mT).float() * (size**-0.5 if scale is None else scale)
        scores = (scores if cap is None else cap * (scores / cap).tanh()).where(visible, -math.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float().view(key_heads, -1, 1).expand(rows, -1, -1, -1)], dim=3)
        output = scores.softmax(dim=3)[..., : keys.shape[2]].to(values.dtype) @ values
    return output.reshape(rows, heads, -1).masked_fill(is_padding[:, None], 0)
