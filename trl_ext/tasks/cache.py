"""Keeps the tasks' models, which are built on first use."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock


def get_or_build_model(
    name: str, sources: Sequence[str], model: Callable[[], Any], tokenizer: Callable[[], Any]
) -> Path:
    """The model's folder. A change to one of the `sources` files gives a new one."""
    digest = hashlib.sha256(b"".join(Path(file).read_bytes() for file in sources)).hexdigest()
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "trl-ext")
    home.mkdir(parents=True, exist_ok=True)
    path = home / f"{name}-{digest[:12]}"
    with FileLock(f"{path}.lock"):
        if not path.is_dir():
            with tempfile.TemporaryDirectory(dir=home) as scratch, torch.random.fork_rng(devices=[]):
                draft = Path(scratch, "model")
                model().save_pretrained(draft)
                tokenizer().save_pretrained(draft)
                draft.rename(path)
    return path
