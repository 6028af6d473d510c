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

from trl_ext.analysis import arms, folder
from trl_ext.analysis.arms import Arm
from trl_ext.analysis.folder import RunFolder
from trl_ext.engine import manifest
from trl_ext.engine.locking import locked
from trl_ext.errors import UsageError
from trl_ext.experiment.children import supervised
from trl_ext.experiment.fingerprint import fingerprint
from trl_ext.recipe import reading
from trl_ext.redaction import remember
from trl_ext.terminal import printable

_LOG, _ERROR = "output.log", "trl-ext: error: "


@dataclass(frozen=True)
class Plan:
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


def run(plans: Sequence[Plan], root: Path, jobs: int = 1) -> list[Arm]:
    """The finished arms. Every recipe is checked before any is trained, and a seed's runs follow one another."""
    root, result, checks, tasks = root.expanduser().resolve(), [], [], []
    remember([plan.values for plan in plans])
    for plan in [replace(plan, name=printable(plan.name)) for plan in plans]:  # a name spells out the plugins' options
        home = root / f"{re.sub(r'[^A-Za-z0-9]+', '-', plan.name).strip('-')[:40]}-{fingerprint(plan.values)}"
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
    with locked(root / ".lock", f"Another comparison is running in {root}. Wait for it, or set another output_dir."):
        _run_all(checks, jobs, len(checks))
        arms.write_index(root, result)
        _run_all([task for _, task in sorted(tasks, key=lambda pair: pair[0])], jobs, sum(len(p.seeds) for p in plans))
    return result


def _is_finished(run: RunFolder) -> bool:
    return (run.path / folder.RUN).is_file() and bool(run.about["finished"])


def _run_all(tasks: Sequence[_Task], jobs: int, total: int) -> None:
    if not tasks:
        return
    waiting, running, done = list(tasks), dict[Any, _Task](), total - len(tasks)
    bar = tqdm(desc=tasks[0].command, total=total, initial=done, unit="run", leave=False, disable=None)
    # Recipes may hold secrets, so they stay out of run folders.
    with bar, tempfile.TemporaryDirectory() as scratch, supervised() as adopt:
        while waiting or running:
            while waiting and len(running) < jobs:
                task = waiting.pop(0)
                task = replace(task, resumes=task.resumes and _has_checkpoint(task, slice(0)))
                process = _start(task, jobs, Path(scratch))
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
            bar.set_postfix_str("; ".join(f"{task.name}{_step(task)}" for task in running.values()))


def _has_checkpoint(task: _Task, share: slice) -> bool:
    """A run that resumes compares the checksums itself, so here they are worth reading only once it has failed."""
    return any(not manifest.fault(path, share) for path in manifest.listed(task.path))


def _start(task: _Task, jobs: int, scratch: Path) -> Any:
    values = {**task.values, "output_dir": str(task.path), "run_name": task.name, "push_to_hub": False}
    values |= {"resume_from_checkpoint": task.resumes or None, "overwrite_output_dir": not task.resumes}
    threads = max((os.cpu_count() or 1) // jobs, 1) if jobs > 1 else None
    task.path.mkdir(parents=True, exist_ok=True)
    arguments = reading.as_arguments(values, Path(tempfile.mkdtemp(dir=scratch), "recipe.yaml"))
    process = _context(values).Process(target=_work, args=(task, arguments, threads))
    process.start()
    return process


def _context(values: Mapping[str, Any]) -> Any:
    """Forking saves importing TRL for each run. A recipe's `env` must be set before that import."""
    if values.get("use_cpu") is not True or values.get("env"):
        return multiprocessing.get_context("spawn")
    from trl_ext import forking  # a child imports this module before `env` is set, so torch must wait

    return forking.context_with(["trl_ext.jobs.training", "trl_ext.recipe.launch"])


def _work(task: _Task, arguments: Sequence[str], threads: int | None) -> None:
    parent = multiprocessing.parent_process()
    if parent is not None and not parent.is_alive():  # it was killed while this process was starting
        return
    with (task.path / _LOG).open("a", encoding="utf-8") as log:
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
        sys.exit(printable("".join(traceback.format_exception(error))))


def _raise_if_failed(task: _Task, status: int) -> None:
    if not status:
        return
    output = (task.path / _LOG).read_text(encoding="utf-8", errors="replace").strip()
    if status == 2 and _ERROR in output:
        raise UsageError(f"{task.name}: {output.rpartition(_ERROR)[2]}")
    last = printable(output.rpartition("\n")[2])
    raise SystemExit(
        f"{_ERROR}{task.name} ended with status {status}: {last}\n"
        f"See {task.path / _LOG}. The same command goes on from here."
    )


def _step(task: _Task) -> str:
    try:
        with (task.path / folder.METRICS).open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 2**16, 0))
            return f" at step {json.loads(file.read().splitlines()[-1])['step']}"
    except (OSError, ValueError, LookupError, TypeError):  # it has not started, or is writing
        return ""
