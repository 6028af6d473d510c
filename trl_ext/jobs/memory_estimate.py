"""What a launch spreads over its GPUs, read from the recipe and from accelerate's settings.

An estimate of the bytes that a job takes on its fullest GPU. docs/check.md gives the rules.

Prints the estimate of a job's memory on each GPU, and warns if that is more than a GPU has.
"""

import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import peft
import torch
import transformers

from trl_ext.api.plugin import Frozen, MovingAverage
from trl_ext.backend import trl_api
from trl_ext.backend.tokenization import TokenizerOnlyTrainer
from trl_ext.critics.local import FrozenCritic, ModelCritic
from trl_ext.errors import UsageError
from trl_ext.jobs.job import Job
from trl_ext.jobs.model import ModelSize
from trl_ext.preflight import lengths
from trl_ext.preflight.lengths import LengthChecker
from trl_ext.recipe.parsing import parse_override
from trl_ext.utils.images import has_images
from trl_ext.utils.imports import find_adapter_base
from trl_ext.utils.text import print_table, sanitise_text

_FSDP_STAGES = {"no_shard": 0, "shard_grad_op": 2, "hybrid_shard_zero2": 2, "false": 2}
"""By `reshard_after_forward`. Any other value shards the weights too."""


@dataclass(frozen=True)
class Sharding:
    backend: Literal["DDP", "FSDP 1", "FSDP 2", "DeepSpeed"] = "DDP"
    stage: int = 0
    """As ZeRO counts: 1 spreads the optimiser's state, 2 the gradients too, and 3 the weights too."""
    shards: int = 1
    """The GPUs that share one copy."""
    offloads_optimizer: bool = False
    offloads_weights: bool = False

    @classmethod
    def from_settings(cls, values: Mapping[str, Any], launch: Mapping[str, Any], processes: int) -> "Sharding":
        """`values` are a recipe's, and `launch` is `Launcher.settings`."""
        launch = {key: parse_override(value, key) for key, value in launch.items()}
        kind, file = launch.get("distributed_type"), values.get("deepspeed") or launch.get("deepspeed_config_file")
        if isinstance(file, str | dict):
            zero = _read_settings(file).get("zero_optimization", {})
            devices = ((zero.get(key) or {}).get("device") for key in ("offload_optimizer", "offload_param"))
            return _deepspeed_sharding(zero.get("stage", 0), processes, *devices)
        if kind == "DEEPSPEED" or launch.get("use_deepspeed"):
            devices = (launch.get(key) for key in ("offload_optimizer_device", "offload_param_device"))
            return _deepspeed_sharding(launch.get("zero_stage", 2), processes, *devices)
        if kind == "FSDP" or launch.get("use_fsdp") or values.get("fsdp"):
            settings = launch | _read_settings(values.get("fsdp_config") or {})
            for strategy in _FSDP_STAGES.keys() & str(values.get("fsdp")).split():  # as in `fsdp: shard_grad_op`
                settings["sharding_strategy"] = strategy
            return _fsdp_sharding({key.removeprefix("fsdp_"): value for key, value in settings.items()}, processes)
        return cls()

    @property
    def is_fsdp(self) -> bool:
        return self.backend.startswith("FSDP")

    def fraction_held(self, stage: int) -> float:
        """One GPU's part of what is spread from this stage on."""
        return 1 / self.shards if self.stage >= stage else 1.0


def _deepspeed_sharding(stage: Any, processes: int, *offload_devices: str | None) -> Sharding:
    optimizer, weights = (device in ("cpu", "nvme") for device in offload_devices)
    return Sharding("DeepSpeed", stage if isinstance(stage, int) else 2, processes, optimizer, weights and stage == 3)


def _fsdp_sharding(settings: Mapping[str, Any], processes: int) -> Sharding:
    strategy = str(settings.get("sharding_strategy") or settings.get("reshard_after_forward")).lower()
    if strategy.startswith("hybrid"):  # each machine holds a copy
        processes = max(processes // int(settings.get("num_machines", 1)), 1)
    offloads = bool(settings.get("offload_params") or settings.get("cpu_offload"))
    stack: Literal["FSDP 1", "FSDP 2"] = "FSDP 1" if str(settings.get("version")) == "1" else "FSDP 2"
    return Sharding(stack, _FSDP_STAGES.get(strategy, 3), processes, offloads, offloads)


def _read_settings(settings: str | Mapping[str, Any]) -> dict[str, Any]:
    """Of a key that holds settings, as such or as JSON, or names their JSON file."""
    if not isinstance(settings, str):
        return dict(settings)
    try:
        return dict(json.loads(settings if settings.startswith("{") else Path(settings).read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"Cannot read {settings}, which must be a JSON file of settings. {error}") from None


GIB = 2**30
_RESERVE = 3 * GIB
"""An allowance for CUDA's context, buffers for communication, the head's tiles and fragmentation."""
_BACKWARD_FRACTION = 0.5
"""The gradients that are alive within a layer, as a share of its activations."""
_OPTIMIZER_MOMENTS = {"sgd": 0, "adafactor": 0, "lion": 1, "rmsprop": 1, "adagrad": 1, "ademamix": 3}
"""The numbers that an optimiser keeps for each parameter, by a word of its name. Any other keeps two, as Adam does."""


class MemoryPart(NamedTuple):
    name: str
    generating: float
    """Bytes, while a batch is generated, scored and read."""
    updating: float


def auxiliary_model_sources(job: Job) -> dict[str, str]:
    """The folder or hub id of each further model that the job loads, by a name for its part."""
    return _teacher_sources(job) | _unsharded_model_sources(job)


def _teacher_sources(job: Job) -> dict[str, str]:
    table = job.pipeline.models
    frozen = {key: model for key, model in table.models.items() if isinstance(model, Frozen) and not model.is_served}
    return {f"{table.owner(key)}: {model.source}": model.source for key, model in frozen.items() if model.source}


def _unsharded_model_sources(job: Job) -> dict[str, str]:
    """Those that are counted unsharded: critics on the first GPU, and a reward model."""
    found = {}
    for name, plugin in job.pipeline.registry.plugins.items():
        for option, critic in plugin:
            if isinstance(critic, FrozenCritic) and critic.device in (None, "cuda", "cuda:0"):
                source = critic.model if isinstance(critic, ModelCritic) else job.model_args.model_name_or_path
                found[f"{name}: {option}"] = source
    if job.script_args.reward_model_name_or_path:
        found["reward model"] = job.script_args.reward_model_name_or_path
    return found


class MemoryEstimate:
    """`others` has a size for each of `auxiliary_model_sources`, `row` is in tokens, and `capacity` is a GPU's bytes.

    `precision` is the launcher's `mixed_precision`, which applies unless the recipe turns `bf16` or `fp16` on.
    """

    def __init__(
        self,
        job: Job,
        sharding: Sharding,
        policy: ModelSize,
        others: Mapping[str, ModelSize],
        row: int,
        capacity: float,
        precision: object = None,
    ) -> None:
        self._job, self._args, self._sharding = job, job.args, sharding
        self._policy, self._others, self._row, self._capacity = policy, others, row, capacity
        self._trained = policy.adapter or policy.parameters
        self._is_quantised = job.model_args.load_in_4bit or job.model_args.load_in_8bit
        # Not from `args`, whose defaults are those of this machine, which may have no GPU.
        self._is_mixed = (
            bool(job.values.get("fp16")) or job.values.get("bf16") is not False or precision in ("bf16", "fp16")
        )
        self._loaded = self._loaded_bytes()
        self._computed = 2 if self._is_mixed else self._loaded
        self._stepped = self._stepped_bytes()

    def parts(self) -> list[MemoryPart]:
        """Those that take any memory."""
        resident = {"weights": self._weights(), "optimiser": self._optimiser(), **dict(self._other_models())}
        parts = [MemoryPart(name, size, size) for name, size in resident.items()]
        parts += [
            MemoryPart("gradients", 0, self._gradients()),
            self._working_copies(),
            self._activations(),
            self._sampler(),
        ]
        return [
            part for part in (*parts, MemoryPart("reserve", _RESERVE, _RESERVE)) if part.generating or part.updating
        ]

    def vllm_needs(self) -> float:
        """The least that a colocated engine starts with: its share of the weights, and of one full context."""
        policy, args = self._policy, self._args
        cache = (args.vllm_max_model_length or policy.context) * policy.cache_bytes(2)
        return float((2 * policy.parameters + cache) / args.vllm_tensor_parallel_size)

    # The bytes of one number

    def _loaded_bytes(self) -> int:
        dtype = str(self._args.model_init_kwargs["dtype"])
        if self._sharding.backend == "DeepSpeed" and self._is_mixed:
            return 2
        if dtype in ("auto", "None"):
            return self._policy.stored_bytes
        return 2 if dtype.endswith("16") else 4

    def _stepped_bytes(self) -> int:
        """Of a weight that is trained. PEFT makes adapters float32, and so does FSDP all that it trains."""
        if self._sharding.backend == "DeepSpeed":
            return self._loaded
        return 4 if self._policy.adapter or (self._sharding.is_fsdp and self._is_mixed) else self._loaded

    # What stays

    @property
    def _weights_share(self) -> float:
        return 0.0 if self._sharding.offloads_weights else self._sharding.fraction_held(3)

    @property
    def _has_reference(self) -> bool:
        """Beneath an adapter, the policy's own weights serve."""
        return self._job.pipeline.loads_reference and not self._policy.adapter

    def _weights(self) -> float:
        policy, model = self._policy, self._job.model_args
        frozen: float = policy.parameters * self._loaded if policy.adapter else 0
        if self._is_quantised:
            scales = 1 / 64 if model.use_bnb_nested_quant else 4 / 64  # one for each block of 64
            frozen += policy.quantisable * ((1 if model.load_in_8bit else 0.5 + scales) - self._loaded)
        return (frozen + self._trained * self._stepped) * self._weights_share

    def _optimiser(self) -> float:
        if self._sharding.offloads_optimizer:
            return 0
        name = self._args.optim.value
        moments = next((count for word, count in _OPTIMIZER_MOMENTS.items() if word in name), 2)
        has_masters = self._sharding.backend == "DeepSpeed" and self._stepped == 2
        each = 1 if name.endswith("8bit") else 4 if has_masters else self._stepped
        return self._trained * (moments * each + 4 * has_masters) * self._sharding.fraction_held(1)

    def _other_models(self) -> Iterator[tuple[str, float]]:
        if self._has_reference:
            yield "reference model", self._policy.parameters * self._loaded * self._weights_share
        for key, model in self._job.pipeline.models.models.items():
            if not isinstance(model, Frozen):
                each = 4 if isinstance(model, MovingAverage) else self._stepped
                yield key.replace(".", ": ", 1), self._trained * each * self._weights_share
        for name in _teacher_sources(self._job):
            yield name, self._others[name].parameters * self._computed * self._weights_share
        for name in _unsharded_model_sources(self._job):
            yield name, self._others[name].parameters * self._others[name].stored_bytes

    # What comes and goes

    def _gradients(self) -> float:
        sharding, args = self._sharding, self._args
        whole = self._trained * self._stepped
        if sharding.backend == "DDP":
            return whole * (2 if args.world_size > 1 else 1)  # its buckets are a second copy
        own = 0.0 if sharding.offloads_weights else whole * sharding.fraction_held(2)
        syncs = (args.accelerator_config.gradient_accumulation_kwargs or {}).get("sync_each_batch")
        if sharding.is_fsdp and args.gradient_accumulation_steps > 1 and not syncs:
            return own + self._trained * self._computed  # they stay whole until a step's last pass
        return own

    def _working_copies(self) -> MemoryPart:
        policy, width = self._policy, self._computed
        generating: float = 0
        updating: float = self._trained * width if width < self._stepped else 0  # autocast keeps what it has cast
        if self._sharding.stage == 3:
            largest = max(
                size.gathered_parameters
                for size in (policy, *(self._others[name] for name in _teacher_sources(self._job)))
            )
            generating, updating = largest * width, policy.gathered_parameters * (width + 4)  # with their gradients
            if not self._args.use_vllm:
                generating = max(generating, policy.parameters * width)
            if self._has_reference and self._sharding.backend == "FSDP 2":
                generating = max(generating, 2 * policy.parameters * width)  # TRL gathers it at once, through a buffer
        if any(not isinstance(model, Frozen) for model in self._job.pipeline.models.models.values()):
            generating += self._trained * self._stepped * self._weights_share  # the policy, while a copy is read
        return MemoryPart("working copies of weights", generating, updating)

    def _activations(self) -> MemoryPart:
        policy, tokens = self._policy, self._args.per_device_train_batch_size * self._row
        layer = policy.layer_bytes(self._computed)
        kept = policy.layers * layer
        if getattr(self._args, "activation_checkpointing", False) or self._args.gradient_checkpointing:
            kept = policy.layers * policy.hidden * self._loaded + layer
        last_norm = policy.norm_bytes(self._computed)
        return MemoryPart("activations", tokens * layer, tokens * (kept + last_norm + _BACKWARD_FRACTION * layer))

    def _sampler(self) -> MemoryPart:
        args = self._args
        if not args.use_vllm:
            rows = args.generation_batch_size // args.world_size
            return MemoryPart("keys and values", rows * self._row * self._policy.cache_bytes(self._loaded), 0)
        share = args.vllm_gpu_memory_utilization * self._capacity if args.vllm_mode == "colocate" else 0
        return MemoryPart("vLLM", share, 0 if args.vllm_enable_sleep_mode else share)


logger = logging.getLogger("trl_ext")

_PROMPTS_TO_MEASURE = 32
"""So many of the prompts with the most bytes are tokenised, to find the longest."""
_FIXES = {
    "weights": "Shard them with `accelerate_config: fsdp` on more GPUs, or set use_peft, with load_in_4bit.",
    "optimiser": "Shard it with `accelerate_config: fsdp` on more GPUs, or set use_peft.",
    "gradients": "Set use_peft, or under FSDP `accelerator_config: {gradient_accumulation_kwargs: "
    "{sync_each_batch: true}}`.",
    "activations": "Lower per_device_train_batch_size or max_completion_length, and keep activation_checkpointing on.",
    "keys and values": "Set use_vllm, or lower generation_batch_size or max_completion_length.",
    "vLLM": "Lower vllm_gpu_memory_utilization, keep vllm_enable_sleep_mode on, or use `vllm_mode: server`.",
}
_DEFAULT_FIX = "Use a smaller model or use_peft, serve any other model, or use GPUs with more memory."


def print_memory_estimate(job: Job, launch: Mapping[str, Any]) -> None:
    """`launch` is `Launcher.settings`. Nothing is shown offline, or where no GPU is present or named."""
    gpu = _gpu_capacity(job)
    if job.policy is None or gpu is None:
        return
    capacity, whose = gpu
    policy = ModelSize.from_config(job.policy.config, _adapter_config(job.model_args))
    sizes = {
        name: ModelSize.from_config(_load_config(source, job.args))
        for name, source in auxiliary_model_sources(job).items()
    }
    others = {name: size for name, size in sizes.items() if size}
    if policy is None or len(others) < len(sizes):
        print("Memory: not estimated, since transformers does not ship a model's architecture\n")
        return
    args, row = job.args, _longest_sequence(job, job.policy, policy.context)
    sharding = Sharding.from_settings(job.values, launch, args.world_size)
    estimate = MemoryEstimate(job, sharding, policy, others, row, capacity, launch.get("mixed_precision"))
    parts = estimate.parts()
    total = MemoryPart("total", sum(part.generating for part in parts), sum(part.updating for part in parts))

    where = "one GPU" if args.world_size == 1 else f"each of {args.world_size} GPUs under {sharding.backend}"
    print(f"Memory on {where}, with passes of {args.per_device_train_batch_size} × {row:,} tokens:", flush=True)
    rows = [(part.name, _format_gib(part.generating), _format_gib(part.updating)) for part in (*parts, total)]
    print_table(("GiB", "generating", "updating"), rows)
    print(f"{whose} {_format_gib(capacity)} GiB. The table is an estimate.\n", flush=True)

    phase = "generating" if total.generating > total.updating else "updating"
    if getattr(total, phase) > capacity:
        largest = max(parts, key=lambda part: getattr(part, phase))
        logger.warning(
            f"The run may need about {_format_gib(getattr(total, phase))} GiB on a GPU while {phase}. {whose} "
            f"{_format_gib(capacity)}. The largest part is {sanitise_text(largest.name)!r}. "
            f"{_FIXES.get(largest.name, _DEFAULT_FIX)}"
        )
    share = args.vllm_gpu_memory_utilization * capacity
    if args.use_vllm and args.vllm_mode == "colocate" and estimate.vllm_needs() > share:
        logger.warning(
            f"vLLM needs about {_format_gib(estimate.vllm_needs())} GiB for the weights and one full context, and gets "
            f"{_format_gib(share)}. Raise vllm_gpu_memory_utilization or vllm_tensor_parallel_size, or lower "
            "vllm_max_model_length."
        )


def _gpu_capacity(job: Job) -> tuple[float, str] | None:
    """Its bytes, and the words that say whose they are."""
    if job.values.get("use_cpu"):
        return None
    if torch.cuda.is_available():
        return torch.cuda.get_device_properties(0).total_memory, "This machine's GPU has"
    if job.extras.gpu_memory:
        return job.extras.gpu_memory * GIB, "The recipe's gpu_memory is"
    return None


def _adapter_config(model: Any) -> Any:
    """PEFT's configuration of the adapter that is trained, if there is one."""
    if not find_adapter_base(model.model_name_or_path):
        return trl_api.get_peft_config(model)
    adapter = peft.PeftConfig.from_pretrained(model.model_name_or_path)
    adapter.inference_mode = False
    return adapter


def _load_config(source: str, args: Any) -> Any:
    name = find_adapter_base(source) or source
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=args.trust_remote_code)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot load the model {name!r}. {str(error).strip().splitlines()[0]}") from None


def _longest_sequence(job: Job, policy: TokenizerOnlyTrainer, context: int) -> int:
    """The tokens of the longest prompt and a whole completion. Images, and what an environment adds, are left out."""
    dataset, first = job.train_set, next(iter(job.train_set))
    rows: dict[int, Any] = {}
    if "prompt" in first and not has_images(first):
        sizes = lengths.row_byte_sizes(dataset, "prompt")
        if sizes is None:
            rows = dict(enumerate(islice(dataset, _PROMPTS_TO_MEASURE)))
        else:
            rows = {number: dataset[number] for number in np.argsort(-sizes)[:_PROMPTS_TO_MEASURE].tolist()}
    prompt = max(
        (len(LengthChecker.from_policy(policy).prompt_ids(row, i)) for i, row in rows.items() if row["prompt"]),
        default=0,
    )
    limit: int | None = job.args.max_completion_length
    return prompt + limit if limit else max(context, prompt)


def _format_gib(size: float) -> str:
    return f"{size / GIB:,.1f}"
