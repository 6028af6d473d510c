"""Starts one process for each device with torchrun or accelerate, from the same recipe keys that `trl grpo` takes."""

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
"""Set in the environment of launched processes, so that they do not launch again."""


@dataclass(frozen=True)
class Launcher:
    """A torchrun or accelerate command that is ready to run."""

    command: list[str]
    """The launcher's Python module, followed by its flags."""
    processes: int
    """The number of processes on all machines together."""
    environment: dict[str, str]
    """The environment from before any `GRPOConfig` was built, since building one sets variables for this process."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Accelerate's config file, with its FSDP and DeepSpeed sections flattened, overridden by the recipe's keys."""

    def run(self, arguments: Sequence[str]) -> None:
        """Replace this process with the launcher, so that signals and the exit status pass straight through."""
        argv = [sys.executable, "-m", *self.command, "-m", "trl_ext", *arguments]
        os.execve(sys.executable, argv, self.environment | {_LAUNCHED_VARIABLE: "1"})


def split_launcher(values: Mapping[str, Any]) -> tuple[dict[str, Any], Launcher | None]:
    """Return the recipe without the launcher's keys, and the launcher, or None if this process can train directly.

    Accelerate is used if the recipe has a key that torchrun lacks, or if the recipe has no launcher keys and the user
    has a default accelerate config. Otherwise torchrun is used for any launcher key, or for several devices.
    """
    torchrun_keys, launcher_keys = _keys_by_launcher()[0], launcher_only_keys()
    options = {key: value for key, value in values.items() if key in launcher_keys}
    recipe = {key: value for key, value in values.items() if key not in options}
    if os.environ.keys() & {"LOCAL_RANK", _LAUNCHED_VARIABLE}:
        return recipe, None
    devices = 1 if str(values.get("use_cpu")).lower() == "true" else max(torch.accelerator.device_count(), 1)
    if options.keys() - torchrun_keys or (not options and Path(default_config_file).is_file()):
        return recipe, _accelerate_launcher(options, devices)
    if not options and devices == 1:
        return recipe, None
    options = {"nproc_per_node": devices} | options
    processes = _parse_count(options["nproc_per_node"], devices) * _parse_count(options.get("nnodes"), 1)
    return recipe, Launcher(["torch.distributed.run", *_to_flags(options)], processes, dict(os.environ))


def launcher_only_keys() -> set[str]:
    """Return the keys of a recipe that only a launcher reads."""
    return {key for keys in _keys_by_launcher() for key in keys if not schema.is_known_key(key)}


@cache
def _keys_by_launcher() -> tuple[set[str], set[str]]:
    """Return the names of torchrun's options, and the names of accelerate's options."""
    parsers = get_args_parser(), launch_command_parser()
    torchrun, accelerate = (set(vars(parser.parse_args(["script"]))) for parser in parsers)
    return torchrun, accelerate | {"accelerate_config"}


def _accelerate_launcher(options: dict[str, Any], devices: int) -> Launcher:
    """Build the accelerate command. `accelerate_config` names a config of ours, a config of TRL's, or a file."""
    if name := options.pop("accelerate_config", None):
        config_folders = loader.shipped_recipes_folder() / "accelerate", resources.files("trl") / "accelerate_configs"
        options["config_file"] = next(
            (str(file) for folder in config_folders if (file := folder / f"{name}.yaml").is_file()), name
        )
    from_file: dict[str, Any] = {}
    if "config_file" in options or Path(default_config_file).is_file():
        try:
            from_file = load_config_from_file(options.get("config_file")).to_dict()
        except (OSError, ValueError, TypeError, AttributeError, yaml.YAMLError) as error:
            raise UsageError(f"Cannot read the accelerate configuration: {error}") from None
    command = ["accelerate.commands.launch", *_to_flags(options)]
    settings = from_file | from_file.get("fsdp_config", {}) | from_file.get("deepspeed_config", {}) | options
    processes = _parse_count(options.get("num_processes"), _parse_count(from_file.get("num_processes"), devices))
    return Launcher(command, processes, dict(os.environ), settings)


def _parse_count(value: object, default: int) -> int:
    """Return `value` as a positive integer, or else `default`. Launchers also accept words such as `auto`."""
    return int(str(value)) if str(value).isdecimal() and int(str(value)) else default


def _to_flags(options: Mapping[str, Any]) -> list[str]:
    return [f"--{key}" if value is True else f"--{key}={value}" for key, value in options.items() if value is not False]
