"""From the names in `tools`, `environment_factory` and `rollout_func` to the objects, and their needs of the data."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import datasets
from transformers.utils import get_json_schema

from trl_ext.api.episodes import AgentSetup
from trl_ext.backend.tools import check_tool_timeout
from trl_ext.errors import UsageError, describe_unknown, require_columns
from trl_ext.recipe.schema import SAMPLE_ROWS, ExtraKeys
from trl_ext.utils.images import as_content_parts, prompt_with_images
from trl_ext.utils.imports import load_object

Row = Mapping[str, Any]

_SCHEMA_FIX = (
    "Give each parameter a type hint, and write a docstring with a summary and then `Args:`, "
    "with a line `name: meaning` for each parameter."
)


@dataclass(frozen=True)
class EnvironmentProbe:
    """One instance of an environment, made to be looked at. The trainer makes its own."""

    instance: Any

    @property
    def name(self) -> str:
        """That of its class, which is also the name of its reward."""
        return type(self.instance).__name__

    @property
    def methods(self) -> list[str]:
        return [name for name, _ in inspect.getmembers(type(self.instance), inspect.isfunction) if name[0] != "_"]

    @property
    def tools(self) -> list[Any]:
        return [getattr(self.instance, name) for name in self.methods if name not in ("reset", "get_reward")]

    @property
    def has_reward(self) -> bool:
        return "get_reward" in self.methods


@dataclass(frozen=True)
class AgentParts:
    """What takes part in a recipe's episodes, besides the model."""

    arguments: dict[str, Any]
    """For the trainer."""
    environments: dict[str | None, EnvironmentProbe]
    """By the value in the `environment` column. If there is no such mapping, the only key is None."""

    @property
    def agent(self) -> AgentSetup:
        return AgentSetup.from_arguments(self.arguments)

    @property
    def tools(self) -> list[Any]:
        """Those of every episode, and those of each environment."""
        return [*self.arguments["tools"], *(tool for own in self.environments.values() for tool in own.tools)]

    @property
    def reward_names(self) -> list[str]:
        """Of the environments' own rewards, which follow the reward functions."""
        return list({type(own.instance): own.name for own in self.environments.values() if own.has_reward}.values())

    @property
    def is_routed(self) -> bool:
        """Whether each row names its environment."""
        return bool(self.environments) and None not in self.environments

    def tools_for_row(self, row: Row) -> list[Any]:
        return [*self.arguments["tools"], *(self._environment_of(row).tools if self.environments else ())]

    def check_data(self, dataset: Any) -> None:
        """Each row must name a known environment, and have the columns that its `reset` takes."""
        rows = list(islice(dataset, SAMPLE_ROWS if self.is_routed else 1))
        if self.is_routed:
            require_columns("A mapping in environment_factory", ["environment"], rows[0])
            is_whole = isinstance(dataset, datasets.Dataset)
            for name in dataset.unique("environment") if is_whole else [row["environment"] for row in rows]:
                if name not in self.environments:
                    known = map(str, self.environments)
                    raise UsageError(
                        f"The dataset's `environment` column: {describe_unknown('environment', name, known)}"
                    )
        for row in rows if self.environments else ():
            _check_reset(self._environment_of(row), list(self._reset_arguments(row)))

    def with_first_observation(self, row: Row) -> Row:
        """The row, with what its environment's `reset` returns added to the end of its prompt."""
        environment = self._environment_of(row)
        try:
            observation = environment.instance.reset(**copy.deepcopy(self._reset_arguments(row)))
        except Exception as error:
            raise UsageError(f"{environment.name}.reset fails on a row: {type(error).__name__}: {error}") from error
        if not isinstance(observation, str | list | None):
            raise UsageError(
                f"{environment.name}.reset returned a {type(observation).__name__}. "
                "Return the first observation as text or as a list of a message's parts, or return None."
            )
        *earlier, last = list[Any](prompt_with_images(row))
        if isinstance(observation, str) and isinstance(last["content"], str):
            last = last | {"content": last["content"] + observation}
        elif observation:
            last = last | {"content": as_content_parts(last["content"]) + as_content_parts(observation)}
        return {**row, "prompt": [*earlier, last]}

    def _environment_of(self, row: Row) -> EnvironmentProbe:
        return self.environments[row["environment"] if self.is_routed else None]

    def _reset_arguments(self, row: Row) -> dict[str, Any]:
        return {name: cell for name, cell in row.items() if name != "environment" or not self.is_routed}


def load_agent_parts(extras: ExtraKeys) -> AgentParts:
    """Refuses what the trainer would, as far as that needs neither the model nor the data."""
    check_tool_timeout(extras.tool_timeout)
    tools = [_load_callable("tools", name) for name in extras.tools or ()]
    given = extras.environment_factory
    names: Mapping[Any, str] = given if isinstance(given, dict) else {None: given} if given else {}
    factories = {key: _load_callable("environment_factory", name) for key, name in names.items()}
    environments = {key: _probe_environment(factories[key], name) for key, name in names.items()}
    _check_tools(tools, "")
    for own in environments.values():
        hint = f" Every public method of {own.name} is a tool, so start the name of any other with `_`."
        _check_tools(tools + own.tools, hint)
    arguments = {
        "tools": tools,
        "environment_factory": factories.get(None, factories or None),
        "rollout_func": _load_rollout_func(extras.rollout_func) if extras.rollout_func else None,
        "tool_timeout": extras.tool_timeout,
    }
    return AgentParts(arguments, environments)


def _load_callable(key: str, name: str) -> Any:
    if "." not in name and ":" not in name:
        raise UsageError(f"{key}: {name!r} does not say where it is. Write file.py:{name}, or package.module:{name}.")
    found = load_object(name)
    if not callable(found):
        raise UsageError(f"{key}: {name!r} cannot be called. Name a function, or for an environment its class.")
    return found


def _probe_environment(factory: Any, name: str) -> EnvironmentProbe:
    try:
        environment = EnvironmentProbe(factory())
    except Exception as error:
        raise UsageError(
            f"environment_factory: {name!r} is called without arguments, and fails: {type(error).__name__}: {error}"
        ) from error
    if "reset" not in environment.methods:
        raise UsageError(
            f"The environment {environment.name} has no `reset`. Add `def reset(self, **row)`, which starts an episode."
        )
    if inspect.iscoroutinefunction(environment.instance.reset):
        raise UsageError(f"{environment.name}.reset is async, but is never awaited. Make it a plain method.")
    return environment


def _check_tools(tools: list[Any], hint: str) -> None:
    """Of those that one episode has."""
    names = []
    for tool in tools:
        if not inspect.isfunction(tool) and not inspect.ismethod(tool):
            raise UsageError(f"tools: {tool!r} is not a function. Wrap it in one, or name it in environment_factory.")
        if tool.__name__ in names:
            raise UsageError(f"Two tools are named {tool.__name__!r}, so a call could mean either. Rename one.")
        names.append(tool.__name__)
        try:
            get_json_schema(tool)
        except Exception as error:  # transformers has several of its own, and a hint may name what does not exist
            reason = str(error).rstrip(".")
            raise UsageError(
                f"The tool {tool.__name__!r} cannot be described to the model: {reason}. {_SCHEMA_FIX}{hint}"
            ) from None


def _load_rollout_func(name: str) -> Any:
    function = _load_callable("rollout_func", name)
    try:
        inspect.signature(function).bind("prompts", "trainer")
    except TypeError:
        raise UsageError(f"rollout_func: {name!r} must take two arguments, the prompts and the trainer.") from None
    return function


def _check_reset(environment: EnvironmentProbe, columns: list[str]) -> None:
    user, parameters = f"{environment.name}.reset", inspect.signature(environment.instance.reset).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    require_columns(user, [p.name for p in named if p.default is p.empty], columns)
    others = [column for column in columns if column not in {p.name for p in named}]
    if others and not any(p.kind is p.VAR_KEYWORD for p in parameters):
        raise UsageError(f"{user} is passed every column, such as {others[0]!r}. Add **kwargs to its parameters.")
