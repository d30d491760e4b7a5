"""Keeps an arena within its budget, and takes back the bytes that edits have left behind.

Appends need neither unless there is a `heap_size`, as their bytes go with their rows. The work
follows a write that is already made, so it must not fail (G5): if anything is in the way, a later
write goes on with it.
"""

import contextlib

import numpy as np

from trl_shared._native import core
from trl_shared.ring.blobs import EncodedBlobs, Values
from trl_shared.ring.errors import Conflict, DeadSlot, Outgrown, ShutDown
from trl_shared.ring.local.mapping import MappedRing
from trl_shared.ring.scan import STEP_BYTES
from trl_shared.runtime.deadline import Deadline

_LONGEST = 5.0  # seconds
_LEAST_DISPLACED = 1 << 20
_MOVED_PER_EDITED = 4  # bytes; so a sweep ends before edits have added a quarter


def trim(ring: MappedRing, budget: int, coming: int = 0) -> None:
    with contextlib.suppress(OSError, ShutDown):
        _trim(ring, budget, coming, 0)


def catch_up(ring: MappedRing, budget: int, timeout: float | None) -> None:
    """Before a write, so it may wait for a paused writer that has held up the trimming (G4)."""
    if ring.arena_state().used > 2 * budget:
        _trim(ring, budget, 0, timeout)


def _trim(ring: MappedRing, budget: int, coming: int, timeout: float | None) -> None:
    """Evicts rows, but only after a sweep if much of the arena is displaced."""
    deadline = None
    while ring.arena_state().used + coming > budget:
        outcome, rows, _ = ring.native.evict()
        if outcome == core.DISPLACED:
            _move(ring, min(STEP_BYTES, budget // 32), timeout)
        elif outcome == core.UNBOUND:
            ring.refresh()
        else:
            ring.count(core.EVICTED, rows * (outcome == core.DONE and not ring.is_queue))
            return
        if not (deadline := deadline or Deadline(_LONGEST)).interval():
            return


def sweep(ring: MappedRing, edited: int) -> None:
    """After an edit of so many bytes. A sweep is due once half of the arena is displaced."""
    with contextlib.suppress(OSError, ShutDown):
        for left in range(_MOVED_PER_EDITED * edited + core.BLOCK_UNIT, 0, -STEP_BYTES):
            used, displaced, next_row, _ = ring.arena_state()
            if next_row <= ring.state().floor and displaced < max(used // 2, _LEAST_DISPLACED):
                return
            _move(ring, min(left, STEP_BYTES), 0)


def _move(ring: MappedRing, size: int, timeout: float | None) -> None:
    """Stores the values of the sweep's next rows again, by an edit that any other edit defeats."""
    schema, state, arena = ring.require_schema().encoded, ring.state(), ring.arena_state()
    first, live = max(state.floor, arena.sweep), max(1, arena.used - arena.displaced)
    count = (state.cursor - state.floor) * size // max(live, arena.used // 2) + 1
    tickets = np.arange(first, min(state.cursor, first + min(count, schema.piece_rows())))
    if not tickets.size:
        return
    memory = {c: np.empty(tickets.size * schema.widths[c], np.uint8) for c in schema.coded}
    columns = [memory[c].ctypes.data if c in memory else 0 for c in range(len(schema.columns))]
    slots, blobs = tickets % schema.capacity, EncodedBlobs()
    try:
        ring.read(slots.ctypes.data, slots.size, columns, blobs=blobs)
        values = Values(schema, columns, tickets.size)
        edit = columns, values.native, 0, tickets.size, tickets.ctypes.data, state.operation, True
        ring.commit(ring.native.edit, edit, timeout)
    except (Conflict, DeadSlot, Outgrown):
        ring.refresh()
