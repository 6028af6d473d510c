"""Decides which sequences the group sampler runs next, and which pages of the KV cache each one holds.

A page holds the keys and values of one token. So sequences can share a prefix of any length, and no page is ever
copied. A sequence that does not fit in the cache waits. If the running ones outgrow it, the last of them gives its
pages up, and is prefilled again later.

All of this happens on the host, between two runs of decoding steps.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trl_ext.api.episodes import Ids
from trl_ext.utils.packed import as_array

Integers = NDArray[np.integer]

_HEADROOM = 128
"""A sequence starts only if every running one could then grow by this many tokens, so that it does not soon stop."""


class PagePool:
    """Hands out the numbers of pages, and counts how many sequences hold each. Page 0 is never handed out."""

    def __init__(self) -> None:
        self.num_held = 0
        self.size = 1
        """One more than the highest page that was handed out. Free pages are reused before it grows."""
        self._free: list[int] = []
        self._holders = np.zeros(1, dtype=np.int32)

    def take(self, count: int) -> Integers:
        """Return this many free pages, each with one holder."""
        num_reused = min(count, len(self._free))
        reused = np.array(self._free[len(self._free) - num_reused :], dtype=np.int64)
        del self._free[len(self._free) - num_reused :]
        pages = np.concatenate([reused, np.arange(self.size, self.size + count - num_reused)])
        self.size, self.num_held = self.size + count - num_reused, self.num_held + count
        if self.size > len(self._holders):
            self._holders = np.pad(self._holders, (0, self.size))
        self._holders[pages] = 1
        return pages

    def share(self, pages: Integers) -> None:
        """Add a holder to each of these distinct pages."""
        self._holders[pages] += 1

    def release(self, pages: Integers) -> None:
        """Remove a holder from each of these distinct pages."""
        self._holders[pages] -= 1
        freed = pages[self._holders[pages] == 0]
        self._free += freed.tolist()
        self.num_held -= len(freed)


class Start(NamedTuple):
    """A sequence that starts to run. All its tokens but the last must be in the cache before its first step."""

    row: int
    ids: Integers
    pages: Integers
    """One page for each of `ids`, which lacks that last token."""
    num_cached: int
    """How many of the pages are filled already, or will be for an earlier `Start`. The others need a prefill."""


class Chunk(NamedTuple):
    """Some decoding steps on the same B sequences, which the device can run without hearing from the host."""

    num_steps: int
    starts: list[Start]
    rows: Integers
    """`(B,)`: each sequence's index in the call's contexts."""
    last_ids: Integers
    positions: Integers
    """`(B,)`: the position of each sequence's last token, which is the first step's input."""
    num_sampled: Integers
    remaining: Integers
    """`(B,)`: how many more tokens each sequence may get."""
    table: Integers
    """`(B, W)`: the page of each position, up to the last step's."""


class Scheduler:
    """Follows the sequences of one call of the sampler. Call `plan` and `record` in turn, until `is_done`.

    The sequences are numbered in the sorted order of their contexts, in which neighbours share the longest prefixes.
    If there is no room for all, those that the caller lists first run first.

    Args:
        contexts: The tokens that each sequence starts from: a prompt, or an episode so far.
        limits: The most new tokens for each context, at least 1.
        previous: The previous call's scheduler, if it kept its pages. Prefixes are matched by their token ids, so a
            context that was cut or rewritten is prefilled from where it differs.
        keep_pages: Whether finished sequences keep their pages for the next call, as far as there is room.
    """

    def __init__(
        self,
        contexts: Sequence[Ids],
        limits: Sequence[int],
        stop_ids: frozenset[int],
        previous: "Scheduler | None" = None,
        keep_pages: bool = False,
    ) -> None:
        order = sorted(range(len(contexts)), key=contexts.__getitem__)
        self._rows = np.array(order)
        self._stop_ids, self._keep_pages = np.array(list(stop_ids), dtype=np.int64), keep_pages
        self._context_lengths = np.array([len(contexts[row]) for row in order])
        self._lengths = self._context_lengths.copy()
        self._max_lengths = self._lengths + np.asarray(limits)[order]
        self.max_length = int(self._max_lengths.max())
        self._ids = np.zeros((len(order), self.max_length), dtype=np.int32)
        for ids, row in zip(self._ids, order, strict=True):
            ids[: len(contexts[row])] = as_array(contexts[row], np.int32)
        self._table = np.zeros(self._ids.shape, dtype=np.int32)
        self._num_pages = np.zeros_like(self._lengths)
        """How many pages each sequence holds, at the start of its row of the table."""
        self._running: list[int] = []
        self._waiting: list[int] = self._rows.argsort().tolist()
        self.pool: PagePool = PagePool() if previous is None else previous.pool
        if previous is not None:
            self._take_over(previous)

    @property
    def is_done(self) -> bool:
        return not self._running and not self._waiting

    def list_ended(self) -> NDArray[np.bool_]:
        """Return whether each context's completion has ended, in the caller's order."""
        has_ended = np.ones(len(self._rows), np.bool_)
        has_ended[self._rows[self._running + self._waiting]] = False
        return has_ended

    def most_pages(self) -> int:
        """Return the pages that the call holds if no sequence waits or stops early, with each prefix counted once."""
        contexts = [ids[: length - 1] for ids, length in zip(self._ids, self._context_lengths, strict=True)]
        shared = sum(map(_count_shared_tokens, contexts, contexts[1:]))
        return int((self._max_lengths - 1).sum()) - shared

    def plan(self, num_steps: int, max_pages: int, max_rows: int) -> Chunk:
        """Choose the sequences for at most `num_steps` steps, and give them the pages that those steps fill.

        At most `max_pages` are held, unless a single sequence needs more.
        """
        while self.pool.num_held + self._growth(self._running, num_steps).sum() > max_pages and self._evict():
            pass
        starts = self._start_waiting(max(num_steps, _HEADROOM), max_pages, max_rows)
        running = np.array(self._running)
        growth, lengths = self._growth(running, num_steps), self._lengths[running]
        index, offset = np.nonzero(np.arange(num_steps) < growth[:, None])
        self._table[running[index], lengths[index] - 1 + offset] = self.pool.take(len(index))
        self._num_pages[running] += growth
        return Chunk(
            num_steps=int(growth.max()),
            starts=starts,
            rows=self._rows[running],
            last_ids=self._ids[running, lengths - 1],
            positions=lengths - 1,
            num_sampled=lengths - self._context_lengths[running],
            remaining=self._max_lengths[running] - lengths,
            table=self._table[running, : self._num_pages[running].max()],
        )

    def record(self, tokens: Integers) -> None:
        """Take the `(B, steps)` tokens of the planned chunk. What follows a sequence's end in them is ignored."""
        running, num_steps = np.array(self._running), tokens.shape[1]
        is_stop = (tokens[:, :, None] == self._stop_ids).any(axis=2)
        follows_stop = is_stop.cumsum(axis=1) > is_stop
        is_kept = ~follows_stop & (np.arange(num_steps) < self._growth(running, num_steps)[:, None])
        index, offset = np.nonzero(is_kept)
        self._ids[running[index], self._lengths[running[index]] + offset] = tokens[is_kept]
        self._lengths[running] += is_kept.sum(axis=1)
        has_ended = is_stop.any(axis=1) | (self._lengths[running] == self._max_lengths[running])
        for sequence in running[has_ended]:  # its last token was never an input, so that has no keys and values
            self._keep_only(sequence, self._lengths[sequence] - 1 if self._keep_pages else 0)
        self._running = running[~has_ended].tolist()

    def completions(self) -> list[Ids]:
        """Return the tokens that were sampled after each context, in the caller's order."""
        spans = zip(self._ids, self._context_lengths, self._lengths, strict=True)
        by_sequence = [tuple(ids[start:end].tolist()) for ids, start, end in spans]
        return [by_sequence[sequence] for sequence in self._rows.argsort()]

    def _growth(self, sequences: Sequence[int] | Integers, num_steps: int) -> Integers:
        """Return how many tokens each of these sequences can gain in so many steps."""
        growth: Integers = np.minimum(self._max_lengths[sequences] - self._lengths[sequences], num_steps)
        return growth

    def _start_waiting(self, headroom: int, max_pages: int, max_rows: int) -> list[Start]:
        """Start waiting sequences, in their order, while there is room for them to grow by `headroom` tokens."""
        starts = []
        spare = max_pages - self._growth(self._running, headroom).sum()
        while self._waiting and len(self._running) < max_rows:
            sequence = self._waiting[0]
            self._borrow_from_neighbours(sequence)
            num_cached, end = int(self._num_pages[sequence]), int(self._lengths[sequence]) - 1
            spare -= min(self._max_lengths[sequence] - self._lengths[sequence], headroom)
            while (is_short := self.pool.num_held + end - num_cached > spare) and self._evict_idle(but=sequence):
                pass
            if is_short and self._running:
                break
            self._table[sequence, num_cached:end] = self.pool.take(end - num_cached)
            self._num_pages[sequence] = end
            insort(self._running, self._waiting.pop(0))
            starts.append(
                Start(self._rows[sequence], self._ids[sequence, :end], self._table[sequence, :end], num_cached)
            )
        return starts

    def _borrow_from_neighbours(self, sequence: int) -> None:
        """Share the pages of the nearest running sequences, if one of them has more of this sequence's prefix."""
        context, place = self._ids[sequence, : self._lengths[sequence] - 1], bisect_left(self._running, sequence)
        for neighbour in self._running[max(place - 1, 0) : place + 1]:
            cached = self._ids[neighbour, : self._num_pages[neighbour]]
            self._borrow(sequence, self._table[neighbour, : _count_shared_tokens(context, cached)])

    def _borrow(self, sequence: int, pages: Integers) -> None:
        """Let these pages replace those of the sequence, if they are more."""
        if len(pages) > self._num_pages[sequence]:
            self.pool.share(pages)
            self._keep_only(sequence, 0)
            self._table[sequence, : len(pages)], self._num_pages[sequence] = pages, len(pages)

    def _keep_only(self, sequence: int, num_pages: int) -> None:
        """Release all but the first pages of the sequence."""
        self.pool.release(self._table[sequence, num_pages : self._num_pages[sequence]])
        self._num_pages[sequence] = num_pages

    def _evict(self) -> bool:
        """Take the pages of one sequence, and return whether that was possible. One sequence always keeps running."""
        if self._evict_idle():
            return True
        if len(self._running) <= 1:
            return False
        sequence = max(self._running, key=self._rows.__getitem__)
        self._running.remove(sequence)
        self._keep_only(sequence, 0)
        insort(self._waiting, sequence, key=self._rows.__getitem__)
        return True

    def _evict_idle(self, but: int | None = None) -> bool:
        """Take the pages of a sequence that has finished, or else of one that waits. Return whether there was one."""
        idle = set(np.flatnonzero(self._num_pages).tolist()) - {*self._running, but}
        if idle:
            self._keep_only(max(idle.difference(self._waiting) or idle), 0)
        return bool(idle)

    def _take_over(self, previous: "Scheduler") -> None:
        """Give each sequence the longest of its prefixes that the previous call kept, and release the rest."""
        kept = [ids[:count] for ids, count in zip(previous._ids, previous._num_pages, strict=True)]
        # In any lexicographic order, the longest shared prefix is that of a neighbour. Bytes compare quickest.
        ordered = sorted((ids.tobytes(), other) for other, ids in enumerate(kept))
        for sequence, length in enumerate(self._lengths):
            context = self._ids[sequence, : length - 1]
            place = bisect_left(ordered, (context.tobytes(), 0))
            for _, other in ordered[max(place - 1, 0) : place + 1]:
                self._borrow(sequence, previous._table[other, : _count_shared_tokens(context, kept[other])])
        for other in range(len(kept)):
            previous._keep_only(other, 0)


def _count_shared_tokens(first: Integers, second: Integers) -> int:
    """Return the length of the longest prefix that two arrays of ids share."""
    size = min(len(first), len(second))
    differences = np.flatnonzero(first[:size] != second[:size])
    return int(differences[0]) if len(differences) else size
