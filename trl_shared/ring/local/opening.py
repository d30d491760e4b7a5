"""From a constructor's keywords to its ring: found, or new."""

import contextlib
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from trl_shared.ring.limits import Limit
from trl_shared.ring.local import scratch
from trl_shared.ring.local.ring import LocalRing
from trl_shared.ring.schema import Settings
from trl_shared.runtime.deadline import Deadline
from trl_shared.shm.file_lock import run_locked
from trl_shared.shm.segment import Segment, lock_for, lock_on_disk

_Path = str | os.PathLike[str]


@dataclass
class Opener:
    """The keywords that say where a buffer is, and what to do if it is there or missing."""

    name: str | None = None
    path: _Path | None = None
    scratch_dir: _Path | None = None
    force: bool = False
    exclusive: bool = False
    resume_from: _Path | None = None
    timeout: float | None = None
    source: Any = None  # a checkpoint that the caller has opened, to fill a new ring

    def __post_init__(self) -> None:
        if self.name is not None and self.scratch_dir is not None:
            raise ValueError(
                "scratch_dir is for unnamed buffers, as attach(name) could not find one there; set "
                "TRL_SHARED_DIR to move named ones"
            )
        if self.path is not None and (self.name is not None or self.scratch_dir is not None):
            raise ValueError("a buffer with a path has no name and no scratch_dir; leave them out")
        if not isinstance(self.resume_from, str | os.PathLike | None):
            raise TypeError(
                f"resume_from must be the path that dumps() is given, not {self.resume_from!r}"
            )
        self._deadline = Deadline(self.timeout)
        self.resumed: dict[str, Any] = {}  # the saver's handle state, if `open` has resumed

    def open(
        self,
        wanted: tuple[Settings, Collection[str]],
        defaults: dict[str, Any] | None = None,
        limit: Limit | None = None,
    ) -> LocalRing:
        """`wanted` has the settings, and the names of those that only a new ring takes."""

        def find_or_create() -> LocalRing:
            return LocalRing.open(
                *(wanted[0], self.name, self.scratch_dir, defaults, limit, self.path),
                force=self.force,
                exclusive=self.exclusive,
                fill=self._fill,
                left_out=wanted[1],
            )

        if lock := self._lock():
            ring = run_locked(lock, self._deadline.interval, "loading this buffer", find_or_create)
        else:
            ring = find_or_create()
        with contextlib.ExitStack() as on_error:
            on_error.callback(ring.close)
            if limit is not None:
                ring.require_limit(limit)
            if self.resume_from is not None:
                ring.reopen()
            on_error.pop_all()
        if self.scratch_dir is not None:
            scratch.adopt(ring)
        if not ring.is_creator:  # another process published its ring first
            self.resumed = {}
        return ring

    def _lock(self) -> Path | None:
        """A process with no `resume_from` waits for a loader too, or its empty ring would win."""
        if self.source or (self.name is None and self.path is None):
            return None
        lock = lock_for(self.name) if self.name is not None else lock_on_disk(str(self.path))
        return lock if self.resume_from is not None or lock.exists() else None

    def _fill(self, ring: LocalRing) -> None:
        """Gets a new ring before any other process can find it."""


def find(
    name: str | None, path: _Path | None, timeout: float | None, readonly: bool, force: bool
) -> LocalRing:
    """For `attach`."""
    if (name is None) == (path is None):
        raise TypeError("attach() needs the name that the buffer was made with, or else its path")

    def attempt() -> Segment:
        return Segment.find(cast(str, name)) if path is None else Segment.find_on_disk(path)

    segment = Deadline(0 if timeout is None else timeout).retry(attempt, FileNotFoundError)
    return LocalRing(segment, readonly, force=force)
