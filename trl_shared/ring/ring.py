"""One process's handle on a ring. The extension makes each attempt; the waiting is done here.

Rows come and go as one address per column, of memory that holds them side by side, or 0 to
leave a column out. One more address may follow, for the rows' 64-bit stream ids.
"""

import errno
import math
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, cast

from trl_shared._native import core
from trl_shared.ring import files
from trl_shared.ring.deadline import Deadline
from trl_shared.ring.errors import Conflict, DeadSlot, ShutDown, edits_outrun
from trl_shared.ring.schema import Schema, Settings
from trl_shared.shm.forks import renew_after_fork
from trl_shared.shm.records import damaged
from trl_shared.shm.segment import Segment

# Seconds before a call with no timeout gives up on a wait that should take a moment (G4).
PATIENCE = 20.0

_ANY_SLOT = -1
_ANY_EDIT = (1 << 64) - 1

_Reply = tuple[int, int, int]


class State(NamedTuple):
    operation: int  # how many have been committed
    floor: int
    cursor: int
    written: int
    restarts: int
    shut_down: int


class _Closed:
    def __getattr__(self, name: str) -> NoReturn:
        raise ValueError("this handle on the buffer is closed; attach or unpickle another")


class Ring:
    def __init__(self, segment: Segment, readonly: bool = False) -> None:
        self.segment = segment
        self.readonly = readonly
        self.settings = files.read_settings(segment)
        self._creator = os.getpid() if segment.is_new else None
        self.columns: Path | None = None
        self._schema: Schema | None = None
        self._capacity = self._piece_rows = self._lanes = 0
        self._stream = 0
        self._core = core.Core()
        if self._core.open(os.fsencode(segment.path)) != core.DONE:
            raise damaged(segment.path, "the control file, or another C library made it")
        renew_after_fork(self)

    @classmethod
    def open(
        cls,
        settings: Settings,
        name: str | None = None,
        parent: str | os.PathLike[str] | None = None,
        defaults: dict[str, Any] | None = None,
    ) -> "Ring":
        """Opens the ring of that name or makes one. `defaults` are kept for whoever attaches."""
        furnish = partial(files.furnish, settings, defaults or {})
        if name is None:
            return cls(Segment.create(furnish, parent))
        ring = cls(Segment.find_or_create(name, furnish))
        if ring.settings != settings:
            ring.close()
            raise ValueError(
                f"the buffer named {name!r} has {ring.settings}, not {settings}; pass the same "
                "settings, use trl_shared.attach(name), or trl_shared.unlink(name) to start anew"
            )
        return ring

    def close(self) -> None:
        # A call in another thread keeps its own reference, and so its mappings.
        self._core = cast(core.Core, _Closed())
        self.segment.close()

    @property
    def is_creator(self) -> bool:
        return self._creator == os.getpid()

    @property
    def closed(self) -> bool:
        return isinstance(self._core, _Closed)

    def __reduce__(self) -> tuple[type["Ring"], tuple[Segment, bool]]:
        self.state()  # refuses a closed handle
        return Ring, (self.segment, self.readonly)

    def _after_fork(self) -> None:
        self.end_stream()

    # The schema

    @property
    def schema(self) -> Schema | None:
        """None until some process has written."""
        if self._schema is None:
            has_rows = self.state().cursor > 0  # first, as rows come only after a schema
            if found := files.read_schema(self.segment.path, self.settings):
                schema, columns = found
                arguments = schema.capacity, schema.max_journal, schema.widths
                if self._core.bind(os.fsencode(columns), *arguments) != core.DONE:
                    raise damaged(columns, "a column is missing or cut short")
                self._capacity, self._piece_rows = schema.capacity, schema.piece_rows()
                self._lanes, self.columns = math.prod(schema.lanes), columns
                self._schema = schema  # last, as other threads go by it
            elif has_rows:
                raise damaged(self.segment.path, "it has rows but no schema")
        return self._schema

    def require_schema(self) -> Schema:
        """For when the ring is known to hold rows."""
        if (schema := self.schema) is None:
            raise damaged(self.segment.path, "its schema is missing")
        return schema

    def define(self, schema: Schema, first_rows: int = 0) -> Schema:
        """Returns the ring's schema: this one, unless another was defined first."""
        if self.readonly:
            raise _read_only()
        if self.state().shut_down:
            raise ShutDown()
        if self.schema is None:
            files.publish_schema(self.segment.path, schema, first_rows)
        return self.require_schema()

    # Counts

    def state(self) -> State:
        return State._make(self._core.state())

    def size(self) -> int:
        """The number of live rows. They fill the slots from 0 up."""
        return self._core.size()

    def transitions(self, rows: int) -> int:
        if rows and not self._lanes:
            self.require_schema()
        return rows * self._lanes

    def new_streams(self, count: int = 1) -> int:
        """The last of `count` stream ids that no process has had from this ring before."""
        return self._core.count(core.STREAMS, count)

    def new_seed(self) -> int:
        """Counted apart from streams, so that when others write does not change a run's seeds."""
        return self._core.count(core.SEEDS, 1)

    def end_stream(self) -> None:
        """The next rows that this handle appends get a new stream id."""
        self._stream = 0

    def count_samples(self, calls: int, rows: int) -> tuple[int, int]:
        """Adds to the totals of all processes, and returns them."""
        count = self._core.count
        return count(core.SAMPLE_CALLS, calls), count(core.SAMPLED_ROWS, rows)

    # Writes

    def append(
        self,
        sources: list[int],
        rows: int,
        slots: int = 0,
        timeout: float | None = None,
        at: int = _ANY_SLOT,
        dropped: int = 0,
    ) -> None:
        """Appends rows, and writes each one's slot to the address `slots`.

        Args:
            at: raise `Conflict` unless the cursor is at this slot.
            dropped: tickets to pass over first. Nobody may read until later rows fill the ring.
        """
        if not self._stream:
            self._stream = self.new_streams()
        capacity = self._capacity
        # Of a batch longer than the ring only the last rows need copying, if they go in at once.
        start = rows - capacity if rows > capacity == self._piece_rows else 0
        done = 0
        while done < rows:
            count = min(rows - start, self._piece_rows)
            arguments = sources, start, count, dropped + start - done, self._stream, at
            ticket = self._commit(self._core.append, arguments, timeout) - (start - done)
            start += count
            if slots:
                core.fill_slots(slots + 8 * done, ticket, start - done, capacity)
            done, dropped, at = start, 0, _ANY_SLOT

    def edit(
        self,
        sources: list[int],
        rows: int,
        tickets: int,
        since: int | None = None,
        timeout: float | None = None,
    ) -> int:
        """Overwrites columns of the rows whose ascending tickets are at the address `tickets`.

        Args:
            since: raise `Conflict` if an operation after this one edited any of the rows.

        Returns:
            How many of the first rows have left the ring, and so do not hold the edit.
        """
        gone, since = 0, _ANY_EDIT if since is None else since
        piece = self.require_schema().piece_rows(c for c, address in enumerate(sources) if address)
        for start in range(0, rows, piece):
            arguments = sources, start, min(rows - start, piece), tickets, since
            if skipped := self._commit(self._core.edit, arguments, timeout):
                gone = start + skipped
        return gone

    def restart(self, *, ticket: int = 0, written: int | None = None) -> None:
        """Drops every row and goes on from the next lap, or from the lap of `ticket` if later."""
        self._commit(self._core.restart, (ticket, -1 if written is None else written), None)

    def shutdown(self) -> None:
        try:
            self._commit(self._core.shutdown, (), None)
        except ShutDown:
            return

    def _commit(
        self, attempt: Callable[..., _Reply], arguments: tuple[Any, ...], timeout: float | None
    ) -> int:
        """Repeats an attempt until it commits. One that fails has changed nothing (G5)."""
        if self.readonly:
            raise _read_only()
        deadline = None
        while True:
            outcome, value, journal = attempt(*arguments)
            if outcome == core.DONE:
                return value
            deadline = deadline or Deadline(PATIENCE if timeout is None else timeout)
            if outcome == core.BLOCKED:
                self._wait_for_writer(value, journal, deadline)
            elif outcome == core.OUTRUN:
                if not deadline.nap():
                    raise edits_outrun(deadline.timeout)
            elif outcome == core.NEEDS_ROOM:
                size = files.grow_journal(self.segment.path, journal, value)
                self._core.journal_grew(journal, size)
            elif outcome == core.UNBOUND:
                self.require_schema()
            else:
                raise self._error(outcome)

    def _wait_for_writer(self, operation: int, journal: int, deadline: Deadline) -> None:
        if not (nap := deadline.nap()):
            cause = "is copying to the same slots" if operation else "and others hold every journal"
            raise TimeoutError(
                f"could not write within {deadline.timeout} s: process "
                f"{self._core.holder(journal)} {cause}. If it is paused, resume it or kill it"
            )
        self._core.await_finish(operation, nap)

    # Reads

    def read(
        self, indices: int, count: int, targets: list[int], generations: int = 0, parts: int = 1
    ) -> None:
        """Copies whole rows to `targets`, and their generations to the address `generations`.

        Args:
            indices: the address of `count` 64-bit slots.
            parts: treat each row as this many equal parts; an index is `slot * parts + part`.
        """
        done, deadline = 0, None
        while True:
            before = done
            outcome, done = self._core.read(indices, count, parts, targets, generations, done)
            if outcome != core.DONE:
                raise self._error(outcome)
            if done == count:
                return
            if deadline is None or done > before:
                deadline = Deadline(PATIENCE)
            if not deadline.nap():
                raise TimeoutError(
                    f"for {PATIENCE} s, writers replaced a row faster than it could be read; "
                    "use a larger buffer"
                )

    def wait_until(
        self, ready: Callable[[], bool], deadline: Deadline, cancelled: Callable[[], bool]
    ) -> bool:
        """Sleeps between commits until `ready()`. Returns False if time is up or `cancelled()`."""
        while not cancelled():
            state = self.state()
            if ready():
                return True
            if state.shut_down:
                raise ShutDown()
            if not (nap := deadline.nap()):
                break
            self._core.await_commit(state.operation, nap)
        return False

    def _error(self, outcome: int) -> Exception:
        if outcome == core.SHUT_DOWN:
            return ShutDown()
        if outcome == core.CONFLICT:
            return Conflict("another write came first")
        if outcome == core.DEAD_SLOT:
            return DeadSlot(f"an index names no row; the buffer holds {self.size()} rows")
        return damaged(self.segment.path, "the control file or a journal")


def _read_only() -> PermissionError:
    return PermissionError(
        errno.EACCES, "this handle is read-only; attach without readonly=True to write"
    )
