"""Model weights under each distributed backend: reading the policy's shards, and loading frozen models beside it.

The functions at the end work around faults in loading and saving weights, in transformers and the libraries around it.
"""

import copy
import functools
import json
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from packaging.version import Version
from torch import Tensor
from torch import distributed as dist
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel
from trl.models.utils import prepare_deepspeed, prepare_fsdp
from trl.trainer.utils import add_fused_lm_head, create_model_from_path

from trl_ext.backend.records import Model, Shard
from trl_ext.backend.whole_weights import free_gathered_weights, gather_weights, why_weights_cannot_be_gathered
from trl_ext.errors import UsageError
from trl_ext.utils.imports import find_adapter_base
from trl_ext.utils.patching import patch_attributes

logger = logging.getLogger("trl_ext")

INITS_THAT_KEEP_BASE_WEIGHTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
"""Values of LoRA's `init_lora_weights`. Others, such as PiSSA, OLoRA and LoftQ, move weight into the adapter."""

_WRAPPER_PREFIXES = re.compile(r"(_checkpoint_wrapped_module|_orig_mod)\.")
"""What activation checkpointing and `torch.compile` insert into the names of weights."""


class TrlWeights:
    """Gives access to the policy's trainable weights, for snapshots and EMAs, and loads frozen models."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def check_snapshots_supported(self, plugin: str) -> None:
        """Raise if overwriting `trainable_shards` would not replace the weights that the policy runs with."""
        trainer, need = self._trainer, f"Plugin {plugin!r} needs a snapshot or a moving average of the policy"
        if trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2:
            raise UsageError(f"{need}, which FSDP 1 does not support. Use FSDP 2 or DeepSpeed.")
        if trainer.is_deepspeed_enabled:
            zero = trainer.accelerator.state.deepspeed_plugin.deepspeed_config["zero_optimization"]
            is_on_nvme = (zero.get("offload_param") or {}).get("device") == "nvme"
            if is_on_nvme or zero.get("zero_hpz_partition_size", 1) > 1:
                raise UsageError(
                    f"{need}, which does not work with weights offloaded to NVMe, or with zero_hpz_partition_size. "
                    "Remove those settings from the DeepSpeed config."
                )

    def trainable_shards(self) -> dict[str, Shard]:
        """Return this rank's shard of each trainable weight, by name. Every rank must call this.

        Any gathered copies of the weights are freed, so that the next forward pass sees changes to the shards.
        """
        trainer = self._trainer
        free_gathered_weights(trainer)
        weights = trainer.accelerator.unwrap_model(trainer.model).named_parameters()
        return {_WRAPPER_PREFIXES.sub("", name): _get_shard(weight) for name, weight in weights if weight.requires_grad}

    def why_cannot_gather(self) -> str | None:
        """Return the reason that `gather` cannot be used in this run, or None. Every rank must call this."""
        return why_weights_cannot_be_gathered(self._trainer)

    def gather(self) -> AbstractContextManager[None]:
        """Make the policy a plain module with whole weights in the block. Every rank must call this."""
        return gather_weights(self._trainer)

    def load_frozen_model(self, source: str) -> Model:
        """Load a frozen model or adapter, sharded like the reference model. Every rank must call this."""
        trainer, accelerator = self._trainer, self._trainer.accelerator
        with torch.random.fork_rng(devices=[]):
            model = self._load_with_head(source)
        if trainer.is_deepspeed_enabled:
            return prepare_deepspeed(model, accelerator)
        model.requires_grad_(False)
        if trainer.is_fsdp_enabled:
            with mock.patch.object(accelerator.state, "fsdp_plugin", _fsdp_settings_for_frozen_model(accelerator)):
                return prepare_fsdp(model, accelerator)
        return accelerator.prepare_model(model, evaluation_mode=True)

    def _load_with_head(self, source: str) -> Model:
        """Load a model, or an adapter on its base model, and give it the same fused head as the policy."""
        trainer, args = self._trainer, self._trainer.args
        adapter_base = find_adapter_base(source, search_hub=True)
        half_dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(args.mixed_precision)
        settings = {"dtype": half_dtype or trainer.model.dtype, "trust_remote_code": args.trust_remote_code}
        if trainer.accelerator.num_processes > 1 or not hasattr(trainer.model, "hf_device_map"):
            settings["device_map"] = None
        # With this variable set, transformers reads the weights on one rank only, and nothing would broadcast them.
        with mock.patch.dict(os.environ, FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
            model = create_model_from_path(adapter_base or source, **settings)
            add_fused_head(trainer, model, trainer.temperature)
            if adapter_base:
                import peft

                model = peft.PeftModel.from_pretrained(model, source, torch_device="cpu")
        return model.eval()


def add_fused_head(trainer: Any, model: Model, temperature: float) -> None:
    """Give the model TRL's fused LM head, which returns log-probs and entropy at this temperature."""
    to_fp32 = trainer.args.cast_lm_head_to_fp32
    add_fused_lm_head(model, temperature=temperature, cast_lm_head_to_fp32=to_fp32, outputs=("log_probs", "entropy"))


def _fsdp_settings_for_frozen_model(accelerator: Any) -> Any:
    """Return a copy of the policy's FSDP settings, for a model whose layers may be of another class."""
    plugin = copy.copy(accelerator.state.fsdp_plugin)
    plugin.transformer_cls_names_to_wrap = None
    if accelerator.is_fsdp2:
        # Gather one layer at a time, whatever the policy does. Every rank has read the weights itself.
        plugin.auto_wrap_policy, plugin.reshard_after_forward = transformer_auto_wrap_policy, True
        plugin.cpu_ram_efficient_loading = False
    return plugin


# The kinds of `Shard`


def _get_shard(weight: Tensor) -> Shard:
    if isinstance(weight, DTensor):
        return _FsdpShard(weight)
    return _ZeroShard(weight) if hasattr(weight, "ds_tensor") else _UnshardedWeight(weight)


class _UnshardedWeight:
    def __init__(self, weight: Tensor) -> None:
        self.values, self.shape = weight.data, weight.shape

    def gather_full(self, part: Tensor) -> Tensor:
        return part

    def local_shard(self, whole: Tensor) -> Tensor:
        return whole


class _FsdpShard:
    """FSDP 2 holds a weight as a `DTensor`."""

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
    """ZeRO 3 flattens a weight, pads it, and gives each rank an equal slice."""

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
        part = whole.flatten()[dist.get_rank(self._group) * size :][:size]
        return torch.nn.functional.pad(part, (0, size - len(part)))


# Workarounds for FSDP and DeepSpeed, which expect exactly one backward pass in every micro-step


def check_deepspeed_keeps_every_pass(args: Any) -> None:
    """Raise for ZeRO 2 with an offloaded optimiser before DeepSpeed 0.19. It silently adds up two passes at most."""
    if args.deepspeed_plugin is None:
        return
    zero = args.deepspeed_plugin.deepspeed_config["zero_optimization"]
    offloads = zero.get("cpu_offload") or (zero.get("offload_optimizer") or {}).get("device", "none") != "none"
    installed = version("deepspeed")
    if zero.get("stage") == 2 and offloads and Version(installed) < Version("0.19"):
        raise UsageError(
            f"With plugins a step has any number of backward passes, and DeepSpeed {installed} loses some of them at "
            "ZeRO 2 with an offloaded optimiser. Upgrade to DeepSpeed 0.19 or later, or do not offload the optimiser."
        )


def prepare_fsdp_optimizer_for_saving(trainer: Any) -> None:
    """Create the state of an optimiser that has never had a gradient, with its step count at 0.

    To save such an optimiser, FSDP 2 would make it take a step on zero gradients. Adam would count that step, and its
    bias correction would be off for the rest of the run. Every rank must call this.
    """
    if not trainer.accelerator.is_fsdp2 or trainer.optimizer.state:
        return
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict  # slow to import

    free_gathered_weights(trainer)  # without a backward pass, the outermost weights are still gathered
    optimizer = trainer.optimizer.optimizer  # beneath accelerate's wrapper
    get_optimizer_state_dict(trainer.model, optimizer)  # takes the step on zero gradients
    for state in optimizer.state.values():
        if "step" in state:
            state["step"] *= 0


# Workarounds for loading models


@functools.cache
def make_hub_kernels_optional() -> None:
    """Let a model fall back to torch's layers if its kernels cannot be fetched from the Hub, as on an offline cluster.

    transformers would raise an error. The change lasts for the whole process, because transformers fetches the kernels
    again at each `train()` and `eval()` of a model.
    """
    if not hasattr(PreTrainedModel, "reset_kernels"):  # this transformers fetches kernels only if the user asks
        return
    set_use_kernels = PreTrainedModel.set_use_kernels

    @functools.cache  # so that each message is shown once in the process
    def warn(reason: str) -> None:
        logger.warning(f"The Hub's kernels could not be loaded, so torch's own layers are used. {reason}")

    @functools.wraps(set_use_kernels)
    def set_if_available(model: Any, *args: Any, **kwargs: Any) -> None:
        try:
            set_use_kernels(model, *args, **kwargs)
        except Exception as error:  # the Hub's client, the network and the cache each have errors of their own
            if model.kernel_config is not None:  # the user has chosen these kernels
                raise
            model.reset_kernels()
            warn(str(error).partition("\n")[0].partition(". ")[0])

    PreTrainedModel.set_use_kernels = set_if_available


def keep_4bit_model_trainable(model: Any) -> None:
    """Stop bitsandbytes from repacking a 4-bit model's weights for inference.

    On a CPU with AVX-512 BF16 it does so irreversibly, at the first forward pass in evaluation mode.
    """
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False


def has_reference_adapter(model: Any) -> bool:
    """Return whether the model has an adapter named "ref", which TRL uses as the reference model."""
    return "ref" in getattr(model, "peft_config", ())


def copy_adapter_to_reference(model: Any) -> None:
    """Make TRL's frozen "ref" adapter an exact copy of the trained adapter, in the same dtype.

    TRL creates it in float32, and fills it before it casts a QLoRA adapter to bf16. The reference would then differ
    from the initial policy by that rounding, and ZeRO 3 cannot gather weights of mixed dtypes.
    """
    for name, weight in model.named_parameters():
        reference_name = re.sub(r"\.default(?=\.|$)", ".ref", name)
        if reference_name != name:
            model.get_parameter(reference_name).data = weight.data.clone()


def warn_if_base_was_changed_twice(checkpoint: str, warn: Callable[[str], None]) -> None:
    """Warn if the checkpoint's reference adapter was initialised in a way that changed the base weights again."""
    config = Path(checkpoint, "ref", "adapter_config.json")
    if not config.is_file():
        return
    method = json.loads(config.read_text(encoding="utf-8")).get("init_lora_weights", True)
    if method not in INITS_THAT_KEEP_BASE_WEIGHTS:
        warn(
            f"{checkpoint} was trained on base weights that init_lora_weights={method!r} had changed a second time, by "
            "mistake. The run resumes on the correct base weights, so the policy will differ. Consider starting afresh."
        )


def make_pissa_reproducible(peft_config: Any) -> Any:
    """Return the adapter's config, with PiSSA's exact SVD in place of its randomised one (`pissa_niter_N`).

    PiSSA moves a part of each base weight into the adapter, and loading the saved adapter repeats that split. A
    randomised SVD would then split the weights differently, and so give another model than the one that was trained.
    """
    method = str(getattr(peft_config, "init_lora_weights", ""))
    if not method.startswith("pissa_niter"):
        return peft_config
    logger.warning(
        f"init_lora_weights={method!r} is run as 'pissa', with the exact SVD. Loading the saved adapter would repeat "
        "the randomised SVD, and so give another model than the one that was trained."
    )
    peft_config = copy.copy(peft_config)
    peft_config.init_lora_weights = "pissa"
    return peft_config


@contextmanager
def load_renamed_weights(trainer: Any, checkpoint: str) -> Iterator[None]:
    """Wrap the trainer's loading of a checkpoint, so that weights which were saved under other names are loaded too.

    transformers saves many vision-language models and mixtures of experts with the names under which they were
    published. Its trainer then finds no such weights in the model, warns, and carries on with the initial weights. In
    that case `from_pretrained`, which does convert the names, reads the checkpoint again.
    """
    warn = trainer._issue_warnings_after_load

    def load_again_or_warn(result: Any) -> None:
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        if result.unexpected_keys and result.missing_keys and not hasattr(model, "peft_config"):
            widest = max((weight.dtype for weight in model.parameters()), key=lambda dtype: dtype.itemsize)
            with torch.random.fork_rng(devices=[]):
                saved, report = type(model).from_pretrained(checkpoint, dtype=widest, output_loading_info=True)
            if not report["missing_keys"]:  # any missing weights would have been initialised at random
                result = model.load_state_dict(saved.state_dict(), strict=False)
        warn(result)

    with patch_attributes(trainer, _issue_warnings_after_load=load_again_or_warn):
        yield
