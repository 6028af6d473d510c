"""The table that ends a run."""

from collections.abc import Sequence

from trl_ext.api.host import PluginSummary
from trl_ext.utils.text import print_table


def print_plugin_summary(outcomes: Sequence[PluginSummary]) -> None:
    print_table(
        ("plugin", "effect", "share of time"), [(o.plugin, _effect(o), f"{o.time_share:.1%}") for o in outcomes]
    )


def _effect(outcome: PluginSummary) -> str:
    if outcome.idle_reason:
        return f"none: {outcome.idle_reason}"
    return ", ".join(f"{total:,.0f} {name.replace('_', ' ')}" for name, total in outcome.effects.items())
