"""What a run learns from, if it lacks what GRPO compares: rewards, or a group of rows for each prompt.

Notices when `correct_threshold` does not fit the scores of the reward that decides what is correct.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from trl_ext.errors import UsageError
from trl_ext.pipeline.hooks import PluginRegistry

NO_REWARD = "no reward"
"""In a run without reward functions, the one key of `Rollout.rewards`. Its score is always 0."""
LEARNS_WITHOUT_REWARDS, LEARNS_FROM_SINGLE_ROWS = "learns without rewards", "learns from single rows"
MEASURE_ONLY_ADVICE = "Or name a reward in reward_funcs, and keep it out of the update with `reward_weights: [0]`."

_NEED_REWARDS = {
    "drops flat groups": "it drops groups whose rewards are all equal, which would be every group",
    "retries or replaces rows": "it chooses the rows to retry or replace by how they scored",
    "scores subgroups": "it scores parts of a group by their rewards",
}
_NEED_A_GROUP = {
    "drops flat groups": "it drops groups whose rewards are all equal, which would be every group",
    "retries or replaces rows": "it retries or replaces some rows of a group, to compare them with the others",
    "scores subgroups": "it splits each group into parts",
    "ranks rewards": "it ranks the rows of a group",
    "compares rows": "it compares the rows of a group with one another",
}


def plugins_with_trait(roster: PluginRegistry | None, trait: str) -> list[str]:
    """The plugins with this trait, in recipe order."""
    return [] if roster is None else [name for name, needs in roster.needs.items() if trait in needs.traits]


def check_learning_signal(roster: PluginRegistry | None, args: Any, has_rewards: bool) -> None:
    """Refuse a run that would learn nothing for want of rewards or of groups, and settings that need a reward."""
    if not has_rewards:
        _check_without_rewards(roster)
        _check_reward_settings(args)
    if args.num_generations < 2:
        _check_single_rows(roster, rewards_count=has_rewards and any(args.reward_weights or [1.0]))


def _check_without_rewards(roster: PluginRegistry | None) -> None:
    """Some plugin must learn without them, and every other one must be able to do its work."""
    learners = plugins_with_trait(roster, LEARNS_WITHOUT_REWARDS)
    if roster is None or not learners:
        raise UsageError(
            "The run has no reward, so it would learn nothing. Set reward_funcs, for instance to [exact_answer], or "
            "add a plugin that learns without rewards, such as a teacher's."
        )
    for name in roster.plugins:
        if name not in learners and (reason := _why_rewards_are_needed(roster, name, learners)):
            raise UsageError(f"Plugin {name!r} needs a reward function: {reason}. Set reward_funcs, or remove it.")


def _check_reward_settings(args: Any) -> None:
    if args.reward_weights:
        raise UsageError("reward_weights is set, but the run has no reward. Set reward_funcs, or remove the weights.")
    if args.eval_strategy != "no":
        raise UsageError(f"eval_strategy measures rewards, and the run has none. Set it to 'no'. {MEASURE_ONLY_ADVICE}")


def _why_rewards_are_needed(roster: PluginRegistry, name: str, learners: list[str]) -> str | None:
    needs = roster.needs[name]
    if needs.verdicts:
        return "it acts on which completions are correct"
    for trait in needs.traits:
        if trait in _NEED_REWARDS:
            return _NEED_REWARDS[trait]
    if any(_may_set_rewards(roster, learner) for learner in learners):
        return None
    if "ranks rewards" in needs.traits:
        return "it ranks rewards"
    return "it turns rewards into advantages" if name in roster.plugins_with("estimate_advantages") else None


def _may_set_rewards(roster: PluginRegistry, name: str) -> bool:
    return roster.needs[name].total_reward or name in roster.plugins_with("shape_rewards")


def _check_single_rows(roster: PluginRegistry | None, rewards_count: bool) -> None:
    """Refuse groups of one row, unless a plugin learns from those and no other one needs more.

    `rewards_count` says whether the run has a reward whose weight is not 0.
    """
    learners = plugins_with_trait(roster, LEARNS_FROM_SINGLE_ROWS)
    if roster is None or not learners:
        raise UsageError(
            "num_generations is 1, and a row with no others to be compared with has no advantage, so the run "
            "would learn nothing. Set it to at least 2, or add a plugin that learns from single rows, such as a "
            "teacher's."
        )
    for name in roster.plugins:
        if name not in learners and (reason := _why_a_group_is_needed(roster, name)):
            raise UsageError(f"Plugin {name!r} needs a group: {reason}. Raise num_generations, or remove it.")
    is_read = roster.plugins_with("estimate_advantages") or any(roster.needs[name].verdicts for name in learners)
    if rewards_count and not is_read:
        roster.runs[learners[0]].warn(
            "with num_generations 1 a row has no others to be compared with, so its reward gives it no advantage. "
            "To learn from the rewards too, raise num_generations. If they are only to be measured, set "
            "reward_weights to 0."
        )


def _why_a_group_is_needed(roster: PluginRegistry, name: str) -> str | None:
    needs = roster.needs[name]
    for trait in needs.traits:
        if trait in _NEED_A_GROUP:
            return _NEED_A_GROUP[trait]
    if name in roster.plugins_with("estimate_advantages"):
        return "it takes a row's advantage from the other rows of its group"
    return "it works on each group as a whole" if needs.whole_groups else None


_USUAL_VERDICTS = (-1.0, 0.0, 1.0)
_DEFAULT_THRESHOLD = 1.0


def round_threshold(threshold: float) -> float:
    """Round `correct_threshold` to float32, as TRL rounds rewards. Otherwise a score of 0.7 would be below 0.7."""
    return float(np.float32(threshold))


def describe_threshold_problem(reward: str, scores: Iterable[float | None], threshold: float) -> str | None:
    """Why these scores of the deciding reward give no usable verdicts, with the key to set. None if they may.

    Scores that are all 0 or all 1 are no fault: the task may just be hard, or easy.
    """
    values = sorted({score for score in scores if score is not None})
    if not values or (len(values) == 1 and values[0] in _USUAL_VERDICTS):
        return None
    low, high, reached = values[0], values[-1], round_threshold(threshold)
    if high < reached:
        outcome = "none reaches it, so every completion counts as wrong"
    elif low >= reached:
        outcome = "all reach it, so every completion counts as correct"
    elif threshold == _DEFAULT_THRESHOLD and _gap_at(reached, values) < (high - low) / 2:
        outcome = "that is its default, which is meant for scores of 0 and 1"
    else:
        return None
    return (
        f"The reward {reward!r} gave scores from {low:g} to {high:g}, and correct_threshold is {threshold:g}: "
        f"{outcome}. If the scores are graded, set correct_threshold to the score from which a completion is good."
    )


def _gap_at(threshold: float, values: list[float]) -> float:
    """How far apart the nearest scores on its two sides are. Verdicts with a small bonus leave a wide gap."""
    return min(value for value in values if value >= threshold) - max(value for value in values if value < threshold)
