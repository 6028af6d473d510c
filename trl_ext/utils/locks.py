"""The lock by which a run, a comparison or a collection keeps other jobs away from its output."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from trl_ext.errors import UsageError

logger = logging.getLogger("trl_ext")
_PATIENCE = 0.3
"""The seconds to wait, since `trl-ext check` takes a lock for a moment to learn whether it is free."""


@contextmanager
def hold_lock(path: Path, refusal: str) -> Iterator[None]:
    """Hold the lock, or raise `refusal`. It ends with this process, however that ends, and a child does not inherit it.

    Where the file system has no locks, the work goes on without one: a mere marker file would outlive a killed job.
    """
    with ExitStack() as stack:
        try:
            lock = stack.enter_context(FileLock(path, timeout=_PATIENCE, fallback_to_soft=False))
            stack.callback(lambda: path.unlink(missing_ok=True) if lock.is_locked else None)  # not by a forked child
        except Timeout:
            raise UsageError(refusal) from None
        except OSError as error:
            logger.warning(f"Cannot lock {path} ({error.strerror}), so nothing keeps a second job from writing there.")
        yield
