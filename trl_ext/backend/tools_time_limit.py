"""A time limit on a call of the user's code, which stays on the calling thread."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
logger = logging.getLogger("trl_ext")

_SECONDS_BETWEEN_TRIES, _TRIES_BEFORE_WARNING = 1.0, 5


class CallTimedOut(BaseException):
    """Raised within a call that is late. It is no `Exception`, which the call's own retries would catch."""


def can_interrupt() -> bool:
    """Python handles signals on the main thread alone, and Windows cannot send one to a thread."""
    return threading.current_thread() is threading.main_thread() and hasattr(signal, "pthread_kill")


def call_with_timeout(seconds: float, name: str, call: Callable[[], T]) -> T:
    """Return what `call` does. If `can_interrupt`, raise `CallTimedOut` within it once it has taken `seconds`."""
    if not can_interrupt():
        with watch_deadline(seconds, name):
            return call()
    thread, is_running = threading.get_ident(), True

    def interrupt(*_: object) -> None:
        if is_running:
            raise CallTimedOut

    previous = signal.signal(signal.SIGVTALRM, interrupt)  # SIGALRM is left to the call, for time limits of its own
    try:
        with watch_deadline(seconds, name, lambda: signal.pthread_kill(thread, signal.SIGVTALRM)):
            try:
                return call()
            finally:
                is_running = False
    finally:
        signal.signal(signal.SIGVTALRM, previous or signal.SIG_DFL)


@contextmanager
def watch_deadline(seconds: float, name: str, stop: Callable[[], None] = lambda: None) -> Iterator[None]:
    """After `seconds`, call `stop` until the block ends. If it still goes on, say what the run is waiting for."""
    has_ended = threading.Event()

    def watch() -> None:
        tries = 0
        while not has_ended.wait(_SECONDS_BETWEEN_TRIES if tries else seconds):
            stop()
            tries += 1
            if tries == _TRIES_BEFORE_WARNING:
                logger.warning(
                    f"{name} has taken longer than tool_timeout ({seconds:g} s) and cannot be interrupted, so the run "
                    "waits for it. An `async` tool that awaits such work through asyncio.to_thread can be given up."
                )

    watcher = threading.Thread(target=watch, daemon=True)
    try:
        watcher.start()
        yield
    finally:
        has_ended.set()
        if watcher.is_alive():
            watcher.join()
