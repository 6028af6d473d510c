"""Plans the pass that reads contexts into the sampler's cache, so that no beginning is read twice.

The keys and values of the rows that are being sampled, and attention over them.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from trl_ext.api.episodes import Ids
from trl_ext.fast.packing import common_prefix_length

_BLOCK = 128
"""How many of a row's new tokens attend in one call. That bounds the mask, and the padding of rows with few."""


class Block(NamedTuple):
    """Some new tokens for each of the first places of the cache. None looks beyond `width` columns."""

    tokens: Tensor
    """`(places, at most _BLOCK)`, as indices among the N. A row with fewer repeats its last."""
    width: int


@dataclass(frozen=True)
class Prefill:
    """The N tokens that the model must read, as one sequence. Each of the B contexts gets a place in the cache."""

    order: list[int]
    """The context in each place."""
    rows: Tensor
    """`order`, on the device."""
    ids: Tensor
    positions: Tensor
    """`(N,)`, as is `ids`."""
    ends: Tensor
    """`(B,)`: the last token of each place."""
    sources: Tensor
    """`(B,)`: the earlier place from which each place takes its first columns, of which there are at most `reused`."""
    reused: int
    places: Tensor
    tokens: Tensor
    """Pairs with `places`: which of the N tokens go into which place."""
    blocks: list[Block]
    home: Tensor
    """`(N,)`: where each token stands in the blocks, when those are flattened and joined."""


class _Share(NamedTuple):
    """How one context gets into the cache."""

    source: int
    reused: int
    tokens: NDArray[np.int64]
    """The rest of it, as indices among the N."""
    own: int
    """How many of those, at the end, no context before it has."""


def _plan_prefill(contexts: Sequence[Ids], held: Sequence[Ids], device: torch.device) -> Prefill:
    """`held` has the tokens that each place of the cache holds now."""
    shares, ids, positions = _share_out(contexts, held)
    order = sorted(shares, key=lambda row: -shares[row].own)  # so each block covers the first places
    placed = [shares[row] for row in order]
    blocks = [_block(placed, start) for start in range(0, placed[0].own, _BLOCK)]
    arrays: dict[str, ArrayLike] = {
        "rows": order,
        "ids": ids,
        "positions": positions,
        "ends": [share.tokens[-1] for share in placed],
        "sources": [share.source for share in placed],
        "places": np.repeat(np.arange(len(placed)), [len(share.tokens) for share in placed]),
        "tokens": np.concatenate([share.tokens for share in placed]),
        "home": np.unique(np.concatenate(blocks, axis=None), return_index=True)[1],
    }
    sent = to_device([*arrays.values(), *blocks], device)
    widths = [int(positions[block].max()) + 1 for block in blocks]
    return Prefill(
        order=order,
        reused=max(share.reused for share in placed),
        blocks=list(map(Block, sent[len(arrays) :], widths)),
        **dict(zip(arrays, sent, strict=False)),
    )


def to_device(arrays: Sequence[ArrayLike], device: torch.device) -> list[Tensor]:
    """Arrays of integers as tensors. They go in one copy, since each copy waits for the device."""
    own = [np.asarray(array, dtype=np.int64) for array in arrays]
    parts = torch.from_numpy(np.concatenate(own, axis=None)).to(device).split([array.size for array in own])  # type: ignore[no-untyped-call]
    return [part.view(array.shape) for part, array in zip(parts, own, strict=True)]


def _share_out(
    contexts: Sequence[Ids], held: Sequence[Ids]
) -> tuple[dict[int, _Share], NDArray[np.int64], NDArray[np.int64]]:
    """Each context's share, and the ids and positions of the N tokens. In sorted order, neighbours share the most."""
    candidates = sorted((ids, place) for place, ids in enumerate(held))
    shares: dict[int, _Share] = {}
    ids: list[int] = []
    positions: list[int] = []
    previous: int | None = None
    for row in sorted(range(len(contexts)), key=contexts.__getitem__):
        context = contexts[row]
        reused, source = _longest_match(context[:-1], candidates)  # the last token is read again, for its logits
        borrowed = np.arange(0)
        if previous is not None and (common := common_prefix_length(context, contexts[previous])) > reused:
            borrowed = shares[previous].tokens[: common - reused]  # the two agree further, so they reuse as much
        start = reused + len(borrowed)
        own = len(ids) + np.arange(len(context) - start)
        ids += context[start:]
        positions += range(start, len(context))
        shares[row], previous = _Share(source, reused, np.concatenate([borrowed, own]), len(own)), row
    return shares, np.array(ids), np.array(positions)


def _longest_match(ids: Ids, candidates: Sequence[tuple[Ids, int]]) -> tuple[int, int]:
    """The most tokens that any of the sorted candidates begins with in common with `ids`, and its place."""
    at = bisect_left(candidates, (ids, 0))
    neighbours = candidates[max(at - 1, 0) : at + 1]
    return max(((common_prefix_length(ids, held), place) for held, place in neighbours), default=(0, 0))


def _block(placed: Sequence[_Share], start: int) -> NDArray[np.int64]:
    """The own tokens from `start` on, of the places that have so many."""
    rests = [share.tokens[start - share.own :] for share in placed if share.own > start]
    columns = np.arange(min(len(rests[0]), _BLOCK))
    return np.stack([rest.take(columns, mode="clip") for rest in rests])


_GROWTH = 128
"""Columns that are added at a time, so that a long limit costs no memory until it is used."""


class KVCache:
    """A `Layout`: after `start` for the contexts, and after each `advance` for one new token of every live row.

    Each row has a place, with a column for each position. The live rows have the first places.

    With `lasts`, finished rows stay, and the next `start` takes from them whatever its contexts begin with. Only the
    latest rows are held. Its owner must `clear` it before the model's weights or adapters change.
    """

    def __init__(self, persistent: bool = False) -> None:
        self._lasts = persistent
        self._layers: dict[object, list[Tensor]] = {}
        """Keys and values, each `(places, heads, columns, D)`."""
        self._held: list[Ids] = []
        self._prefill: Prefill | None = None
        """Set until the first `advance`."""

    def clear(self) -> None:
        self._layers, self._held, self._prefill = {}, [], None

    def start(self, contexts: Sequence[Ids], most_new: int, device: torch.device) -> Prefill:
        """Give each context a place. Returns what the model must read."""
        self._prefill = prefill = _plan_prefill(contexts, self._held, device)
        self._contexts, self._held, self._new = contexts, [], 0
        self._longest = max(map(len, contexts))
        self._limit = self._longest + most_new
        self._order = list(prefill.order)
        self.live = list(prefill.order)
        """The row in each live place."""
        self.rows = prefill.rows
        """`live`, on the device."""
        self.positions = prefill.positions[prefill.ends]
        """The position of each live row's latest token."""
        return prefill

    def advance(self) -> None:
        self._prefill, self._new, self.positions = None, self._new + 1, self.positions + 1
        self._places = torch.arange(len(self.live), device=self.rows.device)
        self._visible = _visible(self.positions[:, None], self._longest + self._new)

    def retire(self, finished: Tensor) -> None:
        """Swap the finished rows among the live ones with rows from the end. It waits for the device once."""
        flags = finished.tolist()
        live = flags.count(False)
        if live == len(flags):
            return
        holes = [place for place in range(live) if flags[place]]
        movers = [place for place in range(live, len(flags)) if not flags[place]]
        for hole, mover in zip(holes, movers, strict=True):
            self._order[hole], self._order[mover] = self._order[mover], self._order[hole]
        if holes:  # the device finds the same places, since to send them would be another wait
            to = _first_true(finished[:live], len(holes))
            source = _first_true(~finished[live:], len(holes)) + live
            if self._lasts:
                to, source = torch.cat([to, source]), torch.cat([source, to])
            self._move(to, source)
        self.live, self.rows, self.positions = self._order[:live], self.rows[:live], self.positions[:live]
        self._longest = max((len(self._contexts[row]) for row in self.live), default=0)

    def finish(self, completions: Sequence[Ids]) -> None:
        """Note what each row was completed with. The model has read all of that but the last token."""
        if self._lasts:
            self._held = [self._contexts[row] + completions[row][:-1] for row in self._order]
        else:
            self.clear()

    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float
    ) -> Tensor:
        query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
        if (prefill := self._prefill) is None:
            return _attention(query[:, None], self._append(layer, key, value), self._visible, scale, dropout)
        stored = self._fill(layer, prefill, key, value)
        outputs = [
            _attention(query[tokens], stored, _visible(prefill.positions[tokens], width), scale, dropout)
            for tokens, width in prefill.blocks
        ]
        return torch.cat(outputs)[prefill.home]

    def _fill(self, layer: object, prefill: Prefill, key: Tensor, value: Tensor) -> list[Tensor]:
        """Replace the layer's keys and values by the contexts'. Columns past a row's end may hold anything finite."""
        pair, columns = [], prefill.positions[prefill.tokens]
        for i, states in enumerate((key, value)):
            _, heads, size = states.shape
            stored = states.new_zeros(len(self.live), heads, min(self._longest + _GROWTH, self._limit), size)
            if prefill.reused:
                earlier = self._layers[layer][i][:, :, : prefill.reused]
                stored[:, :, : prefill.reused] = earlier.index_select(0, prefill.sources)
            stored[prefill.places, :, columns] = states[prefill.tokens]
            pair.append(stored)
        self._layers[layer] = pair
        return pair

    def _append(self, layer: object, key: Tensor, value: Tensor) -> list[Tensor]:
        pair, width = self._layers[layer], self._longest + self._new
        for i, states in enumerate((key, value)):
            if pair[i].shape[2] < width:
                kept = pair[i] if self._lasts else pair[i][: len(self.live)]
                pair[i] = torch.nn.functional.pad(kept, (0, 0, 0, min(_GROWTH, self._limit - width + 1))).contiguous()
            pair[i][self._places, :, self.positions] = states
        return pair

    def _move(self, to: Tensor, source: Tensor) -> None:
        width = self._longest + self._new
        used = [stored[:, :, :width] for pair in self._layers.values() for stored in pair]
        self.rows, self.positions = self.rows.clone(), self.positions.clone()
        for stored in (self.rows, self.positions, *used):
            stored.index_copy_(0, to, stored.index_select(0, source))


def _first_true(flags: Tensor, count: int) -> Tensor:
    """As `nonzero`, which would wait for the device to learn the count."""
    return (~flags).int().argsort(stable=True)[:count]


def _visible(positions: Tensor, width: int) -> Tensor:
    """`(B, T, width)`: the columns that tokens at these `(B, T)` positions attend to."""
    return torch.arange(width, device=positions.device) <= positions[:, :, None]


def _attention(query: Tensor, stored: list[Tensor], visible: Tensor, scale: float | None, dropout: float) -> Tensor:
    """From `(B, T, heads, D)`, for the first B places, to `(B × T, heads, D)`."""
    places, tokens, width = visible.shape
    keys, values = (states[:places, :, :width] for states in stored)
    # The query heads that share a key head stand where a sequence would, so the keys are read once.
    queries = query.transpose(1, 2).reshape(places, keys.shape[1], -1, query.shape[3])
    mask = visible if tokens == 1 else visible.repeat(1, queries.shape[2] // tokens, 1)
    output = torch.nn.functional.scaled_dot_product_attention(
        queries, keys, values, mask[:, None], dropout, scale=scale
    )
    return output.reshape(places, -1, tokens, values.shape[3]).transpose(1, 2).flatten(0, 1)
