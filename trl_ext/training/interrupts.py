"""Saves a checkpoint before SIGTERM or Ctrl-C stops a run, and times saves so that a resumed run continues exactly."""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import transformers

from trl_ext.backend.facade import Backend
from trl_ext.training.watchdog import DUPLICATE_SIGNAL_SECONDS, Watchdog

logger = logging.getLogger("trl_ext")
_DEFAULT_HANDLERS: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
_fork_state = threading.local()


class InterruptHandler(transformers.TrainerCallback):  # type: ignore[misc]
    """Saves a checkpoint at the end of the step and stops, once any rank receives SIGTERM or Ctrl-C.

    It is both a trainer callback and the signal handler. A second signal stops the run without a checkpoint.

    With `eval_strategy="epoch"`, it also delays any checkpoint on an epoch's last step until after that epoch's
    evaluation. A run resumed from before the evaluation would skip it, although it consumes random numbers and may find
    a new best model.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend, self._ranks = backend, backend.ranks
        self._first_signal: tuple[int, float] | None = None
        """The number of the first signal that this rank received, and when."""
        self._stop_signal = 0
        """The number of the signal for which all ranks stop, or 0."""
        self._awaits_evaluation = self._save_is_delayed = False
        self._watchdog = Watchdog()

    @contextmanager
    def handle_signals(self) -> Iterator[None]:
        """Handle SIGINT and SIGTERM within the block, unless the user's program has set its own handler."""
        if threading.current_thread() is threading.main_thread():
            for signum, default_handler in _DEFAULT_HANDLERS.items():
                if signal.getsignal(signum) == default_handler:
                    signal.signal(signum, self)
        uses_watchdog = signal.getsignal(signal.SIGTERM) is self and os.name == "posix"
        try:
            with (
                self._watchdog if uses_watchdog else nullcontext(),
                self._backend.loop.observe_steps(self, self._stop_if_signalled),
            ):
                yield
        finally:
            _restore_default_handlers()

    def __call__(self, signum: int, _frame: object) -> None:
        """Handle a signal: note the first one, and stop immediately on a second."""
        if signum == signal.SIGTERM and self._watchdog.saw_second_sigterm():
            logger.warning("Stopping at once, without a checkpoint.")
            raise SystemExit(128 + signum)
        if self._first_signal is None:
            self._first_signal = int(signum), time.monotonic()
            logger.warning("Saving a checkpoint at the end of this step. Send the signal again to stop without one.")
        elif signum == signal.SIGINT and time.monotonic() - self._first_signal[1] > DUPLICATE_SIGNAL_SECONDS:
            raise KeyboardInterrupt

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Find out whether any rank has received a signal, and decide whether to save now or after the evaluation."""
        if state.global_step < state.max_steps:
            self._stop_signal = max(self._ranks.gather([self._first_signal[0] if self._first_signal else 0]))
        wants_save = control.should_save or bool(self._stop_signal)
        self._awaits_evaluation = args.eval_strategy == "epoch" and float(state.epoch).is_integer()
        control.should_save = wants_save and not self._awaits_evaluation
        self._save_is_delayed = wants_save and self._awaits_evaluation

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save |= self._save_is_delayed
        self._awaits_evaluation = self._save_is_delayed = False

    def _stop_if_signalled(self) -> None:
        """Save and stop, if a signal came. It raises, since the loop's normal ending may delete checkpoints."""
        if not self._stop_signal or self._awaits_evaluation:
            return
        loop = self._backend.loop
        loop.save_checkpoint()
        self._backend.log.warn(f"Saved at step {loop.step}. Continue the run with resume_from_checkpoint.")
        raise KeyboardInterrupt if self._stop_signal == signal.SIGINT else SystemExit(128 + self._stop_signal)


def _restore_default_handlers() -> None:
    for signum, default_handler in _DEFAULT_HANDLERS.items():
        if isinstance(signal.getsignal(signum), InterruptHandler):
            signal.signal(signum, default_handler)


# A reward function may fork a child to run code, and must still be able to terminate it. So a forked child gets the
# default handlers back.


def _block_sigterm_for_fork() -> None:
    """Block SIGTERM until the child has its default handlers. Otherwise a signal to the child would stop this run."""
    _fork_state.signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _restore_signal_mask() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _fork_state.signal_mask)


def _reset_signals_in_child() -> None:
    if isinstance(signal.getsignal(signal.SIGTERM), InterruptHandler):
        signal.set_wakeup_fd(-1)  # disconnects the child from the parent's watchdog
    _restore_default_handlers()
    _restore_signal_mask()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_block_sigterm_for_fork, after_in_parent=_restore_signal_mask, after_in_child=_reset_signals_in_child
    )
