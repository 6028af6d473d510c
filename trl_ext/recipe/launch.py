"""Starts one process for each device, as `trl grpo` does, from the same keys."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import torch
import yaml
from accelerate.commands.config import default_config_file, load_config_from_file
from accelerate.commands.launch import launch_command_parser
from torch.distributed.run import get_args_parser

from trl_ext.errors import UsageError
from trl_ext.recipe import loader, schema

_LAUNCHED_VARIABLE = "TRL_EXT_LAUNCHED"


@dataclass(frozen=True)
class Launcher:
    command: list[str]
    processes: int
    environment: dict[str, str]
    """As it was before any configuration was built, since that sets variables for the current process."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Accelerate's: those of its file, with the sections for FSDP and DeepSpeed flattened, and then the recipe's."""

    def run(self, arguments: Sequence[str]) -> None:
        """Replace this process with the launcher, so that signals and the exit status pass straight through."""
        argv = [sys.executable, "-m", *self.command, "-m", "trl_ext", *arguments]
        os.execve(sys.executable, argv, self.environment | {_LAUNCHED_VARIABLE: "1"})


@cache
def _keys_by_launcher() -> tuple[set[str], set[str]]:
    """Those of torchrun, and those of accelerate."""
    parsers = get_args_parser(), launch_command_parser()
    torchrun, accelerate = (set(vars(parser.parse_args(["script"]))) for parser in parsers)
    return torchrun, accelerate | {"accelerate_config"}


def launcher_only_keys() -> set[str]:
    """The keys of a recipe that only a launcher reads."""
    return {key for keys in _keys_by_launcher() for key in keys if not schema.is_known_key(key)}


def split_launcher(values: Mapping[str, Any]) -> tuple[dict[str, Any], Launcher | None]:
    """The recipe without its launcher's keys, and the launcher, if one is needed."""
    torchrun, launching = _keys_by_launcher()[0], launcher_only_keys()
    keys = {key: value for key, value in values.items() if key in launching}
    recipe = {key: value for key, value in values.items() if key not in keys}
    if os.environ.keys() & {"LOCAL_RANK", _LAUNCHED_VARIABLE}:
        return recipe, None
    devices = 1 if str(values.get("use_cpu")).lower() == "true" else max(torch.accelerator.device_count(), 1)
    if keys.keys() - torchrun or (not keys and Path(default_config_file).is_file()):
        return recipe, _accelerate_launcher(keys, devices)
    if not keys and devices == 1:
        return recipe, None
    keys = {"nproc_per_node": devices} | keys
    processes = _parse_count(keys["nproc_per_node"], devices) * _parse_count(keys.get("nnodes"), 1)
    return recipe, Launcher(["torch.distributed.run", *_to_flags(keys)], processes, dict(os.environ))


def _accelerate_launcher(keys: dict[str, Any], devices: int) -> Launcher:
    if name := keys.pop("accelerate_config", None):
        homes = loader.shipped_recipes_folder() / "accelerate", resources.files("trl") / "accelerate_configs"
        keys["config_file"] = next((str(f) for home in homes if (f := home / f"{name}.yaml").is_file()), name)
    saved: dict[str, Any] = {}
    if "config_file" in keys or Path(default_config_file).is_file():
        try:
            saved = load_config_from_file(keys.get("config_file")).to_dict()
        except (OSError, ValueError, TypeError, AttributeError, yaml.YAMLError) as error:
            raise UsageError(f"Cannot read the accelerate configuration: {error}") from None
    command = ["accelerate.commands.launch", *_to_flags(keys)]
    settings = saved | saved.get("fsdp_config", {}) | saved.get("deepspeed_config", {}) | keys
    processes = _parse_count(keys.get("num_processes"), _parse_count(saved.get("num_processes"), devices))
    return Launcher(command, processes, dict(os.environ), settings)


def _parse_count(value: object, otherwise: int) -> int:
    """Launchers also take words, such as `auto`."""
    return int(str(value)) if str(value).isdecimal() and int(str(value)) else otherwise


def _to_flags(keys: Mapping[str, Any]) -> list[str]:
    return [f"--{key}" if value is True else f"--{key}={value}" for key, value in keys.items() if value is not False]
