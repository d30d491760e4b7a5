"""Reads a ring's rows in ticket order, a chunk at a time, while writers go on."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from trl_shared.ring.blobs import Blobs, EncodedBlobs, Values
from trl_shared.ring.interface import Ring
from trl_shared.ring.packed import Bytes
from trl_shared.ring.schema import Schema

STEP_BYTES = 2 << 20  # moved at a time, which bounds the extra memory


class ChunkSizer:
    """How many rows to move at a time. For extents, only those moved so far tell their size."""

    def __init__(self, schema: Schema) -> None:
        # Encoded rows are smaller than raw ones, but may stop being so at any row.
        width = max(sum(schema.widths), schema.raw_width // 16) + 16
        self.most = min(schema.capacity, STEP_BYTES // width + 1)
        self.rows = 1 if schema.varying or schema.is_encoded else self.most

    def learn(self, value_bytes: int) -> None:
        fitting = self.rows * STEP_BYTES // max(1, value_bytes)
        self.rows = max(1, min(self.most, 2 * self.rows, fitting))


class Chunk(NamedTuple):
    """Consecutive rows, encoded. Its memory is used again for the next chunk."""

    tickets: range
    columns: list[Bytes]
    streams: Any
    priorities: Any
    blobs: Blobs
    lapped: int  # any of so many first rows may be a later row that took its slot

    @property
    def addresses(self) -> list[int]:
        return [column.ctypes.data for column in self.columns]


def _generations(ring: Ring, slots: Any, columns: int) -> Any:
    generations = np.empty_like(slots)
    ring.read(slots.ctypes.data, slots.size, [0] * columns, generations.ctypes.data)
    return generations


def scan(ring: Ring, schema: Schema, tickets: range) -> Iterator[Chunk]:
    """Raises `DeadSlot` if the rows go meanwhile, and `Outgrown` if the schema grows."""
    schema = schema.encoded
    sizer, lanes, widths = ChunkSizer(schema), schema.lane_count, schema.widths
    memory = [np.empty(sizer.most * width, np.uint8) for width in widths]
    addresses, streams = [column.ctypes.data for column in memory], np.empty(sizer.most, np.int64)
    while tickets:
        lap, slot = divmod(tickets.start, schema.capacity)
        count, blobs = min(sizer.rows, len(tickets), schema.capacity - slot), EncodedBlobs()
        slots, generations = np.arange(slot, slot + count), np.empty(count, np.int64)
        cells = np.arange(slot * lanes, (slot + count) * lanes)
        priorities = np.empty(cells.size, np.float32)
        earlier = _generations(ring, slots, len(addresses)) if ring.is_ranked else None
        # The priorities come first, so that the rows' generations vouch for them too.
        ring.read_priorities(cells.ctypes.data, cells.size, priorities.ctypes.data)
        ring.read(
            slots.ctypes.data,
            count,
            addresses,
            generations.ctypes.data,
            1,
            blobs,
            streams.ctypes.data,
        )
        if earlier is not None and (is_new := earlier != generations).any():
            # These may be the priorities of the rows that they replaced, so they get a new row's.
            priorities[is_new] = ring.running_maximum()
        lapped = int(np.flatnonzero(ring.laps(generations) > lap).max(initial=-1)) + 1
        columns = [column[: count * width] for column, width in zip(memory, widths, strict=True)]
        sizer.learn(Values(schema, addresses, count).size)
        yield Chunk(tickets[:count], columns, streams[:count], priorities, blobs, lapped)
        tickets = tickets[count:]
