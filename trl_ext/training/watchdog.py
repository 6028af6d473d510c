"""Ends a run on a second SIGTERM, even if the run hangs in native code, where Python runs no signal handler.

Python writes each signal's number to a socket as soon as the signal arrives. A small child process reads the other
end, so it knows when each signal came, which a handler that runs late cannot know. That child runs this file as a
script, so the file must import only the standard library.
"""

import os
import signal
import socket
import subprocess
import sys
import time

DUPLICATE_SIGNAL_SECONDS = 1.0
"""Two signals within this time count as one. A launcher forwards signals that its workers may have received already."""
_SECONDS_TO_EXIT = 3.0
"""How long the run gets to exit by itself before it is killed."""


class Watchdog:
    """A context manager that runs the watchdog process during its block. Use it in the main thread."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None

    def __enter__(self) -> None:
        parent_end, child_end = socket.socketpair()
        with child_end:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", __file__, str(os.getpid())],
                stdin=child_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        parent_end.setblocking(False)
        self._socket = parent_end
        self._previous_wakeup_fd = signal.set_wakeup_fd(parent_end.fileno(), warn_on_full_buffer=False)

    def __exit__(self, *_: object) -> None:
        signal.set_wakeup_fd(self._previous_wakeup_fd)
        self._process.kill()
        self._process.wait()
        parent_end, self._socket = self._socket, None
        assert parent_end is not None
        parent_end.close()

    def saw_second_sigterm(self) -> bool:
        """Return whether the watchdog process has reported a second SIGTERM."""
        try:
            return self._socket is not None and bool(self._socket.recv(1))
        except OSError:  # there is nothing to read
            return False


def _watch_parent(pid: int) -> None:
    """Read the parent's signals from standard input, and end the parent after a second SIGTERM."""
    for signum in (signal.SIGTERM, signal.SIGINT):  # a scheduler sends these to every process of a job
        signal.signal(signum, signal.SIG_IGN)
    first_sigterm_time = None
    while received := os.read(0, 4096):
        if signal.SIGTERM not in received:
            continue
        first_sigterm_time = first_sigterm_time or time.monotonic()
        if time.monotonic() - first_sigterm_time > DUPLICATE_SIGNAL_SECONDS:
            os.write(0, b"!")  # for `saw_second_sigterm`
            # Another SIGTERM makes the parent's handler run again and find that report. SIGKILL ends a hung parent.
            for signum in (signal.SIGTERM, signal.SIGKILL):
                if os.getppid() == pid:
                    os.kill(pid, signum)
                    time.sleep(_SECONDS_TO_EXIT)
            return


if __name__ == "__main__":
    _watch_parent(int(sys.argv[1]))
