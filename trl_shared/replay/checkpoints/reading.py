"""Opens one of our checkpoints. All of it is checked before any row is given out (G9)."""

import itertools
import json
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xxhash import xxh3_128

from trl_shared.replay import codecs
from trl_shared.replay.checkpoints import handles, saving
from trl_shared.replay.checkpoints.saving import ENDS, PRIORITIES, STREAMS
from trl_shared.replay.checkpoints.source import COUNTERS, STEP_BYTES, Part, Source
from trl_shared.replay.checkpoints.stores import MANIFEST, InMemory, Store
from trl_shared.replay.layout import FLAWS, Layout
from trl_shared.ring import blobs, packed
from trl_shared.ring.limits import UNBOUNDED, Limit
from trl_shared.ring.schema import (
    EXTENT_BYTES,
    MAX_PRIORITY,
    PRIORITY_BYTES,
    WORD,
    Schema,
    Settings,
    real_number,
    whole_number,
)
from trl_shared.shm.records import MAX_RECORD_BYTES


@dataclass
class _Own(Source):
    store: Store = field(default_factory=InMemory)
    names: list[str] = field(default_factory=list)

    def read(self, start: int, stop: int) -> tuple[list[Any], Any, Any]:
        assert self.layout
        schema, count = self.layout.schema, stop - start
        tensors = self.layout.allocate((count,))
        with blobs.scope():
            for name, tensor, column, width in zip(
                self.names, tensors, schema.columns, schema.widths, strict=True
            ):
                memory = packed.rows_at(tensor.data_ptr(), 1, count * width)[0]
                if column.codec:
                    extents = memory.view(np.int64).reshape(-1, 2)
                    extents[:] = self._values(name, start * width // EXTENT_BYTES, len(extents))
                else:
                    _fill(self.store, name, start * width, memory)
            tensors = codecs.decoded(self.layout, None, tensors)
        lanes = schema.lane_count
        priorities = _array(self.store, PRIORITIES, start * lanes, count * lanes, np.float32)
        return tensors, _array(self.store, STREAMS, start, count, np.int64), priorities

    def _values(self, name: str, first: int, count: int) -> blobs.Extents:
        before = min(first, 1)
        ends = _array(self.store, name + ENDS, first - before, count + before, np.int64).tolist()
        ends = ends if before else [0, *ends]
        if sorted(ends) != ends or ends[0] < 0 or ends[-1] > self.store.size(name):
            raise self.store.damaged(f"{name + ENDS} is out of order")
        data = _array(self.store, name, ends[0], ends[-1] - ends[0], np.uint8).tobytes()
        return blobs.keep(data[a - ends[0] : b - ends[0]] for a, b in itertools.pairwise(ends))


def open_own(store: Store) -> Source:
    try:
        size = min(store.size(MANIFEST), 4 * MAX_RECORD_BYTES)
        manifest = json.loads(_array(store, MANIFEST, 0, size, np.uint8).tobytes())
        if whole_number("format", manifest["format"], 1, UNBOUNDED) > saving.VERSION:
            raise OSError(
                f"the checkpoint in {str(store)!r} has format {manifest['format']}, but this "
                f"trl_shared reads format {saving.VERSION}; upgrade trl_shared"
            )
        if saving.checksum_of(body := manifest["body"]) != manifest["checksum"]:
            raise ValueError("its checksum is wrong")
        for name, (size, checksum) in body["files"].items():
            _verify(store, name, size, checksum)
        return _source(store, body)
    except FLAWS as error:
        raise store.damaged(f"{MANIFEST}: {error!r}") from None


def _source(store: Store, body: dict[str, Any]) -> Source:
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
        layout = Layout(schema := Schema.from_record(record, whole))
        widths = {STREAMS: WORD, PRIORITIES: PRIORITY_BYTES * schema.lane_count}
        for name, column, width in zip(body["columns"], schema.columns, schema.widths, strict=True):
            widths |= {name + ENDS: width // EXTENT_BYTES * WORD} if column.codec else {name: width}
        if any(sizes.get(name, 0) != rows * width for name, width in widths.items()):
            raise ValueError("its files do not hold its rows")
    handle = _array(store, saving.HANDLE, 0, sizes.get(saving.HANDLE, 0), np.uint8)
    return _Own(
        settings,
        layout,
        parts,
        Limit.checked(settings, **body["limit"]),
        dict(body["defaults"]),
        real_number("maximum", body["maximum"], 0, MAX_PRIORITY),
        {name: whole_number(name, body["counts"][name], 0, UNBOUNDED) for name in COUNTERS},
        handles.parsed(handle.tobytes()),
        store,
        body["columns"],
    )


def _verify(store: Store, name: str, size: int, checksum: str) -> None:
    if store.size(name) != size:
        raise store.damaged(f"{name!r} has {store.size(name):,} bytes, not {size:,}")
    found, step = xxh3_128(), np.empty(min(size, STEP_BYTES), np.uint8)
    for offset in range(0, size, STEP_BYTES):
        found.update(_fill(store, name, offset, step[: size - offset]))
    if found.hexdigest() != checksum:
        raise store.damaged(f"{name!r} has been altered")


def _array(store: Store, name: str, first: int, count: int, dtype: Any) -> Any:
    array = np.empty(count, dtype)
    _fill(store, name, first * array.itemsize, array.view(np.uint8))
    return array


def _fill(store: Store, name: str, offset: int, into: packed.Bytes) -> Any:
    if into.size and store.read(name, offset, into) != into.size:
        raise store.damaged(f"{name!r} is cut short")
    return into
