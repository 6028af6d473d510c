"""Finds runs, and sorts them into arms: runs that differ only in their seed."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trl_ext.errors import UsageError
from trl_ext.runs import folder
from trl_ext.runs import folder_shapes as shapes
from trl_ext.runs.folder import RunFolder
from trl_ext.utils.redaction import redact_secrets

COMPARISON_FILE = "comparison.json"
INCIDENTAL_KEYS = ("seed", "data_seed", "output_dir", "run_name", "resume_from_checkpoint", "overwrite_output_dir")
"""Keys that do not make a run another experiment."""


@dataclass(frozen=True)
class Arm:
    name: str
    runs: list[RunFolder]


def write_comparison_index(root: Path, arms: Sequence[Arm]) -> None:
    listed = [{"name": arm.name, "runs": [run.path.relative_to(root).as_posix() for run in arm.runs]} for arm in arms]
    folder.write_records(root / COMPARISON_FILE, [{"arms": listed}])


def find_arms(paths: Sequence[str]) -> list[Arm]:
    """The arms under these folders, the baseline first. A comparison's folder gives the arms that it lists."""
    found: dict[RunFolder, str | None] = {}
    for path in map(Path, paths):
        under = _find_runs(path.expanduser().resolve())
        if not under:
            raise UsageError(f"There is no run in {path}. Name an output_dir of trl-ext train or trl-ext compare.")
        found |= under
    alike: dict[str, list[RunFolder]] = {}
    for run, name in found.items():
        alike.setdefault(json.dumps([name, _experiment_settings(run)], sort_keys=True), []).append(run)
    arms: list[Arm] = []
    for unnamed in move_baseline_first([Arm("", runs) for runs in alike.values()]):
        runs, seeds = unnamed.runs, dict[int, RunFolder]()
        for run in runs:
            if (twin := seeds.setdefault(run.seed, run)) is not run:
                raise UsageError(f"{twin.path} and {run.path} have one recipe and one seed. Leave one of them out.")
        arms.append(
            Arm(_make_name_unique(redact_secrets(found[runs[0]]) or _default_arm_name(runs[0], arms), arms), runs)
        )
    return arms


def move_baseline_first(arms: Sequence[Arm]) -> list[Arm]:
    """Move the arm without plugins to the front. Of several, prefer one that another arm only adds plugins to."""
    treated = [arm.runs[0] for arm in arms if arm.runs[0].metadata["plugins"]]
    plain = [arm for arm in arms if arm.runs[0] not in treated]
    controls = [arm for arm in plain if any(not _changed_keys(run, arm.runs[0]) for run in treated)]
    return sorted(arms, key=lambda arm: arm is not (controls or plain or arms)[0])


def _find_runs(path: Path) -> dict[RunFolder, str | None]:
    found: dict[RunFolder, str | None] = {}
    for parent, children, files in os.walk(path):
        children.sort()
        if COMPARISON_FILE in files:
            for index in folder.read_records(Path(parent, COMPARISON_FILE)):
                if not shapes.matches_schema(index, shapes.COMPARISON_SCHEMA):
                    raise UsageError(
                        f"{Path(parent, COMPARISON_FILE)} is damaged. Delete it, and run trl-ext compare again."
                    )
                found |= {RunFolder(Path(parent, run)): arm["name"] for arm in index["arms"] for run in arm["runs"]}
            children.clear()
        elif folder.RUN_FILE in files:
            found[RunFolder(Path(parent))] = None
    return {run: name for run, name in found.items() if (run.path / folder.RUN_FILE).is_file()}


def _experiment_settings(run: RunFolder) -> Mapping[str, Any]:
    return {key: value for key, value in redact_secrets(run.metadata["recipe"]).items() if key not in INCIDENTAL_KEYS}


def _changed_keys(run: RunFolder, other: RunFolder) -> list[str]:
    """The keys in which two runs' recipes differ, other than `plugins`."""
    ours, theirs = _experiment_settings(run), _experiment_settings(other)
    return [key for key in {**ours, **theirs} if key != "plugins" and ours.get(key) != theirs.get(key)]


def _default_arm_name(run: RunFolder, earlier: Sequence[Arm]) -> str:
    """Its plugins, and the keys in which it differs from the first arm."""
    keys = _changed_keys(run, earlier[0].runs[0]) if earlier else []
    changed = [f"{key}={_experiment_settings(run).get(key)}" for key in keys]
    return ", ".join([" + ".join(run.metadata["plugins"]) or "plain GRPO", *changed])[:80]


def _make_name_unique(name: str, earlier: Sequence[Arm]) -> str:
    return f"{name} ({len(earlier) + 1})" if any(arm.name == name for arm in earlier) else name
