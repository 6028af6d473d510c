"""Snapshots and moving averages of the policy.

A copy is no second model. It holds this rank's part of each trained weight, and is read by putting those in the
policy's place for a while. So it is sharded as the policy is, and under LoRA it is only the adapter.

The models that plugins read besides the policy: loading them, and running them without gradient.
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
from trl_ext.backend.records import Backend, Model, Shard
from trl_ext.checkpoint import state
from trl_ext.errors import UsageError
from trl_ext.fast.packing import RolloutInput
from trl_ext.models.forward import ForwardRunner
from trl_ext.models.log_probs import InferenceModel, compute_log_probs
from trl_ext.models.remote import ServedModel
from trl_ext.pipeline.batch import split_evenly
from trl_ext.pipeline.compatibility import INITIAL_POLICY, ModelTable
from trl_ext.utils.patching import without_dropout


class PolicyCopies:
    def __init__(self, backend: Backend, kinds: Mapping[str, Snapshot | MovingAverage]) -> None:
        self._backend, self._kinds = backend, kinds
        self.versions = dict.fromkeys(kinds, 0)
        """How often each copy has changed, so that what was read of it can be known to be stale."""
        self.restore(None)

    def restore(self, folder: Path | None) -> None:
        """Have `start` take the copies from this checkpoint, or from the policy."""
        self._checkpoint = folder
        self._weights: dict[str, dict[str, Tensor]] = {}

    def ensure_initialized(self) -> None:
        """Make the copies, unless they are made. FSDP and DeepSpeed must have sharded the policy by now."""
        if self._weights or not self._kinds:
            return
        shards = self._backend.weights.trainable_shards()
        for key, kind in self._kinds.items():
            self._weights[key] = {name: _copy_of(shard.values, kind) for name, shard in shards.items()}
            if self._checkpoint is not None:
                with self._backend.ranks.propagate_errors():
                    self._load(key, _file(self._checkpoint, key), shards)

    @contextmanager
    def swap_into_policy(self, key: str) -> Iterator[None]:
        """Between passes only. The policy's weights wait in memory that, before an update, no gradient is using."""
        self.ensure_initialized()
        shards, model = self._backend.weights.trainable_shards(), self._backend.policy.model
        own = {name: shard.values.clone() for name, shard in shards.items()}
        try:
            _write(self._weights[key], shards)
            with without_dropout(model):
                yield
        finally:
            _write(own, self._backend.weights.trainable_shards())

    # Moving

    def snapshot(self, key: str) -> None:
        if not isinstance(self._kinds.get(key), Snapshot):
            raise UsageError("only a Snapshot in Needs.models can be taken anew.")
        self._move(key, 1.0)

    def before_step(self, number: int) -> None:
        """The weights are those that the optimiser step of this number, counted from 1, is about to change."""
        for key, kind in self._kinds.items():
            if isinstance(kind, Snapshot) and kind.every and number % kind.every == 0:
                self._move(key, 1.0)

    def after_step(self, ends_batch: bool) -> None:
        for key, kind in self._kinds.items():
            if isinstance(kind, MovingAverage) and (ends_batch or kind.per == "step"):
                self._move(key, kind.rate)

    def _move(self, key: str, rate: float) -> None:
        self.ensure_initialized()
        for name, shard in self._backend.weights.trainable_shards().items():
            part = self._weights[key][name]
            if rate == 1:
                part.copy_(shard.values)
            else:
                part.lerp_(shard.values.to(part.dtype), rate)
        self.versions[key] += 1

    # Checkpoints hold whole weights, so any number of ranks and any stack can resume from them.

    def save(self, folder: Path) -> None:
        self.ensure_initialized()
        writes = self._backend.args.should_save
        for key, parts in self._weights.items():
            weights = {}
            for name, shard in self._backend.weights.trainable_shards().items():
                whole = shard.gather_full(parts[name])
                if writes:
                    weights[name] = whole.cpu().contiguous()
            with self._backend.ranks.propagate_errors():
                if writes:
                    save_file(weights, _file(folder, key))

    def _load(self, key: str, file: Path, shards: Mapping[str, Shard]) -> None:
        if not file.exists():
            self._backend.log.warn(f"The checkpoint has no model {key!r}, so it starts as the policy that is resumed.")
            return
        try:
            with safe_open(file, "pt") as saved:
                shapes = {name: torch.Size(saved.get_slice(name).get_shape()) for name in saved.keys()}  # noqa: SIM118
                if shapes != {name: shard.shape for name, shard in shards.items()}:
                    raise UsageError(f"{file} holds other weights than this run trains. Resume with the same ones.")
                for name, shard in shards.items():
                    self._weights[key][name].copy_(shard.local_shard(saved.get_tensor(name)))
        except SafetensorError as error:
            raise UsageError(f"{file} is damaged ({error}). Resume from an earlier checkpoint.") from error


def _copy_of(values: Tensor, kind: Snapshot | MovingAverage) -> Tensor:
    """In half precision, the small moves of an average would round away."""
    dtype = torch.promote_types(values.dtype, torch.float32) if isinstance(kind, MovingAverage) else values.dtype
    return values.to(dtype, copy=True)


def _write(parts: Mapping[str, Tensor], shards: Mapping[str, Shard]) -> None:
    for name, shard in shards.items():
        shard.values.copy_(parts[name])


def _file(folder: Path, key: str) -> Path:
    return folder / state.STATE_FOLDER / f"model-{quote(key, safe='')}.safetensors"


class AuxiliaryModels:
    """Each is known by its key in the run's `ModelTable`."""

    def __init__(self, backend: Backend, forward: ForwardRunner, table: ModelTable) -> None:
        self._backend, self._forward = backend, forward
        self._loaded: dict[str, Model] = {}
        self._served: dict[str, ServedModel] = {}
        moving = {key: model for key, model in table.models.items() if not isinstance(model, Frozen)}
        if moving:
            backend.weights.check_snapshots_supported(table.owner(next(iter(moving))))
        self.copies = PolicyCopies(backend, moving)
        for key, model in table.models.items():
            if isinstance(model, Frozen) and model.source is not None:
                if model.is_served:
                    self._served[key] = ServedModel(model.source)
                else:
                    self._loaded[key] = backend.weights.load_frozen_model(tasks.resolve_model_path(model.source))

    def compute_logps(
        self, key: str, rows: Sequence[RolloutInput], temperature: float | None = None
    ) -> list[NDArray[np.float32]]:
        """Each row's log-probs, on every rank."""
        if key in self._served:
            return self._ask_server(key, rows, temperature)
        if not rows:
            return []
        with self.open(key, rows) as reader, self._backend.policy.use_temperature(temperature, reader.model):
            return [logps for logps, _ in compute_log_probs(self._backend, self._forward, reader, rows)]

    @contextmanager
    def open(self, key: str, rows: Sequence[RolloutInput]) -> Iterator[InferenceModel]:
        """The model, ready to read any of these rows. Every rank must give the same."""
        policy = self._backend.policy
        if key in self._served:
            raise UsageError(f"The model {key} is a server, which gives no whole distributions. Name its folder.")
        if key in self._loaded:
            with policy.no_grad_model(reference=False):
                yield self._stranger(key, rows)
        elif key == INITIAL_POLICY:
            with policy.no_grad_model(reference=True) as model:
                yield InferenceModel(model)
        else:
            with self.copies.swap_into_policy(key), policy.no_grad_model(reference=False) as model:
                yield InferenceModel(model)

    def _stranger(self, key: str, rows: Sequence[RolloutInput]) -> InferenceModel:
        """The fast paths were tried on the policy alone, so a model of its own reads padded rows."""
        policy, model = self._backend.policy, self._loaded[key]
        config = policy.unwrap(model).config
        if config.model_type != policy.model.config.model_type and any(row.images for row in rows):
            raise UsageError(
                f"The model {key} is a {config.model_type}, and cannot read images that were prepared for the policy's "
                f"{policy.model.config.model_type}. Choose one of the policy's architecture."
            )
        size = config.get_text_config().vocab_size
        is_narrower = size < policy.model.config.get_text_config().vocab_size
        return InferenceModel(model, is_tried=False, vocabulary=size if is_narrower else None)

    def _ask_server(
        self, key: str, rows: Sequence[RolloutInput], temperature: float | None
    ) -> list[NDArray[np.float32]]:
        if temperature not in (None, 1):
            raise UsageError(f"The model {key} is a server, which gives log-probs at temperature 1 alone.")
        ranks = self._backend.ranks
        with ranks.propagate_errors():
            own = self._served[key].compute_logps(split_evenly(rows, ranks.count)[ranks.index])
        return ranks.gather([np.array(logps, dtype=np.float32) for logps in own])
