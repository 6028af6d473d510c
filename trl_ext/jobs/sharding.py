"""What a launch spreads over its GPUs, read from the recipe and from accelerate's settings."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from trl_ext.errors import UsageError
from trl_ext.recipe.parsing import parse_override

_FSDP_STAGES = {"no_shard": 0, "shard_grad_op": 2, "hybrid_shard_zero2": 2, "false": 2}
"""By `reshard_after_forward`. Any other value shards the weights too."""


@dataclass(frozen=True)
class Sharding:
    backend: Literal["DDP", "FSDP 1", "FSDP 2", "DeepSpeed"] = "DDP"
    stage: int = 0
    """As ZeRO counts: 1 spreads the optimiser's state, 2 the gradients too, and 3 the weights too."""
    shards: int = 1
    """The GPUs that share one copy."""
    offloads_optimizer: bool = False
    offloads_weights: bool = False

    @classmethod
    def from_settings(cls, values: Mapping[str, Any], launch: Mapping[str, Any], processes: int) -> "Sharding":
        """`values` are a recipe's, and `launch` is `Launcher.settings`."""
        launch = {key: parse_override(value, key) for key, value in launch.items()}
        kind, file = launch.get("distributed_type"), values.get("deepspeed") or launch.get("deepspeed_config_file")
        if isinstance(file, str | dict):
            zero = _read_settings(file).get("zero_optimization", {})
            devices = ((zero.get(key) or {}).get("device") for key in ("offload_optimizer", "offload_param"))
            return _deepspeed_sharding(zero.get("stage", 0), processes, *devices)
        if kind == "DEEPSPEED" or launch.get("use_deepspeed"):
            devices = (launch.get(key) for key in ("offload_optimizer_device", "offload_param_device"))
            return _deepspeed_sharding(launch.get("zero_stage", 2), processes, *devices)
        if kind == "FSDP" or launch.get("use_fsdp") or values.get("fsdp"):
            settings = launch | _read_settings(values.get("fsdp_config") or {})
            for strategy in _FSDP_STAGES.keys() & str(values.get("fsdp")).split():  # as in `fsdp: shard_grad_op`
                settings["sharding_strategy"] = strategy
            return _fsdp_sharding({key.removeprefix("fsdp_"): value for key, value in settings.items()}, processes)
        return cls()

    @property
    def is_fsdp(self) -> bool:
        return self.backend.startswith("FSDP")

    def fraction_held(self, stage: int) -> float:
        """One GPU's part of what is spread from this stage on."""
        return 1 / self.shards if self.stage >= stage else 1.0


def _deepspeed_sharding(stage: Any, processes: int, *offload_devices: str | None) -> Sharding:
    optimizer, weights = (device in ("cpu", "nvme") for device in offload_devices)
    return Sharding("DeepSpeed", stage if isinstance(stage, int) else 2, processes, optimizer, weights and stage == 3)


def _fsdp_sharding(settings: Mapping[str, Any], processes: int) -> Sharding:
    strategy = str(settings.get("sharding_strategy") or settings.get("reshard_after_forward")).lower()
    if strategy.startswith("hybrid"):  # each machine holds a copy
        processes = max(processes // int(settings.get("num_machines", 1)), 1)
    offloads = bool(settings.get("offload_params") or settings.get("cpu_offload"))
    stack: Literal["FSDP 1", "FSDP 2"] = "FSDP 1" if str(settings.get("version")) == "1" else "FSDP 2"
    return Sharding(stack, _FSDP_STAGES.get(strategy, 3), processes, offloads, offloads)


def _read_settings(settings: str | Mapping[str, Any]) -> dict[str, Any]:
    """Of a key that holds settings, as such or as JSON, or names their JSON file."""
    if not isinstance(settings, str):
        return dict(settings)
    try:
        return dict(json.loads(settings if settings.startswith("{") else Path(settings).read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"Cannot read {settings}, which must be a JSON file of settings. {error}") from None
