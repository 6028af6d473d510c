"""Names the reward functions, and turns their scores into a Rollout's rewards, total and correctness."""

import math
from collections.abc import Sequence

import numpy as np

from trl_ext.api.types import Rollout
from trl_ext.errors import UsageError, describe_unknown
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
