"""Load an object that a recipe names as `file.py:name` or `package.module.name`."""

import importlib
import importlib.util
import sys
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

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
