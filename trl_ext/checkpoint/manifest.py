"""Verifies that a checkpoint is complete and undamaged, and deletes old checkpoints safely.

The manifest lists every file of a checkpoint, with its size and its checksum. It is written last, so a save that was
interrupted has none. The manifests of some older checkpoints have only sizes, and a checkpoint from stock TRL has no
manifest. Both are checked as far as that allows.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError, safe_open

from trl_ext.errors import UsageError
from trl_ext.utils.imports import find_adapter_base

FORMAT = 1
MANIFEST_NAME = "trl_ext_files.json"
DISCARDED_PREFIX = "_discarded-"
"""Is put before the name of a folder that is being deleted."""
_STOCK_TRL_FILES = (
    ("trainer_state.json",),
    ("*model*.safetensors", "*model*.bin", "pytorch_model_fsdp*", "global_step*"),
    ("optimizer*", "global_step*"),
    ("scheduler.pt", "global_step*"),
    ("rng_state*.pth",),
)
"""A complete checkpoint from stock TRL matches at least one pattern on each line."""
_RESUME_ONLY_FILES = re.compile(
    r"optimizer|scheduler|scaler|rng_state|train|trl_ext|global_step|pytorch_model_fsdp|latest"
)
"""Matches the start of the name of each file that is needed to resume, but not to load the model."""


# Writing


def write_manifest(folder: Path) -> None:
    """Write the manifest. All files are flushed to disk before it appears, so a power cut cannot leave a false one."""
    files = sorted(path for path in folder.rglob("*") if path.is_file() and not path.name.startswith(MANIFEST_NAME))
    names = [path.relative_to(folder).as_posix() for path in files]
    sizes = {name: (folder / name).stat().st_size for name in names}
    partial = folder / f"{MANIFEST_NAME}.partial"
    manifest = {"format": FORMAT, "files": sizes, "xxh3": _compute_checksums(folder, names)}
    partial.write_text(json.dumps(manifest, indent=1), encoding="utf-8")
    for path in (*files, partial):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    partial.replace(folder / MANIFEST_NAME)


def _compute_checksums(folder: Path, names: list[str]) -> dict[str, str]:
    def compute_checksum(name: str) -> str:
        with (folder / name).open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()

    with ThreadPoolExecutor(max_workers=8) as threads:
        return dict(zip(names, threads.map(compute_checksum, names), strict=True))


# Verifying


def verify_checkpoint(folder: Path, checksum_shard: slice = slice(None)) -> str | None:
    """Check the files against the manifest. Return a description of the first problem, or None if all are intact.

    Args:
        checksum_shard: The files whose checksums are compared, as a slice of all files from the largest down. Every
            file's size is always checked.

    Raises:
        UsageError: A newer version of trl-ext wrote the manifest.
    """
    if not folder.is_dir():
        return "it does not exist"
    if _is_unfinished(folder):
        return f"it has no {MANIFEST_NAME}, so its saving did not finish"
    try:
        if (folder / MANIFEST_NAME).exists():
            return _compare_with_manifest(folder, json.loads((folder / MANIFEST_NAME).read_bytes()), checksum_shard)
        for patterns in _STOCK_TRL_FILES:
            if not any(any(folder.glob(pattern)) for pattern in patterns):
                return f"it has no {patterns[0]}"
        return _find_unparsable_file(folder)
    except UsageError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        return f"it cannot be read ({error})"


def verify_files(folder: Path, is_needed: Callable[[str], bool]) -> str | None:
    """Like `verify_checkpoint`, but only for the files whose names `is_needed` accepts. The others may be missing.

    A folder without a manifest passes, unless it is a checkpoint whose saving did not finish.
    """
    if not (folder / MANIFEST_NAME).exists():
        return verify_checkpoint(folder) if folder.name.startswith("checkpoint-") and _is_unfinished(folder) else None
    try:
        manifest = json.loads((folder / MANIFEST_NAME).read_bytes())
        manifest["files"] = {name: size for name, size in manifest["files"].items() if is_needed(name)}
        return _compare_with_manifest(folder, manifest, slice(None))
    except UsageError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        return f"{MANIFEST_NAME} is damaged ({error})"


def verify_model(name: str | Path | None) -> None:
    """Raise `UsageError` if a model, or the base model of an adapter, is a damaged checkpoint.

    Any other name passes, such as a Hub id, or a folder that trl-ext did not write.
    """
    if not name or not os.path.isdir(folder := Path(name).expanduser()):
        return
    change_times = tuple(path.stat().st_ctime_ns for path in sorted(folder.iterdir()) if path.is_file())
    if problem := _verify_model_files(folder.resolve(), change_times):
        raise UsageError(
            f"The checkpoint {folder} is not intact: {problem}. Name another checkpoint. "
            f"If you changed a file on purpose, remove its entry from `files` in {MANIFEST_NAME}."
        )
    base = None
    with suppress(UsageError, OSError, TypeError):  # loading the adapter will report a bad config
        base = find_adapter_base(str(folder))
    if base and Path(base).resolve() != folder.resolve():
        verify_model(base)


@cache
def _verify_model_files(folder: Path, _change_times: tuple[int, ...]) -> str | None:
    """Verify the files that loading the model reads.

    A model is verified several times before it loads, so the result is cached until a file's change time differs.
    """
    return verify_files(folder, lambda name: not _RESUME_ONLY_FILES.match(name))


def _compare_with_manifest(folder: Path, manifest: dict[str, Any], checksum_shard: slice) -> str | None:
    if manifest["format"] > FORMAT:
        raise UsageError(f"{folder} was written by a newer trl-ext. Upgrade trl-ext to resume from it.")
    sizes = manifest["files"]
    for name, size in sizes.items():
        if not (folder / name).is_file():
            return f"it has no {name}"
        if (folder / name).stat().st_size != size:
            return f"{name} is not the size that it was saved with"
    if "xxh3" not in manifest:
        return _find_unparsable_file(folder)
    largest_first = sorted(sizes, key=sizes.get, reverse=True)
    for name, checksum in _compute_checksums(folder, largest_first[checksum_shard]).items():
        if checksum != manifest["xxh3"].get(name):
            return f"{name} is damaged: it does not match its checksum"
    return None


def _find_unparsable_file(folder: Path) -> str | None:
    """Describe any damage that shows without checksums: invalid JSON in a state file, or a bad safetensors header."""
    for path in (*folder.glob("*_state.json"), *folder.glob("trl_ext/*"), *folder.glob("*.safetensors")):
        try:
            if path.suffix == ".json":
                json.loads(path.read_bytes())
            elif path.suffix == ".safetensors":
                safe_open(path, "pt")
        except (ValueError, SafetensorError) as error:
            return f"{path.relative_to(folder)} is damaged ({error})"
    return None


def _is_unfinished(folder: Path) -> bool:
    """Return whether trl-ext began to save this checkpoint, but did not get as far as the manifest."""
    return not (folder / MANIFEST_NAME).exists() and any(folder.glob("trl_ext*"))


# Listing and deleting


def list_checkpoints(output_dir: Path) -> list[Path]:
    """Return the checkpoint folders, complete or not, from the highest step down."""
    folders = [path for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(folders, key=_parse_step, reverse=True)


def rotate_checkpoints(newest: Path, limit: int | None, best: str | None, damaged: Collection[Path] = ()) -> None:
    """Delete checkpoints until at most `limit` remain. `newest` and `best` are always kept, even beyond the limit.

    Unfinished saves are deleted, and do not count towards the limit. Of the rest, those known to be `damaged` go first,
    then any with a higher step than `newest`, and then the oldest. Without a limit, nothing is deleted.
    """
    if not limit or limit < 0:
        return
    protected = {newest.name, Path(best or newest).name}
    others = [path for path in list_checkpoints(newest.parent) if path.name not in protected]
    unfinished = [path for path in others if _is_unfinished(path)]
    by_priority = [path for path in others if path not in unfinished]
    by_priority.sort(key=lambda path: (path.resolve() in damaged, _parse_step(path) > _parse_step(newest)))
    half_deleted = list(newest.parent.glob(f"{DISCARDED_PREFIX}*"))
    for path in half_deleted + unfinished + by_priority[max(limit - len(protected), 0) :]:
        with suppress(OSError):  # another node may be deleting it too, and a checkpoint that stays does no harm
            delete_path(path)


def delete_path(path: Path) -> None:
    """Delete a file or a folder. A folder is renamed first, since a half-deleted one might pass for a checkpoint."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    if not path.name.startswith(DISCARDED_PREFIX):
        path = path.rename(path.with_name(f"{DISCARDED_PREFIX}{path.name}"))
    shutil.rmtree(path, ignore_errors=True)


def _parse_step(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])
