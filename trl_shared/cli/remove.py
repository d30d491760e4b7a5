"""`trl-shared rm` and `clean`."""

import contextlib
import errno

from trl_shared.cli import inspection
from trl_shared.ring.description import in_units
from trl_shared.shm import segment
from trl_shared.shm.folder import RECORD, is_held, is_persistent, is_published, remove_if_unneeded
from trl_shared.shm.records import read_record


def rm(targets: list[str], force: bool) -> None:
    folders, unreadable = {}, []
    for target in targets:
        try:
            folders[inspection.find(target)] = target
        except OSError as error:
            if error.errno != errno.EBADMSG or "/" in target:
                raise
            if not force:
                raise RuntimeError(
                    f"{target!r} is damaged, and may be in use; pass --force"
                ) from None
            unreadable.append(target)
    for folder, target in folders.items():  # G5: all are checked before any goes
        if not force and folder.exists() and is_held(folder):
            pids = [process["pid"] for process in inspection.processes(folder)]
            raise RuntimeError(f"{target!r} is in use by {pids}; end those, or pass --force")
    for name in unreadable:
        segment.unlink(name)
        print(f"Removed the name {name!r}; trl-shared clean frees what is left")
    for folder, target in folders.items():
        if is_persistent(folder):
            segment.remove_persistent(folder)
        elif not (folder / RECORD).exists():
            with contextlib.suppress(FileNotFoundError):  # the target is an id
                segment.unlink(target)
            remove_if_unneeded(folder)
        elif is_published(folder):
            segment.unlink(read_record(folder / RECORD)["name"])
        else:
            remove_if_unneeded(folder)
        is_left = folder.exists()
        print(f"{target!r} goes when its last user ends" if is_left else f"Removed {target!r}")


def clean() -> None:
    sizes = {folder: inspection.size_of(folder) for folder in segment.all_segments()}
    for folder in sizes:
        remove_if_unneeded(folder)
    gone = [size for folder, size in sizes.items() if not folder.exists()]
    print(f"Removed {len(gone)} abandoned by killed processes, and freed {in_units(sum(gone))}")
