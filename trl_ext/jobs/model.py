"""What `model_name_or_path` can name: a model, an adapter on one, or a generated task's own model.

What can be known to fail about the model and its settings, without loading weights.

A model's parameters and widths, from its configuration alone.
"""

import copy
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

_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "n_positions", "rope_parameters", "rope_scaling")
"""Those of `model_init_kwargs` that change the model's context."""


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


def load_without_weights(args: Any, model: Any) -> TokenizerOnlyTrainer:
    """The configuration, and the tokenizer or processor, that the trainer will load."""
    base = find_adapter_base(model.model_name_or_path)
    name = base or model.model_name_or_path
    if name.startswith(tasks.PREFIX):  # its folder may not be built yet, and building it means training it
        return TokenizerOnlyTrainer(transformers.LlamaConfig(), tasks.build_tokenizer(name), args)
    source = {"revision": args.model_init_kwargs["revision"], "trust_remote_code": args.trust_remote_code}
    try:
        config = transformers.AutoConfig.from_pretrained(name, **source)
        loader = transformers.AutoProcessor if _takes_images(config, bool(base)) else transformers.AutoTokenizer
        processing_class = loader.from_pretrained(name, **source)
    except Exception as error:  # the hub, the network and each tokenizer have errors of their own
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"Cannot load the model {name!r}. Check model_name_or_path. {reason}") from None
    config.update({key: value for key, value in args.model_init_kwargs.items() if key in _CONTEXT_KEYS})
    return TokenizerOnlyTrainer(config, processing_class, args)


def _takes_images(config: Any, beneath_adapter: bool) -> bool:
    """A multimodal checkpoint that is loaded as a language model alone does not."""
    architecture = find_model_class(config)
    if beneath_adapter:
        architecture = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return "vision_config" in getattr(architecture, "config_class", config).sub_configs


def trainer_model_arguments(args: Any, model: Any) -> dict[str, Any]:
    """The trainer's arguments that describe the model. An adapter is loaded here, and goes on training."""
    name, quantization = model.model_name_or_path, trl_api.get_quantization_config(model)
    base = find_adapter_base(name)
    if base is None:
        name = tasks.resolve_model_path(name)
        return {"model": name, "quantization_config": quantization, "peft_config": trl_api.get_peft_config(model)}
    settings, args.model_init_kwargs = dict(args.model_init_kwargs), None
    settings |= {"quantization_config": quantization} if quantization else {}
    settings.setdefault("device_map", "auto" if args.world_size == 1 and not args.use_cpu else None)
    weights.make_hub_kernels_optional()
    beneath = transformers.AutoModelForCausalLM.from_pretrained(
        base, trust_remote_code=args.trust_remote_code, **settings
    )
    return {"model": peft.PeftModel.from_pretrained(beneath, name, is_trainable=True)}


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
    fallback.check_sampling_settings(args)


def check_reference(args: Any, model: Any, uses_reference: bool) -> None:
    if args.sync_ref_model and (not uses_reference or trains_adapter(model)):
        raise UsageError("sync_ref_model needs a reference model: set beta above 0, and do not use LoRA.")


def trains_adapter(model: Any) -> bool:
    return bool(model.use_peft or find_adapter_base(model.model_name_or_path or ""))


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
        state.choose_checkpoint(args.resume_from_checkpoint, args.output_dir)


def check_model(model: Any, policy: TokenizerOnlyTrainer, first_prompt: Any) -> None:
    """Refuses chats for a model without a template, and tries any adapter on a model without storage."""
    name, config = find_adapter_base(model.model_name_or_path) or model.model_name_or_path, policy.config
    if not isinstance(first_prompt, str) and not policy.processing_class.chat_template:
        raise UsageError(
            f"The prompts are chat messages, but {name!r} has no chat template. "
            "Use an instruction-tuned model, or plain-text prompts without system_prompt."
        )
    if model.use_peft and name == model.model_name_or_path and find_model_class(config) is not None:
        try:
            with torch.device("meta"):
                peft.get_peft_model(build_meta_model(config), trl_api.get_peft_config(model))
        except ValueError as error:
            raise UsageError(f"LoRA does not fit {name!r}. Check lora_target_modules. {error}") from None


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    """Without any adapter."""
    adapter: int
    quantisable: int
    """The parameters of the linear layers, but for the head."""
    embeddings: int
    """The parameters of the embeddings and the head."""
    stored_bytes: int
    """Of one parameter, in the checkpoint."""
    layers: int
    hidden: int
    queries: int
    """The width of all query heads together. `keys` is that of the key heads."""
    keys: int
    has_qk_norm: bool
    """Whether queries and keys have norms of their own."""
    experts: int
    """Those that a token passes, or 0 in a dense model."""
    inner: int
    """The width within the MLP, or within all of a token's experts."""
    context: int

    @classmethod
    def from_config(cls, config: Any, adapter: Any = None) -> "ModelSize | None":
        """None if transformers does not ship the architecture. `adapter` is a PEFT configuration."""
        model = build_meta_model(config)
        if model is None:
            return None
        with torch.device("meta"):
            parameters, head = model.num_parameters(), model.get_output_embeddings()
            linear = (part for part in model.modules() if isinstance(part, torch.nn.Linear) and part is not head)
            quantisable = sum(part.weight.numel() for part in linear)
            ends = {part.weight for part in (model.get_input_embeddings(), head) if part is not None}
            norms_heads = any(name.endswith("q_norm") for name, _ in model.named_modules())
            added = peft.get_peft_model(model, adapter).get_nb_trainable_parameters()[0] if adapter else 0
        text = config.get_text_config()
        heads = getattr(text, "num_attention_heads", None) or 1
        head_width = getattr(text, "head_dim", None) or text.hidden_size // heads
        experts = getattr(text, "num_experts_per_tok", None) or 0
        inner = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None)
        return cls(
            parameters=parameters,
            adapter=added,
            quantisable=quantisable,
            embeddings=sum(weight.numel() for weight in ends),
            stored_bytes=(config.dtype or torch.float32).itemsize,
            layers=text.num_hidden_layers,
            hidden=text.hidden_size,
            queries=heads * head_width,
            keys=(getattr(text, "num_key_value_heads", None) or heads) * head_width,
            has_qk_norm=norms_heads,
            experts=experts,
            inner=(inner if isinstance(inner, int) else 4 * text.hidden_size) * max(experts, 1),
            context=getattr(text, "max_position_embeddings", None) or 0,
        )

    @property
    def gathered_parameters(self) -> float:
        """The parameters that are whole at once in a sharded model: its ends, a layer, and the next."""
        return self.embeddings + 2 * (self.parameters - self.embeddings) / self.layers

    def layer_bytes(self, width: int) -> int:
        """What one layer of Llama's kind keeps of a token for the backward pass, in numbers of `width` bytes."""
        attention = (2 * width + (4 + width) * self.has_qk_norm) * (self.queries + self.keys)
        mlp = width * (4 * self.inner + 2 * self.experts * self.hidden)
        return 2 * self.norm_bytes(width) + attention + mlp

    def norm_bytes(self, width: int) -> int:
        """What a norm keeps of a token: its input in float32, that normalised, and its output."""
        return (4 + 2 * width) * self.hidden

    def cache_bytes(self, width: int) -> int:
        """A token's keys and values, in all layers."""
        return 2 * self.layers * self.keys * width
