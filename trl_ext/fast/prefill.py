"""The group sampler's prefill: the passes that put the contexts of starting sequences into the cache.

The sequences are packed into one input, and a prefix that they share runs once. A hybrid model's states would flow from
one packed sequence into the next, and cannot be rewound to a prefix. So it runs each distinct context whole, with left
padding.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from trl_ext.fast.attention import Segments
from trl_ext.fast.kv_cache import (
    KVCache,
    PrefillAttention,
    RecurrentStates,
    StatesOnlyCache,
    cache_arguments,
    is_hybrid,
)
from trl_ext.fast.scheduler import Start
from trl_ext.utils.devices import upload_arrays

_MAX_QUERIES = 8192
"""The most tokens in a pass, which bounds its activations. Only one context of a hybrid model can exceed it."""
_MAX_KEY_BYTES = 2**28
"""The most keys and values that a layer reads in one pass, unless a single sequence has more. They are copied."""


class _Piece(NamedTuple):
    """The tokens from `begin` to `end` of a starting sequence."""

    start: Start
    begin: int
    end: int


def prefill(model: Any, cache: KVCache, states: RecurrentStates | None, starts: Sequence[Start]) -> None:
    """Fill the pages of these sequences, and their recurrent states if the model has any."""
    if not starts:
        return
    max_keys = _MAX_KEY_BYTES * cache.num_layers // cache.bytes_per_page
    if states is None:
        pieces = [
            _Piece(start, begin, min(begin + _MAX_QUERIES, len(start.ids)))
            for start in starts
            for begin in range(start.num_cached, len(start.ids), _MAX_QUERIES)
        ]
        for pass_pieces in _split_into_passes(pieces, max_keys, is_padded=False):
            _run_pass(model, cache, pass_pieces, None)
        return
    pieces, rows_by_piece = [], {}
    rows_by_context: dict[bytes, list[int]] = {}
    for start in starts:
        if start.num_cached == len(start.ids) and start.ids.tobytes() in rows_by_context:
            rows_by_context[start.ids.tobytes()].append(start.row)
        elif len(start.ids):
            pieces.append(_Piece(start, 0, len(start.ids)))
            rows_by_piece[start.row] = rows_by_context[start.ids.tobytes()] = [start.row]
    for pass_pieces in _split_into_passes(pieces, max_keys, is_padded=True):
        new_states = StatesOnlyCache(model)
        _run_pass(model, cache, pass_pieces, new_states)
        states.fill(new_states, [rows_by_piece[piece.start.row] for piece in pass_pieces])


def discover_cache(model: Any) -> tuple[KVCache, RecurrentStates | None]:
    """Run the model on one token, and return an empty cache and empty states with the shapes that it needs."""
    cache, example = KVCache(), StatesOnlyCache(model) if is_hybrid(model.config) else None
    cache.resize(1)
    zero = np.zeros(1, dtype=np.int64)
    _run_pass(model, cache, [_Piece(Start(0, zero, zero, 0), 0, 1)], example)
    cache.resize(0)
    return cache, None if example is None else RecurrentStates(example)


def _split_into_passes(pieces: Sequence[_Piece], max_keys: int, is_padded: bool) -> Iterator[list[_Piece]]:
    """Yield consecutive pieces that fit in one pass. They keep their order, as a piece may read an earlier one."""
    current: list[_Piece] = []
    num_queries = num_keys = longest = 0
    for piece in pieces:
        length = piece.end - piece.begin
        size = max(longest, length) * (len(current) + 1) if is_padded else num_queries + length
        if current and (size > _MAX_QUERIES or num_keys + piece.end > max_keys):
            yield current
            current, num_queries, num_keys, longest = [], 0, 0, 0
        current.append(piece)
        num_queries, num_keys, longest = num_queries + length, num_keys + piece.end, max(longest, length)
    if current:
        yield current


def _run_pass(model: Any, cache: KVCache, pieces: Sequence[_Piece], states: StatesOnlyCache | None) -> None:
    """Run the model on these pieces: packed if there are no `states`, and otherwise padded."""
    lengths = np.array([end - begin for _, begin, end in pieces])
    widths = lengths.sum(keepdims=True) if states is None else lengths
    is_token = np.arange(widths.max()) >= widths.max() - widths[:, None]
    ids, positions = np.zeros((2, *is_token.shape), dtype=np.int64)
    ids[is_token] = np.concatenate([start.ids[begin:end] for start, begin, end in pieces])
    positions[is_token] = np.concatenate([np.arange(begin, end) for _, begin, end in pieces])
    is_new = positions[is_token] >= np.repeat([start.num_cached for start, _, _ in pieces], lengths)
    queries = np.flatnonzero(is_token)
    arrays = {
        "ids": ids,
        "positions": positions,
        "mask": is_token,
        "queries": queries,
        "key_pages": np.concatenate([start.pages[:end] for start, _, end in pieces]),
        "new_tokens": queries[is_new],
        "new_pages": np.concatenate([start.pages[begin:end] for start, begin, end in pieces])[is_new],
    }
    tensors = dict(zip(arrays, upload_arrays(list(arrays.values()), model.device), strict=True))
    is_padded = not is_token.all()
    attention = PrefillAttention(
        cache,
        Segments(lengths.tolist(), [piece.end for piece in pieces], model.device),
        tensors["key_pages"],
        tensors["new_tokens"],
        tensors["new_pages"],
        tensors["queries"] if is_padded else None,
    )
    model(
        input_ids=tensors["ids"],
        position_ids=tensors["positions"],
        attention_mask=tensors["mask"] if is_padded else None,
        logits_to_keep=1,
        trl_ext_layout=attention,
        **cache_arguments(states),
    )
