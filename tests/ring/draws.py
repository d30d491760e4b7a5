"""Priorities and indexes on a ring of episodes, with no torch.

Each transition holds a serial number that is never 0, a trajectory id and a done flag.
"""

import numpy as np

from trl_shared.ring.draws import Marks, Rule, as_outputs
from trl_shared.ring.index import Index
from trl_shared.ring.ring import Ring
from trl_shared.ring.schema import Column, Schema, Settings

BY_ID, BY_FLAG = Marks(id=1, ends=(2,)), Marks(ends=(2,))
LINEAR = Rule(alpha=1.0, beta=1.0)
DTYPES = np.int64, np.int32, np.bool_


def make_ring(capacity, lanes=(), name=None, limit=None):
    ring = Ring.open(Settings(capacity * int(np.prod(lanes)), 1 + len(lanes)), name, limit=limit)
    columns = tuple(Column(np.dtype(kind).name, np.dtype(kind).itemsize, lanes) for kind in DTYPES)
    ring.define(Schema.fitted(ring.settings, lanes, columns, None))
    return ring


def write(ring, serials, ids=0, done=False, given=None, streams=None):
    serials = np.array(serials, np.int64)
    values = zip((serials, ids, done, given or 0), (*DTYPES, np.float32), strict=True)
    *columns, floats = (np.full(serials.shape, value, kind) for value, kind in values)
    sources = [column.ctypes.data for column in columns]
    address = 0 if given is None else floats.ctypes.data
    ring.append(sources, len(serials), streams=streams, priorities=address)


def update(ring, cells, values, generations=None):
    cells = np.array(cells, np.int64)
    values, known = np.full(cells.shape, values, np.float32), np.full_like(cells, generations or 0)
    address = 0 if generations is None else known.ctypes.data
    ring.update_priorities(cells.ctypes.data, address, values.ctypes.data, cells.size)


def stored_priorities(ring):
    cells = np.arange(ring.transitions(ring.size()))
    values = np.empty(cells.size, np.float32)
    ring.read_priorities(cells.ctypes.data, cells.size, values.ctypes.data)
    return values.tolist()


def draw(index, rule, count, seed=0):
    """Each slice's serial numbers, as a tuple, and its weight; None if there is nothing."""
    shape = count, rule.length
    columns = [np.empty(shape, kind) for kind in DTYPES]
    cells, generations = np.empty((2, *shape), np.int64)
    weights, lengths = np.ones(shape), np.full(count, rule.length)
    addresses = [array.ctypes.data for array in (*columns, cells, generations, weights, lengths)]
    prioritized, marks = index.kind
    outputs = as_outputs(addresses, 8 * prioritized, marks is not None)
    if not index.draw(rule, count, seed, outputs):
        return None
    assert columns[0].all(), "a row was never written"
    slices = [tuple(row[:length]) for row, length in zip(columns[0].tolist(), lengths, strict=True)]
    return list(zip(slices, weights[:, 0].tolist(), strict=True))


def seen_priorities(index, count=400):
    """By serial number, as the weights show them: relative to the least."""
    return {serial: round(1 / weight, 4) for (serial,), weight in draw(index, LINEAR, count)}


def by_priority(ring):
    return Index(ring, True, None)
