"""Stands between TRL and each reward function: checks what it returns, and lets graders see where reasoning ends."""

import functools
import inspect
import reprlib
from collections.abc import Callable, Mapping, Set
from typing import Any

import torch
import trl.rewards

from trl_ext.errors import UsageError
from trl_ext.rewards.reasoning import DecodedText, extract_text

_CURE = "Return a list with one number for each completion, or None in place of one that it cannot score."


def is_async(func: Any) -> bool:
    while isinstance(func, functools.partial):
        func = func.func
    return inspect.iscoroutinefunction(func) or inspect.iscoroutinefunction(type(func).__call__)


def unwrap_function(func: Any) -> Any:
    """The function behind any partials and decorators."""
    func = inspect.unwrap(func)
    return unwrap_function(func.func) if isinstance(func, functools.partial) else func


def is_bundled(func: Any) -> bool:
    """Whether it is a reward model, or one of TRL's or our own functions. These score each row by itself."""
    module = getattr(unwrap_function(func), "__module__", None) or ""
    return isinstance(func, torch.nn.Module) or module.startswith(("trl.", "trl_ext.rewards", "trl_ext.backend"))


def needs_think_tags(func: Any) -> bool:
    """Whether it is one of TRL's rewards that give 0 to a text without `<think>` or `</think>`."""
    if getattr(func, "keywords", {}).get("reasoning_delimiters"):
        return False
    return any(
        unwrap_function(func) is f for f in (trl.rewards.think_format_reward, trl.rewards.reasoning_accuracy_reward)
    )


def wrap_reward_func(func: Any, name: str, restored: Callable[[dict[str, Any]], list[Any]]) -> Any:
    """`func`, as TRL should call it. From TRL's arguments, `restored` gives completions with `DecodedText` texts."""
    if isinstance(func, torch.nn.Module):
        return func

    def start(arguments: dict[str, Any]) -> Any:
        completions = restored(arguments)
        if needs_think_tags(func):
            completions = [_with_tags(completion) for completion in completions]
        return func(**arguments | {"completions": completions})

    def call(**arguments: Any) -> list[float | None]:
        return _scores(start(arguments), name, len(arguments["prompts"]))

    async def wait(**arguments: Any) -> list[float | None]:
        return _scores(await start(arguments), name, len(arguments["prompts"]))

    return wait if is_async(func) else call


def _with_tags(completion: Any) -> Any:
    text = extract_text(completion)
    if not isinstance(text, DecodedText) and not isinstance(completion, str):
        return completion
    return [{"role": "assistant", "content": text.full_text if isinstance(text, DecodedText) else text}]


def _scores(output: Any, name: str, count: int) -> list[float | None]:
    returned = f"The reward function {name!r} returned"
    if inspect.iscoroutine(output):
        output.close()
        raise UsageError(f"{returned} a coroutine. Define it with `async def`, and await what it calls.")
    if not _is_listing(output):
        raise UsageError(f"{returned} {reprlib.repr(output)}, which is not a list. {_CURE}")
    values = list(output)
    if len(values) != count:
        raise UsageError(f"{returned} {len(values)} scores for {count} completions. {_CURE}")
    scores: list[float | None] = []
    for value in values:
        if value is not None and not _is_number(value):
            raise UsageError(f"{returned} {reprlib.repr(value)} for a completion, which is not a number. {_CURE}")
        scores.append(None if value is None else float(value))
    return scores


def _is_listing(output: Any) -> bool:
    """Arrays, tensors and generators will do. A dict's keys, or a set, would be read as scores without an error."""
    try:
        iter(output)
    except TypeError:
        return False
    return not isinstance(output, str | bytes | Mapping | Set)


def _is_number(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # the last is torch's, for several numbers
        return False
    return not isinstance(value, str | bytes)
