"""Scores the rows that the trainer did not draw itself: those of plugins, and held-out ones."""

import copy
from collections.abc import Iterable, Sequence

from trl_ext.api.types import Group, Rollout
from trl_ext.backend.records import Backend
from trl_ext.errors import UsageError
from trl_ext.pipeline.advantages_ties import merge_near_ties
from trl_ext.rollouts.scorer_scores import RewardAggregator


class RolloutScorer:
    """Runs the reward functions on groups. `rows_at_once` is about the most rows that a rank scores in one call."""

    def __init__(self, backend: Backend, scorer: RewardAggregator, rows_at_once: int) -> None:
        self._backend, self.aggregator, self._rows_at_once = backend, scorer, rows_at_once
        self.rollout_fields: set[str] = set()
        """What a `rollout_func` has given the rewards, and other rows lack."""
        self._warned_of_fields = False

    def score(self, groups: Sequence[Group]) -> list[Group]:
        """The groups, with scores on each rollout that has neither rewards nor an advantage."""
        waiting = [group.with_rollouts([row for row in group.rollouts if _waits(row)]) for group in groups]
        self._refuse_without_environment(waiting)
        try:
            scored = self._score_whole(waiting)
        except Exception as error:
            if not self.rollout_fields:
                raise
            cause = f"Scoring a plugin's rows failed ({type(error).__name__}: {error})."
            raise UsageError(f"{cause} {_missing(self.rollout_fields)}") from error
        self._warn_of_missing_fields(scored)
        newly_scored = iter(scored)
        merged = []
        for group in groups:
            rows = [next(newly_scored) if _waits(row) else row for row in group.rollouts]
            merged.append(group.with_rollouts(rows))
        return self.equalize_tied_rewards(merged)

    def equalize_tied_rewards(self, groups: Sequence[Group]) -> list[Group]:
        """The groups, with equal totals where those differ only by rounding."""
        return [merge_near_ties(group, self.aggregator.weights) for group in groups]

    def _refuse_without_environment(self, waiting: Sequence[Group]) -> None:
        origins = [row.origin for group in waiting for row in group.rollouts]
        if origins and self._backend.generation.agent.environment:
            raise UsageError(
                f"A row from {origins[0]!r} has no rewards, and only the environment that played an episode can score "
                "it. A plugin must take episodes from run.sample, run.branch or run.solutions, and keep their rewards."
            )

    def _score_whole(self, groups: Sequence[Group]) -> list[Rollout]:
        """All the groups' rows, scored. A reward may compare a group's rows, so they share a rank and a call."""
        ranks = self._backend.ranks
        scores = ranks.map_groups(self._score_share, groups, lambda group: len(group.rollouts), self._rows_at_once)
        return [
            self.aggregator.apply(rollout, row_scores)
            for group, of_group in zip(groups, scores, strict=True)
            for rollout, row_scores in zip(group.rollouts, of_group, strict=True)
        ]

    def _score_share(self, groups: list[Group]) -> list[list[list[float]]]:
        """For each of this rank's groups, for each of its rows, each function's score."""
        blanks = dict.fromkeys(self.rollout_fields)
        rows = [blanks | copy.deepcopy(dict(group.row)) for group in groups for _ in group.rollouts]
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        scores = iter(self._backend.scoring.score(rows, rollouts))
        return [[next(scores) for _ in group.rollouts] for group in groups]

    def _warn_of_missing_fields(self, rows: Sequence[Rollout]) -> None:
        if not rows or not self.rollout_fields or self._warned_of_fields:
            return
        named = self.rollout_fields & self._backend.scoring.parameter_names
        went_badly = not any(row.correct for row in rows) or any(None in row.rewards.values() for row in rows)
        if named or went_badly:  # a reward may also read a field through **kwargs
            self._warned_of_fields = True
            self._backend.log.warn(f"{rows[0].origin}: {_missing(named or self.rollout_fields)}")


def _waits(rollout: Rollout) -> bool:
    """Whether the row still has to be scored."""
    return not rollout.rewards and rollout.advantage is None


def _missing(fields: Iterable[str]) -> str:
    return (
        f"Rows that plugins write do not come from rollout_func, so a reward gets None as their "
        f"{', '.join(map(repr, sorted(fields)))}. If a reward reads that, have it score such a row from its text."
    )
