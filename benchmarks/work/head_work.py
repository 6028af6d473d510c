"""Counts the multiplications in matrix products, and the most bytes that tensors hold at one time."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_)


class Work(TorchDispatchMode):
    """Only tensors that are made within the block count."""

    def __init__(self):
        super().__init__()
        self.multiplications = self.peak_bytes = 0
        self._made = weakref.WeakSet()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        given = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        if operation.overloadpacket in _PRODUCTS:
            self.multiplications += given[-2].numel() * given[-1].shape[1]
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and all(
                tensor.untyped_storage() is not g.untyped_storage() for g in given
            ):
                self._made.add(tensor.untyped_storage())
        self.peak_bytes = max(self.peak_bytes, sum(storage.nbytes() for storage in self._made))
        return result
