"""What the layers above may ask of rows that are local, remote or sharded.

Rows are passed as one address per column, of memory that holds them contiguously, or 0 to leave a
column out. Slots, cells, tickets, generations and stream ids are passed by address too, as 64-bit
integers, and priorities as 32-bit floats. blobs.py explains the columns that are in an arena.

The number of addresses says which version of the schema a call is for. A write for an earlier one
is still right, and gives its rows zeros in the other columns. A read raises `Outgrown`.
"""

import errno
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trl_shared._native import core
from trl_shared.ring.blobs import NO_BLOBS, Blobs
from trl_shared.ring.limits import NO_LIMIT, Limit, Ranking
from trl_shared.ring.sampler_index import EpisodeColumns, Integers, SamplerIndex
from trl_shared.ring.schema import Schema, Settings
from trl_shared.ring.streams import Streams, stream_id

ANY_SLOT = -1
BUFFER, PARAMETERS = "buffer", "parameter set"  # what a ring is for


class State(NamedTuple):
    """One ring after one operation. The order of the fields is part of the wire format."""

    operation: int  # how many have been committed
    floor: int  # the oldest live ticket
    cursor: int  # the next ticket
    written: int
    restarts: int
    shut_down: int
    inserted: int  # rows appended since the last restart
    taken: int  # transitions claimed since then, under a limit

    @property
    def head(self) -> int:
        """In a queue, the ticket of the first row that is not used up."""
        return max(self.floor, self.cursor - max(0, self.inserted - self.taken))


class Changes(NamedTuple):
    """What an index of some columns follows, besides the state."""

    state: State
    edited: int  # at least the operation that last edited one of them
    awaited: int  # the count taken that a writer waits for, or 0


class Counts(NamedTuple):
    """What can be summed over the `State`s of several rings."""

    operations: int
    dropped: int  # grows whenever rows leave
    size: int  # live rows
    written: int
    restarts: int
    shut_down: int  # how many rings are
    inserted: int
    taken: int

    @classmethod
    def of(cls, state: State) -> "Counts":
        return cls(state.operation, state.floor, state.cursor - state.floor, *state[3:])

    @property
    def waiting(self) -> int:
        """In a queue, the rows from its head on."""
        return max(0, self.inserted - self.taken)  # a load sets `taken` first


class Memory(NamedTuple):
    """In bytes."""

    files: int
    values: int  # in the arena, from its tail to its head
    room: int  # for those: `heap_size`, or else what the arena has taken


class Store(ABC):
    """One ring, or several as shards. Every implementation honours every method."""

    kind = BUFFER
    settings: Settings
    readonly: bool
    id: str  # the same through every handle
    name: str | None
    defaults: dict[str, Any]  # the creator's keywords, for whoever attaches
    transport: str
    is_local = False  # one ring, in memory that this process maps
    is_persistent = False
    is_unlimited = False  # a cache of `limit == NO_LIMIT`, False until that is known
    folder: Path | None = None  # if local
    columns: Path | None = None  # the folder of the first write's columns, if local
    column_files: Sequence[Path] = ()  # if local

    _is_announced = False

    @property
    @abstractmethod
    def rings(self) -> Sequence["Ring"]: ...

    @abstractmethod
    def close(self) -> None: ...

    @property
    @abstractmethod
    def closed(self) -> bool: ...

    @property
    def is_creator(self) -> bool:
        return False

    @abstractmethod
    def damaged(self, what: str) -> Exception: ...

    def check_writable(self) -> None:
        if self.readonly:
            raise PermissionError(
                errno.EACCES, "this handle is read-only; attach without readonly=True to write"
            )

    # The limit and the schema

    @property
    @abstractmethod
    def limit(self) -> Limit | None:
        """None until some process has set one, or has written."""

    @property
    def is_queue(self) -> bool:
        return not self.is_unlimited and bool((self.limit or NO_LIMIT).queue_size)

    @property
    def is_ranked(self) -> bool:
        return (self.limit or NO_LIMIT).ranking is not None

    def laps(self, generations: Any) -> Any:
        """How often the ring had wrapped. A ranked ring's generations count replacements too."""
        return generations % core.REPLACEMENT if self.is_ranked else generations

    @abstractmethod
    def offer_limit(self, limit: Limit) -> None:
        """Sets the limit, unless there is one."""

    def require_limit(self, limit: Limit) -> None:
        if self.limit is None:
            self.check_writable()
            self.offer_limit(limit)
        if self.limit != limit:
            raise ValueError(
                f"this buffer has {self.limit}, not {limit}. The limit applies to all processes, "
                "and is fixed by the first write at the latest; pass the same settings, use "
                "trl_shared.attach(name), or make a new buffer"
            )
        self.require_ranking(limit.ranking)

    def require_ranking(self, ranking: Ranking | None) -> None:
        """With None, any will do."""
        if ranking and (found := (self.limit or NO_LIMIT).ranking) != ranking:
            raise ValueError(
                f"this buffer has {found or 'a round-robin writer'}, not {ranking}. That applies "
                "to all processes, and is fixed by the first write at the latest; pass the same "
                "writer or none, or make a new buffer"
            )

    @property
    @abstractmethod
    def schema(self) -> Schema | None:
        """None until some process has written. Late columns may have come since `refresh`."""

    @abstractmethod
    def refresh(self) -> None:
        """Brings the schema up to date."""

    def schema_for(self, columns: int) -> Schema:
        """The version that has so many."""
        if (schema := self.schema) and len(schema.columns) == columns:
            return schema
        if not schema or len(schema.columns) < columns:
            self.refresh()
        return self.require_schema().as_of(columns)

    def require_schema(self) -> Schema:
        """For when the store is known to hold rows."""
        if (schema := self.schema) is None:
            raise self.damaged("its schema is missing")
        return schema

    @abstractmethod
    def define(self, schema: Schema, first_rows: int = 0) -> Schema:
        """Returns the store's schema: this one, unless another was defined first."""

    @abstractmethod
    def grow(self, schema: Schema, spare: int = 0) -> None:
        """Adds late columns for what only `schema` holds, as `growth.merged` does.

        It refuses unless `spare` more bytes would fit too, for the write that needs them (G5).
        """

    # Counts

    @abstractmethod
    def counts(self, cached: bool = False) -> Counts:
        """With `cached` they may be out of date, where that saves a round trip."""

    def size(self) -> int:
        return self.counts().size

    def transitions(self, rows: int) -> int:
        return rows and rows * self.require_schema().lane_count

    @abstractmethod
    def live_by_ring(self) -> list[list[range]]:
        """The slots that hold rows, in order. Only evictions, loads and shards leave gaps."""

    def live(self) -> list[range]:
        return list(itertools.chain(*self.live_by_ring()))

    @abstractmethod
    def cursors(self) -> tuple[int | None, int]:
        """The slots of the newest row, if any, and of the next, where this handle appends."""

    @abstractmethod
    def memory(self) -> Memory: ...

    def usage(self) -> tuple[int, int, int, int, int]:
        """The rows held and written, the samples and their transitions, and the files' bytes."""
        if self.schema:
            self.refresh()  # a late column may have brought an arena
        counts, calls = self.counts(), self.count(core.SAMPLE_CALLS)
        return (
            counts.size,
            counts.written,
            calls,
            self.count(core.SAMPLED_ROWS),
            self.memory().files,
        )

    def has_evicted(self) -> bool:
        """Whether `heap_size` has cost any rows. It asks a server only if some are missing."""
        for ring in self.rings:
            counts = ring.counts(cached=True)
            is_short = (
                counts.size < counts.inserted and counts.size < ring.require_schema().capacity
            )
            if is_short and not ring.is_queue and ring.count(core.EVICTED):
                return True
        return False

    @abstractmethod
    def count(self, counter: int, amount: int = 0) -> int:
        """Adds to one of the counters that all processes share, and returns it."""

    def count_sample(self, transitions: int, calls: int = 1) -> None:
        self.count(core.SAMPLE_CALLS, calls)
        self.count(core.SAMPLED_ROWS, transitions)

    def new_seed(self) -> int:
        """Seeds are counted apart from streams, so that others' writes do not change them."""
        return self.count(core.SEEDS, 1)

    # Writes

    @abstractmethod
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
    ) -> int:
        """Appends rows, and writes each one's slot to the address `slots`.

        Returns the first row's ticket in its ring. For a pipelined write, it and the slots are -1.
        A ranked ring returns 0, and gives -1 for the rows that it does not keep.

        Args:
            at: raise `Conflict` unless the cursor is at this slot.
            priorities: the address of a checked float per transition, if not the running maximum.
        """

    @abstractmethod
    def flush(self, timeout: float | None = None) -> None:
        """Returns once every append so far is in the ring."""

    @abstractmethod
    def persist(self, timeout: float | None = None) -> None:
        """For a ring on a disk: returns once what it holds would outlast a power cut."""

    @abstractmethod
    def edit_version(self) -> Any:
        """For `edit`'s `since`."""

    @abstractmethod
    def edit(
        self,
        sources: list[int],
        rows: int,
        tickets: int,
        since: Any = None,
        timeout: float | None = None,
        blobs: Blobs = NO_BLOBS,
    ) -> int:
        """Overwrites columns of the rows whose ascending tickets are at the address `tickets`.

        Args:
            since: raise `Conflict` if any of the rows was edited after this `edit_version()`.

        Returns:
            How many of the rows have left the store, and so do not hold the edit. In one ring,
            they are the first.
        """

    @abstractmethod
    def empty(self, written: int | None = None) -> None:
        """Drops every row, and perhaps sets the count of rows written."""

    @abstractmethod
    def shutdown(self) -> None: ...

    # Reads

    @abstractmethod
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
        """Copies rows to `targets` atomically, and their generations to the address `generations`.

        Args:
            indices: the address of `count` slots.
            parts: treat each row as this many equal parts; an index is `slot * parts + part`.
            streams: the address for the stream ids of whole rows, if they are wanted.
        """

    @abstractmethod
    def new_index(self, prioritized: bool, episodes: EpisodeColumns | None) -> SamplerIndex: ...

    @abstractmethod
    def await_rows(self, count: int, seen: int | None, seconds: float) -> tuple[bool, Counts]:
        """Whether the limit allows a batch of `count`, and counts from no later than that answer.

        It sleeps for at most `seconds` if none is allowed, or the operations are still `seen`.
        """

    # Priorities

    @abstractmethod
    def update_priorities(self, cells: int, generations: int, priorities: int, count: int) -> None:
        """Drops, and counts, the updates of rows that have gone. The priorities are checked.

        With 0 for `generations` it updates the rows there now, and an empty cell is an error.
        """

    @abstractmethod
    def running_maximum(self, at_least: float = 0.0) -> float:
        """Raises the largest priority so far to `at_least`, and returns it."""

    def has_priorities(self) -> bool:
        """Whether some process draws by priority. Writers need no sampler to know."""
        return self._has_announced_sampler() and not self.is_queue

    def has_groups(self) -> bool:
        """Whether some process takes a queue's rows out of order."""
        return self.is_queue and self._has_announced_sampler()

    def _has_announced_sampler(self) -> bool:
        """One counter serves both, as a queue has no priorities."""
        self._is_announced = self._is_announced or self.count(core.PRIORITIZED) > 0
        return self._is_announced


class Ring(Store):
    """A store whose rows have one order, that of their tickets."""

    @property
    def rings(self) -> Sequence["Ring"]:
        return [self]

    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def claim(self, count: int, bound: int, restarts: int) -> None:
        """Counts transitions as taken. Raises `Limited` if `taken` would pass `bound`."""

    @abstractmethod
    def use(self, tickets: Integers, restarts: int) -> None:
        """Claims rows of a queue, by ascending tickets. Raises `Limited` if one is used up."""

    @abstractmethod
    def changes(self, columns: list[int]) -> Changes: ...

    @abstractmethod
    def restart(
        self, *, ticket: int = 0, written: int | None = None, inserted: int = 0, taken: int = 0
    ) -> None:
        """Drops every row and goes on from the next lap, or from `ticket` if that is later."""

    @abstractmethod
    def restore(
        self, sources: list[int], rows: int, streams: int, priorities: int, blobs: Blobs
    ) -> None:
        """Appends rows that bring their stream ids, whatever the rate limit."""

    @abstractmethod
    def reserve_values(self, size: int) -> None:
        """Makes sure that an emptied arena has memory for about so many bytes."""

    @abstractmethod
    def read_priorities(self, cells: int, count: int, priorities: int) -> None:
        """A row that a queue has given out, and keeps, gives the negative of its count of uses."""

    def counts(self, cached: bool = False) -> Counts:
        return Counts.of(self.state())

    def live_by_ring(self) -> list[list[range]]:
        state = self.state()
        size = state.cursor - state.floor
        capacity = self.require_schema().capacity if size and state.floor else size
        if size == capacity:
            return [[range(size)]]
        start, end = state.floor % capacity, (state.cursor - 1) % capacity + 1
        return [[range(start, end)] if start < end else [range(end), range(start, capacity)]]

    def cursors(self) -> tuple[int | None, int]:
        if not (state := self.state()).cursor:
            return None, 0
        capacity = self.require_schema().capacity
        newest = (state.cursor - 1) % capacity if state.cursor > state.floor else None
        return newest, state.cursor % capacity

    def new_stream(self) -> int:
        return stream_id(self.count(core.STREAMS, 1), not self.is_local)

    def edit_version(self) -> Any:
        return self.state().operation

    def empty(self, written: int | None = None) -> None:
        self.restart(written=written)
