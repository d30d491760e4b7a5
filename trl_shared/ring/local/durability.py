"""A ring that is kept on a disk, and so can meet a reboot or a power cut.

A flush syncs every file, and then *seals* the control file with the operation that they hold. The
next write breaks the seal on the disk before it changes anything else there.
"""

import errno
import os
import secrets
from pathlib import Path
from typing import Any

from trl_shared._native import core
from trl_shared.shm.durable import sync, sync_tree
from trl_shared.shm.folder import Folder
from trl_shared.shm.records import read_record, write_record

_BOOT = "boot.json"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def _present(folder: Path) -> dict[str, Any]:
    """A copy of the files is no safer than what a power cut leaves, so it counts as one."""
    return {"boot": _BOOT_ID.read_text().strip(), "inode": (folder / "control").stat().st_ino}


def mark_present(folder: Path) -> None:
    draft = folder / f"{_BOOT}.{secrets.token_hex(8)}"
    write_record(draft, _present(folder))
    sync(draft)
    os.replace(draft, folder / _BOOT)


def persist(folder: Path, native: core.Core, operation: int) -> None:
    """Every operation up to that one has finished."""
    sync_tree(folder)
    native.seal(operation + 1)
    sync(folder / "control")


def join(folder: Folder, native: core.Core, force: bool) -> None:
    """The first process since a reboot checks the seal, and repairs what the disk may have missed.

    Containers can have boot ids of their own, so a ring that others are using has had no reboot.
    """
    # The seal is read first: a racing process breaks it only after the two steps below.
    is_sealed = native.seal(0) == native.state()[0] + 1
    is_live = folder.is_in_use_elsewhere()
    if read_record(folder.path / _BOOT) != _present(folder.path) and not is_live:
        if not (is_sealed or force):
            raise OSError(
                errno.EUCLEAN,
                "this buffer was written after its last flush(), and the machine has restarted or "
                "the folder was copied since, so rows may be torn; load a checkpoint, or pass "
                "force=True to open it as it is",
                str(folder.path.parent.parent),
            )
        native.recover_from_reboot()
        mark_present(folder.path)
    folder.mark_in_use()
