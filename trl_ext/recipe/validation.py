"""Checks a recipe's keys, plugins and reward names together, so that one message names every problem."""

from collections.abc import Callable, Mapping
from typing import Any

from trl_ext.api.plugin import Plugin
from trl_ext.errors import check_each
from trl_ext.fast import paths
from trl_ext.pipeline.hooks_discovery import resolve_plugins
from trl_ext.recipe import reward_funcs, schema


def validate_recipe(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Plugin]]:
    """Return the values as their keys' types, and the plugins by name."""
    checks: list[Callable[[], Any]] = [
        lambda: schema.validate_keys(values),
        lambda: resolve_plugins(schema.validate_key("plugins", values)),
        lambda: paths.requested_fast_paths(schema.validate_key("fast", values) or False),
        lambda: reward_funcs.check_reward_names(schema.validate_key("reward_funcs", values)),
    ]
    converted, plugins, *_ = check_each(lambda check: check(), checks)
    return converted, plugins
