"""Tells a whole checkpoint from one that was cut short, has lost a file, or was damaged afterwards.

The manifest lists every file with its size and its checksum, and is written last. An older one has only the sizes.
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

FORMAT = 1
MANIFEST_NAME = "trl_ext_files.json"
DISCARDED_PREFIX = "_discarded-"
"""Goes before the name of a checkpoint that is being deleted."""
_STOCK = (  # a checkpoint of stock TRL has no manifest, but one of each of these
    ("trainer_state.json",),
    ("*model*.safetensors", "*model*.bin", "pytorch_model_fsdp*", "global_step*"),
    ("optimizer*", "global_step*"),
    ("scheduler.pt", "global_step*"),
    ("rng_state*.pth",),
)
_TRAINING_STATE = re.compile(
    r"optimizer|scheduler|scaler|rng_state|train|trl_ext|global_step|pytorch_model_fsdp|latest"
)
"""How the names start of the files that only a resume reads."""


def write_manifest(folder: Path) -> None:
    """Flush the files to the disk, and then list them, so that a loss of power cannot leave a false manifest."""
    files = sorted(path for path in folder.rglob("*") if path.is_file() and not path.name.startswith(MANIFEST_NAME))
    names = [path.relative_to(folder).as_posix() for path in files]
    sizes = {name: (folder / name).stat().st_size for name in names}
    partial = folder / f"{MANIFEST_NAME}.partial"
    listing = {"format": FORMAT, "files": sizes, "xxh3": _compute_checksums(folder, names)}
    partial.write_text(json.dumps(listing, indent=1), encoding="utf-8")
    for path in (*files, partial):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    partial.replace(folder / MANIFEST_NAME)


def verify_checkpoint(folder: Path, checksum_shard: slice = slice(None)) -> str | None:
    """Why the checkpoint cannot be resumed from, if it cannot.

    Every file's size is checked, and the contents of a `share` of them, counted from the largest.
    """
    if not folder.is_dir():
        return "it does not exist"
    if _is_unfinished(folder):
        return f"it has no {MANIFEST_NAME}, so its saving did not finish"
    try:
        if (folder / MANIFEST_NAME).exists():
            return _listed_fault(folder, json.loads((folder / MANIFEST_NAME).read_bytes()), checksum_shard)
        for patterns in _STOCK:
            if not any(any(folder.glob(pattern)) for pattern in patterns):
                return f"it has no {patterns[0]}"
        return _unreadable(folder)
    except UsageError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        return f"it cannot be read ({error})"


def verify_model(name: str | Path | None) -> None:
    """Refuse a model, or an adapter's base, that is a damaged checkpoint. Any other name passes."""
    if not name or not os.path.isdir(folder := Path(name).expanduser()):
        return
    times = tuple(path.stat().st_ctime_ns for path in sorted(folder.iterdir()) if path.is_file())
    if problem := _model_fault(folder.resolve(), times):
        raise UsageError(
            f"The checkpoint {folder} is not whole: {problem}. Name another. "
            f"If you changed a file on purpose, take it out of `files` in {MANIFEST_NAME}."
        )
    base = None
    with suppress(OSError, ValueError, LookupError, TypeError):  # whatever loads the adapter reports that
        base = json.loads((folder / "adapter_config.json").read_bytes())["base_model_name_or_path"]
    if isinstance(base, str) and Path(base).resolve() != folder.resolve():
        verify_model(base)


@cache
def _model_fault(folder: Path, _times: tuple[int, ...]) -> str | None:
    """Several checks precede one load. The files are read again only if they have changed since."""
    return verify_files(folder, lambda name: not _TRAINING_STATE.match(name))


def verify_files(folder: Path, is_read: Callable[[str], bool]) -> str | None:
    """Why some files of a checkpoint cannot be trusted, if its manifest shows that. Others may have been deleted."""
    if not (folder / MANIFEST_NAME).exists():
        return verify_checkpoint(folder) if folder.name.startswith("checkpoint-") and _is_unfinished(folder) else None
    try:
        listing = json.loads((folder / MANIFEST_NAME).read_bytes())
        listing["files"] = {name: size for name, size in listing["files"].items() if is_read(name)}
        return _listed_fault(folder, listing, slice(None))
    except UsageError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        return f"{MANIFEST_NAME} is damaged ({error})"


def _listed_fault(folder: Path, listing: dict[str, Any], share: slice) -> str | None:
    if listing["format"] > FORMAT:
        raise UsageError(f"{folder} was written by a newer trl-ext. Upgrade trl-ext to resume from it.")
    sizes = listing["files"]
    for name, size in sizes.items():
        if not (folder / name).is_file():
            return f"it has no {name}"
        if (folder / name).stat().st_size != size:
            return f"{name} is not the size that it was saved with"
    if "xxh3" not in listing:
        return _unreadable(folder)
    for name, checksum in _compute_checksums(folder, sorted(sizes, key=sizes.get, reverse=True)[share]).items():
        if checksum != listing["xxh3"].get(name):
            return f"{name} is damaged: it does not match its checksum"
    return None


def _compute_checksums(folder: Path, names: list[str]) -> dict[str, str]:
    def checksum(name: str) -> str:
        with (folder / name).open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()

    with ThreadPoolExecutor(max_workers=8) as threads:
        return dict(zip(names, threads.map(checksum, names), strict=True))


def _unreadable(folder: Path) -> str | None:
    """The damage that shows without checksums: to the syntax of the state, and to the headers of tensors."""
    for path in (*folder.glob("*_state.json"), *folder.glob("trl_ext/*"), *folder.glob("*.safetensors")):
        try:
            if path.suffix == ".json":
                json.loads(path.read_bytes())
            elif path.suffix == ".safetensors":
                safe_open(path, "pt")
        except (ValueError, SafetensorError) as error:
            return f"{path.relative_to(folder)} is damaged ({error})"
    return None


def list_checkpoints(output_dir: Path) -> list[Path]:
    """The checkpoints, whole or not, from the highest step down."""
    found = [path for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=_step, reverse=True)


def rotate_checkpoints(newest: Path, limit: int | None, best: str | None, damaged: Collection[Path] = ()) -> None:
    """Keep `limit` checkpoints, among them `newest` and the best. Saves of ours that never finished do not count.

    Those known to be `damaged` are the first to go, and then any that lie ahead of `newest`.
    """
    if not limit or limit < 0:
        return
    spared = {newest.name, Path(best or newest).name}
    others = [path for path in list_checkpoints(newest.parent) if path.name not in spared]
    unfinished = [path for path in others if _is_unfinished(path)]
    kept = [path for path in others if path not in unfinished]
    kept.sort(key=lambda path: (path.resolve() in damaged, _step(path) > _step(newest)))
    leftovers = list(newest.parent.glob(f"{DISCARDED_PREFIX}*"))
    for path in leftovers + unfinished + kept[max(limit - len(spared), 0) :]:
        with suppress(OSError):  # another node may be at it too, and a checkpoint that stays harms no run
            delete_path(path)


def delete_path(path: Path) -> None:
    """Delete a file or a folder. A folder first loses its name, since half of one might pass for a checkpoint."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    if not path.name.startswith(DISCARDED_PREFIX):
        path = path.rename(path.with_name(f"{DISCARDED_PREFIX}{path.name}"))
    shutil.rmtree(path, ignore_errors=True)


def _is_unfinished(folder: Path) -> bool:
    return not (folder / MANIFEST_NAME).exists() and any(folder.glob("trl_ext*"))


def _step(folder: Path) -> int:
    return int(folder.name.rpartition("-")[2])
