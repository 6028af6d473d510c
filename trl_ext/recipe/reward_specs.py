"""Checks the arguments that a recipe gives a reward against its signature, and gives them to it.

From the entries of `reward_funcs` to functions, and the columns that they read.
"""

import functools
import inspect
import sys
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from trl_ext import rewards
from trl_ext.api.episodes import AgentSetup
from trl_ext.backend import trl_api
from trl_ext.backend.reward_funcs import is_async, is_bundled, unwrap_function
from trl_ext.errors import UsageError, check_each, describe_unknown, require_columns
from trl_ext.recipe import parsing, schema
from trl_ext.recipe.parsing import RewardEntry, check_arguments_can_be_saved
from trl_ext.utils.imports import EntryPointCatalogue, load_object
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


_OUR_REWARDS = ("answer_format", "exact_answer", "list_hits", "math_answer", "reflection_reward")
_TRL_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
_TRL_FACTORIES = ("get_cosine_scaled_reward", "get_repetition_penalty_reward")
_CHAT_ONLY_REWARDS = (*_TRL_REWARDS, "cosine_scaled_reward")
_OVERLONG = trl_api.rewards.get_soft_overlong_punishment(max_completion_len=1280, soft_punish_cache=256)  # TRL's values
_FACTORY_OF_REWARD = (
    (rewards.list_hits, rewards.make_list_hits),
    (rewards.reflection_reward, rewards.make_reflection_reward),
    (_OVERLONG, trl_api.rewards.get_soft_overlong_punishment),
)
"""Built-in functions, each with the factory that takes its arguments."""
_BUILT_IN = (
    {name: getattr(rewards, name) for name in _OUR_REWARDS}
    | {name: getattr(trl_api.rewards, name) for name in (*_TRL_REWARDS, *_TRL_FACTORIES)}
    | {"get_soft_overlong_punishment": _OVERLONG}
)


def reward_catalogue() -> EntryPointCatalogue:
    return EntryPointCatalogue("reward function", _BUILT_IN)


def built_in_arguments() -> dict[str, dict[str, Any]]:
    """For each built-in reward, the arguments that it takes and their types."""
    return {name: _argument_types(_factory_for(func)) for name, func in _BUILT_IN.items()}


def load_reward_funcs(script: Any) -> list[Any]:
    known = reward_catalogue()
    return _reward_models(script) + check_each(
        lambda entry: _load_entry(entry, known), parsing.parse_reward_entries(script.reward_funcs)
    )


def check_reward_names(listed: Any) -> None:
    """Refuse each entry of `reward_funcs` that names nothing. No class is built, and no factory is called."""
    known = reward_catalogue()
    check_each(
        lambda entry: _find_reward(known.normalise_name(entry.name), known), parsing.parse_reward_entries(listed)
    )


def saved_arguments(script: Any) -> list[dict[str, Any]]:
    """The arguments of each reward that `load_reward_funcs` gives, without their secrets."""
    entries = parsing.parse_reward_entries(script.reward_funcs)
    return [{} for _ in _reward_models(script)] + [redact_secrets(entry.arguments) for entry in entries]


def _reward_models(script: Any) -> list[Any]:
    return [script.reward_model_name_or_path] if script.reward_model_name_or_path else []


def _load_entry(entry: RewardEntry, known: EntryPointCatalogue) -> Any:
    name, find = known.normalise_name(entry.name), functools.partial(_find_reward, known=known)
    target = _factory_for(find(name)) if entry.arguments else find(name)
    is_published = bool(known.get_entry_points(name))
    func = _call_factory(target, entry, find)
    if func is None:
        return _bind_arguments(_with_name(target, name) if is_published else target, entry, find)
    if is_published:
        return _with_name(func, name)
    return (
        _with_name(func, trl_api.get_callable_name(target)) if trl_api.get_callable_name(func) == "<lambda>" else func
    )


def _find_reward(name: str, known: EntryPointCatalogue) -> Any:
    if name in known.names:
        target = known.load(name)
        if not callable(target):
            raise known.make_error(name, f"it must be a function or a class, but is {target!r}.")
        return target
    if "." not in name:
        raise UsageError(describe_unknown("reward function", name, known.names) + " Name your own as file.py:function.")
    target = load_object(name)
    if not callable(target):
        raise UsageError(f"The reward {name!r} is not a function.")
    return target


def _factory_for(target: Any) -> Any:
    return next((factory for func, factory in _FACTORY_OF_REWARD if func is target), target)


def _with_name(func: Any, name: str) -> Any:
    """So that metrics and `correctness_reward` know a published reward, or a lambda, by the recipe's name for it."""

    def call(**arguments: Any) -> Any:
        return func(**arguments)

    async def wait(**arguments: Any) -> Any:
        return await func(**arguments)

    wrapper = functools.update_wrapper(wait if is_async(func) else call, func, updated=())
    wrapper.__name__ = name
    return wrapper


def check_reward_signatures(funcs: Sequence[Any], row: Mapping[str, Any], agent: AgentSetup) -> None:
    """A parameter without a value must be a column, and a function must accept all that TRL passes."""
    columns, always = list(row), [*ALWAYS_PASSED, *["environments"] * agent.environment]
    passed = {*always, *columns} - {"prompt", "completion"}
    for func in filter(callable, funcs):
        user, parameters = (
            f"The reward {trl_api.get_callable_name(func)!r}",
            inspect.signature(func).parameters.values(),
        )
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        if isinstance(func, RewardWithArguments):
            func.refuse_clash(sorted(passed))
        if not agent.rollout_func:  # whose further fields are passed too
            _require_parameters(
                user, func, [p.name for p in named if p.default is p.empty and p.name not in always], columns
            )
        if isinstance(row.get("prompt"), str) and _reads_chats(func):
            raise UsageError(f"{user} reads chat messages, but the prompts are plain text. Set system_prompt.")
        if not any(p.kind is p.VAR_KEYWORD for p in parameters) and not passed <= {p.name for p in named}:
            raise UsageError(f"{user} is passed every column and more. Add **kwargs to its parameters.")


def _require_parameters(user: str, func: Any, wanted: Sequence[str], columns: Sequence[str]) -> None:
    """Only its author knows whether a function's parameter is meant for a column or for an argument."""
    for name in wanted:
        try:
            require_columns(user, [name], columns)
        except UsageError as error:
            if is_bundled(func):
                raise
            raise UsageError(f"{error} If it is an argument, give it in reward_funcs as {{{name}: ...}}.") from None


def _reads_chats(func: Any) -> bool:
    """Whether it is one of TRL's that do. A user's wrapper around one may make chats of plain text."""
    inner = func.func if isinstance(func, RewardWithArguments) else func
    is_wrapped = isinstance(inner, functools.partial) or hasattr(inner, "__wrapped__")
    return not is_wrapped and is_bundled(inner) and trl_api.get_callable_name(inner) in _CHAT_ONLY_REWARDS
