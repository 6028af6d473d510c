"""Loads, checks and measures the model that a recipe names.

`model_name_or_path` may name a model, a PEFT adapter, or the tiny model of a generated task. Throughout, `args` is the
`GRPOConfig` and `model_args` is TRL's `ModelConfig`.
"""

import copy
import logging
import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from transformers.integrations import get_reporting_integration_callbacks

from trl_ext import tasks
from trl_ext.backend import fallback, trl_api, weights
from trl_ext.backend.tokenization import TokenizerOnlyTrainer
from trl_ext.checkpoint import state
from trl_ext.errors import UsageError
from trl_ext.utils.imports import find_adapter_base

logger = logging.getLogger("trl_ext")

_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "n_positions", "rope_parameters", "rope_scaling")
"""The keys of `model_init_kwargs` that change the model's context length."""


# Loading


def load_without_weights(args: Any, model_args: Any) -> TokenizerOnlyTrainer:
    """Load the config, and the tokenizer or processor, that the trainer will use."""
    base = find_adapter_base(model_args.model_name_or_path)
    name = base or model_args.model_name_or_path
    if name.startswith(tasks.PREFIX):  # its folder may not be built yet, and building it means training it
        return TokenizerOnlyTrainer(transformers.LlamaConfig(), tasks.build_tokenizer(name), args)
    options = {"revision": args.model_init_kwargs["revision"], "trust_remote_code": args.trust_remote_code}
    try:
        config = transformers.AutoConfig.from_pretrained(name, **options)
        processor_class = (
            transformers.AutoProcessor if _takes_images(config, bool(base)) else transformers.AutoTokenizer
        )
        processing_class = processor_class.from_pretrained(name, **options)
    except Exception as error:  # the hub, the network and each tokenizer raise different types
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"Cannot load the model {name!r}. Check model_name_or_path. {reason}") from None
    config.update({key: value for key, value in args.model_init_kwargs.items() if key in _CONTEXT_KEYS})
    return TokenizerOnlyTrainer(config, processing_class, args)


def trainer_model_arguments(args: Any, model_args: Any) -> dict[str, Any]:
    """Return the trainer's keyword arguments that describe the model.

    A saved adapter is loaded here, on its base model, to be trained further. `args.model_init_kwargs` is then used up,
    and is set to None.
    """
    name, quantization = model_args.model_name_or_path, trl_api.get_quantization_config(model_args)
    base = find_adapter_base(name)
    if base is None:
        name = tasks.resolve_model_path(name)
        return {"model": name, "quantization_config": quantization, "peft_config": trl_api.get_peft_config(model_args)}
    settings, args.model_init_kwargs = dict(args.model_init_kwargs), None
    settings |= {"quantization_config": quantization} if quantization else {}
    settings.setdefault("device_map", "auto" if args.world_size == 1 and not args.use_cpu else None)
    weights.make_hub_kernels_optional()
    base_model = transformers.AutoModelForCausalLM.from_pretrained(
        base, trust_remote_code=args.trust_remote_code, **settings
    )
    return {"model": peft.PeftModel.from_pretrained(base_model, name, is_trainable=True)}


def trains_adapter(model_args: Any) -> bool:
    """Return whether the run trains a PEFT adapter, either a new one or a saved one."""
    return bool(model_args.use_peft or find_adapter_base(model_args.model_name_or_path or ""))


def _takes_images(config: Any, is_adapter_base: bool) -> bool:
    """Return whether the model will accept images. A multimodal checkpoint loaded as a language model does not.

    An adapter's base is always loaded as a language model.
    """
    model_class = find_model_class(config)
    if is_adapter_base:
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return "vision_config" in getattr(model_class, "config_class", config).sub_configs


# Checks


def check_settings(args: Any, model_args: Any, reward_count: int, training: bool) -> None:
    """Raise a UsageError for settings that cannot work. This needs neither the model nor the data."""
    quantised = training and (model_args.load_in_4bit or model_args.load_in_8bit)
    problems = {
        "The recipe names no model. Set model_name_or_path.": not model_args.model_name_or_path,
        "A quantised model cannot be fully fine-tuned. Set `use_peft: true`.": quantised
        and not trains_adapter(model_args),
        f"reward_weights needs one weight for each of the {reward_count} rewards.": (
            args.reward_weights is not None and len(args.reward_weights) != reward_count
        ),
        f"vllm_tensor_parallel_size must divide the number of processes, which is {args.world_size}. Change it.": (
            training
            and args.use_vllm
            and args.vllm_mode == "colocate"
            and args.world_size % args.vllm_tensor_parallel_size
        ),
        "loss_type dr_grpo divides by max_completion_length. Set it.": (
            args.loss_type == "dr_grpo" and args.max_completion_length is None
        ),
    }
    for message, applies in problems.items():
        if applies:
            raise UsageError(message)
    fallback.check_sampling_settings(args)


def check_reference(args: Any, model_args: Any, uses_reference: bool) -> None:
    """Reject `sync_ref_model` in a run that has no separate reference model."""
    if args.sync_ref_model and (not uses_reference or trains_adapter(model_args)):
        raise UsageError("sync_ref_model needs a reference model: set beta above 0, and do not use LoRA.")


def check_machine(args: Any, model_args: Any, only_plans: bool) -> None:
    """Check that the required packages are installed, `output_dir` is writable, and any resume has a checkpoint.

    With `only_plans`, a missing package for GPUs gives a warning and not an error.
    """
    for package, requirement, feature, used in (
        ("bitsandbytes", "bitsandbytes", "Quantisation", model_args.load_in_4bit or model_args.load_in_8bit),
        ("vllm", "'trl-ext[vllm]'", "use_vllm", args.use_vllm),
    ):
        if used and find_spec(package) is None:
            if not only_plans:
                raise UsageError(f"{feature} needs a package that is missing. Run: pip install {requirement}")
            logger.warning(f"{feature} needs a package that this machine lacks. To train: pip install {requirement}")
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
        state.choose_checkpoint(args.resume_from_checkpoint, args.output_dir)


def check_model(model_args: Any, policy: TokenizerOnlyTrainer, first_prompt: Any) -> None:
    """Check that chat prompts have a chat template, and that a new LoRA adapter fits the model's modules."""
    name, config = find_adapter_base(model_args.model_name_or_path) or model_args.model_name_or_path, policy.config
    if not isinstance(first_prompt, str) and not policy.processing_class.chat_template:
        raise UsageError(
            f"The prompts are chat messages, but {name!r} has no chat template. "
            "Use an instruction-tuned model, or plain-text prompts without system_prompt."
        )
    if model_args.use_peft and name == model_args.model_name_or_path and find_model_class(config) is not None:
        try:
            with torch.device("meta"):
                peft.get_peft_model(build_meta_model(config), trl_api.get_peft_config(model_args))
        except ValueError as error:
            raise UsageError(f"LoRA does not fit {name!r}. Check lora_target_modules. {error}") from None


# Size


def find_model_class(config: Any) -> Any:
    """Return the transformers class that a model's config names, or None if transformers does not ship it."""
    return getattr(transformers, (getattr(config, "architectures", None) or [""])[0], None)


def build_meta_model(config: Any) -> Any:
    """Build the model on the meta device, where its weights take no memory. None if its class is not known."""
    model_class = find_model_class(config)
    if model_class is None:
        return None
    with torch.device("meta"):
        return model_class(copy.deepcopy(config))


def count_parameters(config: Any) -> int | None:
    """Return the number of parameters of the model with this config, or None if its class is not known."""
    model = build_meta_model(config)
    return None if model is None else int(model.num_parameters())


@dataclass(frozen=True)
class ModelSize:
    """A model's parameter counts and layer widths, from which its memory is estimated."""

    parameters: int
    """The number of parameters, not counting any adapter."""
    adapter: int
    """The number of the adapter's parameters, or 0 without an adapter."""
    quantisable: int
    """The number of parameters in the linear layers, except for the head."""
    embeddings: int
    """The number of parameters in the embeddings and the head."""
    stored_bytes: int
    """The bytes of one parameter in the checkpoint."""
    layers: int
    hidden: int
    queries: int
    """The width of all query heads together."""
    keys: int
    """The width of all key heads together."""
    has_qk_norm: bool
    """Whether queries and keys have norms of their own."""
    experts: int
    """The number of experts that each token is routed to, or 0 in a dense model."""
    inner: int
    """The MLP's intermediate size, summed over a token's experts."""
    context: int
    """The maximum number of positions, or 0 if the config states none."""

    @classmethod
    def from_config(cls, config: Any, adapter: Any = None) -> "ModelSize | None":
        """Measure a model with an optional PEFT config. Returns None if transformers does not ship its class."""
        model = build_meta_model(config)
        if model is None:
            return None
        with torch.device("meta"):
            parameters, head = model.num_parameters(), model.get_output_embeddings()
            linear = (
                module for module in model.modules() if isinstance(module, torch.nn.Linear) and module is not head
            )
            quantisable = sum(module.weight.numel() for module in linear)
            embedding_weights = {module.weight for module in (model.get_input_embeddings(), head) if module is not None}
            has_qk_norm = any(name.endswith("q_norm") for name, _ in model.named_modules())
            adapter_parameters = peft.get_peft_model(model, adapter).get_nb_trainable_parameters()[0] if adapter else 0
        text_config = config.get_text_config()
        heads = getattr(text_config, "num_attention_heads", None) or 1
        head_width = getattr(text_config, "head_dim", None) or text_config.hidden_size // heads
        experts = getattr(text_config, "num_experts_per_tok", None) or 0
        inner = getattr(text_config, "moe_intermediate_size", None) or getattr(text_config, "intermediate_size", None)
        return cls(
            parameters=parameters,
            adapter=adapter_parameters,
            quantisable=quantisable,
            embeddings=sum(weight.numel() for weight in embedding_weights),
            stored_bytes=(config.dtype or torch.float32).itemsize,
            layers=text_config.num_hidden_layers,
            hidden=text_config.hidden_size,
            queries=heads * head_width,
            keys=(getattr(text_config, "num_key_value_heads", None) or heads) * head_width,
            has_qk_norm=has_qk_norm,
            experts=experts,
            inner=(inner if isinstance(inner, int) else 4 * text_config.hidden_size) * max(experts, 1),
            context=getattr(text_config, "max_position_embeddings", None) or 0,
        )

    @property
    def gathered_parameters(self) -> float:
        """How many parameters of a sharded model are gathered at once: the embeddings, the head and two layers."""
        return self.embeddings + 2 * (self.parameters - self.embeddings) / self.layers

    def layer_bytes(self, dtype_bytes: int) -> int:
        """Return the bytes that one Llama-like layer saves of a token for the backward pass.

        `dtype_bytes` is the size of one number in the precision of the computation.
        """
        attention = (2 * dtype_bytes + (4 + dtype_bytes) * self.has_qk_norm) * (self.queries + self.keys)
        mlp = dtype_bytes * (4 * self.inner + 2 * self.experts * self.hidden)
        return 2 * self.norm_bytes(dtype_bytes) + attention + mlp

    def norm_bytes(self, dtype_bytes: int) -> int:
        """Return the bytes that a norm saves of a token: its float32 input, the normalised input, and its output."""
        return (4 + 2 * dtype_bytes) * self.hidden

    def cache_bytes(self, dtype_bytes: int) -> int:
        """Return the bytes of one token in the KV cache, over all layers."""
        return 2 * self.layers * self.keys * dtype_bytes
