"""Packs rollouts into one sequence for the `shared_prompt` fast path, and plans which rollouts share a pass.

In a packed sequence there is no padding, and a prefix that several rollouts have in common appears once. Every part of
a transformer except attention treats tokens independently, so it can run on that sequence unchanged. For attention, the
positions that a rollout adds to the sequence form one segment of queries, whose keys are gathered from the whole
rollout.

Rollouts that share a prompt also share its dropout mask. Each rollout's mask keeps its distribution, so the expected
gradient is unchanged.

The `plan_...` functions divide rollouts into forward passes, and the passes among the ranks, so that the model computes
as few positions as possible. They are deterministic, so every rank arrives at the same plan.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trl_ext.api.episodes import Episode, ImageKey, Span
from trl_ext.api.types import Rollout
from trl_ext.fast.attention import AttentionOptions, Segments, choose_kernel
from trl_ext.utils.devices import upload_arrays
from trl_ext.utils.packed import as_array

IGNORE_INDEX = -100
"""The label of a position whose log-prob is not needed."""
PassPlan = list[list[list[int]]]
"""For each rank, its passes. A pass is a list of indices into the rollouts."""
_COPY_COST = 1 / 8
"""An upper bound on the memory of a copied token, relative to a position that goes through every layer.

Although a shared prefix is computed once, a packed pass holds a copy of its keys and values for each rollout. It also
holds each rollout's log-probs, padded to the longest rollout.
"""
_PASS_COST = 1 / 16
"""The assumed time to start one more pass, as a fraction of the time of a full pass."""


class RolloutInput(NamedTuple):
    """What the model needs of a rollout for a forward pass: its token ids, their offset, and its images."""

    prompt_ids: tuple[int, ...]
    completion_ids: tuple[int, ...]
    left_pad: int = 0
    """The number of padding tokens that TRL would put before the prompt, which shifts the position ids.

    Even a model with rotary embeddings can depend on this shift: Ministral 3 scales each query by its position. Two
    rollouts can therefore share positions only if their `left_pad` is equal.
    """
    images: tuple[ImageKey, ...] = ()
    """The images in the prompt, followed by the images in the completion."""
    turns: tuple[tuple[Span, tuple[int, ...]], ...] = ()
    """If each turn was sampled with its own prompt: each turn's span in the completion, and that prompt's ids."""

    @classmethod
    def from_rollout(cls, rollout: Rollout, left_pad: int = 0) -> "RolloutInput":
        """Build the model input for a rollout."""
        episode = rollout.episode or Episode(spans=())
        turns = tuple(zip(episode.spans, episode.prompts, strict=True)) if episode.prompts else ()
        return cls(rollout.prompt_ids, rollout.completion_ids, left_pad, rollout.images + episode.images, turns)

    def sequences(self) -> list[tuple[int, "RolloutInput"]]:
        """Return the sequences that the model runs on, each with its start index in the completion.

        This is the rollout itself, or one sequence per turn if each turn has its own prompt.
        """
        if not self.turns:
            return [(0, self)]
        return [
            (start, RolloutInput(ids, self.completion_ids[start:end], 0, self.images))
            for (start, end), ids in self.turns
        ]

    @property
    def size(self) -> int:
        """The number of positions that the rollout needs when it shares none. Its last token is only predicted."""
        return len(self.prompt_ids) + len(self.completion_ids) - 1

    @property
    def sort_key(self) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
        """A key that sorts rollouts next to the rollouts with which they share the longest prefix."""
        return self.left_pad, self.prompt_ids, self.completion_ids

    def shared_positions(self, other: "RolloutInput") -> int:
        """Return the number of leading positions that two rollouts can share.

        They share a position if their tokens agree up to and including the token that the position predicts.
        """
        if self.left_pad != other.left_pad:
            return 0
        if self.prompt_ids == other.prompt_ids:
            common = len(self.prompt_ids) + common_prefix_length(self.completion_ids, other.completion_ids)
        else:
            common = common_prefix_length(
                self.prompt_ids + self.completion_ids, other.prompt_ids + other.completion_ids
            )
        return max(common - 1, 0)


def common_prefix_length(first: tuple[int, ...], second: tuple[int, ...]) -> int:
    """Return the number of leading tokens that two sequences have in common."""
    size = min(len(first), len(second))
    if first[:size] == second[:size]:
        return size
    return next(i for i in range(size) if first[i] != second[i])


class PackedSequence:
    """B rollouts of up to L positions each, packed into one sequence of N positions.

    Each position takes one token as input and predicts the next. This class is not a dataclass, because FSDP would take
    a dataclass apart on its way into each layer.

    Args:
        width: The width of `completion_index`. By default, the length of the longest completion.
    """

    def __init__(self, rollouts: Sequence[RolloutInput], device: torch.device | str, width: int | None = None) -> None:
        unpack_index = np.zeros((len(rollouts), max(rollout.size for rollout in rollouts)), dtype=np.int64)
        ids, positions, labelled, key_index = [], [], [], []
        num_positions, previous = 0, None
        for i in sorted(range(len(rollouts)), key=lambda i: rollouts[i].sort_key):
            rollout, shared = rollouts[i], 0
            if previous is not None:
                shared = rollout.shared_positions(rollouts[previous])
                unpack_index[i, :shared] = unpack_index[previous, :shared]
            unpack_index[i, shared : rollout.size] = np.arange(num_positions, num_positions + rollout.size - shared)
            labelled.append((i, unpack_index[i, len(rollout.prompt_ids) - 1 : rollout.size]))
            if shared < rollout.size:
                ids.append(as_array(rollout.prompt_ids + rollout.completion_ids, np.int64)[shared:-1])
                positions.append(np.arange(shared, rollout.size) + rollout.left_pad)
                key_index.append(unpack_index[i, : rollout.size])
            num_positions, previous = num_positions + rollout.size - shared, i
        labels = np.full(num_positions, IGNORE_INDEX)
        width = max(len(indices) for _, indices in labelled) if width is None else width
        # Padding points to many positions, since a GPU adds up the gradients of equal indices one after another.
        completion_index = np.tile(-1 - np.arange(width) % num_positions, (len(rollouts), 1))
        for i, indices in labelled:
            labels[indices] = as_array(rollouts[i].completion_ids, np.int64)
            completion_index[i, : len(indices)] = indices

        joined = [np.concatenate(ids)[None], np.concatenate(positions)[None], np.concatenate(key_index)]
        self.ids, self.positions, self._key_index, *uploaded = upload_arrays(
            [*joined, labels[None], completion_index], torch.device(device)
        )
        self.labels = uploaded[0]
        """The next token if it belongs to a completion, else `IGNORE_INDEX`. `(1, N)`, like `ids` and `positions`."""
        self.completion_index = uploaded[1]
        """`(B, width)`: the packed index of the position that predicts each completion token. Padding is negative."""
        self.num_labels = int(np.count_nonzero(labels != IGNORE_INDEX))
        self.unpack_index = torch.from_numpy(unpack_index)
        """`(B, L)`, on the CPU: the packed index of each position of each rollout. Padding, on the right, has 0."""
        self._segments = Segments(list(map(len, ids)), list(map(len, key_index)), device)

    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, implementation: str
    ) -> Tensor:
        """Map queries, keys and values, each `(1, heads, N, D)`, to the attention output `(N, heads, D)`.

        `implementation` is the `attn_implementation` that the model was loaded with.
        """
        query = query[0].transpose(0, 1)
        key, value = (states[0].transpose(0, 1).index_select(0, self._key_index) for states in (key, value))
        return choose_kernel(layer, implementation, query, value, options)(query, key, value, self._segments, options)


def count_padded_positions(rollouts: Sequence[RolloutInput]) -> int:
    """Return the number of positions in a pass that pads these rollouts to the same length."""
    sequences = [sequence for rollout in rollouts for _, sequence in rollout.sequences()]
    return len(sequences) * max((sequence.left_pad + sequence.size + 1 for sequence in sequences), default=0)


def plan_round_robin(passes: Sequence[list[int]], num_ranks: int) -> PassPlan:
    """Assign the given passes to the ranks in turn, without changing them."""
    return _equalise_pass_counts([list(passes[rank::num_ranks]) for rank in range(num_ranks)])


def plan_padded_passes(rollouts: Sequence[RolloutInput], max_rollouts: int, num_ranks: int) -> PassPlan:
    """Plan padded passes, each with up to `max_rollouts` rollouts of similar length.

    No other division into passes of `max_rollouts` rollouts needs less padding. Passes are then halved if a rank would
    otherwise be idle.
    """
    longest_first = sorted(range(len(rollouts)), key=lambda i: -count_padded_positions([rollouts[i]]))
    passes = [longest_first[start : start + max_rollouts] for start in range(0, len(rollouts), max_rollouts)]

    def cost(members: list[int]) -> int:
        return count_padded_positions([rollouts[i] for i in members])

    while len(passes) % num_ranks and len(passes) < len(rollouts):
        largest = max((members for members in passes if len(members) > 1), key=cost)
        passes.remove(largest)
        passes += [largest[: len(largest) // 2], largest[len(largest) // 2 :]]

    # Sharded ranks wait for one another in each pass, so passes of similar size should run at the same time.
    passes.sort(key=cost, reverse=True)
    plan: PassPlan = [[] for _ in range(num_ranks)]
    loads = [0] * num_ranks
    for start in range(0, len(passes), num_ranks):
        least_busy_first = sorted(range(num_ranks), key=loads.__getitem__)
        for rank, members in zip(least_busy_first, passes[start : start + num_ranks], strict=False):
            plan[rank].append(members)
            loads[rank] += cost(members)
    return _equalise_pass_counts(plan)


def plan_packed_passes(rollouts: Sequence[RolloutInput], budget: int, num_ranks: int) -> PassPlan:
    """Plan packed passes that each need no more memory than `budget` padded positions.

    Callers set the budget to the size of a padded micro-batch, so that `per_device_train_batch_size` bounds the memory
    as it does in TRL. A prompt's rollouts stay together, unless the budget or the balance between the ranks separates
    them.
    """
    planner = _PackingPlanner(rollouts)
    return _equalise_pass_counts(
        [planner.split_into_passes(start, end, budget) for start, end in planner.split_across_ranks(num_ranks)]
    )


def _equalise_pass_counts(plan: PassPlan) -> PassPlan:
    """Add empty passes so that all ranks have the same number, and at least one. Ranks synchronise in every pass."""
    count = max(1, *map(len, plan))
    return [passes + [[] for _ in range(count - len(passes))] for passes in plan]


class _PackingPlanner:
    """Sorts rollouts so that neighbours share the longest prefixes, and finds the cheapest places to cut that list.

    A cut costs the positions that the rollouts on either side of it could have shared.
    """

    def __init__(self, rollouts: Sequence[RolloutInput]) -> None:
        self._indices = sorted(range(len(rollouts)), key=lambda i: rollouts[i].sort_key)
        ordered = [rollouts[i] for i in self._indices]
        sequence_sizes = [[sequence.size for _, sequence in rollout.sequences()] for rollout in ordered]
        self._sequence_counts, self._longest = (
            list(map(len, sequence_sizes)),
            [max(sizes, default=0) for sizes in sequence_sizes],
        )
        self._full_sizes = list(map(sum, sequence_sizes))
        """The positions that each rollout needs when it is the first of a pass."""
        self._added_sizes = list(self._full_sizes)
        """The positions that each rollout adds when it follows the previous rollout."""
        for index, (previous, rollout) in enumerate(pairwise(ordered), start=1):
            if not previous.turns and not rollout.turns:
                self._added_sizes[index] -= rollout.shared_positions(previous)

    def split_across_ranks(self, num_ranks: int) -> list[tuple[int, int]]:
        """Return each rank's (start, end) in the sorted list, minimising the positions of the busiest rank."""
        low, high = 0, sum(self._full_sizes)
        while low < high:
            middle = (low + high) // 2
            if len(self._find_shard_starts(middle)) <= num_ranks:
                high = middle
            else:
                low = middle + 1
        starts = self._find_shard_starts(max([low, *self._full_sizes]))
        return list(pairwise(starts + [len(self._indices)] * (num_ranks + 1 - len(starts))))

    def _find_shard_starts(self, max_positions: int) -> list[int]:
        """Return where each shard starts, if each takes as many rollouts as fit in `max_positions`."""
        starts, load = [], math.inf
        for index, (full_size, added_size) in enumerate(zip(self._full_sizes, self._added_sizes, strict=True)):
            load += added_size
            if load > max_positions:
                starts.append(index)
                load = full_size
        return starts

    def split_into_passes(self, start: int, end: int, budget: int) -> list[list[int]]:
        """Return the cheapest division of the sorted rollouts from `start` to `end` into passes within the budget.

        A rollout that exceeds the budget by itself gets its own pass.
        """
        # Maps an index to the lowest cost of the rollouts from there on, and to the end of their first pass.
        cheapest = {end: (0.0, end)}
        for first in reversed(range(start, end)):
            options, positions, sequences, longest = [], self._full_sizes[first] - self._added_sizes[first], 0, 0
            for last in range(first, end):
                positions += self._added_sizes[last]
                sequences, longest = sequences + self._sequence_counts[last], max(longest, self._longest[last])
                copies = sequences * longest - positions
                if last > first and positions + _COPY_COST * copies > budget:
                    break
                options.append((positions + _PASS_COST * budget + cheapest[last + 1][0], last + 1))
            cheapest[first] = min(options)
        passes = []
        while start < end:
            passes.append(self._indices[start : cheapest[start][1]])
            start = cheapest[start][1]
        return passes
