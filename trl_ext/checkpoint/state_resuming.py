"""Saves checkpoints whole, and finds the last whole one."""

import zlib
from contextlib import suppress
from pathlib import Path

import transformers

from trl_ext.checkpoint import manifest
from trl_ext.errors import UsageError
from trl_ext.utils.distributed import Ranks

_passed_over: set[Path] = set()
"""Checkpoints that this process found not to be whole. None may take a good one's place under `save_total_limit`."""


def choose_checkpoint(
    wanted: str | Path | bool, output_dir: str, ranks: Ranks | None = None, checksum_shard: slice = slice(0)
) -> tuple[Path, list[str]]:
    """The checkpoint that `resume_from_checkpoint` means, and a line for each newer one that is passed over.

    The `ranks` that are about to resume share the checksums out. Without them, only a `share` of those is compared.
    """
    folders = manifest.list_checkpoints(Path(output_dir)) if wanted is True else [Path(str(wanted)).expanduser()]
    folders = ranks.broadcast(folders) if ranks else folders
    skipped: list[str] = []
    for folder in folders:
        fault = _fault_on_any_rank(folder, ranks) if ranks else _fault(folder, checksum_shard)
        if fault is None:
            return folder, skipped
        _passed_over.add(folder.resolve())
        skipped.append(f"{folder} is not whole: {fault}.")
    cure = "Name another, or start afresh." if skipped else "Start afresh, without resume_from_checkpoint."
    where = f" in {output_dir}" if wanted is True else ""
    raise UsageError(" ".join([f"There is no whole checkpoint{where} to resume from.", *skipped[:1], cure]))


def _fault_on_any_rank(folder: Path, ranks: Ranks) -> str | None:
    """Ranks that see the same manifest share its files out. Nodes with disks of their own each have another."""
    listing = None
    with suppress(OSError):
        listing = zlib.crc32((folder / manifest.MANIFEST_NAME).read_bytes())
    listings = ranks.gather([listing])
    share = slice(listings[: ranks.index].count(listing), None, listings.count(listing))
    with ranks.propagate_errors():
        fault = _fault(folder, share)
    return next(filter(None, ranks.gather([fault])), None)


def _fault(folder: Path, share: slice) -> str | None:
    if fault := manifest.verify_checkpoint(folder, share):
        return fault
    try:  # without a checksum, a changed byte may have left it valid JSON
        state = transformers.TrainerState.load_from_json(folder / "trainer_state.json")
    except (OSError, ValueError, TypeError) as error:
        return f"trainer_state.json is damaged ({error})"
    numbers = isinstance(state.global_step, int) and isinstance(state.epoch, int | float)
    if not numbers or "TrainerControl" not in state.stateful_callbacks:
        return "trainer_state.json is damaged"
    return None


def read_global_step(folder: Path) -> int:
    """The optimiser steps that had been taken when this checkpoint was saved."""
    return int(transformers.TrainerState.load_from_json(folder / "trainer_state.json").global_step)


def finalize_checkpoint(folder: Path, limit: int | None, best: str | None) -> None:
    """Mark a checkpoint that every rank has written as whole, and only then delete those beyond `limit`."""
    manifest.write_manifest(folder)
    _passed_over.discard(folder.resolve())
    manifest.rotate_checkpoints(folder, limit, best, _passed_over)
