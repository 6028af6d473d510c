"""Which fast paths a run's settings and model allow. The adapter then tries those on the model itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from trl_ext.engine.pipeline import Pipeline
from trl_ext.errors import UsageError, unknown
from trl_ext.fast.sampler import Settings

NAMES = ("dead_rows", "shared_prompt", "one_pass_head", "group_sampler")
Fast = bool | Mapping[str, bool]
"""All of the paths, none, or all but those that are set to false."""


@dataclass(frozen=True)
class FastPaths:
    off: dict[str, str] = field(
        default_factory=lambda: dict.fromkeys(NAMES, "it was not asked for, or training has not started")
    )
    """The reason for each path that is off."""
    can_regroup: bool = False
    """Whether rows may move between the micro-batches of an optimiser step."""

    def __contains__(self, name: object) -> bool:
        return name not in self.off

    def describe(self) -> list[str]:
        on = [name for name in NAMES if name in self]
        lines = [f"fast paths on: {', '.join(on) or 'none'}"]
        lines += [f"{name} is off: {self.off[name]}" for name in NAMES if name not in self]
        if "dead_rows" in self:
            metrics = "clip_ratio covers" if "group_sampler" in self else "entropy and clip_ratio cover"
            lines.append(f"{metrics} only the rows that dead_rows keeps")
        return lines


def wanted(fast: Fast) -> list[str]:
    if isinstance(fast, bool):
        return list(NAMES) if fast else []
    if not isinstance(fast, Mapping) or not all(isinstance(value, bool) for value in fast.values()):
        raise UsageError(f"`fast` is {fast!r}, but must be true, false, or such as {{group_sampler: false}}.")
    for name in fast:
        if name not in NAMES:
            raise UsageError(unknown("fast path", name, NAMES))
    return [name for name in NAMES if fast.get(name, True)]


def allowed(trainer: Any, pipeline: Pipeline, fast: Fast) -> FastPaths:
    args, model = trainer.args, trainer.model
    coupled, unusual = _rows_are_coupled(trainer, pipeline), _unusual_setup(trainer)
    attention = unusual or _unusual_attention(model.config)
    head = model.get_output_embeddings()
    reasons: dict[str, list[Any]] = {
        "dead_rows": [coupled, args.beta and "with beta above 0 the KL penalty reaches every row"],
        "shared_prompt": [
            attention,
            trainer.aux_loss_enabled and "the router's auxiliary loss counts every copy of a prompt",
            _has_dropout(model) and "rows would share their dropout. Set disable_dropout, or lora_dropout to 0",
            args.neftune_noise_alpha and "rows would share their NEFTune noise",
        ],
        "one_pass_head": [
            unusual,
            type(head) is not torch.nn.Linear and "the head is not a plain linear layer",
            any(parameter.requires_grad for parameter in head.parameters()) and "the head is being trained",
            _has_entropy_bonus(args) and "the entropy bonus needs a gradient through the entropy",
            getattr(model.config, "final_logit_softcapping", None) and "the model soft-caps its logits",
            trainer.aux_loss_enabled and "the router's auxiliary loss comes with TRL's head",
        ],
        "group_sampler": [_generates_otherwise(trainer), attention],
    }
    asked = wanted(fast)
    off = {name: next(filter(None, reasons[name]), None) if name in asked else "`fast` says so" for name in NAMES}
    return FastPaths({name: reason for name, reason in off.items() if reason}, can_regroup=coupled is None)


def _has_entropy_bonus(args: Any) -> bool:
    return bool(args.entropy_coef or args.use_adaptive_entropy)


def _rows_are_coupled(trainer: Any, pipeline: Pipeline) -> str | None:
    """Why a row's gradient depends on the other rows of its micro-batch, if it does."""
    if _has_entropy_bonus(trainer.args):
        return "the entropy bonus is a mean over every row"
    if trainer.args.top_entropy_quantile < 1:
        return "top_entropy_quantile ranks the tokens of every row"
    if trainer.aux_loss_enabled:
        return "the router's auxiliary loss covers every row"
    for name in pipeline.hooks.owners("token_weights") + pipeline.hooks.owners("objective"):
        if pipeline.needs[name].token_scope == "micro_batch":
            return f"{name} reads whole micro-batches"
    return None


def _unusual_setup(trainer: Any) -> str | None:
    model, parallelism = trainer.model, getattr(trainer.args, "parallelism_config", None)
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or parallelism or getattr(model, "tp_size", None):
        return "FSDP, DeepSpeed or tensor parallelism manages the weights"
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        return "the model is split over several devices"
    if trainer.args.torch_compile:
        return "torch_compile would compile again for every shape"
    if model.config.get_text_config() is not model.config:
        return "the model is multimodal"
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.peft_type != "LORA" or getattr(adapter, "alora_invocation_tokens", None):
            return "the adapter is not a plain LoRA"
    return None


def _unusual_attention(config: Any) -> str | None:
    """What a short trial on the model could not reveal."""
    kinds = set(getattr(config, "layer_types", None) or ())
    windowed = any(getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size", "index_topk"))
    if kinds - {"full_attention"} or (windowed and not kinds):
        return "the model has layers without full attention, such as a sliding window"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "the model's position encoding depends on the length of the batch"
    return None


def _has_dropout(model: Any) -> bool:
    return any(
        module.p > 0 if isinstance(module, torch.nn.Dropout) else _is_rate(getattr(module, "attention_dropout", 0))
        for module in model.modules()
    )


def _is_rate(value: object) -> bool:
    return isinstance(value, float) and value > 0


def _generates_otherwise(trainer: Any) -> str | None:
    if trainer.use_vllm or trainer.args.use_transformers_continuous_batching or trainer.rollout_func:
        return "vLLM, continuous batching or a rollout_func generates"
    model = trainer.model
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if (
        any("generate" in vars(m) for m in (model, base))
        or type(base).generate is not transformers.GenerationMixin.generate
    ):
        return "the model has a `generate` of its own"
    try:
        settings = Settings.of(model, trainer.generation_config)
    except NotImplementedError as error:
        return str(error)
    if settings.temperature != trainer.temperature or settings.stop_ids != set(trainer.eos_token_ids):
        return "generation_kwargs sets another temperature or other end tokens"
    return None
