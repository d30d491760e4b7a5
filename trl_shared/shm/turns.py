"""Lets one process at a time do a long job. If it dies, the next takes over (G3)."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from fcntl import LOCK_EX
from pathlib import Path

from trl_shared.shm.folder import try_lock
from trl_shared.shm.records import open_own

_open: set[int] = set()


def _close_in_child() -> None:
    # A child shares its parent's file locks, and would hold them past the parent's death.
    while _open:
        os.close(_open.pop())


os.register_at_fork(after_in_child=_close_in_child)


@contextlib.contextmanager
def turn(lock: Path, nap: Callable[[], float], job: str) -> Iterator[None]:
    """`nap` says how long to sleep before the next try, or 0 to give up with `TimeoutError`."""
    while (fd := _take(lock)) is None:
        if not (seconds := nap()):
            raise TimeoutError(
                f"another process was still {job} when the time was up; allow more time, or if it "
                "is paused, resume it or kill it"
            )
        time.sleep(seconds)
    try:
        yield
    finally:
        if fd in _open:
            lock.unlink(missing_ok=True)
            _close(fd)


def _take(lock: Path) -> int | None:
    _open.add(fd := open_own(lock, os.O_RDWR | os.O_CREAT))
    with contextlib.suppress(FileNotFoundError):  # its last holder has just removed it
        if try_lock(fd, LOCK_EX) and os.path.samestat(os.fstat(fd), os.stat(lock)):
            return fd
    _close(fd)
    return None


def _close(fd: int) -> None:
    _open.remove(fd)
    os.close(fd)
