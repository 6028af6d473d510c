"""Computes the rewards of rollouts.

`RewardAggregator` turns the reward functions' scores into a rollout's `rewards`, `reward` and `correct`. TRL scores the
policy's groups in the call that samples them. `RolloutScorer` scores all other rollouts: those of plugins and of
evaluations. Either way, the calls to the reward functions are in `backend/reward_funcs.py`.
"""

import copy
import math
from collections.abc import Iterable, Sequence

from trl_ext.api.types import Group, Rollout
from trl_ext.backend.facade import Backend
from trl_ext.errors import UsageError, describe_unknown
from trl_ext.pipeline.advantages import merge_near_ties
from trl_ext.pipeline.requirements import NO_REWARD, round_threshold


class RewardAggregator:
    """Combines the reward functions' scores into a total reward, and decides whether a rollout is correct.

    Args:
        weights: Each reward function's weight, by name, in the order of the functions.
        correctness_reward: The name of the reward function that decides correctness.
        threshold: The lowest score of that function at which a rollout is correct.
        is_user_chosen: Whether the user set `correctness_reward`. By default it is the first function.
    """

    def __init__(
        self, weights: dict[str, float], correctness_reward: str, threshold: float, is_user_chosen: bool
    ) -> None:
        self.weights, self.is_user_chosen = weights, is_user_chosen
        self.correctness_reward = correctness_reward
        self.threshold = threshold
        self.has_rewards = correctness_reward != NO_REWARD
        self._rounded_threshold = round_threshold(threshold)

    def apply(self, rollout: Rollout, scores: Sequence[float]) -> Rollout:
        """Return the rollout with its rewards. `scores` has one entry for each function: NaN if it returned None."""
        rewards = {name: None if math.isnan(score) else score for name, score in zip(self.weights, scores, strict=True)}
        known = {name: score for name, score in rewards.items() if score is not None}
        correctness_score = rewards[self.correctness_reward] if self.has_rewards else None
        return rollout.replace(
            rewards=rewards,
            reward=math.fsum(score * self.weights[name] for name, score in known.items()) if known else None,
            correct=None if correctness_score is None else correctness_score >= self._rounded_threshold,
        )


def find_correctness_index(names: Sequence[str], correctness_reward: str | None) -> int:
    """Return the index of the reward function that decides correctness. By default it is the first.

    Raises:
        UsageError: `correctness_reward` does not match exactly one of the functions' `names`.
    """
    if correctness_reward is None:
        return 0
    if not names:
        raise UsageError(
            "correctness_reward is set, but the run has no reward function. "
            "Set reward_funcs, or remove correctness_reward."
        )
    if correctness_reward not in names:
        raise UsageError("correctness_reward: " + describe_unknown("reward function", correctness_reward, names))
    if names.count(correctness_reward) > 1:
        raise UsageError(
            f"correctness_reward {correctness_reward!r} matches {names.count(correctness_reward)} reward functions. "
            "Wrap them in functions with different names."
        )
    return names.index(correctness_reward)


def describe_correctness(reward_name: str, threshold: float, by_default: bool) -> str:
    """Tell the user when a completion counts as correct.

    Args:
        reward_name: The reward function that decides correctness.
        by_default: Whether that function was chosen only because it is the first of several.
    """
    if reward_name == NO_REWARD:
        return (
            "The run has no reward function, so it learns from its plugins alone, "
            "and no completion counts as correct or wrong."
        )
    sentence = f"A completion is correct if {reward_name!r} scores at least {threshold:g} (correct_threshold)."
    if by_default:
        sentence += " That is the first reward, by default: set correctness_reward to choose another."
    return sentence


class RolloutScorer:
    """Runs the reward functions on rollouts that TRL did not sample itself.

    Args:
        rollouts_per_call: About the most rollouts that a rank scores in one call.
    """

    def __init__(self, backend: Backend, aggregator: RewardAggregator, rollouts_per_call: int) -> None:
        self.aggregator = aggregator
        self.rollout_fields: set[str] = set()
        """The extra fields that a `rollout_func` has passed to the reward functions. Other rollouts lack them."""
        self._backend, self._rollouts_per_call = backend, rollouts_per_call

    def score(self, groups: Sequence[Group]) -> list[Group]:
        """Score each rollout that has neither rewards nor an advantage. Every rank must call this."""
        unscored = [group.with_rollouts([r for r in group.rollouts if _needs_scoring(r)]) for group in groups]
        self._check_no_environment_needed(unscored)
        try:
            scored = self._score_groups(unscored)
        except Exception as error:
            if not self.rollout_fields:
                raise
            cause = f"Scoring a plugin's rollouts failed ({type(error).__name__}: {error})."
            raise UsageError(f"{cause} {_describe_missing_fields(self.rollout_fields)}") from error
        self._warn_of_missing_fields(scored)
        newly_scored = iter(scored)
        merged = []
        for group in groups:
            rollouts = [next(newly_scored) if _needs_scoring(rollout) else rollout for rollout in group.rollouts]
            merged.append(group.with_rollouts(rollouts))
        return self.equalize_tied_rewards(merged)

    def equalize_tied_rewards(self, groups: Sequence[Group]) -> list[Group]:
        """Return the groups with equal total rewards wherever the totals differ only by rounding."""
        return [merge_near_ties(group, self.aggregator.weights) for group in groups]

    def _check_no_environment_needed(self, unscored: Sequence[Group]) -> None:
        """Refuse to score rollouts in a run with an environment, whose reward depends on its state in the episode."""
        origins = [rollout.origin for group in unscored for rollout in group.rollouts]
        if origins and self._backend.generation.agent.environment:
            raise UsageError(
                f"A rollout from {origins[0]!r} has no rewards, and only the environment that played an episode can "
                "score it. A plugin must get its episodes from run.sample, run.branch or run.solutions, and keep their "
                "rewards."
            )

    def _score_groups(self, groups: Sequence[Group]) -> list[Rollout]:
        """Score all the groups' rollouts, and return them in one list.

        A reward function may compare the rollouts of a group, so each group is scored on one rank and in one call.
        """
        ranks = self._backend.ranks
        scores = ranks.map_groups(self._score_shard, groups, lambda group: len(group.rollouts), self._rollouts_per_call)
        return [
            self.aggregator.apply(rollout, rollout_scores)
            for group, group_scores in zip(groups, scores, strict=True)
            for rollout, rollout_scores in zip(group.rollouts, group_scores, strict=True)
        ]

    def _score_shard(self, groups: list[Group]) -> list[list[list[float]]]:
        """Return the scores of this rank's groups, indexed by group, rollout and reward function."""
        missing_fields = dict.fromkeys(self.rollout_fields)
        rows = [missing_fields | copy.deepcopy(dict(group.row)) for group in groups for _ in group.rollouts]
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        scores = iter(self._backend.scoring.score(rows, rollouts))
        return [[next(scores) for _ in group.rollouts] for group in groups]

    def _warn_of_missing_fields(self, rollouts: Sequence[Rollout]) -> None:
        """Warn if a reward function seems to need a `rollout_func` field that these scored rollouts lack."""
        if not rollouts or not self.rollout_fields:
            return
        parameters = self.rollout_fields & self._backend.scoring.parameter_names
        # A function may also read a field through **kwargs. Only poor scores can show that.
        scored_badly = not any(r.correct for r in rollouts) or any(None in r.rewards.values() for r in rollouts)
        if parameters or scored_badly:
            message = f"{rollouts[0].origin}: {_describe_missing_fields(parameters or self.rollout_fields)}"
            self._backend.log.warn_once("missing rollout_func fields", message)


def _needs_scoring(rollout: Rollout) -> bool:
    return not rollout.rewards and rollout.advantage is None


def _describe_missing_fields(fields: Iterable[str]) -> str:
    names = ", ".join(map(repr, sorted(fields)))
    return (
        f"Rollouts that plugins add do not come from rollout_func, so a reward gets None as their {names}. "
        "If a reward function depends on that, have it score such a rollout from its text."
    )
