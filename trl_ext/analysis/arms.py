"""Finds runs, and sorts them into arms: runs that differ only in their seed."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trl_ext.analysis import folder, shapes
from trl_ext.analysis.folder import RunFolder
from trl_ext.errors import UsageError

INDEX = "comparison.json"
INCIDENTAL = ("seed", "data_seed", "output_dir", "run_name", "resume_from_checkpoint", "overwrite_output_dir")
"""Keys that do not make a run another experiment."""


@dataclass(frozen=True)
class Arm:
    name: str
    runs: list[RunFolder]


def write_index(root: Path, arms: Sequence[Arm]) -> None:
    listed = [{"name": arm.name, "runs": [run.path.relative_to(root).as_posix() for run in arm.runs]} for arm in arms]
    folder.write(root / INDEX, [{"arms": listed}])


def find(paths: Sequence[str]) -> list[Arm]:
    """The arms under these folders, in the order met. A comparison's folder gives the arms that it lists."""
    found: dict[RunFolder, str | None] = {}
    for path in map(Path, paths):
        under = _runs_under(path.expanduser().resolve())
        if not under:
            raise UsageError(f"There is no run in {path}. Name an output_dir of trl-ext train or trl-ext compare.")
        found |= under
    alike: dict[str, list[RunFolder]] = {}
    for run, name in found.items():
        alike.setdefault(json.dumps([name, _settings(run)], sort_keys=True), []).append(run)
    arms: list[Arm] = []
    for runs in alike.values():
        seeds: dict[int, RunFolder] = {}
        for run in runs:
            if (twin := seeds.setdefault(run.seed, run)) is not run:
                raise UsageError(f"{twin.path} and {run.path} have one recipe and one seed. Leave one of them out.")
        arms.append(Arm(_distinct(found[runs[0]] or _name(runs[0], arms), arms), runs))
    return arms


def _runs_under(path: Path) -> dict[RunFolder, str | None]:
    found: dict[RunFolder, str | None] = {}
    for parent, children, files in os.walk(path):
        children.sort()
        if INDEX in files:
            for index in folder.read(Path(parent, INDEX)):
                if not shapes.fits(index, shapes.COMPARISON):
                    raise UsageError(f"{Path(parent, INDEX)} is damaged. Delete it, and run trl-ext compare again.")
                found |= {RunFolder(Path(parent, run)): arm["name"] for arm in index["arms"] for run in arm["runs"]}
            children.clear()
        elif folder.RUN in files:
            found[RunFolder(Path(parent))] = None
    return {run: name for run, name in found.items() if (run.path / folder.RUN).is_file()}


def _settings(run: RunFolder) -> Mapping[str, Any]:
    return {key: value for key, value in run.about["recipe"].items() if key not in INCIDENTAL}


def _name(run: RunFolder, earlier: Sequence[Arm]) -> str:
    """Its plugins, and the keys in which it differs from the first arm."""
    ours, first = _settings(run), _settings(earlier[0].runs[0] if earlier else run)
    changed = [f"{k}={ours.get(k)}" for k in {**ours, **first} if k != "plugins" and ours.get(k) != first.get(k)]
    return ", ".join([" + ".join(run.about["plugins"]) or "plain GRPO", *changed])[:80]


def _distinct(name: str, earlier: Sequence[Arm]) -> str:
    return f"{name} ({len(earlier) + 1})" if any(arm.name == name for arm in earlier) else name
