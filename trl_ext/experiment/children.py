"""Makes sure that a comparison's child processes end when the comparison does, however it ends.

A process that gets SIGKILL cannot stop its children. So this file also runs as a script, the reaper. The comparison
writes the id of each child to the reaper's stdin, and when that pipe closes, the reaper kills any that are left.
"""

import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

_ECHO_SECONDS = 1.0
"""A second SIGTERM within this time is taken to be the first one again, forwarded by a wrapper such as `timeout`."""


@contextmanager
def supervise_children() -> Iterator[Callable[[int], None]]:
    """Yield a function that puts a process under supervision, by its id.

    When the block ends, as on an error or a signal, the processes that are still running get SIGTERM and time to save.
    A second signal ends that wait, and they are killed.
    """
    adopted: list[psutil.Process] = []
    command = [sys.executable, "-P", __file__]
    with _exiting_on_sigterm(), subprocess.Popen(command, 0, stdin=subprocess.PIPE, start_new_session=True) as reaper:

        def adopt(pid: int) -> None:
            with suppress(psutil.NoSuchProcess):
                adopted.append(psutil.Process(pid))
            assert reaper.stdin is not None
            reaper.stdin.write(f"{pid}\n".encode())

        try:
            yield adopt
        finally:
            _stop([process for process in adopted if _is_alive(process)])


def _stop(running: list[psutil.Process]) -> None:
    """Send SIGTERM to the processes, and wait until they have exited."""
    if running:
        print("Waiting for the runs to save. The same signal again stops them at once.", file=sys.stderr)
    for process in running:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    while any(map(_is_alive, running)):
        time.sleep(0.05)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into SystemExit within the block, so that cleanup runs. An existing handler is left alone."""
    times: list[float] = []

    def handler(number: int, _: object) -> None:
        times.append(time.monotonic())
        if len(times) == 1 or times[-1] - times[0] > _ECHO_SECONDS:
            raise SystemExit(128 + number)

    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _run_reaper() -> None:
    """Read process ids from stdin until it closes, and then kill those processes and their descendants.

    Descendants are recorded as they appear. A launcher's workers can outlive it, and could not be found then.
    """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    known: set[psutil.Process] = set()
    is_open = True
    while is_open:
        if os.name != "posix" or select.select([0], [], [], 2)[0]:
            pids = os.read(0, 4096).split()
            is_open = bool(pids)
            for pid in pids:
                with suppress(psutil.Error):
                    known.add(psutil.Process(int(pid)))
        known = {process for process in known if process.is_running()}
        for process in list(known):
            with suppress(psutil.Error):
                known.update(process.children())
    for process in known:
        with suppress(psutil.Error):
            for member in (process, *process.children(recursive=True)):
                with suppress(psutil.Error):
                    member.kill()


if __name__ == "__main__":
    _run_reaper()
