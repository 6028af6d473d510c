"""Load an object that a recipe names as `file.py:name` or `package.module.name`.

What installed distributions publish by entry point: plugins, rewards and critics. Only what is named is imported.
"""

import importlib
import importlib.util
import json
import sys
import zlib
from collections.abc import Mapping
from contextlib import redirect_stdout, suppress
from importlib.metadata import EntryPoint, entry_points, version
from pathlib import Path
from types import ModuleType
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from trl_ext.errors import UsageError, describe_unknown


def referenced_file(reference: str) -> str | None:
    """The file in a `file.py:name` reference, or None for any other kind."""
    file = reference.rpartition(":")[0]
    return file if file.endswith(".py") else None


def load_object(reference: str) -> Any:
    source, _, name = reference.rpartition(":" if ":" in reference else ".")
    try:
        module = _load_file(Path(source).resolve()) if referenced_file(reference) else _load_module(source)
    except (Exception, SystemExit) as error:
        raise UsageError(f"Cannot import {source!r} for {reference!r}: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        raise UsageError(
            f"{source}: " + describe_unknown("name", name, (n for n in vars(module) if not n.startswith("_")))
        )
    return getattr(module, name)


def _load_module(name: str) -> ModuleType:
    _make_importable(Path.cwd())  # as `trl grpo` does
    return importlib.import_module(name)


def _load_file(path: Path) -> ModuleType:
    name = f"{path.stem}_{zlib.crc32(bytes(path)):08x}"  # two files may share a stem
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        _make_importable(path.parent)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that a user's folder shadows no installed package


ENTRY_POINT_GROUPS = {"plugin": "trl_ext", "reward function": "trl_ext.rewards", "critic": "trl_ext.critics"}


class EntryPointCatalogue:
    """The things of one kind, by name. `built_in` holds those that need no entry point."""

    def __init__(self, kind: str, built_in: Mapping[str, Any] | None = None) -> None:
        self._kind, self._built_in = kind, built_in or {}
        # Entry points with one name and one target, such as a family's and its bundled copy's, are one.
        self._points: dict[str, dict[str, EntryPoint]] = {}
        for point in entry_points(group=ENTRY_POINT_GROUPS[kind]):
            self._points.setdefault(point.name, {}).setdefault(point.value, point)
        self.names = sorted({*self._points, *self._built_in})

    def normalise_name(self, name: str) -> str:
        """`Clip_Cov` means `clip-cov`."""
        plain = name.strip().lower().replace("_", "-")
        return plain if name not in self.names and plain in self.names else name

    def get_entry_points(self, name: str) -> list[EntryPoint]:
        return list(self._points.get(name, {}).values())

    def describe_source(self, name: str) -> str:
        """Who publishes it, for messages."""
        return " and by ".join(
            ["trl-ext itself"] * (name in self._built_in) + [*map(_described, self.get_entry_points(name))]
        )

    def load(self, name: str) -> Any:
        points = self.get_entry_points(name)
        if name not in self.names:
            raise UsageError(describe_unknown(self._kind, name, self.names))
        if len(points) + (name in self._built_in) > 1:
            raise UsageError(
                f"The {self._kind} name {name!r} is claimed by {self.describe_source(name)}. Uninstall or rename the newcomer."
            )
        if not points:
            return self._built_in[name]
        if wanted := _other_core(points[0]):
            raise self.make_error(
                name, f"it needs {wanted}, and {version('trl-ext')} is installed. Run: pip install '{wanted}'"
            )
        try:
            with redirect_stdout(sys.stderr):  # ours may be JSON
                return points[0].load()
        except (Exception, SystemExit) as error:
            ours = isinstance(error, ImportError) and (error.name or "").partition(".")[0] == "trl_ext"
            cure = "It may need a newer trl-ext: upgrade that" if ours else "Mend or reinstall it"
            raise self.make_error(name, f"it failed to import ({type(error).__name__}: {error}). {cure}.") from error

    def make_error(self, name: str, what: str) -> UsageError:
        return UsageError(f"The {self._kind} {name!r} from {self.describe_source(name)} is broken: {what}")


def _described(point: EntryPoint) -> str:
    return f"{point.dist.name} {point.dist.version} ({point.value})" if point.dist else point.value


def _other_core(point: EntryPoint) -> Requirement | None:
    """The distribution's requirement on trl-ext, if this one does not meet it. pip does not always enforce that."""
    for line in (point.dist.requires if point.dist else None) or ():
        with suppress(InvalidRequirement):
            wanted = Requirement(line)
            applies = canonicalize_name(wanted.name) == "trl-ext" and (not wanted.marker or wanted.marker.evaluate())
            if applies and not wanted.specifier.contains(version("trl-ext"), prereleases=True):
                return wanted
    return None


def find_adapter_base(name: str, search_hub: bool = False) -> str | None:
    """Return the base model of the PEFT adapter `name`, or None if `name` is not an adapter.

    Args:
        name: A local folder, or with `search_hub` also a hub id.
        search_hub: Whether to ask the hub about a name that is not a local folder.

    Raises:
        UsageError: If the adapter's configuration does not name its base model.
    """
    path = Path(name, "adapter_config.json")
    if search_hub:
        from transformers.utils import find_adapter_config_file  # slow to import

        path = Path(find_adapter_config_file(name) or path)
    if not path.is_file():
        return None
    try:
        return str(json.loads(path.read_text(encoding="utf-8"))["base_model_name_or_path"])
    except (ValueError, KeyError):
        raise UsageError(f"{path} does not name its base_model_name_or_path. Restore the file.") from None
