"""Cuts rows into passes, and shares those out over the ranks, so that the model reads as few positions as it can.

A plan holds, for each rank, its passes, each a list of indices of rows. It is the same on every rank.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

from trl_ext.fast.packing import RolloutInput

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
