"""Which of a queue's rows can still be given out. `_native/protocol/uses.c` counts their uses.

Rows are used up in order, unless a learner takes whole groups.
"""

import contextlib
from typing import Any

import numpy as np

from trl_shared.ring.blobs import Blobs
from trl_shared.ring.errors import DeadSlot, Limited
from trl_shared.ring.interface import Ring, State, Store
from trl_shared.ring.limits import NO_LIMIT
from trl_shared.ring.sampler_index import Integers

_STEP = 1 << 20  # rows that one request asks about


def are_left(ring: Ring, tickets: Integers) -> Any:
    """For rows from the head on. The answer may be out of date, but a claim checks it again."""
    found = np.empty(tickets.size, np.float32)
    for start in range(0, tickets.size, _STEP):
        slots = tickets[start : start + _STEP] % ring.require_schema().capacity
        ring.read_priorities(slots.ctypes.data, slots.size, found[start:].ctypes.data)
    return found > -(ring.limit or NO_LIMIT).uses


def oldest(ring: Ring, state: State, count: int) -> Integers:
    """The tickets of the first `count` rows that are left, or of all that are."""
    start, stop = state.head, min(state.cursor, state.head + count)
    found = np.arange(start, stop)
    if not ring.has_groups():
        return found
    found = found[:0]
    while found.size < count and start < stop:
        tickets = np.arange(start, stop)
        found = np.concatenate([found, tickets[are_left(ring, tickets)]])
        start, stop = stop, min(state.cursor, 2 * stop - state.head)
    return found[:count]


def length(store: Store) -> int:
    while store.has_groups():
        with contextlib.suppress(DeadSlot):  # emptied meanwhile
            return sum(oldest(r, state := r.state(), state.cursor).size for r in store.rings)
    return store.counts().waiting


def restore(ring: Ring, sources: list[int], streams: Any, priorities: Any, blobs: Blobs) -> None:
    """`Ring.restore`, for priorities as they were read, and so with the counts of uses."""
    count, uses, plain = len(streams), -priorities, np.where(priorities < 0, 1, priorities)
    before = ring.state() if ring.is_queue and uses.max() >= 1 else None
    ring.restore(sources, count, streams.ctypes.data, plain.ctypes.data, blobs)
    if not before:
        return
    ring.flush()
    # Beside another writer the rows' tickets are unknown, and so they count as new.
    if ring.state().cursor == before.cursor + count:
        for use in range(int(min(uses.max(), (ring.limit or NO_LIMIT).uses))):
            tickets = before.cursor + np.flatnonzero(uses > use)
            if (tickets := tickets[tickets >= ring.state().head]).size:
                with contextlib.suppress(Limited):  # a learner has taken some already
                    ring.use(tickets, before.restarts)
