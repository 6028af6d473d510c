"""Chooses, for each call of a kernel, between its torch implementation and its Triton implementation.

On a GPU, Triton is used once it has passed a self-check: it must match torch on a small input, in values and gradients.
If it fails or differs, there is one warning and torch is used instead. `TRL_EXT_KERNELS=torch` disables Triton, and
`TRL_EXT_KERNELS=triton` with `TRITON_INTERPRET=1` enables it on a CPU.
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
"""Builds a kernel's arguments for the self-check, given a function that returns a random tensor of any shape."""

_chosen: dict[tuple[str, torch.device, torch.dtype], Callable[..., Any]] = {}
"""The result of each self-check, by the kernel's name, the device and the dtype."""


def with_triton(
    *examples: Example,
) -> Callable[[Callable[Concatenate[Tensor, P], R]], Callable[Concatenate[Tensor, P], R]]:
    """Decorate a torch function so that it dispatches to the function of the same name in `triton_ops`.

    The first argument must be a tensor that can take a gradient. Its device and dtype decide which implementation runs.
    `examples` are the inputs of the self-check.
    """

    def decorate(torch_function: Callable[Concatenate[Tensor, P], R]) -> Callable[Concatenate[Tensor, P], R]:
        @functools.wraps(torch_function)
        def kernel(first: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> R:
            if torch.compiler.is_compiling() or not _wants_triton(first):
                return torch_function(first, *args, **kwargs)
            key = torch_function.__name__, first.device, first.dtype
            if key not in _chosen:
                _chosen[key] = _choose_implementation(torch_function, examples, first)
            result: R = _chosen[key](first, *args, **kwargs)
            return result

        return kernel

    return decorate


def _wants_triton(tensor: Tensor) -> bool:
    """Return whether Triton can process this tensor, and `TRL_EXT_KERNELS` allows it."""
    if tensor.dtype == torch.float64 or tensor.is_meta or not tensor.numel():  # the Triton kernels work in float32
        return False
    setting = os.environ.get("TRL_EXT_KERNELS")
    if not tensor.is_cuda:  # only Triton's interpreter can read it
        return setting == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    return setting != "torch" and _has_triton()


@functools.cache
def _has_triton() -> bool:
    """Return whether Triton is installed."""
    return find_spec("triton") is not None


def _choose_implementation(
    torch_function: Callable[..., Any], examples: Sequence[Example], like: Tensor
) -> Callable[..., Any]:
    """Return the Triton function if it matches torch on all examples. Otherwise warn, and return the torch function."""
    tolerance = 1e-3 if like.dtype == torch.float32 else 3e-2  # far above rounding error, and far below a bug
    try:
        triton_function: Callable[..., Any] = getattr(
            import_module("trl_ext.kernels.triton_ops"), torch_function.__name__
        )
        for example in examples:
            pairs = zip(
                _run_example(triton_function, example, like), _run_example(torch_function, example, like), strict=True
            )
            if not all((actual - expected).norm() <= tolerance * expected.norm() for actual, expected in pairs):
                raise ValueError("its result differs from torch's")
    except Exception as error:  # from the compiler, the driver or the kernel
        message = (
            f"The Triton kernel {torch_function.__name__} failed its self-check, so torch is used instead: {error}"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return torch_function
    return triton_function


def _run_example(function: Callable[..., Any], example: Example, like: Tensor) -> list[Tensor]:
    """Run a function on an example, and return its outputs followed by the gradients of its first output.

    Gradients are taken for the first argument, and for any other argument that requires one.
    """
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
