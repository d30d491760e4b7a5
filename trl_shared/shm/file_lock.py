"""Lets one process at a time do a long job. If that process dies, the next takes over (G3).

Some cluster file systems have no locks. So the lock only saves repeated work and waits its turn:
each job must also be safe when it runs unlocked.
"""

import contextlib
import errno
import os
import threading
import time
from collections.abc import Callable
from fcntl import LOCK_EX
from io import FileIO
from pathlib import Path
from typing import TypeVar

from trl_shared.shm.folder import try_lock

_T = TypeVar("_T")

_CANNOT_CREATE = errno.EACCES, errno.EPERM, errno.EROFS
_CANNOT_LOCK = errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP

_threads: dict[FileIO, int] = {}  # the lock files that are open, and who opened each


def run_locked(path: Path, interval: Callable[[], float], job: str, work: Callable[[], _T]) -> _T:
    """Takes a callback because Ctrl-C can skip the exit of a context manager written in Python.

    Args:
        interval: returns how long to sleep before the next try, or 0 to raise `TimeoutError`.
    """
    # G8: a signal handler would wait for ever for the call that it has interrupted.
    for file, thread in list(_threads.items()):
        if thread == threading.get_ident() and not file.closed and _acquire(file, path):
            return work()

    while lock := _open(path):
        with lock:
            try:
                _threads[lock] = threading.get_ident()
                if _acquire(lock, path):
                    try:
                        return work()
                    finally:
                        if not lock.closed:  # as it is in a forked child
                            path.unlink(missing_ok=True)
            finally:
                _threads.pop(lock, None)
        if not (seconds := interval()):
            raise TimeoutError(
                f"another process was still {job} when the time was up; allow more time, or if it "
                "is paused, resume it or kill it"
            )
        time.sleep(seconds)
    return work()


def _open(path: Path) -> FileIO | None:
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        return FileIO(path, "a+", opener=lambda _, f: os.open(path, f | os.O_NOFOLLOW, 0o666))
    except OSError as error:
        if error.errno in _CANNOT_CREATE:
            return None
        raise


def _acquire(file: FileIO, path: Path) -> bool:
    """False too if `path` is no longer this file, because its last holder has removed it."""

    def is_current() -> bool:
        with contextlib.suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(file.fileno()), os.stat(path))
        return False

    try:
        return is_current() and try_lock(file.fileno(), LOCK_EX) and is_current()
    except OSError as error:
        if error.errno in _CANNOT_LOCK:
            return True
        if error.errno == errno.ESTALE:  # how NFS reports that removal
            return False
        raise


def _close_in_child() -> None:
    # A child shares its parent's file locks, and would hold them past the parent's death.
    while _threads:
        _threads.popitem()[0].close()


os.register_at_fork(after_in_child=_close_in_child)
