"""Fills a new ring from a checkpoint."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trl_shared.checkpoint import files
from trl_shared.checkpoint.access import read_checkpoint
from trl_shared.checkpoint.checkpoint import Checkpoint, Progress, no_progress
from trl_shared.checkpoint.restore import fill_new_ring
from trl_shared.replay.persistence.methods import hints_of
from trl_shared.ring.local import opening
from trl_shared.ring.local.ring import LocalRing


@dataclass
class Opener(opening.Opener):
    progress: Progress = no_progress
    checkpointer: Any = None  # the buffer's, which tells how a stock one saved to `resume_from`

    def _fill(self, ring: LocalRing) -> None:
        def resume(source: Checkpoint) -> None:
            fill_new_ring(ring, source)
            self.resumed = source.handle

        if self.source:
            fill_new_ring(ring, self.source, self.progress)
        elif self.resume_from is not None and files.was_ever_saved(Path(self.resume_from)):
            hints = hints_of(self.checkpointer, ring.settings.ndim, ring.settings)
            read_checkpoint(self.resume_from, True, self._deadline, resume, hints)
