"""Sharing a list of work out over the ranks, and joining the results."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from accelerate.utils import gather_object

T = TypeVar("T")
R = TypeVar("R")


class Ranks:
    def __init__(self, accelerator: Any) -> None:
        self.index: int = accelerator.process_index
        self.count: int = accelerator.num_processes

    def gather(self, items: list[T]) -> list[T]:
        """The lists of all ranks, joined in rank order."""
        return list(gather_object(items))

    def first(self, value: T) -> T:
        """The value that rank 0 passed."""
        return self.gather([value] if self.index == 0 else [])[0]

    def shard(self, items: Sequence[T]) -> list[T]:
        """This rank's consecutive share. The last item is repeated to make shares equal, as sharded weights need."""
        size = -(-len(items) // self.count)
        return [items[min(i, len(items) - 1)] for i in range(self.index * size, (self.index + 1) * size)]

    def map(self, function: Callable[[list[T]], list[R]], items: Sequence[T], limit: int) -> list[R]:
        """One result for each item, on every rank. Each rank makes the same number of calls, of up to `limit` items."""
        results: list[R] = []
        for start in range(0, len(items), limit * self.count):
            chunk = items[start : start + limit * self.count]
            results += self.gather(function(self.shard(chunk)))[: len(chunk)]
        return results
