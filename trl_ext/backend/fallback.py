"""The parts of TRL's world that the plugin pipeline does not handle. Without plugins, TRL's own loop takes them.

Keeps what a subclass of the trainer changes in TRL's methods from being ignored.

Runs without a reward function. TRL insists on one, so it gets a stand-in, which is kept out of the logs.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import trl

from trl_ext.backend.reward_funcs import get_reward_names
from trl_ext.errors import UsageError
from trl_ext.pipeline.requirements import NO_REWARD

TENSOR_PARALLELISM = "tensor parallelism of the trained model"
"""Its ranks must all be given the same rows, whereas the pipeline gives each rank a shard of its own."""


def find_unsupported_setting(args: Any) -> str | None:
    """What stands in the way, as far as can be told without the model."""
    if args.parallelism_config is not None and args.parallelism_config.tp_size > 1:
        return TENSOR_PARALLELISM
    if args.use_vllm and args.vllm_importance_sampling_correction:
        cure = "(set vllm_importance_sampling_correction to false)"
        if args.top_p < 1 or (args.top_k or 0) > 0 or args.min_p or _is_structured(args):
            return f"the vLLM correction under top_p, top_k, min_p or structured outputs {cure}"
    return None


def uses_tensor_parallelism(trainer: Any) -> bool:
    """Return whether several ranks hold one model between them, and so must be given the same rows."""
    return bool(trainer._tp_size > 1 or trainer.get_tp_size() > 1)


def check_ranks_sample_separately(trainer: Any) -> None:
    """Raise under tensor parallelism. TRL's own loop trains there, but a held-out evaluation shards its prompts."""
    if uses_tensor_parallelism(trainer):
        raise UsageError(
            f"Held-out evaluation does not work with {TENSOR_PARALLELISM}. Unset eval_accuracy and eval_every, and "
            "run `trl-ext eval` on the saved model."
        )


def check_sampling_settings(args: Any) -> None:
    """Refuse settings under which the first request would fail."""
    if args.use_vllm:
        check_vllm_temperature((args.generation_kwargs or {}).get("temperature", args.temperature), "The run")


def check_vllm_temperature(temperature: float | None, asker: str) -> None:
    if temperature is not None and temperature > 2:
        raise UsageError(
            f"{asker} has a temperature of {temperature:g}, and vLLM takes at most 2. Lower it, or unset use_vllm."
        )


def check_plugins_supported(plugins: Collection[str], obstacle: str | None) -> None:
    if plugins and obstacle:
        raise UsageError(f"Plugins ({', '.join(plugins)}) do not work with {obstacle}. Remove one or the other.")


def _is_structured(args: Any) -> bool:
    return args.vllm_structured_outputs_regex is not None or "structured_outputs" in (args.generation_kwargs or {})


SAMPLER_METHOD, GENERATION_METHOD = "_get_train_sampler", "_generate_and_score_completions"
FORWARD_METHOD = "_get_per_token_logps_and_entropies"
_BYPASSED = (
    SAMPLER_METHOD,
    "get_train_dataloader",
    GENERATION_METHOD,
    "_prepare_inputs",
    FORWARD_METHOD,
    "_compute_loss",
    "compute_loss",
)
"""The methods whose work the core does itself, in whole or in part."""


def find_overridden_methods(trainer: Any, ours: type) -> list[str]:
    """Those of the methods that the trainer, or any class of it other than `ours` and TRL's, defines."""
    strangers = [kind for kind in type(trainer).__mro__ if kind is not ours and kind not in trl.GRPOTrainer.__mro__]
    return [name for name in _BYPASSED if any(name in vars(owner) for owner in (trainer, *strangers))]


def find_unsupported_override(trainer: Any, ours: type) -> str | None:
    """An override that the core can neither follow nor check."""
    if SAMPLER_METHOD in find_overridden_methods(trainer, ours):
        return f"a subclass's own {SAMPLER_METHOD}"
    if getattr(super(ours, trainer), GENERATION_METHOD).__func__ is not getattr(trl.GRPOTrainer, GENERATION_METHOD):
        return f"a base class's own {GENERATION_METHOD}"
    return None


def check_batch_unchanged(before: Mapping[str, torch.Tensor] | None, after: Mapping[str, Any]) -> None:
    """The core builds its batch from the rollouts and their rewards, so a change to TRL's would be lost."""
    if before is None:
        change = "does not call the inherited one"
    else:
        changed = [key for key, value in before.items() if not _same(value, after.get(key))]
        if not changed:
            return
        change = f"changes {changed[0]!r}"
    raise UsageError(
        f"A subclass's {GENERATION_METHOD} {change}, which plugins would ignore: they work from the rollouts and their "
        "rewards. Make that change in a plugin (docs/porting.md), or remove the plugins."
    )


def _same(before: torch.Tensor, after: object) -> bool:
    if not isinstance(after, torch.Tensor) or after.shape != before.shape:
        return False
    after = after.to(before.device)
    return bool(((after == before) | (after.isnan() & before.isnan())).all())


_FLAT_SHARE = "frac_reward_zero_std"
_OF_REWARDS = ("reward", "reward_std", f"rewards/{NO_REWARD}/mean", f"rewards/{NO_REWARD}/std", _FLAT_SHARE)


def placeholder_reward(prompts: Sequence[Any], **_: Any) -> list[float]:
    return [0.0] * len(prompts)


placeholder_reward.__name__ = NO_REWARD


def has_rewards(given: Mapping[str, Any], may_lack_them: bool) -> bool:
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
