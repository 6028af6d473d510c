"""Checks the arguments that a recipe gives a reward against its signature, and gives them to it."""

import functools
import inspect
import sys
import typing
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from trl_ext.backend.reward_funcs_reward_calls import is_async, is_bundled, unwrap_function
from trl_ext.errors import UsageError, check_each, describe_unknown
from trl_ext.recipe import schema
from trl_ext.recipe.reward_entries import RewardEntry, check_arguments_can_be_saved
from trl_ext.utils.redaction import redact_secrets

ALWAYS_PASSED = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_TRAINER_ARGUMENTS = (*ALWAYS_PASSED, "environments")
_NOT_A_FACTORY_HINT = " If it is a reward function and no factory, give it **kwargs and a parameter `completions`."
_TYPE_OF_DEFAULT = {bool: bool, int: int | float, float: int | float, str: str}
_Finder = Callable[[str], Any]
"""Gives the function that a recipe means by a name."""


class RewardWithArguments(functools.partial[Any]):
    """A reward function and a recipe's arguments. In a plain partial, a column would silently replace one."""

    entry: RewardEntry

    def __call__(self, /, *args: Any, **passed: Any) -> Any:
        self.refuse_clash(passed)  # a rollout_func's fields are not known before this
        return super().__call__(*args, **passed)

    def refuse_clash(self, columns: Iterable[str]) -> None:
        for column in columns:
            if column in self.entry.arguments:
                raise UsageError(
                    f"Reward {self.entry.name!r}: {column!r} is both an argument and a column of the data, which the "
                    "function is passed too. Remove the argument, or rename one of the two."
                )


def _may_be_factory(target: Any) -> bool:
    """Whether it may be a class or a factory. A reward function itself names something that the trainer passes."""
    return isinstance(target, type) or not any(
        p.name in _TRAINER_ARGUMENTS for p in inspect.signature(target).parameters.values()
    )


def _argument_types(target: Any) -> dict[str, Any]:
    """The arguments that a recipe may give, with their types. `**kwargs` is for columns, so it admits none."""
    parameters = _named_parameters(target)
    if not _may_be_factory(target):
        columns = [p.name for p in parameters if p.default is p.empty] if is_bundled(target) else []
        parameters = [p for p in parameters if p.name not in (*_TRAINER_ARGUMENTS, *columns)]
    return {parameter.name: _parameter_type(parameter, target) for parameter in parameters}


def _bind_arguments(func: Any, entry: RewardEntry, find: _Finder) -> Any:
    """A reward function that is called with the entry's arguments."""
    if not entry.arguments:
        return func
    result = RewardWithArguments(func, **_check_arguments(func, entry, find))
    result.entry = entry
    return result


def _call_factory(maker: Any, entry: RewardEntry, find: _Finder) -> Any:
    """Return the reward function that a class or a factory makes of the entry's arguments, or None if it is neither.

    `def f(**kwargs)` may be a factory or a reward function. Called with its arguments alone, a factory returns a
    function, while a reward function misses what the trainer passes.
    """
    takes_any = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(maker).parameters.values())
    may_be_reward = takes_any and not isinstance(maker, type)
    missing = [p.name for p in _named_parameters(maker) if p.default is p.empty and p.name not in entry.arguments]
    if not _may_be_factory(maker) or (may_be_reward and (missing or is_async(maker))):
        return None
    arguments = _check_arguments(maker, entry, find)
    otherwise = "" if isinstance(maker, type) else _NOT_A_FACTORY_HINT
    if missing:
        raise UsageError(
            f"Reward {entry.name!r}: argument {missing[0]!r} is missing. Write the entry as "
            f"`{entry.name}: {{{', '.join(f'{name}: ...' for name in missing)}}}`.{otherwise}"
        )
    try:
        func = maker(**arguments)
    except UsageError:
        raise
    except Exception as error:  # the user's own code, or how TRL's factories refuse a value
        if may_be_reward and isinstance(error, LookupError | TypeError | AttributeError | AssertionError):
            return None
        reason = f"{type(error).__name__}: {str(error).rstrip('.')}.{otherwise * may_be_reward}"
        raise UsageError(f"Reward {entry.name!r} could not be made: {reason}") from error
    if not callable(func) and not may_be_reward:
        cure = otherwise or " Give the class a __call__ method."
        raise UsageError(f"Reward {entry.name!r} made a {type(func).__name__}, which cannot be called.{cure}")
    return func if callable(func) else None


def _named_parameters(target: Any) -> list[inspect.Parameter]:
    parameters = inspect.signature(target).parameters.values()
    return [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def _check_arguments(target: Any, entry: RewardEntry, find: _Finder) -> dict[str, Any]:
    check_arguments_can_be_saved(entry)
    types = _argument_types(target)

    def check(name: str) -> Any:
        value = entry.arguments[name]
        if name in _TRAINER_ARGUMENTS and name not in types:
            raise UsageError(f"Reward {entry.name!r}: the trainer passes {name!r} itself. Remove that argument.")
        if name not in types:
            raise UsageError(f"Reward {entry.name!r}: {describe_unknown('argument', name, types)}")
        if isinstance(value, str) and _takes_a_function(types[name]):
            return find(value)
        try:
            return _convert_argument(value, types[name])
        except ValueError as error:
            shown = redact_secrets({name: value})[name]
            raise UsageError(f"Reward {entry.name!r}: argument {name!r} is {shown!r}. {error}.") from None

    return dict(zip(entry.arguments, check_each(check, entry.arguments), strict=True))


def _convert_argument(value: Any, declared: Any) -> Any:
    """As a plugin's option would be. The ValueError says why it does not fit."""
    try:
        (result,) = _type_adapter(declared).validate_python([value])
        if isinstance(result, Iterator):  # what pydantic makes of an Iterable, which the first call would use up
            result = list(result)
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"]) from None
    if isinstance(value, bool) and not isinstance(result, bool):
        raise ValueError("It is not a switch: give it a value")
    return result


def _type_adapter(declared: Any) -> TypeAdapter[Any]:
    """Within a tuple, since pydantic takes no configuration for a bare model or dataclass."""
    return TypeAdapter(tuple[declared], config=ConfigDict(arbitrary_types_allowed=True))


def _parameter_type(parameter: inspect.Parameter, target: Any) -> Any:
    """Its annotation; else the type of a plain default; else Any."""
    if parameter.annotation is parameter.empty:
        return _TYPE_OF_DEFAULT.get(type(parameter.default), Any)
    try:
        holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
        names = vars(sys.modules[unwrap_function(target).__module__])
        declared = typing.get_type_hints(holder, names, include_extras=True)["it"]
        _type_adapter(declared)
    except Exception:  # an annotation may be any expression, such as a name that only a type checker imports
        return Any
    return declared | None if parameter.default is None else declared


def _takes_a_function(declared: Any) -> bool:
    kinds = {typing.get_origin(member) or member for member in schema.union_members(declared)}
    return Callable in kinds and str not in kinds
