"""Tells a whole checkpoint from one that was cut short or has lost a file.

The manifest lists every file with its size, and is written last.
"""

import json
import os
import re
import shutil
from pathlib import Path

FORMAT = 1
NAME = "trl_ext_files.json"
_STOCK = (  # a checkpoint of stock TRL has no manifest, but one of each of these
    ("trainer_state.json",),
    ("*model*.safetensors", "*model*.bin", "pytorch_model_fsdp*", "global_step*"),
    ("optimizer*", "global_step*"),
    ("scheduler.pt", "global_step*"),
    ("rng_state*.pth",),
)


def seal(folder: Path) -> None:
    """Flush the files to the disk, and then list them, so that a loss of power cannot leave a false manifest."""
    files = sorted(path for path in folder.rglob("*") if path.is_file() and not path.name.startswith(NAME))
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
    partial = folder / f"{NAME}.partial"
    partial.write_text(json.dumps({"format": FORMAT, "files": sizes}, indent=1), encoding="utf-8")
    for path in (*files, partial):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    partial.replace(folder / NAME)


def fault(folder: Path) -> str | None:
    """Why the checkpoint cannot be resumed from, if it cannot."""
    if not folder.is_dir():
        return "it does not exist"
    try:
        if (folder / NAME).exists():
            for name, size in json.loads((folder / NAME).read_bytes())["files"].items():
                if not (folder / name).is_file():
                    return f"it has no {name}"
                if (folder / name).stat().st_size != size:
                    return f"{name} is not the size that it was saved with"
        elif _is_unfinished(folder):
            return f"it has no {NAME}, so its saving did not finish"
        else:
            for patterns in _STOCK:
                if not any(any(folder.glob(pattern)) for pattern in patterns):
                    return f"it has no {patterns[0]}"
            json.loads((folder / "trainer_state.json").read_bytes())
    except (OSError, ValueError, LookupError, TypeError) as error:
        return f"it cannot be read ({error})"
    return None


def listed(output_dir: Path) -> list[Path]:
    """The checkpoints, whole or not, from the highest step down."""
    found = [path for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=_step, reverse=True)


def rotate(newest: Path, limit: int | None, best: str | None) -> None:
    """Keep `limit` checkpoints, among them `newest` and the best. Saves of ours that never finished do not count."""
    if not limit or limit < 0:
        return
    spared = {newest.name, Path(best or newest).name}
    others = [path for path in listed(newest.parent) if path.name not in spared]
    unfinished = [path for path in others if _is_unfinished(path)]
    kept = sorted((path for path in others if path not in unfinished), key=lambda path: _step(path) > _step(newest))
    for path in unfinished + kept[max(limit - len(spared), 0) :]:
        shutil.rmtree(path, ignore_errors=True)


def _is_unfinished(folder: Path) -> bool:
    return not (folder / NAME).exists() and any(folder.glob("trl_ext*"))


def _step(folder: Path) -> int:
    return int(folder.name.rpartition("-")[2])
