"""Starts one process for each device, as `trl grpo` does, from the same keys."""

import os
import sys
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import torch

from trl_ext.recipe import schema


def split(values: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The recipe without its launcher's keys, and the launcher's command, if one is needed."""
    others = {key: value for key, value in values.items() if not schema.known(key)}
    torchrun, accelerate = _launcher_keys() if others else (set[str](), set[str]())
    keys = {key: value for key, value in others.items() if key in torchrun | accelerate}
    recipe = {key: value for key, value in values.items() if key not in keys}
    devices = 1 if str(values.get("use_cpu")).lower() == "true" else max(torch.accelerator.device_count(), 1)
    if os.environ.keys() & {"LOCAL_RANK", "TRL_EXT_LAUNCHED"} or (not keys and devices == 1):
        return recipe, []
    if keys.keys() <= torchrun:
        return recipe, ["torch.distributed.run", *_flags({"nproc_per_node": devices} | keys)]
    if config := keys.pop("accelerate_config", None):
        packaged = resources.files("trl") / "accelerate_configs" / f"{config}.yaml"
        keys["config_file"] = packaged if packaged.is_file() else config
    return recipe, ["accelerate.commands.launch", *_flags(keys)]


def run(launcher: Sequence[str], arguments: Sequence[str]) -> None:
    """Replace this process with the launcher, so that signals and the exit status pass straight through."""
    environment = os.environ | {"TRL_EXT_LAUNCHED": "1"}
    os.execve(sys.executable, [sys.executable, "-m", *launcher, "-m", "trl_ext", *arguments], environment)


def _launcher_keys() -> tuple[set[str], set[str]]:
    from accelerate.commands.launch import launch_command_parser
    from torch.distributed.run import get_args_parser

    torchrun, accelerate = (
        set(vars(parser.parse_args(["script"]))) for parser in (get_args_parser(), launch_command_parser())
    )
    return torchrun, accelerate | {"accelerate_config"}


def _flags(keys: Mapping[str, Any]) -> list[str]:
    return [f"--{key}" if value is True else f"--{key}={value}" for key, value in keys.items() if value is not False]
