"""Checks plugins against the hook specifications, and lists a hook's implementations in recipe order."""

import inspect
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import pluggy

from trl_ext.errors import UsageError, unknown
from trl_ext.hookspec import HookSpecs
from trl_ext.plugin import Plugin

HOOKS = tuple(name for name in vars(HookSpecs) if not name.startswith("_"))
_ONE_OWNER = ("select_prompts",)


def hooks_of(kind: type[Plugin]) -> list[str]:
    """The hooks of a plugin class, in the order of `hookspec`. Every public method must be one."""
    methods = {n for n, _ in inspect.getmembers(kind, inspect.isfunction) if n[0] != "_" and not hasattr(Plugin, n)}
    if strays := sorted(methods - set(HOOKS)):
        raise UsageError(
            f"Plugin class {kind.__name__}: {unknown('hook', strays[0], HOOKS)} "
            "If it is a helper, start its name with an underscore."
        )
    if ("state_dict" in methods) != ("load_state_dict" in methods):
        raise UsageError(f"Plugin class {kind.__name__} needs both state_dict and load_state_dict, or neither.")
    return [hook for hook in HOOKS if hook in methods]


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
            try:
                manager.register(methods, name)
            except pluggy.PluginValidationError as error:
                raise UsageError(" ".join(str(error).split())) from None
        # pluggy keeps them in order of registration. Its own calls would run them backwards, and could not chain.
        self._impls = {
            hook: {impl.plugin_name: impl for impl in getattr(manager.hook, hook).get_hookimpls()} for hook in HOOKS
        }
        for hook in _ONE_OWNER:
            if len(owners := self.owners(hook)) > 1:
                raise UsageError(
                    f"Plugins {owners[0]!r} and {owners[1]!r} clash: only one plugin can own {hook}. Remove one."
                )

    def owners(self, hook: str) -> list[str]:
        return list(self._impls[hook])

    def call(self, plugin: str, hook: str, arguments: Mapping[str, Any]) -> Any:
        """Call one plugin's hook with the arguments that it names."""
        impl = self._impls[hook][plugin]
        return impl.function(**{n: arguments[n] for n in (*impl.argnames, *impl.kwargnames) if n in arguments})
