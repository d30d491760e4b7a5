"""Writes that the server may hold back: under a limit, or behind a paused writer (G4, G8)."""

import contextlib
from typing import Any

from trl_shared.net import payloads
from trl_shared.net.client.connection import ConnectedRing
from trl_shared.net.client.session import receipt_expired, unknown_outcome
from trl_shared.net.frames import LONGEST_WAIT
from trl_shared.net.payloads import Batch
from trl_shared.ring import admission, packed
from trl_shared.ring.errors import ReceiptExpired, ShutDown
from trl_shared.ring.limits import NO_LIMIT
from trl_shared.ring.waiting import DeadlockDetector
from trl_shared.runtime import deadline as clock
from trl_shared.runtime.deadline import Deadline


class NotWritten(TimeoutError):
    """The server has said so, so the outcome is known."""


def append(
    ring: ConnectedRing, batches: list[Batch], payload: Any, deadline: Deadline
) -> list[int]:
    """Writes the batches in order, and returns each one's first ticket. A single one may be in
    `Pieces`."""
    tickets: list[int] = []
    session, waits = ring.session, None

    def send(receipt: list[int]) -> list[int]:
        nonlocal batches, payload, waits
        wait, may_be_in = 0 if ring.is_unlimited else deadline.interval(LONGEST_WAIT), False
        try:
            while True:
                answer = session.ask(*_request(batches, receipt), payload, wait)
                done, cause = (answer.result, None) if answer.is_met else answer.result
                tickets.extend(done)
                if len(done) == len(batches):
                    return tickets
                schema, may_be_in = ring.require_schema(), may_be_in or answer.was_repeated
                for batch in batches[: len(done)]:
                    parts = payloads.of_append(schema.as_of(batch.columns), batch)
                    payload = payload[packed.packed_size(parts) :]
                batches = batches[len(done) :]
                receipt = receipt and [receipt[0], receipt[1] + len(done)]
                if not answer.is_met:
                    waits = waits or _Waits(ring, deadline)
                    wait = waits.next_wait(cause, batches[0].rows * schema.lane_count)
        except (ReceiptExpired, NotWritten) as error:
            if may_be_in:  # the first copy may be waiting too
                reason = error if isinstance(error, NotWritten) else receipt_expired(session.link)
                raise unknown_outcome(reason) from None
            raise
        except ValueError:  # new keys have made it too large, so the next try must know of them
            ring.refresh()
            raise

    while True:
        try:
            return ring.receipts.numbered(len(batches), send)
        except ReceiptExpired:  # the rest is not in, so a new writer sends it
            continue


def _request(batches: list[Batch], receipt: list[int]) -> tuple[str, Any]:
    if len(batches) > 1:
        return "append", (batches, [], *receipt)
    return "append_one", (*batches[0][:-1], *(receipt or (0, 0)))


def edit(ring: ConnectedRing, arguments: Any, payload: packed.Bytes, deadline: Deadline) -> int:
    waits, wait = _Waits(ring, deadline), 0.0
    while True:
        is_done, result, *_ = ring.session.ask("edit", arguments, payload, wait)
        if is_done:
            return int(result)
        wait = waits.next_wait(result[1], 0)


def shutdown(ring: ConnectedRing) -> None:
    with contextlib.suppress(ShutDown):  # another was first, and the server has closed since
        ring.session.call("shutdown")


class _Waits:
    def __init__(self, ring: ConnectedRing, deadline: Deadline) -> None:
        self._ring, self._deadline = ring, deadline
        self._deadlock = DeadlockDetector(ring)
        self._for_writer: Deadline | None = None

    def next_wait(self, cause: str | None, count: int) -> float:
        """`cause` tells of a paused writer; with none, the limit leaves no room."""
        deadline = self._deadline
        if cause is None:
            self._for_writer = None
            self._deadlock.check(self._ring.session.state.operation)
            cause = str(admission.no_room(self._ring.limit or NO_LIMIT, count, deadline))
            if self._ring.is_queue and self._ring.settings.heap_size:
                cause += "; or if that is what is full, a larger heap_size"
        else:
            if deadline.timeout is None:
                deadline = self._for_writer = self._for_writer or Deadline(clock.DEFAULT_TIMEOUT)
            # The server made one attempt, and its words say so.
            cause = cause.replace("within 0 s", f"to {self._ring.session.link} in time")
        if wait := deadline.interval(LONGEST_WAIT):
            return wait
        raise NotWritten(cause)
