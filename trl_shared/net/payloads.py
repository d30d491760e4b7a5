"""The sizes of the pieces in each payload, on which client and service must agree.

Rows travel encoded, with offsets in their extents. Their distinct values follow the other pieces.
"""

from typing import NamedTuple

import numpy as np

from trl_shared._native import core
from trl_shared.net.frames import check_size
from trl_shared.ring import packed
from trl_shared.ring import schema as schemas
from trl_shared.ring.blobs import Blobs, Values, coded_among, decode, extents_at
from trl_shared.ring.packed import Bytes
from trl_shared.ring.schema import EXTENT_BYTES, PRIORITY_BYTES, WORD, Schema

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
    """The columns, the stream ids, the priorities, then the values."""
    streams = WORD if batch.stream == RESTORED else 0
    priorities = PRIORITY_BYTES * schema.lane_count if batch.has_priorities else 0
    widths = *schema.encoded.widths, streams, priorities
    return [*[batch.rows * width for width in widths], batch.blob_bytes]


def of_rows(schema: Schema, columns: list[int], rows: int, parts: int = 1) -> list[int]:
    """Some columns, then the tickets or the generations. Stream ids are the last column."""
    widths = [*schema.encoded.widths, WORD]
    return [*(rows * (widths[column] // parts) for column in columns), rows * WORD]


def of_update(count: int, has_generations: object) -> list[int]:
    """The cells, their generations and their priorities."""
    return [WORD * count, WORD * count if has_generations else 0, PRIORITY_BYTES * count]


def pack(
    schema: Schema, addresses: list[int], sizes: list[int], count: int, parts: int = 1
) -> Bytes:
    """There is an address and a size for each column, and then for the other pieces."""
    head, values = packed.packed_size(sizes), Values(schema, addresses, count, parts)
    check_size(head + values.size)
    return _filled(packed.reused(head + values.size), schema, addresses, sizes, values)


def with_values(
    schema: Schema, addresses: list[int], sizes: list[int], count: int
) -> tuple[Bytes, int]:
    """The payload of an append, whose last size was not known; and that size."""
    values = Values(schema, addresses, count)
    check_size(packed.packed_size(whole := [*sizes[:-1], values.size]))
    return _filled(packed.blank(whole)[0], schema, addresses, sizes[:-1], values), values.size


def _filled(
    data: Bytes, schema: Schema, addresses: list[int], sizes: list[int], values: Values
) -> Bytes:
    head = packed.packed_size(sizes)
    empty = (c for c in schema.coded if not schema.widths[c])  # such an array has no address
    extents = {c: np.zeros(sizes[c], np.uint8) for c in empty} | values.join(data[head:])
    sources = [
        core.address_of(extents[c]) if c in extents else at for c, at in enumerate(addresses)
    ]
    packed.pack(sources, sizes, data[:head])
    return data


def unpack(data: Bytes, schema: Schema, targets: list[int], sizes: list[int], blobs: Blobs) -> None:
    """Undoes `pack`, for targets that are as `schema` has them."""
    if not schema.coded:
        packed.unpack(data, targets, sizes)
        return
    head, coded = packed.packed_size(sizes), coded_among(schema, targets)
    arrays = [c for c in coded if not (schema.is_encoded or c in schema.varying)]
    own = {c: np.empty((sizes[c] // EXTENT_BYTES, 2), np.int64) for c in arrays}
    addresses = [
        core.address_of(own[c]) if c in own else target for c, target in enumerate(targets)
    ]
    packed.unpack(data[:head], addresses, sizes)
    # Another request's values would lie elsewhere, and large plain columns must not be kept alive.
    if coded:
        is_own = not blobs and data.flags.writeable and 2 * head < data.size
        blobs.reply = data if is_own else None
    for column in coded:
        blobs.point_into(data[head:], addresses[column], sizes[column] // EXTENT_BYTES)
        if column in own:
            decode(schema, column, own[column], targets[column])


def received(
    schema: Schema, sources: list[int], count: int, values: Bytes, blobs: Blobs
) -> list[int]:
    """The addresses of a write's encoded rows. Its payload stays as it is, for another attempt."""
    sources, unshared = list(sources), 0
    for column in coded_among(schema, sources):
        blobs.append(extents := extents_at(schema, column, sources[column], count).copy())
        sources[column] = core.address_of(extents)
        size = blobs.point_into(values, sources[column], len(extents))
        unshared += 0 if column in schema.shared else size
    if unshared > values.size:
        raise ValueError(f"the values' lengths add up to more than their {values.size:,} bytes")
    return sources


def by_column(schema: Schema, addresses: list[int], rows: int, parts: int = 1) -> list[int]:
    """As `of_rows`, but with a size for every address; 0 for the columns that have none."""
    sizes = of_rows(schema, list(range(len(addresses))), rows, parts)
    return [*(size * bool(at) for size, at in zip(sizes, addresses, strict=False)), sizes[-1]]
