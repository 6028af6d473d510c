"""Where FSDP and DeepSpeed rely on TRL's loop, which makes one backward pass in every micro-step."""

from importlib.metadata import version
from typing import Any

from packaging.version import Version

from trl_ext.errors import UsageError


def check_deepspeed_keeps_every_pass(args: Any) -> None:
    """Before 0.19, ZeRO 2 with an offloaded optimiser adds up two backward passes at most, and raises no error."""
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
    """Give an optimiser that has had only empty batches its state, at step 0.

    To save such an optimiser, FSDP 2 would make it take a step on zeros. Adam would count that step, and its
    correction of the bias would be out for the rest of the run.
    """
    if not trainer.accelerator.is_fsdp2 or trainer.optimizer.state:
        return
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict  # slow to import
    from torch.distributed.fsdp import FSDPModule

    for module in trainer.model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # with no backward pass, the outermost weights are still gathered
    optimizer = trainer.optimizer.optimizer  # beneath accelerate's wrapper
    get_optimizer_state_dict(trainer.model, optimizer)  # takes that step
    for state in optimizer.state.values():
        if "step" in state:
            state["step"] *= 0
