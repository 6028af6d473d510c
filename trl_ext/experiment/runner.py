"""Trains whatever runs of a comparison are missing."""

import gc
import json
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from trl_ext.checkpoint import manifest
from trl_ext.errors import UsageError
from trl_ext.experiment.children import supervise_children
from trl_ext.experiment.fingerprint import compute_fingerprint
from trl_ext.recipe import loader as reading
from trl_ext.runs import folder
from trl_ext.runs import folder_arms as arms
from trl_ext.runs.folder import RunFolder
from trl_ext.runs.folder_arms import Arm
from trl_ext.utils.locks import hold_lock
from trl_ext.utils.redaction import remember_secrets
from trl_ext.utils.text import sanitise_text

_LOG_FILE, _ERROR_PREFIX = "output.log", "trl-ext: error: "


@dataclass(frozen=True)
class ArmPlan:
    """An arm that is yet to be run."""

    name: str
    values: Mapping[str, Any]
    seeds: Sequence[int]


@dataclass(frozen=True)
class _Task:
    command: str
    name: str
    values: Mapping[str, Any]
    path: Path
    resumes: bool = True
    """Whether it goes on from a checkpoint, if it has one."""


def run_comparison(plans: Sequence[ArmPlan], root: Path, jobs: int = 1) -> list[Arm]:
    """The finished arms. Every recipe is checked before any is trained, and a seed's runs follow one another."""
    root, result, checks, tasks = root.expanduser().resolve(), [], [], []
    remember_secrets([plan.values for plan in plans])
    for plan in [
        replace(plan, name=sanitise_text(plan.name)) for plan in plans
    ]:  # a name spells out the plugins' options
        home = root / f"{re.sub(r'[^A-Za-z0-9]+', '-', plan.name).strip('-')[:40]}-{compute_fingerprint(plan.values)}"
        result.append(Arm(plan.name, [RunFolder(home / f"seed-{seed}") for seed in plan.seeds]))
        missing = [
            (turn, _Task("train", f"{plan.name}, seed {seed}", {**plan.values, "seed": seed}, home / f"seed-{seed}"))
            for turn, seed in enumerate(plan.seeds)
            if not _is_finished(RunFolder(home / f"seed-{seed}"))
        ]
        tasks += missing
        checks += [_Task("check", plan.name, plan.values, home / "check")] if missing else []
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot write to {root}: {error.strerror}. Set another output_dir.") from None
    with hold_lock(root / ".lock", f"Another comparison is running in {root}. Wait for it, or set another output_dir."):
        _run_tasks(checks, jobs, len(checks))
        arms.write_comparison_index(root, result)
        _run_tasks(
            [task for _, task in sorted(tasks, key=lambda pair: pair[0])], jobs, sum(len(p.seeds) for p in plans)
        )
    return result


def _is_finished(run: RunFolder) -> bool:
    return (run.path / folder.RUN_FILE).is_file() and bool(run.metadata["finished"])


def _run_tasks(tasks: Sequence[_Task], jobs: int, total: int) -> None:
    if not tasks:
        return
    waiting, running, done = list(tasks), dict[Any, _Task](), total - len(tasks)
    bar = tqdm(desc=tasks[0].command, total=total, initial=done, unit="run", leave=False, disable=None)
    # Recipes may hold secrets, so they stay out of run folders.
    with bar, tempfile.TemporaryDirectory() as scratch, supervise_children() as adopt:
        while waiting or running:
            while waiting and len(running) < jobs:
                task = waiting.pop(0)
                task = replace(task, resumes=task.resumes and _has_checkpoint(task, slice(0)))
                process = _start_process(task, jobs, Path(scratch))
                adopt(process.pid)
                running[process] = task
            wait([process.sentinel for process in running], timeout=2)
            for process in [process for process in running if not process.is_alive()]:
                task = running.pop(process)
                if process.exitcode and task.resumes and not _has_checkpoint(task, slice(None)):
                    bar.write(f"{task.name} starts afresh, since its checkpoints are damaged.", file=sys.stderr)
                    waiting.insert(0, replace(task, resumes=False))
                    continue
                _raise_if_failed(task, process.exitcode)
                done += 1
                bar.update()
                if task.command == "train":
                    bar.write(f"[{done}/{total}] {task.name}", file=sys.stderr)
            bar.set_postfix_str("; ".join(f"{task.name}{_describe_step(task)}" for task in running.values()))


def _has_checkpoint(task: _Task, share: slice) -> bool:
    """A run that resumes compares the checksums itself, so here they are worth reading only once it has failed."""
    return any(not manifest.verify_checkpoint(path, share) for path in manifest.list_checkpoints(task.path))


def _start_process(task: _Task, jobs: int, scratch: Path) -> Any:
    values = {**task.values, "output_dir": str(task.path), "run_name": task.name, "push_to_hub": False}
    values |= {"resume_from_checkpoint": task.resumes or None, "overwrite_output_dir": not task.resumes}
    threads = max((os.cpu_count() or 1) // jobs, 1) if jobs > 1 else None
    task.path.mkdir(parents=True, exist_ok=True)
    arguments = reading.write_recipe_as_arguments(values, Path(tempfile.mkdtemp(dir=scratch), "recipe.yaml"))
    process = _process_context(values).Process(target=_run_in_child, args=(task, arguments, threads))
    process.start()
    return process


def _process_context(values: Mapping[str, Any]) -> Any:
    """Forking saves importing TRL for each run. A recipe's `env` must be set before that import."""
    if values.get("use_cpu") is not True or values.get("env"):
        return multiprocessing.get_context("spawn")
    from trl_ext.utils import (
        distributed_forking as forking,  # a child imports this module before `env` is set, so torch must wait
    )

    return forking.get_process_context(["trl_ext.jobs.training", "trl_ext.recipe.launch"])


def _run_in_child(task: _Task, arguments: Sequence[str], threads: int | None) -> None:
    parent = multiprocessing.parent_process()
    if parent is not None and not parent.is_alive():  # it was killed while this process was starting
        return
    with (task.path / _LOG_FILE).open("a", encoding="utf-8") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    reading.apply_env(task.values)
    import torch

    from trl_ext.cli import main

    gc.freeze()  # so that collections skip the imported modules
    if threads:
        torch.set_num_threads(threads)
    try:
        sys.exit(main([task.command, *arguments]))
    except Exception as error:  # multiprocessing would write it to the log as it is
        sys.exit(sanitise_text("".join(traceback.format_exception(error))))


def _raise_if_failed(task: _Task, status: int) -> None:
    if not status:
        return
    output = (task.path / _LOG_FILE).read_text(encoding="utf-8", errors="replace").strip()
    if status == 2 and _ERROR_PREFIX in output:
        raise UsageError(f"{task.name}: {output.rpartition(_ERROR_PREFIX)[2]}")
    last = sanitise_text(output.rpartition("\n")[2])
    raise SystemExit(
        f"{_ERROR_PREFIX}{task.name} ended with status {status}: {last}\n"
        f"See {task.path / _LOG_FILE}. The same command goes on from here."
    )


def _describe_step(task: _Task) -> str:
    try:
        with (task.path / folder.METRICS_FILE).open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 2**16, 0))
            return f" at step {json.loads(file.read().splitlines()[-1])['step']}"
    except (OSError, ValueError, LookupError, TypeError):  # it has not started, or is writing
        return ""
