"""Who waits for what. A long wait leaves an empty file in the ring's folder, for others to see."""

import contextlib
import os
import threading
import time
from pathlib import Path

ROWS, ROOM = "rows", "room"  # or else the pid of a writer
DELAY = 0.1  # seconds, before which a wait costs nothing more

_PREFIX = "waiting"


class Notice:
    _file: Path | None = None

    def __init__(self, folder: Path, waited: float = 0) -> None:
        self._folder, self._due = folder, time.monotonic() + DELAY - waited

    def post(self, what: object) -> None:
        if self._file is None and time.monotonic() >= self._due:
            self._file = self._folder / f"{_PREFIX}-{os.getpid()}-{threading.get_ident()}-{what}"
            with contextlib.suppress(OSError):  # a full disk must not end the wait
                _remove_stale(self._folder)
                self._file.touch(0o600)

    def __enter__(self) -> "Notice":
        return self

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            self._file.unlink(missing_ok=True)


def _remove_stale(folder: Path) -> None:
    """Those of killed waiters. One of another PID namespace goes too, and `top` cannot see it."""
    for file in folder.glob(f"{_PREFIX}-*-*"):
        if not Path("/proc", file.name.split("-")[1]).exists():
            file.unlink(missing_ok=True)


def waits_of(folder: Path, pid: int) -> list[str]:
    return sorted({file.name.rpartition("-")[2] for file in folder.glob(f"{_PREFIX}-{pid}-*")})
