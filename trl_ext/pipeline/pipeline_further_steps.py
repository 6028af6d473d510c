"""Optimiser steps that plugins ask for beside a batch's own, and the runs that can take them."""

from typing import Any, Literal, NamedTuple

from trl_ext.api.types import Group
from trl_ext.errors import UsageError
from trl_ext.pipeline.hooks_roster import PluginRegistry

ExtraStepTiming = Literal["before", "after"]
_PREPARING_HOOKS = ("estimate_advantages", "shape_advantages")
"""An objective whose plugin has one of these rests on what it saw of the ordinary batch."""


class ExtraStep(NamedTuple):
    plugin: str
    when: ExtraStepTiming
    groups: list[Group]
    """With their advantages and objectives."""


def check_extra_steps(roster: PluginRegistry, args: Any) -> None:
    """Refuse further steps where they could not be kept apart from the others, or would have no right loss."""
    for name, needs in roster.needs.items():
        if not needs.further_steps:
            continue
        if args.steps_per_generation % args.gradient_accumulation_steps:
            raise UsageError(
                f"Plugin {name!r} takes optimiser steps of its own between batches, but a step here spans two. "
                "Make steps_per_generation a multiple of gradient_accumulation_steps."
            )
        for owner in roster.whole_loss_plugins:
            if owner != name and any(owner in roster.plugins_with(hook) for hook in _PREPARING_HOOKS):
                raise UsageError(
                    f"Plugins {name!r} and {owner!r} clash: the loss of {owner!r} is prepared on the ordinary batch, "
                    "and does not fit the rows of a further optimiser step. Remove one."
                )
