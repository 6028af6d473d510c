"""Runs a call that may never return, such as a user's tool or a request to a server, on a thread of its own."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def run_on_thread(function: Callable[[], T]) -> Future[T]:
    """Call the function on a thread that does not keep the process alive, as an executor's threads would."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
