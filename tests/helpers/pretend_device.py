"""A device that computes on the CPU, but is as strict as a GPU about where tensors are, and notices each wait for it.

`install` cannot be undone, and makes it torch's accelerator, so call it in a process of its own.
"""

import inspect
import os
from collections import Counter
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from trl_ext import Plugin

NAME = "pretend"
TOKEN_HOOKS = ("token_weights", "objective")
aten = torch.ops.aten
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
waits: Counter[str] = Counter()
"""How often each operator has made the CPU wait, copies to the device included, unless they are `non_blocking`."""


class DeviceFault(RuntimeError):
    pass


class OnDevice(torch.Tensor):
    """Its values are `held` in a CPU tensor of the same shape."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = cls._make_wrapper_subclass(cls, values.shape, device=f"{NAME}:0", **layout)
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        self.held = other.held

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"OnDevice({self.held})"


class _Creation(TorchDispatchMode):
    """Catches the operators that name the device, but take no tensor on it."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})


def _tensors(values):
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors(value)
        elif isinstance(value, torch.Tensor):
            yield value


def _mapped(function, value):
    if isinstance(value, list | tuple):
        return type(value)(_mapped(function, item) for item in value)
    return function(value) if isinstance(value, torch.Tensor) else value


def _held(tensor):
    return tensor.held if isinstance(tensor, OnDevice) else tensor


def _run(operator, args, kwargs):
    tensors = list(_tensors([*args, *kwargs.values()]))
    from_device = any(isinstance(tensor, OnDevice) for tensor in tensors)
    to_device = kwargs["device"].type == NAME if kwargs.get("device") else from_device
    if not from_device and not to_device:
        return operator(*args, **kwargs)
    if from_device:
        _refuse_cpu_tensors(operator, args, tensors)
    if from_device and (not to_device or _waits(operator, args, kwargs)):
        waits[str(operator)] += 1
        _refuse_in_token_hook(operator)
    elif not (kwargs.get("non_blocking") or (operator is aten.copy_.default and args[2:] == (True,))):
        waits.update([str(operator)] * _uploads(operator, tensors))

    keywords = {name: _mapped(_held, value) for name, value in kwargs.items()}
    if "device" in keywords:
        keywords["device"] = torch.device("cpu")
    result = operator(*_mapped(_held, args), **keywords)
    if not to_device:
        return result
    if torch.Tag.inplace_view in operator.tags:  # the wrapper's shape must follow
        return return_and_correct_aliasing(operator, args, kwargs, OnDevice(result))
    written = {id(_held(tensor)): tensor for tensor in tensors} if operator._schema.is_mutable else {}
    return _mapped(lambda values: written[id(values)] if id(values) in written else OnDevice(values), result)


def _refuse_cpu_tensors(operator, args, tensors):
    """A GPU takes from the CPU only copies, indices and single numbers."""
    if operator is aten.copy_.default:
        return
    if operator in _INDEXING:
        tensors = list(_tensors([args[0], *args[2:]]))
    for tensor in tensors:
        is_written = operator._schema.is_mutable and tensor is args[0]
        if not isinstance(tensor, OnDevice) and (tensor.dim() or is_written):
            raise DeviceFault(f"{operator} got a tensor that was left on the CPU, of shape {tuple(tensor.shape)}")


def _waits(operator, args, kwargs):
    """Whether the CPU needs values from the device: as the result, or to know the result's shape."""
    if operator is aten.copy_.default:
        return not isinstance(args[0], OnDevice)
    if operator in _INDEXING:
        return any(isinstance(index, OnDevice) and index.dtype == torch.bool for index in args[1])
    if kwargs.get("output_size") is not None:
        return False
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


def _uploads(operator, tensors):
    """How many tensors the operator copies to the device. A single number as an operand needs no copy."""
    is_copy = operator in (aten.copy_.default, aten._to_copy.default)
    return sum(not isinstance(tensor, OnDevice) and (is_copy or tensor.dim() > 0) for tensor in tensors)


def _refuse_in_token_hook(operator):
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name in TOKEN_HOOKS and isinstance(frame.f_locals.get("self"), Plugin):
            raise DeviceFault(f"{operator} waits for the device in {frame.f_code.co_qualname}")
        frame = frame.f_back


def _empty(size, stride, dtype=None, **_):
    return OnDevice(torch.empty_strided(size, stride, dtype=dtype))


def _copy(source, target, non_blocking=False):
    if isinstance(source, OnDevice) != isinstance(target, OnDevice) and not (
        non_blocking and isinstance(target, OnDevice)
    ):
        waits["a copy"] += 1
    if not isinstance(target, OnDevice):
        _refuse_in_token_hook("a copy to the CPU")
    _held(target).copy_(_held(source))
    return target


def install():
    """From now on, trainers without `use_cpu` train on the device."""
    module = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    )
    _setup_privateuseone_for_python_backend(NAME, module)
    # `torch.tensor(..., device=...)` passes both Python handlers by, and calls these two.
    torch.library.impl("aten::empty_strided", "PrivateUse1", _empty)
    torch.library.impl("aten::_copy_from", "PrivateUse1", _copy)
    torch.accelerator.empty_cache = lambda: None  # the device has no allocator
    torch.autograd.set_multithreading_enabled(False)
    os.environ["ACCELERATE_TORCH_DEVICE"] = f"{NAME}:0"
    _Creation().__enter__()
