"""How to start a child process that trains on the CPU.

Sharing a list of work out over the ranks, and joining the results.
"""

import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from accelerate.utils import gather_object

from trl_ext.errors import PluginError, UsageError, is_on_all_ranks, mark_on_all_ranks


def get_process_context(modules: list[str]) -> Any:
    """A context of `multiprocessing`. Where it is safe, children are forked from a server that has imported `modules`.

    It is not safe on a machine with a GPU. Importing bitsandbytes starts CUDA there, which a forked child cannot use,
    and even a run on the CPU asks CUDA for its state.
    """
    if sys.platform != "linux" or torch.accelerator.is_available():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(modules)
    return context


T = TypeVar("T")
R = TypeVar("R")


class Ranks:
    def __init__(self, accelerator: Any) -> None:
        self.index: int = accelerator.process_index
        self.count: int = accelerator.num_processes

    def gather(self, items: list[T]) -> list[T]:
        """The lists of all ranks, joined in rank order."""
        return list(gather_object(items))

    def broadcast(self, value: T) -> T:
        """The value that rank 0 passed."""
        return self.gather([value] if self.index == 0 else [])[0]

    def sync_errors(self, error: Exception | None = None) -> None:
        """Meet the other ranks. If any of them brings an error, it is raised on those that bring none."""
        if self.count == 1:
            return
        kind = next((kind for kind in (UsageError, PluginError) if isinstance(error, kind)), RuntimeError)
        words = repr(error) if kind is RuntimeError else str(error)
        failures = self.gather([] if error is None else [(kind, f"On rank {self.index}: {words}")])
        if error is not None:
            mark_on_all_ranks(error)
        elif failures:
            raise mark_on_all_ranks(failures[0][0](failures[0][1]))

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """An error in the block, on any rank, is raised on all. Each collective in it must come after an `agree`."""
        try:
            yield
        except Exception as error:
            if not is_on_all_ranks(error):
                self.sync_errors(error)
            raise
        self.sync_errors()

    def shard(self, items: Sequence[T]) -> list[T]:
        """This rank's consecutive share. The first items are repeated to make shares equal, for sharded weights."""
        size = -(-len(items) // self.count)
        return [items[i % len(items)] for i in range(self.index * size, (self.index + 1) * size)]

    def map(self, function: Callable[[list[T]], list[R]], items: Sequence[T], limit: int) -> list[R]:
        """One result for each item, on every rank. Each rank makes the same number of calls, of up to `limit` items."""
        results: list[R] = []
        for start in range(0, len(items), limit * self.count):
            chunk = items[start : start + limit * self.count]
            results += self.gather(function(self.shard(chunk)))[: len(chunk)]
        return results

    def map_groups(
        self, function: Callable[[list[T]], list[list[R]]], groups: Sequence[T], size: Callable[[T], int], limit: int
    ) -> list[list[R]]:
        """As `map`, for groups of `size` rows that must not be split, with about `limit` rows to a call."""
        results: list[list[R]] = [[] for _ in groups]
        for rows in sorted(set(map(size, groups)) - {0}):  # groups of one size give the ranks equal shares
            places = [i for i, group in enumerate(groups) if size(group) == rows]
            found = self.map(function, [groups[i] for i in places], max(limit // rows, 1))
            for place, result in zip(places, found, strict=True):
                results[place] = result
        return results
