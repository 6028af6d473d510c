"""What the head's kernels ask of a GPU, counted on meta tensors, and the time that a model of an H100 gives for it.

Meta tensors are tiled as a GPU's are. They have no values, so a wait for the device raises an error.
The times are modelled, not measured, and assume that every launch runs at the card's peak. Run this module for a table.
"""

from contextlib import ExitStack
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from benchmarks.speed import divergence
from benchmarks.speed.measuring import table
from benchmarks.work.head_work import Work
from trl_ext.kernels import divergence as comparisons
from trl_ext.kernels import head, triton_ops

BYTES_PER_SECOND, MULTIPLICATIONS_PER_SECOND = 3e12, 790e12 / 2
HOST_SECONDS, LEAST_DEVICE_SECONDS = 20e-6, 3e-6
"""For each launch. Both are assumptions."""
VOCABULARY, SIZE = 151_936, 1536  # Qwen2.5-1.5B

aten = torch.ops.aten
_FREE = (aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten._unsafe_view, aten.promote_types)
_OVERWRITES = (aten.copy_, aten.fill_, aten.zero_)
_LIKE_ANOTHER = (aten.new_zeros, aten.new_ones, aten.new_full, aten.zeros_like, aten.ones_like)
_GATHERS = (aten.index, aten.gather)
_SCATTERS = (aten.index_add_, aten.index_put_, aten.scatter_)
_IN_PLACE_KERNELS = ("fold_kernel", "probabilities_kernel", "terms_kernel")


class Launch(NamedTuple):
    name: str
    bytes: int
    multiplications: int

    @property
    def seconds(self):
        """A product's reads and writes overlap with its arithmetic."""
        busy = self.bytes / BYTES_PER_SECOND, self.multiplications / MULTIPLICATIONS_PER_SECOND
        return max(*busy, LEAST_DEVICE_SECONDS)


class Cost(Work):
    """Counts each operation as one launch, which reads each input once and writes each output once."""

    def __init__(self):
        super().__init__()
        self.launches = []

    @property
    def bytes(self):
        return sum(launch.bytes for launch in self.launches)

    @property
    def seconds(self):
        """The device runs a launch once the host has made it and the one before has ended."""
        end = 0.0
        for count, launch in enumerate(self.launches, start=1):
            end = max(end, count * HOST_SECONDS) + launch.seconds
        return end

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        before, kwargs, kind = self.multiplications, kwargs or {}, operation.overloadpacket
        result = super().__torch_dispatch__(operation, types, args, kwargs)
        if operation.is_view or kind in _FREE:
            return result
        read, written = _bytes(args), _bytes(result)
        if kind in _OVERWRITES or kind in _LIKE_ANOTHER or kwargs.get("beta") == 0:
            read = _bytes(args[1:])
        elif kind in _GATHERS:
            read = _bytes(args[1:]) + written
        elif kind in _SCATTERS:
            read, written = 2 * _bytes(args[1:]), _bytes(args[1:])
        self.launches.append(Launch(kind.__name__, read + written, self.multiplications - before))
        return result

    def add_triton_launch(self, name, *arguments, **options):
        """The first argument is a tile. `overwrite_kernel` touches only a few of its entries."""
        tile, rest = _bytes(arguments[0]), _bytes(arguments[1:])
        sweeps = 0 if name == "overwrite_kernel" else 2 if name in _IN_PLACE_KERNELS else 1
        self.launches.append(Launch(name, sweeps * tile + rest, 0))


def _bytes(tree):
    return sum(leaf.nbytes for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))


def count(function):
    """Call a function of meta tensors with the Triton kernels and the products of a GPU, and return its `Cost`."""
    cost = Cost()

    def launcher(kernel, grid):
        return partial(cost.add_triton_launch, kernel.fn.__name__)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(KernelInterface, "__getitem__", launcher))
        stack.enter_context(mock.patch.object(head, "UNROUNDED_PRODUCT_DEVICES", ("meta",)))
        for name in ("head_divergence", "head_top_k"):
            stack.enter_context(mock.patch.object(comparisons, name, getattr(triton_ops, name)))
        with cost:
            function()
    return cost


def count_case(kind, tokens, is_trained, size=SIZE):
    """The cost of "head" or of a comparison in `benchmarks.speed.divergence`, and that of its bare products."""
    own, other = divergence.make_heads(tokens, VOCABULARY, size, is_trained, "meta", torch.bfloat16)
    if kind != "head":
        return count(partial(divergence.ours, kind, own, other)), count(partial(divergence.bare, own, other))
    targets = torch.empty(tokens, dtype=torch.int64, device="meta")

    def ours():
        logps, _ = triton_ops.trainable_head(own.hidden, own.weight, targets, None, own.transform)
        torch.autograd.grad(logps.sum(), own[: 2 if is_trained else 1])

    @torch.no_grad()
    def bare():
        logits = own.hidden @ own.weight.T
        return logits @ own.weight, logits.T @ own.hidden if is_trained else None

    return count(ours), count(bare)


def main():
    lines = []
    for kind, tokens in (("head", 4096), ("head", 8192), ("head", 16_384), ("forward KL", 1024), ("top 100", 1024)):
        for is_trained in (False, True):
            ours, bare = count_case(kind, tokens, is_trained)
            products = ours.multiplications / (tokens * VOCABULARY * SIZE)
            counts = f"{products:.2f}", len(ours.launches), f"{ours.bytes / bare.bytes:.2f}", ours.peak_bytes // 2**20
            modelled = f"{1000 * ours.seconds:.1f}", f"{ours.seconds / bare.seconds:.2f}"
            lines.append([f"{kind}, {tokens:,} tokens, {'trained' if is_trained else 'frozen'}", *counts, *modelled])
    counted = "products", "launches", "bytes over the bare products'", "peak MB"
    table([f"{VOCABULARY:,} × {SIZE} in bf16", *counted, "modelled ms", "modelled, over the bare products"], lines)


if __name__ == "__main__":
    main()
