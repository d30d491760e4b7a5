"""Rows that never change, and so need no protocol. docs/format.md describes their files."""

import contextlib
import errno
import math
import mmap
import os
import secrets
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from trl_shared.ring import packed
from trl_shared.ring.packed import Bytes
from trl_shared.ring.schema import MAX_SIZE, Schema, Settings
from trl_shared.runtime.arguments import whole_number
from trl_shared.runtime.deadline import Deadline
from trl_shared.shm.durable import rename_if_free, write_folder
from trl_shared.shm.file_lock import run_locked
from trl_shared.shm.folder import RECORD
from trl_shared.shm.records import check_version, open_own, read_record, write_record
from trl_shared.shm.reserve import reserve
from trl_shared.shm.segment import Segment, lock_for

KIND = "dataset"
VERSION = 2
_ROWS = "rows"

_T = TypeVar("_T")


class DatasetColumns(NamedTuple):
    schema: Schema
    columns: list[Bytes]  # each of the shape (rows, width), with offsets in its extents
    values: Bytes
    loader: str | None = None  # the fingerprint of the function that made it


def mapped(folder: Path, record: dict[str, Any]) -> DatasetColumns:
    """Read-only, so that the kernel stops any stray write."""
    check_version(folder, record, VERSION)
    try:
        stored = record["schema"]
        cells, ndim = stored["capacity"] * math.prod(stored["lanes"]), len(stored["lanes"]) + 1
        schema = Schema.from_record(stored, Settings.checked(cells, ndim))
        value_bytes = whole_number("value_bytes", record.get("value_bytes", 0), 0, MAX_SIZE << 4)
        sizes, offsets = _places(schema, value_bytes)
        with open(open_own(folder / _ROWS, os.O_RDONLY), "rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if len(data) != offsets[-1] + 1:
            raise ValueError(f"its rows take {len(data)} bytes")
    except (KeyError, TypeError, ValueError, FileNotFoundError) as error:
        raise damaged(folder, error) from None
    columns = [
        np.frombuffer(data, np.uint8, size, offset).reshape(schema.capacity, width)
        for size, offset, width in zip(sizes, offsets, schema.encoded.widths, strict=False)
    ]
    values = np.frombuffer(data, np.uint8, sizes[-1], offsets[-2])
    return DatasetColumns(schema, columns, values, record.get("loader"))


def damaged(folder: Path, cause: object) -> OSError:
    message = f"the dataset's files are damaged ({cause!r}); remove it, and create it again"
    return OSError(errno.EBADMSG, message, str(folder))


def in_memory(load: Callable[[], DatasetColumns], name: str | None, deadline: Deadline) -> Segment:
    """Calls `load` only if there is no dataset of that name, and no other process is making it."""
    if name is None:
        return Segment.create(partial(_create_files, load()))
    with contextlib.suppress(FileNotFoundError):
        return Segment.find(name)

    def create() -> Segment:
        return Segment.find_or_create(name, lambda folder: _create_files(load(), folder))

    return _alone(lock_for(name), deadline, create)


def on_disk(load: Callable[[], DatasetColumns], path: Path, deadline: Deadline) -> bool:
    """The same for a folder, which appears whole. Returns whether this call made it."""
    if (path / RECORD).exists():
        return False

    def create() -> bool:
        if (path / RECORD).exists():
            return False
        if path.exists() and os.listdir(path):
            raise FileExistsError(errno.EEXIST, "this folder holds other files; use another", path)
        dataset = load()
        return write_folder(
            path.with_name(f".{path.name}.trl_shared-draft"),
            lambda draft: write_record(draft / RECORD, _create_files(dataset, draft)),
            lambda draft: rename_if_free(draft, path),
        )

    path.parent.mkdir(parents=True, exist_ok=True)
    return _alone(path.with_name(f".{path.name}.trl_shared-lock"), deadline, create)


def read_own(folder: Path) -> dict[str, Any] | None:
    """The record of a dataset on disk, or None if the folder holds something else."""
    with contextlib.suppress(PermissionError):  # what others made is not ours
        if (record := read_record(folder / RECORD)).get("kind") == KIND:
            return record
    return None


def remove(folder: Path) -> None:
    """Only what `on_disk` wrote."""
    for name in (RECORD, _ROWS):
        (folder / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()


def _alone(lock: Path, deadline: Deadline, work: Callable[[], _T]) -> _T:
    return run_locked(lock, deadline.interval, "loading this dataset", work)


def _create_files(dataset: DatasetColumns, folder: Path) -> dict[str, Any]:
    offsets = _places(dataset.schema, dataset.values.size)[1]
    reserve(folder, {_ROWS: offsets[-1] + 1})  # an empty file could not be mapped
    with open(open_own(folder / _ROWS, os.O_WRONLY), "wb") as file:
        for column, offset in zip([*dataset.columns, dataset.values], offsets, strict=False):
            file.seek(offset)
            file.write(column.data)
        os.fchmod(file.fileno(), 0o400)
    record = {"kind": KIND, "format": VERSION, "id": secrets.token_hex(16)}
    record["value_bytes"] = dataset.values.size
    return record | {"schema": dataset.schema.to_record(), "loader": dataset.loader}


def _places(schema: Schema, value_bytes: int) -> tuple[list[int], list[int]]:
    sizes = [*(schema.capacity * width for width in schema.encoded.widths), value_bytes]
    return sizes, packed.offsets(sizes)
