"""Reads a ring without holding its folder, so looking neither keeps, frees nor migrates it."""

import os
from pathlib import Path

from trl_shared._native import core
from trl_shared.ring.local.ring import LocalRing
from trl_shared.shm.folder import RECORD
from trl_shared.shm.records import read_record
from trl_shared.shm.segment import Segment


class _UnheldSegment(Segment):
    def __init__(self, path: Path) -> None:
        self.path, self.record, self.is_new = path, read_record(path / RECORD), False

    def close(self) -> None:
        """There is no hold to release."""


class ObservedRing(LocalRing):
    def __init__(self, folder: Path) -> None:
        segment = _UnheldSegment(folder)
        super().__init__(segment, readonly=True, kind=segment.kind)

    def _map_control(self, force: bool) -> None:
        if (outcome := self.native.open(os.fsencode(self.segment.path))) == core.OUTDATED:
            raise OSError(
                "this buffer has the format of trl_shared 0.1; once that release's processes have "
                "ended, trl_shared.attach migrates it"
            )
        if outcome != core.DONE:
            raise self.damaged("the control file")
