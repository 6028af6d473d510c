"""Snapshots and moving averages of the policy.

A copy is no second model. It holds this rank's part of each trained weight, and is read by putting those in the
policy's place for a while. So it is sharded as the policy is, and under LoRA it is only the adapter.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from trl_ext.api.plugin_models import MovingAverage, Snapshot
from trl_ext.backend.records import Backend, Shard
from trl_ext.checkpoint import state as checkpoint
from trl_ext.errors import UsageError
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
    return folder / checkpoint.STATE_FOLDER / f"model-{quote(key, safe='')}.safetensors"
