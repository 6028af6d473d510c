"""What `run.json` says of a run."""

import platform
from collections.abc import Mapping
from dataclasses import MISSING, asdict, fields
from functools import cache
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel

from trl_ext.fast.paths import FAST_PATH_NAMES
from trl_ext.pipeline import hooks_discovery as discovery
from trl_ext.runs.folder import to_json_safe
from trl_ext.training.session import Session
from trl_ext.utils.redaction import redact_secrets

_PACKAGES = ("trl-ext", "trl", "transformers", "accelerate", "peft", "datasets", "torch")
_OF_ONE_RUN = ("logging_dir", "local_rank")
"""Settings that transformers fills in afresh each time."""


def describe_setup(session: Session, recipe: Mapping[str, Any] | None) -> dict[str, Any]:
    """What is known before training. A run from Python has no recipe, and gets a likeness that tells runs apart."""
    args: Any = session.backend.args
    pipeline, scorer = session.pipeline, session.aggregator
    plugins = pipeline.registry.plugins if pipeline else {}
    settings = args.to_dict()
    about = {
        "seed": args.seed,
        "plugins": {name: _named(dict(plugin)) for name, plugin in plugins.items()},
        "recipe": _without_logins(_likeness(session, args, settings) if recipe is None else recipe),
        "from_python": recipe is None,
        "versions": _versions(tuple(plugins)),
        "processes": args.world_size,
        "settings": settings,
        "columns": sorted(getattr(session.backend.trainer_info.train_dataset, "column_names", None) or ()),
        "traits": {name: needs.traits for name, needs in pipeline.registry.needs.items()} if pipeline else {},
        "chooses_prompts": bool(
            pipeline and (pipeline.plugins_with("select_prompts") or pipeline.plugins_with("filter_prompts"))
        ),
    }
    about |= {key: redact_secrets(to_json_safe(about[key])) for key in ("plugins", "recipe", "settings")}
    rewards = {"rewards": scorer.weights, "correctness_reward": scorer.correctness_reward}
    return dict(to_json_safe(about | rewards))


def describe_progress(session: Session, finished: bool) -> dict[str, Any]:
    return {
        "finished": finished,
        "steps": session.backend.loop.max_steps,
        "fast_paths": [name for name in FAST_PATH_NAMES if name in session.forward.paths],
        "outcomes": [asdict(outcome) for outcome in (session.outcomes if finished else session.outcomes_so_far())],
    }


def _without_logins(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """With no mark in their place: whoever uses the saved recipe has an environment and a Hub login of their own."""
    kept = {key: value for key, value in recipe.items() if key not in ("env", "hub_token", "push_to_hub_token")}
    if loading := kept.get("model_init_kwargs"):
        kept["model_init_kwargs"] = {key: value for key, value in loading.items() if key != "token"}
    return kept


def _likeness(session: Session, args: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The model, the rewards and the plugins by name, and the settings that are not the defaults."""
    defaults = {field.name: field.default for field in fields(args)}
    changed = {key: value for key, value in settings.items() if defaults.get(key, MISSING) not in (value, MISSING)}
    plugins = []
    for name, plugin in (session.pipeline.registry.plugins if session.pipeline else {}).items():
        options = {option: _named(value) for option, value in plugin if option in plugin.model_fields_set}
        plugins.append({name: options} if options else name)
    return {
        "model_name_or_path": session.backend.policy.model.config.name_or_path,
        "reward_funcs": list(session.aggregator.weights),
        "plugins": plugins,
    } | {key: value for key, value in changed.items() if key not in _OF_ONE_RUN}


def _named(value: Any) -> Any:
    """An option, with each function or other object as its name. What those print differs from run to run."""
    if isinstance(value, Mapping):
        return {key: _named(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_named(item) for item in value]
    if isinstance(value, BaseModel):
        return _named(dict(value))
    if " at 0x" in str(value) and not isinstance(value, str):
        return getattr(value, "__qualname__", type(value).__qualname__)
    return redact_secrets(value)  # a dataclass, before it becomes text


@cache
def _versions(plugins: tuple[str, ...]) -> dict[str, str]:
    installed = discovery.installed_plugins()
    homes = sorted({point.dist.name for name in plugins for point in installed.get_entry_points(name) if point.dist})
    return {"python": platform.python_version()} | {name: _version(name) for name in (*_PACKAGES, *homes)}


_version = cache(version)
