"""FSDP and DeepSpeed on two ranks of a machine that has no GPU, or only one."""

import copy
import os
import sys
import tempfile
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import torch
import yaml
from accelerate import DistributedType, PartialState
from torch.distributed.tensor import DTensor


def _shipped(name):
    file = Path(__file__).parents[2] / "recipes" / "accelerate" / f"{name}.yaml"
    return yaml.safe_load(file.read_text())[f"{name}_config"]


def _zero(stage):
    automatic = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    sharding = {"stage": stage, "reduce_bucket_size": 4096, "allgather_bucket_size": 4096}  # the defaults take 2 GB
    if stage == 3:  # by default, weights as small as these would stay whole
        sharding |= {"stage3_param_persistence_threshold": 0, "stage3_gather_16bit_weights_on_model_save": True}
    config = dict.fromkeys([*automatic, "gradient_clipping"], "auto")
    return {"deepspeed": config | {"bf16": {"enabled": "auto"}, "zero_optimization": sharding}}


_FSDP_1 = {"version": 1, "reshard_after_forward": "full_shard", "sync_module_states": False}
STACKS = {
    "fsdp1": {"fsdp": True, "fsdp_config": _FSDP_1},
    "fsdp2": {"fsdp": True, "fsdp_config": _shipped("fsdp")},
    "zero1": _zero(1),
    "zero2": _zero(2),
    "zero3": _zero(3),
}


def settings_of(stack, offload=False):
    """The trainer's settings for a stack, as a copy, since transformers writes into them."""
    settings = copy.deepcopy(STACKS[stack]) | {"use_cpu": False}
    if offload:
        settings["deepspeed"]["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
        settings["deepspeed"]["zero_force_ds_cpu_optimizer"] = False  # DeepSpeed would compile its own
    return settings


@contextmanager
def cpus_as_accelerators(stack):
    """accelerate offers both stacks only on accelerators, so it is told that it has some."""
    with ExitStack() as shims:
        shims.enter_context(mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE="cpu", DS_ACCELERATOR="cpu"))
        shims.enter_context(warnings.catch_warnings(action="ignore", category=FutureWarning))  # at every collective
        backend = ("gloo", DistributedType.MULTI_GPU)
        shims.enter_context(mock.patch.object(PartialState, "_prepare_backend", return_value=backend))
        shims.enter_context(mock.patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True))
        if stack == "fsdp1":  # to save a tensor, it moves it to the CPU, and then frees or reuses the original
            shims.enter_context(mock.patch.object(torch.Tensor, "cpu", torch.Tensor.clone))
            shims.enter_context(mock.patch("torch.distributed.fsdp._flat_param.FlatParamHandle.to_cpu", nullcontext))
        if "deepspeed" in STACKS[stack]:  # it would compile collectives that go through shared memory
            shims.enter_context(mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None))
        yield


def gpu_for_each_rank():
    """NCCL refuses two ranks of one machine on one GPU, so there each is told that it has a machine of its own."""
    if torch.cuda.device_count() > 1:
        return nullcontext()
    machine = {"NCCL_HOSTID": f"machine-{os.environ['RANK']}", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    return mock.patch.dict(os.environ, machine, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def deepspeed_as_launched():
    """`accelerate launch` hands the shipped file over in the environment, and not in the trainer's settings."""
    stage = _shipped("deepspeed")["zero_stage"]
    return mock.patch.dict(os.environ, ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_DEEPSPEED_ZERO_STAGE=str(stage))


@contextmanager
def deepspeed_numbered(version):
    """The installed DeepSpeed's metadata gives this version."""
    with tempfile.TemporaryDirectory() as folder, mock.patch("sys.path", [folder, *sys.path]):
        metadata = Path(folder, f"deepspeed-{version}.dist-info", "METADATA")
        metadata.parent.mkdir()
        metadata.write_text(f"Name: deepspeed\nVersion: {version}\n")
        yield


def numbers_held(stack, trainer):
    """How many trained weights this rank holds. Of ZeRO 1 and 2, which shard only the optimiser's copy, that copy."""
    if stack in ("zero1", "zero2"):
        return sum(part.numel() for part in trainer.model_wrapped.optimizer.single_partition_of_fp32_groups)
    if stack == "zero3":
        return sum(weight.ds_tensor.numel() for weight in trainer.model.parameters() if weight.requires_grad)
    trained = [weight for group in trainer.optimizer.param_groups for weight in group["params"]]
    return sum((weight.to_local() if isinstance(weight, DTensor) else weight).numel() for weight in trained)
