"""What the group sampler keeps on the device for each sequence, and the attention that reads it.

`KVCache` holds the keys and values, in the pages that the scheduler hands out. `RecurrentStates` holds what the other
layers of a hybrid model carry from one token to the next. `PrefillAttention` and `DecodingAttention` are the two
layouts to which the model's attention is routed.
"""

import copy
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from transformers import DynamicCache

from trl_ext.fast.attention import AttentionOptions, Segments, choose_kernel
from trl_ext.kernels.page_table import PageTable
from trl_ext.kernels.paged_attention import Pages, paged_attention
from trl_ext.utils.devices import upload_arrays

STATEFUL_LAYER_TYPES = frozenset({"linear_attention", "conv", "hybrid", "hybrid_sliding"})
_STATE_FIELDS = ("conv_states", "recurrent_states")
"""The attributes in which a layer of transformers' cache holds states, each a dict of tensors with the batch first."""


def get_layer_types(config: Any) -> set[str]:
    """Return the types of the language model's layers, such as `full_attention` or `sliding_attention`."""
    config = config.get_text_config()
    if layer_types := getattr(config, "layer_types", None):
        return set(layer_types)
    if getattr(config, "attention_chunk_size", None):
        return {"chunked_attention"}
    return {"sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"}


def is_hybrid(config: Any) -> bool:
    """Return whether the model has layers that carry a state from one token to the next."""
    return not get_layer_types(config).isdisjoint(STATEFUL_LAYER_TYPES)


class KVCache:
    """The pages of all layers. It learns their shapes in the model's first pass."""

    def __init__(self) -> None:
        self._layers: list[Pages] = []
        self.num_pages = 0

    @property
    def num_layers(self) -> int:
        return len(self._layers)

    @property
    def bytes_per_page(self) -> int:
        return sum(pages.bytes_per_page for pages in self._layers)

    def addresses(self) -> list[Tensor]:
        """Return the tensors from which a captured step reads where the pages are."""
        return [pages.address for pages in self._layers]

    def resize(self, num_pages: int) -> None:
        """Make room for exactly this many pages, and keep the contents of the first ones. 0 frees the memory."""
        self.num_pages = num_pages
        for pages in self._layers:
            pages.resize(num_pages)

    def get_layer(self, number: int, key: Tensor, value: Tensor) -> Pages:
        """Return the pages for a pass's nth call of attention. A module that runs twice in a pass has two numbers."""
        if number == len(self._layers):
            self._layers.append(Pages(key, value))
            self._layers[number].resize(self.num_pages)
        return self._layers[number]


class PrefillAttention:
    """The `AttentionLayout` of one pass that stores some new tokens of several sequences.

    Args:
        segments: For each sequence, its number of queries in this pass, and of keys up to the last of those.
        key_pages: The pages of all those keys, one sequence after another.
        new_tokens: The tokens to store, as indices into the pass's flattened input.
        new_pages: The page for each of those.
        queries: The indices of the tokens that are not padding, or None if there is no padding.
    """

    def __init__(
        self,
        cache: KVCache,
        segments: Segments,
        key_pages: Tensor,
        new_tokens: Tensor,
        new_pages: Tensor,
        queries: Tensor | None,
    ) -> None:
        self._cache, self._segments, self._key_pages = cache, segments, key_pages
        self._new_tokens, self._new_pages, self._queries = new_tokens, new_pages, queries
        self._num_calls = 0

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, implementation: str
    ) -> Tensor:
        """Store one layer's new keys and values, and return the attention output of its queries."""
        query, key, value = (states.transpose(1, 2).flatten(0, 1) for states in (query, key, value))
        pages = self._cache.get_layer(self._num_calls, key, value)
        self._num_calls += 1
        pages.store(self._new_pages, key[self._new_tokens], value[self._new_tokens])
        kernel = choose_kernel(layer, implementation, query, value, options)
        if self._queries is None:
            return kernel(query, *pages.load(self._key_pages), self._segments, options)
        output = kernel(query[self._queries], *pages.load(self._key_pages), self._segments, options)
        return output.new_zeros(len(query), *output.shape[1:]).index_copy_(0, self._queries, output)


class DecodingAttention:
    """The `AttentionLayout` of one pass on one new token of each sequence. See `PageTable` for the arguments."""

    def __init__(self, cache: KVCache, table: Tensor, lengths: Tensor) -> None:
        self._cache, self._table = cache, PageTable(table, lengths)
        self._num_calls = 0

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, implementation: str
    ) -> Tensor:
        """Store one layer's new keys and values, and return the attention output of its queries."""
        query, key, value = (states[:, :, 0] for states in (query, key, value))
        pages = self._cache.get_layer(self._num_calls, key, value)
        self._num_calls += 1
        return paged_attention(
            query, key, value, pages, self._table, options.scale, options.window, options.cap, options.sinks
        )


class StatesOnlyCache(DynamicCache):  # type: ignore[misc]
    """A transformers cache that keeps the recurrent layers' states, and leaves keys and values to `KVCache`."""

    def __init__(self, model: Any) -> None:
        super().__init__(config=model.config)
        parameters = inspect.signature(model.get_decoder().forward).parameters
        self.keyword = "cache" if "cache" in parameters else "past_key_values"
        """The argument by which the model takes its cache, which depends on the release of transformers."""

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def states(self) -> Iterator[Tensor]:
        """Yield all the states, in a fixed order."""
        for layer in self.layers:
            for field in _STATE_FIELDS:
                yield from (state for state in getattr(layer, field, {}).values() if state is not None)

    def with_states(self, states: Sequence[Tensor]) -> "StatesOnlyCache":
        """Return a cache like this one, which reads and updates these tensors in the place of its `states`."""
        other, replacements = copy.copy(self), iter(states)
        other.layers = [copy.copy(layer) for layer in self.layers]
        for layer in other.layers:
            for field in filter(vars(layer).__contains__, _STATE_FIELDS):
                old_states = getattr(layer, field).items()
                setattr(layer, field, {name: None if old is None else next(replacements) for name, old in old_states})
        return other


def cache_arguments(states: StatesOnlyCache | None) -> dict[str, Any]:
    """Return the keyword arguments that give the model these states, or no cache at all."""
    return {"use_cache": False} if states is None else {"use_cache": True, states.keyword: states}


class RecurrentStates:
    """The states of a hybrid model's recurrent and convolutional layers. Their size is fixed for each sequence.

    Args:
        example: The cache of a finished pass on one sequence.
    """

    def __init__(self, example: StatesOnlyCache) -> None:
        self._example = example
        self.bytes_per_row = sum(state.nbytes for state in example.states())
        self.resize(0)

    def resize(self, num_slots: int) -> None:
        """Forget all states, and make room for those of this many sequences. 0 frees the memory."""
        self._slots: dict[int, int] = {}
        """The slot of each running sequence, by its row."""
        self.tensors = [state.new_zeros(num_slots, *state.shape[1:]) for state in self._example.states()]

    def arrange(self, rows: Sequence[int], started: Sequence[int]) -> None:
        """Put the states of these running rows into the first slots. Rows that have just `started` get empty ones."""
        previous = {row: slot for row, slot in self._slots.items() if row not in started}
        self._slots = {row: slot for slot, row in enumerate(rows)}
        moved = [row for row in rows if previous.get(row, self._slots[row]) != self._slots[row]]
        if not moved and not started:
            return
        slots = [[previous[row] for row in moved], *([self._slots[row] for row in some] for some in (moved, started))]
        sources, targets, emptied = upload_arrays(slots, self.tensors[0].device)
        for tensor in self.tensors:
            tensor.index_copy_(0, targets, tensor[sources]).index_fill_(0, emptied, 0)

    def fill(self, cache: StatesOnlyCache, rows_by_sequence: Sequence[Sequence[int]]) -> None:
        """Copy the states of each sequence of a prefill pass to all the rows that start from that sequence."""
        pairs = [(source, self._slots[row]) for source, rows in enumerate(rows_by_sequence) for row in rows]
        sources, targets = upload_arrays(list(zip(*pairs, strict=True)), self.tensors[0].device)
        for tensor, states in zip(self.tensors, cache.states(), strict=True):
            tensor.index_copy_(0, targets, states[sources])

    def view(self, num_slots: int) -> StatesOnlyCache:
        """Return a cache through which the model reads and updates the first slots."""
        return self._example.with_states([tensor[:num_slots] for tensor in self.tensors])
