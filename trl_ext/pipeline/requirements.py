"""Checks that a run has something to learn from.

GRPO needs rewards, and several rollouts per prompt to compare. A run may lack either only if a plugin learns without
it. Plugins that read `Rollout.correct` also need a `correct_threshold` that suits the reward's scores.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from trl_ext.errors import UsageError
from trl_ext.pipeline.hooks import PluginRegistry

NO_REWARD = "no reward"
"""The only key of `Rollout.rewards` in a run that has no reward functions. Its score is always 0."""
LEARNS_WITHOUT_REWARDS = "learns without rewards"
LEARNS_FROM_SINGLE_ROWS = "learns from single rows"
MEASURE_ONLY_ADVICE = "Or name a reward in reward_funcs, and keep it out of the update with `reward_weights: [0]`."

_TRAITS_NEEDING_REWARDS = {
    "drops flat groups": "it drops groups whose rewards are all equal, which would be every group",
    "retries or replaces rows": "it chooses the rollouts to retry or replace by how they scored",
    "scores subgroups": "it scores parts of a group by their rewards",
}
"""The traits that require a reward function, each with the reason."""
_TRAITS_NEEDING_GROUPS = {
    "drops flat groups": "it drops groups whose rewards are all equal, which would be every group",
    "retries or replaces rows": "it retries or replaces some rollouts of a group, to compare them with the others",
    "scores subgroups": "it splits each group into parts",
    "ranks rewards": "it ranks the rollouts of a group",
    "compares rows": "it compares the rollouts of a group with one another",
}
"""The traits that require more than one rollout per prompt, each with the reason."""


def plugins_with_trait(registry: PluginRegistry | None, trait: str) -> list[str]:
    """Return the names of the plugins that have this trait, in order. `registry` is None in a run without plugins."""
    return [] if registry is None else [name for name, needs in registry.needs.items() if trait in needs.traits]


def check_learning_signal(registry: PluginRegistry | None, args: Any, has_rewards: bool) -> None:
    """Refuse a run that would learn nothing because it has no rewards, or only one rollout per prompt.

    Settings that need a reward are refused too if there is none. `registry` is None in a run without plugins.
    """
    if not has_rewards:
        _check_without_rewards(registry)
        _check_reward_settings(args)
    if args.num_generations < 2:
        _check_single_rollouts(registry, trains_on_rewards=has_rewards and any(args.reward_weights or [1.0]))


def _check_without_rewards(registry: PluginRegistry | None) -> None:
    """Refuse a run without rewards, unless one plugin learns without them and no other plugin needs them."""
    learners = plugins_with_trait(registry, LEARNS_WITHOUT_REWARDS)
    if registry is None or not learners:
        raise UsageError(
            "The run has no reward, so it would learn nothing. Set reward_funcs, for instance to [exact_answer], or "
            "add a plugin that learns without rewards, such as distillation from a teacher."
        )
    for name in registry.plugins:
        if name not in learners and (reason := _why_rewards_are_needed(registry, name, learners)):
            raise UsageError(f"Plugin {name!r} needs a reward function: {reason}. Set reward_funcs, or remove it.")


def _check_reward_settings(args: Any) -> None:
    """Refuse settings that make no sense without a reward function."""
    if args.reward_weights:
        raise UsageError("reward_weights is set, but the run has no reward. Set reward_funcs, or remove the weights.")
    if args.eval_strategy != "no":
        raise UsageError(f"eval_strategy measures rewards, and the run has none. Set it to 'no'. {MEASURE_ONLY_ADVICE}")


def _why_rewards_are_needed(registry: PluginRegistry, name: str, learners: list[str]) -> str | None:
    """Return why the plugin needs a reward function, or None. `learners` are the plugins that need none."""
    needs = registry.needs[name]
    if needs.verdicts:
        return "it acts on which completions are correct"
    for trait in needs.traits:
        if trait in _TRAITS_NEEDING_REWARDS:
            return _TRAITS_NEEDING_REWARDS[trait]
    if any(_may_set_rewards(registry, learner) for learner in learners):
        return None
    if "ranks rewards" in needs.traits:
        return "it ranks rewards"
    return "it turns rewards into advantages" if name in registry.plugins_with("estimate_advantages") else None


def _may_set_rewards(registry: PluginRegistry, name: str) -> bool:
    """Return whether the plugin can supply rewards of its own, for other plugins to use."""
    return registry.needs[name].total_reward or name in registry.plugins_with("shape_rewards")


def _check_single_rollouts(registry: PluginRegistry | None, trains_on_rewards: bool) -> None:
    """Refuse `num_generations=1`, unless one plugin learns from single rollouts and no other plugin needs a group.

    `trains_on_rewards` says whether the run has a reward function with a non-zero weight.
    """
    learners = plugins_with_trait(registry, LEARNS_FROM_SINGLE_ROWS)
    if registry is None or not learners:
        raise UsageError(
            "num_generations is 1, and a rollout has no advantage without others to compare it with, so the run "
            "would learn nothing. Set it to at least 2, or add a plugin that learns from single rollouts, such as "
            "distillation from a teacher."
        )
    for name in registry.plugins:
        if name not in learners and (reason := _why_a_group_is_needed(registry, name)):
            raise UsageError(f"Plugin {name!r} needs a group: {reason}. Raise num_generations, or remove it.")
    plugin_reads_rewards = registry.plugins_with("estimate_advantages") or any(
        registry.needs[name].verdicts for name in learners
    )
    if trains_on_rewards and not plugin_reads_rewards:
        registry.runs[learners[0]].warn(
            "with num_generations 1 a rollout has no others to be compared with, so its reward gives it no advantage. "
            "To learn from the rewards too, raise num_generations. If they are only to be measured, set "
            "reward_weights to 0."
        )


def _why_a_group_is_needed(registry: PluginRegistry, name: str) -> str | None:
    """Return why the plugin needs more than one rollout per prompt, or None."""
    needs = registry.needs[name]
    for trait in needs.traits:
        if trait in _TRAITS_NEEDING_GROUPS:
            return _TRAITS_NEEDING_GROUPS[trait]
    if name in registry.plugins_with("estimate_advantages"):
        return "it computes a rollout's advantage from the other rollouts of its group"
    return "it works on each group as a whole" if needs.whole_groups else None


# The threshold for correctness

_BINARY_SCORES = (-1.0, 0.0, 1.0)
"""The scores that a right-or-wrong reward function usually gives."""
_DEFAULT_THRESHOLD = 1.0


def round_threshold(threshold: float) -> float:
    """Round `correct_threshold` to float32, as TRL rounds rewards. Otherwise a score of 0.7 would be below 0.7."""
    return float(np.float32(threshold))


def describe_threshold_problem(reward: str, scores: Iterable[float | None], threshold: float) -> str | None:
    """Return why `correct_threshold` does not suit these scores, and how to fix it, or None if it may suit them.

    `reward` is the name of the reward that decides correctness. Scores that are all 0 or all 1 are not a problem,
    because the task may just be hard or easy.
    """
    values = sorted({score for score in scores if score is not None})
    if not values or (len(values) == 1 and values[0] in _BINARY_SCORES):
        return None
    low, high, rounded = values[0], values[-1], round_threshold(threshold)
    if high < rounded:
        outcome = "none reaches it, so every completion counts as wrong"
    elif low >= rounded:
        outcome = "all reach it, so every completion counts as correct"
    elif threshold == _DEFAULT_THRESHOLD and _gap_around(rounded, values) < (high - low) / 2:
        outcome = "that is its default, which is meant for scores of 0 and 1"
    else:
        return None
    return (
        f"The reward {reward!r} gave scores from {low:g} to {high:g}, and correct_threshold is {threshold:g}: "
        f"{outcome}. If the scores are graded, set correct_threshold to the lowest score that counts as correct."
    )


def _gap_around(threshold: float, values: list[float]) -> float:
    """Return the distance between the nearest scores on either side of the threshold.

    The gap is wide for right-or-wrong scores with a small bonus, and narrow for graded scores.
    """
    return min(value for value in values if value >= threshold) - max(value for value in values if value < threshold)
