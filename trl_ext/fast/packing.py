"""The shared prompt: rows as one sequence in which whatever they begin with in common appears once.

All of a transformer but its attention treats tokens one by one, so it can run on that sequence as it is. In attention,
the positions that a row adds to the sequence are a segment of queries, whose keys are gathered from the whole row.

Cuts rows into passes, and shares those out over the ranks, so that the model reads as few positions as it can.

A plan holds, for each rank, its passes, each a list of indices of rows. It is the same on every rank.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trl_ext.api.episodes import Episode, ImageKey, Span
from trl_ext.api.types import Rollout
from trl_ext.fast.attention import AttentionOptions, Segments, choose_kernel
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


PassPlan = list[list[list[int]]]

_COPY_COST = 1 / 8
"""A packed pass still holds each row's keys and values, and its log-probs padded to the longest. Such a copy of a token
takes at most this share of the memory of a position, which passes through every layer."""
_PASS_COST = 1 / 16
"""Starting one more pass is reckoned to take as long as this share of a full pass."""


def count_padded_positions(rows: Sequence[RolloutInput]) -> int:
    """The positions in a pass that pads these rows to one length."""
    pieces = [piece for row in rows for _, piece in row.sequences()]
    return len(pieces) * max((piece.left_pad + piece.size + 1 for piece in pieces), default=0)


def plan_round_robin(passes: Sequence[list[int]], ranks: int) -> PassPlan:
    """The passes as they are, dealt to one rank after the other."""
    return _evened([list(passes[rank::ranks]) for rank in range(ranks)])


def plan_padded_passes(rows: Sequence[RolloutInput], max_rollouts: int, ranks: int) -> PassPlan:
    """Passes of up to `most_rows` rows of like length. No cut into passes of just that many rows pads less."""
    longest_first = sorted(range(len(rows)), key=lambda i: -count_padded_positions([rows[i]]))
    passes = [longest_first[start : start + max_rollouts] for start in range(0, len(rows), max_rollouts)]

    def cost(members: list[int]) -> int:
        return count_padded_positions([rows[i] for i in members])

    while len(passes) % ranks and len(passes) < len(rows):  # half passes are better than idle ranks
        largest = max((members for members in passes if len(members) > 1), key=cost)
        passes.remove(largest)
        passes += [largest[: len(largest) // 2], largest[len(largest) // 2 :]]

    # Sharded ranks wait for one another in each pass, so passes of like size run side by side.
    passes.sort(key=cost, reverse=True)
    plan: PassPlan = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for start in range(0, len(passes), ranks):
        least_busy_first = sorted(range(ranks), key=loads.__getitem__)
        for rank, members in zip(least_busy_first, passes[start : start + ranks], strict=False):
            plan[rank].append(members)
            loads[rank] += cost(members)
    return _evened(plan)


def plan_packed_passes(rows: Sequence[RolloutInput], budget: int, ranks: int) -> PassPlan:
    """Passes that need no more memory than `budget` padded positions, with a prompt's rows together if they fit."""
    chain = _Chain(rows)
    return _evened([chain.passes(start, end, budget) for start, end in chain.shares(ranks)])


def _evened(plan: PassPlan) -> PassPlan:
    """Empty passes give all ranks the same number, and each one at least, since they meet in every pass."""
    most = max(1, *map(len, plan))
    return [passes + [[] for _ in range(most - len(passes))] for passes in plan]


class _Chain:
    """Rows in the order in which they share the most. A cut costs what the rows on its two sides have in common."""

    def __init__(self, rows: Sequence[RolloutInput]) -> None:
        self._indices = sorted(range(len(rows)), key=lambda i: rows[i].sort_key)
        ordered = [rows[i] for i in self._indices]
        pieces = [[piece.size for _, piece in row.sequences()] for row in ordered]
        self._pieces, self._longest = list(map(len, pieces)), [max(sizes, default=0) for sizes in pieces]
        self._alone = list(map(sum, pieces))
        """The positions of each row at the start of a pass."""
        self._added = list(self._alone)
        """Its positions after the row before it."""
        for place, (before, row) in enumerate(pairwise(ordered), start=1):
            if not before.turns and not row.turns:
                self._added[place] -= row.shared_positions(before)

    def shares(self, ranks: int) -> list[tuple[int, int]]:
        """The start and end of each rank's rows, such that the busiest has the fewest positions."""
        low, high = 0, sum(self._alone)
        while low < high:
            middle = (low + high) // 2
            if len(self._starts(middle)) <= ranks:
                high = middle
            else:
                low = middle + 1
        edges = self._starts(max([low, *self._alone]))
        return list(pairwise(edges + [len(self._indices)] * (ranks + 1 - len(edges))))

    def _starts(self, most: int) -> list[int]:
        """Where each share starts, if each takes rows until it has `most` positions."""
        starts, load = [], math.inf
        for place, (alone, added) in enumerate(zip(self._alone, self._added, strict=True)):
            load += added
            if load > most:
                starts.append(place)
                load = alone
        return starts

    def passes(self, start: int, end: int, budget: int) -> list[list[int]]:
        """The cheapest cut of these rows into passes within the budget. A row that exceeds it goes alone."""
        cheapest = {end: (0.0, end)}  # for the rows from each place on: their cost, and the end of their first pass
        for first in reversed(range(start, end)):
            options, positions, pieces, longest = [], self._alone[first] - self._added[first], 0, 0
            for last in range(first, end):
                positions += self._added[last]
                pieces, longest = pieces + self._pieces[last], max(longest, self._longest[last])
                copies = pieces * longest - positions
                if last > first and positions + _COPY_COST * copies > budget:
                    break
                options.append((positions + _PASS_COST * budget + cheapest[last + 1][0], last + 1))
            cheapest[first] = min(options)
        passes = []
        while start < end:
            passes.append(self._indices[start : cheapest[start][1]])
            start = cheapest[start][1]
        return passes
