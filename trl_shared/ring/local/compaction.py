"""Clears the oldest part of a heap that is over its budget.

Offsets only roughly follow tickets: edits leave dead bytes behind, and a writer that was paused
commits old ones late. So rows are evicted only for the size of what is live, and the values of
the others are moved out of the way.
"""

from abc import abstractmethod
from functools import partial
from typing import Any

import numpy as np

from trl_shared.ring.blobs import Blobs
from trl_shared.ring.errors import Conflict, DeadSlot, Outgrown, ShutDown
from trl_shared.ring.interface import Ring
from trl_shared.ring.schema import EXTENT_BYTES

_SCANNED_BYTES = 1 << 20  # of extents, at a time
_MOVED_ROWS = 64


class HeapRing(Ring):
    """What a heap needs of its ring in order to make room."""

    @abstractmethod
    def evict(self, floor: int) -> bool:
        """Drops the rows below that ticket. False if a queue still needs them, or if other writers
        hold every journal: the write that asks has committed, and so must not fail (G5)."""

    @abstractmethod
    def gather(self, indices: int, count: int, targets: list[int]) -> None:
        """As `read`, but the extents keep their offsets in the heap."""

    @abstractmethod
    def overwrite(
        self,
        sources: list[int],
        start: int,
        count: int,
        tickets: int,
        since: int | None,
        timeout: float | None,
        blobs: Blobs,
    ) -> int:
        """One operation of an `edit`."""


def vacate(ring: HeapRing, offset: int, room: int) -> bool:
    """Keeps the newest rows whose values fit `room` bytes, and moves those values above `offset`.

    The barrier is at `offset`. False if others got in the way; the next write then tries again.
    """
    if not ring.evict(0):  # a commit, so that every writer which missed the barrier plans anew
        return False
    state, schema = ring.state(), ring.require_schema()
    step = _SCANNED_BYTES // sum(schema.widths) + 1
    try:
        for end in range(state.cursor, state.floor, -step):
            tickets = np.arange(end - 1, max(state.floor, end - step) - 1, -1)
            extents = np.concatenate(_extents(ring, tickets, ring.gather)[1], 1)
            sizes = np.cumsum(extents[..., 1].sum(1))
            count = max(int(np.searchsorted(sizes, room, "right")), end == state.cursor)
            is_below = (extents[:count, :, 0] < offset) & (extents[:count, :, 1] > 0)
            _move(ring, tickets[:count][is_below.any(1)][::-1].copy())
            if count < tickets.size:
                return ring.evict(end - count)
            room -= int(sizes[-1])
    except (Conflict, DeadSlot, OSError, Outgrown, ShutDown):  # the caller's write is made (G5)
        return False
    return True


def _extents(ring: HeapRing, tickets: Any, read: Any) -> tuple[list[int], list[Any]]:
    schema, slots = ring.require_schema(), tickets % ring.require_schema().capacity
    addresses, columns = [0] * len(schema.columns), []
    for column in schema.coded:
        columns.append(np.empty((slots.size, schema.widths[column] // EXTENT_BYTES, 2), np.int64))
        addresses[column] = columns[-1].ctypes.data
    read(slots.ctypes.data, slots.size, addresses)
    return addresses, columns


def _move(ring: HeapRing, tickets: Any) -> None:
    """An edit that changes nothing, unless another comes between. It skips rows that have gone."""
    for start in range(0, tickets.size, _MOVED_ROWS):
        some, since = tickets[start : start + _MOVED_ROWS], ring.edit_version()
        blobs = Blobs()
        addresses, _memory = _extents(ring, some, partial(ring.read, blobs=blobs))
        ring.overwrite(addresses, 0, some.size, some.ctypes.data, since, 0, blobs)
