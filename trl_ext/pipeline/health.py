"""Warns during training if a run is learning nothing or the wrong thing, and prints the plugins' final summary."""

from collections.abc import Callable, Sequence

from trl_ext.api.host import Host, PluginSummary
from trl_ext.api.types import Group, Rollout, count_loss_tokens, policy_token_values
from trl_ext.pipeline.batch import is_trainable
from trl_ext.pipeline.hooks import PluginRegistry
from trl_ext.pipeline.requirements import (
    LEARNS_WITHOUT_REWARDS,
    NO_REWARD,
    describe_threshold_problem,
    plugins_with_trait,
)
from trl_ext.utils.packed import PackedValues, get_packed_field
from trl_ext.utils.text import print_table

_MAX_BATCHES_WITHOUT_GRADIENT = 5
"""The number of batches without any gradient after which bad luck is no longer a likely cause."""
_ENOUGH_SCORES = 100
"""After this many distinct scores, `correct_threshold` is no longer checked against new ones."""
_SOLUTION_SUFFIX_LENGTH = 40
"""A rollout is recognised as a dataset solution by this many characters at its end."""
_OUTLIER_FACTOR = 50
"""An advantage that is this many times GRPO's largest will dominate its batch."""


class HealthChecks:
    """Inspects each batch for signs of a wasted run, and gives each kind of warning once.

    `add_grpo_advantages` computes plain GRPO's advantages, with which the plugins' advantages are compared.
    """

    def __init__(
        self, host: Host, registry: PluginRegistry, add_grpo_advantages: Callable[[Sequence[Group]], list[Group]]
    ) -> None:
        self._host, self._registry = host, registry
        self._add_grpo_advantages = add_grpo_advantages
        self.warnings: dict[str, str] = {}
        """The warnings that have been given, by subject."""
        self._scores: set[float] = set()
        """The distinct scores of the correctness reward that have been seen."""
        self._solutions_checked: set[str] = set()
        self._has_had_gradient = False
        self._batches_without_gradient = 0
        self._droppers: dict[str, None] = {}
        """The plugins that have dropped a group from the current batch, as an ordered set."""
        self._objectives_seen: set[str | None] = set()
        """Every value of `Rollout.objective` that has been in a batch."""

    @property
    def _has_rewards(self) -> bool:
        return self._host.services.correctness_reward != NO_REWARD

    def check_sampled_groups(self, groups: Sequence[Group]) -> None:
        """Warn if a plugin reads `Rollout.correct`, but the scores sampled so far make it meaningless."""
        readers = [name for name, needs in self._registry.needs.items() if needs.verdicts]
        if len(self._scores) > _ENOUGH_SCORES or "verdicts" in self.warnings or not groups or not self._has_rewards:
            return
        problem = self._find_correctness_problem(groups)
        if problem and readers:
            advice = [f"This affects {', '.join(readers)}, which {'use' if len(readers) > 1 else 'uses'} correctness."]
            for name in readers:
                if form := self._registry.needs[name].graded_form:
                    advice.append(f"Or give {name} `{form}`, so that it uses the scores directly.")
            self._warn_once("verdicts", " ".join([problem, *advice]))

    def check_solutions(self, plugin: str, groups: Sequence[Group]) -> None:
        """Warn if the reward rejects all the first solutions that a plugin adds, probably because of their format."""
        columns, reward = self._registry.needs[plugin].solutions, self._host.services.correctness_reward
        if not columns or plugin in self._solutions_checked or not self._has_rewards:
            return
        accepted = []
        for group in groups:
            endings = tuple(
                text.strip()[-_SOLUTION_SUFFIX_LENGTH:] for column in columns for text in group.texts(column)
            )
            policy_scores = [score for rollout in group.drawn if (score := rollout.rewards.get(reward)) is not None]
            for rollout in group.rollouts:
                if rollout.origin == plugin and rollout.rewards and rollout.text.strip().endswith(endings):
                    score = rollout.rewards.get(reward)
                    beats_worst = score is not None and score > min(policy_scores, default=score)
                    accepted.append(rollout.correct or beats_worst)
        if accepted:
            self._solutions_checked.add(plugin)
        if accepted and not any(accepted):
            self._warn_once(
                f"solutions of {plugin}",
                f"{plugin}: the reward {reward!r} scores its first {len(accepted)} solutions no higher than the "
                "policy's worst completions, so they are not reinforced, and may be penalised. Check that "
                f"{columns[0]!r} states its answer in the form that the reward reads.",
            )

    def record_drop(self, plugin: str) -> None:
        """Record that this plugin dropped a sampled group from the current batch."""
        self._droppers[plugin] = None

    def check_batch(self, groups: Sequence[Group]) -> None:
        """Warn if a finished batch is empty, if no batch has given a gradient, or if an advantage is huge."""
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        droppers, self._droppers = list(self._droppers), {}
        if not rollouts:
            self._warn_once("empty", f"At step {self._host.clock.step} {self._explain_empty_batch(droppers)}")
        self._objectives_seen |= {rollout.objective for rollout in rollouts}
        self._has_had_gradient = self._has_had_gradient or any(map(self._gives_gradient, rollouts))
        self._batches_without_gradient += not self._has_had_gradient
        if self._batches_without_gradient >= _MAX_BATCHES_WITHOUT_GRADIENT:
            self._check_for_gradient()
        self._check_outlier(rollouts)

    def check_finished_run(self) -> None:
        """At the end of the run, warn if it never had a gradient, or never used a plugin's objective."""
        self._check_for_gradient()
        for name in self._registry.plugins_with("objective") if self._objectives_seen else ():
            if name not in self._objectives_seen and not self._registry.needs[name].further_steps:
                self._warn_once(
                    f"objective of {name}", f"{name}: no rollout was given its objective, so that loss was not used."
                )

    def _check_for_gradient(self) -> None:
        """Warn if no batch so far has given a gradient."""
        if not self._batches_without_gradient or self._has_had_gradient or "empty" in self.warnings:
            return
        outcome = "No rollout has had an advantage so far, so the run has learnt nothing from its rewards."
        if not self._has_rewards:
            outcome = "No rollout has had an advantage or a plugin's loss so far, so the run has learnt nothing."
        self._warn_once("barren", f"{outcome} {self._suggest_fix()}")

    def _gives_gradient(self, rollout: Rollout) -> bool:
        """Return whether the rollout has an advantage, or gets a loss from a plugin that learns without rewards."""
        if is_trainable(rollout) and rollout.has_advantage:
            return True
        for name in plugins_with_trait(self._registry, LEARNS_WITHOUT_REWARDS):
            if rollout.objective == name and is_trainable(rollout):
                return True
            has_loss_elsewhere = (
                name in self._registry.plugins_with("extra_loss") or self._registry.needs[name].further_steps
            )
            if has_loss_elsewhere and count_loss_tokens(rollout):
                return True
        return False

    def _find_correctness_problem(self, groups: Sequence[Group]) -> str | None:
        """Add the groups' correctness scores to those seen, and describe any problem that they show."""
        services = self._host.services
        reward, threshold = services.correctness_reward, services.correct_threshold
        scores = [rollout.rewards.get(reward) for group in groups for rollout in group.rollouts]
        self._scores |= {score for score in scores if score is not None}
        if not self._scores:
            return f"The reward {reward!r} could score no completion. Check `answer`, or set correctness_reward."
        if problem := describe_threshold_problem(reward, self._scores, threshold):
            return problem
        if len(self._scores) == 1 and not all(group.flat for group in groups):
            return (
                f"The reward {reward!r} decides what is correct, and gave every completion {min(self._scores):g}, "
                "while the other rewards vary. If one of those should decide, set correctness_reward to its name."
            )
        return None

    def _explain_empty_batch(self, droppers: Sequence[str]) -> str:
        """Explain why a batch is empty, given the plugins that dropped groups from it."""
        cause = f"{' and '.join(droppers)} dropped every group" if droppers else "the plugins left no group"
        others = [name for name in self._host.plugin_names if name not in droppers]
        idle = f", and {', '.join(others)} had nothing to train on" if droppers and others else ""
        return f"{cause}{idle}. Such a step is skipped. {self._suggest_fix()}"

    def _suggest_fix(self) -> str:
        """Suggest a fix for a run that gets no gradient."""
        services = self._host.services
        if not self._has_rewards:
            fix = f"Check the options of {' and '.join(plugins_with_trait(self._registry, LEARNS_WITHOUT_REWARDS))}"
            if self._host.args.mask_truncated_completions:
                fix += ", and that completions end within max_completion_length (mask_truncated_completions)"
            return f"{fix}."
        problem = describe_threshold_problem(services.correctness_reward, self._scores, services.correct_threshold)
        if problem and self._host.plugin_names:
            return problem
        if self._host.args.mask_truncated_completions:
            return "Check that reward_funcs tell completions apart, and that they end within max_completion_length."
        return (
            "Check that reward_funcs tell a prompt's completions apart. "
            "If none is ever right, `trl-ext diagnose` names plugins that add solutions."
        )

    def _check_outlier(self, rollouts: Sequence[Rollout]) -> None:
        """Warn if plugins have produced an advantage that is far larger than plain GRPO's on the same batch."""
        if "outlier" in self.warnings or not self._host.plugin_names or not rollouts:
            return
        largest = max(rollouts, key=_largest_advantage)
        if _largest_advantage(largest) <= _OUTLIER_FACTOR:
            return
        grpo_rollouts = [
            rollout for group in self._add_grpo_advantages(self._host.sampled_groups) for rollout in group.rollouts
        ]
        grpo_largest = max([1.0, *map(_largest_advantage, grpo_rollouts)])
        if _largest_advantage(largest) > _OUTLIER_FACTOR * grpo_largest:
            hooks = ("shape_rewards", "estimate_advantages", "shape_advantages")
            suspects = [] if largest.fresh else [largest.origin]
            suspects += [name for hook in hooks for name in self._registry.plugins_with(hook)]
            self._warn_once(
                "outlier",
                f"At step {self._host.clock.step} a rollout has an advantage of size "
                f"{_largest_advantage(largest):,.0f}, where plain GRPO's are up to {grpo_largest:.3g}. It will "
                "dominate the batch. Check the options of "
                f"{', '.join(dict.fromkeys(suspects or self._host.plugin_names))}, and the scale of the rewards.",
            )

    def _warn_once(self, subject: str, message: str) -> None:
        """Give a warning, unless there has already been one on this subject."""
        if subject not in self.warnings:
            self.warnings[subject] = message
            self._host.warn(message)


def _largest_advantage(rollout: Rollout) -> float:
    """Return the largest absolute advantage of any token that the policy wrote."""
    advantage = get_packed_field(rollout, "advantage")
    if type(advantage) is PackedValues:
        return float(abs(policy_token_values(rollout, advantage)).max(initial=0.0))
    return abs(advantage or 0.0)


def print_plugin_summary(summaries: Sequence[PluginSummary]) -> None:
    """Print the table that ends a run: each plugin's effects and its share of the time."""
    rows = [(summary.plugin, _describe_effects(summary), f"{summary.time_share:.1%}") for summary in summaries]
    print_table(("plugin", "effect", "share of time"), rows)


def _describe_effects(summary: PluginSummary) -> str:
    """Describe a plugin's effects, or why it had none."""
    if summary.idle_reason:
        return f"none: {summary.idle_reason}"
    return ", ".join(f"{total:,.0f} {name.replace('_', ' ')}" for name, total in summary.effects.items())
