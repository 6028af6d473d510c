"""Locks that end with their process, however it ends.

They are POSIX record locks, which network file systems share between machines, and which a child process does not
inherit. A process loses such a lock when it closes any descriptor of the file, so it never opens one that it holds.
"""

import atexit
import errno
import logging
import os
from pathlib import Path

logger = logging.getLogger("trl_ext")
_TAKEN = (errno.EACCES, errno.EAGAIN)
_held: dict[Path, int] = {}


def acquire(path: Path) -> bool:
    """False if it is taken. Where there are no locks, the work goes on without one."""
    if not hasattr(os, "lockf"):
        return True
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    while path not in _held:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            os.lockf(descriptor, os.F_TLOCK, 0)
        except OSError as error:
            if error.errno in _TAKEN:
                os.close(descriptor)
                return False
            logger.warning(f"Cannot lock {path} ({error.strerror}), so nothing keeps a second job from writing there.")
        if _is_at(path, descriptor):
            _held[path] = descriptor
            return True
        os.close(descriptor)  # its holder has just removed it
    return False


def release(path: Path) -> None:
    """Remove the lock, if this process holds it."""
    descriptor = _held.pop(path.resolve(), None)
    if descriptor is not None:
        path.unlink(missing_ok=True)
        os.close(descriptor)


def is_held(path: Path) -> bool:
    """By any process. Asking changes nothing."""
    if path.resolve() in _held:
        return True
    try:
        with path.open("rb") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError as error:
        return error.errno in _TAKEN
    return False


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


@atexit.register
def _release_all() -> None:
    for path in list(_held):
        release(path)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_held.clear)  # a child holds none of them, and must not remove them
