"""From a constructor's keywords to its ring: found, resumed from a checkpoint, or new."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trl_shared.checkpoint import files
from trl_shared.checkpoint.access import read_checkpoint
from trl_shared.checkpoint.checkpoint import Checkpoint, Progress, no_progress
from trl_shared.checkpoint.restore import fill_new_ring
from trl_shared.layout.settings import Wanted
from trl_shared.replay.persistence.methods import hints_of
from trl_shared.ring.limits import Limit
from trl_shared.ring.local import scratch
from trl_shared.ring.local.ring import LocalRing
from trl_shared.runtime.deadline import Deadline
from trl_shared.shm.file_lock import run_locked
from trl_shared.shm.segment import lock_for, lock_on_disk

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
    source: Checkpoint | None = None  # a checkpoint that the caller has opened, to fill a new ring
    progress: Progress = no_progress
    checkpointer: Any = None  # the buffer's, which tells how a stock one saved to `resume_from`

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
        self, wanted: Wanted, defaults: dict[str, Any] | None = None, limit: Limit | None = None
    ) -> LocalRing:
        def find_or_create() -> LocalRing:
            return LocalRing.open(
                *(wanted.settings, self.name, self.scratch_dir, defaults, limit, self.path),
                force=self.force,
                exclusive=self.exclusive,
                fill=self._fill,
                left_out=wanted.left_out,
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
        def resume(source: Checkpoint) -> None:
            fill_new_ring(ring, source)
            self.resumed = source.handle

        if self.source:
            fill_new_ring(ring, self.source, self.progress)
        elif self.resume_from is not None and files.was_ever_saved(Path(self.resume_from)):
            hints = hints_of(self.checkpointer, ring.settings.ndim, ring.settings)
            read_checkpoint(self.resume_from, True, self._deadline, resume, hints)
