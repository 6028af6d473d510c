"""Turns a policy that FSDP 2 or DeepSpeed manages into a plain module with whole weights, for the group sampler.

The ranks differ in how many forward passes they need to sample, and a pass may be captured in a CUDA graph. So no
pass may communicate with another rank, or wait for another stream.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from trl_ext.utils.devices import free_memory
from trl_ext.utils.distributed import Ranks, without_fsdp_wrapper
from trl_ext.utils.patching import patch_attributes

_SHARDING_PACKAGES = ("torch.distributed.fsdp.", "deepspeed.")
_MAX_SHARE_OF_FREE_MEMORY = 2 / 3
"""What whole weights may take. The rest is for FSDP's buffer while it gathers, and then for the sampler's KV cache."""


def why_weights_cannot_be_gathered(trainer: Any) -> str | None:
    """Return the reason that `gather_weights` cannot be used in this run, or None. Every rank must call this."""
    if trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2:
        return "FSDP 1 manages the weights, and only FSDP 2 and DeepSpeed are supported"
    if _get_zero3_weights(trainer) and not trainer.args.ds3_gather_for_generation:
        return "ds3_gather_for_generation is false, and the sampler needs whole weights"
    if not has_room_for_weights(trainer):
        return "the whole weights would not fit into a device's memory beside FSDP's shards"
    return None


def has_room_for_weights(trainer: Any) -> bool:
    """Return whether every rank has room for `gather_weights`, and for sampling afterwards. Every rank must call this.

    Only FSDP can lack it. Under ZeRO 3, TRL gathers all the weights for `generate` too.
    """
    if not trainer.is_fsdp_enabled:
        return True
    free_gathered_weights(trainer)
    accelerator = trainer.accelerator
    dtype = getattr(accelerator.state.fsdp_plugin.mixed_precision_policy, "param_dtype", None)
    weights = [weight for weight in trainer.model.parameters() if isinstance(weight, DTensor)]
    needed = sum(weight.numel() * (dtype or weight.dtype).itemsize for weight in weights)
    return all(Ranks(accelerator).gather([needed <= _MAX_SHARE_OF_FREE_MEMORY * free_memory(accelerator.device)]))


@contextmanager
def gather_weights(trainer: Any) -> Iterator[None]:
    """Within the block, make the policy a plain module with whole weights, which must not be changed or trained.

    Every rank must enter the block, and each may leave it on its own. Without sharding, nothing changes.
    """
    if not trainer.is_fsdp_enabled and not trainer.is_deepspeed_enabled:
        yield
        return
    with ExitStack() as stack:
        free_gathered_weights(trainer)
        if zero3_weights := _get_zero3_weights(trainer):
            import deepspeed

            stack.enter_context(deepspeed.zero.GatheredParameters(zero3_weights))
            stack.enter_context(patch_attributes(trainer.args, ds3_gather_for_generation=False))  # or TRL would, too
        for module in _get_fsdp_modules(trainer):
            stack.callback(module.reshard)
            module.unshard()
        for module in trainer.model.modules():
            stack.enter_context(_suspend_sharding_hooks(module._forward_pre_hooks))
            stack.enter_context(_suspend_sharding_hooks(module._forward_hooks))
            # FSDP's activation checkpointing reads the device's random state, even without gradients.
            if (inner := module._modules.get("_checkpoint_wrapped_module")) is not None:
                stack.enter_context(patch_attributes(module, forward=inner))
        # By default, `generate` on a sharded model waits for the other ranks at every token.
        model = trainer.accelerator.unwrap_model(trainer.model)
        generate = partial(without_fsdp_wrapper(model.generate), synced_gpus=False)
        stack.enter_context(patch_attributes(model, generate=generate))
        yield


def free_gathered_weights(trainer: Any) -> None:
    """Free the whole weights that FSDP 2 or ZeRO 3 has kept from a forward pass, or is fetching for the next."""
    for module in _get_fsdp_modules(trainer):
        module.reshard()
    # The engine has a method of this name too, which also runs the garbage collector.
    optimizer = getattr(trainer.model_wrapped, "optimizer", None) if trainer.is_deepspeed_enabled else None
    if optimizer is not None and hasattr(optimizer, "empty_partition_cache"):
        optimizer.empty_partition_cache()


def _get_fsdp_modules(trainer: Any) -> list[Any]:
    return [module for module in trainer.model.modules() if isinstance(module, FSDPModule)]


def _get_zero3_weights(trainer: Any) -> list[torch.nn.Parameter]:
    return [weight for weight in trainer.model.parameters() if hasattr(weight, "ds_id")]


@contextmanager
def _suspend_sharding_hooks(hooks: dict[int, Any]) -> Iterator[None]:
    """Within the block, take FSDP's and DeepSpeed's hooks out of one of a module's tables of hooks.

    The table is changed in place, because other hooks may be added or removed for good in the block.
    """
    order = list(hooks)
    keys = [key for key in order if str(getattr(hooks[key], "__module__", "")).startswith(_SHARDING_PACKAGES)]
    suspended = {key: hooks.pop(key) for key in keys}
    try:
        yield
    finally:
        current = suspended | hooks
        hooks.clear()
        hooks.update({key: current[key] for key in order if key in current} | current)
