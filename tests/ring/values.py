"""A ring with one column, of values in the heap."""

import numpy as np

from trl_shared.ring import blobs
from trl_shared.ring.ring import Ring
from trl_shared.ring.schema import TEXT, Column, Schema, Settings


def make_heap_ring(size):
    ring = Ring.open(Settings(size, heap_size=1024), "ring")
    ring.define(Schema.fitted(ring.settings, (), (Column(TEXT, 0, (), TEXT),), None))
    return ring


def write_values(ring, values, timeout=None):
    with blobs.scope():
        cells = blobs.keep(values)
        ring.append([cells.ctypes.data], len(values), timeout=timeout)


def values_in(ring):
    """The oldest first."""
    state = ring.state()
    slots = np.arange(state.floor, state.cursor) % ring.schema.capacity
    with blobs.scope():
        cells = np.empty((slots.size, 2), np.int64)
        ring.read(slots.ctypes.data, slots.size, [cells.ctypes.data])
        return blobs.values_of(cells)
