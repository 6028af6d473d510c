"""Linear layers for a few rows on a CPU, where they take most of a sampler's time.

For a few rows, one product with the whole weight is bound by memory. A batch of products with blocks of it that fit the
cache is up to twice as fast. The weights are neither copied nor changed.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trl_ext.utils.patching import patch_attributes

_BLOCK = 32
_MOST_ROWS = 32
_LEAST_WEIGHTS = 2**16


@contextmanager
def use_blocked_linear(model: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in model.modules():
            if type(layer) is torch.nn.Linear and "forward" not in vars(layer) and _gains(layer.weight):
                stack.enter_context(patch_attributes(layer, forward=partial(_linear, layer.weight, layer.bias)))
        yield


def _gains(weight: Tensor) -> bool:
    plain = type(weight) is torch.nn.Parameter and weight.is_cpu and weight.dtype == torch.float32
    return plain and weight.is_contiguous() and len(weight) % _BLOCK == 0 and weight.numel() >= _LEAST_WEIGHTS


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) > _MOST_ROWS or torch.is_autocast_enabled("cpu"):
        return torch.nn.functional.linear(x, weight, bias)
    blocks = weight.view(-1, _BLOCK, weight.shape[1]).transpose(1, 2)
    product = torch.bmm(rows.expand(len(blocks), -1, -1), blocks).transpose(0, 1).reshape(*x.shape[:-1], -1)
    return product if bias is None else product + bias
