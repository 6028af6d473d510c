"""What must hold for two plugins in one run: each still does its job."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from trl_ext.errors import UsageError
from trl_ext.pipeline.hooks_discovery import PluginSpec, resolve_plugins
from trl_ext.testing.audit import AuditResult, train_and_audit
from trl_ext.testing.short_runs import hard, make_short_run, reward_settings

PAIR_CASES: dict[str, dict[str, Any]] = {
    "of mixed difficulty": {"max_steps": 8},
    "that the policy always fails": {"max_steps": 2} | reward_settings(hard),
}
Alone = Callable[[PluginSpec, str], AuditResult]
"""A plugin's run by itself, in one of `PAIR_CASES`."""


def check_pair(first: PluginSpec, second: PluginSpec, *, prompts: Any = None, **settings: Any) -> None:
    """Raise an AssertionError unless the two, in either order, work together or are refused with both their names.

    They run on prompts of mixed difficulty, and on prompts that the policy always fails. Together they must:

    - move the weights, to finite values, wherever either does alone;
    - each count an effect, wherever alone it moves the weights and has one in most batches;
    - leave no rows of a dropped prompt in a full batch, and no written row that is cut short or wrongly ended;
    - give no advantage that is over 50 times any of plain GRPO's.

    The first two are waived if one of the plugins warns of the other, by name, in `setup`. The arguments are as for
    `check_plugin`.
    """
    __tracebackhide__ = True  # for pytest
    if fault := find_pair_problem(first, second, partial(make_short_run, prompts=prompts, **settings)):
        raise AssertionError(fault)


def find_pair_problem(
    first: PluginSpec, second: PluginSpec, build: Callable[..., Any], alone: Alone | None = None
) -> str | None:
    """What is wrong with the pair, if anything is. `build` makes a trainer, and `alone` may keep its results."""
    alone = alone or (lambda plugin, case: train_and_audit(build([plugin], **PAIR_CASES[case])))
    for plugins in ([first, second], [second, first]):
        names = list(resolve_plugins(plugins))
        for case, settings in PAIR_CASES.items():
            try:
                trainer = build(plugins, **settings)
            except UsageError as error:
                if not all(repr(name) in str(error) for name in names):
                    return f"{' with '.join(names)} is refused without both names: {error}"
                break
            if fault := _fault(train_and_audit(trainer), dict(zip(names, plugins, strict=True)), alone, case):
                return f"{' with '.join(names)}, on prompts {case}: {fault}"
    return None


def _fault(both: AuditResult, plugins: dict[str, PluginSpec], alone: Alone, case: str) -> str | None:
    if not both.update.isfinite().all():
        return "some weights are no longer finite."
    if fault := both.orphans or both.bad_rollout or both.health_warnings.get("outlier"):
        return fault
    if _one_warns_of_the_other(both.setup_warnings, list(plugins)):
        return None
    for name, plugin in plugins.items():
        if not both.update.any() and alone(plugin, case).update.any():
            return f"the update is 0, though {name} alone moves the weights."
        if (
            name in both.idle_reasons
            and name in alone(plugin, case).active_plugins
            and alone(plugin, case).update.any()
        ):
            return f"{name} has no effect ({both.idle_reasons[name]}), though alone it has."
    return None


def _one_warns_of_the_other(warnings: Sequence[str], names: Sequence[str]) -> bool:
    return any(all(name in warning for name in names) for warning in warnings)
