"""Copies an unbroken run of intact rows, the oldest first, while writers go on (G2)."""

import json
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
from xxhash import xxh3_128, xxh3_128_hexdigest

from trl_shared.checkpoint.checkpoint import COUNTERS, Part, Progress, no_progress
from trl_shared.checkpoint.column_files import outline
from trl_shared.checkpoint.files import MANIFEST, Files
from trl_shared.ring.errors import DeadSlot
from trl_shared.ring.growth import Conversion
from trl_shared.ring.interface import Ring, Store
from trl_shared.ring.limits import NO_LIMIT
from trl_shared.ring.scan import scan
from trl_shared.ring.schema import Schema
from trl_shared.ring.sharded.shards import Shards
from trl_shared.ring.value_log import ValueLog
from trl_shared.rows.layout import TensorLayout
from trl_shared.rows.rows import Rows

VERSION = 2
STREAMS, PRIORITIES, HANDLE = "trl_shared.streams", "trl_shared.priorities", "trl_shared.handle"
VALUES = "trl_shared.values"  # of all coded columns, whose own files hold extents

# Each retry saves fewer of the oldest rows, which writers overwrite first.
_SHARES = 1, 63 / 64, 7 / 8, 3 / 4, *(2**-n for n in range(1, 25))


class _Checksummed:
    """Files, with each file's size and checksum so far."""

    def __init__(self, target: Files) -> None:
        self._target = target
        self.known: dict[str, tuple[int, xxh3_128]] = {}

    def size(self, name: str) -> int:
        return self.known.get(name, (0,))[0]

    def append(self, name: str, data: Any) -> None:
        if (view := memoryview(data)).nbytes:
            size, checksum = self.known.get(name) or (0, xxh3_128())
            checksum.update(view := view.cast("B"))
            self._target.append(name, view)
            self.known[name] = size + len(view), checksum

    def read(self, name: str, offset: int, size: int) -> bytes:
        data = np.empty(size, np.uint8)
        return data[: self._target.read(name, offset, data)].tobytes()

    def mark(self) -> dict[str, tuple[int, xxh3_128]]:
        return {name: (size, checksum.copy()) for name, (size, checksum) in self.known.items()}

    def rewind(self, mark: dict[str, tuple[int, xxh3_128]]) -> None:
        for name in self.known:
            self._target.truncate(name, mark.get(name, (0,))[0])
        self.known = mark


def save(
    rows: Rows, target: Files, handle: bytes, defaults: Any, progress: Progress = no_progress
) -> None:
    store, files = rows.store, _Checksummed(target)
    store.flush()
    layout: TensorLayout | None = None
    parts: list[Part] = []
    names: list[str] = []

    def save_rows() -> tuple[TensorLayout, list[Part], list[str]]:
        files.rewind({})
        names = outline(layout := rows.refresh(), 0)[0]
        numbers = range(len(store.rings))
        parts = [_save_shard(store, n, layout.schema, files, names, progress) for n in numbers]
        return layout, parts, names

    if rows.known_layout:
        layout, parts, names = rows.retry_if_outgrown(save_rows)
        for name, record in outline(layout, sum(part.rows for part in parts))[1].items():
            files.append(name, record)
    files.append(HANDLE, handle)
    body = {
        "settings": asdict(store.settings),
        "limit": asdict(store.limit or NO_LIMIT),
        "defaults": defaults,
        "schema": layout and layout.schema.to_record(),
        "parts": [part._asdict() for part in parts],
        "maximum": store.running_maximum(),
        "counts": {name: store.count(counter) for name, counter in COUNTERS.items()},
        "columns": names,
        "files": {name: [size, state.hexdigest()] for name, (size, state) in files.known.items()},
    }
    manifest = {"format": VERSION, "checksum": checksum_of(body), "body": body}
    target.append(MANIFEST, json.dumps(manifest).encode())


def checksum_of(body: Any) -> str:
    return xxh3_128_hexdigest(json.dumps(body).encode())


def _save_shard(
    store: Store,
    number: int,
    whole: Schema,
    files: _Checksummed,
    names: list[str],
    progress: Progress,
) -> Part:
    if (schema := (ring := store.rings[number]).schema) is None:
        return Part(0, 0, 1, 0, 0, 0)
    limit, convert = ring.limit or NO_LIMIT, Conversion(whole, whole)
    if isinstance(store, Shards):
        convert = store.conversion(number, len(whole.columns))
    for share in _SHARES:
        mark, state = files.mark(), ring.state()
        wanted = np.ceil(share * (size := state.cursor - state.floor))
        waiting = state.inserted - state.taken if limit.queue_size else 0
        first = state.cursor - min(size, max(int(wanted), waiting))
        if _copy(ring, convert, range(first, state.cursor), files, names, progress):
            taken = state.taken if limit != NO_LIMIT else ring.count(COUNTERS["sampled_rows"])
            counts = state.written, state.inserted, taken
            return Part(state.cursor - first, first, schema.capacity, *counts)
        files.rewind(mark)
    raise TimeoutError(
        "writers replaced every row before it could be saved; use a larger buffer, or pause them"
    )


def _copy(
    ring: Ring,
    convert: Conversion,
    tickets: range,
    files: _Checksummed,
    names: list[str],
    progress: Progress,
) -> bool:
    """False if a row had gone by the time that it was read."""
    convert = Conversion(convert.source.encoded, schema := convert.target.encoded)
    log = ValueLog(partial(files.append, VALUES), partial(files.read, VALUES), files.size(VALUES))
    try:
        for chunk in scan(ring, convert.source, tickets):
            if chunk.lapped:
                return False
            columns = convert(chunk.columns, len(chunk.tickets))
            extents = log.add(schema, [data.ctypes.data for data in columns], len(chunk.tickets))
            for number, name in enumerate(names):
                files.append(name, extents.get(number, columns[number]))
            files.append(STREAMS, chunk.streams)
            files.append(PRIORITIES, chunk.priorities)
            progress(chunk.tickets.stop - tickets.start, len(tickets))
    except DeadSlot:
        return False
    return True
