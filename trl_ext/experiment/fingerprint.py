"""A digest of all that decides a run's result, so that a kept run is never taken for a changed experiment."""

import glob
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trl_ext.recipe.loader import AGENT_KEYS, names_a_file, names_a_model
from trl_ext.recipe.parsing import parse_override
from trl_ext.runs.folder_arms import INCIDENTAL_KEYS
from trl_ext.utils.imports import ENTRY_POINT_GROUPS, EntryPointCatalogue
from trl_ext.utils.imports_importing import referenced_file

_WITHOUT_EFFECT_ON_RUNS = ("_bundled", "cli", "report", "testing")
"""Folders of the package that are not hashed. A bundled plugin is hashed only if the recipe names it."""
_LIBRARIES = ("accelerate", "bitsandbytes", "math-verify", "peft", "torch", "transformers", "trl", "vllm")
_SOURCE_KEYS = ("dataset_name", "eval_dataset_name", "datasets", "model_name_or_path", "reward_model_name_or_path")
_OUTPUT_SUFFIXES = (".progress.jsonl", ".partial", ".html")
_LARGE_FILE_BYTES = 64 << 20


def compute_fingerprint(values: Mapping[str, Any]) -> str:
    """Covers the recipe, the local data, model and code that it names, and the libraries. Not a hub's files."""
    settings = {key: value for key, value in values.items() if key not in INCIDENTAL_KEYS}
    facts = [settings, sorted(f"{d.name} {d.version}" for n in _LIBRARIES for d in distributions(name=n))]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode())
    for path in _input_files(values):
        stat = path.stat()
        digest.update(
            path.read_bytes() if stat.st_size < _LARGE_FILE_BYTES else f"{stat.st_size} {stat.st_mtime_ns}".encode()
        )
    return digest.hexdigest()[:10]


def _input_files(values: Mapping[str, Any]) -> Iterator[Path]:
    package = Path(__file__).parents[1]
    yield from (
        path
        for path in sorted(package.rglob("*.py"))
        if path.relative_to(package).parts[0] not in _WITHOUT_EFFECT_ON_RUNS
    )
    for name in _iter_strings([values.get(key) for key in _SOURCE_KEYS]):
        yield from _local_files(name)
    catalogues = [EntryPointCatalogue(kind) for kind in ENTRY_POINT_GROUPS]
    rewards = parse_override(values.get("reward_funcs"), "reward_funcs")
    yield from (
        Path(text).expanduser() for text in _iter_strings(rewards) if names_a_file(text, Path())
    )  # in their arguments
    for name in _iter_strings([values.get("plugins"), rewards, *(values.get(key) for key in AGENT_KEYS)]):
        if (file := referenced_file(name)) and os.path.isfile(file):
            yield Path(file)
        elif os.path.isabs(name) and names_a_model(name, Path()):  # a plugin's teacher, or a reward's judge
            yield from _local_files(name)
        elif found := [point for known in catalogues for point in known.get_entry_points(known.normalise_name(name))]:
            yield from _package_files(find_spec(found[0].module.partition(".")[0]))
        elif path := re.match(r"(\w+)[.:]", name):  # of a module in the working directory
            yield from _package_files(PathFinder.find_spec(path[1], [os.getcwd()]))


def _local_files(name: str) -> Iterator[Path]:
    """The files that a path or a pattern stands for, with those of an adapter's base model."""
    path = os.path.expanduser(name)
    matches = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))
    for match in matches:
        if os.path.isfile(match):
            yield Path(match)
        for parent, children, files in os.walk(match):
            children[:] = sorted(c for c in children if not c.startswith((".", "checkpoint-")) and c != "compare")
            yield from (Path(parent, file) for file in sorted(files) if _is_input(file))
        with suppress(OSError, ValueError, KeyError):
            yield from _local_files(
                json.loads(Path(match, "adapter_config.json").read_bytes())["base_model_name_or_path"]
            )


def _is_input(file: str) -> bool:
    is_cache = file.startswith("cache-") and file.endswith(".arrow")  # `datasets` leaves these beside saved data
    return not is_cache and not file.endswith(_OUTPUT_SUFFIXES)


def _package_files(spec: Any) -> list[Path]:
    if spec is None:
        return []
    folders = spec.submodule_search_locations
    return sorted(file for folder in folders for file in Path(folder).rglob("*.py")) if folders else [Path(spec.origin)]


def _iter_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value if isinstance(value, list) else (*value, *value.values()):
            yield from _iter_strings(item)
