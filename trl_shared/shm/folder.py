"""Folders that go away when nobody needs them (G7).

A folder is needed while a process holds it, with a shared file lock that dies with the process,
or while it is published: its record then has a second hard link outside it. Making that link
is atomic and never replaces, so of several racing folders exactly one is published.
"""

import contextlib
import fcntl
import os
import re
import shutil
import time
import weakref
from collections.abc import Callable
from pathlib import Path

from trl_shared.shm.exits import at_exit
from trl_shared.shm.records import open_own

RECORD = "meta.json"
KEPT = "trl_shared-buffer"  # a folder in one of this name stays until its owner removes it

_PATIENCE = 10.0  # seconds for another process to finish removing a folder


class Folder:
    """A hold on a folder. A forked child shares the lock, and so holds the folder too."""

    def __init__(self, path: Path) -> None:
        fd = open_own(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            _lock_shared(fd, path)
        except BaseException:
            os.close(fd)
            raise
        self.path = path
        self.when_last: list[Callable[[Path], None]] = []  # run by a kept folder's last holder
        self._finalizer = weakref.finalize(self, _release, fd, path, self.when_last)
        self._finalizer.atexit = False  # children may outlast atexit; see _release_all
        _held.add(self)

    @classmethod
    def make(cls, path: Path) -> "Folder":
        """Makes the folder, or joins whoever is making it."""
        while True:
            with contextlib.suppress(FileExistsError):
                os.mkdir(path, 0o700)
            with contextlib.suppress(FileNotFoundError):  # swept before it was held
                return cls(path)

    def publish(self, link: Path) -> bool:
        """Returns False if `link` is taken."""
        try:
            os.link(self.path / RECORD, link)
        except FileExistsError:
            return False
        return True

    def release(self) -> None:
        # Calling the finalizer itself would do nothing once the interpreter is exiting.
        if detached := self._finalizer.detach():
            _release(*detached[2])


def sweep(parent: Path, pattern: re.Pattern[str]) -> None:
    """Removes the matching folders that nobody needs, such as those of killed processes."""
    for entry in os.listdir(parent):
        if pattern.fullmatch(entry):
            remove_if_unneeded(parent / entry)


def _lock_shared(fd: int, path: Path) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not try_lock(fd, fcntl.LOCK_SH):
        if time.monotonic() > deadline:
            raise TimeoutError(f"a paused process is removing {str(path)!r}; resume or end it")
        time.sleep(0.001)
    if not os.path.samestat(os.fstat(fd), os.stat(path)):
        raise FileNotFoundError(f"{str(path)!r} was removed")


def try_lock(fd: int, kind: int) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_kept(path: Path) -> bool:
    return path.parent.name == KEPT


def is_published(path: Path) -> bool:
    try:
        return is_kept(path) or os.stat(path / RECORD).st_nlink > 1
    except FileNotFoundError:
        return False


def remove_if_unneeded(path: Path) -> None:
    # Whatever cannot be removed now is left to the next sweep.
    with contextlib.suppress(OSError):
        if is_published(path):
            return
        fd = open_own(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            locked = try_lock(fd, fcntl.LOCK_EX) and os.path.samestat(os.fstat(fd), os.stat(path))
            if locked and not is_published(path):
                (path / RECORD).unlink(missing_ok=True)  # first, so that no remnant opens
                shutil.rmtree(path)
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)  # a fork in another thread may share the lock
            os.close(fd)


def is_held(path: Path) -> bool:
    fd = open_own(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        return not try_lock(fd, fcntl.LOCK_EX)
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)
        os.close(fd)


def _release(fd: int, path: Path, when_last: list[Callable[[Path], None]]) -> None:
    os.close(fd)
    if not is_kept(path):
        return remove_if_unneeded(path)
    with contextlib.suppress(OSError):  # it was removed, or the disk fails: no caller is left
        if when_last and not is_held(path):
            when_last[0](path)


_held: weakref.WeakSet[Folder] = weakref.WeakSet()


@at_exit
def _release_all() -> None:
    for folder in list(_held):
        folder.release()
