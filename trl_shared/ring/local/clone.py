"""Makes an independent copy of a ring."""

import numpy as np

from trl_shared._native import core
from trl_shared.ring import queues
from trl_shared.ring.errors import DeadSlot, Outgrown
from trl_shared.ring.interface import Ring, State
from trl_shared.ring.local.ring import LocalRing
from trl_shared.ring.scan import scan
from trl_shared.shm.folder import PERSISTENT

_COUNTERS = (
    core.STREAMS,
    core.SAMPLE_CALLS,
    core.SAMPLED_ROWS,
    core.SAMPLE_WAITS,
    core.PRIORITIZED,
    core.STALE_UPDATES,
    core.EVICTED,
)


def clone(ring: Ring) -> LocalRing:
    """An unnamed ring on this machine, with another's rows, tickets, priorities and counts.

    Beside busy writers each row is intact, but the rows are not a snapshot of one moment.
    """
    while True:
        ring.refresh()
        schema, parent = ring.schema, ring.folder and ring.folder.parent
        parent = parent.parent if parent and parent.name == PERSISTENT else parent
        copy = LocalRing.open(ring.settings, None, parent, ring.defaults, ring.limit)
        state = ring.state()  # before the counters, so that they cover its rows' streams
        for counter in _COUNTERS:
            copy.count(counter, ring.count(counter))
        try:
            if schema:
                copy.define(schema)
                _copy_rows(ring, copy, state)
        except (DeadSlot, Outgrown):  # emptied, evicted or given new keys meanwhile
            continue
        return copy


def _copy_rows(ring: Ring, copy: LocalRing, state: State) -> None:
    size = state.cursor - state.floor
    written, inserted = (max(0, count - size) for count in (state.written, state.inserted))
    copy.restart(ticket=state.floor, written=written, inserted=inserted, taken=state.taken)

    newer = 0
    for chunk in scan(ring, copy.require_schema(), range(state.floor, state.cursor)):
        # Lapped rows are out of order, so each is an episode of its own, and in a queue is taken.
        if count := chunk.lapped:
            chunk.streams[:count] = copy.count(core.STREAMS, count) - np.arange(count)
            newer = chunk.tickets.start + count
        queues.restore(copy, chunk.addresses, chunk.streams, chunk.priorities, chunk.blobs)
    if copy.is_queue and newer > (now := copy.state()).head:
        copy.claim(newer - now.head, state.inserted, now.restarts)
    copy.running_maximum(ring.running_maximum())
