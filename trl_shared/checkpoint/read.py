"""Opens one of our checkpoints. All of it is checked before any row is given out (G9)."""

import itertools
import json
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xxhash import xxh3_128

from trl_shared.checkpoint import handle_record
from trl_shared.checkpoint.checkpoint import COUNTERS, Checkpoint, Part
from trl_shared.checkpoint.files import MANIFEST, Files, MemoryFiles
from trl_shared.checkpoint.save import ENDS, HANDLE, PRIORITIES, STREAMS, VERSION, checksum_of
from trl_shared.layout.layout import SCHEMA_ERRORS
from trl_shared.ring import packed
from trl_shared.ring.blobs import Blobs
from trl_shared.ring.limits import UNBOUNDED, Limit
from trl_shared.ring.scan import STEP_BYTES
from trl_shared.ring.schema import (
    EXTENT_BYTES,
    MAX_PRIORITY,
    PRIORITY_BYTES,
    WORD,
    Schema,
    Settings,
)
from trl_shared.rows.layout import TensorLayout
from trl_shared.runtime.arguments import real_number, whole_number
from trl_shared.shm.records import MAX_RECORD_BYTES


@dataclass
class _Own(Checkpoint):
    files: Files = field(default_factory=MemoryFiles)
    names: list[str] = field(default_factory=list)

    def read(self, start: int, stop: int) -> tuple[list[Any], Any, Any]:
        assert self.layout
        schema, count = self.layout.schema, stop - start
        tensors, blobs = self.layout.allocate((count,)), Blobs()
        for name, tensor, column, width in zip(
            self.names, tensors, schema.columns, schema.widths, strict=True
        ):
            memory = packed.rows_at(tensor.data_ptr(), 1, count * width)[0]
            if column.codec:
                extents = memory.view(np.int64).reshape(-1, 2)
                extents[:] = blobs.put(
                    self._values(name, start * width // EXTENT_BYTES, len(extents))
                )
            else:
                _fill(self.files, name, start * width, memory)
        tensors = self.layout.decode(tensors, blobs)
        lanes = schema.lane_count
        priorities = _array(self.files, PRIORITIES, start * lanes, count * lanes, np.float32)
        return tensors, _array(self.files, STREAMS, start, count, np.int64), priorities

    def _values(self, name: str, first: int, count: int) -> list[bytes]:
        before = min(first, 1)
        ends = _array(self.files, name + ENDS, first - before, count + before, np.int64).tolist()
        ends = ends if before else [0, *ends]
        if sorted(ends) != ends or ends[0] < 0 or ends[-1] > self.files.size(name):
            raise self.files.damaged(f"{name + ENDS} is out of order")
        data = _array(self.files, name, ends[0], ends[-1] - ends[0], np.uint8).tobytes()
        return [data[a - ends[0] : b - ends[0]] for a, b in itertools.pairwise(ends)]


def open_own(files: Files) -> Checkpoint:
    try:
        size = min(files.size(MANIFEST), 4 * MAX_RECORD_BYTES)
        manifest = json.loads(_array(files, MANIFEST, 0, size, np.uint8).tobytes())
        if whole_number("format", manifest["format"], 1, UNBOUNDED) > VERSION:
            raise OSError(
                f"the checkpoint in {str(files)!r} has format {manifest['format']}, but this "
                f"trl_shared reads format {VERSION}; upgrade trl_shared"
            )
        if checksum_of(body := manifest["body"]) != manifest["checksum"]:
            raise ValueError("its checksum is wrong")
        for name, (size, checksum) in body["files"].items():
            _verify(files, name, size, checksum)
        return _source(files, body)
    except SCHEMA_ERRORS as error:
        raise files.damaged(f"{MANIFEST}: {error!r}") from None


def _source(files: Files, body: dict[str, Any]) -> Checkpoint:
    settings, record = Settings.checked(**body["settings"]), body["schema"]
    parts = [
        Part(**{name: whole_number(name, n, 0, UNBOUNDED >> 2) for name, n in part.items()})
        for part in body["parts"]
    ]
    rows, sizes = sum(part.rows for part in parts), {n: f[0] for n, f in body["files"].items()}
    layout = None
    if record or rows:
        # Shards round their capacities up one by one, so together they may exceed max_size.
        whole = Settings(record["capacity"] * math.prod(record["lanes"]), settings.ndim)
        layout = TensorLayout(schema := Schema.from_record(record, whole), settings)
        widths = {STREAMS: WORD, PRIORITIES: PRIORITY_BYTES * schema.lane_count}
        for name, column, width in zip(body["columns"], schema.columns, schema.widths, strict=True):
            widths |= {name + ENDS: width // EXTENT_BYTES * WORD} if column.codec else {name: width}
        if any(sizes.get(name, 0) != rows * width for name, width in widths.items()):
            raise ValueError("its files do not hold its rows")
    handle = _array(files, HANDLE, 0, sizes.get(HANDLE, 0), np.uint8)
    return _Own(
        settings,
        layout,
        parts,
        Limit.checked(settings, **body["limit"]),
        dict(body["defaults"]),
        real_number("maximum", body["maximum"], 0, MAX_PRIORITY),
        {name: whole_number(name, body["counts"][name], 0, UNBOUNDED) for name in COUNTERS},
        handle_record.parse(handle.tobytes()),
        files,
        body["columns"],
    )


def _verify(files: Files, name: str, size: int, checksum: str) -> None:
    if files.size(name) != size:
        raise files.damaged(f"{name!r} has {files.size(name):,} bytes, not {size:,}")
    found, step = xxh3_128(), np.empty(min(size, STEP_BYTES), np.uint8)
    for offset in range(0, size, STEP_BYTES):
        found.update(_fill(files, name, offset, step[: size - offset]))
    if found.hexdigest() != checksum:
        raise files.damaged(f"{name!r} has been altered")


def _array(files: Files, name: str, first: int, count: int, dtype: Any) -> Any:
    array = np.empty(count, dtype)
    _fill(files, name, first * array.itemsize, array.view(np.uint8))
    return array


def _fill(files: Files, name: str, offset: int, into: packed.Bytes) -> Any:
    if into.size and files.read(name, offset, into) != into.size:
        raise files.damaged(f"{name!r} is cut short")
    return into
