"""Estimates the memory that a job needs on its fullest GPU, for `trl-ext check`.

There are two totals: while a batch is generated and scored, and while it is trained on. Each method of `MemoryEstimate`
gives the rule for one part. The estimate leaves out images, plugins' longer prompts, what an environment adds to a
prompt, the host's memory, and loading and saving.

On a CPU, with a tiny model on one rank, the weights, gradients, optimiser, auxiliary models and KV cache match to the
byte, and the activations are 0 to 30% above the measured peak of a pass (tests/commands/test_memory.py). The rules for
several GPUs follow from how each distributed backend works, and have not been measured.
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

logger = logging.getLogger("trl_ext")

_FSDP_STAGES = {"no_shard": 0, "shard_grad_op": 2, "hybrid_shard_zero2": 2, "false": 2}
"""The ZeRO stage for each value of `sharding_strategy` or `reshard_after_forward`. Any other value is stage 3."""

GIB = 2**30
_RESERVE = 3 * GIB
"""A guess at the memory for the CUDA context, communication buffers, the LM head's tiles and fragmentation."""
_USUAL_GPU_MEMORY = 80 * GIB
"""What a job with vLLM is compared with, on a machine without a GPU. Such a job is meant for GPUs."""
_BACKWARD_FRACTION = 0.5
"""The size of the gradients that are alive within a layer's backward pass, as a fraction of its activations."""
_OPTIMIZER_MOMENTS = {"sgd": 0, "adafactor": 0, "lion": 1, "rmsprop": 1, "adagrad": 1, "ademamix": 3}
"""How many values an optimiser keeps for each parameter, by a word in its name. Any other keeps two, like Adam."""

_PROMPTS_TO_MEASURE = 32
"""How many of the prompts with the most bytes are tokenised, to find the longest prompt."""
_FIXES = {
    "weights": "Shard them with `accelerate_config: fsdp` on more GPUs, or set use_peft, with load_in_4bit.",
    "optimiser": "Shard it with `accelerate_config: fsdp` on more GPUs, or set use_peft.",
    "gradients": "Set use_peft, or under FSDP `accelerator_config: {gradient_accumulation_kwargs: "
    "{sync_each_batch: true}}`.",
    "activations": "Lower per_device_train_batch_size or max_completion_length, and keep activation_checkpointing on.",
    "keys and values": "That is their size at full length, and group_sampler makes rows wait if they do not fit. "
    "Without that fast path, set use_vllm, or lower generation_batch_size or max_completion_length.",
    "vLLM": "Lower vllm_gpu_memory_utilization, keep vllm_enable_sleep_mode on, or use `vllm_mode: server`.",
}
"""The advice to give when a part is the largest, by the part's name."""
_DEFAULT_FIX = "Use a smaller model or use_peft, move any auxiliary model to a server, or use GPUs with more memory."


def print_memory_estimate(job: Job, launch: Mapping[str, Any]) -> None:
    """Print the estimate as a table, and warn if the run, or a colocated vLLM, may not fit.

    Nothing is printed offline, or if there is no GPU to compare with. `launch` is `Launcher.settings`.
    """
    gpu = _gpu_capacity(job)
    if job.policy is None or gpu is None:
        return
    capacity, capacity_label = gpu
    policy = ModelSize.from_config(job.policy.config, _adapter_config(job.model_args))
    sizes = {
        name: ModelSize.from_config(_load_config(source, job.args))
        for name, source in auxiliary_model_sources(job).items()
    }
    auxiliary_sizes = {name: size for name, size in sizes.items() if size}
    if policy is None or len(auxiliary_sizes) < len(sizes):
        print("Memory: not estimated, since transformers does not ship a model's architecture\n")
        return
    args, sequence_length = job.args, _longest_sequence(job, job.policy, policy.context)
    sharding = Sharding.from_settings(job.values, launch, args.world_size)
    estimate = MemoryEstimate(
        job, sharding, policy, auxiliary_sizes, sequence_length, capacity, launch.get("mixed_precision")
    )
    parts = estimate.parts()
    total = MemoryPart("total", sum(part.generating for part in parts), sum(part.updating for part in parts))

    where = "one GPU" if args.world_size == 1 else f"each of {args.world_size} GPUs under {sharding.backend}"
    print(
        f"Memory on {where}, with passes of {args.per_device_train_batch_size} × {sequence_length:,} tokens:",
        flush=True,
    )
    rows = [(part.name, _format_gib(part.generating), _format_gib(part.updating)) for part in (*parts, total)]
    print_table(("GiB", "generating", "updating"), rows)
    print(f"{capacity_label} {_format_gib(capacity)} GiB. The table is an estimate.\n", flush=True)

    phase = "generating" if total.generating > total.updating else "updating"
    if getattr(total, phase) > capacity:
        largest = max(parts, key=lambda part: getattr(part, phase))
        logger.warning(
            f"The run may need about {_format_gib(getattr(total, phase))} GiB on a GPU while {phase}. {capacity_label} "
            f"{_format_gib(capacity)}. The largest part is {sanitise_text(largest.name)!r}. "
            f"{_FIXES.get(largest.name, _DEFAULT_FIX)}"
        )
    if args.use_vllm:
        _print_engine_memory(args, estimate, capacity)


def _print_engine_memory(args: Any, estimate: "MemoryEstimate", capacity: float) -> None:
    """Print what vLLM holds, and warn if a colocated engine cannot start."""
    weights, cache = map(_format_gib, estimate.vllm_parts())
    holds = f"{weights} GiB of weights, and {cache} GiB of keys and values to sample a whole batch at once"
    if args.vllm_mode == "server":
        print(f"The vLLM server needs {holds}, over all its GPUs. With less, rows wait their turn.\n", flush=True)
        return
    vllm_bytes = args.vllm_gpu_memory_utilization * capacity
    print(f"Of its {_format_gib(vllm_bytes)} GiB on each GPU, vLLM needs {holds}.\n", flush=True)
    if estimate.vllm_needs() > vllm_bytes:
        logger.warning(
            f"vLLM needs about {_format_gib(estimate.vllm_needs())} GiB for the weights and one full context, and gets "
            f"{_format_gib(vllm_bytes)}. Raise vllm_gpu_memory_utilization or vllm_tensor_parallel_size, or lower "
            "vllm_max_model_length."
        )


def _gpu_capacity(job: Job) -> tuple[float, str] | None:
    """Return the bytes of this machine's GPU or else of `gpu_memory`, and the words that introduce that figure."""
    if job.values.get("use_cpu"):
        return None
    if torch.cuda.is_available():
        return torch.cuda.get_device_properties(0).total_memory, "This machine's GPU has"
    if job.extras.gpu_memory:
        return job.extras.gpu_memory * GIB, "The recipe's gpu_memory is"
    return (_USUAL_GPU_MEMORY, "Without gpu_memory, a GPU is taken to have") if job.args.use_vllm else None


def _adapter_config(model_args: Any) -> Any:
    """Return the PEFT config of the adapter that is trained, or None without an adapter."""
    if not find_adapter_base(model_args.model_name_or_path):
        return trl_api.get_peft_config(model_args)
    adapter = peft.PeftConfig.from_pretrained(model_args.model_name_or_path)
    adapter.inference_mode = False
    return adapter


def _load_config(source: str, args: Any) -> Any:
    """Load the config of a model, or of an adapter's base model."""
    name = find_adapter_base(source) or source
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=args.trust_remote_code)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot load the model {name!r}. {str(error).strip().splitlines()[0]}") from None


def _longest_sequence(job: Job, policy: TokenizerOnlyTrainer, context: int) -> int:
    """Return the tokens of the longest prompt plus a full completion, ignoring images and environments' text."""
    dataset, first = job.train_set, next(iter(job.train_set))
    rows: dict[int, Any] = {}
    if "prompt" in first and not has_images(first):
        sizes = lengths.row_byte_sizes(dataset, "prompt")
        if sizes is None:
            rows = dict(enumerate(islice(dataset, _PROMPTS_TO_MEASURE)))
        else:
            rows = {number: dataset[number] for number in np.argsort(-sizes)[:_PROMPTS_TO_MEASURE].tolist()}
    checker = LengthChecker.from_policy(policy)
    prompt = max((len(checker.prompt_ids(row, i)) for i, row in rows.items() if row["prompt"]), default=0)
    limit: int | None = job.args.max_completion_length
    return prompt + limit if limit else max(context, prompt)


def _format_gib(size: float) -> str:
    return f"{size / GIB:,.1f}"


# The distributed backend


@dataclass(frozen=True)
class Sharding:
    """What the distributed backend divides among the GPUs, and what it offloads."""

    backend: Literal["DDP", "FSDP 1", "FSDP 2", "DeepSpeed"] = "DDP"
    stage: int = 0
    """The ZeRO stage: 1 shards the optimiser state, 2 also the gradients, and 3 also the weights."""
    shards: int = 1
    """The number of GPUs among which one copy is divided."""
    offloads_optimizer: bool = False
    offloads_weights: bool = False

    @classmethod
    def from_settings(cls, values: Mapping[str, Any], launch: Mapping[str, Any], processes: int) -> "Sharding":
        """Read the sharding from a recipe's `values` and from `Launcher.settings`."""
        launch = {key: parse_override(value, key) for key, value in launch.items()}
        distributed_type = launch.get("distributed_type")
        deepspeed_config = values.get("deepspeed") or launch.get("deepspeed_config_file")
        if isinstance(deepspeed_config, str | dict):
            zero = _read_settings(deepspeed_config).get("zero_optimization", {})
            devices = ((zero.get(key) or {}).get("device") for key in ("offload_optimizer", "offload_param"))
            return _deepspeed_sharding(zero.get("stage", 0), processes, *devices)
        if distributed_type == "DEEPSPEED" or launch.get("use_deepspeed"):
            devices = (launch.get(key) for key in ("offload_optimizer_device", "offload_param_device"))
            return _deepspeed_sharding(launch.get("zero_stage", 2), processes, *devices)
        if distributed_type == "FSDP" or launch.get("use_fsdp") or values.get("fsdp"):
            settings = launch | _read_settings(values.get("fsdp_config") or {})
            for strategy in _FSDP_STAGES.keys() & str(values.get("fsdp")).split():  # as in `fsdp: shard_grad_op`
                settings["sharding_strategy"] = strategy
            return _fsdp_sharding({key.removeprefix("fsdp_"): value for key, value in settings.items()}, processes)
        return cls()

    @property
    def is_fsdp(self) -> bool:
        return self.backend.startswith("FSDP")

    def fraction_held(self, stage: int) -> float:
        """Return the fraction that one GPU holds of something that is sharded from ZeRO stage `stage` on."""
        return 1 / self.shards if self.stage >= stage else 1.0


def _deepspeed_sharding(stage: Any, processes: int, *offload_devices: str | None) -> Sharding:
    optimizer, weights = (device in ("cpu", "nvme") for device in offload_devices)
    return Sharding("DeepSpeed", stage if isinstance(stage, int) else 2, processes, optimizer, weights and stage == 3)


def _fsdp_sharding(settings: Mapping[str, Any], processes: int) -> Sharding:
    strategy = str(settings.get("sharding_strategy") or settings.get("reshard_after_forward")).lower()
    if strategy.startswith("hybrid"):  # each machine holds a copy
        processes = max(processes // int(settings.get("num_machines", 1)), 1)
    offloads = bool(settings.get("offload_params") or settings.get("cpu_offload"))
    backend: Literal["FSDP 1", "FSDP 2"] = "FSDP 1" if str(settings.get("version")) == "1" else "FSDP 2"
    return Sharding(backend, _FSDP_STAGES.get(strategy, 3), processes, offloads, offloads)


def _read_settings(settings: str | Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings in a value that is a mapping, JSON text, or the path of a JSON file."""
    if not isinstance(settings, str):
        return dict(settings)
    try:
        return dict(json.loads(settings if settings.startswith("{") else Path(settings).read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"Cannot read {settings}, which must be a JSON file of settings. {error}") from None


# The estimate


class MemoryPart(NamedTuple):
    """One row of the estimate's table."""

    name: str
    generating: float
    """The bytes used while a batch is generated and scored, and during its no-grad forward passes."""
    updating: float
    """The bytes used during the training passes and the optimiser step."""


class MemoryEstimate:
    """The bytes that each part of a job takes on the fullest GPU.

    Args:
        job: The job.
        sharding: How the job is distributed.
        policy: The size of the policy, with any adapter.
        auxiliary_sizes: A size for each name in `auxiliary_model_sources(job)`.
        sequence_length: The tokens of the longest prompt and a full completion.
        capacity: The bytes of one GPU, of which a colocated vLLM takes a fraction.
        precision: The launcher's `mixed_precision`, which applies unless the recipe turns `bf16` or `fp16` on.
    """

    def __init__(
        self,
        job: Job,
        sharding: Sharding,
        policy: ModelSize,
        auxiliary_sizes: Mapping[str, ModelSize],
        sequence_length: int,
        capacity: float,
        precision: object = None,
    ) -> None:
        self._job, self._args, self._sharding = job, job.args, sharding
        self._policy, self._auxiliary_sizes = policy, auxiliary_sizes
        self._sequence_length, self._capacity = sequence_length, capacity
        self._trained_parameters = policy.adapter or policy.parameters
        self._is_quantised = job.model_args.load_in_4bit or job.model_args.load_in_8bit
        # This reads the recipe and not `args`, whose defaults are for this machine, which may have no GPU.
        self._is_mixed = (
            bool(job.values.get("fp16")) or job.values.get("bf16") is not False or precision in ("bf16", "fp16")
        )
        self._loaded_bytes = self._find_loaded_bytes()
        self._compute_bytes = 2 if self._is_mixed else self._loaded_bytes
        self._trained_bytes = self._find_trained_bytes()

    def parts(self) -> list[MemoryPart]:
        """Return the parts that take any memory."""
        resident = {"weights": self._weights(), "optimiser": self._optimiser(), **dict(self._auxiliary_models())}
        parts = [MemoryPart(name, size, size) for name, size in resident.items()]
        parts += [
            MemoryPart("gradients", 0, self._gradients()),
            self._working_copies(),
            self._activations(),
            self._sampler(),
            MemoryPart("reserve", _RESERVE, _RESERVE),
        ]
        return [part for part in parts if part.generating or part.updating]

    def vllm_needs(self) -> float:
        """Return the bytes that a colocated vLLM needs to start: its shard of the weights and of one full context."""
        policy, args = self._policy, self._args
        cache = (args.vllm_max_model_length or policy.context) * policy.cache_bytes(2)
        return float((2 * policy.parameters + cache) / args.vllm_tensor_parallel_size)

    def vllm_parts(self) -> tuple[float, float]:
        """Return vLLM's bytes of weights, and of the KV cache for a batch: on a whole server, or else on one GPU."""
        policy, args = self._policy, self._args
        cache = args.generation_batch_size * self._sequence_length * policy.cache_bytes(2)
        if args.vllm_mode == "server":
            return 2 * policy.parameters, cache
        return 2 * policy.parameters / args.vllm_tensor_parallel_size, cache / args.world_size

    # The bytes of one number

    def _find_loaded_bytes(self) -> int:
        """Return the size of a weight as it is loaded: that of `dtype`, or 2 under DeepSpeed's mixed precision."""
        dtype = str(self._args.model_init_kwargs["dtype"])
        if self._sharding.backend == "DeepSpeed" and self._is_mixed:
            return 2
        if dtype in ("auto", "None"):
            return self._policy.stored_bytes
        return 2 if dtype.endswith("16") else 4

    def _find_trained_bytes(self) -> int:
        """Return the size of a trained weight. PEFT keeps adapters in float32, as FSDP does under mixed precision."""
        if self._sharding.backend == "DeepSpeed":
            return self._loaded_bytes
        return 4 if self._policy.adapter or (self._sharding.is_fsdp and self._is_mixed) else self._loaded_bytes

    # Memory that is held throughout the run

    @property
    def _weights_fraction(self) -> float:
        """The fraction of a model's weights on one GPU. FSDP and ZeRO 3 divide them, or offload them all."""
        return 0.0 if self._sharding.offloads_weights else self._sharding.fraction_held(3)

    @property
    def _has_reference(self) -> bool:
        """Whether a reference model is loaded. With an adapter, the base weights serve as the reference."""
        return self._job.pipeline.loads_reference and not self._policy.adapter

    def _weights(self) -> float:
        """Count the policy's weights, in `dtype` or quantised, and those of any adapter."""
        policy, model_args = self._policy, self._job.model_args
        frozen: float = policy.parameters * self._loaded_bytes if policy.adapter else 0
        if self._is_quantised:
            scales = (
                1 / 64 if model_args.use_bnb_nested_quant else 4 / 64
            )  # bytes per weight: each block of 64 has a scale
            frozen += policy.quantisable * ((1 if model_args.load_in_8bit else 0.5 + scales) - self._loaded_bytes)
        return (frozen + self._trained_parameters * self._trained_bytes) * self._weights_fraction

    def _optimiser(self) -> float:
        """Count the optimiser state, which is divided from ZeRO 1 on, and takes nothing if it is offloaded.

        Each trained weight has two values of its own type, or as many as `_OPTIMIZER_MOMENTS` says. They take one byte
        in an 8-bit optimiser. DeepSpeed keeps them in float32, together with a float32 master copy of the weight.
        """
        if self._sharding.offloads_optimizer:
            return 0
        name = self._args.optim.value
        moments = next((count for word, count in _OPTIMIZER_MOMENTS.items() if word in name), 2)
        has_master_weights = self._sharding.backend == "DeepSpeed" and self._trained_bytes == 2
        moment_bytes = 1 if name.endswith("8bit") else 4 if has_master_weights else self._trained_bytes
        state_bytes = moments * moment_bytes + 4 * has_master_weights
        return self._trained_parameters * state_bytes * self._sharding.fraction_held(1)

    def _auxiliary_models(self) -> Iterator[tuple[str, float]]:
        """Yield the name and bytes of each model besides the policy.

        The reference model, and the plugins' teachers, snapshots and moving averages, are divided like the policy's
        weights. Critics on the first GPU and a reward model are counted whole.
        """
        if self._has_reference:
            yield "reference model", self._policy.parameters * self._loaded_bytes * self._weights_fraction
        for key, model in self._job.pipeline.models.models.items():
            if not isinstance(model, Frozen):
                weight_bytes = 4 if isinstance(model, MovingAverage) else self._trained_bytes
                yield key.replace(".", ": ", 1), self._trained_parameters * weight_bytes * self._weights_fraction
        for name in _teacher_sources(self._job):
            yield name, self._auxiliary_sizes[name].parameters * self._compute_bytes * self._weights_fraction
        for name in _unsharded_model_sources(self._job):
            yield name, self._auxiliary_sizes[name].parameters * self._auxiliary_sizes[name].stored_bytes

    # Memory that is needed in only one phase, or that differs between the two

    def _gradients(self) -> float:
        """Count the gradients, which are divided from ZeRO 2 on, and which DDP holds twice.

        FSDP also keeps them unsharded while it accumulates, unless `accelerator_config` has
        `gradient_accumulation_kwargs: {sync_each_batch: true}`.
        """
        sharding, args = self._sharding, self._args
        unsharded = self._trained_parameters * self._trained_bytes
        if sharding.backend == "DDP":
            return unsharded * (2 if args.world_size > 1 else 1)  # DDP's buckets are a second copy
        shard = 0.0 if sharding.offloads_weights else unsharded * sharding.fraction_held(2)
        syncs_each_batch = (args.accelerator_config.gradient_accumulation_kwargs or {}).get("sync_each_batch")
        if sharding.is_fsdp and args.gradient_accumulation_steps > 1 and not syncs_each_batch:
            return shard + self._trained_parameters * self._compute_bytes  # unsharded until a step's last pass
        return shard

    def _working_copies(self) -> MemoryPart:
        """Count the temporary copies of weights.

        These are autocast's half-precision copies under mixed precision, or the layers that are gathered when the
        weights are sharded. Generation without vLLM gathers the whole policy.
        """
        policy, dtype_bytes = self._policy, self._compute_bytes
        generating: float = 0
        updating: float = self._trained_parameters * dtype_bytes if dtype_bytes < self._trained_bytes else 0
        if not self._args.use_vllm:  # the sampler casts the weights once, and not for each token
            is_cast = dtype_bytes < self._loaded_bytes and not self._is_quantised
            generating = dtype_bytes * (policy.parameters * is_cast + policy.adapter * self._is_mixed)
        if self._sharding.stage == 3:
            largest = max(
                size.gathered_parameters
                for size in (policy, *(self._auxiliary_sizes[name] for name in _teacher_sources(self._job)))
            )
            generating = max(generating, largest * dtype_bytes)
            updating = policy.gathered_parameters * (dtype_bytes + 4)  # with their float32 gradients
            if not self._args.use_vllm:
                generating = max(generating, policy.parameters * dtype_bytes)
        if any(not isinstance(model, Frozen) for model in self._job.pipeline.models.models.values()):
            # While a snapshot or a moving average is swapped in, the policy's weights are kept aside.
            generating += self._trained_parameters * self._trained_bytes * self._weights_fraction
        return MemoryPart("working copies of weights", generating, updating)

    def _activations(self) -> MemoryPart:
        """Count the activations of `per_device_train_batch_size` sequences of full length, in Llama-like layers.

        With checkpointing, only one layer's activations and the inputs of all layers are kept.
        """
        policy, tokens = self._policy, self._args.per_device_train_batch_size * self._sequence_length
        layer = policy.layer_bytes(self._compute_bytes)
        kept = policy.layers * layer
        if getattr(self._args, "activation_checkpointing", False) or self._args.gradient_checkpointing:
            kept = policy.layers * policy.hidden * self._loaded_bytes + layer
        last_norm = policy.norm_bytes(self._compute_bytes)
        return MemoryPart("activations", tokens * layer, tokens * (kept + last_norm + _BACKWARD_FRACTION * layer))

    def _sampler(self) -> MemoryPart:
        """Count the memory for generation.

        Without vLLM, that is the KV cache for this rank's shard of a batch, with every sequence at full length. A
        colocated vLLM takes `vllm_gpu_memory_utilization` of the GPU, and nothing during an update if it sleeps.
        """
        args = self._args
        if not args.use_vllm:
            sequences = args.generation_batch_size // args.world_size
            return MemoryPart(
                "keys and values", sequences * self._sequence_length * self._policy.cache_bytes(self._loaded_bytes), 0
            )
        vllm_bytes = args.vllm_gpu_memory_utilization * self._capacity if args.vllm_mode == "colocate" else 0
        return MemoryPart("vLLM", vllm_bytes, 0 if args.vllm_enable_sleep_mode else vllm_bytes)


def auxiliary_model_sources(job: Job) -> dict[str, str]:
    """Return the folder or hub id of each separately loaded model, by the name of its row in the table."""
    return _teacher_sources(job) | _unsharded_model_sources(job)


def _teacher_sources(job: Job) -> dict[str, str]:
    """Return the sources of the plugins' frozen models that are loaded here, and not served."""
    table = job.pipeline.models
    frozen = {key: model for key, model in table.models.items() if isinstance(model, Frozen) and not model.is_served}
    return {f"{table.owner(key)}: {model.source}": model.source for key, model in frozen.items() if model.source}


def _unsharded_model_sources(job: Job) -> dict[str, str]:
    """Return the sources of the models that are never sharded: critics on the first GPU, and a reward model."""
    found = {}
    for name, plugin in job.pipeline.registry.plugins.items():
        for option, critic in plugin:
            if isinstance(critic, FrozenCritic) and critic.device in (None, "cuda", "cuda:0"):
                source = critic.model if isinstance(critic, ModelCritic) else job.model_args.model_name_or_path
                found[f"{name}: {option}"] = source
    if job.script_args.reward_model_name_or_path:
        found["reward model"] = job.script_args.reward_model_name_or_path
    return found
