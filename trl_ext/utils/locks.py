"""The file lock that keeps a second job from writing to the output of a run, a comparison or a collection."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from trl_ext.errors import UsageError

logger = logging.getLogger("trl_ext")
_TIMEOUT_SECONDS = 0.3
"""How long to wait for a lock. `trl-ext check` takes the lock briefly, to find out whether it is free."""


@contextmanager
def hold_lock(path: Path, busy_message: str) -> Iterator[None]:
    """Hold the lock within the block, or raise a UsageError with `busy_message` if another process holds it.

    The lock is released when this process ends, however it ends, and child processes do not inherit it. If the file
    system does not support locks, this warns and continues without one, because a plain marker file would outlive a
    killed job.
    """
    with ExitStack() as stack:
        try:
            lock = stack.enter_context(FileLock(path, timeout=_TIMEOUT_SECONDS, fallback_to_soft=False))
            # A forked child does not hold the lock, so it leaves the file in place.
            stack.callback(lambda: path.unlink(missing_ok=True) if lock.is_locked else None)
        except Timeout:
            raise UsageError(busy_message) from None
        except OSError as error:
            logger.warning(f"Cannot lock {path} ({error.strerror}), so nothing keeps a second job from writing there.")
        yield
