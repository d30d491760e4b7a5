"""What the layer above needs of a ring, whether it is in shared memory, elsewhere, or several.

Rows come and go as one address per column, of memory that holds them side by side, or 0 to
leave a column out. One more address may follow, for the rows' 64-bit stream ids. Slots, cells,
tickets and generations are at addresses too, as 64-bit integers, and priorities as 32-bit floats.
blobs.py explains the columns that are in a heap.
"""

import errno
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trl_shared._native import core
from trl_shared.ring.deadline import Deadline
from trl_shared.ring.draws import AnyIndex, Marks
from trl_shared.ring.limits import NO_LIMIT, Limit
from trl_shared.ring.schema import Schema, Settings
from trl_shared.ring.state import State
from trl_shared.ring.streams import Streams

ANY_SLOT = -1
BUFFER, PARAMETERS = "buffer", "parameter set"  # what a ring is for


class AnyRing(ABC):
    kind = BUFFER
    settings: Settings
    readonly: bool
    id: str  # the same through every handle
    name: str | None
    defaults: dict[str, Any]  # for whoever attaches
    transport: str
    is_local = False  # one ring, in memory that this process maps
    is_on_disk = False
    is_unlimited = False  # known to be, that is; quicker than `limit`
    columns: Path | None = None  # their folder, if local

    @abstractmethod
    def close(self) -> None: ...

    @property
    @abstractmethod
    def closed(self) -> bool: ...

    @property
    def is_creator(self) -> bool:
        return False

    @property
    def shards(self) -> list["AnyRing"]:
        return [self]

    def joined(self, shards: list["AnyRing"]) -> "AnyRing":
        """A ring like this one, of other shards."""
        return shards[0]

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
    def sample_limit(self) -> Limit:
        """What holds this handle's samples back. A read-only one waits only for `min_size`."""
        limit = self.limit or NO_LIMIT
        return Limit(min_size=limit.min_size) if self.readonly and not limit.queue_size else limit

    @property
    def is_queue(self) -> bool:
        return not self.is_unlimited and bool((self.limit or NO_LIMIT).queue_size)

    @abstractmethod
    def offer_limit(self, limit: Limit) -> None:
        """Makes it the ring's, unless that has one."""

    def require_limit(self, limit: Limit) -> None:
        if self.limit is None:
            self.check_writable()
            self.offer_limit(limit)
        if self.limit != limit:
            raise ValueError(
                f"this buffer has {self.limit}, not {limit}. That binds every process, and is "
                "fixed by the first write at the latest; pass the same settings, use "
                "trl_shared.attach(name), or make a new buffer"
            )

    @property
    @abstractmethod
    def schema(self) -> Schema | None:
        """None until some process has written."""

    def require_schema(self) -> Schema:
        """For when the ring is known to hold rows."""
        if (schema := self.schema) is None:
            raise self.damaged("its schema is missing")
        return schema

    @abstractmethod
    def define(self, schema: Schema, first_rows: int = 0) -> Schema:
        """Returns the ring's schema: this one, unless another was defined first."""

    @abstractmethod
    def damaged(self, what: str) -> Exception: ...

    # Counts

    @abstractmethod
    def state(self) -> State: ...

    def last_state(self) -> State:
        """One that may be out of date, where that saves a round trip."""
        return self.state()

    def moment(self) -> Any:
        """For `edit`'s `since`."""
        return self.state().operation

    def size(self) -> int:
        """The number of live rows."""
        state = self.state()
        return state.cursor - state.floor

    def live(self) -> list[range]:
        """The slots that hold rows, in order. Only evictions, loads and shards leave gaps."""
        state = self.state()
        size = state.cursor - state.floor
        capacity = self.require_schema().capacity if size and state.floor else size
        if size == capacity:
            return [range(size)]
        start, end = state.floor % capacity, (state.cursor - 1) % capacity + 1
        return [range(start, end)] if start < end else [range(end), range(start, capacity)]

    def live_by_shard(self) -> list[list[range]]:
        return [self.live()]

    @abstractmethod
    def heap_use(self) -> tuple[int, int]:
        """The bytes that the heap holds, and its budget."""

    def transitions(self, rows: int) -> int:
        return rows and rows * self.require_schema().lane_count

    @abstractmethod
    def count(self, counter: int, amount: int = 0) -> int:
        """Adds to one of the counters that all processes share, and returns it."""

    def count_sample(self, transitions: int) -> None:
        self.count(core.SAMPLE_CALLS, 1)
        self.count(core.SAMPLED_ROWS, transitions)

    def new_stream(self) -> int:
        return self.count(core.STREAMS, 1)

    def new_seed(self) -> int:
        """Counted apart from streams, so that when others write does not change a run's seeds."""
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
    ) -> int:
        """Appends rows, and writes each one's slot to the address `slots`.

        Returns the first one's ticket in its shard. That and the slots are -1 if the rows are only
        on their way.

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

    def restore(self, sources: list[int], rows: int, priorities: int) -> None:
        """For one shard: appends rows that bring their stream ids, whatever its rate limit."""
        raise NotImplementedError

    @abstractmethod
    def edit(
        self,
        sources: list[int],
        rows: int,
        tickets: int,
        since: Any = None,
        timeout: float | None = None,
    ) -> int:
        """Overwrites columns of the rows whose ascending tickets are at the address `tickets`.

        Args:
            since: raise `Conflict` if any of the rows was edited after this `moment()`.

        Returns:
            How many rows have left the ring, and so do not hold the edit. In one shard, they are
            the first.
        """

    @abstractmethod
    def restart(
        self, *, ticket: int = 0, written: int | None = None, inserted: int = 0, taken: int = 0
    ) -> None:
        """Drops every row and goes on from the next lap, or from `ticket` if that is later."""

    @abstractmethod
    def shutdown(self) -> None: ...

    # Reads

    @abstractmethod
    def read(
        self, indices: int, count: int, targets: list[int], generations: int = 0, parts: int = 1
    ) -> None:
        """Copies whole rows to `targets`, and their generations to the address `generations`.

        Args:
            indices: the address of `count` slots.
            parts: treat each row as this many equal parts; an index is `slot * parts + part`.
        """

    @abstractmethod
    def new_index(self, prioritized: bool, marks: Marks | None) -> AnyIndex: ...

    @abstractmethod
    def allowance(self, count: int) -> int:
        """How many of `count` transitions may be sampled: all or none, but for a queue's last."""

    @abstractmethod
    def claim(self, count: int, bound: int, restarts: int) -> None:
        """Counts transitions as taken. Raises `Limited` if `taken` would pass `bound`."""

    @abstractmethod
    def wait_for_rows(
        self,
        count: int,
        can_draw: Callable[[], bool],
        deadline: Deadline,
        cancelled: Callable[[], bool] | None,
    ) -> bool:
        """Sleeps until `count` are allowed and `can_draw()`. False if time is up or cancelled."""

    # Priorities

    @abstractmethod
    def update_priorities(self, cells: int, generations: int, priorities: int, count: int) -> None:
        """Drops, and counts, the updates of rows that have gone. The priorities are checked.

        With 0 for `generations`, it is for the rows there now, and a cell with none is an error.
        """

    @abstractmethod
    def read_priorities(self, cells: int, count: int, priorities: int) -> None: ...

    @abstractmethod
    def running_maximum(self, at_least: float = 0.0) -> float:
        """Having raised it to `at_least`."""

    def declare_priorities(self) -> None:
        """Tells writers, which need no sampler, that some process draws by priority."""
        self.count(core.PRIORITIZED, 1)

    _has_priorities = False

    def has_priorities(self) -> bool:
        self._has_priorities = self._has_priorities or self.count(core.PRIORITIZED) > 0
        return self._has_priorities
