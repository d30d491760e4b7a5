"""Writes folders that appear atomically and outlast a power cut."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

_T = TypeVar("_T")


def sync(path: Path) -> None:
    """A file, with what was written through any mapping of it; or a folder's entries."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(fd)


def sync_tree(folder: Path) -> None:
    for parent, _, names in os.walk(folder, topdown=False):
        for name in (*names, "."):
            with contextlib.suppress(FileNotFoundError):  # a draft has been published or removed
                sync(Path(parent, name))


def write_folder(
    prefix: Path, write: Callable[[Path], object], publish: Callable[[Path], _T], mode: int = 0o700
) -> _T:
    """Has `write` fill a draft folder, syncs it, and has `publish` rename it.

    It first removes the other drafts whose paths start with `prefix`, such as those of killed
    processes. That needs no lock: a live writer that loses its draft starts another.
    """
    for name in os.listdir(prefix.parent):
        if name.startswith(prefix.name):
            discard(prefix.with_name(name), prefix)
    while True:
        (draft := _unique(prefix)).mkdir(mode)
        try:
            write(draft)
            sync_tree(draft)
            result = publish(draft)
        except OSError:
            if draft.exists():
                raise
        else:
            sync(prefix.parent)
            return result
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def rename_if_free(draft: Path, path: Path) -> bool:
    """False if another folder with files in it is at `path`."""
    try:
        draft.rename(path)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return False
        raise
    return True


def discard(folder: Path, prefix: Path) -> None:
    """Renames it to a draft first, so that nobody can publish or open half of it."""
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(_unique(prefix)), ignore_errors=True)


def _unique(prefix: Path) -> Path:
    return prefix.with_name(f"{prefix.name}-{secrets.token_hex(8)}")
