"""Writes to a ring that keeps the rows of the highest rank, rather than the newest.

A write replaces the lowest rows in one conditional operation. It finds them in a private heap,
which other writers make stale; but they only raise a slot's rank. So a row that is lowest in the
heap, and that still has the rank which the heap says, is lowest in the ring.
"""

import heapq
import itertools
import math
import threading
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from trl_shared._native import core
from trl_shared.ring import packed
from trl_shared.ring import schema as schemas
from trl_shared.ring.errors import (
    AlreadyWritten,
    Conflict,
    DeadSlot,
    Outgrown,
    ShutDown,
    too_large_to_send,
)
from trl_shared.ring.interface import State
from trl_shared.ring.limits import Ranking
from trl_shared.ring.local.mapping import MappedRing, Reply
from trl_shared.ring.ranks import Ranks, rank_column, ranks_of
from trl_shared.ring.scan import STEP_BYTES
from trl_shared.ring.schema import PRIORITY_BYTES
from trl_shared.runtime import deadline as clock
from trl_shared.runtime.deadline import Deadline
from trl_shared.runtime.hooks import renew_after_fork

_Entry = tuple[float, int]  # a row's rank and its ticket
_Integers = NDArray[np.int64]

_DONE: Reply = core.DONE, 0, 0
_HEAP_SHARE, _LEAST_HEAP = 16, 1024  # so a scan of all ranks costs at most 16 for each replacement


@dataclass
class _Lowest:
    """The lowest rows of a ring with these tickets, as far as one process knows."""

    floor: int
    cursor: int
    operation: int  # no later edit of the ranks is known
    heap: list[_Entry] = field(default_factory=list)
    others: float = -math.inf  # no row outside the heap ranks lower

    def add(self, entries: list[_Entry]) -> None:
        for entry in entries:
            if entry[0] <= self.others:
                heapq.heappush(self.heap, entry)


@dataclass
class Batch:
    """The arguments of one `append`."""

    sources: list[int]
    rows: int
    priorities: int
    timeout: float | None
    receipt: tuple[int, ...]
    is_restored: bool


class RankedWriter:
    def __init__(self, ranking: Ranking) -> None:
        self._ranking = ranking
        self._after_fork()
        renew_after_fork(self)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()  # a signal handler that writes builds a heap of its own
        self._lowest: _Lowest | None = None

    def write(self, ring: MappedRing, batch: Batch) -> list[int]:
        """Returns each row's slot, or -1 if it ranks too low."""
        ring.check_writable()
        schema = ring.schema_for(len(batch.sources))
        address = batch.sources[rank_column(schema, self._ranking)]
        ranks = ranks_of(schema, self._ranking, address, batch.rows).tolist()
        if any(map(math.isnan, ranks)):
            if not batch.is_restored:
                raise ValueError(
                    f"a row's {self._ranking.name} is NaN, so it has no rank; leave it out"
                )
            ranks = np.fmax(ranks, -math.inf).tolist()  # an edit may have stored it
        slots, start = [-1] * batch.rows, 0
        while start < batch.rows:
            schema = ring.require_schema()  # late columns are staged too
            step = batch.rows if batch.receipt else -(-schemas.PIECE_BYTES // schema.raw_width)
            piece = list(zip(ranks[start : start + step], itertools.count(start)))
            try:
                placed = self._write_piece(ring, batch, piece)
            except Outgrown:
                ring.refresh()
                if ring.schema is schema:
                    raise too_large_to_send() from None
                continue
            for ticket, row in placed.items():
                slots[row] = ticket % schema.capacity
            start += step
        return slots

    def _write_piece(self, ring: MappedRing, batch: Batch, piece: list[_Entry]) -> dict[int, int]:
        """`piece` has each row's rank and position. Returns the position that each ticket got."""
        placed: dict[int, int] = {}

        def attempt() -> Reply:
            """G8: it never waits, as other threads wait for its lock with no timeout."""
            nonlocal placed
            with self._lock:
                # Kept only if the attempt ends well, as a failed one may leave it half changed.
                lowest, self._lowest = self._lowest, None
                state = ring.state()
                if state.shut_down:
                    raise ShutDown()
                lowest = self._renewed(ring, lowest, state)
                reply, placed = self._attempt(ring, batch, piece, lowest, state)
                self._lowest = lowest
            return reply

        deadline = None
        while True:
            try:
                ring.commit(attempt, (), batch.timeout)
            except AlreadyWritten:
                return {}
            except (Conflict, DeadSlot):
                if not (deadline := deadline or Deadline(clock.DEFAULT_TIMEOUT)).interval():
                    raise TimeoutError(
                        f"for {deadline.timeout} s, other writers kept replacing the same rows "
                        "first; write smaller batches"
                    ) from None
            else:
                return placed

    def _renewed(self, ring: MappedRing, lowest: _Lowest | None, state: State) -> _Lowest:
        """An edit may have lowered any row's rank."""
        if lowest and (lowest.floor, lowest.cursor) == (state.floor, state.cursor):
            column = rank_column(ring.require_schema(), self._ranking)
            if ring.native.edited(column) <= lowest.operation:
                return lowest
        return _Lowest(state.floor, state.cursor, state.operation)

    def _attempt(
        self, ring: MappedRing, batch: Batch, piece: list[_Entry], lowest: _Lowest, state: State
    ) -> tuple[Reply, dict[int, int]]:
        """Rows are placed one by one, as TorchRL does it."""
        free = ring.require_schema().capacity - (state.cursor - state.floor)
        fillers, contenders = piece[:free], piece[free:]
        if not free and lowest.heap:
            contenders = [entry for entry in contenders if entry[0] > lowest.heap[0][0]]
        if not (fillers or contenders):
            return _DONE, {}

        old = self._take_lowest(ring, lowest, len(contenders))
        placed = {state.cursor + n: row for n, (_, row) in enumerate(fillers)}
        rivals = old + [(rank, state.cursor + n) for n, (rank, _) in enumerate(fillers)]
        heapq.heapify(rivals)
        accepted = len(fillers)
        for rank, row in contenders:
            if rank > rivals[0][0]:
                placed[ticket := rivals[0][1]] = row
                heapq.heapreplace(rivals, (rank, ticket))
                accepted += 1
        reply = _replace(ring, batch, placed, accepted, state) if placed else _DONE
        if reply[0] == core.DONE:
            lowest.cursor += len(fillers)
            lowest.add(rivals)
        else:
            lowest.add(old)
        return reply, placed

    def _take_lowest(self, ring: MappedRing, lowest: _Lowest, count: int) -> list[_Entry]:
        """Takes so many rows out of the heap, having read their ranks again; or all there are."""
        count, stale = min(count, lowest.cursor - lowest.floor), 0
        taken: list[_Entry] = []
        while len(taken) < count:
            if not lowest.heap:
                self._scan(ring, lowest, count)
                taken = []
            # Where others have written much, few rounds get past all that they have replaced.
            size = min(len(lowest.heap), count - len(taken) + stale)
            believed = [heapq.heappop(lowest.heap) for _ in range(size)]
            ranks = self._read_ranks(ring, np.array([ticket for _, ticket in believed])).tolist()
            changed = [(r, t) for r, (known, t) in zip(ranks, believed, strict=True) if r != known]
            if not changed and size <= count - len(taken):
                taken += believed
                continue
            stale = 2 * (stale + len(changed)) if changed else 0
            lowest.add([(rank, t) for rank, (_, t) in zip(ranks, believed, strict=True)])
        return taken

    def _scan(self, ring: MappedRing, lowest: _Lowest, least: int) -> None:
        schema, tickets = ring.require_schema(), np.arange(lowest.floor, lowest.cursor)
        step = STEP_BYTES // schema.widths[rank_column(schema, self._ranking)] + 1
        chunks = np.split(tickets, range(step, tickets.size, step))
        ranks = np.concatenate([self._read_ranks(ring, chunk) for chunk in chunks])
        lowest.others = math.inf
        if (kept := max(2 * least, _LEAST_HEAP, tickets.size // _HEAP_SHARE)) < tickets.size:
            order = np.argpartition(ranks, kept)
            lowest.others, ranks, tickets = (
                ranks[order[kept]],
                ranks[order[:kept]],
                tickets[order[:kept]],
            )
        lowest.heap = list(zip(ranks.tolist(), tickets.tolist(), strict=True))
        heapq.heapify(lowest.heap)

    def _read_ranks(self, ring: MappedRing, tickets: _Integers) -> Ranks:
        schema = ring.require_schema()
        column, slots = rank_column(schema, self._ranking), tickets % schema.capacity
        values = np.empty(slots.size * schema.widths[column], np.uint8)
        targets = [0] * len(schema.columns)
        targets[column] = values.ctypes.data
        ring.read(slots.ctypes.data, slots.size, targets)
        # An edit may have stored a NaN.
        return np.fmax(ranks_of(schema, self._ranking, targets[column], slots.size), -math.inf)


def _replace(
    ring: MappedRing, batch: Batch, placed: dict[int, int], accepted: int, state: State
) -> Reply:
    """Gives `CONFLICT` if the ring has filled, or any of these rows has changed, since `state`."""
    tickets, rows = np.array(sorted(placed.items())).T.copy()
    addresses, start = [*batch.sources, batch.priorities], int(rows[0])
    if (rows != np.arange(start, start + rows.size)).any():
        widths = *ring.schema_for(len(batch.sources)).widths, PRIORITY_BYTES
        pairs = zip(addresses, widths, strict=True)
        copies = [packed.rows_at(at, batch.rows, width * bool(at))[rows] for at, width in pairs]
        addresses, start = [copy.ctypes.data if copy.size else 0 for copy in copies], 0
    *sources, priorities = addresses
    counts = tickets.size, accepted - tickets.size
    condition = state.operation, state.floor, state.cursor
    numbers = priorities, start, tickets.ctypes.data, *counts, *condition, *batch.receipt
    return ring.native.replace(sources, *numbers)
