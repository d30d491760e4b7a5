"""A segment that is one run of bytes, zero at first."""

import mmap
import os
from functools import partial
from pathlib import Path
from typing import Any

from trl_shared.shm.records import check_version, damaged, open_own
from trl_shared.shm.reserve import reserve
from trl_shared.shm.segment import Segment

VERSION = 1
FILE = "memory"


def new_memory(kind: str, size: int, name: str | None = None, start: bytes = b"") -> Segment:
    """With a name that is taken, the segment that has it."""
    create_files = partial(_create_files, kind, size, start)
    segment = (
        Segment.create(create_files) if name is None else Segment.find_or_create(name, create_files)
    )
    return segment.of_kind(kind)


def open_memory(segment: Segment, size: int) -> int:
    """A descriptor of its file, for the caller to close."""
    check_version(segment.path, segment.record, VERSION)
    fd = open_own(segment.path / FILE, os.O_RDWR)
    if os.fstat(fd).st_size < size:
        os.close(fd)
        raise damaged(segment.path, "its memory is cut short")
    return fd


def map_memory(segment: Segment, size: int) -> mmap.mmap:
    with open(open_memory(segment, size), "r+b") as file:
        return mmap.mmap(file.fileno(), size)


def _create_files(kind: str, size: int, start: bytes, folder: Path) -> dict[str, Any]:
    reserve(folder, {FILE: size})
    with open(open_own(folder / FILE, os.O_WRONLY), "wb") as file:
        file.write(start)
    return {"kind": kind, "format": VERSION}
