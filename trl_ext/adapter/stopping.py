"""Saves only where a resumed run would go on as this one does, and saves before a signal ends the run."""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers

from trl_ext.adapter.ranks import Ranks
from trl_ext.patching import patched

logger = logging.getLogger("trl_ext")
_USUAL: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


class Stopping(transformers.TrainerCallback):  # type: ignore[misc]
    """Turns SIGTERM or Ctrl-C, on any rank, into a checkpoint at the end of the step.

    A checkpoint on an epoch's last step waits for that epoch's evaluation, which draws random numbers and may find a
    new best model. A resumed run would skip it.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._ranks = trainer, Ranks(trainer.accelerator)
        self._received: tuple[int, float] | None = None
        self._agreed, self._waiting, self._owes_a_save = 0, False, False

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
    def watching(self) -> Iterator[None]:
        """A handler that the program has set itself is left alone."""
        trainer, log_save_evaluate = self._trainer, self._trainer._maybe_log_save_evaluate

        def then_stop(loss: Any, norm: Any, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
            log_save_evaluate(loss, norm, model, trial, *args, **kwargs)
            if self._agreed and not self._waiting:  # by raising, since the loop's own ending may delete checkpoints
                trainer._save_checkpoint(model, trial)
                trainer._warn(f"Saved at step {trainer.state.global_step}. Go on with resume_from_checkpoint.")
                raise KeyboardInterrupt if self._agreed == signal.SIGINT else SystemExit(128 + self._agreed)

        for number, handler in _USUAL.items() if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) == handler:
                signal.signal(number, self)
        trainer.add_callback(self)
        try:
            with patched(trainer, _maybe_log_save_evaluate=then_stop):
                yield
        finally:
            trainer.remove_callback(self)
            _release_signals()

    def __call__(self, number: int, _: object) -> None:
        if self._received is None:
            self._received = int(number), time.monotonic()
            logger.warning("Saving a checkpoint at the end of this step. Ctrl-C again stops at once, without one.")
        elif number == signal.SIGINT and time.monotonic() - self._received[1] > 1:  # not a launcher's echo
            raise KeyboardInterrupt


def _release_signals() -> None:
    for number, handler in _USUAL.items():
        if isinstance(signal.getsignal(number), Stopping):
            signal.signal(number, handler)


if hasattr(os, "register_at_fork"):  # a reward that runs code in a child must still be able to end it
    os.register_at_fork(after_in_child=_release_signals)
