"""A recipe's YAML, its `extends` chain and the command line's overrides, as one dict."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from trl_ext.errors import UsageError, describe_unknown
from trl_ext.recipe.parsing import CommandLineText, parse_override, parse_yaml, read_text
from trl_ext.runs.folder import RUN_FILE, RunFolder
from trl_ext.utils.imports import referenced_file

FORMAT_LOADERS = ("csv", "json", "parquet")
"""As the `path` of a mixture's entry, these name the format of its `data_files`."""
AGENT_KEYS = ("tools", "environment_factory", "rollout_func")
"""These name code, as `reward_funcs` does."""

_PATH_KEYS = (
    "dataset_name",
    "eval_dataset_name",
    "model_name_or_path",
    "reward_model_name_or_path",
    "config_file",
    "deepspeed",
    "fsdp_config",
)
_MODEL_CONFIG_FILES = ("config.json", "adapter_config.json")
_MAX_RECIPE_BYTES, _MAX_EXTENDS_DEPTH = 2**18, 32


def format_one_line(value: Any) -> str:
    """As it would be typed, to name it by."""
    if isinstance(value, dict):
        return ", ".join(
            f"{k}: {{{format_one_line(v)}}}" if isinstance(v, dict) else f"{k}: {v}" for k, v in value.items()
        )
    return " + ".join(map(format_one_line, value)) if isinstance(value, list) else str(value)


def shipped_recipes_folder() -> Path:
    """Return the folder of the recipes that come with trl-ext, in an installed wheel or in a checkout."""
    package = Path(__file__).parent.parent
    return package / "_recipes" if (package / "_recipes").is_dir() else package.parent / "recipes"


def shipped_recipes() -> dict[str, Path]:
    """Return the path of each shipped recipe, by name. A test checks that no two folders hold the same name."""
    root = shipped_recipes_folder()
    paths = [path for folder in ("examples", "methods", "paper") for path in (root / folder).glob("*.yaml")]
    return {path.stem: path for path in sorted(paths, key=lambda path: path.name)}


def read_recipe(name: str, flags: Sequence[str] = ()) -> dict[str, Any]:
    """A key in a later file, or on the command line, replaces the earlier value whole."""
    return _read_with_bases(_find_recipe(name, Path()), ()) | _parse_overrides(flags)


def read_recipe_for_model(model: str, recipe: str | None, flags: Sequence[str]) -> dict[str, Any]:
    """The settings to sample `model` with. A run folder, or a checkpoint in one, brings its own recipe."""
    path = Path(model).expanduser()
    homes = [home for home in (path, path.resolve().parent) if path.is_dir() and _has_recipe(home)]
    if homes[:1] == [path] and not RunFolder(path).metadata["finished"]:
        raise UsageError(f"The run in {path} has not finished, so it has no final model. Name one of its checkpoints.")
    values = read_recipe(recipe) if recipe else RunFolder(homes[0]).metadata["recipe"] if homes else {}
    values = values | {"model_name_or_path": str(path) if path.is_dir() else model} | _parse_overrides(flags)
    has_rewards = values.keys() & {"reward_funcs", "reward_model_name_or_path", "environment_factory"}
    if not recipe and not homes and not has_rewards:
        raise UsageError(
            f"{model} is not a run folder with a recipe. For a bare model or a run from Python, give --recipe, or the "
            "data and reward_funcs."
        )
    return values


def read_recipe_for_comparison(name: str, flags: Sequence[str]) -> dict[str, Any]:
    """A recipe, or that of a run folder, which then holds the comparison too."""
    path = Path(name).expanduser()
    if not (path / RUN_FILE).is_file():
        return read_recipe(name, flags)
    if not _has_recipe(path):
        raise UsageError(f"The run in {path} was made from Python, so it has no recipe. Write one, and name that.")
    again = {"output_dir": str(path), "resume_from_checkpoint": None}
    return dict(RunFolder(path).metadata["recipe"]) | again | _parse_overrides(flags)


def with_setting(values: Mapping[str, Any], setting: str) -> dict[str, Any]:
    """`setting` is `key=value`."""
    return dict(values) | _parse_overrides([f"--{setting}"])


def _has_recipe(home: Path) -> bool:
    return (home / RUN_FILE).is_file() and not RunFolder(home).metadata.get("from_python")


def write_recipe_as_arguments(values: Mapping[str, Any], path: Path) -> list[str]:
    """Write a recipe, and return the command-line arguments that `read_recipe` turns into these values again."""
    words = {key: value if isinstance(value, list) else [value] for key, value in values.items()}
    flags = {key: given for key, given in words.items() if given and isinstance(given[0], CommandLineText)}
    stored = {key: value for key, value in values.items() if key not in flags}
    path.write_text(yaml.safe_dump(stored, default_style='"', sort_keys=False), encoding="utf-8")
    return [str(path), *(word for key, given in flags.items() for word in (f"--{key}={given[0]}", *given[1:]))]


def resolve_paths(values: Mapping[Any, Any], folder: Path) -> dict[str, Any]:
    """With each path that exists under `folder` made absolute."""
    return {str(key): _resolve_value(key, value, folder) for key, value in values.items()}


def apply_env(values: Mapping[str, Any]) -> None:
    """Set the recipe's `env`. Libraries read their variables on import, so this comes first."""
    env = parse_override(values.get("env"), "env")
    if isinstance(env, dict):  # anything else is refused with the other keys
        os.environ.update({str(name): str(value) for name, value in env.items()})


def _find_recipe(name: str, folder: Path, avoid: Path | None = None) -> Path:
    path = folder / Path(name).expanduser()
    if path.is_file() and not (path.resolve() == avoid and Path(name).stem in shipped_recipes()):
        return path
    if found := shipped_recipes().get(name.removesuffix(".yaml")):
        return found
    raise UsageError(f"There is no file {path}. " + describe_unknown("shipped recipe", name, shipped_recipes()))


def _read_with_bases(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in children:
        loop = " -> ".join(file.name for file in (*children, path))
        raise UsageError(f"The recipes extend each other in a loop: {loop}. Remove one `extends`.")
    if len(children) > _MAX_EXTENDS_DEPTH:
        raise UsageError(
            f"{children[0]} starts a chain of over {_MAX_EXTENDS_DEPTH} `extends`. Merge some of the recipes."
        )
    if path.stat().st_size > _MAX_RECIPE_BYTES:
        raise UsageError(
            f"{path} is over {_MAX_RECIPE_BYTES // 1024} KiB, too large for a recipe. Is it the data file?"
        )
    values = parse_yaml(read_text(path), str(path))
    if not isinstance(values, dict):
        raise UsageError(f"{path} must hold `key: value` lines.")
    values = resolve_paths(values, path.parent)
    base = values.pop("extends", None)
    if base is None:
        return values
    if not isinstance(base, str):
        raise UsageError(f"{path}: `extends` takes one path, or the name of one shipped recipe.")
    return _read_with_bases(_find_recipe(base, path.parent, path.resolve()), (*children, path.resolve())) | values


def _resolve_value(key: object, value: Any, folder: Path) -> Any:
    """Paths are relative to the recipe that holds them, if they exist there, and else to the working directory."""
    if key in ("plugins", "reward_funcs"):
        if isinstance(value, list):
            return [_resolve_value(key, item, folder) if not isinstance(item, list) else item for item in value]
        if isinstance(value, dict) and key == "reward_funcs":
            return {
                _resolve_value(key, name, folder): _resolve_reward_arguments(item, folder)
                for name, item in value.items()
            }
        if isinstance(value, dict):
            return {
                _resolve_value(key, name, folder): _resolve_model_options(_resolve_value(key, item, folder), folder)
                for name, item in value.items()
            }
        if isinstance(value, str) and (file := referenced_file(value)):
            return f"{_make_absolute([folder], file)}{value.removeprefix(file)}"
    elif key in AGENT_KEYS:
        if isinstance(value, dict):  # its keys are values of a column
            return {name: _resolve_value("reward_funcs", item, folder) for name, item in value.items()}
        return _resolve_value("reward_funcs", value, folder)
    elif key == "datasets" and isinstance(value, list):
        return [_resolve_mixture_entry(entry, folder) if isinstance(entry, dict) else entry for entry in value]
    elif key in _PATH_KEYS and isinstance(value, str):
        return _make_absolute([folder], value)
    return value


def _resolve_model_options(options: Any, folder: Path) -> Any:
    """A plugin's options, with each that names a model under `folder` made absolute. A server's `model` is no path."""
    if not isinstance(options, dict) or "base_url" in options:
        return options
    return {
        name: _make_absolute([folder], value) if names_a_model(value, folder) else value
        for name, value in options.items()
    }


def _resolve_reward_arguments(arguments: Any, folder: Path) -> Any:
    """A reward's arguments, with each text that names code, a file or a model under `folder` made absolute."""
    if isinstance(arguments, list):
        return [_resolve_reward_arguments(item, folder) for item in arguments]
    if isinstance(arguments, dict):
        return _resolve_model_options(
            {name: _resolve_reward_arguments(item, folder) for name, item in arguments.items()}, folder
        )
    if names_a_file(arguments, folder):
        return os.path.abspath(folder / os.path.expanduser(arguments))  # a link's target may lack the suffix
    return _resolve_value("reward_funcs", arguments, folder)


def names_a_file(name: Any, folder: Path) -> bool:
    """Whether `name`, read from `folder`, is a file with a suffix. A plain word may match a file by chance."""
    if not isinstance(name, str) or not re.search(r"\w\.\w+$", name):
        return False
    return os.path.isfile(folder / os.path.expanduser(name))


def names_a_model(name: Any, folder: Path) -> bool:
    """Whether `name`, read from `folder`, is the folder of a model or of an adapter."""
    if not isinstance(name, str) or not name:
        return False
    return any(os.path.isfile(folder / os.path.expanduser(name) / file) for file in _MODEL_CONFIG_FILES)


def _resolve_mixture_entry(entry: dict[str, Any], folder: Path) -> dict[str, Any]:
    """An entry of a mixture. The working directory comes first, since TRL looks only there."""
    key = "path"
    if entry.get("path") in FORMAT_LOADERS:
        key = "data_dir" if entry.get("data_dir") else "data_files"
    return entry | {key: _make_absolute([Path(), folder], entry[key])} if key in entry else entry


def _make_absolute(folders: Sequence[Path], value: Any) -> Any:
    """With each path or pattern made absolute, under the first folder that has it."""
    if isinstance(value, list):
        return [_make_absolute(folders, item) for item in value]
    if isinstance(value, dict):  # files by split
        return {split: _make_absolute(folders, item) for split, item in value.items()}
    if not isinstance(value, str) or not value:
        return value
    name = os.path.expanduser(value)
    for folder in folders:
        if os.path.exists(folder / name):
            return str((folder / name).resolve())
        if glob.has_magic(name) and glob.glob(name, root_dir=folder, recursive=True):
            return os.path.join(glob.escape(str(folder.resolve())), name)
    return value


def _parse_overrides(flags: Sequence[str]) -> dict[str, Any]:
    """`--key value`, `--key=value`, `--key one two` for a list, and `--key` alone for true."""
    words: dict[str, list[str]] = {}
    key = None
    for flag in flags:
        if flag.startswith("--"):
            name, has_value, value = flag[2:].partition("=")
            key = name.replace("-", "_")
            if key in words:
                raise UsageError(f"--{key} is given twice. Keep one.")
            words[key] = [value] if has_value else []
        elif key is None:
            raise UsageError(f"Cannot read {flag!r}. After the recipe, write overrides as --key value.")
        else:
            words[key].append(flag)
    return {
        key: [*map(CommandLineText, given)] if len(given) > 1 else CommandLineText(given[0]) if given else True
        for key, given in words.items()
    }
