"""Plans the pass that reads contexts into the sampler's cache, so that no beginning is read twice."""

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
