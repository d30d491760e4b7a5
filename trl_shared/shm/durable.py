"""Makes files outlast a power cut."""

import contextlib
import os
from pathlib import Path


def sync(path: Path) -> None:
    """A file, with what was written through any mapping of it; or a folder's entries."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def sync_tree(folder: Path) -> None:
    for parent, _, names in os.walk(folder, topdown=False):
        for name in (*names, "."):
            with contextlib.suppress(FileNotFoundError):  # a heap's chunks come and go
                sync(Path(parent, name))
