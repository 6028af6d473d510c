"""Names the reward functions, and turns their scores into a Rollout's rewards, total and correctness.

Scores the rows that the trainer did not draw itself: those of plugins, and held-out ones.
"""

import copy
import math
from collections.abc import Iterable, Sequence

import numpy as np

from trl_ext.api.types import Group, Rollout
from trl_ext.backend.records import Backend
from trl_ext.errors import UsageError, describe_unknown
from trl_ext.pipeline.advantages import merge_near_ties
from trl_ext.pipeline.requirements import NO_REWARD


def find_correctness_index(names: Sequence[str], correctness_reward: str | None) -> int:
    if correctness_reward is None:
        return 0
    if not names:
        raise UsageError("correctness_reward is set, but the run has no reward. Set reward_funcs, or remove that key.")
    if correctness_reward not in names:
        raise UsageError("correctness_reward: " + describe_unknown("reward function", correctness_reward, names))
    if names.count(correctness_reward) > 1:
        raise UsageError(
            f"correctness_reward {correctness_reward!r} matches {names.count(correctness_reward)} reward functions. "
            "Wrap them in functions with names of their own."
        )
    return names.index(correctness_reward)


def describe_correctness(decider: str, threshold: float, by_default: bool) -> str:
    """Which reward decides what is correct. `by_default` says that it is the first of several, and was not named."""
    if decider == NO_REWARD:
        return "The run has no reward function, so it learns from its plugins alone, and no completion has a verdict."
    sentence = f"A completion is correct if {decider!r} scores at least {threshold:g} (correct_threshold)."
    if by_default:
        sentence += " That is the first reward, by default: set correctness_reward to choose another."
    return sentence


class RewardAggregator:
    def __init__(
        self, weights: dict[str, float], correctness_reward: str, threshold: float, is_user_chosen: bool
    ) -> None:
        """`is_named` says whether the user chose `correctness_reward`."""
        self.weights, self.is_user_chosen = weights, is_user_chosen
        self.correctness_reward = correctness_reward
        self.threshold = threshold
        self.has_rewards = correctness_reward != NO_REWARD
        self._rounded_threshold = float(np.float32(threshold))  # as TRL rounds rewards, where 0.7 is below 0.7

    def apply(self, rollout: Rollout, scores: Sequence[float]) -> Rollout:
        """`scores` has one entry for each function, and NaN where it returned None."""
        rewards = {name: None if math.isnan(score) else score for name, score in zip(self.weights, scores, strict=True)}
        known = {name: score for name, score in rewards.items() if score is not None}
        verdict = rewards[self.correctness_reward] if self.has_rewards else None
        return rollout.replace(
            rewards=rewards,
            reward=math.fsum(score * self.weights[name] for name, score in known.items()) if known else None,
            correct=None if verdict is None else verdict >= self._rounded_threshold,
        )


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
