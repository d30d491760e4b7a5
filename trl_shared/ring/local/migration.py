"""Migrates a ring of format 2 to format 3, in place.

The two lock journals and store values differently, so their releases must never share a ring. Each
step can be repeated, and the control file's version is the last to change (G3).
"""

import errno
import os
import re

from trl_shared._native import core
from trl_shared.ring.local import files, heap_migration
from trl_shared.ring.schema import Settings
from trl_shared.shm.durable import sync
from trl_shared.shm.folder import RECORD
from trl_shared.shm.records import open_own
from trl_shared.shm.segment import Segment


def migrate(segment: Segment, settings: Settings) -> None:
    folder = os.fsencode(segment.path)

    def is_outdated() -> bool:
        return core.Core().open(folder) == core.OUTDATED

    def rewrite() -> None:
        _raise_recorded_format(segment)  # first, so that the earlier release says to upgrade
        (native := core.Core()).open(folder)
        for schema, columns in files.read_schemas(segment.path, settings):
            if schema.coded:
                heap_migration.move_to_arena(columns, settings, schema, native)
        core.format(folder)
        sync(segment.path / "control")

    if not segment.folder.run_alone(is_outdated, rewrite):
        raise OSError(
            errno.EBUSY,
            "a process with an earlier release of trl_shared is using this buffer, and the two "
            "cannot share it; end that process, and this release will then migrate the buffer",
            str(segment.path),
        )


def _raise_recorded_format(segment: Segment) -> None:
    """One byte changes. A new file would lose the hard link that is the buffer's name."""
    with open(open_own(segment.path / RECORD, os.O_RDWR), "r+b", 0) as file:
        if found := re.search(rb'"format":\s*(\d)', file.read()):
            os.pwrite(file.fileno(), b"%d" % core.FORMAT_VERSION, found.start(1))
        os.fsync(file.fileno())
