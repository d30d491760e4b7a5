"""A ring with one column, of values in the heap."""

import numpy as np

from trl_shared.ring.blobs import Blobs
from trl_shared.ring.local.ring import LocalRing
from trl_shared.ring.schema import TEXT, Column, Schema, Settings


def make_heap_ring(size):
    ring = LocalRing.open(Settings(size, heap_size=1024), "ring")
    ring.define(Schema.fitted(ring.settings, (), (Column(TEXT, 0, (), TEXT),), None))
    return ring


def write_values(ring, values, timeout=None):
    extents = (blobs := Blobs()).put(values)
    ring.append([extents.ctypes.data], len(values), timeout=timeout, blobs=blobs)


def values_in(ring):
    """The oldest first."""
    state = ring.state()
    slots = np.arange(state.floor, state.cursor) % ring.schema.capacity
    extents, blobs = np.empty((slots.size, 2), np.int64), Blobs()
    ring.read(slots.ctypes.data, slots.size, [extents.ctypes.data], blobs=blobs)
    return blobs.values_of(extents)
