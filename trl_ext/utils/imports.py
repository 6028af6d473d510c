"""Finds what a recipe refers to by name: a Python object, an entry point, or an adapter's base model.

Installed packages publish plugins, reward functions and critics as entry points. An entry point is imported only when
it is asked for.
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

ENTRY_POINT_GROUPS = {"plugin": "trl_ext", "reward function": "trl_ext.rewards", "critic": "trl_ext.critics"}
"""The entry-point group for each kind of object that a package can publish."""


def referenced_file(reference: str) -> str | None:
    """Return the file of a `file.py:name` reference, or None for any other kind of reference."""
    file = reference.rpartition(":")[0]
    return file if file.endswith(".py") else None


def load_object(reference: str) -> Any:
    """Import and return the object named by `file.py:name`, `package.module:name` or `package.module.name`.

    Raises:
        UsageError: If the import fails, or the module has no such name.
    """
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
    """Import a module by name, from the installed packages or the working directory."""
    _make_importable(Path.cwd())  # as `trl grpo` does
    return importlib.import_module(name)


def _load_file(path: Path) -> ModuleType:
    """Import a Python file, once. The file can import its neighbours."""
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
    """Add a folder to `sys.path`."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that a user's folder shadows no installed package


class EntryPointCatalogue:
    """All available objects of one kind, by name.

    Args:
        kind: A key of `ENTRY_POINT_GROUPS`.
        built_in: The objects that trl-ext provides without an entry point.
    """

    def __init__(self, kind: str, built_in: Mapping[str, Any] | None = None) -> None:
        self._kind, self._built_in = kind, built_in or {}
        # Entry points with the same name and target count once, as for a plugin package and its bundled copy.
        self._entry_points: dict[str, dict[str, EntryPoint]] = {}
        for point in entry_points(group=ENTRY_POINT_GROUPS[kind]):
            self._entry_points.setdefault(point.name, {}).setdefault(point.value, point)
        self.names = sorted({*self._entry_points, *self._built_in})

    def normalise_name(self, name: str) -> str:
        """Return the known name that `name` is a variant of, such as `clip-cov` for `Clip_Cov`, or else `name`."""
        normalised = name.strip().lower().replace("_", "-")
        return normalised if name not in self.names and normalised in self.names else name

    def get_entry_points(self, name: str) -> list[EntryPoint]:
        """Return the distinct entry points with this name. More than one is a conflict."""
        return list(self._entry_points.get(name, {}).values())

    def describe_source(self, name: str) -> str:
        """Return the packages that publish this name, in words for a message."""
        return " and by ".join(
            ["trl-ext itself"] * (name in self._built_in) + [*map(_describe_entry_point, self.get_entry_points(name))]
        )

    def load(self, name: str) -> Any:
        """Import and return the object with this name.

        Raises:
            UsageError: If the name is unknown or ambiguous, its package needs another version of trl-ext, or the import
                fails.
        """
        points = self.get_entry_points(name)
        if name not in self.names:
            raise UsageError(describe_unknown(self._kind, name, self.names))
        if len(points) + (name in self._built_in) > 1:
            raise UsageError(
                f"The {self._kind} name {name!r} is claimed by {self.describe_source(name)}. "
                "Uninstall or rename the one that was added last."
            )
        if not points:
            return self._built_in[name]
        if requirement := _find_unmet_core_requirement(points[0]):
            raise self.make_error(
                name, f"it needs {requirement}, and {version('trl-ext')} is installed. Run: pip install '{requirement}'"
            )
        try:
            with redirect_stdout(sys.stderr):  # the command's own output may be JSON
                return points[0].load()
        except (Exception, SystemExit) as error:
            is_core_import = isinstance(error, ImportError) and (error.name or "").partition(".")[0] == "trl_ext"
            fix = "It may need a newer trl-ext: upgrade that" if is_core_import else "Fix or reinstall it"
            raise self.make_error(name, f"it failed to import ({type(error).__name__}: {error}). {fix}.") from error

    def make_error(self, name: str, problem: str) -> UsageError:
        """Return the error which reports that the object with this name is broken, and names its package."""
        return UsageError(f"The {self._kind} {name!r} from {self.describe_source(name)} is broken: {problem}")


def _describe_entry_point(point: EntryPoint) -> str:
    """Return an entry point's package, version and target, in words for a message."""
    return f"{point.dist.name} {point.dist.version} ({point.value})" if point.dist else point.value


def _find_unmet_core_requirement(point: EntryPoint) -> Requirement | None:
    """Return the package's requirement on trl-ext if the installed version does not meet it, or else None.

    pip does not always enforce such a requirement.
    """
    for line in (point.dist.requires if point.dist else None) or ():
        with suppress(InvalidRequirement):
            requirement = Requirement(line)
            applies = canonicalize_name(requirement.name) == "trl-ext" and (
                not requirement.marker or requirement.marker.evaluate()
            )
            if applies and not requirement.specifier.contains(version("trl-ext"), prereleases=True):
                return requirement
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
