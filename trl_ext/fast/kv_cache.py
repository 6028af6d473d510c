"""The group sampler's key-value cache, and the plan of the prefill pass that fills it.

The cache is a batch of slots. Each sequence that is being sampled has one slot, with one column for each position. A
context is the tokens that a sequence starts from: a prompt, or an episode so far. The prefill pass computes a prefix
only once if several contexts share it, and not at all if the cache still holds it from the previous turn.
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

_GROWTH = 128
"""The number of columns added at a time, so that a high length limit costs no memory until it is used."""
_BLOCK = 128
"""The most new tokens of one context in one attention call during prefill.

This bounds the size of the mask, and the padding of contexts that have few new tokens.
"""


class QueryBlock(NamedTuple):
    """The queries of one attention call during prefill: some new tokens from each of the first slots."""

    tokens: Tensor
    """`(slots, at most _BLOCK)`: indices into the N prefill tokens. A slot with fewer tokens repeats its last."""
    width: int
    """The number of cache columns that these tokens attend to."""


@dataclass(frozen=True)
class Prefill:
    """The plan of a prefill pass: the N tokens to run as one sequence, and how they fill the slots of B contexts."""

    order: list[int]
    """The index of the context in each slot."""
    rows: Tensor
    """`order`, as a tensor on the device."""
    ids: Tensor
    positions: Tensor
    """`(N,)`: the position id of each token in `ids`."""
    ends: Tensor
    """`(B,)`: the index of each slot's last token, whose logits give the first sampled token."""
    sources: Tensor
    """`(B,)`: the slot of the previous call from which each slot copies its first columns."""
    reused: int
    """The most columns that any slot copies from the previous call."""
    slots: Tensor
    tokens: Tensor
    """Token `tokens[i]` is stored in slot `slots[i]`. A shared token appears once for each slot that needs it."""
    blocks: list[QueryBlock]
    output_index: Tensor
    """`(N,)`: the index of each token in the flattened and concatenated blocks."""


class KVCache:
    """Holds the keys and values of the sequences being sampled, and computes attention over them.

    This is an `AttentionLayout`. After `start`, the model's next call is the prefill pass. After each `advance`, its
    next call takes one new token for every active sequence. The active sequences always fill the first slots.

    Args:
        persistent: Whether to keep finished sequences, so that the next `start` can reuse them, as the next turn of an
            episode does. Prefixes are matched by token ids, so a context that was cut or rewritten is computed from
            where it differs. Only the latest call's sequences are kept. The owner must call `clear` before the model's
            weights or adapters change.
    """

    def __init__(self, persistent: bool = False) -> None:
        self._persistent = persistent
        self._layers: dict[object, list[Tensor]] = {}
        """Each layer's keys and values, both `(slots, heads, columns, D)`."""
        self._cached_ids: list[Ids] = []
        self._prefill: Prefill | None = None
        """The plan of the prefill pass, from `start` until the first `advance`."""

    def clear(self) -> None:
        """Free all keys and values."""
        self._layers, self._cached_ids, self._prefill = {}, [], None

    def start(self, contexts: Sequence[Ids], max_new_tokens: int, device: torch.device) -> Prefill:
        """Assign each context a slot, and return the plan of the prefill pass that the model must run next."""
        self._prefill = prefill = _plan_prefill(contexts, self._cached_ids, device)
        self._contexts, self._cached_ids, self._num_new = contexts, [], 0
        self._longest = max(map(len, contexts))
        self._max_length = self._longest + max_new_tokens
        self._order = list(prefill.order)
        self.active = list(prefill.order)
        """The index of the context in each active slot."""
        self.rows = prefill.rows
        """`active`, as a tensor on the device."""
        self.positions = prefill.positions[prefill.ends]
        """The position of each active sequence's latest token."""
        return prefill

    def advance(self) -> None:
        """Prepare for a forward pass on one new token of every active sequence."""
        self._prefill, self._num_new, self.positions = None, self._num_new + 1, self.positions + 1
        self._slots = torch.arange(len(self.active), device=self.rows.device)
        self._visible = _make_visibility_mask(self.positions[:, None], self._longest + self._num_new)

    def retire(self, finished: Tensor) -> None:
        """Stop sampling the sequences flagged in `finished`, which has one flag per active slot.

        Active sequences from the last slots move into the freed slots. This costs one host sync.
        """
        is_finished = finished.tolist()
        num_active = is_finished.count(False)
        if num_active == len(is_finished):
            return
        holes = [slot for slot in range(num_active) if is_finished[slot]]
        movers = [slot for slot in range(num_active, len(is_finished)) if not is_finished[slot]]
        for hole, mover in zip(holes, movers, strict=True):
            self._order[hole], self._order[mover] = self._order[mover], self._order[hole]
        if holes:  # find the same slots on the device, since sending them would be another host sync
            target = _find_first_true(finished[:num_active], len(holes))
            source = _find_first_true(~finished[num_active:], len(holes)) + num_active
            if self._persistent:
                target, source = torch.cat([target, source]), torch.cat([source, target])
            self._copy_slots(target, source)
        self.active = self._order[:num_active]
        self.rows, self.positions = self.rows[:num_active], self.positions[:num_active]
        self._longest = max((len(self._contexts[row]) for row in self.active), default=0)

    def finish(self, completions: Sequence[Ids]) -> None:
        """End a call. A persistent cache records the tokens in each slot, and any other cache is cleared.

        The last token of a completion was never an input to the model, so it is not in the cache.
        """
        if self._persistent:
            self._cached_ids = [self._contexts[row] + completions[row][:-1] for row in self._order]
        else:
            self.clear()

    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float
    ) -> Tensor:
        """Store one layer's new keys and values, and return the attention output of its queries."""
        query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
        if (prefill := self._prefill) is None:
            return _attend_to_cache(query[:, None], self._append(layer, key, value), self._visible, scale, dropout)
        stored = self._store_prefill(layer, prefill, key, value)
        outputs = [
            _attend_to_cache(
                query[tokens], stored, _make_visibility_mask(prefill.positions[tokens], width), scale, dropout
            )
            for tokens, width in prefill.blocks
        ]
        return torch.cat(outputs)[prefill.output_index]

    def _store_prefill(self, layer: object, prefill: Prefill, key: Tensor, value: Tensor) -> list[Tensor]:
        """Replace the layer's keys and values with those of the contexts, and return them.

        Columns past the end of a context may hold any finite values.
        """
        pair, columns = [], prefill.positions[prefill.tokens]
        for i, states in enumerate((key, value)):
            _, heads, head_size = states.shape
            stored = states.new_zeros(
                len(self.active), heads, min(self._longest + _GROWTH, self._max_length), head_size
            )
            if prefill.reused:
                earlier = self._layers[layer][i][:, :, : prefill.reused]
                stored[:, :, : prefill.reused] = earlier.index_select(0, prefill.sources)
            stored[prefill.slots, :, columns] = states[prefill.tokens]
            pair.append(stored)
        self._layers[layer] = pair
        return pair

    def _append(self, layer: object, key: Tensor, value: Tensor) -> list[Tensor]:
        """Store one new key and value per active sequence, growing the cache if needed. Return the layer's cache."""
        pair, width = self._layers[layer], self._longest + self._num_new
        for i, states in enumerate((key, value)):
            if pair[i].shape[2] < width:
                kept = pair[i] if self._persistent else pair[i][: len(self.active)]
                growth = min(_GROWTH, self._max_length - width + 1)
                pair[i] = torch.nn.functional.pad(kept, (0, 0, 0, growth)).contiguous()
            pair[i][self._slots, :, self.positions] = states
        return pair

    def _copy_slots(self, target: Tensor, source: Tensor) -> None:
        """Copy the contents of the `source` slots into the `target` slots, in every layer."""
        width = self._longest + self._num_new
        used = [stored[:, :, :width] for pair in self._layers.values() for stored in pair]
        self.rows, self.positions = self.rows.clone(), self.positions.clone()
        for stored in (self.rows, self.positions, *used):
            stored.index_copy_(0, target, stored.index_select(0, source))


def _attend_to_cache(
    query: Tensor, stored: list[Tensor], visible: Tensor, scale: float | None, dropout: float
) -> Tensor:
    """Attend from `(B, T, heads, D)` queries to the first B slots of the cache. Return `(B × T, heads, D)`."""
    slots, tokens, width = visible.shape
    keys, values = (states[:slots, :, :width] for states in stored)
    # Query heads that share a key head are folded into the sequence dimension, so the keys are read only once.
    queries = query.transpose(1, 2).reshape(slots, keys.shape[1], -1, query.shape[3])
    mask = visible if tokens == 1 else visible.repeat(1, queries.shape[2] // tokens, 1)
    output = torch.nn.functional.scaled_dot_product_attention(
        queries, keys, values, mask[:, None], dropout, scale=scale
    )
    return output.reshape(slots, -1, tokens, values.shape[3]).transpose(1, 2).flatten(0, 1)


def _make_visibility_mask(positions: Tensor, width: int) -> Tensor:
    """Return the `(B, T, width)` mask of the columns that tokens at these `(B, T)` positions attend to."""
    return torch.arange(width, device=positions.device) <= positions[:, :, None]


def _find_first_true(flags: Tensor, count: int) -> Tensor:
    """Return the indices of the first `count` true flags. Unlike `nonzero`, this needs no host sync."""
    return (~flags).int().argsort(stable=True)[:count]


def to_device(arrays: Sequence[ArrayLike], device: torch.device) -> list[Tensor]:
    """Convert integer arrays to tensors on the device. They are sent in one copy, since each copy is a host sync."""
    int_arrays = [np.asarray(array, dtype=np.int64) for array in arrays]
    joined = torch.from_numpy(np.concatenate(int_arrays, axis=None)).to(device)
    parts = joined.split([array.size for array in int_arrays])  # type: ignore[no-untyped-call]
    return [part.view(array.shape) for part, array in zip(parts, int_arrays, strict=True)]


class _ContextPlan(NamedTuple):
    """Where the keys and values of one context come from."""

    source: int
    reused: int
    """The number of leading tokens that are copied from slot `source` of the previous call."""
    tokens: NDArray[np.int64]
    """The rest of the context, as indices into the N prefill tokens."""
    own: int
    """How many of `tokens`, at the end, are not shared with an earlier context."""


def _plan_prefill(contexts: Sequence[Ids], cached_ids: Sequence[Ids], device: torch.device) -> Prefill:
    """Plan the prefill pass for these contexts. `cached_ids` has the tokens that each slot of the cache holds."""
    plans, ids, positions = _plan_contexts(contexts, cached_ids)
    order = sorted(plans, key=lambda row: -plans[row].own)  # so each block covers the first slots
    slot_plans = [plans[row] for row in order]
    blocks = [_get_query_block(slot_plans, start) for start in range(0, slot_plans[0].own, _BLOCK)]
    arrays: dict[str, ArrayLike] = {
        "rows": order,
        "ids": ids,
        "positions": positions,
        "ends": [plan.tokens[-1] for plan in slot_plans],
        "sources": [plan.source for plan in slot_plans],
        "slots": np.repeat(np.arange(len(slot_plans)), [len(plan.tokens) for plan in slot_plans]),
        "tokens": np.concatenate([plan.tokens for plan in slot_plans]),
        "output_index": np.unique(np.concatenate(blocks, axis=None), return_index=True)[1],
    }
    tensors = to_device([*arrays.values(), *blocks], device)
    widths = [int(positions[block].max()) + 1 for block in blocks]
    return Prefill(
        order=order,
        reused=max(plan.reused for plan in slot_plans),
        blocks=list(map(QueryBlock, tensors[len(arrays) :], widths)),
        **dict(zip(arrays, tensors, strict=False)),
    )


def _plan_contexts(
    contexts: Sequence[Ids], cached_ids: Sequence[Ids]
) -> tuple[dict[int, _ContextPlan], NDArray[np.int64], NDArray[np.int64]]:
    """Return each context's plan by its index, and the ids and positions of the N prefill tokens.

    The contexts are visited in sorted order, in which neighbours share the longest prefixes.
    """
    candidates = sorted((ids, slot) for slot, ids in enumerate(cached_ids))
    plans: dict[int, _ContextPlan] = {}
    ids: list[int] = []
    positions: list[int] = []
    previous: int | None = None
    for row in sorted(range(len(contexts)), key=contexts.__getitem__):
        context = contexts[row]
        reused, source = _find_longest_match(context[:-1], candidates)  # the last token must run, for its logits
        borrowed = np.arange(0)
        if previous is not None and (common := common_prefix_length(context, contexts[previous])) > reused:
            # Both contexts agree beyond the cached prefix, so the previous one reuses the same number of tokens.
            borrowed = plans[previous].tokens[: common - reused]
        start = reused + len(borrowed)
        own = len(ids) + np.arange(len(context) - start)
        ids += context[start:]
        positions += range(start, len(context))
        plans[row], previous = _ContextPlan(source, reused, np.concatenate([borrowed, own]), len(own)), row
    return plans, np.array(ids), np.array(positions)


def _find_longest_match(ids: Ids, candidates: Sequence[tuple[Ids, int]]) -> tuple[int, int]:
    """Return the length of the longest prefix that `ids` shares with any candidate, and that candidate's slot.

    `candidates` is a sorted list of (cached ids, slot).
    """
    index = bisect_left(candidates, (ids, 0))
    neighbours = candidates[max(index - 1, 0) : index + 1]
    return max(((common_prefix_length(ids, cached_ids), slot) for cached_ids, slot in neighbours), default=(0, 0))


def _get_query_block(slot_plans: Sequence[_ContextPlan], start: int) -> NDArray[np.int64]:
    """Return up to `_BLOCK` unshared tokens, from number `start` on, of each slot that has that many."""
    remaining = [plan.tokens[start - plan.own :] for plan in slot_plans if plan.own > start]
    columns = np.arange(min(len(remaining[0]), _BLOCK))
    return np.stack([tokens.take(columns, mode="clip") for tokens in remaining])
