"""The public surface, as one line for each fact. `make format` adds new facts to the snapshot, and removes none."""

import argparse
import ast
import dataclasses
import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from tools.pages import MODULES, ROOT, definition, public_members
from trl_ext import cli, critics
from trl_ext.api.hookspec import HookSpecs
from trl_ext.api.host import PluginSummary
from trl_ext.fast import paths
from trl_ext.pipeline import hooks
from trl_ext.pipeline.hooks import HOOKS
from trl_ext.recipe import loader, reward_specs, schema
from trl_ext.testing.advisories import ADVISORIES
from trl_ext.testing.conformance import CHECKS
from trl_ext.utils.imports import ENTRY_POINT_GROUPS

SNAPSHOT = ROOT / "tests" / "frozen" / "surface.txt"


def surface() -> set[str]:
    known = hooks.installed_plugins()
    lines = {*_names(), *_flags()}
    for hook in HOOKS:
        lines |= {f"hook {hook} gets {name}" for name in inspect.signature(vars(HookSpecs)[hook]).parameters}
    for name in known.names:
        lines |= {*_options(f"plugin {name}", hooks.load_plugin_class(name, known))}
    for name, kind in critics._TYPES.items():
        lines |= {*_options(f"critic {name}", kind)}
    lines |= {f"key {field.name} = {field.default!r}" for field in dataclasses.fields(schema.ExtraKeys)} | {
        "key extends"
    }
    listed = {
        "entry-point group": ENTRY_POINT_GROUPS.values(),
        "reward": reward_specs.reward_catalogue().names,
        "recipe": loader.shipped_recipes(),
        "fast path": paths.FAST_PATH_NAMES,
        "conformance check": (*CHECKS, *ADVISORIES),
        "outcome field": [field.name for field in dataclasses.fields(PluginSummary)],
    }
    return lines | {f"{kind} {name}" for kind, names in listed.items() for name in names}


def _names() -> Iterator[str]:
    for module in MODULES:
        for name in import_module(module).__all__:
            value, node = getattr(import_module(module), name), definition(module, name)[0]
            yield f"{module}.{name}"
            if isinstance(node, ast.FunctionDef):
                yield from _parameters(f"{module}.{name}", value)
            elif isinstance(node, ast.ClassDef):
                if "__dataclass_fields__" in vars(value) or issubclass(value, tuple):  # not fields that TRL adds
                    yield from _parameters(f"{module}.{name}", value)
                for member, part, _ in public_members(node):
                    yield f"{module}.{name}.{member}"
                    if isinstance(part, ast.FunctionDef) and callable(method := getattr(value, member)):
                        yield from _parameters(f"{module}.{name}.{member}", method)


def _parameters(owner: str, function: Any) -> Iterator[str]:
    """A new optional parameter only adds a line. A new required one changes a line too."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    yield f"{owner} requires ({', '.join(p.name for p in parameters if p.default is p.empty)})"
    for position, p in enumerate(parameters):
        place = f"argument {position + 1}" if p.kind is p.POSITIONAL_OR_KEYWORD else p.kind.description
        yield f"{owner} {place}: {re.sub(' at 0x[0-9a-f]+', '', str(p.replace(annotation=p.empty)))}"


def _options(owner: str, kind: type[BaseModel]) -> Iterator[str]:
    yield f"{owner} requires ({', '.join(name for name, field in kind.model_fields.items() if field.is_required())})"
    for name, field in kind.model_fields.items():
        default = type(field.default).__name__ if isinstance(field.default, BaseModel) else repr(field.default)
        yield f"{owner} {name}" + f" = {default}" * (not field.is_required())
        if get_origin(field.annotation) is Literal:
            yield from (f"{owner} {name} may be {choice}" for choice in get_args(field.annotation))


def _flags() -> Iterator[str]:
    (commands,) = (action for action in cli._parser()._actions if isinstance(action, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        yield f"command {command} requires ({', '.join(action.dest for action in parser._actions if action.required)})"
        for action in (action for action in parser._actions if action.dest != "help"):
            for flag in action.option_strings or [action.dest]:
                yield f"command {command} {flag} = {action.default!r}"
                yield from (f"command {command} {flag} may be {choice}" for choice in action.choices or ())


if __name__ == "__main__":
    lines = surface() | set(SNAPSHOT.read_text(encoding="utf-8").splitlines() if SNAPSHOT.exists() else ())
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(lines)), encoding="utf-8")
