"""A ring in shared memory. The extension makes each attempt; the waiting is done here."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trl_shared._native import core
from trl_shared.ring import blobs, disk, files, gate
from trl_shared.ring import deadline as clock
from trl_shared.ring.attached import Attached
from trl_shared.ring.base import ANY_SLOT
from trl_shared.ring.deadline import Deadline
from trl_shared.ring.draws import Marks
from trl_shared.ring.errors import (
    Conflict,
    DeadSlot,
    Forgotten,
    Limited,
    NoRoom,
    ShutDown,
    edits_outrun,
)
from trl_shared.ring.heap import Heap
from trl_shared.ring.index import Index
from trl_shared.ring.leasing import Leasing
from trl_shared.ring.limits import Limit
from trl_shared.ring.notices import Notice
from trl_shared.ring.schema import WORD
from trl_shared.ring.streams import Streams
from trl_shared.shm.segment import Segment

_ANY_EDIT = _NO_BOUND = (1 << 64) - 1

_Reply = tuple[int, int, int]


class Ring(Attached):
    # Writes

    def append(
        self,
        sources: list[int],
        rows: int,
        slots: int = 0,
        timeout: float | None = None,
        at: int = ANY_SLOT,
        streams: Streams | None = None,
        priorities: int = 0,
        restored: bool = False,
        receipt: tuple[int, ...] = (),
    ) -> int:
        """With `restored`, they were in a ring before, and so only a queue's size holds them back.

        A `receipt` is a writer and a sequence number, for rows that are one piece. If that writer
        has got so far before, nothing is written, and the ticket is that of its latest batch.
        """
        stream = (streams or self._streams).current(self.new_stream)
        capacity, heap = self._capacity, self.heap
        if self.is_unlimited and not heap and 0 < rows <= self._piece_rows:  # as below, but sooner
            whole = sources, 0, priorities, 0, rows, 0, stream, at, _NO_BOUND, 0, *receipt
            first = self._commit(self.native.append, whole, timeout)
            if slots:
                core.fill_slots(slots, first, rows, capacity)
            return first
        limit = None if self.is_unlimited else self.limit
        limit = None if restored and limit and not limit.queue_size else limit
        if limit and rows > self._piece_rows:  # G5: refused before its first piece
            gate.bound_for_write(limit, self.state(), rows, self._lanes)
        # Of a batch longer than the ring only the last rows need copying, if they go in at once.
        start = rows - capacity if rows > capacity == self._piece_rows else 0
        done = first = size = 0
        if heap and not restored:
            size = blobs.size_of(blobs.extents_in(heap.schema, sources, rows - start, start=start))
            heap.check_fits(size)
        while done < rows:
            count = min(rows - start, self._piece_rows)
            arguments = sources, 0, priorities, start, count, start - done, stream, at
            write: Callable[..., _Reply] = self.native.append
            if heap:
                write = Leasing(self, heap, write, start, count)
            if limit:
                passed = start - done + count
                ticket = self._append_within(
                    limit, write, arguments, receipt, passed, size, timeout
                )
            else:
                unbounded = *arguments, _NO_BOUND, 0, *receipt
                ticket = self._commit(write, unbounded, timeout)
            ticket -= start - done
            first = first if done else ticket
            start += count
            if slots:
                core.fill_slots(slots + WORD * done, ticket, start - done, capacity)
            done, at = start, ANY_SLOT
            if heap:
                heap.trim(self)
        return first

    def restore(self, sources: list[int], rows: int, priorities: int) -> None:
        self.append(sources, rows, timeout=clock.PATIENCE, priorities=priorities, restored=True)

    def _append_within(
        self,
        limit: Limit,
        write: Callable[..., _Reply],
        arguments: tuple[Any, ...],
        receipt: tuple[int, ...],
        rows: int,
        heap_bytes: int,
        timeout: float | None,
    ) -> int:
        self.check_writable()
        deadline = Deadline(timeout)

        def attempt(write: Callable[..., _Reply], *bound: int) -> int:
            return self._commit(write, (*arguments, *bound, *receipt), deadline.left())

        while True:
            try:
                bound = gate.wait_for_room(self, limit, rows, deadline)
                if self.heap and limit.queue_size and heap_bytes:
                    self.heap.wait_for_room(self, heap_bytes, deadline)
            except (NoRoom, ShutDown):
                if receipt:  # a batch that is in already needs no room
                    with contextlib.suppress(Limited):
                        return attempt(self.native.append, 0, 0)
                raise
            with contextlib.suppress(Limited):
                return attempt(write, *bound)

    def new_writer(self) -> int:
        """For the receipts of `append`."""
        self.check_writable()
        if not self._has_receipts:
            self.use_files(files.reserve_receipts, self.segment.path)
            self._has_receipts = True
        return self.count(core.REMOTE_WRITERS, 1)

    def flush(self, timeout: float | None = None) -> None:
        """Nothing is ever on its way."""

    def persist(self, timeout: float | None = None) -> None:
        if self.segment.is_kept and not self.readonly:
            operation = self._commit(self.native.settle, (), timeout)
            self.use_files(disk.persist, self.segment.path, self.native, operation)

    @staticmethod
    def _persist_at(path: Path) -> None:
        with contextlib.closing(Ring(Segment(path))) as ring:
            ring.segment.folder.call_when_last(None)
            ring.persist()

    def evict(self, floor: int) -> bool:
        """Drops the rows below that ticket. False if a queue still needs them, or if other writers
        hold every journal: the write that asks has committed, and so must not fail (G5)."""
        is_queue = self.is_queue
        outcome, rows, _ = self.native.evict(floor, is_queue)
        if outcome == core.DONE and not is_queue:
            self.count(core.EVICTED, rows)
        return outcome == core.DONE

    def claim(self, count: int, bound: int, restarts: int) -> None:
        self._commit(self.native.claim, (count, bound, restarts), None)

    def edit(
        self,
        sources: list[int],
        rows: int,
        tickets: int,
        since: int | None = None,
        timeout: float | None = None,
    ) -> int:
        gone, schema = 0, self.require_schema()
        piece = schema.piece_rows(c for c, address in enumerate(sources) if address)
        if self.heap:
            self.heap.check_fits(blobs.size_of(blobs.extents_in(schema, sources, rows)))
        for start in range(0, rows, piece):
            count = min(rows - start, piece)
            if skipped := self.overwrite(sources, start, count, tickets, since, timeout):
                gone = start + skipped
        if self.heap:
            self.heap.trim(self)
        return gone

    def overwrite(
        self,
        sources: list[int],
        start: int,
        count: int,
        tickets: int,
        since: int | None,
        timeout: float | None,
    ) -> int:
        """One piece of an edit."""
        write: Callable[..., _Reply] = self.native.edit
        if self.heap:
            write = Leasing(self, self.heap, write, start, count)
        since = _ANY_EDIT if since is None else since
        return self._commit(write, (sources, 0, start, count, tickets, since), timeout)

    def restart(
        self, *, ticket: int = 0, written: int | None = None, inserted: int = 0, taken: int = 0
    ) -> None:
        arguments = ticket, -1 if written is None else written, inserted, taken
        self._commit(self.native.restart, arguments, None)
        if self.schema and self.heap:
            self.heap.trim(self)

    def shutdown(self) -> None:
        try:
            self._commit(self.native.shutdown, (), None)
        except ShutDown:
            return

    def reopen(self) -> None:
        """Undoes the last run's shutdown, if there was one."""
        is_reopened = self.segment.folder.run_alone(
            lambda: bool(self.state().shut_down), lambda: self._commit(self.native.reopen, (), None)
        )
        if not is_reopened:
            raise ShutDown(
                "the buffer has been shut down, and a handle of that run is still open; close it "
                "or end its process (trl-shared info lists them), and then resume"
            )

    def _commit(
        self, attempt: Callable[..., _Reply], arguments: tuple[Any, ...], timeout: float | None
    ) -> int:
        """Repeats an attempt until it commits. One that fails has changed nothing (G5)."""
        if self.readonly:
            self.check_writable()
        deadline = None
        while True:
            outcome, value, detail = attempt(*arguments)
            if outcome == core.DONE:
                return value
            deadline = deadline or Deadline(clock.PATIENCE if timeout is None else timeout)
            if outcome == core.BLOCKED:
                self._wait_for_writer(value, detail, deadline)
            elif outcome == core.CONTENDED:
                if not deadline.nap():
                    raise edits_outrun(deadline.timeout)
            elif outcome == core.NEEDS_ROOM:
                size = self.use_files(files.grow_journal, self.segment.path, detail, value)
                self.native.journal_grew(detail, size)
            elif outcome == core.UNBOUND:
                self.require_schema()
            else:
                raise self.error(outcome)

    def _wait_for_writer(self, operation: int, pid: int, deadline: Deadline) -> None:
        if not (nap := deadline.nap()):
            cause = "is copying to the same slots" if operation else "and others hold every journal"
            raise TimeoutError(
                f"could not write within {float(deadline.timeout or 0):g} s: process {pid} "
                f"{cause}. If it is paused, resume it or kill it"
            )
        with Notice(self.segment.path, deadline.waited()) as notice:
            notice.post(pid)
            self.native.await_finish(operation, nap)

    # Reads

    def read(
        self, indices: int, count: int, targets: list[int], generations: int = 0, parts: int = 1
    ) -> None:
        self.gather(indices, count, targets, generations, parts, self.heap)

    def gather(
        self,
        indices: int,
        count: int,
        targets: list[int],
        generations: int = 0,
        parts: int = 1,
        heap: Heap | None = None,
    ) -> None:
        """With no `heap`, extents come as the ring has them."""
        done, deadline = 0, None
        while True:
            before = done
            outcome, done = self.native.read(indices, count, parts, targets, generations, done)
            if outcome != core.DONE:
                raise self.error(outcome)
            if done == count:
                if not heap or self.use_files(
                    heap.fetch, blobs.extents_in(heap.schema, targets, count, parts)
                ):
                    return
                done = 0
            if deadline is None or done > before:
                deadline = Deadline(clock.PATIENCE)
            if not deadline.nap():
                raise TimeoutError(
                    f"for {deadline.timeout} s, writers replaced a row faster than it could be "
                    "read; use a larger buffer"
                )

    def new_index(self, prioritized: bool, marks: Marks | None) -> Index:
        return Index(self, prioritized, marks)

    def allowance(self, count: int) -> int:
        return gate.allowance(self, self.state(), count)

    def wait_for_rows(
        self,
        count: int,
        can_draw: Callable[[], bool],
        deadline: Deadline,
        cancelled: Callable[[], bool] | None,
    ) -> bool:
        return gate.wait_for_rows(self, count, can_draw, deadline, cancelled or bool)

    # Priorities

    def update_priorities(self, cells: int, generations: int, priorities: int, count: int) -> None:
        self.check_writable()
        if self.schema is None:
            raise self.error(core.DEAD_SLOT)
        if outcome := self.native.update_priorities(cells, generations, priorities, count):
            raise self.error(outcome)

    def read_priorities(self, cells: int, count: int, priorities: int) -> None:
        if outcome := self.native.read_priorities(cells, count, priorities):
            raise self.error(outcome)

    def running_maximum(self, at_least: float = 0.0) -> float:
        return self.native.running_maximum(at_least) if self.schema else 1.0

    def error(self, outcome: int) -> Exception:
        if outcome == core.SHUT_DOWN:
            return ShutDown()
        if outcome == core.CONFLICT:
            return Conflict("another write came first")
        if outcome == core.RECEIPT_EXPIRED:
            return Forgotten()
        if outcome == core.LIMITED:
            return Limited()
        if outcome == core.DEAD_SLOT:
            return DeadSlot(f"an index names no row; the buffer holds {self.size()} rows")
        return self.damaged("the control file or a journal")
