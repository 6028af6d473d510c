"""Loads plugins, checks their methods against the hook specifications, and calls their hooks.

`resolve_plugins` turns a `plugins:` list into plugin objects, and imports only the plugins that the list names. The
rest of trl-ext calls their hooks through `PluginRegistry.call`.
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
from trl_ext.errors import PluginError, ServerError, UsageError, check_each, describe_option_errors, describe_unknown
from trl_ext.pipeline import hook_results
from trl_ext.utils.imports import EntryPointCatalogue, load_object, referenced_file
from trl_ext.utils.redaction import redact_secrets

T = TypeVar("T")
PluginSpec = str | Mapping[str, Mapping[str, Any] | None] | Plugin
"""An entry of a `plugins:` list: a name, `{name: options}`, or a plugin object."""

HOOKS = tuple(name for name in vars(HookSpecs) if not name.startswith("_"))
"""The names of all the hooks, in the order of their specifications."""
_ORDERING_OPTIONS = ("tryfirst", "trylast", "wrapper", "hookwrapper")
_TRACE_VARIABLE = "TRL_EXT_TRACE"
"""The environment variable that, if set, prints every hook call and its duration."""

_HookCallback = Callable[[str, str], None]
"""A callback that receives the plugin's name and the hook's name on each hook call."""


# Calling hooks


class PluginRegistry:
    """A run's plugins, with the `Run` and the `Needs` of each, by name."""

    def __init__(self, plugins: Mapping[str, Plugin], host: Host) -> None:
        self.plugins, self._host = plugins, host
        self._is_tracing = os.environ.get(_TRACE_VARIABLE, "0") not in ("", "0")
        self.hooks = HookDispatcher(plugins, before=self._before_hook, after=self._after_hook)
        self.runs = {name: Run(name, host) for name in plugins}
        self.needs = dict.fromkeys(plugins, Needs())

    def set_up(self) -> None:
        """Call every plugin's `setup`, and store the `Needs` that it returns."""
        for name in self.plugins_with("setup"):
            self.needs[name] = self.call(name, "setup", hook_results.check_needs)
            for hook in self.needs[name].unused_hooks:
                self.hooks.drop(name, hook)

    def plugins_with(self, hook: str) -> list[str]:
        """Return the names of the plugins that implement `hook`, in order."""
        return self.hooks.plugins_with(hook)

    @property
    def whole_loss_plugins(self) -> list[str]:
        """The plugins whose `objective` replaces the whole policy loss. A valid run has at most one."""
        return [name for name in self.plugins_with("objective") if self.needs[name].all_rows]

    def call(self, name: str, hook: str, check: Callable[[Any], T], **arguments: Any) -> T:
        """Call one plugin's hook, and return its result after passing it through `check`.

        Every rank must call this, and an error on one rank is raised on all. The exceptions are `setup`, `diagnose`,
        `state_dict`, and calls on a micro-batch.

        Args:
            name: The plugin's name.
            hook: The hook's name.
            check: A function that validates and converts the result, such as one from `hook_results`.
            **arguments: The hook's arguments, except for `run`.

        Raises:
            UsageError: If the hook raised one. The plugin's name is added to the message.
            PluginError: If the hook or `check` raised any other exception.
        """
        with self._propagate_errors(hook):
            try:
                # Copy the lists, so that the plugin may edit them in place.
                copied = {key: list(value) if type(value) is list else value for key, value in arguments.items()}
                result = check(self.hooks.call(name, hook, {"run": self.runs[name], **copied}))
                if name not in self._host.metrics.plugins_counting_effects and hook in hook_results.HOOKS_WITH_EFFECTS:
                    self._host.metrics.record(name, hook, "change", hook_results.has_changed(hook, arguments, result))
                return result
            except (PluginError, ServerError):
                raise
            except UsageError as error:
                raise UsageError(f"Plugin {name!r}: {error}") from error
            except Exception as error:
                raise self.plugin_error(name, f"{hook}: {type(error).__name__}: {error}") from error

    def plugin_error(self, name: str, problem: str) -> PluginError:
        """Return the error to raise for a plugin. `problem` is the hook's name, a colon and a description."""
        return PluginError(f"At step {self._host.clock.step}, plugin {name!r} failed in {problem}")

    def _propagate_errors(self, hook: str) -> AbstractContextManager[None]:
        """Return a context that raises any rank's error on every rank, unless the hook runs on only one."""
        runs_on_one_rank = self._host.metrics.on_micro_batch or hook in ("setup", "diagnose", "state_dict")
        return nullcontext() if runs_on_one_rank else self._host.services.propagate_errors()

    def _before_hook(self, name: str, hook: str) -> None:
        """Start timing a hook call."""
        self._host.metrics.start_timer()

    def _after_hook(self, name: str, hook: str) -> None:
        """Charge the call's time to the plugin, and print the call if tracing is on."""
        seconds = self._host.metrics.stop_timer(name)
        if self._is_tracing:
            where = f"rank {self._host.args.process_index}, batch {self._host.clock.batch}"
            print(f"trl-ext: {where}: {name}.{hook} took {1000 * seconds:.2f} ms", file=sys.stderr)


class HookDispatcher:
    """Calls one plugin's hook at a time, through pluggy.

    A normal pluggy call runs every plugin in reverse order, and cannot pass one plugin's result to the next.
    """

    def __init__(self, plugins: Mapping[str, Plugin], before: _HookCallback, after: _HookCallback) -> None:
        manager = pluggy.PluginManager("trl_ext")
        manager.add_hookspecs(HookSpecs)
        registered = {}
        for name, plugin in plugins.items():
            methods = _find_hook_methods(type(plugin))
            implementations = {hook: _wrap_method(hook, getattr(plugin, method)) for hook, method in methods.items()}
            registered[name] = _Implementations(implementations)
            manager.register(registered[name], name)

        self._callers: dict[str, dict[str, pluggy.HookCaller]] = {hook: {} for hook in HOOKS}
        for name, implementation in registered.items():
            others = [other for other in registered.values() if other is not implementation]
            for hook in vars(implementation):
                self._callers[hook][name] = manager.subset_hook_caller(hook, remove_plugins=others)

        manager.add_hookcall_monitoring(
            lambda hook, implementations, _: before(implementations[0].plugin_name, hook),
            lambda _, hook, implementations, __: after(implementations[0].plugin_name, hook),
        )

    def drop(self, plugin: str, hook: str) -> None:
        """Treat the plugin from now on as if it did not implement this hook."""
        if self._callers.get(hook, {}).pop(plugin, None) is None:
            raise UsageError(f"Plugin {plugin!r} lists {hook!r} in unused_hooks, but has no such hook.")

    def plugins_with(self, hook: str) -> list[str]:
        """Return the names of the plugins that implement `hook`, in order."""
        return list(self._callers[hook])

    def call(self, plugin: str, hook: str, arguments: Mapping[str, Any]) -> Any:
        """Call the plugin's hook and return its result. `arguments` must hold all the hook's arguments."""
        results = self._callers[hook][plugin](**arguments)
        return results[0] if results else None  # pluggy omits a result of None


class _Implementations:
    """The object that is registered with pluggy for one plugin.

    The plugin itself is not, because pluggy would read all its attributes, and treat two equal plugins as one.
    """

    def __init__(self, hooks: Mapping[str, Callable[..., Any]]) -> None:
        vars(self).update(hooks)


def _wrap_method(hook: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a plugin's method in a function that has the hook's full signature.

    Without this, pluggy would not pass the method's keyword-only parameters, or those that have defaults.
    """
    wanted = inspect.signature(method).parameters

    @functools.wraps(vars(HookSpecs)[hook], updated=())
    def call(*values: Any) -> Any:
        arguments = dict(zip(_hook_parameters(hook), values, strict=True))
        return method(**{name: arguments[name] for name in wanted})

    return hookimpl(call)


# Loading plugins


def installed_plugins() -> EntryPointCatalogue:
    """Return the catalogue of plugins that installed packages register as entry points."""
    return EntryPointCatalogue("plugin")


def resolve_plugins(specs: Sequence[PluginSpec] | None) -> dict[str, Plugin]:
    """Build the plugins of a `plugins:` list, and return them by name, in the list's order."""
    if not isinstance(specs, list | tuple | None):
        raise UsageError(f"`plugins` must be a list, such as [{redact_secrets(specs)!r}].")
    plugins: dict[str, Plugin] = {}
    catalogue = installed_plugins()
    for name, plugin in check_each(lambda spec: _build_plugin(spec, catalogue), specs or ()):
        if name in plugins:
            raise UsageError(f"Plugin {name!r} is listed twice. Keep one entry, with all of its options.")
        plugins[name] = plugin
    return plugins


def load_plugin_class(name: str, catalogue: EntryPointCatalogue) -> type[Plugin]:
    """Import a plugin class by its installed name or as `file.py:Class`, and check its hooks."""
    loaded = load_object(name) if referenced_file(name) else catalogue.load(name)
    try:
        if not (isinstance(loaded, type) and issubclass(loaded, Plugin)):
            raise UsageError(f"It must be a subclass of trl_ext.Plugin, but is {loaded!r}.")
        implemented_hooks(loaded)
    except UsageError as error:
        raise (
            UsageError(f"{name}: {error}") if referenced_file(name) else catalogue.make_error(name, str(error))
        ) from None
    return loaded


def _build_plugin(spec: object, catalogue: EntryPointCatalogue) -> tuple[str, Plugin]:
    """Return the name and the plugin object for one entry of a `plugins:` list."""
    if isinstance(spec, Plugin):
        target = f"{type(spec).__module__}:{type(spec).__qualname__}"
        entry_point_names = (
            name for name in catalogue.names for point in catalogue.get_entry_points(name) if point.value == target
        )
        return next(entry_point_names, _default_name(type(spec))), spec
    entry = {spec: None} if isinstance(spec, str) else spec
    if isinstance(entry, Mapping) and len(entry) == 1:
        ((name, options),) = entry.items()
        if isinstance(name, str) and isinstance(options, Mapping | None):
            name = catalogue.normalise_name(name)
            plugin_class = load_plugin_class(name, catalogue)
            return _default_name(plugin_class) if referenced_file(name) else name, _instantiate(
                name, plugin_class, options or {}
            )
    raise UsageError(
        f"Cannot read the plugin entry {redact_secrets(spec)!r}. An entry is a name, `name: {{option: value}}` "
        "(in YAML, indent the options further than the name), or an instance of a trl_ext.Plugin subclass."
    )


def _default_name(plugin_class: type[Plugin]) -> str:
    """Return the name of a plugin that has no entry point: its `name` attribute, or its class name in kebab case."""
    return plugin_class.name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", plugin_class.__name__).lower()


def _instantiate(name: str, plugin_class: type[Plugin], options: Mapping[str, Any]) -> Plugin:
    """Instantiate the plugin with these options, and report invalid options as a `UsageError`."""
    try:
        return plugin_class.model_validate(dict(options))
    except ValidationError as error:
        problems = describe_option_errors(error, plugin_class.model_fields)
        raise UsageError("\n".join(f"Plugin {name!r}: {problem}" for problem in problems)) from None


# Checking a plugin class's hooks


def implemented_hooks(plugin_class: type[Plugin]) -> list[str]:
    """Check a plugin class's methods, and return the hooks that it implements, in the order of `HOOKS`."""
    return list(_find_hook_methods(plugin_class))


def _find_hook_methods(plugin_class: type[Plugin]) -> dict[str, str]:
    """Map each hook that the class implements to its method's name. Every public method must be a valid hook."""
    methods: dict[str, str] = {}
    for name in dir(plugin_class):
        if name.startswith("_") or hasattr(Plugin, name):
            continue
        member = inspect.getattr_static(plugin_class, name)
        if name not in HOOKS and not isinstance(member, FunctionType | staticmethod):
            continue
        hook = _check_hook_method(plugin_class, name, member)
        if hook in methods:
            raise UsageError(f"{plugin_class.__name__}.{methods[hook]} and .{name} both implement {hook}. Keep one.")
        if hook is not None:
            methods[hook] = name
    if ("state_dict" in methods) != ("load_state_dict" in methods):
        raise UsageError(f"Plugin class {plugin_class.__name__} needs both state_dict and load_state_dict, or neither.")
    return {hook: methods[hook] for hook in HOOKS if hook in methods}


def _check_hook_method(plugin_class: type[Plugin], name: str, method: object) -> str | None:
    """Check a method, and return the hook that it implements, or None for an optional hook that does not exist."""
    options = getattr(method, "trl_ext_impl", {})  # the options that were given to `hookimpl`
    hook: str = options.get("specname") or name
    if hook not in HOOKS:
        if options.get("optionalhook"):
            return None
        raise UsageError(
            f"Plugin class {plugin_class.__name__}: {describe_unknown('hook', hook, HOOKS)} "
            "If it is a helper, start its name with an underscore; if it is a newer hook, upgrade trl-ext."
        )
    for option in _ORDERING_OPTIONS:
        if options.get(option):
            raise UsageError(
                f"{plugin_class.__name__}.{name} has hookimpl({option}=True), but hooks run in recipe order. "
                "Use Needs.before or Needs.after."
            )
    offered = _hook_parameters(hook)
    if not _matches_signature(method, offered):
        given = inspect.signature(method).parameters if callable(method) else ["..."]
        raise UsageError(
            f"{plugin_class.__name__}.{name}({', '.join(given)}) does not fit the hook. It must be a plain method, "
            f"with no arguments but those of {hook}({', '.join(['self', *offered])})."
        )
    return hook


@functools.cache
def _hook_parameters(hook: str) -> list[str]:
    """Return the names of the hook's parameters, without `self`."""
    return list(inspect.signature(vars(HookSpecs)[hook]).parameters)[1:]


def _matches_signature(method: object, offered: Sequence[str]) -> bool:
    """Return whether `method` is an ordinary method whose parameters, after `self`, are all among `offered`."""
    if not isinstance(method, FunctionType) or inspect.iscoroutinefunction(method):
        return False
    given = list(inspect.signature(method).parameters.values())
    if not given or given[0].name in offered:  # it lacks `self`
        return False
    return all(p.name in offered and p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in given[1:])
