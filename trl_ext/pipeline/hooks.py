"""Checks plugins against the hook specifications, and calls their hooks through pluggy, one plugin at a time."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

import pluggy

from trl_ext.api.hookspec import HookSpecs
from trl_ext.api.plugin import Plugin, hookimpl
from trl_ext.errors import UsageError, describe_unknown

HOOKS = tuple(name for name in vars(HookSpecs) if not name.startswith("_"))
_ORDERING_OPTIONS = ("tryfirst", "trylast", "wrapper", "hookwrapper")

Monitor = Callable[[str, str], None]
"""Is told of a call: the plugin's name, and the hook's."""


def implemented_hooks(kind: type[Plugin]) -> list[str]:
    """The hooks of a plugin class, in the order of `hookspec`."""
    return list(_methods_of(kind))


def _methods_of(kind: type[Plugin]) -> dict[str, str]:
    """The name of the class's method for each of its hooks. Every public method must be a hook."""
    methods: dict[str, str] = {}
    for name in dir(kind):
        if name.startswith("_") or hasattr(Plugin, name):
            continue
        member = inspect.getattr_static(kind, name)
        if name not in HOOKS and not isinstance(member, FunctionType | staticmethod):
            continue
        hook = _hook_of(kind, name, member)
        if hook in methods:
            raise UsageError(f"{kind.__name__}.{methods[hook]} and .{name} both implement {hook}. Keep one.")
        if hook is not None:
            methods[hook] = name
    if ("state_dict" in methods) != ("load_state_dict" in methods):
        raise UsageError(f"Plugin class {kind.__name__} needs both state_dict and load_state_dict, or neither.")
    return {hook: methods[hook] for hook in HOOKS if hook in methods}


def _hook_of(kind: type[Plugin], name: str, method: object) -> str | None:
    """The hook that a method implements. None for an optional hook that this release lacks."""
    options = getattr(method, "trl_ext_impl", {})  # what `hookimpl` has noted
    hook: str = options.get("specname") or name
    if hook not in HOOKS:
        if options.get("optionalhook"):
            return None
        raise UsageError(
            f"Plugin class {kind.__name__}: {describe_unknown('hook', hook, HOOKS)} "
            "If it is a helper, start its name with an underscore; if it is a newer hook, upgrade trl-ext."
        )
    for option in _ORDERING_OPTIONS:
        if options.get(option):
            raise UsageError(
                f"{kind.__name__}.{name} has hookimpl({option}=True), but hooks run in recipe order. "
                "Use Needs.before or Needs.after."
            )
    offered = _parameters(hook)
    if not _fits(method, offered):
        given = inspect.signature(method).parameters if callable(method) else ["..."]
        raise UsageError(
            f"{kind.__name__}.{name}({', '.join(given)}) does not fit the hook. It must be a plain method, "
            f"with no arguments but those of {hook}({', '.join(['self', *offered])})."
        )
    return hook


@functools.cache
def _parameters(hook: str) -> list[str]:
    """The hook's arguments, without `self`."""
    return list(inspect.signature(vars(HookSpecs)[hook]).parameters)[1:]


def _fits(method: object, offered: Sequence[str]) -> bool:
    if not isinstance(method, FunctionType) or inspect.iscoroutinefunction(method):
        return False
    given = list(inspect.signature(method).parameters.values())
    if not given or given[0].name in offered:  # it lacks `self`
        return False
    return all(p.name in offered and p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in given[1:])


def _implementation(hook: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """The method with the hook's whole signature. pluggy would withhold keyword-only arguments and optional ones."""
    wanted = inspect.signature(method).parameters

    @functools.wraps(vars(HookSpecs)[hook], updated=())
    def call(*values: Any) -> Any:
        arguments = dict(zip(_parameters(hook), values, strict=True))
        return method(**{name: arguments[name] for name in wanted})

    return hookimpl(call)


class _Implementations:
    """One plugin's hooks, for pluggy. It would read every attribute of a model, and take equal ones for the same."""

    def __init__(self, hooks: Mapping[str, Callable[..., Any]]) -> None:
        vars(self).update(hooks)


class HookDispatcher:
    """Calls one plugin's hook at a time. pluggy's own calls run every plugin, last first, and cannot chain."""

    def __init__(self, plugins: Mapping[str, Plugin], before: Monitor, after: Monitor) -> None:
        manager = pluggy.PluginManager("trl_ext")
        manager.add_hookspecs(HookSpecs)
        registered = {}
        for name, plugin in plugins.items():
            methods = _methods_of(type(plugin))
            implementations = {hook: _implementation(hook, getattr(plugin, method)) for hook, method in methods.items()}
            registered[name] = _Implementations(implementations)
            manager.register(registered[name], name)

        self._callers: dict[str, dict[str, pluggy.HookCaller]] = {hook: {} for hook in HOOKS}
        for name, own in registered.items():
            others = [other for other in registered.values() if other is not own]
            for hook in vars(own):
                self._callers[hook][name] = manager.subset_hook_caller(hook, remove_plugins=others)

        manager.add_hookcall_monitoring(
            lambda hook, implementations, _: before(implementations[0].plugin_name, hook),
            lambda _, hook, implementations, __: after(implementations[0].plugin_name, hook),
        )

    def drop(self, plugin: str, hook: str) -> None:
        """Act from now on as if the plugin did not have this hook."""
        if self._callers.get(hook, {}).pop(plugin, None) is None:
            raise UsageError(f"Plugin {plugin!r} lists {hook!r} in unused_hooks, but has no such hook.")

    def plugins_with(self, hook: str) -> list[str]:
        """The plugins that have this hook, in recipe order."""
        return list(self._callers[hook])

    def call(self, plugin: str, hook: str, arguments: Mapping[str, Any]) -> Any:
        results = self._callers[hook][plugin](**arguments)
        return results[0] if results else None  # pluggy leaves a result of None out
