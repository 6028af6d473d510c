"""Finds what the pipeline cannot handle: some of TRL's settings, and a user's overrides of some of TRL's methods.

Without plugins, such a run falls back to TRL's own loop. With plugins it is refused, since the setting or the override
would be silently ignored. This module also provides the placeholder reward for runs that have no reward function.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import trl

from trl_ext.api.episodes import AgentSetup
from trl_ext.backend import vllm_logps
from trl_ext.backend.reward_funcs import get_reward_names
from trl_ext.errors import UsageError
from trl_ext.pipeline.requirements import NO_REWARD

TENSOR_PARALLELISM = "tensor parallelism of the trained model"
"""A fallback reason. Its ranks must all be given the same rows, whereas the pipeline gives each rank its own shard."""

SAMPLER_METHOD = "_get_train_sampler"
GENERATION_METHOD = "_generate_and_score_completions"
FORWARD_METHOD = "_get_per_token_logps_and_entropies"
_REPLACED_METHODS = (
    SAMPLER_METHOD,
    "get_train_dataloader",
    GENERATION_METHOD,
    "_prepare_inputs",
    FORWARD_METHOD,
    "_compute_loss",
    "compute_loss",
)
"""TRL's methods whose work the pipeline does itself, in whole or in part."""

_ZERO_STD_METRIC = "frac_reward_zero_std"
_REWARD_METRICS = ("reward", "reward_std", f"rewards/{NO_REWARD}/mean", f"rewards/{NO_REWARD}/std", _ZERO_STD_METRIC)

# Settings


def find_unsupported_setting(args: Any) -> str | None:
    """Describe a setting in the `GRPOConfig` that only TRL's loop supports. Return None if there is no such setting."""
    if args.parallelism_config is not None and args.parallelism_config.tp_size > 1:
        return TENSOR_PARALLELISM
    return None


def check_plugins_supported(plugins: Collection[str], fallback_reason: str | None) -> None:
    """Raise if the run has plugins, and also something that only TRL's loop supports."""
    if plugins and fallback_reason:
        raise UsageError(f"Plugins ({', '.join(plugins)}) do not work with {fallback_reason}. Remove one or the other.")


def check_can_generate_ahead(args: Any, agent: AgentSetup, fallback_reason: str | None) -> None:
    """Raise if the run cannot work with `generate_ahead`, whichever way its vLLM server was started."""
    if not args.use_vllm or args.vllm_mode != "server":
        raise UsageError(
            "generate_ahead samples on a vLLM server's GPUs while these GPUs train. Set use_vllm to true and vllm_mode "
            "to server, or remove generate_ahead."
        )
    if agent.environment or agent.rollout_func:
        fallback_reason = "an environment or a rollout_func, whose prompts exist only once their batch is built"
    if fallback_reason:
        raise UsageError(f"generate_ahead does not work with {fallback_reason}. Remove one or the other.")
    has_candidates = vllm_logps.can_return_candidates(args)
    modes = ("raw_logprobs", "processed_logprobs")
    if all(problems := [vllm_logps.why_logps_are_unusable(args, mode, has_candidates) for mode in modes]):
        raise UsageError(f"generate_ahead corrects for its lag with vLLM's log-probs. {problems[-1]}")


def uses_tensor_parallelism(trainer: Any) -> bool:
    """Return whether several ranks hold one model between them, and so must be given the same rows."""
    return bool(trainer._tp_size > 1 or trainer.get_tp_size() > 1)


def check_ranks_sample_separately(trainer: Any) -> None:
    """Raise under tensor parallelism. TRL's loop can train there, but a held-out evaluation shards its prompts."""
    if uses_tensor_parallelism(trainer):
        raise UsageError(
            f"Held-out evaluation does not work with {TENSOR_PARALLELISM}. Unset eval_accuracy and eval_every, and "
            "run `trl-ext eval` on the saved model."
        )


def check_sampling_settings(args: Any) -> None:
    """Raise for settings under which the first call of the sampler would fail."""
    if args.use_vllm:
        check_vllm_temperature(vllm_logps.get_sampling_setting(args, "temperature"), "The run")


def check_vllm_temperature(temperature: float | None, subject: str) -> None:
    """Raise if vLLM would reject this temperature. `subject` begins the message, and says who set the temperature."""
    if temperature is not None and temperature > 2:
        raise UsageError(
            f"{subject} has a temperature of {temperature:g}, and vLLM takes at most 2. Lower it, or unset use_vllm."
        )


# A user's overrides


def find_overridden_methods(trainer: Any, our_class: type) -> list[str]:
    """List the methods that the pipeline replaces, and that the user defines on the instance or in any of its classes.

    `our_class` is `trl_ext.GRPOTrainer`, which this layer cannot import.
    """
    user_classes = [cls for cls in type(trainer).__mro__ if cls is not our_class and cls not in trl.GRPOTrainer.__mro__]
    return [name for name in _REPLACED_METHODS if any(name in vars(owner) for owner in (trainer, *user_classes))]


def find_unsupported_override(trainer: Any, our_class: type) -> str | None:
    """Describe an override whose effect the pipeline can neither respect nor detect. Return None if there is none."""
    if SAMPLER_METHOD in find_overridden_methods(trainer, our_class):
        return f"a subclass's own {SAMPLER_METHOD}"
    inherited = getattr(super(our_class, trainer), GENERATION_METHOD)
    if inherited.__func__ is not getattr(trl.GRPOTrainer, GENERATION_METHOD):  # we would never see TRL's own batch
        return f"a base class's own {GENERATION_METHOD}"
    return None


def check_batch_unchanged(before: Mapping[str, torch.Tensor] | None, after: Mapping[str, Any]) -> None:
    """Raise if a user's `_generate_and_score_completions` changed TRL's batch, which the pipeline does not train on.

    Args:
        before: The batch's tensors as TRL made them. None if the override never called the inherited method.
        after: The batch that the override returned.
    """
    if before is None:
        change = "does not call the inherited method"
    else:
        changed = [key for key, value in before.items() if not _tensors_equal(value, after.get(key))]
        if not changed:
            return
        change = f"changes {changed[0]!r}"
    raise UsageError(
        f"A subclass's {GENERATION_METHOD} {change}. With plugins that would have no effect, because the batch is "
        "rebuilt from the rollouts and their rewards. Make the change in a plugin (docs/porting.md), or remove the "
        "plugins."
    )


def _tensors_equal(before: torch.Tensor, after: object) -> bool:
    """Compare two tensors, and count NaN as equal to NaN."""
    if not isinstance(after, torch.Tensor) or after.shape != before.shape:
        return False
    after = after.to(before.device)
    return bool(((after == before) | (after.isnan() & before.isnan())).all())


# Runs without a reward function


def placeholder_reward(prompts: Sequence[Any], **_: Any) -> list[float]:
    """Give every completion 0. TRL requires a reward function, even if the plugins learn without one."""
    return [0.0] * len(prompts)


placeholder_reward.__name__ = NO_REWARD


def has_rewards(arguments: Mapping[str, Any], may_lack_rewards: bool) -> bool:
    """Return whether the trainer's arguments include a reward function, or an environment with `get_reward`.

    An environment may be costly to build. So a factory that is not a class is assumed to have a reward, and is called
    to find out only if the run `may_lack_rewards`.
    """
    if get_reward_names(arguments.get("reward_funcs")):
        return True
    factories = arguments.get("environment_factory") or {}
    for factory in factories.values() if isinstance(factories, Mapping) else [factories]:
        if hasattr(factory, "get_reward") or not (may_lack_rewards or isinstance(factory, type)):
            return True
        if hasattr(factory(), "get_reward"):
            return True
    return False


def drop_empty_metrics(trainer: Any) -> None:
    """Before TRL logs, remove the metrics that mean nothing without rewards, or with one rollout per prompt."""
    if trainer.num_generations == 1:
        trainer._metrics["train"].pop(_ZERO_STD_METRIC, None)
    if trainer.reward_func_names == [NO_REWARD]:
        trainer._logs["rewards"].pop(NO_REWARD, None)
        for metrics in trainer._metrics.values():
            for name in _REWARD_METRICS:
                metrics.pop(name, None)
