"""Writes that the server may hold back: under a limit, or behind a paused writer (G4, G8)."""

import contextlib
from typing import TYPE_CHECKING, Any

from trl_shared.ring import deadline as clock
from trl_shared.ring import gate, packed
from trl_shared.ring.deadline import Deadline
from trl_shared.ring.errors import Forgotten, ShutDown
from trl_shared.ring.limits import NO_LIMIT
from trl_shared.rpc import sizes
from trl_shared.rpc.frames import LONGEST_WAIT
from trl_shared.rpc.session import forgotten, unknown_outcome
from trl_shared.rpc.sizes import Batch

if TYPE_CHECKING:
    from trl_shared.rpc.remote_ring import RemoteRing


class NotWritten(TimeoutError):
    """The server has said so, so the outcome is known."""


def append(
    ring: "RemoteRing", batches: list[Batch], payload: packed.Bytes, deadline: Deadline
) -> list[int]:
    """Writes the batches in order, and returns each one's first ticket."""
    tickets: list[int] = []
    session, patience = ring.session, _Patience(ring, deadline)

    def send(receipt: list[int]) -> list[int]:
        nonlocal batches, payload
        wait, may_be_in = 0 if ring.is_unlimited else deadline.within(LONGEST_WAIT), False
        try:
            while True:
                answer = session.ask("append", (batches, [], *receipt), payload, wait)
                done, cause = (answer.result, None) if answer.is_met else answer.result
                tickets.extend(done)
                if len(done) == len(batches):
                    return tickets
                schema, may_be_in = ring.require_schema(), may_be_in or answer.was_repeated
                parts = (sizes.of_append(schema, batch) for batch in batches[: len(done)])
                payload = payload[sum(map(packed.packed_size, parts)) :]
                batches = batches[len(done) :]
                receipt = receipt and [receipt[0], receipt[1] + len(done)]
                if not answer.is_met:
                    wait = patience.next_wait(cause, batches[0].rows * schema.lane_count)
        except (Forgotten, NotWritten) as error:
            if may_be_in:  # the first copy may be waiting too
                reason = error if isinstance(error, NotWritten) else forgotten(session.link)
                raise unknown_outcome(reason) from None
            raise

    while True:
        try:
            return ring.receipts.numbered(len(batches), send)
        except Forgotten:  # the rest is not in, so a new writer sends it
            continue


def edit(ring: "RemoteRing", arguments: Any, payload: packed.Bytes, deadline: Deadline) -> int:
    patience, wait = _Patience(ring, deadline), 0.0
    while True:
        is_done, result, *_ = ring.session.ask("edit", arguments, payload, wait)
        if is_done:
            return int(result)
        wait = patience.next_wait(result[1], 0)


def shutdown(ring: "RemoteRing") -> None:
    with contextlib.suppress(ShutDown):  # another was first, and the server has closed since
        ring.session.call("shutdown")


class _Patience:
    def __init__(self, ring: "RemoteRing", deadline: Deadline) -> None:
        self._ring, self._deadline = ring, deadline
        self._stalemate = gate.Stalemate(ring)
        self._for_writer: Deadline | None = None

    def next_wait(self, cause: str | None, count: int) -> float:
        """`cause` tells of a paused writer; with none, the limit leaves no room."""
        deadline = self._deadline
        if cause is None:
            self._for_writer = None
            self._stalemate.check(self._ring.last_state().operation)
            cause = str(gate.no_room(self._ring.limit or NO_LIMIT, count, deadline))
            if self._ring.is_queue and self._ring.require_schema().coded:
                cause += "; or if its heap is full, a larger heap_size"
        else:
            if deadline.timeout is None:
                deadline = self._for_writer = self._for_writer or Deadline(clock.PATIENCE)
            # The server made one attempt, and its words say so.
            cause = cause.replace("within 0 s", f"to {self._ring.session.link} in time")
        if wait := deadline.within(LONGEST_WAIT):
            return wait
        raise NotWritten(cause)
