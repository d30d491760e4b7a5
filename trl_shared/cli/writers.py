"""Follows who writes to a ring by its rows' stream ids, which costs the writers nothing."""

import time
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from trl_shared.cli.contents.live import LiveSource
from trl_shared.ring.errors import Outgrown
from trl_shared.ring.interface import Ring
from trl_shared.ring.streams import Origin, number_of, origin_of

_MOST_ROWS = 1 << 21  # that one look reads
_MOST_WRITERS = 4096  # beyond that, the longest silent are forgotten


@dataclass
class Writer:
    """One thread's stream, and those that followed it after each `end_streams()`."""

    number: int  # of its first stream that was seen
    origin: Origin
    ticket: int = 0  # of its newest row
    rows: float = 0.0  # since the first look
    time: float | None = None  # of the look that found its newest row, unless that was the first


class Writers:
    """Its first look finds the writers of the rows that are there, dead ones too."""

    def __init__(self, ring: Ring) -> None:
        self.start = time.monotonic()
        self.cursor = 0  # as of the last look
        self._ring = ring
        self._by_origin: dict[Origin, dict[int, Writer]] = defaultdict(dict)  # and by stream
        self._look(None)

    def all(self) -> list[Writer]:
        writers = (writer for each in self._by_origin.values() for writer in each.values())
        return sorted(writers, key=lambda writer: writer.number)

    def update(self) -> None:
        self._look(time.monotonic())

    def _look(self, now: float | None) -> None:
        state = self._ring.state()
        if state.cursor == self.cursor or self._ring.is_ranked:  # which keeps no stream ids
            return
        start = max(self.cursor, state.floor, state.cursor - _MOST_ROWS)
        try:
            rows = LiveSource(self._ring).read(np.arange(start, state.cursor), [])
        except Outgrown:  # a writer has just added a key
            return self._look(now)
        # Writers may have replaced some of the rows meanwhile, with ones that count too.
        rows = rows.take(np.argsort(rows.tickets, kind="stable"))
        cursor = max(state.cursor, int(rows.tickets.max(initial=-1)) + 1)
        # Rows that came and went between two looks are shared out as those that were seen.
        came = cursor - max(self.cursor, state.cursor - state.inserted)
        weight, self.cursor = came / max(1, rows.tickets.size), cursor
        rows.streams[rows.streams == number_of(rows.streams)] = 0  # a checkpoint's rows are as one
        streams, firsts, counts = np.unique(rows.streams, return_index=True, return_counts=True)
        lasts = rows.streams.size - 1 - np.unique(rows.streams[::-1], return_index=True)[1]
        for n in np.argsort(firsts):
            writer = self._writer_of(int(streams[n]), int(rows.tickets[firsts[n]]))
            writer.ticket, writer.time = int(rows.tickets[lasts[n]]), now
            writer.rows += 0 if now is None else int(counts[n]) * weight
        for writer in sorted(self.all(), key=lambda writer: -writer.ticket)[_MOST_WRITERS:]:
            peers = self._by_origin.pop(writer.origin)
            if others := {stream: peer for stream, peer in peers.items() if peer is not writer}:
                self._by_origin[writer.origin] = others

    def _writer_of(self, stream: int, first: int) -> Writer:
        """A new stream continues the one of its process that fell silent last before it began."""
        peers = self._by_origin[origin := origin_of(stream)]
        if stream in peers:
            return peers[stream]
        writer = Writer(number_of(stream), origin)
        if heir := next((s for s, peer in peers.items() if peer.number == writer.number), None):
            # It was only pausing, so the stream that seemed to continue it is another writer.
            writer = peers[heir]
            peers[heir] = Writer(number_of(heir), origin, writer.ticket, time=writer.time)
        elif earlier := [
            (p.ticket, s) for s, p in peers.items() if s < stream and p.ticket < first
        ]:
            writer = peers.pop(max(earlier)[1])
        peers[stream] = writer
        return writer
