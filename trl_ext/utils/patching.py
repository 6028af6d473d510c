"""Context managers that temporarily change one object."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patch_attributes(target: Any, **values: Any) -> Iterator[None]:
    """Within the block, set attributes or methods on one object.

    Raises:
        AttributeError: If an attribute is missing or is a property. Such a patch would silently have no effect.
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
    """Within the block, put every module of a model in evaluation mode, but keep its training kernels.

    `model.eval()` would make transformers swap in kernels that may have no backward pass.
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
    """Within the block, append each return value of one object's method to the list that this yields."""
    results: list[Any] = []
    original = getattr(target, method)

    def spy(*args: Any, **kwargs: Any) -> Any:
        results.append(original(*args, **kwargs))
        return results[-1]

    with patch_attributes(target, **{method: spy}):
        yield results
