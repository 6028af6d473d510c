"""An estimate of the bytes that a job takes on its fullest GPU. docs/check.md gives the rules."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from trl_ext.api.plugin_models import Frozen, MovingAverage
from trl_ext.critics.local import FrozenCritic, ModelCritic
from trl_ext.jobs.job import Job
from trl_ext.jobs.model import ModelSize
from trl_ext.jobs.sharding import Sharding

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
