"""Changing one object for the length of a block."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patch_attributes(target: Any, **values: Any) -> Iterator[None]:
    """Set attributes of one object, methods included, for the length of the block.

    An attribute that is missing, or is a property, is an error: the patch would do nothing, and nobody would know.
    """
    for name in values:
        if not hasattr(target, name):
            raise AttributeError(f"cannot patch {name!r}, since {type(target).__name__} has no such attribute")
        if inspect.isdatadescriptor(getattr(type(target), name, None)):
            raise AttributeError(f"cannot patch {name!r}, since it is a property of {type(target).__name__}")
    before = {name: vars(target)[name] for name in values if name in vars(target)}
    vars(target).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(target)[name]
        vars(target).update(before)


@contextmanager
def without_dropout(model: Any) -> Iterator[None]:
    """Put every module of a model in evaluation mode for the length of the block, but keep its training kernels.

    `model.eval()` would have transformers swap in kernels that may have no backward pass.
    """
    modes = {module: module.training for module in model.modules()}
    model.train()
    for module in modes:
        module.training = False
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def record_results(target: Any, method: str) -> Iterator[list[Any]]:
    """Collect what a method of one object returns during the block."""
    results: list[Any] = []
    original = getattr(target, method)

    def spy(*args: Any, **kwargs: Any) -> Any:
        results.append(original(*args, **kwargs))
        return results[-1]

    with patch_attributes(target, **{method: spy}):
        yield results
