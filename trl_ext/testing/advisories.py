"""The conformance checks that only warn, and the check that two plugins work together.

These checks look for a plugin that trains on the wrong thing in a run that raises no error.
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
    graded_reward,
    hard_reward,
    make_short_run,
    mixed_reward,
    reward_settings,
    train_and_audit,
)
from trl_ext.testing.training import get_pipeline, relative_error

ADVISORIES = ("graded_rewards", "advantage_scale", "whole_rows", "beside_a_filter", "tool_results")
_SCORE_RANGES = {"from 0.35 to 0.95": (0.35, 0.95), "from 1 to 10": (1.0, 10.0), "from -5 to -1": (-5.0, -1.0)}
_STEPS = 2
PAIR_CASES: dict[str, dict[str, Any]] = {
    "of mixed difficulty": {"max_steps": 8},
    "that the policy always fails": {"max_steps": 2} | reward_settings(hard_reward),
}
RunAlone = Callable[[PluginSpec, str], AuditResult]
"""Returns the result of running one plugin by itself, on the case with this name in `PAIR_CASES`."""


class Advisories:
    """The advisory checks, one method for each name in `ADVISORIES`. Each returns a problem, or None.

    `build` takes a list of plugins and settings, and returns a trainer.
    """

    def __init__(self, plugin: PluginSpec, build: Callable[..., Any]) -> None:
        self._plugin, self._build = plugin, build

    def graded_rewards(self) -> str | None:
        """Check that the plugin trains on non-binary rewards, or declares that it needs rollouts marked as correct."""
        for description, run in self._graded_runs.items():
            if not run.update.isfinite().all():
                return f"with scores {description}, some weights are no longer finite."
            if not run.update.any() and "verdicts" not in run.health_warnings:
                return f"with scores {description} the update is 0. If it acts on `correct`, set Needs.verdicts."
        (description, (low, high)), *_ = _SCORE_RANGES.items()
        if "verdicts" in self._graded_runs[description].health_warnings:
            return None
        with_mid_threshold = self._run(
            max_steps=_STEPS, **reward_settings(partial(graded_reward, low, high), correct_threshold=(low + high) / 2)
        )
        if relative_error(with_mid_threshold.update, self._graded_runs[description].update) > 1e-4:
            return "its update depends on correct_threshold, but users are not warned of a bad one. Set Needs.verdicts."
        return None

    def advantage_scale(self) -> str | None:
        """Check that the plugin gives no advantage that is far larger than plain GRPO's."""
        runs = {f"with scores {description}": run for description, run in self._graded_runs.items()}
        for task in (mixed_reward, _sparse_reward):
            runs[f"beside a small second reward ({task.__name__.strip('_')})"] = self._run(
                **reward_settings(task, _small_reward)
            )
        for description, run in runs.items():
            if "outlier" in run.health_warnings:
                return f"{description}: {run.health_warnings['outlier']}"
        return None

    def whole_rows(self) -> str | None:
        """Check that the plugin's injected rollouts are complete, and end as the chat template ends a turn.

        The run uses chats whose turns end in a token other than EOS, as Gemma's do. Half of its solutions are too long
        for the length limit.
        """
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
            prompts=rows, processing_class=tokenizer, max_steps=2 * _STEPS, **reward_settings(hard_reward)
        ).bad_rollout

    def beside_a_filter(self) -> str | None:
        """Check that the plugin works together with a plugin that drops zero-variance groups."""
        try:
            needs, _ = get_pipeline(self._build([self._plugin, FlatGroupFilter()])).registry.needs.values()
        except UsageError:  # the plugin declares that it cannot run with a filter
            return None
        if "drops flat groups" in needs.traits:  # the filter would leave the plugin nothing to do
            return None
        return find_pair_problem(self._plugin, FlatGroupFilter(), self._build)

    def tool_results(self) -> str | None:
        """Check that longer tool results do not change the update. The model of these runs cannot read them."""
        rows = [_as_chat(row, (), 0) for row in self._build([self._plugin]).train_dataset]
        settings = {"prompts": rows, "max_steps": 3 * _STEPS, "tools": None, "rollout_func": None}
        settings |= reward_settings(mixed_reward)
        try:
            trainers = [
                self._build([self._plugin], **settings, **episode_settings() | {"environment_factory": environment})
                for environment in (EvenTotalEnvironment, _LongResultEnvironment)
            ]
        except UsageError:  # the plugin declares that it cannot run on episodes
            return None
        with mock.patch.object(Run, "noise", _noise_by_policy_token):
            with_short, with_long = (train_and_audit(trainer).update for trainer in trainers)
        if (with_short - with_long).norm() <= 1e-4 * with_short.norm():
            return None
        return (
            "its update changes with the length of tools' results. Read `Rollout.length`, `own` and `mask`, or declare "
            'the trait "reads one turn".'
        )

    @cached_property
    def _graded_runs(self) -> dict[str, AuditResult]:
        """A run for each range in `_SCORE_RANGES`."""
        return {
            description: self._run(max_steps=_STEPS, **reward_settings(partial(graded_reward, low, high)))
            for description, (low, high) in _SCORE_RANGES.items()
        }

    def _run(self, **settings: Any) -> AuditResult:
        """Train with the plugin alone and these settings."""
        return train_and_audit(self._build([self._plugin], **settings))


class FlatGroupFilter(Plugin):
    """Represents any plugin that drops zero-variance groups, so that other prompts are sampled in their place."""

    def keep_group(self, group: Group, run: Run) -> bool:
        run.count("groups_seen", 1)
        return len(group.rollouts) == 1 or not group.flat


class _LongResultEnvironment(EvenTotalEnvironment):
    """`EvenTotalEnvironment` with longer tool results."""

    padding = " now"


def _noise_by_policy_token(run: Run, tokens: Tokens, noise: Callable[[Run, Tokens], Tensor] = Run.noise) -> Tensor:
    """Replace `Run.noise` so that a policy token keeps its random number when a longer tool result shifts it."""
    return noise(run, tokens).gather(1, (tokens.mask.cumsum(dim=1) - 1).clamp(min=0))


def _sparse_reward(completions: Sequence[Any], **_: Any) -> list[float]:
    """Reward a tenth of the completions. Most groups are then all wrong, and vary only by `_small_reward`."""
    return [float(zlib.crc32(str(completion).encode()) % 10 == 0) for completion in completions]


def _small_reward(completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
    """Return a reward that is as small as a length penalty, and differs between most completions."""
    return [-(sum(ids) % 7) / 1000 for ids in completion_ids]


def _as_chat(row: dict[str, Any], long_columns: Any, limit: int) -> dict[str, Any]:
    """Return the row with its prompt as a chat, and with `limit` characters appended to each of `long_columns`."""
    chat = [{"role": "user", "content": row["prompt"]}] if isinstance(row["prompt"], str) else row["prompt"]
    longer = {name: row[name] + "." * limit for name in long_columns if isinstance(row.get(name), str)}
    return row | longer | {"prompt": chat}


def check_pair(first: PluginSpec, second: PluginSpec, *, prompts: Any = None, **settings: Any) -> None:
    """Check that two plugins work together in either order, and raise an AssertionError if they do not.

    A pair also passes if the trainer refuses it with an error that names both plugins. Otherwise it is trained on
    prompts of mixed difficulty, and on prompts that the policy always fails. In each of these runs:

    - the weights must stay finite, and must change if either plugin changes them by itself;
    - each plugin must count an effect, if by itself it changes the weights and counts an effect in most batches;
    - a full batch must hold no rollouts of a dropped prompt;
    - no injected rollout may be truncated, or end differently from the policy's turns;
    - no advantage may be more than 50 times the largest that plain GRPO gives.

    If one plugin warns about the other by name in `setup`, the weights need not change and no effect need be counted.
    The arguments are as for `check_plugin`.
    """
    __tracebackhide__ = True  # for pytest
    if problem := find_pair_problem(first, second, partial(make_short_run, prompts=prompts, **settings)):
        raise AssertionError(problem)


def find_pair_problem(
    first: PluginSpec, second: PluginSpec, build: Callable[..., Any], alone: RunAlone | None = None
) -> str | None:
    """Return what `check_pair` finds wrong with two plugins, or None.

    Args:
        build: Takes a list of plugins and settings, and returns a trainer.
        alone: Runs one plugin by itself. Pass a cached function when checking many pairs.
    """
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
            if problem := _find_problem_in_run(
                train_and_audit(trainer), dict(zip(names, plugins, strict=True)), alone, case
            ):
                return f"{' with '.join(names)}, on prompts {case}: {problem}"
    return None


def _find_problem_in_run(both: AuditResult, plugins: dict[str, PluginSpec], alone: RunAlone, case: str) -> str | None:
    """Return what is wrong with the run of both plugins on one case, or None."""
    if not both.update.isfinite().all():
        return "some weights are no longer finite."
    if problem := both.orphans or both.bad_rollout or both.health_warnings.get("outlier"):
        return problem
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
            return f"{name} has no effect ({both.idle_reasons[name]}), though it has one when it runs alone."
    return None


def _one_warns_of_the_other(warnings: Sequence[str], names: Sequence[str]) -> bool:
    """Return whether any warning names both plugins."""
    return any(all(name in warning for name in names) for warning in warnings)
