"""Rings with one column in the arena: of text, or of one shared frame a row."""

import numpy as np

from trl_shared.ring.blobs import Blobs
from trl_shared.ring.local.ring import LocalRing
from trl_shared.ring.schema import FRAMES, TEXT, Column, Schema, Settings

FRAME = 3000  # bytes; so that most frames lie in two blocks


def make_text_ring(size, heap_size=None):
    ring = LocalRing.open(Settings(size, heap_size=heap_size), "ring")
    ring.define(Schema.fitted(ring.settings, (), (Column(TEXT, 0, (), TEXT),), None))
    return ring


def make_frame_ring(size):
    ring = LocalRing.open(Settings(size, dedup=((("frame",), None),)), "ring")
    ring.define(Schema.fitted(ring.settings, (), (Column("uint8", 1, (FRAME,), FRAMES),), None))
    return ring


def write_values(ring, values, timeout=None):
    extents = (blobs := Blobs()).put(values)
    ring.append([extents.ctypes.data], len(values), timeout=timeout, blobs=blobs)


def edit_value(ring, ticket, value):
    extents, tickets = (blobs := Blobs()).put([value]), np.array([ticket])
    ring.edit([extents.ctypes.data], 1, tickets.ctypes.data, blobs=blobs)


def write_frames(ring, numbers):
    frames = np.repeat(np.array(numbers, np.uint8), FRAME)
    ring.append([frames.ctypes.data], len(numbers))


def _read(ring, dtype, width, blobs):
    """The oldest first."""
    state = ring.state()
    slots = np.arange(state.floor, state.cursor) % ring.schema.capacity
    rows = np.empty((slots.size, width), dtype)
    ring.read(slots.ctypes.data, slots.size, [rows.ctypes.data], blobs=blobs)
    return rows


def values_in(ring):
    return (blobs := Blobs()).values_of(_read(ring, np.int64, 2, blobs))


def frames_in(ring):
    frames = _read(ring, np.uint8, FRAME, Blobs())
    assert (frames == frames[:, :1]).all(), "a frame is torn"
    return frames[:, 0].tolist()
