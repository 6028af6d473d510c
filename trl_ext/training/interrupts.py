"""Saves only where a resumed run would go on as this one does, and saves before a signal ends the run."""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import transformers

from trl_ext.backend.records import Backend
from trl_ext.training.watchdog import DUPLICATE_SIGNAL_SECONDS, Watchdog

logger = logging.getLogger("trl_ext")
_USUAL: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
_forking = threading.local()


class InterruptHandler(transformers.TrainerCallback):  # type: ignore[misc]
    """Turns SIGTERM or Ctrl-C, on any rank, into a checkpoint at the end of the step.

    A checkpoint on an epoch's last step waits for that epoch's evaluation, which draws random numbers and may find a
    new best model. A resumed run would skip it.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend, self._ranks = backend, backend.ranks
        self._received: tuple[int, float] | None = None
        self._agreed, self._waiting, self._owes_a_save = 0, False, False
        self._watchdog = Watchdog()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step < state.max_steps:
            self._agreed = max(self._ranks.gather([self._received[0] if self._received else 0]))
        wanted = control.should_save or bool(self._agreed)
        self._waiting = args.eval_strategy == "epoch" and float(state.epoch).is_integer()
        control.should_save, self._owes_a_save = wanted and not self._waiting, wanted and self._waiting

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save |= self._owes_a_save
        self._waiting = self._owes_a_save = False

    @contextmanager
    def handle_signals(self) -> Iterator[None]:
        """A handler that the program has set itself is left alone."""
        if threading.current_thread() is threading.main_thread():
            for number, handler in _USUAL.items():
                if signal.getsignal(number) == handler:
                    signal.signal(number, self)
        guards = signal.getsignal(signal.SIGTERM) is self and os.name == "posix"
        try:
            with (
                self._watchdog if guards else nullcontext(),
                self._backend.loop.observe_steps(self, self._stop_if_agreed),
            ):
                yield
        finally:
            _release_signals()

    def _stop_if_agreed(self) -> None:
        """It stops by raising, since the loop's own ending may delete checkpoints."""
        if not self._agreed or self._waiting:
            return
        loop = self._backend.loop
        loop.save_checkpoint()
        self._backend.log.warn(f"Saved at step {loop.step}. Go on with resume_from_checkpoint.")
        raise KeyboardInterrupt if self._agreed == signal.SIGINT else SystemExit(128 + self._agreed)

    def __call__(self, number: int, _: object) -> None:
        if number == signal.SIGTERM and self._watchdog.saw_second_sigterm():
            logger.warning("Stopping at once, without a checkpoint.")
            raise SystemExit(128 + number)
        if self._received is None:
            self._received = int(number), time.monotonic()
            logger.warning("Saving a checkpoint at the end of this step. The same signal again stops without one.")
        elif number == signal.SIGINT and time.monotonic() - self._received[1] > DUPLICATE_SIGNAL_SECONDS:
            raise KeyboardInterrupt


def _release_signals() -> None:
    for number, handler in _USUAL.items():
        if isinstance(signal.getsignal(number), InterruptHandler):
            signal.signal(number, handler)


def _before_fork() -> None:
    """Hold SIGTERM back until the child has its own handling, or one sent to it would count as sent to this run."""
    _forking.blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.blocked)


def _in_child() -> None:
    if isinstance(signal.getsignal(signal.SIGTERM), InterruptHandler):
        signal.set_wakeup_fd(-1)
    _release_signals()
    _after_fork()


if hasattr(os, "register_at_fork"):  # a reward that runs code in a child must still be able to end it
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
