"""The models that plugins use besides the policy: frozen models, snapshots and moving averages.

`AuxiliaryModels` loads them, and runs them without gradients. A snapshot or a moving average is not a second model:
`PolicyCopies` stores only its trainable weights, and swaps them into the policy for a forward pass. So it is sharded
like the policy, and under LoRA it is only the adapter.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from trl_ext import tasks
from trl_ext.api.plugin import Frozen, MovingAverage, Snapshot
from trl_ext.backend.facade import Backend
from trl_ext.backend.records import Model, Shard
from trl_ext.checkpoint.state import STATE_FOLDER
from trl_ext.errors import UsageError
from trl_ext.fast.packing import RolloutInput
from trl_ext.models.forward import ForwardRunner
from trl_ext.models.log_probs import InferenceModel, compute_log_probs
from trl_ext.models.remote import ServedModel
from trl_ext.pipeline.batch import split_evenly
from trl_ext.pipeline.compatibility import INITIAL_POLICY, ModelTable
from trl_ext.utils.patching import without_dropout


class AuxiliaryModels:
    """The run's auxiliary models, by their keys in its `ModelTable`.

    Every rank must call each method, with the same arguments.
    """

    def __init__(self, backend: Backend, forward: ForwardRunner, table: ModelTable) -> None:
        self._backend, self._forward = backend, forward
        self._frozen: dict[str, Model] = {}
        self._served: dict[str, ServedModel] = {}
        copy_specs = {key: spec for key, spec in table.models.items() if not isinstance(spec, Frozen)}
        if copy_specs:
            backend.weights.check_snapshots_supported(table.owner(next(iter(copy_specs))))
        self.copies = PolicyCopies(backend, copy_specs)
        for key, spec in table.models.items():
            if isinstance(spec, Frozen) and spec.source is not None:
                if spec.is_served:
                    self._served[key] = ServedModel(spec.source)
                else:
                    self._frozen[key] = backend.weights.load_frozen_model(tasks.resolve_model_path(spec.source))

    def compute_logps(
        self, key: str, inputs: Sequence[RolloutInput], temperature: float | None = None
    ) -> list[NDArray[np.float32]]:
        """Return the model's log-probs on each input's completion."""
        if key in self._served:
            return self._request_logps(key, inputs, temperature)
        if not inputs:
            return []
        with self.open(key, inputs) as prepared, self._backend.policy.use_temperature(temperature, prepared.model):
            return [logps for logps, _ in compute_log_probs(self._backend, self._forward, prepared, inputs)]

    @contextmanager
    def open(self, key: str, inputs: Sequence[RolloutInput]) -> Iterator[InferenceModel]:
        """Yield the model, ready for no-grad forward passes on any of these inputs."""
        policy = self._backend.policy
        if key in self._served:
            raise UsageError(
                f"The model {key} is on a server, which does not return full next-token distributions. "
                "Give the model's folder instead of a URL."
            )
        if key in self._frozen:
            with policy.no_grad_model(reference=False):
                yield self._prepare_frozen_model(key, inputs)
        elif key == INITIAL_POLICY:
            with policy.no_grad_model(reference=True) as model:
                yield InferenceModel(model)
        else:
            with self.copies.swap_into_policy(key), policy.no_grad_model(reference=False) as model:
                yield InferenceModel(model)

    def _prepare_frozen_model(self, key: str, inputs: Sequence[RolloutInput]) -> InferenceModel:
        """Set up a separately loaded model. Its inputs are padded, because packing was validated only on the policy."""
        policy, model = self._backend.policy, self._frozen[key]
        config = policy.unwrap(model).config
        if config.model_type != policy.model.config.model_type and any(item.images for item in inputs):
            raise UsageError(
                f"The model {key} is a {config.model_type}, and cannot read images that were prepared for the policy's "
                f"{policy.model.config.model_type}. Choose a model with the policy's architecture."
            )
        vocab_size = config.get_text_config().vocab_size
        is_smaller = vocab_size < policy.model.config.get_text_config().vocab_size
        return InferenceModel(model, supports_packing=False, vocab_size=vocab_size if is_smaller else None)

    def _request_logps(
        self, key: str, inputs: Sequence[RolloutInput], temperature: float | None
    ) -> list[NDArray[np.float32]]:
        """Get the log-probs from the model's server. Each rank sends a part of the inputs."""
        if temperature not in (None, 1):
            raise UsageError(f"The model {key} is on a server, which gives log-probs only at temperature 1.")
        ranks = self._backend.ranks
        with ranks.propagate_errors():
            local_logps = self._served[key].compute_logps(split_evenly(inputs, ranks.count)[ranks.index])
        return ranks.gather([np.array(logps, dtype=np.float32) for logps in local_logps])


class PolicyCopies:
    """The run's snapshots and moving averages of the policy. Every rank must call each method."""

    def __init__(self, backend: Backend, specs: Mapping[str, Snapshot | MovingAverage]) -> None:
        self._backend, self._specs = backend, specs
        self.versions = dict.fromkeys(specs, 0)
        """How many times each copy has been updated. Log-probs from an earlier version are stale."""
        self.restore(None)

    def restore(self, folder: Path | None) -> None:
        """Drop the copies. `ensure_initialized` then loads them from this checkpoint, or with None from the policy."""
        self._checkpoint = folder
        self._weights: dict[str, dict[str, Tensor]] = {}
        """For each copy, this rank's shard of each trainable weight."""

    def ensure_initialized(self) -> None:
        """Create the copies if they do not exist yet. FSDP or DeepSpeed must have sharded the policy by now."""
        if self._weights or not self._specs:
            return
        shards = self._backend.weights.trainable_shards()
        for key, spec in self._specs.items():
            self._weights[key] = {name: _clone_weight(shard.values, spec) for name, shard in shards.items()}
            if self._checkpoint is not None:
                with self._backend.ranks.propagate_errors():
                    self._load(key, _weights_file(self._checkpoint, key), shards)

    @contextmanager
    def swap_into_policy(self, key: str) -> Iterator[None]:
        """Put a copy's weights into the policy during the block. Use it only between passes.

        The policy's weights are cloned meanwhile. Before an update, the clone fits in the memory that gradients use.
        """
        self.ensure_initialized()
        shards, model = self._backend.weights.trainable_shards(), self._backend.policy.model
        policy_weights = {name: shard.values.clone() for name, shard in shards.items()}
        try:
            _copy_into_shards(self._weights[key], shards)
            with without_dropout(model):
                yield
        finally:
            _copy_into_shards(policy_weights, self._backend.weights.trainable_shards())

    # Updating the copies

    def snapshot(self, key: str) -> None:
        """Copy the policy's current weights into a snapshot."""
        if not isinstance(self._specs.get(key), Snapshot):
            raise UsageError("only a Snapshot in Needs.models can be refreshed with run.snapshot.")
        self._move_towards_policy(key, 1.0)

    def before_step(self, step_number: int) -> None:
        """Refresh the periodic snapshots that are due before this optimiser step, which is counted from 1."""
        for key, spec in self._specs.items():
            if isinstance(spec, Snapshot) and spec.every and step_number % spec.every == 0:
                self._move_towards_policy(key, 1.0)

    def after_step(self, ends_batch: bool) -> None:
        """Update the moving averages. Those that move once for each batch do so only if `ends_batch`."""
        for key, spec in self._specs.items():
            if isinstance(spec, MovingAverage) and (ends_batch or spec.per == "step"):
                self._move_towards_policy(key, spec.rate)

    def _move_towards_policy(self, key: str, rate: float) -> None:
        """Set a copy to `(1 - rate) * copy + rate * policy`."""
        self.ensure_initialized()
        for name, shard in self._backend.weights.trainable_shards().items():
            weight = self._weights[key][name]
            if rate == 1:
                weight.copy_(shard.values)
            else:
                weight.lerp_(shard.values.to(weight.dtype), rate)
        self.versions[key] += 1

    # Saving and loading

    def save(self, folder: Path) -> None:
        """Save each copy unsharded, so that any number of ranks and any distributed backend can resume from it."""
        self.ensure_initialized()
        is_writing_rank = self._backend.args.should_save
        for key, local_weights in self._weights.items():
            full_weights = {}
            for name, shard in self._backend.weights.trainable_shards().items():
                full = shard.gather_full(local_weights[name])
                if is_writing_rank:
                    full_weights[name] = full.cpu().contiguous()
            with self._backend.ranks.propagate_errors():
                if is_writing_rank:
                    save_file(full_weights, _weights_file(folder, key))

    def _load(self, key: str, file: Path, shards: Mapping[str, Shard]) -> None:
        if not file.exists():
            self._backend.log.warn(f"The checkpoint has no model {key!r}, so it starts as a copy of the policy.")
            return
        try:
            with safe_open(file, "pt") as saved:
                shapes = {name: torch.Size(saved.get_slice(name).get_shape()) for name in saved.keys()}  # noqa: SIM118
                if shapes != {name: shard.shape for name, shard in shards.items()}:
                    raise UsageError(
                        f"{file} holds other weights than this run trains. "
                        "Resume with the same model and the same trainable parameters."
                    )
                for name, shard in shards.items():
                    self._weights[key][name].copy_(shard.local_shard(saved.get_tensor(name)))
        except SafetensorError as error:
            raise UsageError(f"{file} is damaged ({error}). Resume from an earlier checkpoint.") from error


def _clone_weight(values: Tensor, spec: Snapshot | MovingAverage) -> Tensor:
    """Clone a weight. A moving average gets at least float32, since half precision would round its updates away."""
    dtype = torch.promote_types(values.dtype, torch.float32) if isinstance(spec, MovingAverage) else values.dtype
    return values.to(dtype, copy=True)


def _copy_into_shards(weights: Mapping[str, Tensor], shards: Mapping[str, Shard]) -> None:
    for name, shard in shards.items():
        shard.values.copy_(weights[name])


def _weights_file(checkpoint: Path, key: str) -> Path:
    return checkpoint / STATE_FOLDER / f"model-{quote(key, safe='')}.safetensors"
