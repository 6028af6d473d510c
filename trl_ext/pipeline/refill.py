"""Fills a batch under `keep_group`: draws, edits and filters in rounds, until enough prompts have kept a group."""

import math
from collections.abc import Callable
from contextlib import nullcontext

from trl_ext.api.host import Host
from trl_ext.api.plugin import Needs
from trl_ext.api.types import Group
from trl_ext.pipeline import hook_results
from trl_ext.pipeline.health import HealthChecks
from trl_ext.pipeline.hooks import PluginRegistry


class BatchRefiller:
    def __init__(
        self, host: Host, roster: PluginRegistry, watch: HealthChecks, edit: Callable[[list[Group]], list[Group]]
    ) -> None:
        self._host, self._roster, self._watch, self._edit = host, roster, watch, edit
        self._filters = roster.plugins_with("keep_group")

    def fill(self, count: int) -> list[Group]:
        """The kept groups of up to `count` prompts, and any kept groups that belong to no prompt which was drawn."""
        needs = [self._roster.needs[name] for name in self._filters]
        cap = min((need.max_rounds for need in needs if need.max_rounds), default=None)
        per_round = max(need.prompts_per_round or count for need in needs)

        kept: list[Group] = []
        filled: list[int] = []  # the prompts that have a place in the batch, each once, in the order of drawing
        rounds = 0
        while len(filled) < count and rounds != cap:
            ids = self._host.select_prompts(per_round)
            if not ids:
                break
            survivors, newly_filled = self._round(ids, is_refill=rounds > 0)
            kept += survivors
            filled = list(dict.fromkeys(filled + newly_filled))
            rounds += 1
            missing, kept_share = count - len(filled), len(set(newly_filled)) / len(ids)
            per_round = max(_refill_size(need, count, missing, kept_share) for need in needs)
        self._report(rounds, cap, shortfall=max(count - len(filled), 0))

        # What an editor added for a prompt goes with that prompt, unless the batch has a place that nothing else fills.
        stand_ins = [group.prompt_id for group in kept if self._is_of_a_drawn_prompt(group) and _can_teach(group)]
        candidates = list(dict.fromkeys(filled + stand_ins))
        chosen = set(candidates[:count])
        return [group for group in kept if group.prompt_id in chosen or not self._is_of_a_drawn_prompt(group)]

    def _round(self, ids: list[int], is_refill: bool) -> tuple[list[Group], list[int]]:
        """The groups that the filters keep, and the prompts that fill a place by them."""
        with self._host.metrics.timed(self._filters[0]) if is_refill else nullcontext():
            drawn = self._host.generate_groups(ids)
        edited = self._edit(drawn)
        survivors = [group for group in edited if all(self._keeps(name, group) for name in self._filters)]
        # A plugin's own group stands for its prompt only where an editor has taken the drawn one away.
        taken_away = set(ids) - {group.prompt_id for group in edited if group.drawn}
        return survivors, [group.prompt_id for group in survivors if group.drawn or group.prompt_id in taken_away]

    def _keeps(self, name: str, group: Group) -> bool:
        keep = self._roster.call(name, "keep_group", hook_results.check_bool, group=group)
        self._roster.runs[name].count("groups_dropped", not keep)
        if not keep:
            self._watch.record_drop(name)
        return keep

    def _report(self, rounds: int, cap: int | None, shortfall: int) -> None:
        for name in self._filters:
            run = self._roster.runs[name]
            run.log("rounds", rounds)
            run.log("shortfall", shortfall)
            if shortfall:
                limit = f"the cap of {cap} rounds" if rounds == cap else "the end of the dataset"
                run.warn(
                    f"reached {limit} before the batch was full, so the step trains on the groups that were kept. "
                    f"The metric {name}/shortfall counts the missing prompts at every step."
                )

    def _is_of_a_drawn_prompt(self, group: Group) -> bool:
        """Whether the group belongs to a prompt that this batch drew.

        One stored in earlier steps does not, unless it is a sibling of a drawn one: those share their dataset row.
        """
        twins = [drawn for drawn in self._host.sampled_groups if drawn.prompt_id == group.prompt_id]
        if any(group.row is drawn.row for drawn in twins):
            return True
        return bool(twins) and any(rollout.step >= self._host.clock.step for rollout in group.rollouts)


def _refill_size(need: Needs, count: int, missing: int, kept_share: float) -> int:
    """The prompts that a filter wants drawn next, with `missing` of the batch's `count` places still empty."""
    whole_round = need.prompts_per_round or count
    if need.refill_margin is None or not kept_share:
        return whole_round
    enough = math.floor(need.refill_margin * missing / kept_share)
    return min(max(enough, need.smallest_refill, 1), whole_round)


def _can_teach(group: Group) -> bool:
    """Whether the group will give a gradient, as far as can be told before advantages are estimated."""
    trained = [row for row in group.rollouts if any(row.mask)]
    if any(row.has_advantage or (row.objective and row.advantage is not None) for row in trained):
        return True
    return bool(trained) and not group.flat
