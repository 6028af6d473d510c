"""The parts of TRL's world that the plugin pipeline does not handle. Without plugins, TRL's own loop takes them."""

from collections.abc import Mapping
from typing import Any

import trl

from trl_ext.adapter.seams import corrects_vllm_in_loss
from trl_ext.errors import UsageError


def unsupported(args: Any, dataset: Any, trainer_kwargs: Mapping[str, Any]) -> str | None:
    """What stands in the way, as far as can be told without the model."""
    if trainer_kwargs.get("tools") or trainer_kwargs.get("environment_factory"):
        return "tools or environments"
    if dataset is not None and has_images(next(iter(dataset), {})):
        return "images"
    if args.use_vllm and args.vllm_importance_sampling_correction:
        cure = "(set vllm_importance_sampling_correction to false)"
        if not corrects_vllm_in_loss():
            return f"the vLLM correction of this older TRL {cure}"
        if args.top_p < 1 or (args.top_k or 0) > 0 or args.min_p or _is_structured(args):
            return f"the vLLM correction under top_p, top_k, min_p or structured outputs {cure}"
    return None


def own_order(trainer_class: Any) -> str | None:
    """The core's cursor would silently take the place of a subclass's sampler."""
    overridden = trainer_class._get_train_sampler is not trl.GRPOTrainer._get_train_sampler
    return "a subclass's own _get_train_sampler" if overridden else None


def refuse_plugins(plugins: Mapping[str, Any], obstacle: str | None) -> None:
    if plugins and obstacle:
        raise UsageError(f"Plugins ({', '.join(plugins)}) do not work with {obstacle}. Remove one or the other.")


def _is_structured(args: Any) -> bool:
    return args.vllm_structured_outputs_regex is not None or "structured_outputs" in (args.generation_kwargs or {})


def has_images(row: Mapping[str, Any]) -> bool:
    messages = row["prompt"] if isinstance(row.get("prompt"), list) else []
    parts = [part for message in messages if isinstance(message.get("content"), list) for part in message["content"]]
    return "image" in row or "images" in row or any(part.get("type") == "image" for part in parts)
