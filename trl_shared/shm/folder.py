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
import threading
import time
import weakref
from collections.abc import Callable, Container
from pathlib import Path

from trl_shared._native import core
from trl_shared.runtime.hooks import at_exit
from trl_shared.shm.records import open_own

RECORD = "meta.json"
PERSISTENT = "trl_shared-buffer"  # a folder in one of this name stays until its owner removes it

_TIMEOUT = 10.0  # seconds for another process to finish removing a folder
_BRIEF_HOLD = 1.0  # seconds for those that only look at a folder to let go of it


class Folder:
    """A hold on a folder. A forked child shares the lock, and so holds the folder too."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._hold = hold = _Hold(path)
        weakref.finalize(self, hold.release).atexit = False  # see _release_all
        _held.add(hold)
        try:
            hold.fd = open_own(path, os.O_RDONLY | os.O_DIRECTORY)
            _lock_shared(hold.fd, path)
        except BaseException:
            hold.close()
            raise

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
        self._hold.release()

    def call_when_last(self, callback: Callable[[Path], None] | None) -> None:
        """For a kept folder: `release` calls it if no other hold is left."""
        self._hold.when_last = callback

    def run_alone(self, is_needed: Callable[[], bool], work: Callable[[], object]) -> bool:
        """Runs `work` while this is the only hold. False if it is needed and other holds stay.

        A failed try gives up the shared lock, so of several racing callers one gets through.
        """
        end = time.monotonic() + _BRIEF_HOLD
        try:
            while is_needed():
                if try_lock(self._hold.fd, fcntl.LOCK_EX):
                    if is_needed():
                        work()
                    break
                if time.monotonic() > end:
                    return False
                time.sleep(0.005)
            return True
        finally:
            _lock_shared(self._hold.fd, self.path)

    def mark_in_use(self) -> None:
        """Tells this hold from those of processes that are still checking the folder's files."""
        core.lock_first_byte(self._hold.fd)

    def is_in_use_elsewhere(self) -> bool:
        return core.is_first_byte_locked(self._hold.fd)


class _Hold:
    """What a `Folder` leaves to its finalizer. Releasing it twice is harmless."""

    def __init__(self, path: Path) -> None:
        self.path, self.fd = path, -1
        self.when_last: Callable[[Path], None] | None = None

    def close(self) -> bool:
        # Neither another thread nor a signal handler can run before the next call.
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)
        _held.discard(self)
        return fd >= 0

    def release(self) -> None:
        if not self.close():
            return
        if not is_persistent(self.path):
            return remove_if_unneeded(self.path)
        with contextlib.suppress(OSError):  # it was removed, or the disk fails: no caller is left
            if self.when_last and not is_held(self.path):
                self.when_last(self.path)


def sweep(parent: Path, pattern: re.Pattern[str], kept: Container[Path] = ()) -> None:
    """Removes the matching folders that nobody needs, such as those of killed processes."""
    for entry in os.listdir(parent):
        if pattern.fullmatch(entry) and parent / entry not in kept:
            remove_if_unneeded(parent / entry)


def _lock_shared(fd: int, path: Path) -> None:
    deadline = time.monotonic() + _TIMEOUT
    while not try_lock(fd, fcntl.LOCK_SH):
        if time.monotonic() > deadline:
            raise TimeoutError(f"a paused process has locked {str(path)!r}; resume or end it")
        time.sleep(0.001)
    if not os.path.samestat(os.fstat(fd), os.stat(path)):
        raise FileNotFoundError(f"{str(path)!r} was removed")


def try_lock(fd: int, kind: int) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_persistent(path: Path) -> bool:
    return path.parent.name == PERSISTENT


def is_published(path: Path) -> bool:
    try:
        return is_persistent(path) or os.stat(path / RECORD).st_nlink > 1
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
                # Each thread whose handle was closed under it may yet add a file.
                for _ in range(1 + threading.active_count()):
                    shutil.rmtree(path, ignore_errors=True)
                    if not path.exists():
                        break
        finally:
            try:
                fcntl.flock(fd, fcntl.LOCK_UN)  # a fork in another thread may share the lock
            finally:
                os.close(fd)


def is_held(path: Path) -> bool:
    fd = open_own(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        return not try_lock(fd, fcntl.LOCK_EX)
    finally:
        try:
            fcntl.flock(fd, fcntl.LOCK_UN)
        finally:
            os.close(fd)


# Not their folders: one that is collected as Python ends runs no finalizer any more.
_held: set[_Hold] = set()


@at_exit
def _release_all() -> None:
    """Not from `atexit`, which children may outlast."""
    for hold in list(_held):
        hold.release()
