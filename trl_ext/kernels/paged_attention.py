"""Attention for a decoding step: one new token of each row attends to keys and values that are kept in pages."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trl_ext.kernels.dispatch import Place, is_capturing, with_triton_variants
from trl_ext.kernels.page_table import PageTable

MAX_PROGRAMS = 1024
"""The Triton kernel splits long rows until it has about this many programs: a few rounds of work for a large GPU."""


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
        self.arrivals = value.new_zeros(MAX_PROGRAMS, dtype=torch.int32)
        """Where the Triton kernel counts the finished splits of each row. It is all zeros between calls."""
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


class _Variant(NamedTuple):
    """What the Triton kernel is compiled for."""

    operands: tuple[tuple[torch.Size, torch.dtype], ...]
    """The shape and the dtype of one row's query, key and value."""
    has_window: bool
    has_cap: bool
    sinks_dtype: torch.dtype | None

    def run_example(self, function: Callable[..., Any], place: Place) -> list[Tensor]:
        """Attend from an idle row, from two short ones, and from one that is split among several programs."""
        generator, lengths = torch.Generator().manual_seed(0), torch.tensor([0, 1, 70, 850], dtype=torch.int32)
        num_pages = int(lengths.sum()) + 1

        def random(count: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            return place(torch.randn(count, *shape, generator=generator).to(dtype))

        query, key, value = (random(len(lengths), *operand) for operand in self.operands)
        pages = Pages(key, value)
        pages.resize(num_pages)
        pages.pool.copy_(random(num_pages, pages.pool.shape[1:], self.operands[2][1]))[0] = math.nan
        table = torch.zeros(len(lengths), 900, dtype=torch.int32)
        table[torch.arange(900) < lengths[:, None]] = torch.randperm(num_pages - 1, generator=generator).int() + 1
        output = function(
            query,
            key,
            value,
            pages,
            PageTable(place(table), place(lengths)),
            2 * query.shape[2] ** -0.5,
            780 if self.has_window else None,
            4.0 if self.has_cap else None,
            None if self.sinks_dtype is None else random(query.shape[1], (), self.sinks_dtype),
        )
        return [*output, pages.pool[1:], pages.arrivals]


def _get_variant(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pages: Pages,
    table: PageTable,
    scale: float | None,
    window: int | None,
    cap: float | None,
    sinks: Tensor | None,
) -> _Variant:
    operands = tuple((operand.shape[1:], operand.dtype) for operand in (query, key, value))
    return _Variant(operands, window is not None, cap is not None, None if sinks is None else sinks.dtype)


@with_triton_variants("triton_paged_attention", _get_variant)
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
    """Store each row's new key and value, and return the `(B, heads, Dv)` attention output of its query.

    Args:
        query, key, value: `(B, heads, D)`, `(B, key heads, D)` and `(B, key heads, Dv)`, with any strides.
        table: The pages of each row. A row of length 0 gives zeros.
        scale: The factor on the scores, by default 1 / √D.
        window: If given, a row attends only to this many of its last tokens.
        cap: If given, the scores become cap · tanh(score / cap).
        sinks: If given, `(heads,)`: for each head, the score of an extra key whose value is 0.
    """
    if is_capturing(query):
        raise NotImplementedError("without Triton, a CUDA graph would keep the address of the cache")
    (rows, heads, size), key_heads = query.shape, key.shape[1]
    plan = table.plan(window, heads // key_heads, pages.pool)
    pages.store(plan.new_pages, key, value)
    # The query heads that share a key head, in all rows of a team, take the place of a sequence of queries.
    queries = torch.unflatten(query.to(pages.pool.dtype), 1, (key_heads, -1))
    if plan.members is not None:
        queries = queries[plan.members].transpose(1, 2).flatten(2, 3)
    if sinks is not None:
        sinks = sinks.float().view(key_heads, -1, 1).repeat(1, queries.shape[2] * key_heads // heads, 1)
    scale = size**-0.5 if scale is None else scale
    parts = [
        _attend(queries[teams], *pages.load(numbers), bias, scale, cap, sinks) for teams, numbers, bias in plan.reads
    ]
    output = parts[0] if len(parts) == 1 else torch.cat(parts)
    if plan.seats is not None:
        output = torch.unflatten(output, 2, (-1, heads // key_heads)).transpose(1, 2)[plan.seats]
    return output.reshape(rows, heads, -1).masked_fill(plan.is_idle, 0)


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float, cap: float | None, sinks: Tensor | None
) -> Tensor:
    """Attend from `(teams, key heads, Q, D)` queries to keys and values that are in one run for each team."""
    keys, values = (torch.unflatten(states, 0, (len(queries), -1)).transpose(1, 2) for states in (keys, values))
    if cap is None and sinks is None:
        return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, bias, scale=scale)
    scores = (queries @ keys.mT).float() * scale
    scores = (scores if cap is None else cap * (scores / cap).tanh()) + bias
    if sinks is not None:
        scores = torch.cat([scores, sinks.expand(len(queries), -1, -1, -1)], dim=3)
    return scores.softmax(dim=3)[..., : keys.shape[2]].to(values.dtype) @ values
