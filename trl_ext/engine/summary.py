"""The table that ends a run."""

from collections.abc import Sequence

from trl_ext.ledger import Outcome
from trl_ext.terminal import print_table


def show(outcomes: Sequence[Outcome]) -> None:
    print_table(
        ("plugin", "effect", "share of time"), [(o.plugin, _effect(o), f"{o.time_share:.1%}") for o in outcomes]
    )


def _effect(outcome: Outcome) -> str:
    if outcome.idle_reason:
        return f"none: {outcome.idle_reason}"
    return ", ".join(f"{total:,.0f} {name.replace('_', ' ')}" for name, total in outcome.effects.items())
