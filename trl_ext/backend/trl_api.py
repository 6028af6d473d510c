"""What trl-ext relies on in TRL, and the check that the installed TRL provides it. A port to a new TRL starts here.

This module also re-exports the public parts of TRL that the layers above use, since they may not import TRL themselves.
"""

import inspect
from typing import Any, NamedTuple

import trl
from trl import (
    DatasetMixtureConfig,
    ModelConfig,
    get_peft_config,
    get_quantization_config,
    rewards,
)
from trl import GRPOConfig as TrlGRPOConfig
from trl import GRPOTrainer as TrlGRPOTrainer
from trl.scripts.grpo import GRPOScriptArguments
from trl.trainer.utils import get_callable_name

from trl_ext.errors import UsageError

__all__ = [
    "DatasetMixtureConfig",
    "GRPOScriptArguments",
    "ModelConfig",
    "TrlGRPOConfig",
    "TrlGRPOTrainer",
    "get_callable_name",
    "get_peft_config",
    "get_quantization_config",
    "rewards",
]

_REQUIREMENT = "trl>=1.21,<1.22"

_METHODS = {
    "_calculate_rewards": "inputs, prompts, completions, completion_ids_list",
    "_compute_loss": "model, inputs",
    "_generate": "prompts",
    "_generate_and_score_completions": "inputs",
    "_generate_single_turn": "prompt_ids, images, num_generations",
    "_get_per_token_logps_and_entropies": (
        "model, input_ids, attention_mask, logits_to_keep, batch_size, compute_entropy, compute_aux_loss, images, ..."
    ),
    "_get_tool_suffix_ids": "tool_messages",
    "_get_train_sampler": "dataset",
    "_prepare_inputs": "generation_batch",
    "_tokenize_prompts": "prompts",
    "_tool_call_loop": "prompts, prompt_ids, completion_ids, completions, logprobs, sampling_mask, images",
    # These come from transformers, of which several minor versions are supported.
    "_get_output_dir": "trial, ...",
    "_init_training_state": "...",
    "_issue_warnings_after_load": "load_result, ...",
    "_load_best_model": "...",
    "_load_from_checkpoint": "resume_from_checkpoint, ...",
    "_maybe_log_save_evaluate": "tr_loss, grad_norm, model, trial, ...",
    "_push_from_checkpoint": "checkpoint_folder, ...",
    "_save_checkpoint": "model, trial, ...",
}
"""The trainer's private methods that we call or override, with their parameters. `...` allows further ones."""
_ATTRIBUTES = (
    *("_buffered_inputs", "_current_train_step_time", "_logs", "_metrics", "_pending_extra_logs"),
    *("_pending_metrics", "_step", "_tokenizer", "_tp_size", "aux_loss_enabled", "beta", "eos_token_ids"),
    *("importance_sampling_level", "reward_func_names", "reward_weights", "rollout_func", "use_vllm"),
    *("_entropy_bonus_enabled", "epsilon_high", "epsilon_low", "loss_type", "off_policy_mask_threshold"),
    *("top_entropy_quantile", "vllm_importance_sampling_correction"),
)


class GenerateResult(NamedTuple):
    """What TRL's `_generate` returns. Each list has an entry for each of this rank's rows.

    Build it as `GenerateResult(*result)`, which raises if TRL returns another number of values.
    """

    prompt_ids: list[list[int]]
    completion_ids: list[list[int]]
    tool_mask: list[list[int]] | None
    """1 for a token that the policy wrote, and 0 for a token of a tool's result."""
    completions: list[Any]
    """Texts, or lists of messages, as the reward functions get them."""
    logprobs: list[list[float | None]] | None
    sampling_mask: Any
    """The tokens that vLLM could sample from at each position, under `top_k`."""
    extra_fields: dict[str, Any]
    """Whatever else a `rollout_func` returned."""
    images: list[list[Any] | None] | None
    """The prompt's images, followed by those that tools returned."""


class TurnResult(NamedTuple):
    """What TRL's `_generate_single_turn` returns. The fields mean the same as in `GenerateResult`."""

    completion_ids: Any
    logprobs: Any
    sampling_mask: Any


def check_trl_methods() -> None:
    """Raise unless the installed TRL has the private methods and functions that we rely on."""
    for name, parameters in _METHODS.items():
        if not _has_parameters(getattr(trl.GRPOTrainer, name, None), parameters.split(", ")):
            raise _unsupported_trl_error(f"GRPOTrainer.{name}({parameters})")
    if not hasattr(trl.trainer.grpo_trainer, "gather"):
        raise _unsupported_trl_error("grpo_trainer.gather")
    if not hasattr(trl.trainer.utils, "add_fused_lm_head"):
        raise _unsupported_trl_error("fused language-model head")


def check_trl_attributes(trainer: Any) -> None:
    """Raise unless TRL's constructor has set the attributes that we rely on."""
    for name in _ATTRIBUTES:
        if not hasattr(trainer, name):
            raise _unsupported_trl_error(f"GRPOTrainer.{name}")


def _has_parameters(method: Any, expected: list[str]) -> bool:
    if method is None:
        return False
    actual = list(inspect.signature(method).parameters)[1:]  # without `self`
    return actual[: len(expected) - 1] == expected[:-1] if expected[-1] == "..." else actual == expected


def _unsupported_trl_error(missing: str) -> UsageError:
    return UsageError(f"TRL {trl.__version__} has no {missing}, which trl-ext needs. Run: pip install '{_REQUIREMENT}'")


class GRPOConfig(trl.GRPOConfig):  # type: ignore[misc]
    """The same as `trl.GRPOConfig`, except that `num_generations` may be 1. Otherwise TRL's class works as well.

    With one rollout per prompt, the trainer needs a plugin that has the [trait](plugins.md#traits)
    "learns from single rows".
    """

    __module__ = "trl_ext"  # `training_args.bin` pickles this path, so it must outlast any move of this file

    def __post_init__(self) -> None:
        if self.num_generations != 1:
            super().__post_init__()
            return
        self.num_generations: int = _NeverTooSmall(1)
        try:
            super().__post_init__()
        finally:
            self.num_generations = 1


def default_config(model: Any) -> Any:
    """Return the config that TRL gives a trainer without `args`. We need it before TRL's constructor runs."""
    name = model if isinstance(model, str) else model.config.name_or_path
    return trl.GRPOConfig(output_dir=f"{name.rpartition('/')[2]}-GRPO")


class _NeverTooSmall(int):
    """An integer that passes TRL's check for a minimum, and keeps its value in all of TRL's other arithmetic."""

    def __lt__(self, other: int) -> bool:
        return False
