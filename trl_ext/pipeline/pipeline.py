"""`Pipeline`, which builds each batch: it selects prompts, samples and edits groups, and computes advantages.

Start reading at `Pipeline.next_batch`. Every rank runs the same stages on the whole batch. Sampling and scoring need
the model, so the pipeline delegates them to its `services`.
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

logger = logging.getLogger("trl_ext")

ExtraStepTiming = Literal["before", "after"]


class ExtraStep(NamedTuple):
    """An extra optimiser step that a plugin has requested with `Run.further_step`."""

    plugin: str
    when: ExtraStepTiming
    groups: list[Group]
    """The groups to train on, with their advantages and objectives already assigned."""


class Pipeline:
    """Holds a run's plugins, and calls their hooks to build each batch. It is the `Host` of each plugin's `Run`.

    The constructor calls every plugin's `setup`, and raises `UsageError` if the run cannot work. That needs no model.
    Set `services` before building a batch.

    Args:
        plugins: The plugins by name, in the order in which they are called.
        args: The run's `GRPOConfig`.
        dataset: The training set, or None if there is none or it has not been loaded.
        agent: Which of tools, an environment and a `rollout_func` the run uses.
        on_warning: If set, it receives each warning in place of the logger, so that the caller can hold it back.
    """

    def __init__(
        self,
        plugins: Mapping[str, Plugin],
        args: Any,
        dataset: Any,
        agent: AgentSetup | None = None,
        on_warning: Callable[[str], None] | None = None,
    ) -> None:
        self.args, self.dataset, self.agent = args, dataset, agent or AgentSetup()
        self.on_warning = on_warning
        self.dataset_size = len(dataset) if isinstance(dataset, Sized) else None
        self.batch_prompts = prompts_per_batch(args)
        self.clock, self.metrics = Clock(), MetricsTracker()
        self.sampled_groups: list[Group] = []
        """Every group that has been sampled for the current batch, unedited, including dropped groups."""
        self.groups_to_drop: list[tuple[str, Group]] = []
        """The (plugin, group) pairs that were passed to `Run.drop_unless_rescued` in this round."""
        self.extra_steps: list[ExtraStep] = []
        """The extra optimiser steps that plugins have requested for the current batch."""
        self._services: Services | None = None
        self._normalizes_each_reward = args.multi_objective_aggregation == "normalize_then_sum"
        self.registry = PluginRegistry(plugins, self)
        self.reset()

        compatibility.check_dataset_size(dataset, args)
        if overrun := self.describe_overrun(warm_up_steps(args), "steps"):
            self.warn(f"learning_rate: {overrun} The warm-up never reaches the full rate. Lower warmup_steps.")
        self.registry.set_up()
        compatibility.check_plugins(self.registry, args, dataset)
        compatibility.check_agent(self.registry, self.agent, has_dataset=dataset is not None)
        compatibility.check_extra_steps(self.registry, args)

        self.models = ModelTable(self.registry.needs, args)
        self.uses_reference = bool(args.beta) or any(needs.reference for needs in self.registry.needs.values())
        """Whether the loss or a plugin reads reference log-probs."""
        reference_is_initial_policy = self.uses_reference and not self.models.reference_key
        self.loads_reference = reference_is_initial_policy or INITIAL_POLICY in self.models.models
        """Whether the trainer must keep the initial policy. It need not if a snapshot replaces the reference model."""

    def reset(self) -> None:
        """Return to the start of the run. Plugins' own state is not reset."""
        self.clock.reset_to()
        self.metrics.reset()
        self.prompt_sampler = PromptSampler(self.dataset_size or 0, self.args.seed, self.args.shuffle_dataset)
        self.health = HealthChecks(self, self.registry, self.add_grpo_advantages)
        self._plugins_that_received_groups: set[str] = set()
        """The plugins whose `edit_groups` has received at least one sampled group."""

    @property
    def services(self) -> Services:
        """The operations that need the model. Reading this before it is set raises an error."""
        if self._services is None:
            raise RuntimeError("services are not available in setup, which runs before the model loads")
        return self._services

    @services.setter
    def services(self, services: Services) -> None:
        self._services = services

    @property
    def plugin_names(self) -> tuple[str, ...]:
        """The plugins' names, in the order in which they are called."""
        return tuple(self.registry.plugins)

    @property
    def epochs(self) -> float | None:
        """The number of passes over the training set that the run will make, or None if its size is unknown."""
        return Schedule.from_args(self.args, self.dataset_size).epochs if self.dataset_size else None

    def plugins_with(self, hook: str) -> list[str]:
        """Return the names of the plugins that implement `hook`, in order."""
        return self.registry.plugins_with(hook)

    def model_key(self, plugin: str, name: str) -> str:
        """Return the run-wide key of the auxiliary model that `plugin` calls `name`."""
        return self.models.key(plugin, name)

    def describe_overrun(self, length: int, unit: Literal["steps", "batches"]) -> str | None:
        """Return a sentence that says so if the run ends before `length` steps or batches, and None otherwise."""
        if self.dataset_size is None and self.args.max_steps <= 0:
            return None
        return Schedule.from_args(self.args, self.dataset_size).describe_overrun(length, unit)

    def warn(self, message: str) -> None:
        """Pass a warning to `on_warning` if that is set, and otherwise log it on rank 0."""
        if self.on_warning is not None:
            self.on_warning(message)
        elif self.args.process_index == 0:
            logger.warning(message)

    # Building a batch

    def next_batch(
        self, step: int, progress: float, streamed: Sequence[Mapping[str, Any]] | None = None
    ) -> list[Group]:
        """Build the next batch, and return its groups with their advantages. Every rank must call this.

        Args:
            step: The number of optimiser steps taken so far.
            progress: `step` as a fraction of the run's total steps.
            streamed: For a streamed dataset, this batch's dataset rows. Otherwise the pipeline selects the prompts.
        """
        self.clock.start_batch(step, progress)
        self.sampled_groups, self.extra_steps = [], []
        groups = self._drop_skipped(self._collect_groups(self._count_prompts(), streamed))
        groups = self._shape_rewards(groups)
        groups = self._estimate_advantages(groups)
        groups = self._shape_advantages(groups)
        groups = self._assign_objective(groups)
        self.health.check_batch(groups)
        return groups

    def end_step(self, trained: Sequence[Group]) -> None:
        """Call every plugin's `end_step` with the groups that will be trained on. Every rank must call this."""
        for name in self.plugins_with("end_step"):
            self.registry.call(
                name, "end_step", hook_results.ignore_result, drawn=self.sampled_groups, trained=list(trained)
            )

    def queue_extra_step(self, plugin: str, groups: Sequence[Group], when: ExtraStepTiming) -> None:
        """Score the groups, give them advantages and add them to `extra_steps`. Every rank must call this."""
        if not self.registry.needs[plugin].further_steps or self.clock.update:
            raise ValueError(
                "run.further_step needs Needs.further_steps, and cannot be called once training on the batch has begun"
            )
        if when not in ("before", "after"):
            raise ValueError(f"`when` must be 'before' or 'after', not {when!r}")
        checked = [_attach_images(group) for group in hook_results.check_groups(groups, self.plugins_with("objective"))]
        scored = self._drop_skipped(self.services.score(checked))
        if any(rollout.awaits_advantage for group in scored for rollout in group.rollouts):
            scored = self._estimate_advantages(scored)
        if scored:
            self.extra_steps.append(ExtraStep(plugin, when, self._assign_objective(self.add_grpo_advantages(scored))))

    def summarize(self, seconds: float) -> list[PluginSummary]:
        """Return each plugin's final summary, for a run that took this many seconds."""
        summaries = []
        for name in self.plugin_names:
            summary = self.metrics.summarize(name, seconds)
            received_no_groups = (
                name in self.plugins_with("edit_groups") and name not in self._plugins_that_received_groups
            )
            if summary.idle_reason and received_no_groups and self._plugins_that_received_groups:
                summary = replace(summary, idle_reason="the plugins before it dropped every sampled group")
            summaries.append(summary)
        return summaries

    # Selecting prompts, sampling and editing

    def _count_prompts(self) -> int:
        """Return the number of prompts for this batch, after every plugin's `count_prompts`."""
        count = self.batch_prompts
        for name in self.plugins_with("count_prompts"):
            check = partial(hook_results.check_prompt_count, maximum=count)
            count = self.registry.call(name, "count_prompts", check, count=count)
        return count

    def _collect_groups(self, count: int, streamed: Sequence[Mapping[str, Any]] | None) -> list[Group]:
        """Sample and edit groups for `count` prompts. If a plugin has `keep_group`, replace the dropped ones."""
        if streamed is not None:
            first_id = (self.clock.batch - 1) * self.batch_prompts
            empty_groups = [Group(first_id + i, row, ()) for i, row in enumerate(streamed[:count])]
            return self.edit_groups(self._sample_rollouts(empty_groups))
        if self.plugins_with("keep_group"):
            return BatchRefiller(self, self.registry, self.health, self.edit_groups).fill(count)
        return self.edit_groups(self.generate_groups(self.select_prompts(count)))

    def select_prompts(self, count: int) -> list[int]:
        """Return the ids of up to `count` prompts that this batch has not sampled. Every rank must call this."""
        if self.dataset_size is None:
            raise UsageError("Prompts cannot be selected from a streamed dataset. Load it without streaming.")
        allowed = np.ones(self.dataset_size, dtype=np.bool_)
        allowed[[group.prompt_id for group in self.sampled_groups]] = False
        for name in self.plugins_with("filter_prompts"):
            check_subset = partial(hook_results.check_filtered_prompts, allowed=allowed)
            kept = self.registry.call(name, "filter_prompts", check_subset, candidates=np.flatnonzero(allowed))
            if kept.any() or self.sampled_groups:  # only a refill round may be left with no prompts
                allowed = kept
            else:
                self.registry.runs[name].warn(
                    "its filter_prompts leaves no prompt for a batch, so the filter is ignored for that batch."
                )
        count = min(count, int(np.count_nonzero(allowed)))
        plugins = self.plugins_with("select_prompts")
        if not plugins or not count:
            return self.prompt_sampler.take(count, allowed)
        check = partial(hook_results.check_selected_prompts, count=count, allowed=allowed)
        return self.registry.call(plugins[0], "select_prompts", check, count=count, candidates=np.flatnonzero(allowed))

    def generate_groups(self, prompt_ids: Sequence[int]) -> list[Group]:
        """Sample and score one group for each of these prompt ids. Every rank must call this."""
        return self._sample_rollouts([Group(int(i), self.dataset[int(i)], ()) for i in prompt_ids])

    def _sample_rollouts(self, empty_groups: Sequence[Group]) -> list[Group]:
        """Fill these empty groups with scored rollouts, and add them to `sampled_groups`."""
        requests = None
        if self.plugins_with("shape_requests"):
            requests = [self._shape_requests(group) for group in empty_groups]
        groups = [
            replace(group, drawn=group.rollouts) for group in self.services.generate_groups(empty_groups, requests)
        ]
        if any(rollout.length < len(rollout.completion_ids) for group in groups for rollout in group.rollouts):
            compatibility.refuse_single_turn_plugins(self.registry, "the episodes of this rollout_func")
        self.sampled_groups += groups
        self.health.check_sampled_groups(groups)
        return groups

    def _shape_requests(self, group: Group) -> list[Request]:
        """Return a group's sampling requests, after every plugin's `shape_requests`."""
        requests = [Request(group.prompt)] * self.args.num_generations
        check = partial(hook_results.check_requests, count=len(requests))
        for name in self.plugins_with("shape_requests"):
            requests = self.registry.call(name, "shape_requests", check, requests=requests, group=group)
        return requests

    def edit_groups(self, groups: list[Group]) -> list[Group]:
        """Call every plugin's `edit_groups`, and score the rollouts that each adds. Every rank must call this."""
        check = partial(hook_results.check_groups, objectives=self.plugins_with("objective"))
        for name in self.plugins_with("edit_groups"):
            prompts_before = {group.prompt_id for group in groups if group.drawn}
            if prompts_before:
                self._plugins_that_received_groups.add(name)
            groups = self.registry.call(name, "edit_groups", check, groups=groups)
            groups = [_attach_images(group) for group in groups]
            prompts_after = {group.prompt_id for group in groups if group.drawn}
            if prompts_before - prompts_after:
                self.health.record_drop(name)
            with self.metrics.timed(name):
                groups = self.services.score(groups)
            self.health.check_solutions(name, groups)
        return self._drop_unrescued(groups)

    def _drop_unrescued(self, groups: list[Group]) -> list[Group]:
        """Drop the groups that were passed to `Run.drop_unless_rescued` and have not been changed since."""
        marked, self.groups_to_drop = self.groups_to_drop, []
        for name, marked_group in marked:
            kept = [g for g in groups if (g.prompt_id, g.rollouts) != (marked_group.prompt_id, marked_group.rollouts)]
            self.registry.runs[name].count("groups_dropped", len(groups) - len(kept))
            if len(kept) < len(groups):
                self.health.record_drop(name)
            groups = kept
        return groups

    def _drop_skipped(self, groups: list[Group]) -> list[Group]:
        """Drop the placeholders for requests that vLLM skipped, so that they do not count in any denominator."""
        if not (self.args.use_vllm and self.plugin_names):
            return groups
        kept = [
            group.with_rollouts([rollout for rollout in group.rollouts if not was_skipped(rollout)]) for group in groups
        ]
        return [group for group in kept if group.rollouts]

    # From rewards to advantages

    def _shape_rewards(self, groups: list[Group]) -> list[Group]:
        """Call every plugin's `shape_rewards`."""
        check = hook_results.check_named_rewards if self._normalizes_each_reward else hook_results.check_same_rollouts
        for name in self.plugins_with("shape_rewards"):
            shaped = self._call_shaping_hook(name, "shape_rewards", check, groups)
            groups = [merge_near_ties(group, self.services.reward_weights) for group in shaped]
        return groups

    def _estimate_advantages(self, groups: list[Group]) -> list[Group]:
        """Give every rollout an advantage: from a plugin's `estimate_advantages` if there is one, else GRPO's."""
        plugins = self.plugins_with("estimate_advantages")
        if not plugins:
            return self.add_grpo_advantages(groups)

        def estimate(pending: list[Group]) -> list[Advantage]:
            check = partial(hook_results.check_estimates, groups=pending)
            return self.registry.call(plugins[0], "estimate_advantages", check, groups=pending)

        return apply_estimator(groups, estimate)

    def add_grpo_advantages(self, groups: Sequence[Group]) -> list[Group]:
        """Give GRPO's advantage, under the run's settings, to every rollout that has no advantage yet."""
        reward_weights = self.services.reward_weights if self._normalizes_each_reward else None
        return compute_advantages(groups, self.args.scale_rewards, reward_weights)

    def _shape_advantages(self, groups: list[Group]) -> list[Group]:
        """Call every plugin's `shape_advantages`."""
        for name in self.plugins_with("shape_advantages"):
            groups = self._call_shaping_hook(name, "shape_advantages", hook_results.check_shaped_advantages, groups)
        return groups

    def _call_shaping_hook(
        self, name: str, hook: str, check: Callable[..., list[Group]], groups: list[Group]
    ) -> list[Group]:
        """Call a hook that must keep the groups' rollouts, and use `check` to compare its result with its input."""
        check_result = partial(check, objectives=self.plugins_with("objective"), before=groups)
        return self.registry.call(name, hook, check_result, groups=groups)

    def _assign_objective(self, groups: list[Group]) -> list[Group]:
        """If a plugin has `Needs.all_rows`, assign its objective to the rollouts that have none."""
        plugins = self.registry.whole_loss_plugins
        if not plugins:
            return groups
        return [
            group.with_rollouts([_with_objective(rollout, plugins[0]) for rollout in group.rollouts])
            for group in groups
        ]


def _attach_images(group: Group) -> Group:
    """Attach images to rollouts that a plugin built without them, from other rollouts with the same prompt."""
    images = {rollout.prompt_ids: rollout.images for rollout in (*group.drawn, *group.rollouts) if rollout.images}
    if not images:
        return group
    rollouts = [
        rollout if rollout.images else rollout.replace(images=images.get(rollout.prompt_ids, ()))
        for rollout in group.rollouts
    ]
    return group.with_rollouts(rollouts)


def _with_objective(rollout: Rollout, objective: str) -> Rollout:
    """Assign the objective, unless the rollout already has one or has neither a reward nor an advantage."""
    has_no_signal = rollout.reward is None and not rollout.has_advantage
    if rollout.objective or has_no_signal:
        return rollout
    return rollout.replace(objective=objective)
