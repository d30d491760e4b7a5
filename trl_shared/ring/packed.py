"""Batches as packed bytes: the columns in order, each starting on a multiple of 64 bytes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trl_shared.ring.ring import Ring
from trl_shared.ring.schema import Schema

_ALIGNMENT = 64

Integers = NDArray[np.int64]


def offsets(schema: Schema, rows: int) -> list[int]:
    """Where each column of a packed batch starts, then the batch's size."""
    starts = [0]
    for width in schema.widths:
        starts.append(starts[-1] + -(-rows * width // _ALIGNMENT) * _ALIGNMENT)
    return starts


def append_packed(
    ring: Ring, batch: bytes | memoryview, rows: int, timeout: float | None = None
) -> Integers:
    """Returns the rows' slots."""
    *starts, size = offsets(ring.require_schema(), rows)
    data = np.frombuffer(batch, np.uint8)
    if rows < 0 or data.size != size:
        raise ValueError(f"{rows} packed rows take {size} bytes, but the batch has {data.size}")
    slots = np.empty(rows, np.int64)
    ring.append([data.ctypes.data + start for start in starts], rows, slots.ctypes.data, timeout)
    return slots


def read_packed(ring: Ring, slots: Sequence[int] | Integers) -> tuple[memoryview, Integers]:
    """Returns the batch and its rows' generations."""
    indices = np.ascontiguousarray(slots, np.int64)
    *starts, size = offsets(ring.require_schema(), indices.size)
    data = np.zeros(size, np.uint8)  # the padding must not leak this process's memory
    generations = np.empty_like(indices)
    targets = [data.ctypes.data + start for start in starts]
    ring.read(indices.ctypes.data, indices.size, targets, generations.ctypes.data)
    return data.data, generations
