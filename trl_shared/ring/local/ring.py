"""A ring in shared memory. The extension makes each attempt; the waiting is done here."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trl_shared._native import core
from trl_shared.ring import admission, packed
from trl_shared.ring import schema as schemas
from trl_shared.ring.blobs import NO_BLOBS, Blobs, Values, text_bytes
from trl_shared.ring.errors import (
    ArenaFull,
    Conflict,
    DeadSlot,
    Limited,
    NoRoom,
    Outgrown,
    ShutDown,
    too_large_to_send,
)
from trl_shared.ring.interface import ANY_SLOT, Changes, Counts
from trl_shared.ring.limits import Limit, Ranking
from trl_shared.ring.local import durability, files, trimming
from trl_shared.ring.local.index import LocalIndex
from trl_shared.ring.local.mapping import MappedRing, Reply
from trl_shared.ring.local.ranking import Batch, RankedWriter
from trl_shared.ring.sampler_index import EpisodeColumns, Integers
from trl_shared.ring.schema import WORD
from trl_shared.ring.streams import Streams
from trl_shared.ring.waiting import ROOM, SLOW_POLLS, DeadlockDetector, WaitMarker
from trl_shared.runtime import deadline as clock
from trl_shared.runtime.deadline import Deadline
from trl_shared.shm.segment import Segment

_ANY_EDIT = _NO_BOUND = (1 << 64) - 1


class LocalRing(MappedRing):
    _ranked_writer: RankedWriter | None = None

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
        if self._ranking and rows:
            batch = Batch(sources, rows, priorities, timeout, receipt, bool(restored))
            return self._place(self._ranking, batch, slots, at)
        stream = (streams or self._streams).current(self.new_stream)
        capacity, arena, piece, values = self._capacity, self.arena, self.piece_rows, None
        if arena and rows:
            if self.settings.heap_size:
                trimming.catch_up(self, arena.budget, timeout)
            piece, values = self._cut(sources, rows, blobs, bool(receipt), not restored)
        if self.is_unlimited and 0 < rows <= piece:  # the fast path
            whole = sources, values, priorities, 0, rows, 0, stream, restored, at, _NO_BOUND, 0
            try:
                first = self.commit(self.native.append, whole + receipt, timeout)
            except Outgrown:  # late columns make it too large for one operation
                pass
            else:
                if slots:
                    core.fill_slots(slots, first, rows, capacity)
                if arena and self.settings.heap_size:
                    trimming.trim(self, arena.budget)
                return first
        limit = None if self.is_unlimited else self.limit
        limit = None if restored and limit and not limit.queue_size else limit
        if limit and rows > piece:  # G5: refused before its first piece
            admission.bound_for_write(limit, self.state(), rows, self._lanes)
        done = first = 0
        while done < rows:
            piece = min(piece, self.piece_rows)
            # A batch longer than the ring needs only its last rows copied, if they go in at once.
            start = rows - capacity if rows - done > capacity == piece else done
            count = min(rows - start, piece)
            if arena and count < rows:
                values = self._values(sources, start, count, blobs).native
            arguments = (
                sources,
                values,
                priorities,
                start,
                count,
                start - done,
                stream,
                restored,
                at,
            )
            try:
                if receipt and start + count < rows:
                    return self._repeat((*arguments, 0, 0, *receipt), timeout)
                if limit:
                    passed = start - done + count
                    ticket = self._append_within(limit, arguments, receipt, passed, timeout)
                else:
                    unbounded = *arguments, _NO_BOUND, 0, *receipt
                    ticket = self.commit(self.native.append, unbounded, timeout)
            except Outgrown:
                continue
            ticket -= start - done
            first = first if done else ticket
            start += count
            if slots:
                core.fill_slots(slots + WORD * done, ticket, start - done, capacity)
            done, at = start, ANY_SLOT
            if arena:
                trimming.trim(self, arena.budget)
        return first

    def _place(self, ranking: Ranking, batch: Batch, slots: int, at: int) -> int:
        if at != ANY_SLOT:
            raise Conflict("a ranked ring chooses its rows' slots")
        writer = self._ranked_writer = self._ranked_writer or RankedWriter(ranking)
        placed = writer.write(self, batch)
        if slots:
            packed.integers_at(slots, batch.rows)[:] = placed
        return 0

    def _values(self, sources: list[int], start: int, count: int, blobs: Blobs) -> Values:
        return Values(blobs.form_of(self.require_schema()), sources, count, 1, start)

    def _cut(
        self, sources: list[int], rows: int, blobs: Blobs, is_whole: bool, must_fit: bool
    ) -> tuple[int, object]:
        """The most rows of an append for one operation; and its values, if that is all of them."""
        assert self.arena
        piece = self.piece_rows
        if rows <= piece:
            values = self._values(sources, 0, rows, blobs)
            if must_fit:
                self.arena.check_fits(values.size)
            if is_whole or values.size <= schemas.PIECE_BYTES:
                return piece, values.native
        piece = piece if is_whole else self._piece_of_text(sources, rows, piece)
        if must_fit:
            first = max(0, rows - piece) if piece == self._capacity else 0
            self._check_fits(sources, range(first, rows, piece), blobs)
        return piece, self._values(sources, 0, rows, blobs).native if rows <= piece else None

    def _piece_of_text(self, sources: list[int], rows: int, piece: int) -> int:
        size = text_bytes(self.require_schema(), sources, rows)
        return min(piece, rows * schemas.PIECE_BYTES // size + 1) if size else piece

    def _check_fits(self, sources: list[int], starts: range, blobs: Blobs) -> None:
        """G5: a write of several pieces is refused before the first."""
        if self.arena and self.settings.heap_size:
            counts = ((start, min(starts.step, starts.stop - start)) for start in starts)
            self.arena.check_fits(sum(self._values(sources, *c, blobs).size for c in counts))

    def _repeat(self, arguments: tuple[Any, ...], timeout: float | None) -> int:
        """G1: a bound of 0 admits no rows, so this succeeds only for a batch that is in already."""
        with contextlib.suppress(Limited):
            return self.commit(self.native.append, arguments, timeout)
        raise too_large_to_send()

    def restore(
        self, sources: list[int], rows: int, streams: int, priorities: int, blobs: Blobs
    ) -> None:
        timeout = clock.DEFAULT_TIMEOUT
        self.append(sources, rows, 0, timeout, priorities=priorities, blobs=blobs, restored=streams)

    def _append_within(
        self,
        limit: Limit,
        arguments: tuple[Any, ...],
        receipt: tuple[int, ...],
        rows: int,
        timeout: float | None,
    ) -> int:
        self.check_writable()
        deadline, full_at = Deadline(timeout), None

        def attempt(*bound: int) -> int:
            return self._write((*arguments, *bound, *receipt), self.native.append, deadline.left())

        while True:
            try:
                operation, *bound = self._wait_for_room(limit, rows, full_at, deadline)
            except (NoRoom, ShutDown):
                if receipt:  # a batch that is in already needs no room
                    with contextlib.suppress(Limited):
                        return attempt(0, 0)
                raise
            try:
                return attempt(*bound)
            except ArenaFull:
                full_at = operation
            except Limited:
                continue

    def _write(
        self, arguments: tuple[Any, ...], attempt: Callable[..., Reply], timeout: float | None
    ) -> int:
        """`commit`, but a queue's arena counts as full only once it has been swept."""
        try:
            return self.commit(attempt, arguments, timeout)
        except ArenaFull:
            assert self.arena
            trimming.trim(self, self.arena.budget, coming=self.arena.budget)
        return self.commit(attempt, arguments, timeout)

    def _wait_for_room(
        self, limit: Limit, rows: int, full_at: int | None, deadline: Deadline
    ) -> tuple[int, int, int]:
        """Returns the last operation, a bound that admits the rows, and the count of restarts that
        it holds for. `full_at` is an operation after which the arena had no room."""
        lanes, deadlock = self.transitions(1), DeadlockDetector(self)
        with WaitMarker(self.folder) as marker:
            while not (state := self.state()).shut_down:
                bound = admission.bound_for_write(limit, state, rows, lanes)
                is_allowed = state.inserted + rows <= bound
                if is_allowed and state.operation != full_at:
                    return state.operation, bound, state.restarts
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

    def reserve_values(self, size: int) -> None:
        self.check_writable()
        if self.schema and self.arena and size:
            # Blocks are used whole, and the first only from the head on.
            size = min(size, self.arena.budget)
            self.grow_file(core.ARENA_FILE, size + size // 64 + 2 * core.BLOCK_UNIT)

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
            operation = self.commit(self.native.settle, (), timeout)
            self.use_files(durability.persist, self.segment.path, self.native, operation)

    @staticmethod
    def _persist_at(path: Path) -> None:
        with contextlib.closing(LocalRing(Segment(path))) as ring:
            ring.segment.folder.call_when_last(None)
            ring.persist()

    def claim(self, count: int, bound: int, restarts: int) -> None:
        self.commit(self.native.claim, (count, bound, restarts), None)

    def use(self, tickets: Integers, restarts: int) -> None:
        if not (self.schema and self.limit and self.limit.queue_size):
            raise ValueError("only the rows of a queue can be claimed")
        arguments = tickets.ctypes.data, tickets.size, self.limit.uses, restarts
        self.commit(self.native.use, arguments, None)

    def changes(self, columns: list[int]) -> Changes:
        state = self.state()  # first, as an edit is noted before its commit
        edited = max(map(self.native.edited, columns), default=0) if self.schema else 0
        return Changes(state, edited, self.native.awaited())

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
        if arena := self.arena:
            trimming.catch_up(self, arena.budget, timeout)
            piece = self._piece_of_text(sources, rows, piece)
            if rows > piece:
                self._check_fits(sources, range(0, rows, piece), blobs)
        since = _ANY_EDIT if since is None else since
        for start in range(0, rows, piece):
            count = min(rows - start, piece)
            values = self._values(sources, start, count, blobs) if arena else None
            if arena and values:
                arena.check_fits(values.size)
            edit = sources, values and values.native, start, count, tickets, since
            try:
                if skipped := self._write(edit, self.native.edit, timeout):
                    gone = start + skipped
            except ArenaFull:
                raise ValueError(
                    "this edit's values do not fit the queue's heap_size, beside the rows that are "
                    "still to be taken; take some first, or use a larger heap_size"
                ) from None
            if arena and values and values.columns:
                trimming.trim(self, arena.budget)
                trimming.sweep(self, values.size)
        return gone

    def try_assign(
        self,
        sources: list[int],
        slots: bytes,
        generations: bytes | None = None,
        updated: int = 0,
        since: int | None = None,
    ) -> bool:
        """The fast path of an edit, as in `Core.assign`. False if it has changed nothing."""
        count = len(slots) // WORD
        if self._ranking or self.arena or self.readonly or not 0 < count <= self.piece_rows:
            return False
        arguments = sources, slots, generations, updated, _ANY_EDIT if since is None else since
        try:
            self.commit(self.native.assign, arguments, None)
        except (Conflict, DeadSlot, Outgrown):
            return False
        return True

    def size_from_slot_0(self) -> int:
        """The number of rows, if their slots count from 0 with no gap; or else 0."""
        floor, cursor = self.native.state()[1:3]
        size, capacity = cursor - floor, self._capacity
        return size if capacity and (size == capacity or not floor % capacity) else 0

    def restart(
        self, *, ticket: int = 0, written: int | None = None, inserted: int = 0, taken: int = 0
    ) -> None:
        arguments = ticket, -1 if written is None else written, inserted, taken
        self.commit(self.native.restart, arguments, None)

    def shutdown(self) -> None:
        try:
            self.commit(self.native.shutdown, (), None)
        except ShutDown:
            return

    def reopen(self) -> None:
        """Undoes the last run's shutdown, if there was one."""
        is_reopened = self.segment.folder.run_alone(
            lambda: bool(self.state().shut_down), lambda: self.commit(self.native.reopen, (), None)
        )
        if not is_reopened:
            raise ShutDown(
                "the buffer has been shut down, and a handle of that run is still open; close it "
                "or end its process (trl-shared info lists them), and then resume"
            )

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
        done, deadline, pile = 0, None, self.arena and blobs.new_pile(self.native)
        while True:
            before = done
            outcome, done = self.native.read(
                indices, count, parts, targets, streams, generations, done, pile, blobs.encoded
            )
            if outcome != core.DONE:
                raise self.error(outcome)
            if done == count:
                return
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
        f"the queue's heap_size had no room within {deadline.timeout} s, as samplers are behind. "
        "If they wait too, use a larger heap_size"
    )
