"""The stages that turn prompts into the groups of one update. They run alike on every rank."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from trl_ext.engine import checks
from trl_ext.engine.advantages import with_advantages
from trl_ext.engine.hooks import Hooks
from trl_ext.engine.ledger import Ledger
from trl_ext.engine.prompts import Cursor
from trl_ext.engine.run import Run, Services
from trl_ext.errors import PluginError, UsageError, require_columns
from trl_ext.plugin import Needs, Plugin
from trl_ext.types import Group

T = TypeVar("T")
logger = logging.getLogger("trl_ext")


def check_size(dataset: Any, args: Any) -> None:
    """Stock TRL would train for no steps, and say nothing. Of a stream, one batch is read."""
    prompts = args.generation_batch_size // args.num_generations
    if dataset is None:
        return
    size = len(dataset) if isinstance(dataset, Sized) else sum(1 for _ in islice(dataset, prompts))
    if not size:
        raise UsageError("The training set is empty. Check the file, the split and any filter.")
    if size < prompts:
        raise UsageError(
            f"The training set has {size} prompts, but one batch takes {prompts} "
            "(generation_batch_size / num_generations). Add prompts, or lower the batch size."
        )


class Pipeline:
    """Building one runs every plugin's `setup`, and refuses what cannot work. That needs no model."""

    def __init__(self, plugins: Mapping[str, Plugin], args: Any, dataset: Any, quiet: bool = False) -> None:
        self.plugins, self.args, self.dataset, self._quiet = plugins, args, dataset, quiet
        self.size = len(dataset) if isinstance(dataset, Sized) else None
        self.batch_prompts: int = args.generation_batch_size // args.num_generations
        self.hooks, self.ledger = Hooks(plugins), Ledger()
        self.runs = {name: Run(name, self) for name in plugins}
        self._services: Services | None = None
        self.fresh: list[Group] = []
        self.rewind()
        check_size(dataset, args)
        self.needs = dict.fromkeys(plugins, Needs())
        for name in self.hooks.owners("setup"):
            self.needs[name] = self.call(name, "setup", checks.needs)
        for name in plugins:
            self._check_needs(name)
        self._objective = self._default_objective()

    def rewind(self) -> None:
        """Go back to the first batch."""
        self.step, self.progress, self.batches = 0, 0.0, 0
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
        self.step, self.progress, self.fresh = step, progress, []
        self.batches += 1
        if streamed is not None:
            start = (self.batches - 1) * self.batch_prompts
            groups = self._edit(self._sample([Group(start + i, row, ()) for i, row in enumerate(streamed)]))
        elif self.hooks.owners("keep_group"):
            groups = self._fill()
        else:
            groups = self._edit(self.draw(self.select(self.batch_prompts)))
        groups = self.with_advantages(groups)
        for name in self.hooks.owners("shape_advantages"):
            check = partial(checks.shaped_groups, objectives=self.hooks.owners("objective"), before=groups)
            groups = self.call(name, "shape_advantages", check, groups=list(groups))
        if self._objective is None:
            return groups
        return [
            g.with_rollouts([r.replace(objective=r.objective or self._objective) for r in g.rollouts]) for g in groups
        ]

    def with_advantages(self, groups: Sequence[Group]) -> list[Group]:
        normalise_first = self.args.multi_objective_aggregation == "normalize_then_sum"
        per_reward = self.services.reward_weights if normalise_first else None
        return with_advantages(groups, self.args.scale_rewards, per_reward)

    def end_step(self, trained: Sequence[Group]) -> None:
        for name in self.hooks.owners("end_step"):
            self.call(name, "end_step", lambda _: None, fresh=list(self.fresh), trained=list(trained))

    def select(self, count: int) -> list[int]:
        """Up to `count` prompts that this batch has not drawn yet."""
        if self.size is None:
            raise UsageError("A streamed dataset cannot be drawn from at will. Load it without streaming.")
        allowed = np.ones(self.size, dtype=np.bool_)
        allowed[[group.prompt_id for group in self.fresh]] = False
        for name in self.hooks.owners("filter_prompts"):
            check_subset = partial(checks.subset, allowed=allowed)
            kept = self.call(name, "filter_prompts", check_subset, candidates=np.flatnonzero(allowed))
            if not kept.any() and not self.fresh:
                self.runs[name].warn("it would leave a batch with no prompt, so it is passed over there.")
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
        groups = [replace(group, drawn=group.rollouts) for group in self.services.draw(prompts)]
        self.fresh += groups
        return groups

    def _edit(self, groups: list[Group]) -> list[Group]:
        check = partial(checks.groups, objectives=self.hooks.owners("objective"))
        for name in self.hooks.owners("edit_groups"):
            groups = self.call(name, "edit_groups", check, groups=list(groups))
            with self.ledger.timed(name):
                groups = self.services.score(groups)
        return groups

    def _fill(self) -> list[Group]:
        """Draw, edit and filter in rounds, until enough prompts have kept a group."""
        filters = self.hooks.owners("keep_group")
        cap = min((self.needs[name].max_rounds for name in filters if self.needs[name].max_rounds), default=None)
        per_round = max(self.needs[name].prompts_per_round or self.batch_prompts for name in filters)
        kept: list[Group] = []
        filled: list[int] = []
        rounds = 0
        while len(filled) < self.batch_prompts and rounds != cap and (ids := self.select(per_round)):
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
        shortfall = max(self.batch_prompts - len(filled), 0)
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
        surplus = set(filled[self.batch_prompts :])
        return [group for group in kept if group.prompt_id not in surplus]

    def _keeps(self, name: str, group: Group) -> bool:
        keep = self.call(name, "keep_group", checks.verdict, group=group)
        self.runs[name].count("groups_dropped", not keep)
        return keep

    def _default_objective(self) -> str | None:
        names = [name for name in self.hooks.owners("objective") if self.needs[name].all_rows]
        if not names:
            return None
        if len(names) > 1:
            raise UsageError(f"Plugins {names[0]!r} and {names[1]!r} clash: each replaces the whole loss. Remove one.")
        args = self.args
        lost = {
            "the vLLM correction": args.use_vllm and args.vllm_importance_sampling_correction,
            "importance_sampling_level": args.importance_sampling_level != "token",
            f"the surrogate of {args.loss_type}": args.loss_type in ("cispo", "sapo", "vespo"),
            "top_entropy_quantile": args.top_entropy_quantile < 1,
        }
        for setting, is_set in lost.items():
            if is_set:
                self.runs[names[0]].warn(f"it replaces TRL's policy loss, so {setting} has no effect.")
        return names[0]

    def _check_needs(self, name: str) -> None:
        needs = self.needs[name]
        for other in needs.conflicts:
            if other in self.plugins:
                raise UsageError(f"Plugins {name!r} and {other!r} clash: they cannot run together. Remove one.")
        order, editors = list(self.plugins), self.hooks.owners("edit_groups")
        for other in order[order.index(name) + 1 :]:
            if other in needs.after:
                raise UsageError(f"Plugin {name!r} would leave {other!r} little to work on. List {other!r} first.")
        if needs.first_editor and editors[:1] not in ([], [name]):
            raise UsageError(f"Plugin {name!r} adds groups that {editors[0]!r} would not see. List {name!r} first.")
        if self.dataset is None:
            return
        if needs.columns:
            require_columns(f"Plugin {name!r}", needs.columns, next(iter(self.dataset)))
        for column in needs.columns if self.size else ():
            if not any(Group(0, row, ()).texts(column) for row in self.dataset):
                raise UsageError(f"Plugin {name!r} reads the column {column!r}, which is empty in every row. Fill it.")
        chooses = any(name in self.hooks.owners(hook) for hook in ("filter_prompts", "select_prompts", "keep_group"))
        if self.size is None and (needs.prompt_ids or chooses):
            raise UsageError(
                f"Plugin {name!r} must choose or recognise prompts, which a streamed dataset does not allow. "
                "Load the dataset without streaming."
            )
