"""Loads and checks the code that a recipe names in `tools`, `environment_factory` and `rollout_func`."""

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

_TOOL_DESCRIPTION_FIX = (
    "Give each parameter a type hint, and write a docstring with a summary and then `Args:`, "
    "with a line `name: meaning` for each parameter."
)


@dataclass(frozen=True)
class EnvironmentProbe:
    """An instance of an environment that is built only to be inspected. The trainer builds separate instances."""

    instance: Any

    @property
    def name(self) -> str:
        """The name of the environment's class, which is also the name of its reward."""
        return type(self.instance).__name__

    @property
    def methods(self) -> list[str]:
        """The names of the environment's public methods."""
        return [name for name, _ in inspect.getmembers(type(self.instance), inspect.isfunction) if name[0] != "_"]

    @property
    def tools(self) -> list[Any]:
        """The methods that the model may call."""
        return [getattr(self.instance, name) for name in self.methods if name not in ("reset", "get_reward")]

    @property
    def has_reward(self) -> bool:
        return "get_reward" in self.methods


@dataclass(frozen=True)
class AgentParts:
    """A recipe's tools, environments and rollout function. All are empty if the recipe trains no agent."""

    arguments: dict[str, Any]
    """The keyword arguments that pass these parts to the trainer."""
    environments: dict[str | None, EnvironmentProbe]
    """The environments, by their value in the `environment` column. A recipe's only environment has the key None."""

    @property
    def agent(self) -> AgentSetup:
        return AgentSetup.from_arguments(self.arguments)

    @property
    def tools(self) -> list[Any]:
        """All tools: the recipe's `tools`, and then the methods of every environment."""
        return [*self.arguments["tools"], *(tool for probe in self.environments.values() for tool in probe.tools)]

    @property
    def reward_names(self) -> list[str]:
        """The names of the environments' rewards. The trainer lists them after the reward functions."""
        return list(
            {type(probe.instance): probe.name for probe in self.environments.values() if probe.has_reward}.values()
        )

    @property
    def is_routed(self) -> bool:
        """Whether each dataset row chooses its environment, in the `environment` column."""
        return bool(self.environments) and None not in self.environments

    def tools_for_row(self, row: Row) -> list[Any]:
        """Return the tools that an episode on this dataset row may call."""
        return [*self.arguments["tools"], *(self._environment_for_row(row).tools if self.environments else ())]

    def check_data(self, dataset: Any) -> None:
        """Raise a UsageError if a row names an unknown environment, or its columns do not match that `reset`."""
        rows = list(islice(dataset, SAMPLE_ROWS if self.is_routed else 1))
        if self.is_routed:
            require_columns("A mapping in environment_factory", ["environment"], rows[0])
            is_indexed = isinstance(dataset, datasets.Dataset)
            for name in dataset.unique("environment") if is_indexed else [row["environment"] for row in rows]:
                if name not in self.environments:
                    known = map(str, self.environments)
                    raise UsageError(
                        f"The dataset's `environment` column: {describe_unknown('environment', name, known)}"
                    )
        for row in rows if self.environments else ():
            _check_reset(self._environment_for_row(row), list(self._reset_arguments(row)))

    def with_first_observation(self, row: Row) -> Row:
        """Reset the row's environment, and return the row with the first observation appended to its prompt."""
        environment = self._environment_for_row(row)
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

    def _environment_for_row(self, row: Row) -> EnvironmentProbe:
        return self.environments[row["environment"] if self.is_routed else None]

    def _reset_arguments(self, row: Row) -> dict[str, Any]:
        """Return the columns that TRL passes to `reset`: all except one that chooses the environment."""
        return {name: cell for name, cell in row.items() if name != "environment" or not self.is_routed}


def load_agent_parts(extras: ExtraKeys) -> AgentParts:
    """Import a recipe's tools, environments and rollout function, and make the checks that need no model or data."""
    check_tool_timeout(extras.tool_timeout)
    tools = [_load_callable("tools", name) for name in extras.tools or ()]
    given = extras.environment_factory
    names: Mapping[Any, str] = given if isinstance(given, dict) else {None: given} if given else {}
    factories = {key: _load_callable("environment_factory", name) for key, name in names.items()}
    environments = {key: _probe_environment(factories[key], name) for key, name in names.items()}
    _check_tools(tools, "")
    for probe in environments.values():
        hint = f" Every public method of {probe.name} is a tool, so start the name of any other with `_`."
        _check_tools(tools + probe.tools, hint)
    arguments = {
        "tools": tools,
        "environment_factory": factories.get(None, factories or None),
        "rollout_func": _load_rollout_func(extras.rollout_func) if extras.rollout_func else None,
        "tool_timeout": extras.tool_timeout,
    }
    return AgentParts(arguments, environments)


def _load_callable(key: str, name: str) -> Any:
    """Import the function or class `name`. `key` is the recipe key that names it, for error messages."""
    if "." not in name and ":" not in name:
        raise UsageError(f"{key}: {name!r} does not say where it is. Write file.py:{name}, or package.module:{name}.")
    found = load_object(name)
    if not callable(found):
        raise UsageError(f"{key}: {name!r} cannot be called. Name a function, or the class of an environment.")
    return found


def _probe_environment(factory: Any, name: str) -> EnvironmentProbe:
    """Build an environment to inspect, and check that it has a usable `reset`."""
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
    """Check that the tools of one episode are functions with distinct names, and can be described to the model.

    `hint` is appended to the error about a tool that cannot be described.
    """
    names = []
    for tool in tools:
        if not inspect.isfunction(tool) and not inspect.ismethod(tool):
            raise UsageError(f"tools: {tool!r} is not a function. Wrap it in one, or name it in environment_factory.")
        if tool.__name__ in names:
            raise UsageError(f"Two tools are named {tool.__name__!r}, so a call could mean either. Rename one.")
        names.append(tool.__name__)
        try:
            get_json_schema(tool)
        except Exception as error:  # transformers raises several types, and a type hint may fail to resolve
            reason = str(error).rstrip(".")
            raise UsageError(
                f"The tool {tool.__name__!r} cannot be described to the model: {reason}. {_TOOL_DESCRIPTION_FIX}{hint}"
            ) from None


def _load_rollout_func(name: str) -> Any:
    function = _load_callable("rollout_func", name)
    try:
        inspect.signature(function).bind("prompts", "trainer")
    except TypeError:
        raise UsageError(f"rollout_func: {name!r} must take two arguments, the prompts and the trainer.") from None
    return function


def _check_reset(environment: EnvironmentProbe, columns: list[str]) -> None:
    """Check that the dataset has every column that `reset` requires, and that `reset` accepts every column."""
    reset_name = f"{environment.name}.reset"
    parameters = inspect.signature(environment.instance.reset).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    require_columns(reset_name, [p.name for p in named if p.default is p.empty], columns)
    unexpected = [column for column in columns if column not in {p.name for p in named}]
    if unexpected and not any(p.kind is p.VAR_KEYWORD for p in parameters):
        raise UsageError(
            f"{reset_name} is passed every column, such as {unexpected[0]!r}. Add **kwargs to its parameters."
        )
