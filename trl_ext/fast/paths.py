"""What is known of a run when its fast paths are chosen.

Where the one-pass kernel can stand in for the one in TRL's head.

Which fast paths a run's settings and model allow. The adapter then tries those on the model itself.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import transformers

from trl_ext.errors import UsageError, describe_unknown
from trl_ext.fast.sampler import SamplingSettings
from trl_ext.pipeline.pipeline import Pipeline


@dataclass(frozen=True)
class FastPathSetup:
    """What the choice of paths rests on, besides the plugins."""

    args: Any
    model: Any
    is_sharded: bool
    """Whether FSDP or DeepSpeed manages the weights."""
    has_aux_loss: bool
    has_custom_forward: bool
    """Whether a subclass of the trainer has changed how log-probs are computed."""
    generation_config: Any
    """What `model.generate` is called with. None if something else generates."""
    temperature: float
    stop_ids: frozenset[int]

    @property
    def has_entropy_bonus(self) -> bool:
        return bool(self.args.entropy_coef or self.args.use_adaptive_entropy)


def _why_no_one_pass_head(setup: FastPathSetup) -> str | None:
    """Why `one_pass_head` must be off, if it must.

    The kernel gets the same tensors as TRL's would, so neither the kind of model nor its sharding is a reason.
    """
    if setup.has_entropy_bonus:
        return "the entropy bonus needs a gradient through the entropy"
    return None


FAST_PATH_NAMES = ("dead_rows", "shared_prompt", "one_pass_head", "group_sampler")
FastSetting = bool | Mapping[str, bool]
"""All of the paths, none, or all but those that are set to false."""


@dataclass(frozen=True)
class FastPaths:
    disabled: dict[str, str] = field(
        default_factory=lambda: dict.fromkeys(FAST_PATH_NAMES, "it was not asked for, or training has not started")
    )
    """The reason for each path that is off."""
    can_regroup: bool = False
    """Whether rows may move between the micro-batches of an optimiser step."""

    def __contains__(self, name: object) -> bool:
        return name in FAST_PATH_NAMES and name not in self.disabled

    def describe(self) -> list[str]:
        on = [name for name in FAST_PATH_NAMES if name in self]
        lines = [f"fast paths on: {', '.join(on) or 'none'}"]
        return lines + [f"{name} is off: {self.disabled[name]}" for name in FAST_PATH_NAMES if name not in self]


def requested_fast_paths(fast: FastSetting) -> list[str]:
    if isinstance(fast, bool):
        return list(FAST_PATH_NAMES) if fast else []
    if not isinstance(fast, Mapping) or not all(isinstance(value, bool) for value in fast.values()):
        raise UsageError(f"`fast` is {fast!r}, but must be true, false, or such as {{group_sampler: false}}.")
    for name in fast:
        if name not in FAST_PATH_NAMES:
            raise UsageError(describe_unknown("fast path", name, FAST_PATH_NAMES))
    return [name for name in FAST_PATH_NAMES if fast.get(name, True)]


def choose_fast_paths(setup: FastPathSetup, pipeline: Pipeline, fast: FastSetting) -> FastPaths:
    by_length = _depends_on_batch_length(setup.model)
    coupled = _rows_are_coupled(setup, pipeline) or by_length
    unusual = why_setup_is_unsupported(setup)
    if setup.has_custom_forward:
        unusual = "it would pass over a subclass's own way of computing log-probs"
    moving = unusual or by_length
    reasons = {
        "dead_rows": coupled or _penalty_reaches_dead_rows(setup, pipeline),
        "shared_prompt": moving or _rows_cannot_share(setup),
        "one_pass_head": unusual or _why_no_one_pass_head(setup),
        "group_sampler": _generates_otherwise(setup) or moving or _sampler_cannot_run(setup),
    }
    asked = requested_fast_paths(fast)
    off = {name: reason if name in asked else "`fast` says so" for name, reason in reasons.items()}
    return FastPaths({name: reason for name, reason in off.items() if reason}, can_regroup=coupled is None)


def _penalty_reaches_dead_rows(setup: FastPathSetup, pipeline: Pipeline) -> str | None:
    if owners := pipeline.plugins_with("extra_loss"):
        return f"the extra loss of {owners[0]} reaches every row"
    return "with beta above 0 the KL penalty reaches every row" if setup.args.beta else None


def _rows_cannot_share(setup: FastPathSetup) -> str | None:
    if setup.has_aux_loss:
        return "the router's auxiliary loss counts every copy of a prompt"
    if setup.args.neftune_noise_alpha:
        return "NEFTune scales its noise by the length of the sequence"
    if others := sorted(_kinds_of_layer(setup.model.config) - {"full_attention", "sliding_attention"}):
        return (
            f"the model has {others[0]} layers, and only full attention and sliding windows can keep packed rows apart"
        )
    if setup.is_sharded and not setup.model.is_backend_compatible():
        return "the model does not promise to pass keywords on to its attention, which sharded weights cannot risk"
    return None


def _sampler_cannot_run(setup: FastPathSetup) -> str | None:
    config = setup.model.config
    if setup.is_sharded:
        return "FSDP or DeepSpeed manages the weights"
    if config.get_text_config() is not config:
        return "the model is multimodal"
    if _kinds_of_layer(config) != {"full_attention"}:
        return "the model has layers without full attention, such as a sliding window"
    return None


def _rows_are_coupled(setup: FastPathSetup, pipeline: Pipeline) -> str | None:
    """Why a row's gradient depends on the other rows of its micro-batch, if it does."""
    if setup.has_entropy_bonus:
        return "the entropy bonus is a mean over every row"
    if setup.args.top_entropy_quantile < 1:
        return "top_entropy_quantile ranks the tokens of every row"
    if setup.has_aux_loss:
        return "the router's auxiliary loss covers every row"
    for name in (
        pipeline.plugins_with("token_weights")
        + pipeline.plugins_with("objective")
        + pipeline.plugins_with("extra_loss")
    ):
        if pipeline.registry.needs[name].token_scope == "micro_batch":
            return f"{name} reads whole micro-batches"
    return None


def why_setup_is_unsupported(setup: FastPathSetup) -> str | None:
    """Why the model can only be called as TRL calls it, and so cannot be tried, if that is so."""
    model, parallelism = setup.model, getattr(setup.args, "parallelism_config", None)
    if parallelism or getattr(model, "tp_size", None):
        return "a parallelism_config or tensor parallelism manages the weights"
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        return "the model is split over several devices"
    if setup.args.torch_compile:
        return "torch_compile would compile again for every shape"
    if _is_block_sparse(model):
        return "the short rows of a trial would switch the model's block-sparse attention off for good"
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.peft_type != "LORA" or getattr(adapter, "alora_invocation_tokens", None):
            return "the adapter is not a plain LoRA"
    return None


def _depends_on_batch_length(model: Any) -> str | None:
    """Why a row's result changes with the longest row beside it, so that the rows must stay in TRL's micro-batches."""
    for module in model.modules():
        rope = getattr(module, "rope_type", None)  # one kind, or one for each kind of layer
        kinds = rope.values() if isinstance(rope, Mapping) else [rope]
        if any(isinstance(kind, str) and ("dynamic" in kind or kind == "longrope") for kind in kinds):
            return "the model's position encoding depends on the length of the batch"
    settings = vars(model.config.get_text_config())
    if any(value for name, value in settings.items() if name.startswith(("index_", "indexer_", "keep_window_"))):
        return "the model attends to its top-scoring tokens, and the length of the batch decides their ties"
    if _is_block_sparse(model):
        return "the model's block-sparse attention depends on the length of the batch"
    return None


def _is_block_sparse(model: Any) -> bool:
    return getattr(model.config, "attention_type", None) == "block_sparse"


def _kinds_of_layer(config: Any) -> set[str]:
    config = config.get_text_config()
    if kinds := getattr(config, "layer_types", None):
        return set(kinds)
    if getattr(config, "attention_chunk_size", None):
        return {"chunked_attention"}
    return {"sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"}


def _generates_otherwise(setup: FastPathSetup) -> str | None:
    if setup.generation_config is None:
        return "vLLM, continuous batching or a rollout_func generates"
    model = setup.model
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if (
        any("generate" in vars(m) for m in (model, base))
        or type(base).generate is not transformers.GenerationMixin.generate
    ):
        return "the model has a `generate` of its own"
    try:
        settings = SamplingSettings.from_generation_config(model, setup.generation_config)
    except NotImplementedError as error:
        return str(error)
    if settings.temperature != setup.temperature or settings.stop_ids != setup.stop_ids:
        return "generation_kwargs sets another temperature or other end tokens"
    return None
