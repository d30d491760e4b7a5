"""Clears the oldest part of a heap that is over its budget.

Offsets only roughly follow tickets: edits leave dead bytes behind, and a writer that was paused
commits old ones late. So rows are evicted only for the size of what is live, and the values of
the others are moved out of the way.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from trl_shared.ring import blobs
from trl_shared.ring.errors import Conflict, DeadSlot, ShutDown
from trl_shared.ring.schema import EXTENT_BYTES

if TYPE_CHECKING:
    from trl_shared.ring.ring import Ring

_SCANNED_BYTES = 1 << 20  # of extents, at a time
_MOVED_ROWS = 64


def vacate(ring: "Ring", offset: int, kept: int) -> bool:
    """Keeps the newest rows whose values fit `kept` bytes, and leaves none of those below `offset`.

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
            count = max(int(np.searchsorted(sizes, kept, "right")), end == state.cursor)
            _move(ring, tickets[:count][(extents[:count, :, 0] < offset).any(1)][::-1].copy())
            if count < tickets.size:
                return ring.evict(end - count)
            kept -= int(sizes[-1])
    except (Conflict, DeadSlot, OSError, ShutDown):  # the caller's own write has been made (G5)
        return False
    return True


def _extents(ring: "Ring", tickets: Any, read: Any) -> tuple[list[int], list[Any]]:
    schema, slots = ring.require_schema(), tickets % ring.require_schema().capacity
    addresses, columns = [0] * len(schema.columns), []
    for column in schema.coded:
        columns.append(np.empty((slots.size, schema.widths[column] // EXTENT_BYTES, 2), np.int64))
        addresses[column] = columns[-1].ctypes.data
    read(slots.ctypes.data, slots.size, addresses)
    return addresses, columns


def _move(ring: "Ring", tickets: Any) -> None:
    """An edit that changes nothing, unless another comes between. It skips rows that have gone."""
    for start in range(0, tickets.size, _MOVED_ROWS):
        some, since = tickets[start : start + _MOVED_ROWS], ring.moment()
        with blobs.scope():
            addresses, _memory = _extents(ring, some, ring.read)
            ring.overwrite(addresses, 0, some.size, some.ctypes.data, since, 0)
