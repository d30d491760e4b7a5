"""A ring in shared memory. The extension makes each attempt; the waiting is done here."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trl_shared._native import core
from trl_shared.ring import admission
from trl_shared.ring.blobs import NO_BLOBS, Blobs, extents_in, size_of
from trl_shared.ring.errors import Limited, NoRoom, Outgrown, ShutDown, edit_timeout
from trl_shared.ring.interface import ANY_SLOT, Counts
from trl_shared.ring.limits import Limit
from trl_shared.ring.local import durability, files
from trl_shared.ring.local.index import LocalIndex
from trl_shared.ring.local.leasing import Leasing
from trl_shared.ring.local.mapping import MappedRing
from trl_shared.ring.sampler_index import EpisodeColumns
from trl_shared.ring.schema import WORD
from trl_shared.ring.streams import Streams
from trl_shared.ring.waiting import ROOM, SLOW_POLLS, DeadlockDetector, WaitMarker
from trl_shared.runtime import deadline as clock
from trl_shared.runtime.deadline import Deadline
from trl_shared.shm.segment import Segment

_ANY_EDIT = _NO_BOUND = (1 << 64) - 1

_Reply = tuple[int, int, int]


class LocalRing(MappedRing):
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
        blobs: Blobs = NO_BLOBS,
        restored: int = 0,
        receipt: tuple[int, ...] = (),
    ) -> int:
        """`restored` is the address of the stream ids of rows that were in a ring before. Only a
        queue's size holds those back.

        A `receipt` is a writer and a sequence number, for rows that are one operation. If that
        writer has sent it before, nothing is written, and the ticket is that of its latest batch.
        """
        stream = (streams or self._streams).current(self.new_stream)
        capacity, heap = self._capacity, self.heap
        if self.is_unlimited and not heap and 0 < rows <= self._piece_rows:  # the fast path
            whole = sources, 0, priorities, 0, rows, 0, stream, restored, at, _NO_BOUND, 0, *receipt
            try:
                first = self._commit(self.native.append, whole, timeout)
            except Outgrown:  # late columns make it too large for one operation
                pass
            else:
                if slots:
                    core.fill_slots(slots, first, rows, capacity)
                return first
        limit = None if self.is_unlimited else self.limit
        limit = None if restored and limit and not limit.queue_size else limit
        if limit and rows > self._piece_rows:  # G5: refused before its first piece
            admission.bound_for_write(limit, self.state(), rows, self._lanes)
        done = first = size = 0
        if heap and not restored:
            kept = min(rows, capacity) if capacity == self._piece_rows else rows
            size = size_of(extents_in(self.require_schema(), sources, kept, start=rows - kept))
            heap.check_fits(size)
        while done < rows:
            # A batch longer than the ring needs only its last rows copied, if they go in at once.
            start = rows - capacity if rows - done > capacity == self._piece_rows else done
            count = min(rows - start, self._piece_rows)
            arguments = sources, 0, priorities, start, count, start - done, stream, restored, at
            write: Callable[..., _Reply] = self.native.append
            if heap:
                write = Leasing(self, heap, blobs, write, start, count)
            try:
                if receipt and start + count < rows:
                    return self._repeat((*arguments, 0, 0, *receipt), timeout)
                if limit:
                    passed = start - done + count
                    ticket = self._append_within(
                        limit, write, arguments, receipt, passed, size, timeout
                    )
                else:
                    ticket = self._commit(write, (*arguments, _NO_BOUND, 0, *receipt), timeout)
            except Outgrown:
                continue
            ticket -= start - done
            first = first if done else ticket
            start += count
            if slots:
                core.fill_slots(slots + WORD * done, ticket, start - done, capacity)
            done, at = start, ANY_SLOT
            if heap:
                heap.trim(self)
        return first

    def _repeat(self, arguments: tuple[Any, ...], timeout: float | None) -> int:
        """G1: a bound of 0 admits no rows, so this succeeds only for a batch that is in already."""
        with contextlib.suppress(Limited):
            return self._commit(self.native.append, arguments, timeout)
        raise ValueError("new keys have made this batch too large to send; write it again")

    def restore(
        self, sources: list[int], rows: int, streams: int, priorities: int, blobs: Blobs
    ) -> None:
        timeout = clock.DEFAULT_TIMEOUT
        self.append(sources, rows, 0, timeout, priorities=priorities, blobs=blobs, restored=streams)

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
                bound = self._wait_for_room(limit, rows, heap_bytes, deadline)
            except (NoRoom, ShutDown):
                if receipt:  # a batch that is in already needs no room
                    with contextlib.suppress(Limited):
                        return attempt(self.native.append, 0, 0)
                raise
            with contextlib.suppress(Limited):
                return attempt(write, *bound)

    def _wait_for_room(
        self, limit: Limit, rows: int, heap_bytes: int, deadline: Deadline
    ) -> tuple[int, int]:
        """Returns a bound that admits the rows, and the count of restarts that it holds for."""
        lanes, deadlock = self.transitions(1), DeadlockDetector(self)
        heap = self.heap if limit.queue_size and heap_bytes else None
        with WaitMarker(self.folder) as marker:
            while not (state := self.state()).shut_down:
                bound = admission.bound_for_write(limit, state, rows, lanes)
                is_allowed, is_drained = (
                    state.inserted + rows <= bound,
                    state.taken >= state.inserted,
                )
                if is_allowed and (not heap or heap.make_room(self, heap_bytes) or is_drained):
                    return bound, state.restarts
                if not (seconds := deadline.interval(SLOW_POLLS * clock.POLL_INTERVAL)):
                    raise (
                        _heap_full(deadline)
                        if is_allowed
                        else admission.no_room(limit, rows * lanes, deadline)
                    )
                deadlock.check(state.operation)
                marker.post(ROOM)
                goal = max(limit.taken_for((state.inserted + rows) * lanes), state.taken + 1)
                self.native.await_goal(state.operation, True, goal, seconds)
        raise ShutDown()

    def new_writer(self) -> int:
        """For the receipts of `append`."""
        self.check_writable()
        if not self._has_receipts:
            self.use_files(files.reserve_receipts, self.segment.path)
            self._has_receipts = True
        return self.count(core.REMOTE_WRITERS, 1)

    def flush(self, timeout: float | None = None) -> None:
        """Does nothing, as local writes are synchronous."""

    def persist(self, timeout: float | None = None) -> None:
        if self.segment.is_persistent and not self.readonly:
            operation = self._commit(self.native.settle, (), timeout)
            self.use_files(durability.persist, self.segment.path, self.native, operation)

    @staticmethod
    def _persist_at(path: Path) -> None:
        with contextlib.closing(LocalRing(Segment(path))) as ring:
            ring.segment.folder.call_when_last(None)
            ring.persist()

    def evict(self, floor: int) -> bool:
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
        blobs: Blobs = NO_BLOBS,
    ) -> int:
        gone, schema = 0, self.require_schema()
        piece = schema.piece_rows(c for c, address in enumerate(sources) if address)
        if self.heap:
            self.heap.check_fits(size_of(extents_in(schema, sources, rows)))
        for start in range(0, rows, piece):
            count = min(rows - start, piece)
            if skipped := self.overwrite(sources, start, count, tickets, since, timeout, blobs):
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
        blobs: Blobs,
    ) -> int:
        write: Callable[..., _Reply] = self.native.edit
        if self.heap:
            write = Leasing(self, self.heap, blobs, write, start, count)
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
            deadline = deadline or Deadline(clock.DEFAULT_TIMEOUT if timeout is None else timeout)
            if outcome == core.BLOCKED:
                self._wait_for_writer(value, detail, deadline)
            elif outcome == core.CONTENDED:
                if not deadline.interval():
                    raise edit_timeout(deadline.timeout)
            elif outcome == core.NEEDS_ROOM:
                size = self.use_files(files.grow_journal, self.segment.path, detail, value)
                self.native.journal_grew(detail, size)
            elif outcome in (core.UNBOUND, core.OUTGROWN):
                self.refresh()
                if outcome == core.OUTGROWN:
                    raise Outgrown()
            else:
                raise self.error(outcome)

    def _wait_for_writer(self, operation: int, pid: int, deadline: Deadline) -> None:
        if not (seconds := deadline.interval()):
            cause = "is copying to the same slots" if operation else "and others hold every journal"
            raise TimeoutError(
                f"could not write within {float(deadline.timeout or 0):g} s: process {pid} "
                f"{cause}. If it is paused, resume it or kill it"
            )
        with WaitMarker(self.segment.path, deadline.waited()) as marker:
            marker.post(pid)
            self.native.await_finish(operation, seconds)

    # Reads

    def read(
        self,
        indices: int,
        count: int,
        targets: list[int],
        generations: int = 0,
        parts: int = 1,
        blobs: Blobs = NO_BLOBS,
        streams: int = 0,
    ) -> None:
        self.gather(indices, count, targets, generations, parts, blobs, streams)

    def gather(
        self,
        indices: int,
        count: int,
        targets: list[int],
        generations: int = 0,
        parts: int = 1,
        blobs: Blobs | None = None,
        streams: int = 0,
    ) -> None:
        done, deadline = 0, None
        while True:
            before = done
            outcome, done = self.native.read(
                indices, count, parts, targets, streams, generations, done
            )
            if outcome != core.DONE:
                raise self.error(outcome)
            if done == count:
                if blobs is None or not self.heap or self.fetch(blobs, targets, count, parts):
                    return
                done = 0
            if deadline is None or done > before:
                deadline = Deadline(clock.DEFAULT_TIMEOUT)
            if not deadline.interval():
                raise TimeoutError(
                    f"for {deadline.timeout} s, writers replaced a row faster than it could be "
                    "read; use a larger buffer"
                )

    def new_index(self, prioritized: bool, episodes: EpisodeColumns | None) -> LocalIndex:
        return LocalIndex(self, prioritized, episodes)

    def await_rows(self, count: int, seen: int | None, seconds: float) -> tuple[bool, Counts]:
        state = self.state()
        if seconds and (goal := admission.goal_for_sample(self, state, count, seen)):
            last, seconds = state.operation, min(seconds, SLOW_POLLS * clock.POLL_INTERVAL)
            self.native.await_goal(last, False, goal, seconds)
            state = self.state()
            self.count(core.SAMPLE_POLLS, SLOW_POLLS * (state.operation == last))
        return admission.allowance(self, state, count) > 0, Counts.of(state)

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


def _heap_full(deadline: Deadline) -> NoRoom:
    return NoRoom(
        f"the queue's heap had no room within {deadline.timeout} s, as samplers are behind. If "
        "they wait too, use a larger heap_size"
    )
