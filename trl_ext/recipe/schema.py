"""The keys of a recipe: which exist, and what values each takes."""

import dataclasses
import math
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from types import UnionType
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from trl_ext.adapter import stock
from trl_ext.errors import UsageError, unknown
from trl_ext.recipe.yaml_text import Typed, typed


def _key(default: Any, meaning: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": meaning})


@dataclass
class Extras:
    """The keys that trl-ext adds to those of `trl grpo`. docs/recipes.md describes them."""

    plugins: list[Any] | None = _key(None, "Methods, in order: each a name, or `name: {option: value}`.")
    fast: bool | dict[str, bool] = _key(True, "Whether to use the fast paths, or those to leave out.")
    correctness_reward: str | None = _key(None, "The reward function that decides what is correct.")
    correct_threshold: float = _key(1.0, "The score from which a rollout is correct.")
    prompt_column: str = _key("prompt", "The column that holds the prompt.")
    answer_column: str = _key("answer", "The column that rewards and plugins see as `answer`.")
    solution_column: str = _key("solution", "The column that plugins see as `solution`.")
    system_prompt: str | None = _key(None, "Makes plain prompts into chats that open with this.")
    eval_dataset_name: str | None = _key(None, "Held-out data; by default the test split.")
    eval_accuracy: bool = _key(False, "Measure held-out accuracy before and after training.")
    eval_every: float | None = _key(None, "Measure it every so many steps, or share of the run.")
    eval_samples: int | None = _key(None, "Completions of each held-out prompt.")
    eval_k: list[int] | None = _key(None, "The k of pass@k.")
    eval_temperature: float | None = _key(None, "For held-out accuracy; 0 is greedy.")
    eval_by: list[str] | None = _key(None, "Columns to break held-out accuracy down by.")
    eval_limit: int | None = _key(None, "The most held-out prompts to use.")
    eval_batch_size: int | None = _key(None, "Completions to sample at once, outside training.")
    overwrite_output_dir: bool = _key(False, "Delete an earlier run's files in output_dir.")
    env: dict[str, Any] | None = _key(None, "Environment variables to set first.")


SECTIONS = (Extras, stock.GRPOScriptArguments, stock.ModelConfig, stock.DatasetMixtureConfig, stock.GRPOConfig)

# Types that TRL accepts beyond those it declares.
_TYPES = {"scale_rewards": bool | str, "resume_from_checkpoint": bool | str | None, "datasets": list[dict[str, Any]]}
# TRL checks these late, or never.
CHOICES = {
    "loss_type": ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"),
    "scale_rewards": ("group", "batch", "none", True, False),
    "importance_sampling_level": ("token", "sequence"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
    "vllm_mode": ("server", "colocate"),
    "vllm_importance_sampling_mode": ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask"),
    "dtype": ("auto", "bfloat16", "float16", "float32"),
    "bnb_4bit_quant_type": ("nf4", "fp4"),
}
_RANGES: dict[str, tuple[Callable[[float], bool], tuple[str, ...]]] = {
    "above 0": (
        lambda x: x > 0,
        (
            *("generation_batch_size", "gradient_accumulation_steps", "lora_alpha", "lora_r", "max_completion_length"),
            *("num_generations_eval", "num_iterations", "num_train_epochs", "per_device_eval_batch_size"),
            *("per_device_train_batch_size", "repetition_penalty", "steps_per_generation", "temperature"),
            *("eval_batch_size", "eval_limit", "eval_samples"),
        ),
    ),
    "at least 0": (
        lambda x: x >= 0,
        (
            *("beta", "epsilon", "epsilon_high", "eval_temperature", "learning_rate", "seed", "top_k"),
            *("warmup_steps", "weight_decay"),
        ),
    ),
    "a number of steps, or a share of the run below 1": (
        lambda x: 0 < x < 1 or (x > 0 and x % 1 == 0),
        ("eval_every",),
    ),
    "at least 2": (lambda x: x >= 2, ("num_generations",)),
    "above 0, or -1 to count epochs instead": (lambda x: x > 0 or x == -1, ("max_steps",)),
    "above 0 and at most 1": (lambda x: 0 < x <= 1, ("top_entropy_quantile", "top_p")),
    "at least 0 and below 1": (lambda x: 0 <= x < 1, ("adam_beta1", "adam_beta2", "lora_dropout", "min_p")),
}
SWITCHES = {"on": True, "yes": True, "off": False, "no": False}


@cache
def declared_types() -> dict[str, Any]:
    return {f.name: f.type for section in SECTIONS for f in dataclasses.fields(section) if f.init} | _TYPES


def known(key: str) -> bool:
    return key in declared_types()


def validate(values: Mapping[str, Any]) -> dict[str, Any]:
    """Each value as its key's type."""
    for key in values:
        if not known(key):
            raise UsageError(unknown("key", key, declared_types()))
    return {key: _in_range(key, _convert(key, value)) for key, value in values.items()}


def build(section: Any, values: Mapping[str, Any]) -> Any:
    """One of `SECTIONS`, from its share of the validated values."""
    try:
        return section(**{f.name: values[f.name] for f in dataclasses.fields(section) if f.name in values})
    except (ValueError, TypeError, ImportError, OSError) as error:
        raise UsageError(str(error)) from None


def members(declared: Any) -> tuple[Any, ...]:
    """Of a union; or the one type."""
    return typing.get_args(declared) if typing.get_origin(declared) in (typing.Union, UnionType) else (declared,)


def _convert(key: str, value: Any) -> Any:
    declared = declared_types()[key]
    kinds = {typing.get_origin(member) or member for member in members(declared)}
    is_text = kinds & {str, bool, int, float, list, dict} == {str}
    value = str(value) if isinstance(value, Typed) and is_text and value != "null" else typed(value, key)
    if isinstance(value, str) and bool in kinds:
        value = SWITCHES.get(value.lower(), value)
    if isinstance(value, bool) and bool not in kinds:
        if not value and key.endswith("_strategy"):  # what another YAML reader made of `no`
            return "no"
        raise UsageError(f"`{key}` is {str(value).lower()}, but it is not a switch. Give it a value.")
    if list in kinds and not kinds & {str, dict} and not isinstance(value, list | None):
        value = [value]
    config = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    try:
        return TypeAdapter(declared, config=config).validate_python(value)
    except ValidationError as error:
        raise UsageError(f"`{key}` is {value!r}. {error.errors()[0]['msg']}.") from None


def _in_range(key: str, value: Any) -> Any:
    if value is None:
        return None
    if key in CHOICES and value not in CHOICES[key]:
        raise UsageError(unknown(key, value, (choice for choice in CHOICES[key] if isinstance(choice, str))))
    if isinstance(value, float) and math.isnan(value):
        raise UsageError(f"`{key}` is {value}, but must be a number.")
    for words, (holds, keys) in _RANGES.items():
        if key in keys and not holds(value):
            raise UsageError(f"`{key}` is {value}, but must be {words}.")
    return value
