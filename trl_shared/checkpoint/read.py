"""Opens one of our checkpoints. All of it is checked before any row is given out (G9)."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xxhash import xxh3_128

from trl_shared.checkpoint import handle_record
from trl_shared.checkpoint.checkpoint import COUNTERS, Checkpoint, Part
from trl_shared.checkpoint.files import MANIFEST, Files, MemoryFiles
from trl_shared.checkpoint.save import HANDLE, PRIORITIES, STREAMS, VALUES, VERSION, checksum_of
from trl_shared.layout.layout import SCHEMA_ERRORS
from trl_shared.ring import packed
from trl_shared.ring.blobs import Blobs, Extents, decode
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

_GAP = 64 << 10
_ENDS = ".ends"  # in format 1, beside the values of a coded column: where each of them ends


@dataclass
class OwnCheckpoint(Checkpoint):
    files: Files = field(default_factory=MemoryFiles)
    names: list[str] = field(default_factory=list)
    version: int = VERSION

    @property
    def value_bytes(self) -> int:
        coded = self.layout.schema.coded if self.layout else []
        return sum(map(self.files.size, {self._file_of_values(column) for column in coded}))

    def _file_of_values(self, column: int) -> str:
        return self.names[column] if self.version == 1 else VALUES

    def read(self, start: int, stop: int) -> tuple[list[Any], Any, Any]:
        return self.read_some(range(len(self.names)), start, stop)

    def read_some(
        self, numbers: Sequence[int], start: int, stop: int
    ) -> tuple[list[Any], Any, Any]:
        assert self.layout
        lanes, count = self.layout.lane_count, stop - start
        tensors = self.columns(numbers, start, stop)
        priorities = _array(self.files, PRIORITIES, start * lanes, count * lanes, np.float32)
        return tensors, _array(self.files, STREAMS, start, count, np.int64), priorities

    def columns(self, numbers: Sequence[int], start: int, stop: int) -> list[Any]:
        assert self.layout
        schema, count = self.layout.schema, stop - start
        tensors, blobs = self.layout.allocate((count,), numbers), Blobs()
        for column, tensor in zip(numbers, tensors, strict=True):
            width = schema.widths[column]
            memory = packed.rows_at(tensor.data_ptr(), 1, count * width)[0]
            if column not in schema.coded:
                _fill(self.files, self.names[column], start * width, memory)
                continue
            per_row = schema.codecs[column].extents
            extents = self._extents(self.names[column], start * per_row, count * per_row)
            self._load_values(self._file_of_values(column), extents, blobs)
            if column in schema.varying:
                memory.view(np.int64)[:] = extents.ravel()
            else:
                decode(schema, column, extents, tensor.data_ptr())
        return self.layout.decode(tensors, blobs, numbers)

    def _extents(self, name: str, first: int, count: int) -> Extents:
        if self.version > 1:
            extents: Extents = _array(self.files, name, 2 * first, 2 * count, np.int64)
            return extents.reshape(-1, 2)
        before = min(first, 1)
        ends = _array(self.files, name + _ENDS, first - before, count + before, np.int64)
        ends = ends if before else np.insert(ends, 0, 0)
        return np.stack([ends[:-1], np.diff(ends)], 1)

    def _load_values(self, name: str, extents: Extents, blobs: Blobs) -> None:
        """Turns offsets into addresses. Values that lie near each other are read at once."""
        offsets, lengths = extents.T
        if extents.min(initial=0) < 0 or (offsets > self.files.size(name) - lengths).any():
            raise self.files.damaged(f"a value lies outside {name!r}")
        order = np.flatnonzero(lengths)
        order = order[np.argsort(offsets[order])]
        ends = np.maximum.accumulate(offsets[order] + lengths[order])
        for run in np.split(order, np.flatnonzero(offsets[order[1:]] > ends[:-1] + _GAP) + 1):
            if run.size:
                start, end = int(offsets[run[0]]), int((offsets[run] + lengths[run]).max())
                blobs.append(data := _array(self.files, name, start, end - start, np.uint8))
                offsets[run] += data.ctypes.data - start


def open_own(files: Files) -> OwnCheckpoint:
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
        return _source(files, body, manifest["format"])
    except SCHEMA_ERRORS as error:
        raise files.damaged(f"{MANIFEST}: {error!r}") from None


def _source(files: Files, body: dict[str, Any], version: int) -> OwnCheckpoint:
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
        for name, column, width in zip(
            body["columns"], schema.columns, schema.encoded.widths, strict=True
        ):
            has_ends = column.codec and version == 1
            widths |= {name + _ENDS: width // EXTENT_BYTES * WORD} if has_ends else {name: width}
        if any(sizes.get(name, 0) != rows * width for name, width in widths.items()):
            raise ValueError("its files do not hold its rows")
    handle = _array(files, HANDLE, 0, sizes.get(HANDLE, 0), np.uint8)
    return OwnCheckpoint(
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
        version,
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
