"""Lets a step that follows a gradient checkpoint borrow the checkpoint's results, instead of storing them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


@contextmanager
def borrow_from_checkpoint(
    checkpoint: Callable[..., Any], function: Callable[[Tensor], Tensor], argument: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Run `function(argument)` under a checkpoint, and yield the argument and the result.

    Within the block, autograd stores neither of the two. If the backward pass needs one, the checkpoint supplies it,
    from the same recomputation that serves `function`'s own backward pass. Each may be saved at most once.

    Args:
        checkpoint: `torch.utils.checkpoint.checkpoint`, or a function that wraps it.
    """
    save: Callable[[Tensor], Tensor] = _Saved.apply
    tensors = checkpoint(lambda x: (save(x), save(function(x))), argument, use_reentrant=False)
    nodes = {_describe_memory(tensor): tensor.grad_fn for tensor in tensors}

    def pack(tensor: Tensor) -> Any:
        return nodes.get(_describe_memory(tensor)) or tensor.detach()

    def unpack(packed: Any) -> Any:
        return packed if isinstance(packed, Tensor) else packed.saved_tensors[0]

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield tensors


class _Saved(torch.autograd.Function):
    """Passes a tensor on, and saves it. Under a checkpoint, reading it from `saved_tensors` recomputes it."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


def _describe_memory(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
