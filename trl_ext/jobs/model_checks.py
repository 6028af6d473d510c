"""What can be known to fail about the model and its settings, without loading weights."""

import copy
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from transformers.integrations import get_reporting_integration_callbacks

from trl_ext.backend import fallback_support as support
from trl_ext.backend import trl_api_stock as stock
from trl_ext.backend.tokenization_weightless import TokenizerOnlyTrainer
from trl_ext.checkpoint import state_resuming as resuming
from trl_ext.errors import UsageError
from trl_ext.jobs.models import adapter_base


def check_settings(args: Any, model: Any, reward_count: int, training: bool) -> None:
    quantised = training and (model.load_in_4bit or model.load_in_8bit)
    faults = {
        "The recipe names no model. Set model_name_or_path.": not model.model_name_or_path,
        "A quantised model cannot be trained whole. Set `use_peft: true`.": quantised and not trains_adapter(model),
        f"reward_weights needs one weight for each of the {reward_count} rewards.": (
            args.reward_weights is not None and len(args.reward_weights) != reward_count
        ),
        "loss_type dr_grpo divides by max_completion_length. Set it.": (
            args.loss_type == "dr_grpo" and args.max_completion_length is None
        ),
    }
    for message, is_fault in faults.items():
        if is_fault:
            raise UsageError(message)
    support.check_sampling_settings(args)


def check_reference(args: Any, model: Any, uses_reference: bool) -> None:
    if args.sync_ref_model and (not uses_reference or trains_adapter(model)):
        raise UsageError("sync_ref_model needs a reference model: set beta above 0, and do not use LoRA.")


def trains_adapter(model: Any) -> bool:
    return bool(model.use_peft or adapter_base(model.model_name_or_path or ""))


def check_machine(args: Any, model: Any) -> None:
    """Packages and folders."""
    for package, requirement, key, used in (
        ("bitsandbytes", "bitsandbytes", "Quantisation", model.load_in_4bit or model.load_in_8bit),
        ("vllm", "'trl-ext[vllm]'", "use_vllm", args.use_vllm),
    ):
        if used and find_spec(package) is None:
            raise UsageError(f"{key} needs a package that is missing. Run: pip install {requirement}")
    try:
        for callback in get_reporting_integration_callbacks(args.report_to):
            callback()
    except (ValueError, RuntimeError, ImportError) as error:
        raise UsageError(f"report_to: {error}") from None
    output = Path(args.output_dir).resolve()
    nearest = next(folder for folder in (output, *output.parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UsageError(f"output_dir cannot be created, since {nearest} is not a writable folder. Choose another.")
    if args.resume_from_checkpoint:
        resuming.choose_checkpoint(args.resume_from_checkpoint, args.output_dir)


def check_model(model: Any, policy: TokenizerOnlyTrainer, first_prompt: Any) -> None:
    """Refuses chats for a model without a template, and tries any adapter on a model without storage."""
    name, config = adapter_base(model.model_name_or_path) or model.model_name_or_path, policy.config
    if not isinstance(first_prompt, str) and not policy.processing_class.chat_template:
        raise UsageError(
            f"The prompts are chat messages, but {name!r} has no chat template. "
            "Use an instruction-tuned model, or plain-text prompts without system_prompt."
        )
    architecture = getattr(transformers, (config.architectures or [""])[0], None)
    if model.use_peft and name == model.model_name_or_path and architecture is not None:
        try:
            with torch.device("meta"):
                peft.get_peft_model(architecture(copy.deepcopy(config)), stock.get_peft_config(model))
        except ValueError as error:
            raise UsageError(f"LoRA does not fit {name!r}. Check lora_target_modules. {error}") from None
