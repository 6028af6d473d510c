"""Watches the batches for signs that a run trains on nothing, or on the wrong thing, and says each once.

The table that ends a run.
"""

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

_PATIENCE = 5
"""The batches without any gradient after which that no longer looks like bad luck."""
_ENOUGH_SCORES = 100
"""Once this many different scores have been seen, more will not change what is said of them."""
_ENDING = 40
"""The characters at its end by which a solution is recognised in a row."""
_OUTLIER = 50
"""An advantage this many times as large as any of plain GRPO's will drown the rest of its batch."""


class HealthChecks:
    def __init__(self, host: Host, roster: PluginRegistry, plain: Callable[[Sequence[Group]], list[Group]]) -> None:
        """`plain` gives groups the advantages of plain GRPO."""
        self._host, self._roster, self._plain = host, roster, plain
        self.warnings: dict[str, str] = {}
        """The warnings that were given, by their subject."""
        self._scores: set[float] = set()
        self._solutions_checked: set[str] = set()
        self._has_taught = False
        self._barren_batches = 0
        self._droppers: dict[str, None] = {}
        self._objectives: set[str | None] = set()

    @property
    def _has_rewards(self) -> bool:
        return self._host.services.correctness_reward != NO_REWARD

    def check_sampled_groups(self, groups: Sequence[Group]) -> None:
        """Check that the verdicts mean something, if a plugin acts on them. That is known after the first draw."""
        readers = [name for name, needs in self._roster.needs.items() if needs.verdicts]
        if len(self._scores) > _ENOUGH_SCORES or "verdicts" in self.warnings or not groups or not self._has_rewards:
            return
        fault = self._verdict_fault(groups)
        if fault and readers:
            advice = [f"Verdicts are what {', '.join(readers)} {'act' if len(readers) > 1 else 'acts'} on."]
            for name in readers:
                if form := self._roster.needs[name].graded_form:
                    advice.append(f"Or give {name} `{form}`, under which it reads the scores themselves.")
            self._say("verdicts", " ".join([fault, *advice]))

    def check_solutions(self, plugin: str, groups: Sequence[Group]) -> None:
        """Check the first solutions that a plugin has put into groups. If the reward rejects all, it is misreading."""
        columns, reward = self._roster.needs[plugin].solutions, self._host.services.correctness_reward
        if not columns or plugin in self._solutions_checked or not self._has_rewards:
            return
        accepted = []
        for group in groups:
            texts = tuple(text.strip()[-_ENDING:] for column in columns for text in group.texts(column))
            own_scores = [score for row in group.drawn if (score := row.rewards.get(reward)) is not None]
            for row in group.rollouts:
                if row.origin == plugin and row.rewards and row.text.strip().endswith(texts):
                    score = row.rewards.get(reward)
                    accepted.append(row.correct or (score is not None and score > min(own_scores, default=score)))
        if accepted:
            self._solutions_checked.add(plugin)
        if accepted and not any(accepted):
            self._say(
                f"solutions of {plugin}",
                f"{plugin}: the reward {reward!r} scores its first {len(accepted)} solutions no higher than the "
                "policy's worst completions, so they are not learnt, or even punished. Check that "
                f"{columns[0]!r} states its answer in the form that the reward reads.",
            )

    def record_drop(self, plugin: str) -> None:
        """Note that this plugin took a drawn group out of the current batch."""
        self._droppers[plugin] = None

    def check_batch(self, groups: Sequence[Group]) -> None:
        """Check a finished batch, whose rows have their advantages."""
        rows = [row for group in groups for row in group.rollouts]
        droppers, self._droppers = list(self._droppers), {}
        if not rows:
            self._say("empty", f"At step {self._host.clock.step} {self._why_empty(droppers)}")
        self._objectives |= {row.objective for row in rows}
        self._has_taught = self._has_taught or any(map(self._teaches, rows))
        self._barren_batches += not self._has_taught
        if self._barren_batches >= _PATIENCE:
            self._check_barren()
        self._check_outlier(rows)

    def check_finished_run(self) -> None:
        """Give the warnings that only the end of a run can justify."""
        self._check_barren()
        for name in self._roster.plugins_with("objective") if self._objectives else ():
            if name not in self._objectives and not self._roster.needs[name].further_steps:
                self._say(f"objective of {name}", f"{name}: no row was given its objective, so that loss was not used.")

    def _check_barren(self) -> None:
        """Say so if no batch up to now has given the policy loss a gradient."""
        if not self._barren_batches or self._has_taught or "empty" in self.warnings:
            return
        outcome = "No row has had an advantage so far, so the run has learnt nothing from its rewards."
        if not self._has_rewards:
            outcome = "No row has had an advantage or a plugin's loss so far, so the run has learnt nothing."
        self._say("barren", f"{outcome} {self._cure()}")

    def _teaches(self, row: Rollout) -> bool:
        """Whether the row has an advantage, or a loss from a plugin that needs no rewards for one."""
        if is_trainable(row) and row.has_advantage:
            return True
        for name in plugins_with_trait(self._roster, LEARNS_WITHOUT_REWARDS):
            if row.objective == name and is_trainable(row):
                return True
            has_loss_elsewhere = (
                name in self._roster.plugins_with("extra_loss") or self._roster.needs[name].further_steps
            )
            if has_loss_elsewhere and count_loss_tokens(row):
                return True
        return False

    def _verdict_fault(self, groups: Sequence[Group]) -> str | None:
        services = self._host.services
        reward, threshold = services.correctness_reward, services.correct_threshold
        scores = [row.rewards.get(reward) for group in groups for row in group.rollouts]
        self._scores |= {score for score in scores if score is not None}
        if not self._scores:
            return f"The reward {reward!r} could score no completion. Check `answer`, or set correctness_reward."
        if fault := describe_threshold_problem(reward, self._scores, threshold):
            return fault
        if len(self._scores) == 1 and not all(group.flat for group in groups):
            return (
                f"The reward {reward!r} decides what is correct, and gave every completion {min(self._scores):g}, "
                "while the other rewards vary. If one of those should decide, set correctness_reward to its name."
            )
        return None

    def _why_empty(self, droppers: Sequence[str]) -> str:
        by = f"{' and '.join(droppers)} dropped every group" if droppers else "the plugins left no group"
        others = [name for name in self._host.plugin_names if name not in droppers]
        idle = f", and {', '.join(others)} had nothing to train on" if droppers and others else ""
        return f"{by}{idle}. Such a step is skipped. {self._cure()}"

    def _cure(self) -> str:
        services = self._host.services
        if not self._has_rewards:
            cure = f"Check the options of {' and '.join(plugins_with_trait(self._roster, LEARNS_WITHOUT_REWARDS))}"
            if self._host.args.mask_truncated_completions:
                cure += ", and that completions end within max_completion_length (mask_truncated_completions)"
            return f"{cure}."
        fault = describe_threshold_problem(services.correctness_reward, self._scores, services.correct_threshold)
        if fault and self._host.plugin_names:
            return fault
        if self._host.args.mask_truncated_completions:
            return "Check that reward_funcs tell completions apart, and that they end within max_completion_length."
        return (
            "Check that reward_funcs tell a prompt's completions apart. "
            "If none is ever right, `trl-ext diagnose` names plugins that add solutions."
        )

    def _check_outlier(self, rows: Sequence[Rollout]) -> None:
        if "outlier" in self.warnings or not self._host.plugin_names or not rows:
            return
        largest = max(rows, key=_size)
        if _size(largest) <= _OUTLIER:
            return
        plain = [row for group in self._plain(self._host.sampled_groups) for row in group.rollouts]
        usual = max([1.0, *map(_size, plain)])
        if _size(largest) > _OUTLIER * usual:
            hooks = ("shape_rewards", "estimate_advantages", "shape_advantages")
            suspects = [] if largest.fresh else [largest.origin]
            suspects += [name for hook in hooks for name in self._roster.plugins_with(hook)]
            self._say(
                "outlier",
                f"At step {self._host.clock.step} a row has an advantage of size {_size(largest):,.0f}, where "
                f"plain GRPO's are up to {usual:.3g}. It will drown the other rows. Check the options of "
                f"{', '.join(dict.fromkeys(suspects or self._host.plugin_names))}, and the scale of the rewards.",
            )

    def _say(self, subject: str, message: str) -> None:
        if subject not in self.warnings:
            self.warnings[subject] = message
            self._host.warn(message)


def _size(row: Rollout) -> float:
    """The largest advantage, in size, of any of the row's tokens."""
    advantage = get_packed_field(row, "advantage")
    if type(advantage) is PackedValues:
        return float(abs(policy_token_values(row, advantage)).max(initial=0.0))
    return abs(advantage or 0.0)


def print_plugin_summary(outcomes: Sequence[PluginSummary]) -> None:
    print_table(
        ("plugin", "effect", "share of time"), [(o.plugin, _effect(o), f"{o.time_share:.1%}") for o in outcomes]
    )


def _effect(outcome: PluginSummary) -> str:
    if outcome.idle_reason:
        return f"none: {outcome.idle_reason}"
    return ", ".join(f"{total:,.0f} {name.replace('_', ' ')}" for name, total in outcome.effects.items())
