"""The policy's trained weights as each stack holds them, and frozen models that are sharded as the reference is."""

import copy
import os
import re
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch import distributed as dist
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.utils import find_adapter_config_file
from trl.models.utils import prepare_deepspeed, prepare_fsdp
from trl.trainer.utils import add_fused_lm_head, create_model_from_path

from trl_ext.backend.records import Model, Shard
from trl_ext.errors import UsageError

_WRAPPERS = re.compile(r"(_checkpoint_wrapped_module|_orig_mod)\.")
"""What some stacks add to the names of weights."""


class TrlWeights:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def check_snapshots_supported(self, plugin: str) -> None:
        trainer, needs = self._trainer, f"Plugin {plugin!r} keeps a copy of the policy, which"
        if trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2:
            raise UsageError(f"{needs} FSDP 1's flat weights do not allow. Use FSDP 2, or DeepSpeed.")
        if trainer.is_deepspeed_enabled:
            zero = trainer.accelerator.state.deepspeed_plugin.deepspeed_config["zero_optimization"]
            on_disk = (zero.get("offload_param") or {}).get("device") == "nvme"
            if on_disk or zero.get("zero_hpz_partition_size", 1) > 1:
                raise UsageError(f"{needs} weights on NVMe and zero_hpz_partition_size do not allow. Do without them.")

    def trainable_shards(self) -> dict[str, Shard]:
        trainer = self._trainer
        if trainer.accelerator.is_fsdp2:
            for module in trainer.model.modules():
                if hasattr(module, "reshard"):
                    module.reshard()
        elif trainer.is_deepspeed_enabled:
            trainer.model_wrapped.empty_partition_cache()
        weights = trainer.accelerator.unwrap_model(trainer.model).named_parameters()
        return {_WRAPPERS.sub("", name): _shard_of(weight) for name, weight in weights if weight.requires_grad}

    def load_frozen_model(self, source: str) -> Model:
        trainer, accelerator = self._trainer, self._trainer.accelerator
        with torch.random.fork_rng(devices=[]):
            model = self._read(source)
        if trainer.is_deepspeed_enabled:
            return prepare_deepspeed(model, accelerator)
        model.requires_grad_(False)
        if accelerator.is_fsdp2:
            return _sharded_by_layer(model, accelerator)
        if trainer.is_fsdp_enabled:
            with mock.patch.object(accelerator.state, "fsdp_plugin", _wrapping_its_own_layers(accelerator)):
                return prepare_fsdp(model, accelerator)
        return accelerator.prepare_model(model, evaluation_mode=True)

    def _read(self, source: str) -> Model:
        """A model, or an adapter on its base, with the head that the policy has."""
        trainer, args = self._trainer, self._trainer.args
        adapter = None
        if find_adapter_config_file(source):
            import peft

            adapter = peft.PeftConfig.from_pretrained(source)
        half = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(args.mixed_precision)
        settings = {"dtype": half or trainer.model.dtype, "trust_remote_code": args.trust_remote_code}
        if trainer.accelerator.num_processes > 1 or not hasattr(trainer.model, "hf_device_map"):
            settings["device_map"] = None
        # This variable lets transformers leave weights unread on all ranks but one, and nothing would send them over.
        with mock.patch.dict(os.environ, FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
            model = create_model_from_path(adapter.base_model_name_or_path if adapter else source, **settings)
            add_head(trainer, model, trainer.temperature)
            if adapter:
                model = peft.PeftModel.from_pretrained(model, source, torch_device="cpu")
        return model.eval()


def add_head(trainer: Any, model: Model, temperature: float) -> None:
    to_fp32 = trainer.args.cast_lm_head_to_fp32
    add_fused_lm_head(model, temperature=temperature, cast_lm_head_to_fp32=to_fp32, outputs=("log_probs", "entropy"))


def _sharded_by_layer(model: Model, accelerator: Any) -> Model:
    """TRL would make the whole model one unit of FSDP 2, which every rank gathers at once."""
    layers = set(getattr(model, "_no_split_modules", None) or ())
    with mock.patch.object(accelerator.state.fsdp_plugin, "reshard_after_forward", True):
        for module in reversed(list(model.modules())):
            if type(module).__name__ in layers:
                prepare_fsdp(module, accelerator)
    return prepare_fsdp(model, accelerator)


def _wrapping_its_own_layers(accelerator: Any) -> Any:
    """FSDP 1's settings, for a model whose layers may be of another class than the policy's."""
    plugin = copy.copy(accelerator.state.fsdp_plugin)
    plugin.transformer_cls_names_to_wrap = None
    return plugin


def _shard_of(weight: Tensor) -> Shard:
    if isinstance(weight, DTensor):
        return _FsdpShard(weight)
    return _ZeroShard(weight) if hasattr(weight, "ds_tensor") else _Unsharded(weight)


class _Unsharded:
    def __init__(self, weight: Tensor) -> None:
        self.values, self.shape = weight.data, weight.shape

    def gather_full(self, part: Tensor) -> Tensor:
        return part

    def local_shard(self, whole: Tensor) -> Tensor:
        return whole


class _FsdpShard:
    def __init__(self, weight: DTensor) -> None:
        self._weight, self.values, self.shape = weight, weight.to_local().data, weight.shape

    def gather_full(self, part: Tensor) -> Tensor:
        weight, mesh = self._weight, self._weight.device_mesh
        part = part.to(mesh.device_type)
        return DTensor.from_local(part, mesh, weight.placements, shape=self.shape, stride=weight.stride()).full_tensor()

    def local_shard(self, whole: Tensor) -> Tensor:
        weight = self._weight
        return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None).to_local()


class _ZeroShard:
    """ZeRO 3 flattens a weight, pads it, and gives each rank an equal run."""

    def __init__(self, weight: Any) -> None:
        self.values, self.shape = weight.ds_tensor.data, torch.Size(weight.ds_shape)
        self._group, self._device = weight.ds_process_group, weight.device

    def gather_full(self, part: Tensor) -> Tensor:
        part = part.to(self._device)
        parts = [torch.empty_like(part) for _ in range(dist.get_world_size(self._group))]
        dist.all_gather(parts, part, self._group)
        return torch.cat(parts)[: self.shape.numel()].view(self.shape)

    def local_shard(self, whole: Tensor) -> Tensor:
        size = len(self.values)
        run = whole.flatten()[dist.get_rank(self._group) * size :][:size]
        return torch.nn.functional.pad(run, (0, size - len(run)))
