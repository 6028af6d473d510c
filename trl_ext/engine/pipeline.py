"""The stages that turn prompts into the groups of one update. They run alike on every rank."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from trl_ext.engine import checks, compatibility
from trl_ext.engine.advantages import estimated, with_advantages
from trl_ext.engine.hooks import Hooks
from trl_ext.engine.ledger import Ledger
from trl_ext.engine.prompts import Cursor
from trl_ext.engine.run import Run, Services
from trl_ext.errors import PluginError, UsageError
from trl_ext.plugin import Needs, Plugin
from trl_ext.types import Group, Request, Rollout

T = TypeVar("T")
logger = logging.getLogger("trl_ext")


def _claimed(rollout: Rollout, objective: str) -> Rollout:
    says_nothing = rollout.reward is None and not rollout.has_advantage
    return rollout if rollout.objective or says_nothing else rollout.replace(objective=objective)


class Pipeline:
    """Building one runs every plugin's `setup`, and refuses what cannot work. That needs no model."""

    def __init__(self, plugins: Mapping[str, Plugin], args: Any, dataset: Any, quiet: bool = False) -> None:
        self.plugins, self.args, self.dataset, self._quiet = plugins, args, dataset, quiet
        self.size = len(dataset) if isinstance(dataset, Sized) else None
        self.batch_prompts: int = args.generation_batch_size // args.num_generations
        self._normalises_first = args.multi_objective_aggregation == "normalize_then_sum"
        self.hooks, self.ledger = Hooks(plugins), Ledger()
        self.runs = {name: Run(name, self) for name in plugins}
        self._services: Services | None = None
        self.drawn: list[Group] = []
        self.rewind()
        compatibility.check_size(dataset, args)
        self.needs = dict.fromkeys(plugins, Needs())
        for name in self.hooks.owners("setup"):
            self.needs[name] = self.call(name, "setup", checks.needs)
            for hook in self.needs[name].unused_hooks:
                self.hooks.drop(name, hook)
        self.whole_loss_owners = [name for name in self.hooks.owners("objective") if self.needs[name].all_rows]
        self.uses_reference = bool(args.beta) or any(needs.reference for needs in self.needs.values())
        compatibility.check(self)

    def rewind(self) -> None:
        """Go back to the first batch."""
        self.step, self.progress, self.batches = 0, 0.0, 0
        self.iteration = 0
        """How many times the current rows have been trained on before (see `num_iterations`)."""
        self.update = 0
        """Counts the updates on the current batch from 1, and is 0 while the batch is built."""
        self.cursor = Cursor(self.size or 0, self.args.seed, self.args.shuffle_dataset)

    @property
    def services(self) -> Services:
        if self._services is None:
            raise RuntimeError("services are not available in setup, which runs before the model loads")
        return self._services

    @services.setter
    def services(self, services: Services) -> None:
        self._services = services

    def call(self, name: str, hook: str, check: Callable[[Any], T], **arguments: Any) -> T:
        """Call one plugin's hook, and pass its result through `check`. Where all ranks call it, all get its error."""
        alone = self.ledger.on_micro_batch or hook in ("setup", "state_dict")
        with nullcontext() if alone else self.services.together():
            return self._call(name, hook, check, arguments)

    def _call(self, name: str, hook: str, check: Callable[[Any], T], arguments: Mapping[str, Any]) -> T:
        try:
            with self.ledger.timed(name):
                return check(self.hooks.call(name, hook, {"run": self.runs[name], **arguments}))
        except PluginError:
            raise
        except UsageError as error:
            raise UsageError(f"Plugin {name!r}: {error}") from error
        except Exception as error:
            raise self.failure(name, f"{hook}: {type(error).__name__}: {error}") from error

    def warn(self, message: str) -> None:
        if self.args.process_index == 0 and not self._quiet:
            logger.warning(message)

    def failure(self, name: str, what: str) -> PluginError:
        return PluginError(f"At step {self.step}, plugin {name!r} failed in {what}")

    def next_batch(
        self, step: int, progress: float, streamed: Sequence[Mapping[str, Any]] | None = None
    ) -> list[Group]:
        """The groups to train on, with their advantages. `streamed` holds the rows of a dataset without an index."""
        self.step, self.progress, self.iteration, self.drawn = step, progress, 0, []
        self.batches, self.update = self.batches + 1, 0
        count = self.batch_prompts
        for name in self.hooks.owners("count_prompts"):
            count = self.call(name, "count_prompts", partial(checks.count, most=count), count=count)
        if streamed is not None:
            start = (self.batches - 1) * self.batch_prompts
            groups = self._edit(self._sample([Group(start + i, row, ()) for i, row in enumerate(streamed[:count])]))
        elif self.hooks.owners("keep_group"):
            groups = self._fill(count)
        else:
            groups = self._edit(self.draw(self.select(count)))
        check = checks.with_named_rewards if self._normalises_first else checks.same_rows
        groups = self._estimate(self._shape("shape_rewards", check, groups))
        groups = self._shape("shape_advantages", checks.with_advantages, groups)
        for name in self.whole_loss_owners:
            groups = [group.with_rollouts([_claimed(row, name) for row in group.rollouts]) for group in groups]
        return groups

    def _shape(self, hook: str, check: Callable[..., list[Group]], groups: list[Group]) -> list[Group]:
        for name in self.hooks.owners(hook):
            checked = partial(check, objectives=self.hooks.owners("objective"), before=groups)
            groups = self.call(name, hook, checked, groups=list(groups))
        return groups

    def _estimate(self, groups: list[Group]) -> list[Group]:
        owners = self.hooks.owners("estimate_advantages")
        if not owners:
            return self.with_advantages(groups)
        return estimated(
            groups,
            lambda asked: self.call(
                owners[0], "estimate_advantages", partial(checks.estimates, groups=asked), groups=list(asked)
            ),
        )

    def with_advantages(self, groups: Sequence[Group]) -> list[Group]:
        per_reward = self.services.reward_weights if self._normalises_first else None
        return with_advantages(groups, self.args.scale_rewards, per_reward)

    def end_step(self, trained: Sequence[Group]) -> None:
        for name in self.hooks.owners("end_step"):
            self.call(name, "end_step", lambda _: None, drawn=list(self.drawn), trained=list(trained))

    def select(self, count: int) -> list[int]:
        """Up to `count` prompts that this batch has not drawn yet."""
        if self.size is None:
            raise UsageError("A streamed dataset cannot be drawn from at will. Load it without streaming.")
        allowed = np.ones(self.size, dtype=np.bool_)
        allowed[[group.prompt_id for group in self.drawn]] = False
        for name in self.hooks.owners("filter_prompts"):
            check_subset = partial(checks.subset, allowed=allowed)
            kept = self.call(name, "filter_prompts", check_subset, candidates=np.flatnonzero(allowed))
            if not kept.any() and not self.drawn:
                self.runs[name].warn("its filter_prompts leaves no prompt for some batch, so that batch ignores it.")
                continue
            allowed = kept
        count = min(count, int(np.count_nonzero(allowed)))
        owners = self.hooks.owners("select_prompts")
        if not owners or not count:
            return self.cursor.take(count, allowed)
        check = partial(checks.prompt_ids, count=count, allowed=allowed)
        return self.call(owners[0], "select_prompts", check, count=count, candidates=np.flatnonzero(allowed))

    def draw(self, prompt_ids: Sequence[int]) -> list[Group]:
        return self._sample([Group(int(i), self.dataset[int(i)], ()) for i in prompt_ids])

    def _sample(self, prompts: Sequence[Group]) -> list[Group]:
        requests = [self._requests(group) for group in prompts] if self.hooks.owners("shape_requests") else None
        groups = [replace(group, drawn=group.rollouts) for group in self.services.draw(prompts, requests)]
        self.drawn += groups
        return groups

    def _requests(self, group: Group) -> list[Request]:
        requests = [Request(group.prompt)] * self.args.num_generations
        check = partial(checks.requests, count=len(requests))
        for name in self.hooks.owners("shape_requests"):
            requests = self.call(name, "shape_requests", check, requests=requests, group=group)
        return requests

    def _edit(self, groups: list[Group]) -> list[Group]:
        check = partial(checks.groups, objectives=self.hooks.owners("objective"))
        for name in self.hooks.owners("edit_groups"):
            groups = self.call(name, "edit_groups", check, groups=list(groups))
            with self.ledger.timed(name):
                groups = self.services.score(groups)
        return groups

    def _fill(self, count: int) -> list[Group]:
        """Draw, edit and filter in rounds, until enough prompts have kept a group."""
        filters = self.hooks.owners("keep_group")
        cap = min((self.needs[name].max_rounds for name in filters if self.needs[name].max_rounds), default=None)
        per_round = max(self.needs[name].prompts_per_round or count for name in filters)
        kept: list[Group] = []
        filled: list[int] = []
        rounds = 0
        while len(filled) < count and rounds != cap and (ids := self.select(per_round)):
            with self.ledger.timed(filters[0]) if rounds else nullcontext():
                drawn = self.draw(ids)
            edited = self._edit(drawn)
            survivors = [group for group in edited if all(self._keeps(name, group) for name in filters)]
            kept += survivors
            # A plugin's own group stands for its prompt only where an editor has taken the drawn one away.
            stood_in = set(ids) - {group.prompt_id for group in edited if group.drawn}
            alive = [group.prompt_id for group in survivors if group.drawn or group.prompt_id in stood_in]
            filled = list(dict.fromkeys(filled + alive))
            rounds += 1
        shortfall = max(count - len(filled), 0)
        for name in filters:
            run = self.runs[name]
            run.log("rounds", rounds)
            run.log("shortfall", shortfall)
            if shortfall:
                limit = f"the cap of {cap} rounds" if rounds == cap else "the end of the dataset"
                run.warn(
                    f"reached {limit} before the batch was full, so the step trains on the groups that were kept. "
                    f"The metric {name}/shortfall counts the missing prompts at every step."
                )
        surplus = set(filled[count:])
        return [group for group in kept if group.prompt_id not in surplus or self._is_stored(group)]

    def _is_stored(self, group: Group) -> bool:
        """Whether it comes from earlier steps alone, and is no sibling of a drawn group: those share their row."""
        is_old = all(rollout.step < self.step for rollout in group.rollouts)
        return is_old and not any(group.row is drawn.row for drawn in self.drawn)

    def _keeps(self, name: str, group: Group) -> bool:
        keep = self.call(name, "keep_group", checks.verdict, group=group)
        self.runs[name].count("groups_dropped", not keep)
        return keep
