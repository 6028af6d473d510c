"""What `model_name_or_path` can name: a model, an adapter on one, or a generated task's own model."""

import json
from pathlib import Path
from typing import Any

import peft
import transformers

from trl_ext import tasks
from trl_ext.adapter import stock
from trl_ext.errors import UsageError


def adapter_base(name: str) -> str | None:
    """The model beneath, if `name` is the folder of an adapter."""
    path = Path(name, "adapter_config.json")
    if not path.is_file():
        return None
    try:
        return str(json.loads(path.read_text(encoding="utf-8"))["base_model_name_or_path"])
    except (ValueError, KeyError):
        raise UsageError(f"{path} does not name its base_model_name_or_path. Restore the file.") from None


def trainer_arguments(args: Any, model: Any) -> dict[str, Any]:
    """The trainer's arguments that describe the model. An adapter is loaded here, and goes on training."""
    name, quantization = model.model_name_or_path, stock.get_quantization_config(model)
    base = adapter_base(name)
    if base is None:
        name = str(tasks.model(name)) if name.startswith(tasks.PREFIX) else name
        return {"model": name, "quantization_config": quantization, "peft_config": stock.get_peft_config(model)}
    settings, args.model_init_kwargs = dict(args.model_init_kwargs), None
    settings |= {"quantization_config": quantization} if quantization else {}
    settings.setdefault("device_map", "auto" if args.world_size == 1 and not args.use_cpu else None)
    beneath = transformers.AutoModelForCausalLM.from_pretrained(
        base, trust_remote_code=args.trust_remote_code, **settings
    )
    return {"model": peft.PeftModel.from_pretrained(beneath, name, is_trainable=True)}
