"""From the entries of a `plugins:` list to configured plugins. Only the plugins that are named are imported."""

import re
from collections.abc import Mapping, Sequence
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from pydantic import ValidationError

from trl_ext.errors import UsageError, first_fault, unknown
from trl_ext.importing import file_of, load_object
from trl_ext.plugin import Plugin

PluginSpec = str | Mapping[str, Mapping[str, Any] | None] | Plugin


def installed() -> dict[str, list[EntryPoint]]:
    """The entry points under each name. Those with the same target, such as a family and its bundled copy, are one."""
    found: dict[str, dict[str, EntryPoint]] = {}
    for point in entry_points(group="trl_ext"):
        found.setdefault(point.name, {}).setdefault(point.value, point)
    return {name: list(found[name].values()) for name in sorted(found)}


def load(name: str, known: dict[str, list[EntryPoint]] | None = None) -> type[Plugin]:
    """The plugin class that is installed as `name`, or that `file.py:Class` points to. `known` saves a search."""
    loaded = load_object(name) if file_of(name) else _load_installed(name, known or installed())
    if not (isinstance(loaded, type) and issubclass(loaded, Plugin)):
        raise UsageError(f"Plugin {name!r} must be a subclass of trl_ext.Plugin, but is {loaded!r}.")
    return loaded


def _load_installed(name: str, known: dict[str, list[EntryPoint]]) -> object:
    if name not in known:
        raise UsageError(unknown("plugin", name, known))
    sources = [f"{point.dist.name if point.dist else '?'} ({point.value})" for point in known[name]]
    if len(sources) > 1:
        raise UsageError(f"The plugin name {name!r} is claimed by {' and by '.join(sources)}. Uninstall one of them.")
    try:
        return known[name][0].load()
    except Exception as error:
        raise UsageError(
            f"Plugin {name!r} from {sources[0]} failed to import: {type(error).__name__}: {error}. Reinstall it."
        ) from error


def resolve(specs: Sequence[PluginSpec] | None) -> dict[str, Plugin]:
    """The plugins by name, in recipe order."""
    if not isinstance(specs, list | tuple | None):
        raise UsageError(f"`plugins` must be a list, such as [{specs!r}].")
    plugins: dict[str, Plugin] = {}
    for spec in specs or ():
        name, plugin = _build(spec)
        if name in plugins:
            raise UsageError(f"Plugin {name!r} is listed twice. Keep one entry, with all of its options.")
        plugins[name] = plugin
    return plugins


def _build(spec: object) -> tuple[str, Plugin]:
    if isinstance(spec, Plugin):
        return _own_name(type(spec)), spec
    entry = {spec: None} if isinstance(spec, str) else spec
    if isinstance(entry, Mapping) and len(entry) == 1:
        ((name, options),) = entry.items()
        if isinstance(name, str) and isinstance(options, Mapping | None):
            known = {} if file_of(name) else installed()
            name = _as_installed(name, known)
            kind = load(name, known)
            return _own_name(kind) if file_of(name) else name, _configure(name, kind, options or {})
    raise UsageError(
        f"Cannot read the plugin entry {spec!r}. An entry is a name, `name: {{option: value}}` (in YAML, indent the "
        "options further than the name), or an instance of a trl_ext.Plugin subclass."
    )


def _as_installed(name: str, known: Mapping[str, object]) -> str:
    """`Clip_Cov` means `clip-cov`."""
    spelt = name.strip().lower().replace("_", "-")
    return spelt if name not in known and spelt in known else name


def _own_name(kind: type[Plugin]) -> str:
    return kind.name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", kind.__name__).lower()


def _configure(name: str, kind: type[Plugin], options: Mapping[str, Any]) -> Plugin:
    for option in options:
        if option not in kind.model_fields:
            raise UsageError(f"Plugin {name!r}: {unknown('option', option, kind.model_fields)}")
    try:
        return kind(**options)
    except ValidationError as error:
        raise UsageError(f"Plugin {name!r}: {first_fault(error).rstrip('.')}.") from None
