"""The shared prompt: rows as one sequence in which whatever they begin with in common appears once.

All of a transformer but its attention treats tokens one by one, so it can run on that sequence as it is. In attention,
the positions that a row adds to the sequence are a segment of queries, whose keys are gathered from the whole row.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trl_ext.api.episodes import Episode, ImageKey, Span
from trl_ext.api.types import Rollout
from trl_ext.fast.attention import choose_kernel
from trl_ext.fast.attention_segments import AttentionOptions, Segments
from trl_ext.utils.packed import as_array

IGNORE_INDEX = -100
"""The label of a position that is not scored."""


class RolloutInput(NamedTuple):
    prompt_ids: tuple[int, ...]
    completion_ids: tuple[int, ...]
    left_pad: int = 0
    """Padding in front of the prompt, which shifts the positions that the model sees.

    Even a model with rotary positions may tell: Ministral 3 scales each query by its position.
    """
    images: tuple[ImageKey, ...] = ()
    """Those in the prompt, and then those in the completion."""
    turns: tuple[tuple[Span, tuple[int, ...]], ...] = ()
    """If each turn was sampled under a prompt of its own: its span in the completion, and that prompt."""

    @classmethod
    def from_rollout(cls, rollout: Rollout, left_pad: int = 0) -> "RolloutInput":
        episode = rollout.episode or Episode(spans=())
        turns = tuple(zip(episode.spans, episode.prompts, strict=True)) if episode.prompts else ()
        return cls(rollout.prompt_ids, rollout.completion_ids, left_pad, rollout.images + episode.images, turns)

    def sequences(self) -> list[tuple[int, "RolloutInput"]]:
        """The sequences that the model reads for this row, each with the place in the completion where it starts."""
        if not self.turns:
            return [(0, self)]
        return [
            (start, RolloutInput(ids, self.completion_ids[start:end], 0, self.images))
            for (start, end), ids in self.turns
        ]

    @property
    def size(self) -> int:
        """The positions that the row needs by itself. Its last token is only predicted."""
        return len(self.prompt_ids) + len(self.completion_ids) - 1

    @property
    def sort_key(self) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
        """Sorted by this, rows stand beside those with which they share the most."""
        return self.left_pad, self.prompt_ids, self.completion_ids

    def shared_positions(self, other: "RolloutInput") -> int:
        """Two rows share a position if they agree up to and including the token that it predicts."""
        if self.left_pad != other.left_pad:
            return 0
        if self.prompt_ids == other.prompt_ids:
            common = len(self.prompt_ids) + common_prefix_length(self.completion_ids, other.completion_ids)
        else:
            common = common_prefix_length(
                self.prompt_ids + self.completion_ids, other.prompt_ids + other.completion_ids
            )
        return max(common - 1, 0)


def common_prefix_length(one: tuple[int, ...], other: tuple[int, ...]) -> int:
    """The number of tokens that both begin with."""
    size = min(len(one), len(other))
    if one[:size] == other[:size]:
        return size
    return next(i for i in range(size) if one[i] != other[i])


class PackedSequence:
    """N positions, each of which reads one token and predicts the next, and the B rows of length L that share them.

    It is no dataclass, since FSDP would take one apart on its way into each layer.
    """

    def __init__(self, rows: Sequence[RolloutInput], device: torch.device) -> None:
        spread = np.zeros((len(rows), max(row.size for row in rows)), dtype=np.int64)
        ids, positions, scored, keys = [], [], [], []
        count, previous = 0, None
        for i in sorted(range(len(rows)), key=lambda i: rows[i].sort_key):
            row, shared = rows[i], 0
            if previous is not None:
                shared = row.shared_positions(rows[previous])
                spread[i, :shared] = spread[previous, :shared]
            spread[i, shared : row.size] = np.arange(count, count + row.size - shared)
            scored.append((spread[i, len(row.prompt_ids) - 1 : row.size], row.completion_ids))
            if shared < row.size:
                ids.append(as_array(row.prompt_ids + row.completion_ids, np.int64)[shared:-1])
                positions.append(np.arange(shared, row.size) + row.left_pad)
                keys.append(spread[i, : row.size])
            count, previous = count + row.size - shared, i
        labels = np.full(count, IGNORE_INDEX)
        for places, completion_ids in scored:
            labels[places] = as_array(completion_ids, np.int64)

        def on_device(array: NDArray[np.int64]) -> Tensor:
            return torch.from_numpy(array).long().to(device)

        self.ids = on_device(np.concatenate(ids))[None]
        self.positions = on_device(np.concatenate(positions))[None]
        self.labels = on_device(labels)[None]
        """`(1, N)`, as are `ids` and `positions`: the next token, where that belongs to a completion."""
        self.num_labels = int(np.count_nonzero(labels != IGNORE_INDEX))
        self.unpack_index = on_device(spread)
        """`(B, L)`: the position behind each entry of each row. The padding, on the right, points at position 0."""
        self._segments = Segments(list(map(len, ids)), list(map(len, keys)), device)
        self._keys = on_device(np.concatenate(keys))

    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, form: AttentionOptions, loaded_with: str
    ) -> Tensor:
        """From `(1, heads, N, D)` each, to `(N, heads, D)`. `loaded_with` is the model's `attn_implementation`."""
        query = query[0].transpose(0, 1)
        key, value = (states[0].transpose(0, 1).index_select(0, self._keys) for states in (key, value))
        return choose_kernel(layer, loaded_with, query, value, form)(query, key, value, self._segments, form)
