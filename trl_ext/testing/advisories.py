"""The conformance checks that only warn: ways to train on the wrong thing, in a run that raises no error.

What must hold for two plugins in one run: each still does its job.
"""

import zlib
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any
from unittest import mock

from torch import Tensor

from trl_ext.api.plugin import Plugin
from trl_ext.api.run import Run
from trl_ext.api.types import Group, Tokens
from trl_ext.errors import UsageError
from trl_ext.pipeline.hooks import PluginSpec, resolve_plugins
from trl_ext.testing.models import tiny_tokenizer
from trl_ext.testing.short_runs import (
    AuditResult,
    EvenTotalEnvironment,
    episode_settings,
    graded,
    hard,
    make_short_run,
    mixed,
    reward_settings,
    train_and_audit,
)
from trl_ext.testing.training import get_pipeline, relative_error

ADVISORIES = ("graded_rewards", "advantage_scale", "whole_rows", "beside_a_filter", "tool_results")
_RANGES = {"from 0.35 to 0.95": (0.35, 0.95), "from 1 to 10": (1.0, 10.0), "from -5 to -1": (-5.0, -1.0)}
_STEPS = 2


class Advisories:
    """Each check returns what is wrong, if anything is. `build` makes a trainer of some plugins."""

    def __init__(self, plugin: PluginSpec, build: Callable[..., Any]) -> None:
        self._plugin, self._build = plugin, build

    def graded_rewards(self) -> str | None:
        for words, run in self._graded_runs.items():
            if not run.update.isfinite().all():
                return f"with scores {words}, some weights are no longer finite."
            if not run.update.any() and "verdicts" not in run.health_warnings:
                return f"with scores {words} the update is 0. If it acts on `correct`, set Needs.verdicts."
        (words, (low, high)), *_ = _RANGES.items()
        if "verdicts" in self._graded_runs[words].health_warnings:
            return None
        halved = self._run(
            max_steps=_STEPS, **reward_settings(partial(graded, low, high), correct_threshold=(low + high) / 2)
        )
        if relative_error(halved.update, self._graded_runs[words].update) > 1e-4:
            return "its update depends on correct_threshold, but users are not warned of a bad one. Set Needs.verdicts."
        return None

    def advantage_scale(self) -> str | None:
        runs = {f"with scores {words}": run for words, run in self._graded_runs.items()}
        for task in (mixed, _rarely_solved):
            runs[f"beside a small second reward ({task.__name__.strip('_')})"] = self._run(
                **reward_settings(task, _small)
            )
        return next(
            (
                f"{words}: {run.health_warnings['outlier']}"
                for words, run in runs.items()
                if "outlier" in run.health_warnings
            ),
            None,
        )

    def whole_rows(self) -> str | None:
        """Chats whose turns end in a token of their own, as Gemma's do, and solutions of which half are too long."""
        plain = self._build([self._plugin])
        limit = plain.args.max_completion_length
        (needs,) = get_pipeline(plain).registry.needs.values()
        long_columns = {"solution", *needs.solutions}
        rows = [_as_chat(row, long_columns if i % 2 else (), limit) for i, row in enumerate(plain.train_dataset)]
        tokenizer = plain.processing_class  # an agent's template must stay as it is, to write its calls
        if not get_pipeline(plain).agent.always_episodes:
            tokenizer = tiny_tokenizer()
            tokenizer.chat_template = tokenizer.chat_template.replace(tokenizer.eos_token, tokenizer.unk_token)
        return self._run(
            prompts=rows, processing_class=tokenizer, max_steps=2 * _STEPS, **reward_settings(hard)
        ).bad_rollout

    def beside_a_filter(self) -> str | None:
        try:
            own, _ = get_pipeline(self._build([self._plugin, FlatGroupFilter()])).registry.needs.values()
        except UsageError:  # it says itself that it cannot run beside a filter
            return None
        if "drops flat groups" in own.traits:  # that filter would leave it nothing to do
            return None
        return find_pair_problem(self._plugin, FlatGroupFilter(), self._build)

    def tool_results(self) -> str | None:
        """The model of these runs cannot read the results, so longer ones must leave the update as it is."""
        rows = [_as_chat(row, (), 0) for row in self._build([self._plugin]).train_dataset]
        settings = {"prompts": rows, "max_steps": 3 * _STEPS, "tools": None, "rollout_func": None} | reward_settings(
            mixed
        )
        try:
            trainers = [
                self._build([self._plugin], **settings, **episode_settings() | {"environment_factory": environment})
                for environment in (EvenTotalEnvironment, _WordyWalk)
            ]
        except UsageError:  # it says itself that it cannot run on episodes
            return None
        with mock.patch.object(Run, "noise", _noise_by_own_tokens):
            terse, wordy = (train_and_audit(trainer).update for trainer in trainers)
        if (terse - wordy).norm() <= 1e-4 * terse.norm():
            return None
        return (
            "its update changes with the length of tools' results. Read `Rollout.length`, `own` and `mask`, or declare "
            'the trait "reads one turn".'
        )

    @cached_property
    def _graded_runs(self) -> dict[str, AuditResult]:
        return {
            words: self._run(max_steps=_STEPS, **reward_settings(partial(graded, low, high)))
            for words, (low, high) in _RANGES.items()
        }

    def _run(self, **settings: Any) -> AuditResult:
        return train_and_audit(self._build([self._plugin], **settings))


class FlatGroupFilter(Plugin):
    """Stands for any plugin that drops groups without a signal, and draws others."""

    def keep_group(self, group: Group, run: Run) -> bool:
        run.count("groups_seen", 1)
        return len(group.rollouts) == 1 or not group.flat


class _WordyWalk(EvenTotalEnvironment):
    padding = " now"


def _noise_by_own_tokens(run: Run, tokens: Tokens, noise: Callable[[Run, Tokens], Tensor] = Run.noise) -> Tensor:
    """`Run.noise`, in which a token keeps its draw when a longer result moves it."""
    return noise(run, tokens).gather(1, (tokens.mask.cumsum(dim=1) - 1).clamp(min=0))


def _rarely_solved(completions: Sequence[Any], **_: Any) -> list[float]:
    """Most groups are all wrong, so their median spread is that of the small reward."""
    return [float(zlib.crc32(str(completion).encode()) % 10 == 0) for completion in completions]


def _small(completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
    """As small as a length penalty, and different for nearly every completion."""
    return [-(sum(ids) % 7) / 1000 for ids in completion_ids]


def _as_chat(row: dict[str, Any], lengthened: Any, limit: int) -> dict[str, Any]:
    chat = [{"role": "user", "content": row["prompt"]}] if isinstance(row["prompt"], str) else row["prompt"]
    longer = {name: row[name] + "." * limit for name in lengthened if isinstance(row.get(name), str)}
    return row | longer | {"prompt": chat}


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
