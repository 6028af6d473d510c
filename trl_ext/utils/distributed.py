"""Helpers for several processes: sharing work and errors among the ranks, and starting child processes."""

import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from accelerate.utils import gather_object

from trl_ext.errors import PluginError, ServerError, UsageError, is_on_all_ranks, mark_on_all_ranks

T = TypeVar("T")
R = TypeVar("R")


class Ranks:
    """The processes of a distributed run. `index` is this process's rank, and `count` is the number of ranks."""

    def __init__(self, accelerator: Any) -> None:
        self.index: int = accelerator.process_index
        self.count: int = accelerator.num_processes

    def gather(self, items: list[T]) -> list[T]:
        """Return the lists of all ranks, concatenated in rank order. Every rank must call this."""
        return list(gather_object(items))

    def broadcast(self, value: T) -> T:
        """Return the value that rank 0 passed. Every rank must call this."""
        return self.gather([value] if self.index == 0 else [])[0]

    def sync_errors(self, error: Exception | None = None) -> None:
        """Wait for all ranks, and raise here if another rank reported an error. Every rank must call this.

        A rank that passes an `error` returns normally, and must raise that error itself.
        """
        if self.count == 1:
            return
        kind = next((kind for kind in (UsageError, PluginError, ServerError) if isinstance(error, kind)), RuntimeError)
        message = repr(error) if kind is RuntimeError else str(error)
        failures = self.gather([] if error is None else [(kind, f"On rank {self.index}: {message}")])
        if error is not None:
            mark_on_all_ranks(error)
        elif failures:
            raise mark_on_all_ranks(failures[0][0](failures[0][1]))

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """If the block raises on any rank, raise on all ranks. Every rank must enter this block.

        Inside the block, call `sync_errors` before each collective operation. Otherwise a rank that has already failed
        would be missing from it.
        """
        try:
            yield
        except Exception as error:
            if not is_on_all_ranks(error):
                self.sync_errors(error)
            raise
        self.sync_errors()

    def shard(self, items: Sequence[T]) -> list[T]:
        """Return this rank's consecutive shard of the items.

        The first items are repeated at the end to give all shards the same size, which sharded weights require.
        """
        size = -(-len(items) // self.count)
        return [items[i % len(items)] for i in range(self.index * size, (self.index + 1) * size)]

    def map(self, function: Callable[[list[T]], list[R]], items: Sequence[T], limit: int) -> list[R]:
        """Apply a batched function to the items, sharded over the ranks. Every rank must call this.

        All ranks call `function` the same number of times, with up to `limit` items each time. Every rank gets the
        results for all items, in order.
        """
        results: list[R] = []
        for start in range(0, len(items), limit * self.count):
            chunk = items[start : start + limit * self.count]
            results += self.gather(function(self.shard(chunk)))[: len(chunk)]
        return results

    def map_groups(
        self, function: Callable[[list[T]], list[list[R]]], groups: Sequence[T], size: Callable[[T], int], limit: int
    ) -> list[list[R]]:
        """Do the same as `map` for groups of rollouts that must not be split. Every rank must call this.

        `size` returns a group's number of rollouts, and each call of `function` gets about `limit` rollouts. The result
        for an empty group is an empty list.
        """
        results: list[list[R]] = [[] for _ in groups]
        for group_size in sorted(set(map(size, groups)) - {0}):  # equal groups give the ranks equal shards
            indices = [i for i, group in enumerate(groups) if size(group) == group_size]
            group_results = self.map(function, [groups[i] for i in indices], max(limit // group_size, 1))
            for index, result in zip(indices, group_results, strict=True):
                results[index] = result
        return results


def without_fsdp_wrapper(method: Any) -> Any:
    """Return a model's method as it was before FSDP 2 wrapped it, as transformers has it do with `generate`."""
    while getattr(method, "__globals__", {}).get("__name__", "").startswith("torch.distributed.fsdp."):
        method = method.__wrapped__
    return method


def get_process_context(modules: list[str]) -> Any:
    """Return a `multiprocessing` context for starting children that train on the CPU.

    Where it is safe, children are forked from a server that has already imported `modules`, so they start quickly. It
    is not safe on a machine with a GPU. Importing bitsandbytes initialises CUDA there, which a forked child cannot use,
    and even a run on the CPU queries CUDA's state.
    """
    if sys.platform != "linux" or torch.accelerator.is_available():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(modules)
    return context
