"""Explains the arguments that a user of TRL may well give `GRPOTrainer`, but that it cannot take."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from trl_ext.backend.trl_api import TrlGRPOConfig
from trl_ext.errors import UsageError
from trl_ext.pipeline import hooks

_RECIPE_ONLY_KEYS = ("eval_dataset_name", "eval_columns")
_ASYNC_CONFIG = "AsyncGRPOConfig"


def check_trainer_arguments(positional: Sequence[Any], keywords: Mapping[str, Any]) -> None:
    """Refuse a key that only a recipe has, and the config of another trainer, whose settings would be ignored."""
    for key in keywords.keys() & _RECIPE_ONLY_KEYS:
        raise UsageError(f"{key} tells a recipe how to load data. In Python, pass the loaded dataset as eval_dataset.")
    config = keywords.get("args", positional[2] if len(positional) > 2 else None)
    trl_classes = [cls for cls in type(config).__mro__ if cls.__module__.startswith("trl.")]
    if config is None or trl_classes[:1] == [TrlGRPOConfig]:
        return
    names = [cls.__name__ for cls in trl_classes]
    advice = ""
    if _ASYNC_CONFIG in names:
        advice = ", and pass generate_ahead=True to sample while the update runs"
    elif plugin := _find_plugin_for(names):
        advice = f', and pass plugins=["{plugin}"] for that method. `trl-ext plugins {plugin}` lists its options'
    raise UsageError(
        f"args is of the class {type(config).__name__}, which this trainer does not take. Use trl.GRPOConfig{advice}."
    )


def _find_plugin_for(config_names: Sequence[str]) -> str | None:
    """Return the installed plugin that does the work of the trainer that one of these configs belongs to."""
    catalogue = hooks.installed_plugins()
    for name in catalogue.names if config_names else ():
        with suppress(UsageError):  # `trl-ext plugins` reports a broken plugin
            if set(hooks.load_plugin_class(name, catalogue).replaces_configs) & set(config_names):
                return name
    return None
