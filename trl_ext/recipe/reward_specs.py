"""Turns the entries of `reward_funcs` into reward functions, and checks those functions against the dataset.

An entry names a built-in reward, a reward that an installed package publishes, or the user's own code. The name may
refer to a reward function, which gets the entry's arguments on every call. Or it may refer to a class or a factory
function, which is called once with the arguments and returns the reward function.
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
from trl_ext.recipe import schema
from trl_ext.recipe.parsing import RewardEntry, check_arguments_can_be_saved, parse_reward_entries
from trl_ext.utils.imports import EntryPointCatalogue, load_object
from trl_ext.utils.redaction import redact_secrets

ALWAYS_PASSED = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
"""The keyword arguments that TRL passes to every reward function, besides the dataset's columns."""
_TRAINER_ARGUMENTS = (*ALWAYS_PASSED, "environments")
_NOT_A_FACTORY_HINT = " If it is a reward function and not a factory, give it **kwargs and a parameter `completions`."
_TYPE_OF_DEFAULT = {bool: bool, int: int | float, float: int | float, str: str}
"""The type assumed for a parameter without an annotation, by the type of its default."""
_Finder = Callable[[str], Any]
"""Returns the function that a recipe means by a name."""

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
"""Built-in reward functions, each with the factory that is used in its place if the recipe gives arguments."""
_BUILT_IN = (
    {name: getattr(rewards, name) for name in _OUR_REWARDS}
    | {name: getattr(trl_api.rewards, name) for name in (*_TRL_REWARDS, *_TRL_FACTORIES)}
    | {"get_soft_overlong_punishment": _OVERLONG}
)


# Loading


def load_reward_funcs(script_args: Any) -> list[Any]:
    """Return the trainer's `reward_funcs`: the name of any reward model, and then a function for each entry."""
    catalogue, entries = reward_catalogue(), parse_reward_entries(script_args.reward_funcs)
    return _reward_models(script_args) + check_each(lambda entry: _load_entry(entry, catalogue), entries)


def check_reward_names(reward_funcs: Any) -> None:
    """Raise a UsageError for entries of `reward_funcs` that name nothing. No class is built, and no factory called."""
    catalogue, entries = reward_catalogue(), parse_reward_entries(reward_funcs)
    check_each(lambda entry: _find_reward(catalogue.normalise_name(entry.name), catalogue), entries)


def saved_arguments(script_args: Any) -> list[dict[str, Any]]:
    """Return the arguments of each reward, in the order of `load_reward_funcs`, with secrets redacted."""
    entries = parse_reward_entries(script_args.reward_funcs)
    return [{} for _ in _reward_models(script_args)] + [redact_secrets(entry.arguments) for entry in entries]


def reward_catalogue() -> EntryPointCatalogue:
    """Return the rewards that a recipe may name without a path: the built-in ones, and those of installed packages."""
    return EntryPointCatalogue("reward function", _BUILT_IN)


def built_in_arguments() -> dict[str, dict[str, Any]]:
    """Return the arguments that each built-in reward takes, with their types."""
    return {name: _argument_types(_factory_for(func)) for name, func in _BUILT_IN.items()}


def _reward_models(script_args: Any) -> list[Any]:
    return [script_args.reward_model_name_or_path] if script_args.reward_model_name_or_path else []


def _load_entry(entry: RewardEntry, catalogue: EntryPointCatalogue) -> Any:
    """Return the reward function for one entry, with the name under which its metrics will be logged."""
    name, find = catalogue.normalise_name(entry.name), functools.partial(_find_reward, catalogue=catalogue)
    target = _factory_for(find(name)) if entry.arguments else find(name)
    is_published = bool(catalogue.get_entry_points(name))
    func = _call_factory(target, entry, find)
    if func is None:
        return _bind_arguments(_with_name(target, name) if is_published else target, entry, find)
    if is_published:
        return _with_name(func, name)
    is_lambda = trl_api.get_callable_name(func) == "<lambda>"
    return _with_name(func, trl_api.get_callable_name(target)) if is_lambda else func


def _find_reward(name: str, catalogue: EntryPointCatalogue) -> Any:
    """Return the function or class that `name` refers to, in the catalogue or as an import path."""
    if name in catalogue.names:
        target = catalogue.load(name)
        if not callable(target):
            raise catalogue.make_error(name, f"it must be a function or a class, but is {target!r}.")
        return target
    if "." not in name:
        raise UsageError(
            describe_unknown("reward function", name, catalogue.names) + " Name your own as file.py:function."
        )
    target = load_object(name)
    if not callable(target):
        raise UsageError(f"The reward {name!r} is not a function.")
    return target


def _factory_for(target: Any) -> Any:
    """Return the factory of a built-in reward function, or `target` itself if it has none."""
    return next((factory for func, factory in _FACTORY_OF_REWARD if func is target), target)


def _with_name(func: Any, name: str) -> Any:
    """Wrap `func` to give it the name by which metrics and `correctness_reward` refer to it."""

    def call(**arguments: Any) -> Any:
        return func(**arguments)

    async def call_async(**arguments: Any) -> Any:
        return await func(**arguments)

    wrapper = functools.update_wrapper(call_async if is_async(func) else call, func, updated=())
    wrapper.__name__ = name
    return wrapper


# Passing an entry's arguments


class RewardWithArguments(functools.partial[Any]):
    """A reward function with a recipe's arguments bound to it.

    In a plain partial, a dataset column with the name of an argument would silently override that argument.
    """

    entry: RewardEntry

    def __call__(self, /, *args: Any, **passed: Any) -> Any:
        self.check_no_name_clash(passed)  # the extra fields of a rollout_func are first known here
        return super().__call__(*args, **passed)

    def check_no_name_clash(self, columns: Iterable[str]) -> None:
        """Raise a UsageError if one of `columns` has the name of a bound argument."""
        for column in columns:
            if column in self.entry.arguments:
                raise UsageError(
                    f"Reward {self.entry.name!r}: {column!r} is both an argument and a column of the data, which the "
                    "function is passed too. Remove the argument, or rename one of the two."
                )


def _call_factory(factory: Any, entry: RewardEntry, find: _Finder) -> Any:
    """Call a class or a factory with the entry's arguments, and return the reward function that it builds.

    Returns None if `factory` turns out to be a reward function itself. The signature `def f(**kwargs)` could be either,
    so such a function is tried: a factory returns a function, while a reward function fails for lack of the trainer's
    arguments.
    """
    takes_kwargs = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(factory).parameters.values())
    may_be_reward = takes_kwargs and not isinstance(factory, type)
    missing = [p.name for p in _named_parameters(factory) if p.default is p.empty and p.name not in entry.arguments]
    if not _may_be_factory(factory) or (may_be_reward and (missing or is_async(factory))):
        return None
    arguments = _check_arguments(factory, entry, find)
    hint = "" if isinstance(factory, type) else _NOT_A_FACTORY_HINT
    if missing:
        raise UsageError(
            f"Reward {entry.name!r}: argument {missing[0]!r} is missing. Write the entry as "
            f"`{entry.name}: {{{', '.join(f'{name}: ...' for name in missing)}}}`.{hint}"
        )
    try:
        func = factory(**arguments)
    except UsageError:
        raise
    except Exception as error:  # a user's factory may raise anything, and TRL's raise on a bad value
        if may_be_reward and isinstance(error, LookupError | TypeError | AttributeError | AssertionError):
            return None
        reason = f"{type(error).__name__}: {str(error).rstrip('.')}.{hint * may_be_reward}"
        raise UsageError(f"Reward {entry.name!r} could not be made: {reason}") from error
    if not callable(func) and not may_be_reward:
        fix = hint or " Give the class a __call__ method."
        raise UsageError(f"Reward {entry.name!r} made a {type(func).__name__}, which cannot be called.{fix}")
    return func if callable(func) else None


def _bind_arguments(func: Any, entry: RewardEntry, find: _Finder) -> Any:
    """Return `func` with the entry's arguments checked and bound to it."""
    if not entry.arguments:
        return func
    result = RewardWithArguments(func, **_check_arguments(func, entry, find))
    result.entry = entry
    return result


def _may_be_factory(target: Any) -> bool:
    """Return whether `target` is a class, or a function that names none of the arguments that the trainer passes."""
    return isinstance(target, type) or not any(
        p.name in _TRAINER_ARGUMENTS for p in inspect.signature(target).parameters.values()
    )


def _check_arguments(target: Any, entry: RewardEntry, find: _Finder) -> dict[str, Any]:
    """Return the entry's arguments, each converted to the type of the parameter of `target` that takes it."""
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


def _argument_types(target: Any) -> dict[str, Any]:
    """Return the arguments that a recipe may give to `target`, with their types.

    `**kwargs` allows no further arguments, since its purpose is to receive the dataset's columns. The required
    parameters of a bundled reward function are columns too.
    """
    parameters = _named_parameters(target)
    if not _may_be_factory(target):
        columns = [p.name for p in parameters if p.default is p.empty] if is_bundled(target) else []
        parameters = [p for p in parameters if p.name not in (*_TRAINER_ARGUMENTS, *columns)]
    return {parameter.name: _parameter_type(parameter, target) for parameter in parameters}


def _named_parameters(target: Any) -> list[inspect.Parameter]:
    parameters = inspect.signature(target).parameters.values()
    return [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def _parameter_type(parameter: inspect.Parameter, target: Any) -> Any:
    """Return the parameter's annotation, or else the type of a simple default, or else Any."""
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


def _convert_argument(value: Any, declared_type: Any) -> Any:
    """Convert a value with pydantic, like a plugin's option. Raises a ValueError that says why it does not fit."""
    try:
        (result,) = _type_adapter(declared_type).validate_python([value])
        if isinstance(result, Iterator):  # pydantic's form of an Iterable, which the first call would exhaust
            result = list(result)
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"]) from None
    if isinstance(value, bool) and not isinstance(result, bool):
        raise ValueError("It does not take true or false. Give it a value")
    return result


def _type_adapter(declared: Any) -> TypeAdapter[Any]:
    """Return a validator for a 1-tuple of the type. Pydantic accepts no config for a bare model or dataclass."""
    return TypeAdapter(tuple[declared], config=ConfigDict(arbitrary_types_allowed=True))


def _takes_a_function(declared: Any) -> bool:
    """Return whether a parameter of this type takes a callable and no text, so that text must be a function's name."""
    kinds = {typing.get_origin(member) or member for member in schema.union_members(declared)}
    return Callable in kinds and str not in kinds


# Checking against the dataset


def check_reward_signatures(funcs: Sequence[Any], row: Mapping[str, Any], agent: AgentSetup) -> None:
    """Check that each reward function can be called with what TRL will pass for this dataset row.

    Every required parameter must be a column or one of TRL's arguments, and the function must accept all of those.
    """
    columns, from_trainer = list(row), [*ALWAYS_PASSED, *["environments"] * agent.environment]
    passed = {*from_trainer, *columns} - {"prompt", "completion"}
    for func in filter(callable, funcs):
        subject = f"The reward {trl_api.get_callable_name(func)!r}"
        parameters = inspect.signature(func).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        if isinstance(func, RewardWithArguments):
            func.check_no_name_clash(sorted(passed))
        if not agent.rollout_func:  # a rollout_func may supply further fields
            required = [p.name for p in named if p.default is p.empty and p.name not in from_trainer]
            _require_parameters(subject, func, required, columns)
        if isinstance(row.get("prompt"), str) and _reads_chats(func):
            raise UsageError(f"{subject} reads chat messages, but the prompts are plain text. Set system_prompt.")
        if not any(p.kind is p.VAR_KEYWORD for p in parameters) and not passed <= {p.name for p in named}:
            raise UsageError(f"{subject} is passed every column and more. Add **kwargs to its parameters.")


def _require_parameters(subject: str, func: Any, required: Sequence[str], columns: Sequence[str]) -> None:
    """Raise a UsageError if a `required` parameter is not a column.

    For a user's function the message offers two fixes, since the parameter may be meant as a column or as an argument.
    """
    for name in required:
        try:
            require_columns(subject, [name], columns)
        except UsageError as error:
            if is_bundled(func):
                raise
            raise UsageError(f"{error} If it is an argument, give it in reward_funcs as {{{name}: ...}}.") from None


def _reads_chats(func: Any) -> bool:
    """Return whether `func` is one of TRL's rewards that accept only chat messages.

    A user's wrapper around such a reward does not count, since it may turn plain text into messages.
    """
    inner = func.func if isinstance(func, RewardWithArguments) else func
    is_wrapped = isinstance(inner, functools.partial) or hasattr(inner, "__wrapped__")
    return not is_wrapped and is_bundled(inner) and trl_api.get_callable_name(inner) in _CHAT_ONLY_REWARDS
