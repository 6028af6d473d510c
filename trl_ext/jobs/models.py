"""What `model_name_or_path` can name: a model, an adapter on one, or a generated task's own model."""

import json
from pathlib import Path
from typing import Any

import peft
import transformers

from trl_ext import tasks
from trl_ext.backend import trl_api_stock as stock
from trl_ext.backend import weights_hub_kernels as hub_kernels
from trl_ext.backend.tokenization_weightless import TokenizerOnlyTrainer
from trl_ext.errors import UsageError

_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "n_positions", "rope_parameters", "rope_scaling")
"""Those of `model_init_kwargs` that change the model's context."""


def adapter_base(name: str) -> str | None:
    """The model beneath, if `name` is the folder of an adapter."""
    path = Path(name, "adapter_config.json")
    if not path.is_file():
        return None
    try:
        return str(json.loads(path.read_text(encoding="utf-8"))["base_model_name_or_path"])
    except (ValueError, KeyError):
        raise UsageError(f"{path} does not name its base_model_name_or_path. Restore the file.") from None


def load_without_weights(args: Any, model: Any) -> TokenizerOnlyTrainer:
    """The configuration, and the tokenizer or processor, that the trainer will load."""
    base = adapter_base(model.model_name_or_path)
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
    architecture = getattr(transformers, (config.architectures or [""])[0], None)
    if beneath_adapter:
        architecture = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return "vision_config" in getattr(architecture, "config_class", config).sub_configs


def trainer_model_arguments(args: Any, model: Any) -> dict[str, Any]:
    """The trainer's arguments that describe the model. An adapter is loaded here, and goes on training."""
    name, quantization = model.model_name_or_path, stock.get_quantization_config(model)
    base = adapter_base(name)
    if base is None:
        name = tasks.resolve_model_path(name)
        return {"model": name, "quantization_config": quantization, "peft_config": stock.get_peft_config(model)}
    settings, args.model_init_kwargs = dict(args.model_init_kwargs), None
    settings |= {"quantization_config": quantization} if quantization else {}
    settings.setdefault("device_map", "auto" if args.world_size == 1 and not args.use_cpu else None)
    hub_kernels.make_hub_kernels_optional()
    beneath = transformers.AutoModelForCausalLM.from_pretrained(
        base, trust_remote_code=args.trust_remote_code, **settings
    )
    return {"model": peft.PeftModel.from_pretrained(beneath, name, is_trainable=True)}
