"""From the entries of a `plugins:` list to configured plugins. Only the plugins that are named are imported."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from trl_ext.api.plugin import Plugin
from trl_ext.errors import UsageError, check_each, describe_option_errors
from trl_ext.pipeline.hooks import implemented_hooks
from trl_ext.utils.imports import EntryPointCatalogue
from trl_ext.utils.imports_importing import load_object, referenced_file
from trl_ext.utils.redaction import redact_secrets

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
