"""Ends a run that is sent SIGTERM again, even if it hangs where Python runs no handler.

Python writes each signal's number to a socket the moment that it arrives. A small process reads the other end, so it
knows when each came, which a handler that runs late does not. This file is that process's script too.
"""

import os
import signal
import socket
import subprocess
import sys
import time

DUPLICATE_SIGNAL_SECONDS = 1.0
"""A launcher passes on a signal that its workers may have had already. Within this time, the two count as one."""
_SECONDS_TO_EXIT = 3.0


class Watchdog:
    """Watches this process for the length of a block, in the main thread."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None

    def __enter__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", __file__, str(os.getpid())],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        ours.setblocking(False)
        self._socket = ours
        self._wakeup_before = signal.set_wakeup_fd(ours.fileno(), warn_on_full_buffer=False)

    def __exit__(self, *_: object) -> None:
        signal.set_wakeup_fd(self._wakeup_before)
        self._process.kill()
        self._process.wait()
        ours, self._socket = self._socket, None
        assert ours is not None
        ours.close()

    def saw_second_sigterm(self) -> bool:
        try:
            return self._socket is not None and bool(self._socket.recv(1))
        except OSError:  # it has said nothing
            return False


def _watch(pid: int) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):  # a scheduler sends them to every process of a job
        signal.signal(number, signal.SIG_IGN)
    first = None
    while numbers := os.read(0, 4096):
        if signal.SIGTERM not in numbers:
            continue
        first = first or time.monotonic()
        if time.monotonic() - first > DUPLICATE_SIGNAL_SECONDS:
            os.write(0, b"!")
            for number in (signal.SIGTERM, signal.SIGKILL):  # the first has the handler look again
                if os.getppid() == pid:
                    os.kill(pid, number)
                    time.sleep(_SECONDS_TO_EXIT)
            return


if __name__ == "__main__":
    _watch(int(sys.argv[1]))
