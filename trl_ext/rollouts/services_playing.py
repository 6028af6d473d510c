"""Samples and scores the groups that plugins and evaluations ask for: as whole episodes, if the run plays those."""

import copy
from collections.abc import Sequence

from trl_ext.api.episodes import EpisodeStart
from trl_ext.api.types import Group, Request, Rollout
from trl_ext.backend.records import Backend
from trl_ext.rollouts.generator import RolloutGenerator
from trl_ext.rollouts.scorer import RolloutScorer

_Order = tuple[Group, Sequence[EpisodeStart]]


class GroupGenerator:
    """`rows_at_once` is about the most episodes that a rank plays side by side."""

    def __init__(self, backend: Backend, drawing: RolloutGenerator, scoring: RolloutScorer, rows_at_once: int) -> None:
        self._backend, self._drawing, self._scoring, self._rows_at_once = backend, drawing, scoring, rows_at_once

    def sample(self, groups: Sequence[Group], starts: Sequence[Sequence[EpisodeStart]]) -> list[list[Rollout]]:
        """For each group, a scored rollout from each of its starts."""
        if not groups:
            return []
        orders = list(zip(groups, starts, strict=True))
        self._drawing.images.index_dataset_images(groups)
        if self._drawing.generates_episodes is None:
            self._drawing.probe_rollout_func(groups[0])
        scored = self._play(orders) if self._drawing.generates_episodes else self._answer(orders)
        return [list(group.rollouts) for group in scored]

    def _answer(self, orders: Sequence[_Order]) -> list[Group]:
        """In one turn each."""
        requests = []
        for group, starts in orders:
            own_prompt = group.prompt
            requests += [Request(own_prompt if start.prompt is None else start.prompt) for start in starts]
        rows = iter(self._drawing.generate(requests))
        return self._scoring.score([group.sibling([next(rows) for _ in starts]) for group, starts in orders])

    def _play(self, orders: Sequence[_Order]) -> list[Group]:
        """A reward may compare a group's rows, so they share a rank and a call."""
        ranks = self._backend.ranks
        played = ranks.map_groups(self._play_share, orders, lambda order: len(order[1]), self._rows_at_once)
        groups = []
        for (group, starts), rows in zip(orders, played, strict=True):
            adopted = []
            for row, start in zip(rows, starts, strict=True):
                sampled = max(row.length - sum(map(len, start.turns)), 0)
                adopted.append(self._drawing.register_rollout(row, sampled))
            groups.append(group.sibling(adopted))
        self._drawing.evict_oldest_records()
        return self._scoring.equalize_tied_rewards(groups)

    def _play_share(self, orders: list[_Order]) -> list[list[Rollout]]:
        rows = [copy.deepcopy(dict(group.row)) for group, starts in orders for _ in starts]
        all_starts = [start for _, starts in orders for start in starts]
        drawn = self._backend.generation.roll_out_episodes(rows, all_starts, self._drawing.sampler)
        pairs = zip(self._drawing.to_rollouts(drawn), self._backend.ranks.shard(drawn.scores), strict=True)
        scored = iter([self._scoring.aggregator.apply(rollout, scores) for rollout, scores in pairs])
        return [[next(scored) for _ in starts] for _, starts in orders]
