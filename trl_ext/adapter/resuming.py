"""Saves checkpoints whole, and finds the last whole one."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers

from trl_ext.adapter.ranks import Ranks
from trl_ext.engine import manifest
from trl_ext.errors import UsageError
from trl_ext.patching import patched


def choose(wanted: str | Path | bool, output_dir: str, ranks: Ranks | None = None) -> tuple[Path, list[str]]:
    """The checkpoint that `resume_from_checkpoint` means, and a line for each newer one that is passed over."""
    folders = manifest.listed(Path(output_dir)) if wanted is True else [Path(str(wanted)).expanduser()]
    folders = ranks.first(folders) if ranks else folders
    skipped: list[str] = []
    for folder in folders:
        faults = ranks.gather([manifest.fault(folder)]) if ranks else [manifest.fault(folder)]
        if not any(faults):
            return folder, skipped
        skipped.append(f"{folder} is not whole: {next(filter(None, faults))}.")
    cure = "Name another, or start afresh." if skipped else "Start afresh, without resume_from_checkpoint."
    where = f" in {output_dir}" if wanted is True else ""
    raise UsageError(" ".join([f"There is no whole checkpoint{where} to resume from.", *skipped[:1], cure]))


def save_whole(trainer: Any, folder: Path, ours: Callable[[], None], theirs: Callable[[], None]) -> None:
    """Older checkpoints are deleted, and this one is uploaded, only once every rank has written its part of it."""
    args, ranks, uploads = trainer.args, Ranks(trainer.accelerator), list[str]()
    with ranks.together():
        ours()
    with (
        patched(transformers.trainer, rotate_checkpoints=lambda **_: None),
        patched(trainer, _push_from_checkpoint=uploads.append),
    ):
        theirs()  # it has collectives of its own, so an error here just ends the process, and the launcher the others
    ranks.agree()
    with ranks.together():
        if args.should_save:
            manifest.seal(folder)
            manifest.rotate(folder, args.save_total_limit, trainer.state.best_model_checkpoint)
    for path in uploads:
        trainer._push_from_checkpoint(path)
