"""Makes an independent copy of a ring."""

import numpy as np

from trl_shared.ring.errors import DeadSlot
from trl_shared.ring.ring import Ring
from trl_shared.ring.schema import WORD, Schema

_STEP_BYTES = 4 << 20  # bounds the copy's journal


def duplicate(ring: Ring) -> Ring:
    """An unnamed ring with the same rows, slots, generations and counts.

    Beside busy writers each row is whole, but they are not one moment's snapshot.
    """
    while True:
        copy = Ring.open(
            ring.settings, parent=ring.segment.path.parent, defaults=ring.segment.record["defaults"]
        )
        try:
            if schema := ring.schema:
                _copy_rows(ring, copy, copy.define(schema))
        except DeadSlot:  # emptied meanwhile
            continue
        copy.new_streams(ring.new_streams(0))
        copy.end_stream()
        copy.count_samples(*ring.count_samples(0, 0))
        return copy


def _copy_rows(ring: Ring, copy: Ring, schema: Schema) -> None:
    state = ring.state()
    dropped = state.floor % schema.capacity
    lap = state.floor - dropped
    copy.restart(ticket=lap, written=state.written - (state.cursor - lap))

    widths = [*schema.widths, WORD]
    step = min(schema.capacity, _STEP_BYTES // sum(widths) + 1)
    columns = [np.empty(step * width, np.uint8) for width in widths]
    addresses = [column.ctypes.data for column in columns]
    for first in range(state.floor, state.cursor, step):
        slots = np.arange(first, min(first + step, state.cursor)) % schema.capacity
        ring.read(slots.ctypes.data, slots.size, addresses)
        copy.append(addresses, slots.size, dropped=dropped)
        dropped = 0
