"""Keeps an earlier run in `output_dir` from being lost, or mixed up with a new one."""

import shutil
from pathlib import Path
from typing import Any

from trl_ext.analysis import folder
from trl_ext.errors import UsageError

_OF_A_RUN = (
    *("checkpoint-[0-9]*", "config.json", "adapter_config.json", "trainer_state.json"),
    *("model*.safetensors*", "adapter_model.safetensors", folder.RUN),
)


def earlier_run(args: Any) -> list[Path]:
    """What a fresh run would have to remove."""
    patterns = () if args.resume_from_checkpoint else _OF_A_RUN
    return [path for pattern in patterns for path in sorted(Path(args.output_dir).glob(pattern))]


def check(args: Any, model_name: str, overwrite: bool) -> None:
    found = earlier_run(args)
    if found and not overwrite:
        raise UsageError(
            f"{args.output_dir} holds an earlier run ({found[0].name}). "
            "Set another output_dir, or add --resume_from_checkpoint or --overwrite_output_dir."
        )
    if found and Path(model_name).resolve().is_relative_to(Path(args.output_dir).resolve()):
        raise UsageError(f"Overwriting {args.output_dir} would delete the model {model_name}. Set another output_dir.")


def clear(args: Any) -> None:
    for path in earlier_run(args) if args.should_save else ():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
