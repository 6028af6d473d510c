"""The private parts of TRL's trainer that the adapter relies on."""

import functools
import inspect
from typing import Any

import trl

from trl_ext.errors import UsageError

SUPPORTED = "trl>=1.15,<1.21"

# Each method, with the parameters that it must start with.
_METHODS = {
    "_calculate_rewards": ("inputs", "prompts", "completions", "completion_ids_list"),
    "_compute_loss": ("model", "inputs"),
    "_generate": ("prompts",),
    "_generate_and_score_completions": ("inputs",),
    "_generate_single_turn": ("prompt_ids", "images", "multimodal_fields", "num_generations"),
    "_get_output_dir": ("trial",),
    "_get_per_token_logps_and_entropies": (
        *("model", "input_ids", "attention_mask", "logits_to_keep"),
        *("batch_size", "compute_entropy", "compute_aux_loss"),
    ),
    "_get_train_sampler": ("dataset",),
    "_init_training_state": (),
    "_maybe_log_save_evaluate": ("tr_loss", "grad_norm", "model", "trial"),
    "_push_from_checkpoint": ("checkpoint_folder",),
    "_prepare_inputs": ("generation_batch",),
    "_save_checkpoint": ("model", "trial"),
    "_tokenize_prompts": ("prompts",),
}
_ATTRIBUTES = (
    *("_buffered_inputs", "_current_train_step_time", "_logs", "_metrics", "_pending_extra_logs"),
    *("_pending_metrics", "_step", "_tokenizer", "aux_loss_enabled", "beta", "eos_token_ids"),
    *("importance_sampling_level", "reward_func_names", "reward_weights", "rollout_func", "use_vllm"),
)


def check_methods() -> None:
    for name, expected in _METHODS.items():
        method = getattr(trl.GRPOTrainer, name, None)
        if method is None or tuple(inspect.signature(method).parameters)[1 : len(expected) + 1] != expected:
            raise _mismatch(f"GRPOTrainer.{name}({', '.join(expected)})")
    if not hasattr(trl.trainer.grpo_trainer, "gather"):
        raise _mismatch("grpo_trainer.gather")
    if not hasattr(trl.trainer.utils, "add_fused_lm_head"):
        raise _mismatch("fused language-model head")


def check_attributes(trainer: Any) -> None:
    for name in _ATTRIBUTES:
        if not hasattr(trainer, name):
            raise _mismatch(f"GRPOTrainer.{name}")


def corrects_vllm_in_loss() -> bool:
    """Older TRL works out the vLLM correction while it generates, from rows that plugins have not edited yet."""
    return "importance_sampling_ratio" not in trl.GRPOTrainer._compute_loss.__code__.co_consts


@functools.cache
def weighs_kl_by_sequence() -> bool:
    """Under sequence-level importance sampling, older TRL corrects the KL penalty with the row's ratio."""
    return "per_token_kl * coef_1" in inspect.getsource(trl.GRPOTrainer._compute_loss)


@functools.cache
def sorts_by_length() -> bool:
    """Newer TRL puts rows of similar lengths into one micro-batch, which changes any mean over a micro-batch."""
    return "argsort" in inspect.getsource(trl.GRPOTrainer._prepare_inputs)


def _mismatch(missing: str) -> UsageError:
    return UsageError(f"TRL {trl.__version__} has no {missing}, which trl-ext needs. Run: pip install '{SUPPORTED}'")
