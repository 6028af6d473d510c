"""Decides which fast paths a run can use, from its settings, its plugins and its model's config.

`trl_ext.models.self_test` then checks the chosen paths on the model itself. Each `_why_...` function here returns the
reason that rules a path out, in words that are shown to the user, or None if nothing does.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import transformers

from trl_ext.errors import UsageError, describe_unknown
from trl_ext.fast.kv_cache import STATEFUL_LAYER_TYPES, get_layer_types
from trl_ext.fast.sampling_settings import SamplingSettings
from trl_ext.pipeline.pipeline import Pipeline
from trl_ext.utils.distributed import without_fsdp_wrapper

FAST_PATH_NAMES = ("dead_rows", "shared_prompt", "one_pass_head", "group_sampler")
FastSetting = bool | Mapping[str, bool]
"""The `fast` setting: True for all paths, False for none, or a mapping that sets some paths to False."""
_ROUTED_LAYER_TYPES = frozenset({"full_attention", "sliding_attention"})


@dataclass(frozen=True)
class FastPathSetup:
    """The facts about a run, besides its plugins, that decide which fast paths it can use."""

    args: Any
    model: Any
    is_sharded: bool
    """Whether FSDP or DeepSpeed manages the weights."""
    has_aux_loss: bool
    """Whether the loss includes the router loss of a mixture of experts."""
    has_custom_forward: bool
    """Whether a subclass of the trainer overrides how log-probs are computed."""
    generation_config: Any
    """The config that TRL passes to `model.generate`, or None if something else generates, such as vLLM."""
    temperature: float
    stop_ids: frozenset[int]

    @property
    def has_entropy_bonus(self) -> bool:
        return bool(self.args.entropy_coef or self.args.use_adaptive_entropy)


@dataclass(frozen=True)
class FastPaths:
    """The fast paths that a run uses. `name in paths` tells whether a path is enabled."""

    disabled: dict[str, str] = field(
        default_factory=lambda: dict.fromkeys(FAST_PATH_NAMES, "it was not asked for, or training has not started")
    )
    """Maps the name of each disabled path to the reason."""
    can_regroup: bool = False
    """Whether rollouts can move between the micro-batches of an optimiser step without changing the gradient."""

    def __contains__(self, name: object) -> bool:
        return name in FAST_PATH_NAMES and name not in self.disabled

    def describe(self) -> list[str]:
        """Return the log lines that list the enabled paths, and give the reason for each disabled path."""
        enabled = [name for name in FAST_PATH_NAMES if name in self]
        lines = [f"fast paths on: {', '.join(enabled) or 'none'}"]
        return lines + [f"{name} is off: {self.disabled[name]}" for name in FAST_PATH_NAMES if name not in self]


def requested_fast_paths(fast: FastSetting) -> list[str]:
    """Return the names of the paths that the `fast` setting asks for.

    Raises:
        UsageError: If the setting has the wrong type, or names an unknown path.
    """
    if isinstance(fast, bool):
        return list(FAST_PATH_NAMES) if fast else []
    if not isinstance(fast, Mapping) or not all(isinstance(value, bool) for value in fast.values()):
        raise UsageError(f"`fast` is {fast!r}, but must be true, false, or a mapping such as {{group_sampler: false}}.")
    for name in fast:
        if name not in FAST_PATH_NAMES:
            raise UsageError(describe_unknown("fast path", name, FAST_PATH_NAMES))
    return [name for name in FAST_PATH_NAMES if fast.get(name, True)]


def choose_fast_paths(
    setup: FastPathSetup, pipeline: Pipeline, fast: FastSetting, why_not_gathered: str | None = None
) -> FastPaths:
    """Return the fast paths that `fast` asks for and that the run's settings, plugins and model allow.

    Args:
        why_not_gathered: The reason that a sharded model's weights cannot be gathered for sampling, if there is one.
    """
    length_dependent = _why_length_dependent(setup.model)
    coupled = _why_rollouts_are_coupled(setup, pipeline) or length_dependent
    unsupported = why_setup_is_unsupported(setup)
    if setup.has_custom_forward:
        unsupported = "it would bypass a subclass's own way of computing log-probs"
    needs_trl_batches = unsupported or length_dependent
    cannot_sample = _why_generation_is_unsupported(setup) or why_not_gathered
    reasons = {
        "dead_rows": coupled or _why_no_dead_rows(setup, pipeline),
        "shared_prompt": needs_trl_batches or _why_no_shared_prompt(setup),
        "one_pass_head": unsupported or _why_no_one_pass_head(setup),
        "group_sampler": cannot_sample or needs_trl_batches or _why_no_group_sampler(setup),
    }
    requested = requested_fast_paths(fast)
    disabled = {
        name: reason if name in requested else "the `fast` setting disables it" for name, reason in reasons.items()
    }
    return FastPaths({name: reason for name, reason in disabled.items() if reason}, can_regroup=coupled is None)


def check_required_paths(paths: FastPaths, pipeline: Pipeline) -> None:
    """Refuse a plugin that needs a fast path which is off."""
    for name, needs in pipeline.registry.needs.items():
        if needs.stops_draws and "group_sampler" not in paths:
            raise UsageError(
                f"Plugin {name!r} needs the fast path group_sampler, which is off: {paths.disabled['group_sampler']}. "
                "Change that, or remove the plugin."
            )


def why_setup_is_unsupported(setup: FastPathSetup) -> str | None:
    """Return the reason that the model can only be called exactly as TRL calls it, or None.

    In such a set-up only `dead_rows` can be enabled. The self-test cannot run either, so the model's config decides.
    """
    model, parallelism = setup.model, getattr(setup.args, "parallelism_config", None)
    if parallelism or getattr(model, "tp_size", None):
        return "a parallelism_config or tensor parallelism manages the weights"
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        return "the model is split over several devices"
    if setup.args.torch_compile:
        return "torch_compile would compile again for every shape"
    if _is_block_sparse(model):
        return "the self-test's short sequences would permanently switch off the model's block-sparse attention"
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.peft_type != "LORA" or getattr(adapter, "alora_invocation_tokens", None):
            return "the adapter is not a plain LoRA"
    return None


def _why_no_dead_rows(setup: FastPathSetup, pipeline: Pipeline) -> str | None:
    """Return the reason that a zero-advantage rollout still has a gradient, or None."""
    if plugins := pipeline.plugins_with("extra_loss"):
        return f"the extra loss of {plugins[0]} applies to every rollout"
    return "with beta above 0 the KL penalty applies to every rollout" if setup.args.beta else None


def _why_no_shared_prompt(setup: FastPathSetup) -> str | None:
    """Return the reason that several rollouts cannot be packed into one sequence, or None.

    A hybrid model has layers with a running state or a convolution, through which one packed rollout would flow into
    the next.
    """
    if setup.has_aux_loss:
        return "the router's auxiliary loss counts every copy of a prompt"
    if setup.args.neftune_noise_alpha:
        return "NEFTune scales its noise by the length of the sequence"
    if unsupported_types := sorted(get_layer_types(setup.model.config) - _ROUTED_LAYER_TYPES):
        return (
            f"the model has {unsupported_types[0]} layers, and only full attention and sliding windows "
            "can keep packed rollouts apart"
        )
    return _why_routing_is_unsafe(setup)


def _why_routing_is_unsafe(setup: FastPathSetup) -> str | None:
    """Return the reason that the self-test must not try our attention on this model, or None."""
    if setup.is_sharded and not setup.model.is_backend_compatible():
        return "the model may not pass keyword arguments on to its attention, which is unsafe with sharded weights"
    return None


def _why_no_one_pass_head(setup: FastPathSetup) -> str | None:
    """Return the reason that the one-pass kernel cannot replace the kernel in TRL's fused head, or None.

    Both kernels get the same tensors. So trained, tied, soft-capped and sharded heads are all supported, as are
    multimodal wrappers and router losses.
    """
    if setup.has_entropy_bonus:
        return "the entropy bonus needs a gradient through the entropy"
    return None


def _why_no_group_sampler(setup: FastPathSetup) -> str | None:
    """Return the reason that the group sampler cannot run this model, or None."""
    if unsupported_types := sorted(get_layer_types(setup.model.config) - _ROUTED_LAYER_TYPES - STATEFUL_LAYER_TYPES):
        return f"the sampler has no cache for the model's {unsupported_types[0]} layers"
    return _why_routing_is_unsafe(setup)


def _why_generation_is_unsupported(setup: FastPathSetup) -> str | None:
    """Return the reason that the group sampler would not sample from the same distribution as TRL, or None."""
    if setup.generation_config is None:
        return "vLLM, continuous batching or a rollout_func generates the completions"
    model = setup.model
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if (
        any(map(_has_replaced_generate, (model, base)))
        or type(base).generate is not transformers.GenerationMixin.generate
    ):
        return "the model overrides `generate`"
    try:
        settings = SamplingSettings.from_generation_config(model, setup.generation_config)
    except NotImplementedError as error:
        return str(error)
    if settings.temperature != setup.temperature or settings.stop_ids != setup.stop_ids:
        return "generation_kwargs changes the temperature or the end tokens"
    return None


def _has_replaced_generate(model: Any) -> bool:
    """Return whether another function was set as the model's `generate`. FSDP's wrapper around it does not count."""
    generate = without_fsdp_wrapper(model.generate)
    return "generate" in vars(model) and generate != MethodType(type(model).generate, model)


def _why_rollouts_are_coupled(setup: FastPathSetup, pipeline: Pipeline) -> str | None:
    """Return the reason that a rollout's gradient depends on the other rollouts in its micro-batch, or None."""
    if setup.has_entropy_bonus:
        return "the entropy bonus is a mean over every rollout"
    if setup.args.top_entropy_quantile < 1:
        return "top_entropy_quantile ranks the tokens of every rollout"
    if setup.has_aux_loss:
        return "the router's auxiliary loss covers every rollout"
    for name in (
        pipeline.plugins_with("token_weights")
        + pipeline.plugins_with("objective")
        + pipeline.plugins_with("extra_loss")
    ):
        if pipeline.registry.needs[name].token_scope == "micro_batch":
            return f"{name} reads whole micro-batches"
    return None


def _why_length_dependent(model: Any) -> str | None:
    """Return the reason that a rollout's log-probs depend on the longest sequence in its batch, or None.

    This covers dynamic RoPE, LongRoPE (Phi-3.5), and top-k or block-sparse attention. Such a model matches TRL only if
    its rollouts stay in TRL's micro-batches.
    """
    for module in model.modules():
        rope = getattr(module, "rope_type", None)  # a string, or a mapping from layer type to string
        rope_types = rope.values() if isinstance(rope, Mapping) else [rope]
        if any(
            isinstance(rope_type, str) and ("dynamic" in rope_type or rope_type == "longrope")
            for rope_type in rope_types
        ):
            return "the model's position encoding depends on the length of the batch"
    settings = vars(model.config.get_text_config())
    if any(value for name, value in settings.items() if name.startswith(("index_", "indexer_", "keep_window_"))):
        return "the model attends to its top-scoring tokens, and the length of the batch decides their ties"
    if _is_block_sparse(model):
        return "the model's block-sparse attention depends on the length of the batch"
    return None


def _is_block_sparse(model: Any) -> bool:
    """Return whether the model uses block-sparse attention, as BigBird does."""
    return getattr(model.config, "attention_type", None) == "block_sparse"
