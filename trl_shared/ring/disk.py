"""A ring that is kept on a disk, and so can meet a reboot or a power cut.

A flush syncs every file, and then *seals* the control file with the operation that they hold. The
next write breaks the seal on the disk before it changes anything else there.
"""

import errno
import os
from pathlib import Path
from typing import Any

from trl_shared._native import core
from trl_shared.ring.deadline import PATIENCE, Deadline
from trl_shared.shm.records import read_record, write_record
from trl_shared.shm.syncs import sync, sync_tree
from trl_shared.shm.turns import turn

_BOOT = "boot.json"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def _present(folder: Path) -> dict[str, Any]:
    """A copy of the files is no safer than what a power cut leaves, so it counts as one."""
    return {"boot": _BOOT_ID.read_text().strip(), "inode": (folder / "control").stat().st_ino}


def mark_present(folder: Path) -> None:
    draft = folder / f"{_BOOT}.new"
    draft.unlink(missing_ok=True)
    write_record(draft, _present(folder))
    sync(draft)
    os.replace(draft, folder / _BOOT)


def persist(folder: Path, native: core.Core, operation: int) -> None:
    """Every operation up to that one has finished."""
    sync_tree(folder)
    native.seal(operation + 1)
    sync(folder / "control")


def join(folder: Path, native: core.Core, force: bool) -> None:
    """The first process since a reboot checks the seal, and clears what the last boot's left."""
    if read_record(folder / _BOOT) == _present(folder):
        return
    with turn(folder / "lock", Deadline(PATIENCE).nap, "opening this buffer"):
        if read_record(folder / _BOOT) == _present(folder):
            return
        if native.seal(0) != native.state()[0] + 1 and not force:
            raise OSError(
                errno.EUCLEAN,
                "this buffer was written after its last flush(), and the machine has restarted or "
                "the folder was copied since, so rows may be torn; load a checkpoint, or pass "
                "force=True to open it as it is",
                str(folder.parent.parent),
            )
        native.revive()
        # Remote clients may still have ids that the disk never heard of.
        native.count(core.STREAMS, 1 << 32)
        native.count(core.REMOTE_WRITERS, core.RECEIPTS)
        mark_present(folder)
