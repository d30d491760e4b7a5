"""Makes an independent copy of a ring."""

import numpy as np

from trl_shared._native import core
from trl_shared.ring import blobs
from trl_shared.ring.base import AnyRing
from trl_shared.ring.errors import DeadSlot
from trl_shared.ring.ring import Ring
from trl_shared.ring.schema import WORD, Schema
from trl_shared.ring.state import State
from trl_shared.shm.folder import KEPT

_STEP_BYTES = 4 << 20  # bounds the copy's journal
_COUNTERS = (
    core.STREAMS,
    core.SAMPLE_CALLS,
    core.SAMPLED_ROWS,
    core.SAMPLE_WAITS,
    core.PRIORITIZED,
    core.STALE_UPDATES,
    core.EVICTED,
)


def duplicate(ring: AnyRing) -> Ring:
    """An unnamed ring on this machine, with one shard's rows, generations, priorities and counts.

    Beside busy writers each row is whole, but they are not one moment's snapshot.
    """
    while True:
        schema, parent = ring.schema, ring.segment.path.parent if isinstance(ring, Ring) else None
        parent = parent.parent if parent and parent.name == KEPT else parent
        copy = Ring.open(ring.settings, None, parent, ring.defaults, ring.limit)
        state = ring.state()  # before the counters, so that they cover its rows' streams
        for counter in _COUNTERS:
            copy.count(counter, ring.count(counter))
        try:
            if schema:
                _copy_rows(ring, copy, copy.define(schema), state)
        except DeadSlot:  # emptied or evicted meanwhile
            continue
        return copy


def _copy_rows(ring: AnyRing, copy: Ring, schema: Schema, state: State) -> None:
    size = state.cursor - state.floor
    written, inserted = (max(0, count - size) for count in (state.written, state.inserted))
    copy.restart(ticket=state.floor, written=written, inserted=inserted, taken=state.taken)

    widths = [*schema.widths, WORD]
    step = min(schema.capacity, _STEP_BYTES // schema.raw_width + 1)
    columns = [np.empty(step * width, np.uint8) for width in widths]
    addresses = [column.ctypes.data for column in columns]
    streams, newer = columns[-1].view(np.int64), 0
    for first in range(state.floor, state.cursor, step):
        slots = np.arange(first, min(first + step, state.cursor)) % schema.capacity
        cells = slots[:, None] * schema.lane_count + np.arange(schema.lane_count)
        values = np.empty(cells.size, np.float32)
        with blobs.scope():
            ring.read(slots.ctypes.data, slots.size, addresses)
            ring.read_priorities(cells.ctypes.data, cells.size, values.ctypes.data)
            # Later rows may have been read in place of these. They are out of order, so each is
            # an episode of its own, and in a queue counts as taken.
            if count := min(max(0, ring.state().floor - first), slots.size):
                streams[:count] = copy.count(core.STREAMS, count) - np.arange(count)
                newer = first + count
            copy.restore(addresses, slots.size, values.ctypes.data)
    head = state.cursor - (state.inserted - state.taken)
    if copy.limit and copy.limit.queue_size and newer > head:
        copy.claim(newer - head, state.inserted, copy.state().restarts)
    copy.running_maximum(ring.running_maximum())
