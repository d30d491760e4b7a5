"""Priorities and indexes on a ring of episodes, with no torch.

Each transition holds a serial number that is never 0, a trajectory id and a done flag.
"""

import numpy as np

from trl_shared.ring.blobs import NO_BLOBS
from trl_shared.ring.limits import Limit, Ranking
from trl_shared.ring.local.index import LocalIndex
from trl_shared.ring.local.ring import LocalRing
from trl_shared.ring.packed import integers_at, rows_at
from trl_shared.ring.sampler_index import EpisodeColumns, PackedOutput, SamplerParams
from trl_shared.ring.schema import Column, Schema, Settings

BY_ID, BY_FLAG = EpisodeColumns(id=1, ends=(2,)), EpisodeColumns(ends=(2,))
LINEAR = SamplerParams(alpha=1.0, beta=1.0)
DTYPES = np.int64, np.int32, np.bool_


def make_ring(capacity, lanes=(), name=None, limit=None, structure=None):
    ring = LocalRing.open(
        Settings(capacity * int(np.prod(lanes)), 1 + len(lanes)), name, limit=limit
    )
    columns = tuple(Column(np.dtype(kind).name, np.dtype(kind).itemsize, lanes) for kind in DTYPES)
    ring.define(Schema.fitted(ring.settings, lanes, columns, structure))
    return ring


def make_ranked_ring(capacity, name=None):
    """It keeps the highest serial numbers."""
    limit = Limit(ranking=Ranking(("0",), "sum"))
    return make_ring(capacity, (), name, limit, {"kind": "sequence", "items": [None] * 3})


def write(ring, serials, ids=0, done=False, given=None, **options):
    serials = np.array(serials, np.int64)
    values = zip((serials, ids, done, given or 0), (*DTYPES, np.float32), strict=True)
    *columns, floats = (np.full(serials.shape, value, kind) for value, kind in values)
    sources = [column.ctypes.data for column in columns]
    address = 0 if given is None else floats.ctypes.data
    ring.append(sources, len(serials), priorities=address, **options)


def update(ring, cells, values, generations=None):
    cells = np.array(cells, np.int64)
    values, known = np.full(cells.shape, values, np.float32), np.full_like(cells, generations or 0)
    address = 0 if generations is None else known.ctypes.data
    ring.update_priorities(cells.ctypes.data, address, values.ctypes.data, cells.size)


def stored_rows(ring):
    """The serial numbers and generations, by slot."""
    slots = np.arange(ring.size())
    serials, generations = np.empty((2, slots.size), np.int64)
    ring.read(slots.ctypes.data, slots.size, [serials.ctypes.data, 0, 0], generations.ctypes.data)
    return serials.tolist(), generations.tolist()


def stored_priorities(ring):
    cells = np.arange(ring.transitions(ring.size()))
    values = np.empty(cells.size, np.float32)
    ring.read_priorities(cells.ctypes.data, cells.size, values.ctypes.data)
    return values.tolist()


def draw(index, params, count, seed=0):
    """Each slice's serial numbers, as a tuple, and its weight; None if there is nothing."""
    prioritized, episodes = index.kind
    output = PackedOutput(index.store.schema, 8 * prioritized, episodes is not None, NO_BLOBS)
    output.reserve([count * width for width in output.widths(params.length)])
    if not index.draw(params, count, seed, output):
        return None
    serials, *_, weights, lengths = output.allocate()
    shape = count, params.length
    serials = integers_at(serials, count * params.length).reshape(shape)
    weights = rows_at(weights, count, 8 * params.length).view(float) if weights else np.ones(shape)
    lengths = integers_at(lengths, count) if lengths else [params.length] * count
    assert serials.all(), "a row was never written"
    slices = [tuple(row[:length]) for row, length in zip(serials.tolist(), lengths, strict=True)]
    return list(zip(slices, weights[:, 0].tolist(), strict=True))


def seen_priorities(index, count=400):
    """By serial number, as the weights show them: relative to the least."""
    return {serial: round(1 / weight, 4) for (serial,), weight in draw(index, LINEAR, count)}


def by_priority(ring):
    return LocalIndex(ring, True, None)
