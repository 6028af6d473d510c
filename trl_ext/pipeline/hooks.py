"""Checks plugins against the hook specifications, and calls their hooks through pluggy, one plugin at a time.

From the entries of a `plugins:` list to configured plugins. Only the plugins that are named are imported.

A run's plugins: what each needs, and how one of its hooks is called.
"""

import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FunctionType
from typing import Any, TypeVar

import pluggy
from pydantic import ValidationError

from trl_ext.api.hookspec import HookSpecs
from trl_ext.api.host import Host
from trl_ext.api.plugin import Needs, Plugin, hookimpl
from trl_ext.api.run import Run
from trl_ext.errors import PluginError, UsageError, check_each, describe_option_errors, describe_unknown
from trl_ext.pipeline import hook_results
from trl_ext.utils.imports import EntryPointCatalogue, load_object, referenced_file
from trl_ext.utils.redaction import redact_secrets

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


PluginSpec = str | Mapping[str, Mapping[str, Any] | None] | Plugin


def installed_plugins() -> EntryPointCatalogue:
    return EntryPointCatalogue("plugin")


def load_plugin_class(name: str, known: EntryPointCatalogue) -> type[Plugin]:
    """The plugin class that is installed as `name`, or that `file.py:Class` points to, with its hooks checked."""
    loaded = load_object(name) if referenced_file(name) else known.load(name)
    try:
        if not (isinstance(loaded, type) and issubclass(loaded, Plugin)):
            raise UsageError(f"It must be a subclass of trl_ext.Plugin, but is {loaded!r}.")
        implemented_hooks(loaded)
    except UsageError as error:
        raise (
            UsageError(f"{name}: {error}") if referenced_file(name) else known.make_error(name, str(error))
        ) from None
    return loaded


def resolve_plugins(specs: Sequence[PluginSpec] | None) -> dict[str, Plugin]:
    """The plugins by name, in recipe order."""
    if not isinstance(specs, list | tuple | None):
        raise UsageError(f"`plugins` must be a list, such as [{redact_secrets(specs)!r}].")
    plugins: dict[str, Plugin] = {}
    known = installed_plugins()
    for name, plugin in check_each(lambda spec: _build(spec, known), specs or ()):
        if name in plugins:
            raise UsageError(f"Plugin {name!r} is listed twice. Keep one entry, with all of its options.")
        plugins[name] = plugin
    return plugins


def _build(spec: object, known: EntryPointCatalogue) -> tuple[str, Plugin]:
    if isinstance(spec, Plugin):
        target = f"{type(spec).__module__}:{type(spec).__qualname__}"
        published = (name for name in known.names for point in known.get_entry_points(name) if point.value == target)
        return next(published, _own_name(type(spec))), spec
    entry = {spec: None} if isinstance(spec, str) else spec
    if isinstance(entry, Mapping) and len(entry) == 1:
        ((name, options),) = entry.items()
        if isinstance(name, str) and isinstance(options, Mapping | None):
            name = known.normalise_name(name)
            kind = load_plugin_class(name, known)
            return _own_name(kind) if referenced_file(name) else name, _configure(name, kind, options or {})
    raise UsageError(
        f"Cannot read the plugin entry {redact_secrets(spec)!r}. An entry is a name, `name: {{option: value}}` (in YAML, "
        "indent the options further than the name), or an instance of a trl_ext.Plugin subclass."
    )


def _own_name(kind: type[Plugin]) -> str:
    return kind.name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", kind.__name__).lower()


def _configure(name: str, kind: type[Plugin], options: Mapping[str, Any]) -> Plugin:
    try:
        return kind.model_validate(dict(options))
    except ValidationError as error:
        problems = describe_option_errors(error, kind.model_fields)
        raise UsageError("\n".join(f"Plugin {name!r}: {problem}" for problem in problems)) from None


T = TypeVar("T")
TRACE = "TRL_EXT_TRACE"
"""The environment variable that has every call of a hook printed."""


class PluginRegistry:
    def __init__(self, plugins: Mapping[str, Plugin], host: Host) -> None:
        self.plugins, self._host = plugins, host
        self._traces = os.environ.get(TRACE, "0") not in ("", "0")
        self.hooks = HookDispatcher(plugins, before=self._before_hook, after=self._after_hook)
        self.runs = {name: Run(name, host) for name in plugins}
        self.needs = dict.fromkeys(plugins, Needs())

    def set_up(self) -> None:
        """Call every plugin's `setup`."""
        for name in self.plugins_with("setup"):
            self.needs[name] = self.call(name, "setup", hook_results.check_needs)
            for hook in self.needs[name].unused_hooks:
                self.hooks.drop(name, hook)

    def plugins_with(self, hook: str) -> list[str]:
        """The plugins that have this hook, in recipe order."""
        return self.hooks.plugins_with(hook)

    @property
    def whole_loss_plugins(self) -> list[str]:
        """The plugins whose objective takes every row. A run may have one."""
        return [name for name in self.plugins_with("objective") if self.needs[name].all_rows]

    def call(self, name: str, hook: str, check: Callable[[Any], T], **arguments: Any) -> T:
        """Call one plugin's hook, and pass its result through `check`. Where all ranks call it, all get its error."""
        with self._sharing_errors(hook):
            try:
                # The plugin gets lists of its own, which it may edit in place.
                own = {key: list(value) if type(value) is list else value for key, value in arguments.items()}
                result = check(self.hooks.call(name, hook, {"run": self.runs[name], **own}))
                if name not in self._host.metrics.plugins_counting_effects and hook in hook_results.HOOKS_WITH_EFFECTS:
                    self._host.metrics.record(name, hook, "change", hook_results.has_changed(hook, arguments, result))
                return result
            except PluginError:
                raise
            except UsageError as error:
                raise UsageError(f"Plugin {name!r}: {error}") from error
            except Exception as error:
                raise self.plugin_error(name, f"{hook}: {type(error).__name__}: {error}") from error

    def plugin_error(self, name: str, what: str) -> PluginError:
        return PluginError(f"At step {self._host.clock.step}, plugin {name!r} failed in {what}")

    def _sharing_errors(self, hook: str) -> AbstractContextManager[None]:
        runs_on_one_rank = self._host.metrics.on_micro_batch or hook in ("setup", "diagnose", "state_dict")
        return nullcontext() if runs_on_one_rank else self._host.services.propagate_errors()

    def _before_hook(self, name: str, hook: str) -> None:
        self._host.metrics.start_timer()

    def _after_hook(self, name: str, hook: str) -> None:
        seconds = self._host.metrics.stop_timer(name)
        if self._traces:
            where = f"rank {self._host.args.process_index}, batch {self._host.clock.batch}"
            print(f"trl-ext: {where}: {name}.{hook} took {1000 * seconds:.2f} ms", file=sys.stderr)
