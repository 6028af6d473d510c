"""Runs without a reward function. TRL insists on one, so it gets a stand-in, which is kept out of the logs."""

from collections.abc import Mapping, Sequence
from typing import Any

from trl_ext.backend.reward_funcs_scoring import get_reward_names
from trl_ext.pipeline import requirements as signals
from trl_ext.pipeline.pipeline import Pipeline
from trl_ext.pipeline.requirements import NO_REWARD

_FLAT_SHARE = "frac_reward_zero_std"
_OF_REWARDS = ("reward", "reward_std", f"rewards/{NO_REWARD}/mean", f"rewards/{NO_REWARD}/std", _FLAT_SHARE)


def placeholder_reward(prompts: Sequence[Any], **_: Any) -> list[float]:
    return [0.0] * len(prompts)


placeholder_reward.__name__ = NO_REWARD


def resolve_reward_funcs(trainer: Any, pipeline: Pipeline | None, given: Mapping[str, Any]) -> Any:
    """TRL's `reward_funcs`, for a trainer with these arguments. A run that would learn nothing is refused."""
    roster, config = pipeline.registry if pipeline else None, given["args"]
    has_rewards = _has_rewards(
        given, may_lack_them=bool(signals.plugins_with_trait(roster, signals.LEARNS_WITHOUT_REWARDS))
    )
    may_have_own_advantages = trainer._overridden and not trainer.plugins  # as a subclass in TRL's own loop may
    if not (has_rewards and may_have_own_advantages):
        signals.check_learning_signal(roster, config, has_rewards)
    if has_rewards:
        return given.get("reward_funcs")
    config.reward_weights = None  # and not an empty list
    return [placeholder_reward]


def _has_rewards(given: Mapping[str, Any], may_lack_them: bool) -> bool:
    """Whether these arguments of the trainer hold a reward function, or an environment with a reward of its own.

    An environment may be costly to make. So a factory that is not a class is tried only if the run `may_lack_them`.
    """
    if get_reward_names(given.get("reward_funcs")):
        return True
    factories = given.get("environment_factory") or {}
    for factory in factories.values() if isinstance(factories, Mapping) else [factories]:
        if hasattr(factory, "get_reward") or not (may_lack_them or isinstance(factory, type)):
            return True
        if hasattr(factory(), "get_reward"):
            return True
    return False


def drop_empty_metrics(trainer: Any) -> None:
    """Take out of what TRL is about to log those metrics that say nothing without rewards, or without groups."""
    if trainer.num_generations == 1:
        trainer._metrics["train"].pop(_FLAT_SHARE, None)
    if trainer.reward_func_names == [NO_REWARD]:
        trainer._logs["rewards"].pop(NO_REWARD, None)
        for metrics in trainer._metrics.values():
            for name in _OF_REWARDS:
                metrics.pop(name, None)
