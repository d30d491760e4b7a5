"""The sizes of the pieces in each payload, on which client and service must agree."""

from typing import NamedTuple

import numpy as np

from trl_shared.net.frames import check_size
from trl_shared.ring import packed
from trl_shared.ring import schema as schemas
from trl_shared.ring.blobs import Blobs, Extents, size_of
from trl_shared.ring.packed import Bytes
from trl_shared.ring.schema import PRIORITY_BYTES, WORD, Schema

RESTORED = 0  # in place of a batch's stream: each row has its own, and no rate limit holds them


class Batch(NamedTuple):
    columns: int  # of its version of the schema
    rows: int
    stream: int
    at: int
    has_priorities: bool
    blob_bytes: int = 0


def most_rows(schema: Schema) -> int:
    """In one batch of an append. So many are one operation, even if the ring is shorter."""
    return -(-schemas.PIECE_BYTES // schema.raw_width)


def of_append(schema: Schema, batch: Batch) -> list[int]:
    """The columns, the stream ids, the priorities, then the values of the heap's columns."""
    streams = WORD if batch.stream == RESTORED else 0
    priorities = PRIORITY_BYTES * schema.lane_count if batch.has_priorities else 0
    return [*[batch.rows * w for w in (*schema.widths, streams, priorities)], batch.blob_bytes]


def of_rows(schema: Schema, columns: list[int], rows: int, parts: int = 1) -> list[int]:
    """Some columns, then the tickets or the generations. Stream ids are the last column."""
    widths = [*schema.widths, WORD]
    return [*(rows * (widths[column] // parts) for column in columns), rows * WORD]


def of_update(count: int, has_generations: object) -> list[int]:
    """The cells, their generations and their priorities."""
    return [WORD * count, WORD * count if has_generations else 0, PRIORITY_BYTES * count]


def attach(data: Bytes, blobs: Blobs, columns: list[Extents]) -> Bytes:
    """In reads and edits, the values of a heap's columns follow the rest of the payload."""
    if not columns:
        return data
    check_size(data.size + size_of(columns))
    return np.concatenate([data, blobs.join(columns)])


def unpack(
    data: Bytes, addresses: list[int], sizes: list[int], blobs: Blobs, columns: list[Extents]
) -> None:
    """Undoes `attach` and `packed.pack`. `columns` lie at some of the addresses."""
    size = packed.packed_size(sizes)
    packed.unpack(data[:size], addresses, sizes)
    blobs.split(data[size:], columns)
