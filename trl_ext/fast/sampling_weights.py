"""Prepares the policy's layers for decoding, which reads every weight for each token. No trained weight is changed.

LoRA adapters are not merged, not even into a copy. In bf16, adding a young adapter to the weights rounds most of it
away, so the samples and their log-probs would be another model's. On SmolLM2-135M, with rank 16 and ten Adam steps at
1e-5 on one text, a merged copy kept a quarter of the adapter's effect on that text's log-prob.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from trl_ext.utils.devices import free_memory
from trl_ext.utils.patching import patch_attributes

_WEIGHT_BLOCK_ROWS = 32
_MAX_BLOCKED_INPUTS = 32
_LEAST_WEIGHTS = 2**16
"""On a CPU, a layer with this many weights is multiplied block by block, for up to `_MAX_BLOCKED_INPUTS` inputs."""
_LEAST_CAST_WEIGHTS = 2**21
"""Smaller layers are not cast, unless they are adapters. A router is among them, and may compute in float32."""


class SamplingWeights:
    """Holds what the sampler derives from the model's weights."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._adapter_copies: dict[tuple[nn.Module, torch.dtype], nn.Parameter] = {}
        """These are small, and are kept between calls so that a captured step finds them in the same place."""

    @contextmanager
    def use(self) -> Iterator[None]:
        """Within the block, run the model without dropout, and with its linear layers at their fastest."""
        modules, device = dict(self._model.named_modules()), self._model.device
        linears = {name: layer for name, layer in modules.items() if _is_plain_float32_linear(layer)}
        with ExitStack() as stack:
            stack.enter_context(_replace_items([(vars(module), "training", False) for module in modules.values()]))
            if torch.is_autocast_enabled(device.type):
                copies = self._cast(linears, device)
                stack.enter_context(_replace_items([(layer._parameters, "weight", copies[layer]) for layer in copies]))
            else:
                for layer in filter(_benefits_from_blocking, linears.values()):
                    forward = partial(_blocked_linear, layer.weight, layer.bias)
                    stack.enter_context(patch_attributes(layer, forward=forward))
            yield

    def _cast(self, linears: dict[str, nn.Linear], device: torch.device) -> dict[nn.Linear, nn.Parameter]:
        """Return copies of the layers' weights in autocast's dtype. Autocast would make them again for every token.

        The model's own weights are copied only if that leaves most of the free memory to the KV cache.
        """
        dtype = torch.get_autocast_dtype(device.type)

        def new_copy(layer: nn.Linear) -> nn.Parameter:
            return nn.Parameter(torch.empty_like(layer.weight, dtype=dtype), requires_grad=False)

        copies: dict[nn.Linear, nn.Parameter] = {}
        for name, layer in linears.items():
            if ".lora_" in name:
                if (layer, dtype) not in self._adapter_copies:
                    self._adapter_copies[layer, dtype] = new_copy(layer)
                copies[layer] = self._adapter_copies[layer, dtype]
        large = [
            layer for layer in linears.values() if layer.weight.numel() >= _LEAST_CAST_WEIGHTS and layer not in copies
        ]
        if large and sum(layer.weight.numel() for layer in large) * dtype.itemsize < free_memory(device) / 3:
            copies |= {layer: new_copy(layer) for layer in large}
        if copies:
            torch._foreach_copy_(list(copies.values()), [layer.weight for layer in copies])
        return copies


@contextmanager
def _replace_items(replacements: list[tuple[dict[str, Any], str, Any]]) -> Iterator[None]:
    """Within the block, set a key of each dict to a value. This is far quicker than setting modules' attributes."""
    originals = [(items, key, items[key]) for items, key, _ in replacements]
    for items, key, value in replacements:
        items[key] = value
    try:
        yield
    finally:
        for items, key, value in originals:
            items[key] = value


def _is_plain_float32_linear(layer: nn.Module) -> TypeGuard[nn.Linear]:
    """A layer whose `forward` was replaced is not plain. TRL does that to the head for `cast_lm_head_to_fp32`."""
    is_plain = type(layer) is nn.Linear and "forward" not in vars(layer) and type(layer.weight) is nn.Parameter
    return is_plain and layer.weight.dtype == torch.float32


def _benefits_from_blocking(layer: nn.Linear) -> bool:
    """Return whether this float32 layer is on the CPU, is large, and divides evenly into blocks."""
    weight = layer.weight
    divides_evenly = weight.is_contiguous() and len(weight) % _WEIGHT_BLOCK_ROWS == 0
    return weight.is_cpu and divides_evenly and weight.numel() >= _LEAST_WEIGHTS


def _blocked_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """Apply a linear layer block by block, or in the usual way for a large batch or under autocast.

    Linear layers take most of the sampler's time on a CPU. With few inputs, one product with the whole weight is bound
    by memory bandwidth. A batch of products with blocks of the weight that fit the CPU's cache is up to twice as fast.
    """
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) > _MAX_BLOCKED_INPUTS or torch.is_autocast_enabled("cpu"):
        return torch.nn.functional.linear(x, weight, bias)
    blocks = weight.view(-1, _WEIGHT_BLOCK_ROWS, weight.shape[1]).transpose(1, 2)
    product = torch.bmm(rows.expand(len(blocks), -1, -1), blocks).transpose(0, 1).reshape(*x.shape[:-1], -1)
    return product if bias is None else product + bias
