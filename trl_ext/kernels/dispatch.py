"""Chooses, for each call of a kernel, between its torch implementation and its Triton implementation.

On a GPU, Triton is used once it has passed a self-check: it must match torch on a small input, in values and gradients.
If it fails or differs, there is one warning and torch is used instead. `TRL_EXT_KERNELS=torch` disables Triton, and
`TRL_EXT_KERNELS=triton` with `TRITON_INTERPRET=1` enables it on a CPU.
"""

import functools
import os
import warnings
from collections.abc import Callable, Hashable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")
Example = Callable[[Callable[..., Tensor]], Sequence[Any]]
"""Builds a kernel's arguments for the self-check, given a function that returns a random tensor of any shape."""

Place = Callable[[Tensor], Tensor]
"""Moves an input of the self-check from the CPU to where it is used. It may widen the dtype."""

_chosen: dict[tuple[str, torch.device, Hashable], Callable[..., Any]] = {}
"""The result of each self-check, by the kernel's name, the device, and the dtype or the variant."""


class Variant(Hashable, Protocol):
    """The properties of a call for which Triton compiles different code, such as dtypes and the sizes of heads."""

    def run_example(self, function: Callable[..., Any], place: Place) -> Sequence[Tensor]:
        """Call the function on fixed inputs of this variant. Return its outputs, and whatever it changes in place."""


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
                check = functools.partial(_matches_with_gradients, examples, first)
                _chosen[key] = _choose_implementation(torch_function, "triton_ops", check)
            result: R = _chosen[key](first, *args, **kwargs)
            return result

        return kernel

    return decorate


def with_triton_variants(
    module: str, get_variant: Callable[..., Variant]
) -> Callable[[Callable[Concatenate[Tensor, P], R]], Callable[Concatenate[Tensor, P], R]]:
    """Decorate a torch function without gradients, so that it dispatches to the function of the same name in `module`.

    `get_variant` takes the function's arguments. Each variant has a self-check at its first call, which waits for the
    device. Later calls never wait, so they can be captured in a CUDA graph.
    """

    def decorate(torch_function: Callable[Concatenate[Tensor, P], R]) -> Callable[Concatenate[Tensor, P], R]:
        @functools.wraps(torch_function)
        def kernel(first: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> R:
            if torch.compiler.is_compiling() or not _wants_triton(first):
                return torch_function(first, *args, **kwargs)
            variant = get_variant(first, *args, **kwargs)
            key = torch_function.__name__, first.device, variant
            if key not in _chosen:
                if is_capturing(first):
                    raise RuntimeError(f"{torch_function.__name__} must run once before it is captured")
                check = functools.partial(_matches_on_variant, variant, first.device)
                _chosen[key] = _choose_implementation(torch_function, module, check)
            result: R = _chosen[key](first, *args, **kwargs)
            return result

        return kernel

    return decorate


def is_capturing(tensor: Tensor) -> bool:
    """Return whether work on this tensor is being recorded in a CUDA graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def is_readable(tensor: Tensor) -> bool:
    """Return whether a shortcut may depend on this tensor's values: they need no wait, and are not being traced."""
    return tensor.is_cpu and type(tensor) is Tensor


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
    torch_function: Callable[..., Any], module: str, matches: Callable[..., bool]
) -> Callable[..., Any]:
    """Return the module's Triton function if it `matches` the torch function. Otherwise warn, and return the latter."""
    try:
        triton_function: Callable[..., Any] = getattr(
            import_module(f"trl_ext.kernels.{module}"), torch_function.__name__
        )
        if not matches(triton_function, torch_function):
            raise ValueError("its result differs from torch's")
    except Exception as error:  # from the compiler, the driver or the kernel
        message = (
            f"The Triton kernel {torch_function.__name__} failed its self-check, so torch is used instead: {error}"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return torch_function
    return triton_function


def _is_close(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Return whether a result that was computed in this dtype is right. Integers must be equal."""
    if not dtype.is_floating_point:
        return torch.equal(actual, expected)
    tolerance = 1e-3 if dtype == torch.float32 else 3e-2  # far above rounding error, and far below a bug
    return bool((actual - expected).norm() <= tolerance * expected.norm())


def _matches_on_variant(
    variant: Variant, device: torch.device, triton_function: Callable[..., Any], torch_function: Callable[..., Any]
) -> bool:
    """Compare Triton on the device with torch on the CPU in float32, which neither TF32 nor autocast can blur."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        results = variant.run_example(triton_function, lambda tensor: tensor.to(device))
        wanted = variant.run_example(torch_function, lambda x: x.float() if x.is_floating_point() else x)
    return all(
        _is_close(actual.cpu(), expected, actual.dtype) for actual, expected in zip(results, wanted, strict=True)
    )


def _matches_with_gradients(examples: Sequence[Example], like: Tensor, *functions: Callable[..., Any]) -> bool:
    """Compare a Triton function and a torch function on each example, with the device and the dtype of `like`."""
    return all(
        _is_close(actual, expected, like.dtype)
        for example in examples
        for actual, expected in zip(*(_run_example(function, example, like) for function in functions), strict=True)
    )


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
