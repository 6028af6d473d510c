from importlib.metadata import version
from importlib.util import find_spec

import pytest
import torch

from tests.helpers.kernel_checks import DEVICE
from trl_ext.kernels import dispatch

IS_INTERPRETED = DEVICE == "cpu" and find_spec("triton") is not None


@pytest.fixture(autouse=True)
def loops_in_an_old_interpreter(monkeypatch):
    """Triton 3.6's interpreter takes a loop's bound from an array of one element, which newer NumPy refuses."""
    if not IS_INTERPRETED or not version("triton").startswith("3.6."):
        return
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def with_index(tensor, scope):
        patch_tensor(tensor, scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", with_index)


@pytest.fixture
def bf16_products(monkeypatch):
    """Triton's interpreter holds bf16 numbers as integers, and `tl.dot` would multiply those."""
    if not IS_INTERPRETED:
        return
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot = InterpreterBuilder.create_dot

    def widen(operand):
        if operand.dtype != tl.bfloat16:
            return operand
        return TensorHandle(torch.tensor(operand.data).view(torch.bfloat16).float().numpy(), tl.float32)

    monkeypatch.setattr(
        InterpreterBuilder, "create_dot", lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest)
    )


@pytest.fixture
def forced(monkeypatch):
    monkeypatch.setenv("TRL_EXT_KERNELS", "triton")
    monkeypatch.setattr(dispatch, "_chosen", {})
