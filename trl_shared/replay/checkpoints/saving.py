"""Copies an unbroken run of whole rows, the oldest first, while writers go on (G2)."""

import json
from dataclasses import asdict
from typing import Any

import numpy as np
from xxhash import xxh3_128, xxh3_128_hexdigest

from trl_shared.replay.checkpoints.columns import outline
from trl_shared.replay.checkpoints.source import COUNTERS, Pace, Part, Progress, quietly
from trl_shared.replay.checkpoints.stores import MANIFEST, Store
from trl_shared.replay.rows import Rows
from trl_shared.ring import blobs
from trl_shared.ring.base import AnyRing
from trl_shared.ring.errors import DeadSlot
from trl_shared.ring.limits import NO_LIMIT
from trl_shared.ring.schema import WORD, Schema

VERSION = 1
STREAMS, PRIORITIES, HANDLE = "trl_shared.streams", "trl_shared.priorities", "trl_shared.handle"
ENDS = ".ends"  # beside a heap's column: where each of its values ends

# The share of the rows that each attempt sets out to save. Writers overtook the one before.
_SHARES = 1, 63 / 64, 7 / 8, 3 / 4, *(2**-n for n in range(1, 25))


class _Files:
    """A store, with each file's size and checksum so far."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.known: dict[str, tuple[int, xxh3_128]] = {}

    def size(self, name: str) -> int:
        return self.known.get(name, (0,))[0]

    def append(self, name: str, data: Any) -> None:
        if (view := memoryview(data)).nbytes:
            size, checksum = self.known.get(name) or (0, xxh3_128())
            checksum.update(view := view.cast("B"))
            self._store.append(name, view)
            self.known[name] = size + len(view), checksum

    def mark(self) -> dict[str, tuple[int, xxh3_128]]:
        return {name: (size, checksum.copy()) for name, (size, checksum) in self.known.items()}

    def rewind(self, mark: dict[str, tuple[int, xxh3_128]]) -> None:
        for name in self.known:
            self._store.truncate(name, mark.get(name, (0,))[0])
        self.known = mark


def save(
    rows: Rows, store: Store, handle: bytes, defaults: Any, progress: Progress = quietly
) -> None:
    ring, files = rows.ring, _Files(store)
    ring.flush()
    parts, names = [], []
    if layout := rows.known_layout:
        names = outline(layout, 0)[0]
        parts = [_save_shard(shard, files, names, progress) for shard in ring.shards]
        for name, record in outline(layout, sum(part.rows for part in parts))[1].items():
            files.append(name, record)
    files.append(HANDLE, handle)
    body = {
        "settings": asdict(ring.settings),
        "limit": asdict(ring.limit or NO_LIMIT),
        "defaults": defaults,
        "schema": layout and layout.schema.to_record(),
        "parts": [part._asdict() for part in parts],
        "maximum": ring.running_maximum(),
        "counts": {name: ring.count(counter) for name, counter in COUNTERS.items()},
        "columns": names,
        "files": {name: [size, state.hexdigest()] for name, (size, state) in files.known.items()},
    }
    manifest = {"format": VERSION, "checksum": checksum_of(body), "body": body}
    store.append(MANIFEST, json.dumps(manifest).encode())


def checksum_of(body: Any) -> str:
    return xxh3_128_hexdigest(json.dumps(body).encode())


def _save_shard(ring: AnyRing, files: _Files, names: list[str], progress: Progress) -> Part:
    if (schema := ring.schema) is None:
        return Part(0, 0, 1, 0, 0, 0)
    limit = ring.limit or NO_LIMIT
    for share in _SHARES:
        mark, state = files.mark(), ring.state()
        wanted = np.ceil(share * (size := state.cursor - state.floor))
        waiting = state.inserted - state.taken if limit.queue_size else 0
        first = state.cursor - min(size, max(int(wanted), waiting))
        if _copy(ring, schema, range(first, state.cursor), files, names, progress):
            taken = state.taken if limit != NO_LIMIT else ring.count(COUNTERS["sampled_rows"])
            counts = state.written, state.inserted, taken
            return Part(state.cursor - first, first, schema.capacity, *counts)
        files.rewind(mark)
    raise TimeoutError(
        "writers replaced every row before it could be saved; use a larger buffer, or pause them"
    )


def _copy(
    ring: AnyRing, schema: Schema, tickets: range, files: _Files, names: list[str], told: Progress
) -> bool:
    """False if a row had gone by the time that it was read."""
    pace, done, lanes = Pace(schema), 0, schema.lane_count
    widths = [*schema.widths, WORD]
    columns = [np.empty(pace.most * width, np.uint8) for width in widths]
    addresses, priorities = (
        [c.ctypes.data for c in columns],
        np.empty(pace.most * lanes, np.float32),
    )
    while done < len(tickets):
        slot = tickets[done] % schema.capacity
        count = min(pace.rows, len(tickets) - done, schema.capacity - slot)
        slots, generations = np.arange(slot, slot + count), np.empty(count, np.int64)
        cells = np.arange(slot * lanes, (slot + count) * lanes)
        with blobs.scope():
            try:
                ring.read_priorities(cells.ctypes.data, cells.size, priorities.ctypes.data)
                ring.read(slots.ctypes.data, count, addresses, generations.ctypes.data)
            except DeadSlot:
                return False
            if generations.max() > tickets[done] // schema.capacity:
                return False
            coded = dict(zip(schema.coded, blobs.extents_in(schema, addresses, count), strict=True))
            for number, name in enumerate([*names, STREAMS]):
                if (found := coded.get(number)) is None:
                    files.append(name, columns[number][: count * widths[number]])
                else:
                    files.append(name + ENDS, files.size(name) + np.cumsum(found[:, 1]))
                    files.append(name, blobs.joined([found]))
        files.append(PRIORITIES, priorities[: cells.size])
        pace.learn(blobs.size_of(list(coded.values())))
        told(done := done + count, len(tickets))
    return True
