"""Checks that each plugin of the run earns its place. A finding comes with the name of the plugin that it is about."""

from collections.abc import Iterator

from trl_ext.api.plugin_findings import Finding
from trl_ext.diagnosis.case import Case
from trl_ext.pipeline.requirements import LEARNS_WITHOUT_REWARDS

_COSTLY = 1 / 3
"""Of the run's time."""
_SHORTEST_TIMING = 10
"""In steps."""


def idle_plugins(case: Case) -> Iterator[tuple[str, Finding]]:
    """Some plugins wait for a buffer or an epoch, so the first half of a run is not held against them."""
    if not case.metadata.get("finished") and case.step < case.metadata.get("steps", 0) / 2:
        return
    for outcome in case.metadata.get("outcomes", ()):
        if outcome["idle_reason"]:
            evidence = f"{outcome['plugin']} had no effect in {case.step} steps: {outcome['idle_reason'].rstrip('.')}."
            advice = f"Change its options, which `trl-ext plugins {outcome['plugin']}` explains, or take it out."
            yield outcome["plugin"], Finding(name="idle-plugin", evidence=evidence, advice=advice, setting="plugins")


def costly_plugins(case: Case) -> Iterator[tuple[str, Finding]]:
    """One run has no baseline. It does show how many rows plain GRPO would have learnt from: those of mixed groups."""
    flat, rows = case.mean("frac_reward_zero_std"), case.mean("live_rows")
    if case.step < _SHORTEST_TIMING or flat is None or rows is None:
        return
    plain_rows = (1 - flat) * case.settings.get("generation_batch_size", 0)
    for outcome in case.metadata.get("outcomes", ()):
        name, share = outcome["plugin"], outcome["time_share"]
        if share < _COSTLY or LEARNS_WITHOUT_REWARDS in case.metadata.get("traits", {}).get(name, ()):
            continue
        slowdown = 1 / max(1 - share, 0.01)
        if rows < slowdown * plain_rows:
            finding = Finding(
                name="costly-plugin",
                evidence=f"{name} took {share:.0%} of the time, so a step is {slowdown:.1f} times as long. A batch had "
                f"{rows:.0f} rows with an advantage, where plain GRPO would have had about {plain_rows:.0f}.",
                advice="Unless it gains accuracy for each second, take it out of plugins.",
                setting="plugins",
            )
            yield name, finding
