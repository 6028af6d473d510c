"""Defines the keys of a recipe, and checks and converts their values.

A recipe takes every key of `trl grpo`, and those of `ExtraKeys`. Keys that TRL or transformers has removed get an error
that names their replacement.
"""

import copy
import dataclasses
import logging
import math
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from types import UnionType
from typing import Any, Literal

from pydantic import ConfigDict, TypeAdapter, ValidationError
from transformers.trainer_utils import SchedulerType
from transformers.training_args import OptimizerNames

from trl_ext.backend import trl_api
from trl_ext.errors import UsageError, check_each, describe_unknown
from trl_ext.recipe.parsing import CommandLineText, parse_override
from trl_ext.utils.redaction import redact_secrets

logger = logging.getLogger("trl_ext")

SAMPLE_ROWS = 100
"""How many of a dataset's first rows are read to learn which columns it has, and what they hold."""


def _field(default: Any, description: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": description})


@dataclass
class ExtraKeys:
    """The keys that trl-ext adds to those of `trl grpo`. docs/recipes.md describes them."""

    plugins: list[Any] | None = _field(None, "The plugins, in order. Each is a name, or `name: {option: value}`.")
    fast: bool | dict[str, bool] = _field(True, "Whether to use the fast paths. `{name: false}` turns one off.")
    generate_ahead: bool = _field(False, "Sample the next batch on a vLLM server while the update runs.")
    correctness_reward: str | None = _field(None, "The reward function that decides what is correct.")
    correct_threshold: float = _field(1.0, "The lowest score at which a rollout counts as correct.")
    prompt_column: str = _field("prompt", "The column that holds the prompt, or `column.field`.")
    answer_column: str = _field("answer", "The column that rewards see as `answer`, or `column.field`.")
    solution_column: str = _field("solution", "The column that plugins see as `solution`, or `column.field`.")
    system_prompt: str | None = _field(None, "A system message for prompts that have none. Text becomes a chat.")
    eval_dataset_name: str | None = _field(None, "Held-out data; by default the test split.")
    eval_accuracy: bool = _field(False, "Measure held-out accuracy before and after training.")
    eval_every: float | None = _field(
        None, "Measure held-out accuracy at this interval: steps, or a fraction of the run."
    )
    eval_samples: int | None = _field(None, "The number of completions to sample for each held-out prompt.")
    eval_k: list[int] | None = _field(None, "The values of k for which to report pass@k.")
    eval_temperature: float | None = _field(None, "The temperature for held-out accuracy; 0 is greedy.")
    eval_by: list[str] | None = _field(None, "Columns to break held-out accuracy down by.")
    eval_limit: int | None = _field(None, "The maximum number of held-out prompts to use.")
    eval_batch_size: int | None = _field(None, "The number of completions to sample at once outside training.")
    overwrite_output_dir: bool = _field(False, "Delete an earlier run's files in output_dir.")
    env: dict[str, Any] | None = _field(None, "Environment variables to set before any library is imported.")
    drop_last_reply: bool | None = _field(None, "Whether to drop the assistant's message that a prompt ends with.")
    dataset_encoding: str | None = _field(
        None, "The encoding of local data files that are not Unicode, such as cp1252."
    )
    tools: list[str] | None = _field(None, "Functions that the model may call, each as `file.py:function`.")
    environment_factory: str | dict[str, str] | None = _field(
        None, "An environment as `file.py:Class`, or one for each value of the `environment` column."
    )
    rollout_func: str | None = _field(None, "A function that generates the rollouts, as `file.py:function`.")
    tool_timeout: float | None = _field(None, "The seconds that one call of a tool may take; by default 120.")
    eval_columns: dict[Literal["prompt", "answer", "solution"], str] | None = _field(
        None, "The held-out set's columns, in place of prompt_column, answer_column and solution_column."
    )
    gpu_memory: float | None = _field(None, "The memory of each target GPU in GiB, for `trl-ext check`.")


SECTIONS = (
    ExtraKeys,
    trl_api.GRPOScriptArguments,
    trl_api.ModelConfig,
    trl_api.DatasetMixtureConfig,
    trl_api.TrlGRPOConfig,
)
"""The dataclasses whose fields are the keys of a recipe."""

# Types that TRL accepts beyond those it declares.
_WIDER_TYPES = {
    "datasets": list[dict[str, Any]],
    "deepspeed": dict | str | bool | None,
    "fsdp": bool | str | list[str] | None,
    "hub_token": str | bool | None,
    "lora_alpha": int | float,
    "resume_from_checkpoint": bool | str | None,
    "reward_funcs": list[Any] | None,
    "scale_rewards": bool | str,
    "trackio_static_space_id": str | bool | None,
}
# TRL's parser lets any key be null. A boolean is then false, these keys take the value here, and others their default.
_NULL_MEANS = {"max_grad_norm": 0.0, "top_k": 0}
# The keys that may not be null: a run cannot do without them, so an empty value is probably an oversight.
_NEED_A_VALUE = (
    *("adam_beta1", "adam_beta2", "adam_epsilon", "beta", "epsilon", "gradient_accumulation_steps", "learning_rate"),
    *("importance_sampling_level", "loss_type", "lr_scheduler_type", "max_steps", "multi_objective_aggregation"),
    *("num_iterations", "optim", "per_device_train_batch_size", "scale_rewards", "seed", "temperature"),
    *("dataset_train_split", "top_entropy_quantile", "warmup_steps", "weight_decay"),
)
# The values that each of these keys allows. TRL checks them late, or never.
CHOICES = {
    "loss_type": ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"),
    "scale_rewards": ("group", "batch", "none", True, False),
    "importance_sampling_level": ("token", "sequence"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
    "vllm_mode": ("server", "colocate"),
    "vllm_importance_sampling_mode": ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask"),
    "dtype": ("auto", "bfloat16", "float16", "float32"),
    "bnb_4bit_quant_type": ("nf4", "fp4"),
    "optim": tuple(name.value for name in OptimizerNames),
    "lr_scheduler_type": tuple(name.value for name in SchedulerType),
}
_RANGES: dict[str, tuple[Callable[[float], bool], tuple[str, ...]]] = {
    "above 0": (
        lambda x: x > 0,
        (
            *("generation_batch_size", "gradient_accumulation_steps", "lora_alpha", "lora_r", "max_completion_length"),
            *("num_generations_eval", "num_iterations", "num_train_epochs", "per_device_eval_batch_size"),
            *("per_device_train_batch_size", "repetition_penalty", "steps_per_generation", "temperature"),
            *("eval_batch_size", "eval_limit", "eval_samples", "gpu_memory", "num_generations"),
        ),
    ),
    "at least 0": (
        lambda x: x >= 0,
        (
            *("beta", "epsilon", "epsilon_high", "eval_temperature", "learning_rate", "seed"),
            *("warmup_steps", "weight_decay"),
        ),
    ),
    "a number of steps, or a fraction of the run below 1": (
        lambda x: 0 < x < 1 or (x > 0 and x % 1 == 0),
        ("eval_every",),
    ),
    "above 0, or -1 to count epochs instead": (lambda x: x > 0 or x == -1, ("max_steps",)),
    "above 0 and at most 1": (lambda x: 0 < x <= 1, ("top_p",)),
    "from 0 to 1": (lambda x: 0 <= x <= 1, ("min_p", "top_entropy_quantile")),
    "at least 0, or -1 for no limit": (lambda x: x >= -1, ("top_k",)),
    "at least 0 and below 1": (lambda x: 0 <= x < 1, ("adam_beta1", "adam_beta2", "lora_dropout")),
}
"""For each range, as the error message words it: its test, and the keys that must pass the test."""
BOOLEAN_WORDS = {"on": True, "yes": True, "off": False, "no": False}


@cache
def declared_types() -> dict[str, Any]:
    """Return the type of every key, by name."""
    return {f.name: f.type for section in SECTIONS for f in dataclasses.fields(section) if f.init} | _WIDER_TYPES


def is_known_key(key: str) -> bool:
    return key in declared_types()


def takes_null(key: str) -> bool:
    """Return whether a recipe may set `key` to null."""
    if type(None) in union_members(declared_types()[key]):
        return True
    return key not in _NEED_A_VALUE and key not in {field.name for field in dataclasses.fields(ExtraKeys)}


def validate_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values, each converted to its key's type. A key whose null stands for its default is left out.

    Raises:
        UsageError: One error that names every key that is unknown or has a bad value.
    """
    given = _expand_negations(values)
    converted = dict(zip(given, check_each(lambda key: validate_key(key, given), given), strict=True))
    result = {
        key: value
        for key, value in converted.items()
        if value is not None or type(None) in union_members(declared_types()[key])
    }
    if result.get("top_k") == -1:
        result["top_k"] = 0  # only vLLM takes -1, and every backend takes 0
    _warn_of_torch_dtype(result.get("model_init_kwargs"))
    return result


def validate_key(key: str, values: Mapping[str, Any]) -> Any:
    """Return one key's value, converted and checked. None stands for the key's default."""
    if not is_known_key(key):
        raise UsageError(_explain_retired_key(key) or describe_unknown("key", key, declared_types()))
    value = _convert_value(key, values[key]) if key in values else None
    if key == "num_train_epochs" and (value or 0) <= 0 < (validate_key("max_steps", values) or 0):
        return None  # with max_steps set, recipes use this to say that epochs do not matter
    _check_range(key, value)
    return value


def build_section(section: Any, values: Mapping[str, Any]) -> Any:
    """Build one of the dataclasses in `SECTIONS`, from those validated `values` that are its fields."""
    arguments = {f.name: values[f.name] for f in dataclasses.fields(section) if f.name in values}
    if "datasets" in arguments:
        arguments["datasets"] = list(
            arguments["datasets"]
        )  # TRL replaces its entries in place, and the run folder stores them
    if "accelerator_config" in arguments:
        arguments["accelerator_config"] = copy.deepcopy(
            arguments["accelerator_config"]
        )  # likewise, transformers writes into it
    try:
        return section(**arguments)
    except (ValueError, TypeError, ImportError, OSError) as error:
        raise UsageError(str(error)) from None


def union_members(declared: Any) -> tuple[Any, ...]:
    """Return the members of a union type. Any other type is returned as the only member."""
    return typing.get_args(declared) if typing.get_origin(declared) in (typing.Union, UnionType) else (declared,)


def _expand_negations(values: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each flag such as `--no_shuffle_dataset`, which TRL's parser accepts, with `shuffle_dataset: false`."""
    result = dict(values)
    for key, value in values.items():
        negated = key.removeprefix("no_")
        if (
            value is True
            and not is_known_key(key)
            and is_known_key(negated)
            and bool in union_members(declared_types()[negated])
        ):
            result[negated] = not result.pop(key)
    return result


def _warn_of_torch_dtype(model_init_kwargs: Any) -> None:
    if isinstance(model_init_kwargs, dict) and "torch_dtype" in model_init_kwargs:
        logger.warning("`torch_dtype` in model_init_kwargs is retired, and `dtype` overrides it. Set `dtype` instead.")


def _convert_value(key: str, value: Any) -> Any:
    """Convert a value to its key's type. If that type does not allow None, a result of None stands for the default."""
    declared = declared_types()[key]
    kinds = {typing.get_origin(member) or member for member in union_members(declared)}
    is_text = kinds & {str, bool, int, float, list, dict} == {str}
    value = (
        str(value) if isinstance(value, CommandLineText) and is_text and value != "null" else parse_override(value, key)
    )
    if value is None and type(None) not in kinds and takes_null(key):
        return False if kinds == {bool} else _NULL_MEANS.get(key)
    if isinstance(value, str) and bool in kinds:
        value = BOOLEAN_WORDS.get(value.lower(), value)
    if isinstance(value, bool) and bool not in kinds:
        if not value and key.endswith("_strategy"):  # a YAML 1.1 tool turns `no` into false
            return "no"
        raise UsageError(f"`{key}` is {str(value).lower()}, but it does not take true or false. Give it a value.")
    if list in kinds and not kinds & {str, dict} and not isinstance(value, list | None):
        value = [value]
    config = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    try:
        return TypeAdapter(declared, config=config).validate_python(value)
    except ValidationError as error:
        raise UsageError(f"`{key}` is {redact_secrets({key: value})[key]!r}. {error.errors()[0]['msg']}.") from None


def _check_range(key: str, value: Any) -> None:
    """Raise a UsageError if a converted value is not among its key's choices, or is outside its range."""
    if value is None:
        return
    if key in CHOICES and value not in CHOICES[key]:
        raise UsageError(describe_unknown(key, value, (choice for choice in CHOICES[key] if isinstance(choice, str))))
    if key == "dataset_encoding":
        try:
            "a".encode(value or "utf-8")
        except LookupError:
            raise UsageError(f"dataset_encoding: {value!r} is unknown. Use a name such as cp1252 or gbk.") from None
    if isinstance(value, float) and math.isnan(value):
        raise UsageError(f"`{key}` is {value}, but must be a number.")
    for allowed_range, (is_allowed, keys) in _RANGES.items():
        if key in keys and not is_allowed(value):
            raise UsageError(f"`{key}` is {value}, but must be {allowed_range}.")


# Keys that TRL or transformers has removed

_NO_REPLACEMENT = "Remove it: nothing takes its place."
_RETIRED_BY_TRL = {
    "gradient_checkpointing_use_reentrant": "Use `gradient_checkpointing_kwargs: {use_reentrant: ...}`.",
    "max_prompt_length": "TRL does not truncate prompts. Remove it, and filter long prompts out of the dataset.",
    "torch_dtype": "Use `dtype`.",
    "use_liger_loss": "Use `use_liger_kernel`.",
    "vllm_device": "Remove it. `vllm_mode` says whether vLLM shares the training GPUs or runs as a server.",
    "vllm_dtype": "Remove it, and start the vLLM server with `--dtype`.",
    "vllm_enable_prefix_caching": "Remove it, and start the vLLM server with `--enable-prefix-caching`.",
    "vllm_guided_decoding_regex": "Use `vllm_structured_outputs_regex`.",
    "vllm_max_model_len": "Use `vllm_max_model_length`.",
    "wandb_log_unique_prompts": "Use `log_unique_prompts`.",
}
_RETIRED_BY_TRANSFORMERS = {
    "adafactor": "Use `optim: adafactor`.",
    "dispatch_batches": "Use `accelerator_config: {dispatch_batches: ...}`.",
    "evaluation_strategy": "Use `eval_strategy`.",
    "fp16_backend": _NO_REPLACEMENT,
    "fp16_opt_level": _NO_REPLACEMENT,
    "fsdp_min_num_params": "Use `fsdp_config: {min_num_params: ...}`.",
    "fsdp_transformer_layer_cls_to_wrap": "Use `fsdp_config: {transformer_layer_cls_to_wrap: ...}`.",
    "group_by_length": "It became `train_sampling_strategy: group_by_length`. GRPO has its own sampler, so remove it.",
    "half_precision_backend": _NO_REPLACEMENT,
    "include_inputs_for_metrics": "Use `include_for_metrics: [inputs]`.",
    "include_tokens_per_second": "Use `include_num_input_tokens_seen`.",
    "jit_mode_eval": _NO_REPLACEMENT,
    "logging_dir": "Use `env: {TENSORBOARD_LOGGING_DIR: ...}`.",
    "mp_parameters": _NO_REPLACEMENT,
    "no_cuda": "Use `use_cpu`.",
    "past_index": _NO_REPLACEMENT,
    "per_gpu_eval_batch_size": "Use `per_device_eval_batch_size`.",
    "per_gpu_train_batch_size": "Use `per_device_train_batch_size`.",
    "push_to_hub_model_id": "Use `hub_model_id`.",
    "push_to_hub_organization": "Use `hub_model_id`, as `organization/name`.",
    "push_to_hub_token": "Use `hub_token`.",
    "ray_scope": _NO_REPLACEMENT,
    "save_safetensors": "Remove it: weights are always saved as safetensors.",
    "split_batches": "Use `accelerator_config: {split_batches: ...}`.",
    "torchdynamo": "Use `torch_compile_backend`.",
    "tpu_metrics_debug": "Use `debug: tpu_metrics_debug`.",
    "tpu_num_cores": _NO_REPLACEMENT,
    "use_ipex": _NO_REPLACEMENT,
    "use_legacy_prediction_loop": _NO_REPLACEMENT,
    "use_mps_device": "Remove it: that device is used wherever there is one.",
    "warmup_ratio": "Use `warmup_steps`, which takes a number below 1 as a fraction of the run.",
}


def _explain_retired_key(key: str) -> str | None:
    """Return a message that says what replaces a removed key, or None if `key` is not such a key."""
    for library, advice in (("TRL", _RETIRED_BY_TRL), ("transformers", _RETIRED_BY_TRANSFORMERS)):
        if key in advice:
            return f"The key `{key}` was retired by {library}. {advice[key]}"
    return None
