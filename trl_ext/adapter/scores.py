"""Names the reward functions, and turns their scores into a Rollout's rewards, total and correctness."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from trl.trainer.utils import get_callable_name

from trl_ext.errors import UsageError, unknown
from trl_ext.types import Rollout


def reward_names(reward_funcs: Any) -> list[str]:
    """The names that TRL will give them, found without loading a reward model."""
    funcs = reward_funcs if isinstance(reward_funcs, list) else [reward_funcs]
    ids = [getattr(getattr(func, "config", None), "name_or_path", func) for func in funcs if func is not None]
    return [func.split("/")[-1] if isinstance(func, str) else get_callable_name(func) for func in ids]


def correctness_index(names: Sequence[str], correctness_reward: str | None) -> int:
    if correctness_reward is None:
        return 0
    if correctness_reward not in names:
        raise UsageError("correctness_reward: " + unknown("reward function", correctness_reward, names))
    if names.count(correctness_reward) > 1:
        raise UsageError(
            f"correctness_reward {correctness_reward!r} matches {names.count(correctness_reward)} reward functions. "
            "Wrap them in functions with names of their own."
        )
    return names.index(correctness_reward)


def distinct(names: Sequence[str]) -> list[str]:
    """Repeated names, such as two partials of one function, become `name`, `name_2` and so on."""
    result: list[str] = []
    for name in names:
        candidates = (name if n == 1 else f"{name}_{n}" for n in range(1, 2 * len(names) + 1))
        result.append(next(c for c in candidates if c not in result and (c == name or c not in names)))
    return result


class Scorer:
    def __init__(self, weights: dict[str, float], correctness_reward: str, threshold: float) -> None:
        self.weights = weights
        self.correctness_reward = correctness_reward
        self._threshold = float(np.float32(threshold))  # TRL rounds rewards to float32, where 0.7 is below 0.7

    def apply(self, rollout: Rollout, scores: Sequence[float]) -> Rollout:
        """`scores` has one entry for each function, and NaN where it returned None."""
        rewards = {name: None if math.isnan(score) else score for name, score in zip(self.weights, scores, strict=True)}
        known = {name: score for name, score in rewards.items() if score is not None}
        verdict = rewards[self.correctness_reward]
        return rollout.replace(
            rewards=rewards,
            reward=math.fsum(score * self.weights[name] for name, score in known.items()) if known else None,
            correct=None if verdict is None else verdict >= self._threshold,
        )
