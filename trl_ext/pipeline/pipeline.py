"""Optimiser steps that plugins ask for beside a batch's own, and the runs that can take them.

The stages that turn prompts into the groups of one batch. They run alike on every rank.
"""

import logging
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from trl_ext.api.episodes import AgentSetup
from trl_ext.api.host import Clock, MetricsTracker, PluginSummary, Services
from trl_ext.api.plugin import Plugin
from trl_ext.api.types import Advantage, Group, Request, Rollout, was_skipped
from trl_ext.errors import UsageError
from trl_ext.pipeline import compatibility, hook_results
from trl_ext.pipeline.advantages import apply_estimator, compute_advantages, merge_near_ties
from trl_ext.pipeline.compatibility import INITIAL_POLICY, ModelTable
from trl_ext.pipeline.health import HealthChecks
from trl_ext.pipeline.hooks import PluginRegistry
from trl_ext.pipeline.prompt_sampler import PromptSampler, Schedule, prompts_per_batch, warm_up_steps
from trl_ext.pipeline.refill import BatchRefiller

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


logger = logging.getLogger("trl_ext")


class Pipeline:
    """A run's plugins and the stages that call them. It is the `Host` of each plugin's `Run`.

    Building one runs every plugin's `setup`, and refuses what cannot work. That needs no model.
    """

    def __init__(
        self,
        plugins: Mapping[str, Plugin],
        args: Any,
        dataset: Any,
        quiet: bool = False,
        agent: AgentSetup | None = None,
        on_warning: Callable[[str], None] | None = None,
    ) -> None:
        self.on_warning = on_warning
        """If set, it receives each warning in place of the logger. The preflight uses it to hold warnings back."""
        self.args, self.dataset, self.quiet, self.agent = args, dataset, quiet, agent or AgentSetup()
        self.dataset_size = len(dataset) if isinstance(dataset, Sized) else None
        self.batch_prompts = prompts_per_batch(args)
        self.clock, self.metrics = Clock(), MetricsTracker()
        self.sampled_groups: list[Group] = []
        """Every group drawn for the current batch, unedited, dropped ones too."""
        self.groups_to_drop: list[tuple[str, Group]] = []
        """The groups passed to `Run.drop_unless_rescued` in this round, each with the name of its editor."""
        self.extra_steps: list[ExtraStep] = []
        """Those that plugins have asked for with the current batch."""
        self._services: Services | None = None
        self._normalises_first = args.multi_objective_aggregation == "normalize_then_sum"
        self.registry = PluginRegistry(plugins, self)
        self.reset()

        compatibility.check_dataset_size(dataset, args)
        if outlasted := self.describe_overrun(warm_up_steps(args), "steps"):
            self.warn(f"learning_rate: {outlasted} The warm-up never reaches the full rate. Lower warmup_steps.")
        self.registry.set_up()
        compatibility.check_plugins(
            self.registry, args, dataset, lambda name, message: self.registry.runs[name].warn(message)
        )
        compatibility.check_agent(self.registry, self.agent, has_dataset=dataset is not None)
        self.uses_reference = bool(args.beta) or any(needs.reference for needs in self.registry.needs.values())
        check_extra_steps(self.registry, args)
        self.models = ModelTable(self.registry.needs, args)
        self.loads_reference = INITIAL_POLICY in self.models.models or (
            self.uses_reference and not self.models.reference_key
        )
        """Whether the trainer must keep the initial policy. A snapshot may stand in for it."""

    def reset(self) -> None:
        """Go back to the start of the run."""
        self.clock.reset_to()
        self.metrics.reset()
        self.prompt_sampler = PromptSampler(self.dataset_size or 0, self.args.seed, self.args.shuffle_dataset)
        self.health = HealthChecks(self, self.registry, self.add_grpo_advantages)
        self._editors_with_work: set[str] = set()

    @property
    def services(self) -> Services:
        if self._services is None:
            raise RuntimeError("services are not available in setup, which runs before the model loads")
        return self._services

    @services.setter
    def services(self, services: Services) -> None:
        self._services = services

    @property
    def plugin_names(self) -> tuple[str, ...]:
        """The plugins' names, in recipe order."""
        return tuple(self.registry.plugins)

    @property
    def epochs(self) -> float | None:
        return Schedule.from_args(self.args, self.dataset_size).epochs if self.dataset_size else None

    def plugins_with(self, hook: str) -> list[str]:
        return self.registry.plugins_with(hook)

    def model_key(self, plugin: str, name: str) -> str:
        return self.models.key(plugin, name)

    def describe_overrun(self, length: int, unit: Literal["steps", "batches"]) -> str | None:
        """The start of a warning, if the run is known to be shorter than that."""
        if self.dataset_size is None and self.args.max_steps <= 0:
            return None
        return Schedule.from_args(self.args, self.dataset_size).describe_overrun(length, unit)

    def warn(self, message: str) -> None:
        if self.on_warning is not None:
            self.on_warning(message)
        elif self.args.process_index == 0 and not self.quiet:
            logger.warning(message)

    # One batch, from the top

    def next_batch(
        self, step: int, progress: float, streamed: Sequence[Mapping[str, Any]] | None = None
    ) -> list[Group]:
        """The groups to train on, with their advantages. `streamed` holds the rows of a dataset without an index."""
        self.clock.start_batch(step, progress)
        self.sampled_groups, self.extra_steps = [], []
        groups = self._without_skipped(self._gather_groups(self._count_prompts(), streamed))
        groups = self._shape_rewards(groups)
        groups = self._estimate_advantages(groups)
        groups = self._shape_advantages(groups)
        groups = self._assign_objective(groups)
        self.health.check_batch(groups)
        return groups

    def end_step(self, trained: Sequence[Group]) -> None:
        for name in self.plugins_with("end_step"):
            self.registry.call(
                name, "end_step", hook_results.ignore_result, drawn=self.sampled_groups, trained=list(trained)
            )

    def queue_extra_step(self, plugin: str, groups: Sequence[Group], when: ExtraStepTiming) -> None:
        """Make the groups ready for a further optimiser step, which the driver takes."""
        if not self.registry.needs[plugin].further_steps or self.clock.update:
            raise ValueError("run.further_step needs Needs.further_steps, and a batch that is not yet being trained on")
        if when not in ("before", "after"):
            raise ValueError(f"a further step comes 'before' or 'after', not {when!r}")
        checked = [_with_images(group) for group in hook_results.check_groups(groups, self.plugins_with("objective"))]
        scored = self._without_skipped(self.services.score(checked))
        if any(row.awaits_advantage for group in scored for row in group.rollouts):
            scored = self._estimate_advantages(scored)
        if scored:
            self.extra_steps.append(ExtraStep(plugin, when, self._assign_objective(self.add_grpo_advantages(scored))))

    def summarize(self, seconds: float) -> list[PluginSummary]:
        """The closing summary of a run that took this long."""
        outcomes = []
        for name in self.plugin_names:
            outcome = self.metrics.summarize(name, seconds)
            was_starved = name in self.plugins_with("edit_groups") and name not in self._editors_with_work
            if outcome.idle_reason and was_starved and self._editors_with_work:
                outcome = replace(outcome, idle_reason="the plugins before it dropped every group that was drawn")
            outcomes.append(outcome)
        return outcomes

    # Choosing, drawing and editing

    def _count_prompts(self) -> int:
        count = self.batch_prompts
        for name in self.plugins_with("count_prompts"):
            count = self.registry.call(
                name, "count_prompts", partial(hook_results.check_prompt_count, most=count), count=count
            )
        return count

    def _gather_groups(self, count: int, streamed: Sequence[Mapping[str, Any]] | None) -> list[Group]:
        """The batch's groups for `count` prompts: drawn, edited, and filtered if a plugin filters."""
        if streamed is not None:
            first_id = (self.clock.batch - 1) * self.batch_prompts
            return self.edit_groups(
                self._draw([Group(first_id + i, row, ()) for i, row in enumerate(streamed[:count])])
            )
        if self.plugins_with("keep_group"):
            return BatchRefiller(self, self.registry, self.health, self.edit_groups).fill(count)
        return self.edit_groups(self.generate_groups(self.select_prompts(count)))

    def select_prompts(self, count: int) -> list[int]:
        """Up to `count` prompts that this batch has not drawn yet."""
        if self.dataset_size is None:
            raise UsageError("A streamed dataset cannot be drawn from at will. Load it without streaming.")
        allowed = np.ones(self.dataset_size, dtype=np.bool_)
        allowed[[group.prompt_id for group in self.sampled_groups]] = False
        for name in self.plugins_with("filter_prompts"):
            check_subset = partial(hook_results.check_filtered_prompts, allowed=allowed)
            kept = self.registry.call(name, "filter_prompts", check_subset, candidates=np.flatnonzero(allowed))
            if kept.any() or self.sampled_groups:  # a refill may come up empty, but not a batch's first round
                allowed = kept
            else:
                self.registry.runs[name].warn(
                    "its filter_prompts leaves no prompt for some batch, so that batch ignores it."
                )
        count = min(count, int(np.count_nonzero(allowed)))
        owners = self.plugins_with("select_prompts")
        if not owners or not count:
            return self.prompt_sampler.take(count, allowed)
        check = partial(hook_results.check_selected_prompts, count=count, allowed=allowed)
        return self.registry.call(owners[0], "select_prompts", check, count=count, candidates=np.flatnonzero(allowed))

    def generate_groups(self, prompt_ids: Sequence[int]) -> list[Group]:
        """A sampled and scored group for each of these prompts of the training set."""
        return self._draw([Group(int(i), self.dataset[int(i)], ()) for i in prompt_ids])

    def _draw(self, prompts: Sequence[Group]) -> list[Group]:
        requests = None
        if self.plugins_with("shape_requests"):
            requests = [self._shape_requests(group) for group in prompts]
        groups = [replace(group, drawn=group.rollouts) for group in self.services.generate_groups(prompts, requests)]
        if any(row.length < len(row.completion_ids) for group in groups for row in group.rollouts):
            compatibility.refuse_single_turn_plugins(self.registry, "the episodes of this rollout_func")
        self.sampled_groups += groups
        self.health.check_sampled_groups(groups)
        return groups

    def _shape_requests(self, group: Group) -> list[Request]:
        requests = [Request(group.prompt)] * self.args.num_generations
        check = partial(hook_results.check_requests, count=len(requests))
        for name in self.plugins_with("shape_requests"):
            requests = self.registry.call(name, "shape_requests", check, requests=requests, group=group)
        return requests

    def edit_groups(self, groups: list[Group]) -> list[Group]:
        """The groups after every plugin's `edit_groups`, with all new rows scored."""
        check = partial(hook_results.check_groups, objectives=self.plugins_with("objective"))
        for name in self.plugins_with("edit_groups"):
            drawn_before = {group.prompt_id for group in groups if group.drawn}
            if drawn_before:
                self._editors_with_work.add(name)
            groups = self.registry.call(name, "edit_groups", check, groups=groups)
            groups = [_with_images(group) for group in groups]
            drawn_after = {group.prompt_id for group in groups if group.drawn}
            if drawn_before - drawn_after:
                self.health.record_drop(name)
            with self.metrics.timed(name):
                groups = self.services.score(groups)
            self.health.check_solutions(name, groups)
        return self._without_doomed(groups)

    def _without_doomed(self, groups: list[Group]) -> list[Group]:
        """The groups, less those that an editor has given up and that no later one has changed."""
        doomed, self.groups_to_drop = self.groups_to_drop, []
        for name, given_up in doomed:
            kept = [g for g in groups if (g.prompt_id, g.rollouts) != (given_up.prompt_id, given_up.rollouts)]
            self.registry.runs[name].count("groups_dropped", len(groups) - len(kept))
            if len(kept) < len(groups):
                self.health.record_drop(name)
            groups = kept
        return groups

    def _without_skipped(self, groups: list[Group]) -> list[Group]:
        """The groups, less the rows of plugins' requests that vLLM skipped, which must count in no denominator."""
        if not (self.args.use_vllm and self.plugin_names):
            return groups
        kept = [group.with_rollouts([row for row in group.rollouts if not was_skipped(row)]) for group in groups]
        return [group for group in kept if group.rollouts]

    # From rewards to advantages

    def _shape_rewards(self, groups: list[Group]) -> list[Group]:
        check = hook_results.check_named_rewards if self._normalises_first else hook_results.check_same_rollouts
        for name in self.plugins_with("shape_rewards"):
            shaped = self._shape(name, "shape_rewards", check, groups)
            groups = [merge_near_ties(group, self.services.reward_weights) for group in shaped]
        return groups

    def _estimate_advantages(self, groups: list[Group]) -> list[Group]:
        owners = self.plugins_with("estimate_advantages")
        if not owners:
            return self.add_grpo_advantages(groups)

        def estimate(asked: list[Group]) -> list[Advantage]:
            check = partial(hook_results.check_estimates, groups=asked)
            return self.registry.call(owners[0], "estimate_advantages", check, groups=asked)

        return apply_estimator(groups, estimate)

    def add_grpo_advantages(self, groups: Sequence[Group]) -> list[Group]:
        """The groups with plain GRPO's advantages, under the run's settings."""
        per_reward = self.services.reward_weights if self._normalises_first else None
        return compute_advantages(groups, self.args.scale_rewards, per_reward)

    def _shape_advantages(self, groups: list[Group]) -> list[Group]:
        for name in self.plugins_with("shape_advantages"):
            groups = self._shape(name, "shape_advantages", hook_results.check_shaped_advantages, groups)
        return groups

    def _shape(self, name: str, hook: str, check: Callable[..., list[Group]], groups: list[Group]) -> list[Group]:
        checked = partial(check, objectives=self.plugins_with("objective"), before=groups)
        return self.registry.call(name, hook, checked, groups=groups)

    def _assign_objective(self, groups: list[Group]) -> list[Group]:
        """Name the plugin that replaces the whole loss, if there is one, in every row that is free for it."""
        owners = self.registry.whole_loss_plugins
        if not owners:
            return groups
        return [group.with_rollouts([_claimed(row, owners[0]) for row in group.rollouts]) for group in groups]


def _with_images(group: Group) -> Group:
    """A row that a plugin has built by hand, on the prompt of a drawn one, gets that prompt's images."""
    images = {row.prompt_ids: row.images for row in (*group.drawn, *group.rollouts) if row.images}
    if not images:
        return group
    rows = [row if row.images else row.replace(images=images.get(row.prompt_ids, ())) for row in group.rollouts]
    return group.with_rollouts(rows)


def _claimed(row: Rollout, objective: str) -> Rollout:
    """The row under this objective, unless it names another, or has neither a reward nor an advantage."""
    says_nothing = row.reward is None and not row.has_advantage
    if row.objective or says_nothing:
        return row
    return row.replace(objective=objective)
