"""Checks plugins against the hook specifications, and lists a hook's implementations in recipe order."""

import inspect
from collections.abc import Mapping, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

import pluggy

from trl_ext.errors import UsageError, unknown
from trl_ext.hookspec import HookSpecs
from trl_ext.plugin import Plugin

HOOKS = tuple(name for name in vars(HookSpecs) if not name.startswith("_"))


def hooks_of(kind: type[Plugin]) -> list[str]:
    """The hooks of a plugin class, in the order of `hookspec`. Every public method must be one."""
    members = {n: inspect.getattr_static(kind, n) for n in dir(kind) if n[0] != "_" and not hasattr(Plugin, n)}
    methods = {n for n, member in members.items() if n in HOOKS or isinstance(member, FunctionType | staticmethod)}
    if strays := sorted(methods - set(HOOKS)):
        raise UsageError(
            f"Plugin class {kind.__name__}: {unknown('hook', strays[0], HOOKS)} "
            "If it is a helper, start its name with an underscore; if it is a newer hook, upgrade trl-ext."
        )
    for hook in sorted(methods):
        if not _fits(members[hook], offered := list(inspect.signature(vars(HookSpecs)[hook]).parameters)):
            given = inspect.signature(members[hook]).parameters if callable(members[hook]) else ["..."]
            raise UsageError(
                f"{kind.__name__}.{hook}({', '.join(given)}) does not fit the hook. It must be a plain method, "
                f"with no arguments but those of {hook}({', '.join(offered)})."
            )
    if ("state_dict" in methods) != ("load_state_dict" in methods):
        raise UsageError(f"Plugin class {kind.__name__} needs both state_dict and load_state_dict, or neither.")
    return [hook for hook in HOOKS if hook in methods]


def _fits(method: object, offered: Sequence[str]) -> bool:
    if not isinstance(method, FunctionType) or inspect.iscoroutinefunction(method):
        return False
    given = list(inspect.signature(method).parameters.values())
    by_name = all(p.name in offered[1:] and p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in given[1:])
    return bool(given) and given[0].name not in offered[1:] and by_name


class _Manager(pluggy.PluginManager):
    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        return {} if name in HOOKS else None  # a hook is known by its name, and needs no marker


class Hooks:
    def __init__(self, plugins: Mapping[str, Plugin]) -> None:
        manager = _Manager("trl_ext")
        manager.add_hookspecs(HookSpecs)
        for name, plugin in plugins.items():
            # A namespace, since pluggy would read every attribute of a model, and takes equal models for one plugin.
            methods = SimpleNamespace(owner=name, **{hook: getattr(plugin, hook) for hook in hooks_of(type(plugin))})
            manager.register(methods, name)
        # pluggy keeps them in order of registration. Its own calls would run them backwards, and could not chain.
        self._impls = {
            hook: {
                impl.plugin_name: (impl.function, tuple(inspect.signature(impl.function).parameters))
                for impl in getattr(manager.hook, hook).get_hookimpls()
            }
            for hook in HOOKS
        }

    def drop(self, plugin: str, hook: str) -> None:
        if self._impls.get(hook, {}).pop(plugin, None) is None:
            raise UsageError(f"Plugin {plugin!r} lists {hook!r} in unused_hooks, but has no such hook.")

    def owners(self, hook: str) -> list[str]:
        return list(self._impls[hook])

    def call(self, plugin: str, hook: str, arguments: Mapping[str, Any]) -> Any:
        """Call one plugin's hook with the arguments that it names."""
        function, names = self._impls[hook][plugin]
        return function(**{name: arguments[name] for name in names})
