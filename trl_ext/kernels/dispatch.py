"""Chooses, for each call, between a kernel's torch path and its Triton twin.

On a GPU the twin runs, once it has matched the torch path on a small input, in values and gradients. If it fails or
differs, there is one warning, and the torch path takes over. `TRL_EXT_KERNELS=torch` never uses Triton, and
`TRL_EXT_KERNELS=triton` with `TRITON_INTERPRET=1` uses it on a CPU too.
"""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")
Example = Callable[[Callable[..., Tensor]], Sequence[Any]]
"""Makes a kernel's arguments for the self-check, given a source of random tensors of any shape."""

_chosen: dict[tuple[str, torch.device, torch.dtype], Callable[..., Any]] = {}


def with_triton(
    *examples: Example,
) -> Callable[[Callable[Concatenate[Tensor, P], R]], Callable[Concatenate[Tensor, P], R]]:
    """Pair a torch function with the function of the same name in `triton_ops`. Its first argument takes a gradient."""

    def decorate(torch_path: Callable[Concatenate[Tensor, P], R]) -> Callable[Concatenate[Tensor, P], R]:
        @functools.wraps(torch_path)
        def kernel(first: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> R:
            if torch.compiler.is_compiling() or not _wants_triton(first):
                return torch_path(first, *args, **kwargs)
            key = torch_path.__name__, first.device, first.dtype
            if key not in _chosen:
                _chosen[key] = _checked_twin(torch_path, examples, first)
            result: R = _chosen[key](first, *args, **kwargs)
            return result

        return kernel

    return decorate


def _wants_triton(tensor: Tensor) -> bool:
    if tensor.dtype == torch.float64 or tensor.is_meta or not tensor.numel():  # the Triton kernels work in float32
        return False
    setting = os.environ.get("TRL_EXT_KERNELS")
    if not tensor.is_cuda:  # a compiled kernel cannot read it
        return setting == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    return setting != "torch" and _has_triton()


@functools.cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


def _checked_twin(torch_path: Callable[..., Any], examples: Sequence[Example], like: Tensor) -> Callable[..., Any]:
    tolerance = 1e-3 if like.dtype == torch.float32 else 3e-2  # far above rounding, and far below a fault
    try:
        twin: Callable[..., Any] = getattr(import_module("trl_ext.kernels.triton_ops"), torch_path.__name__)
        for example in examples:
            pairs = zip(_results(twin, example, like), _results(torch_path, example, like), strict=True)
            if not all((actual - expected).norm() <= tolerance * expected.norm() for actual, expected in pairs):
                raise ValueError("its result differs from the torch path's")
    except Exception as error:  # a compiler, a driver or the kernel itself
        message = f"The Triton kernel {torch_path.__name__} failed its self-check, so torch is used instead: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return torch_path
    return twin


def _results(function: Callable[..., Any], example: Example, like: Tensor) -> list[Tensor]:
    """The outputs on the example, and the gradient of the first for the first argument, and any that requires one."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(like.device, like.dtype)

    with torch.inference_mode(False), torch.enable_grad():
        first, *rest = example(random)
        result = function(first.requires_grad_(), *rest)
        outputs = [result] if isinstance(result, Tensor) else list(result)
        trained = [first, *(other for other in rest if isinstance(other, Tensor) and other.requires_grad)]
        gradients = torch.autograd.grad(outputs[0], trained, random(*outputs[0].shape).to(outputs[0].dtype))
    return [tensor.detach().float() for tensor in (*outputs, *gradients)]
