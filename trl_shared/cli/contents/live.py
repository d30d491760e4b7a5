"""Reads a ring by index, which claims nothing under a limit and counts as no sample."""

from collections.abc import Sequence

import numpy as np

from trl_shared.cli.contents.source import Rows, Source, Span
from trl_shared.ring.blobs import Blobs
from trl_shared.ring.errors import DeadSlot
from trl_shared.ring.interface import Ring
from trl_shared.ring.limits import NO_LIMIT
from trl_shared.ring.sampler_index import Integers


class LiveSource(Source):
    """Its reads raise `Outgrown` once the ring has gained a column."""

    def __init__(self, ring: Ring) -> None:
        ring.refresh()
        self._ring, self.schema, self.limit = ring, ring.schema, ring.limit or NO_LIMIT

    def spans(self) -> list[Span]:
        state = self._ring.state()
        first = state.head if self.limit.queue_size else state.floor
        tickets = range(first, state.cursor) if self.schema else range(0)
        return [Span(tickets, len(tickets) >= state.inserted)]

    def has_priorities(self) -> bool:
        return self._ring.has_priorities()

    def read(self, tickets: Integers, columns: Sequence[int], priorities: bool = False) -> Rows:
        margin = 0
        while True:
            try:
                return self._attempt(tickets, columns, priorities)
            except DeadSlot:  # emptied or evicted, so each try leaves out more of the oldest
                tickets = tickets[tickets >= self._ring.state().floor][margin:]
                margin = 2 * margin + 1

    def _attempt(self, tickets: Integers, columns: Sequence[int], priorities: bool) -> Rows:
        ring, schema = self._ring, self.schema
        assert schema
        rows = Rows.blank(schema, tickets, columns, Blobs())
        if not tickets.size:
            return rows
        slots, generations = tickets % schema.capacity, np.empty_like(tickets)
        targets = [0] * len(schema.columns)
        for column, data in rows.columns.items():
            targets[column] = data.ctypes.data if data.size else 0
        at = slots.ctypes.data, slots.size, targets, generations.ctypes.data
        ring.read(*at, blobs=rows.blobs, streams=rows.streams.ctypes.data)
        rows.tickets[:] = ring.laps(generations) * schema.capacity + slots
        if priorities:
            cells = slots[:, None] * schema.lane_count + np.arange(schema.lane_count)
            ring.read_priorities(cells.ctypes.data, cells.size, rows.priorities.ctypes.data)
        return rows
