"""The stages that turn prompts into the groups of one batch. They run alike on every rank."""

import logging
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from trl_ext.clock import Clock
from trl_ext.engine import checks, compatibility, further_steps
from trl_ext.engine.advantages import estimated, with_advantages
from trl_ext.engine.filling import Filling
from trl_ext.engine.further_steps import FurtherStep, When
from trl_ext.engine.other_models import INITIAL, ModelTable
from trl_ext.engine.prompts import Cursor
from trl_ext.engine.roster import Roster
from trl_ext.engine.schedule import Schedule, warm_up_steps
from trl_ext.engine.ties import tied
from trl_ext.engine.watch import Watch
from trl_ext.episodes import Agent
from trl_ext.errors import UsageError
from trl_ext.host import Services
from trl_ext.ledger import Ledger, Outcome
from trl_ext.plugin import Plugin
from trl_ext.types import Advantage, Group, Request, Rollout, was_skipped

logger = logging.getLogger("trl_ext")


class Pipeline:
    """A run's plugins and the stages that call them. It is the `Host` of each plugin's `Run`.

    Building one runs every plugin's `setup`, and refuses what cannot work. That needs no model.
    """

    def __init__(
        self, plugins: Mapping[str, Plugin], args: Any, dataset: Any, quiet: bool = False, agent: Agent | None = None
    ) -> None:
        self.args, self.dataset, self.quiet, self.agent = args, dataset, quiet, agent or Agent()
        self.size = len(dataset) if isinstance(dataset, Sized) else None
        self.batch_prompts: int = args.generation_batch_size // args.num_generations
        self.clock, self.ledger = Clock(), Ledger()
        self.drawn: list[Group] = []
        """Every group drawn for the current batch, unedited, dropped ones too."""
        self.doomed: list[tuple[str, Group]] = []
        """The groups passed to `Run.drop_unless_rescued` in this round, each with the name of its editor."""
        self.further_steps: list[FurtherStep] = []
        """Those that plugins have asked for with the current batch."""
        self._services: Services | None = None
        self._normalises_first = args.multi_objective_aggregation == "normalize_then_sum"
        self.roster = Roster(plugins, self)
        self.rewind()

        compatibility.check_size(dataset, args)
        if outlasted := self.outlasted_by(warm_up_steps(args), "steps"):
            self.warn(f"learning_rate: {outlasted} The warm-up never reaches the full rate. Lower warmup_steps.")
        self.roster.set_up()
        compatibility.check(self.roster, args, dataset, lambda name, message: self.roster.runs[name].warn(message))
        compatibility.check_agent(self.roster, self.agent, has_dataset=dataset is not None)
        self.uses_reference = bool(args.beta) or any(needs.reference for needs in self.roster.needs.values())
        further_steps.check(self.roster, args)
        self.models = ModelTable(self.roster.needs, args)
        self.loads_reference = INITIAL in self.models.models or (self.uses_reference and not self.models.reference)
        """Whether the trainer must keep the initial policy. A snapshot may stand in for it."""

    def rewind(self) -> None:
        """Go back to the start of the run."""
        self.clock.go_to()
        self.ledger.restart()
        self.cursor = Cursor(self.size or 0, self.args.seed, self.args.shuffle_dataset)
        self.watch = Watch(self, self.roster, self.with_advantages)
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
    def names(self) -> tuple[str, ...]:
        """The plugins' names, in recipe order."""
        return tuple(self.roster.plugins)

    def owners(self, hook: str) -> list[str]:
        return self.roster.owners(hook)

    def model_key(self, plugin: str, name: str) -> str:
        return self.models.key(plugin, name)

    def outlasted_by(self, length: int, unit: Literal["steps", "batches"]) -> str | None:
        """The start of a warning, if the run is known to be shorter than that."""
        if self.size is None and self.args.max_steps <= 0:
            return None
        return Schedule.of(self.args, self.size).outlasted_by(length, unit)

    def warn(self, message: str) -> None:
        if self.args.process_index == 0 and not self.quiet:
            logger.warning(message)

    # One batch, from the top

    def next_batch(
        self, step: int, progress: float, streamed: Sequence[Mapping[str, Any]] | None = None
    ) -> list[Group]:
        """The groups to train on, with their advantages. `streamed` holds the rows of a dataset without an index."""
        self.clock.start_batch(step, progress)
        self.drawn, self.further_steps = [], []
        groups = self._without_skipped(self._gather_groups(self._count_prompts(), streamed))
        groups = self._shape_rewards(groups)
        groups = self._estimate_advantages(groups)
        groups = self._shape_advantages(groups)
        groups = self._assign_objective(groups)
        self.watch.see_batch(groups)
        return groups

    def end_step(self, trained: Sequence[Group]) -> None:
        for name in self.owners("end_step"):
            self.roster.call(name, "end_step", checks.nothing, drawn=self.drawn, trained=list(trained))

    def queue_step(self, plugin: str, groups: Sequence[Group], when: When) -> None:
        """Make the groups ready for a further optimiser step, which the driver takes."""
        if not self.roster.needs[plugin].further_steps or self.clock.update:
            raise ValueError("run.further_step needs Needs.further_steps, and a batch that is not yet being trained on")
        if when not in ("before", "after"):
            raise ValueError(f"a further step comes 'before' or 'after', not {when!r}")
        checked = [_with_images(group) for group in checks.groups(groups, self.owners("objective"))]
        scored = self._without_skipped(self.services.score(checked))
        if any(row.awaits_advantage for group in scored for row in group.rollouts):
            scored = self._estimate_advantages(scored)
        if scored:
            self.further_steps.append(FurtherStep(plugin, when, self._assign_objective(self.with_advantages(scored))))

    def outcomes(self, seconds: float) -> list[Outcome]:
        """The closing summary of a run that took this long."""
        outcomes = []
        for name in self.names:
            outcome = self.ledger.outcome(name, seconds)
            was_starved = name in self.owners("edit_groups") and name not in self._editors_with_work
            if outcome.idle_reason and was_starved and self._editors_with_work:
                outcome = replace(outcome, idle_reason="the plugins before it dropped every group that was drawn")
            outcomes.append(outcome)
        return outcomes

    # Choosing, drawing and editing

    def _count_prompts(self) -> int:
        count = self.batch_prompts
        for name in self.owners("count_prompts"):
            count = self.roster.call(name, "count_prompts", partial(checks.count, most=count), count=count)
        return count

    def _gather_groups(self, count: int, streamed: Sequence[Mapping[str, Any]] | None) -> list[Group]:
        """The batch's groups for `count` prompts: drawn, edited, and filtered if a plugin filters."""
        if streamed is not None:
            first_id = (self.clock.batch - 1) * self.batch_prompts
            return self.edit(self._draw([Group(first_id + i, row, ()) for i, row in enumerate(streamed[:count])]))
        if self.owners("keep_group"):
            return Filling(self, self.roster, self.watch, self.edit).fill(count)
        return self.edit(self.draw(self.select(count)))

    def select(self, count: int) -> list[int]:
        """Up to `count` prompts that this batch has not drawn yet."""
        if self.size is None:
            raise UsageError("A streamed dataset cannot be drawn from at will. Load it without streaming.")
        allowed = np.ones(self.size, dtype=np.bool_)
        allowed[[group.prompt_id for group in self.drawn]] = False
        for name in self.owners("filter_prompts"):
            check_subset = partial(checks.subset, allowed=allowed)
            kept = self.roster.call(name, "filter_prompts", check_subset, candidates=np.flatnonzero(allowed))
            if kept.any() or self.drawn:  # a refill may come up empty, but not a batch's first round
                allowed = kept
            else:
                self.roster.runs[name].warn(
                    "its filter_prompts leaves no prompt for some batch, so that batch ignores it."
                )
        count = min(count, int(np.count_nonzero(allowed)))
        owners = self.owners("select_prompts")
        if not owners or not count:
            return self.cursor.take(count, allowed)
        check = partial(checks.prompt_ids, count=count, allowed=allowed)
        return self.roster.call(owners[0], "select_prompts", check, count=count, candidates=np.flatnonzero(allowed))

    def draw(self, prompt_ids: Sequence[int]) -> list[Group]:
        """A sampled and scored group for each of these prompts of the training set."""
        return self._draw([Group(int(i), self.dataset[int(i)], ()) for i in prompt_ids])

    def _draw(self, prompts: Sequence[Group]) -> list[Group]:
        requests = None
        if self.owners("shape_requests"):
            requests = [self._shape_requests(group) for group in prompts]
        groups = [replace(group, drawn=group.rollouts) for group in self.services.draw(prompts, requests)]
        if any(row.length < len(row.completion_ids) for group in groups for row in group.rollouts):
            compatibility.refuse_single_turn_plugins(self.roster, "the episodes of this rollout_func")
        self.drawn += groups
        self.watch.see_drawn(groups)
        return groups

    def _shape_requests(self, group: Group) -> list[Request]:
        requests = [Request(group.prompt)] * self.args.num_generations
        check = partial(checks.requests, count=len(requests))
        for name in self.owners("shape_requests"):
            requests = self.roster.call(name, "shape_requests", check, requests=requests, group=group)
        return requests

    def edit(self, groups: list[Group]) -> list[Group]:
        """The groups after every plugin's `edit_groups`, with all new rows scored."""
        check = partial(checks.groups, objectives=self.owners("objective"))
        for name in self.owners("edit_groups"):
            drawn_before = {group.prompt_id for group in groups if group.drawn}
            if drawn_before:
                self._editors_with_work.add(name)
            groups = self.roster.call(name, "edit_groups", check, groups=groups)
            groups = [_with_images(group) for group in groups]
            drawn_after = {group.prompt_id for group in groups if group.drawn}
            if drawn_before - drawn_after:
                self.watch.dropped_by(name)
            with self.ledger.timed(name):
                groups = self.services.score(groups)
            self.watch.see_solutions(name, groups)
        return self._without_doomed(groups)

    def _without_doomed(self, groups: list[Group]) -> list[Group]:
        """The groups, less those that an editor has given up and that no later one has changed."""
        doomed, self.doomed = self.doomed, []
        for name, given_up in doomed:
            kept = [g for g in groups if (g.prompt_id, g.rollouts) != (given_up.prompt_id, given_up.rollouts)]
            self.roster.runs[name].count("groups_dropped", len(groups) - len(kept))
            if len(kept) < len(groups):
                self.watch.dropped_by(name)
            groups = kept
        return groups

    def _without_skipped(self, groups: list[Group]) -> list[Group]:
        """The groups, less the rows of plugins' requests that vLLM skipped, which must count in no denominator."""
        if not (self.args.use_vllm and self.names):
            return groups
        kept = [group.with_rollouts([row for row in group.rollouts if not was_skipped(row)]) for group in groups]
        return [group for group in kept if group.rollouts]

    # From rewards to advantages

    def _shape_rewards(self, groups: list[Group]) -> list[Group]:
        check = checks.with_named_rewards if self._normalises_first else checks.same_rows
        for name in self.owners("shape_rewards"):
            shaped = self._shape(name, "shape_rewards", check, groups)
            groups = [tied(group, self.services.reward_weights) for group in shaped]
        return groups

    def _estimate_advantages(self, groups: list[Group]) -> list[Group]:
        owners = self.owners("estimate_advantages")
        if not owners:
            return self.with_advantages(groups)

        def estimate(asked: list[Group]) -> list[Advantage]:
            check = partial(checks.estimates, groups=asked)
            return self.roster.call(owners[0], "estimate_advantages", check, groups=asked)

        return estimated(groups, estimate)

    def with_advantages(self, groups: Sequence[Group]) -> list[Group]:
        """The groups with plain GRPO's advantages, under the run's settings."""
        per_reward = self.services.reward_weights if self._normalises_first else None
        return with_advantages(groups, self.args.scale_rewards, per_reward)

    def _shape_advantages(self, groups: list[Group]) -> list[Group]:
        for name in self.owners("shape_advantages"):
            groups = self._shape(name, "shape_advantages", checks.with_advantages, groups)
        return groups

    def _shape(self, name: str, hook: str, check: Callable[..., list[Group]], groups: list[Group]) -> list[Group]:
        checked = partial(check, objectives=self.owners("objective"), before=groups)
        return self.roster.call(name, hook, checked, groups=groups)

    def _assign_objective(self, groups: list[Group]) -> list[Group]:
        """Name the plugin that replaces the whole loss, if there is one, in every row that is free for it."""
        owners = self.roster.whole_loss_owners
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
