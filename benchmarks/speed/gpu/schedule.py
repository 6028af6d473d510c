"""The stages, and how they share the time. Nothing here imports torch."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from typing import NamedTuple

from benchmarks.speed.gpu.report import PASSED, Report

DEFAULT_SECONDS = 580
"""For a whole run. The rest of ten minutes is for ending the last stage."""
GRACE_SECONDS = 5


class Stage(NamedTuple):
    seconds: int
    """An estimate for an H100, after the stages before it have filled the compilers' caches."""
    function: str
    """As `module.name`, within this package. It takes a `Size` and a `Report`."""


# The most valuable come first. `step` must be the first of all, since it times a start with empty caches.
DEFAULT_STAGES = {
    "step": Stage(120, "step.run_first"),
    "restart": Stage(25, "step.run_again"),
    "token": Stage(35, "decoding.run_plain"),
    "token-lora": Stage(25, "decoding.run_lora"),
    "long-step": Stage(85, "step.run_long"),
    "update-lora": Stage(35, "given_rows.run_lora"),
    "kernels": Stage(45, "kernels.run"),
    "update-all": Stage(50, "given_rows.run_all_weights"),
    "token-7b": Stage(30, "decoding.run_large"),
    "update-7b": Stage(90, "given_rows.run_large"),
}
STAGES = DEFAULT_STAGES | {
    "profile": Stage(150, "profiling.run"),
    "long-step-in-full": Stage(250, "step.run_long_in_full"),
    "update": Stage(140, "update.run"),
    "tests": Stage(250, "tests.run"),
    "memory": Stage(160, "memory.run"),
}


def run_stages(commands, path, seconds, is_rehearsal):
    """Run each stage's command in turn within `seconds` in all, and record in `path` how each ended.

    A command is started one stage early, so that its imports cost no time, and must wait for a line on its input.
    It may take twice its expected time, or else all that the later stages are not expected to need.
    """
    deadline, waiting, processes = time.monotonic() + seconds, list(commands), {}
    try:
        while waiting and (left := deadline - time.monotonic()) > 0:
            for name in waiting[:2]:
                if name not in processes:
                    processes[name] = subprocess.Popen(commands[name], stdin=subprocess.PIPE, process_group=0)
            name = waiting.pop(0)
            limit = max(2 * STAGES[name].seconds, left - sum(STAGES[later].seconds for later in waiting))
            _run(processes[name], Report(path, name), min(limit, left), is_rehearsal)
            _kill(processes.pop(name))
    finally:
        for process in processes.values():
            _kill(process)
        cause = "no time was left for it" if time.monotonic() >= deadline else "the run was interrupted"
        skip_stages(waiting, path, is_rehearsal, cause)


def skip_stages(names, path, is_rehearsal, cause):
    for name in names:
        Report(path, name).start(is_rehearsal)
        Report(path, name).end(cause)


def _run(process, report, limit, is_rehearsal):
    report.start(is_rehearsal)
    start = time.monotonic()
    try:
        process.communicate(b"\n", limit)
        report.end(f"its process ended with status {process.returncode}" if process.returncode else PASSED)
    except subprocess.TimeoutExpired:
        report.end(f"out of time after {limit:.0f} s")
        # An interrupt makes pytest report what it has, and Python show where it stood.
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
    report.note(f"took {time.monotonic() - start:.0f} s")


def _kill(process):
    """End the process and its children, such as the compiler's workers."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.stdin.close()
    with suppress(subprocess.TimeoutExpired):  # a process that hangs in the GPU's driver may never end
        process.wait(GRACE_SECONDS)
