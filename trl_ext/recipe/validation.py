"""Checks a recipe's keys, plugins and reward names together, so that one message names every problem."""

from collections.abc import Callable, Mapping
from typing import Any

from trl_ext.engine.discovery import resolve
from trl_ext.errors import check_each
from trl_ext.fast import paths
from trl_ext.plugin import Plugin
from trl_ext.recipe import reward_funcs, schema


def validate(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Plugin]]:
    """Return the values as their keys' types, and the plugins by name."""
    checks: list[Callable[[], Any]] = [
        lambda: schema.validate(values),
        lambda: resolve(schema.value_of("plugins", values)),
        lambda: paths.wanted(schema.value_of("fast", values) or False),
        lambda: reward_funcs.check_names(schema.value_of("reward_funcs", values)),
    ]
    converted, plugins, *_ = check_each(lambda check: check(), checks)
    return converted, plugins
