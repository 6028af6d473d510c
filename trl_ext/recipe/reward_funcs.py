"""From the entries of `reward_funcs` to functions, and the columns that they read."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from trl_ext import rewards
from trl_ext.api.episodes import AgentSetup
from trl_ext.backend import trl_api_stock as stock
from trl_ext.backend.reward_funcs_reward_calls import is_async, is_bundled
from trl_ext.errors import UsageError, check_each, describe_unknown, require_columns
from trl_ext.recipe import reward_entries
from trl_ext.recipe import reward_specs as reward_arguments
from trl_ext.recipe.reward_entries import RewardEntry
from trl_ext.recipe.reward_specs import ALWAYS_PASSED, RewardWithArguments
from trl_ext.utils.imports import EntryPointCatalogue
from trl_ext.utils.imports_importing import load_object
from trl_ext.utils.redaction import redact_secrets

_OUR_REWARDS = ("answer_format", "exact_answer", "list_hits", "math_answer", "reflection_reward")
_TRL_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
_TRL_FACTORIES = ("get_cosine_scaled_reward", "get_repetition_penalty_reward")
_CHAT_ONLY_REWARDS = (*_TRL_REWARDS, "cosine_scaled_reward")
_OVERLONG = stock.rewards.get_soft_overlong_punishment(max_completion_len=1280, soft_punish_cache=256)  # TRL's values
_FACTORY_OF_REWARD = (
    (rewards.list_hits, rewards.make_list_hits),
    (rewards.reflection_reward, rewards.make_reflection_reward),
    (_OVERLONG, stock.rewards.get_soft_overlong_punishment),
)
"""Built-in functions, each with the factory that takes its arguments."""
_BUILT_IN = (
    {name: getattr(rewards, name) for name in _OUR_REWARDS}
    | {name: getattr(stock.rewards, name) for name in (*_TRL_REWARDS, *_TRL_FACTORIES)}
    | {"get_soft_overlong_punishment": _OVERLONG}
)


def reward_catalogue() -> EntryPointCatalogue:
    return EntryPointCatalogue("reward function", _BUILT_IN)


def built_in_arguments() -> dict[str, dict[str, Any]]:
    """For each built-in reward, the arguments that it takes and their types."""
    return {name: reward_arguments._argument_types(_factory_for(func)) for name, func in _BUILT_IN.items()}


def load_reward_funcs(script: Any) -> list[Any]:
    known = reward_catalogue()
    return _reward_models(script) + check_each(
        lambda entry: _load_entry(entry, known), reward_entries.parse_reward_entries(script.reward_funcs)
    )


def check_reward_names(listed: Any) -> None:
    """Refuse each entry of `reward_funcs` that names nothing. No class is built, and no factory is called."""
    known = reward_catalogue()
    check_each(
        lambda entry: _find_reward(known.normalise_name(entry.name), known), reward_entries.parse_reward_entries(listed)
    )


def saved_arguments(script: Any) -> list[dict[str, Any]]:
    """The arguments of each reward that `load_reward_funcs` gives, without their secrets."""
    entries = reward_entries.parse_reward_entries(script.reward_funcs)
    return [{} for _ in _reward_models(script)] + [redact_secrets(entry.arguments) for entry in entries]


def _reward_models(script: Any) -> list[Any]:
    return [script.reward_model_name_or_path] if script.reward_model_name_or_path else []


def _load_entry(entry: RewardEntry, known: EntryPointCatalogue) -> Any:
    name, find = known.normalise_name(entry.name), functools.partial(_find_reward, known=known)
    target = _factory_for(find(name)) if entry.arguments else find(name)
    is_published = bool(known.get_entry_points(name))
    func = reward_arguments._call_factory(target, entry, find)
    if func is None:
        return reward_arguments._bind_arguments(_with_name(target, name) if is_published else target, entry, find)
    if is_published:
        return _with_name(func, name)
    return _with_name(func, stock.get_callable_name(target)) if stock.get_callable_name(func) == "<lambda>" else func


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
        user, parameters = f"The reward {stock.get_callable_name(func)!r}", inspect.signature(func).parameters.values()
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
    return not is_wrapped and is_bundled(inner) and stock.get_callable_name(inner) in _CHAT_ONLY_REWARDS
