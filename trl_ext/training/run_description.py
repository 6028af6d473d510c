"""Describes a run for its `run.json`, and for the experiment trackers."""

import platform
import sys
from collections.abc import Mapping
from dataclasses import MISSING, asdict, fields
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from trl_ext.api.plugin import Plugin
from trl_ext.fast.paths import FAST_PATH_NAMES
from trl_ext.pipeline.hooks import installed_plugins
from trl_ext.runs.folder import to_json_safe
from trl_ext.training.session import Session
from trl_ext.utils.redaction import redact_secrets

_CORE_PACKAGES = ("trl-ext", "trl", "transformers", "accelerate", "peft", "datasets", "torch")
_GENERATED_SETTINGS = ("logging_dir", "local_rank")
"""Settings that transformers fills in by itself for each run."""


def describe_plugins(plugins: Mapping[str, Plugin]) -> dict[str, Any]:
    """Return all the options of each plugin, as JSON and without secrets."""
    options = {name: _replace_objects_with_names(dict(plugin)) for name, plugin in plugins.items()}
    return dict(redact_secrets(to_json_safe(options)))


def name_code(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return how a recipe would name the trainer's reward functions, tools, environments and `rollout_func`.

    A value is None if some of that code cannot be imported by name. That includes whatever the training script defines,
    since importing the script might train again.
    """

    def name(code: Any) -> Any:
        if isinstance(code, Mapping):
            names = dict(zip(code, map(name, code.values()), strict=True))
            return names if all(names.values()) else None
        if isinstance(code, list | tuple):
            return list(map(name, code)) if all(map(name, code)) else None
        module, own_name = sys.modules.get(getattr(code, "__module__", "")), getattr(code, "__name__", "")
        file = getattr(module, "__file__", None)
        if module is None or not file or module.__name__ == "__main__" or getattr(module, own_name, None) is not code:
            return None
        is_installed = module.__name__.startswith("trl_ext.") or Path(file).is_relative_to(sys.prefix)
        return f"{module.__name__}.{own_name}" if is_installed else f"{Path(file).resolve()}:{own_name}"

    keys = ("reward_funcs", "tools", "environment_factory", "rollout_func")
    return {key: name(arguments[key]) for key in keys if arguments.get(key)}


def describe_setup(session: Session, recipe: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the entries of `run.json` that are known before training, with secrets removed."""
    args: Any = session.backend.args
    pipeline, aggregator = session.pipeline, session.aggregator
    plugins = pipeline.registry.plugins if pipeline else {}
    settings = type(args).to_dict(args)  # without what is added for the trackers
    setup = {
        "seed": args.seed,
        "plugins": describe_plugins(plugins),
        "recipe": _drop_credentials(_approximate_recipe(session, args, settings) if recipe is None else recipe),
        "from_python": recipe is None,
        "versions": _collect_versions(tuple(plugins)),
        "processes": args.world_size,
        "settings": settings,
        "columns": sorted(getattr(session.backend.trainer_info.train_dataset, "column_names", None) or ()),
        "traits": {name: needs.traits for name, needs in pipeline.registry.needs.items()} if pipeline else {},
        "chooses_prompts": bool(
            pipeline and (pipeline.plugins_with("select_prompts") or pipeline.plugins_with("filter_prompts"))
        ),
    }
    setup |= {key: redact_secrets(to_json_safe(setup[key])) for key in ("recipe", "settings")}
    rewards = {"rewards": aggregator.weights, "correctness_reward": aggregator.correctness_reward}
    return dict(to_json_safe(setup | rewards))


def describe_progress(session: Session, finished: bool) -> dict[str, Any]:
    """Return the entries of `run.json` that change during training."""
    return {
        "finished": finished,
        "steps": session.backend.loop.max_steps,
        "fast_paths": [name for name in FAST_PATH_NAMES if name in session.forward.paths],
        "outcomes": [asdict(outcome) for outcome in (session.outcomes if finished else session.summarize_plugins())],
    }


def _approximate_recipe(session: Session, args: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Describe a run from Python in the form of a recipe, so that runs can be told apart.

    The result names the model, the reward functions and the plugins, and has the settings that are not the defaults.
    """
    defaults = {field.name: field.default for field in fields(args)}
    changed = {key: value for key, value in settings.items() if defaults.get(key, MISSING) not in (value, MISSING)}
    plugins = []
    for name, plugin in (session.pipeline.registry.plugins if session.pipeline else {}).items():
        options = {key: _replace_objects_with_names(value) for key, value in plugin if key in plugin.model_fields_set}
        plugins.append({name: options} if options else name)
    changed |= {"generate_ahead": True} if session.pipeline and session.pipeline.generate_ahead else {}
    for adapter in list(getattr(session.backend.policy.model, "peft_config", {}).values())[:1]:
        changed |= {"use_peft": True, "lora_r": getattr(adapter, "r", None)}
    return {
        "model_name_or_path": session.backend.policy.model.config.name_or_path,
        "reward_funcs": list(session.aggregator.weights),
        "plugins": plugins,
    } | {key: value for key, value in changed.items() if key not in _GENERATED_SETTINGS}


def _drop_credentials(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Return the recipe without its `env` and its Hub tokens.

    They get no placeholder, since whoever reruns the saved recipe has an environment and a Hub login of their own.
    """
    kept = {key: value for key, value in recipe.items() if key not in ("env", "hub_token", "push_to_hub_token")}
    if init_kwargs := kept.get("model_init_kwargs"):
        kept["model_init_kwargs"] = {key: value for key, value in init_kwargs.items() if key != "token"}
    return kept


def _replace_objects_with_names(value: Any) -> Any:
    """Replace each function or object in a plugin's option with its name, if its text has a memory address.

    The address differs from run to run, which would make equal options look different.
    """
    if isinstance(value, Mapping):
        return {key: _replace_objects_with_names(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_objects_with_names(item) for item in value]
    if isinstance(value, BaseModel):
        return _replace_objects_with_names(dict(value))
    if " at 0x" in str(value) and not isinstance(value, str):
        return getattr(value, "__qualname__", type(value).__qualname__)
    return redact_secrets(value)  # a dataclass's secret fields must be found before it is converted to text


_package_version = cache(version)


@cache
def _collect_versions(plugins: tuple[str, ...]) -> dict[str, str]:
    """Return the versions of Python, of the core packages, and of the packages that provide these plugins."""
    installed = installed_plugins()
    entry_points = [point for name in plugins for point in installed.get_entry_points(name)]
    packages = (*_CORE_PACKAGES, *sorted({point.dist.name for point in entry_points if point.dist}))
    return {"python": platform.python_version()} | {name: _package_version(name) for name in packages}
