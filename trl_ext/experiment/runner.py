"""Trains whatever runs of a comparison are missing."""

import gc
import json
import multiprocessing
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from trl_ext.analysis import arms, folder
from trl_ext.analysis.arms import Arm
from trl_ext.analysis.folder import RunFolder
from trl_ext.engine import manifest
from trl_ext.errors import UsageError
from trl_ext.experiment.fingerprint import fingerprint
from trl_ext.recipe import reading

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


def run(plans: Sequence[Plan], root: Path, jobs: int = 1) -> list[Arm]:
    """The finished arms. Every recipe is checked before any is trained, and a seed's runs follow one another."""
    root, result, checks, tasks = root.expanduser().resolve(), [], [], []
    for plan in plans:
        home = root / f"{re.sub(r'[^A-Za-z0-9]+', '-', plan.name).strip('-')[:40]}-{fingerprint(plan.values)}"
        result.append(Arm(plan.name, [RunFolder(home / f"seed-{seed}") for seed in plan.seeds]))
        missing = [
            (turn, _Task("train", f"{plan.name}, seed {seed}", {**plan.values, "seed": seed}, home / f"seed-{seed}"))
            for turn, seed in enumerate(plan.seeds)
            if not any(about["finished"] for about in folder.read(home / f"seed-{seed}" / folder.RUN))
        ]
        tasks += missing
        checks += [_Task("check", plan.name, plan.values, home / "check")] if missing else []
    with _locked(root):
        _run_all(checks, jobs, len(checks))
        arms.write_index(root, result)
        _run_all([task for _, task in sorted(tasks, key=lambda pair: pair[0])], jobs, sum(len(p.seeds) for p in plans))
    return result


@contextmanager
def _locked(root: Path) -> Iterator[None]:
    lock = FileLock(root / ".lock", timeout=0)
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UsageError(f"Another comparison is running in {root}. Wait for it, or set another output_dir.") from None
    except OSError as error:
        raise UsageError(f"Cannot write to {root}: {error.strerror}. Set another output_dir.") from None
    try:
        yield
    finally:
        lock.release()


def _run_all(tasks: Sequence[_Task], jobs: int, total: int) -> None:
    if not tasks:
        return
    waiting, running, done = list(tasks), dict[Any, _Task](), total - len(tasks)
    bar = tqdm(desc=tasks[0].command, total=total, initial=done, unit="run", leave=False, disable=None)
    with bar, tempfile.TemporaryDirectory() as scratch:  # recipes may hold secrets, so they stay out of run folders
        try:
            while waiting or running:
                while waiting and len(running) < jobs:
                    running[_start(waiting[0], jobs, Path(scratch))] = waiting[0]
                    waiting.pop(0)
                wait([process.sentinel for process in running], timeout=2)
                for process in [process for process in running if not process.is_alive()]:
                    task, done = running.pop(process), done + 1
                    _raise_if_failed(task, process.exitcode)
                    bar.update()
                    if task.command == "train":
                        bar.write(f"[{done}/{total}] {task.name}", file=sys.stderr)
                bar.set_postfix_str("; ".join(f"{task.name}{_step(task)}" for task in running.values()))
        finally:
            for process in running:
                process.terminate()
                process.join()


def _start(task: _Task, jobs: int, scratch: Path) -> Any:
    last = next((path for path in manifest.listed(task.path) if not manifest.fault(path)), None)
    values = {**task.values, "output_dir": str(task.path), "run_name": task.name, "push_to_hub": False}
    values |= {"resume_from_checkpoint": last and str(last), "overwrite_output_dir": last is None}
    # Forking saves importing TRL for each run, but a process that has touched a GPU cannot be forked.
    forks = values.get("use_cpu") is True and not values.get("env") and sys.platform == "linux"
    context: Any = multiprocessing.get_context("forkserver" if forks else "spawn")
    context.set_forkserver_preload(["trl_ext.jobs.training", "trl_ext.recipe.launch"])
    threads = max((os.cpu_count() or 1) // jobs, 1) if jobs > 1 else None
    task.path.mkdir(parents=True, exist_ok=True)
    arguments = reading.as_arguments(values, Path(tempfile.mkdtemp(dir=scratch), "recipe.yaml"))
    process = context.Process(target=_work, args=(task, arguments, threads))
    process.start()
    return process


def _work(task: _Task, arguments: Sequence[str], threads: int | None) -> None:
    with (task.path / _LOG).open("a", encoding="utf-8") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    reading.apply_env(task.values)
    import torch

    from trl_ext.cli import main

    gc.freeze()  # so that collections skip the imported modules
    if threads:
        torch.set_num_threads(threads)
    sys.exit(main([task.command, *arguments]))


def _raise_if_failed(task: _Task, status: int) -> None:
    if not status:
        return
    output = (task.path / _LOG).read_text(encoding="utf-8", errors="replace").strip()
    if status == 2 and _ERROR in output:
        raise UsageError(f"{task.name}: {output.rpartition(_ERROR)[2]}")
    last = output.rpartition("\n")[2]
    raise SystemExit(
        f"{_ERROR}{task.name} ended with status {status}: {last}\n"
        f"See {task.path / _LOG}. The same command goes on from here."
    )


def _step(task: _Task) -> str:
    try:
        with (task.path / folder.METRICS).open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 2**16, 0))
            return f" at step {json.loads(file.read().splitlines()[-1])['step']}"
    except (OSError, ValueError, IndexError):  # it has not started, or is writing
        return ""
