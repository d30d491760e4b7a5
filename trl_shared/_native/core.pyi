from collections.abc import Callable
from typing import Any, Final

# Outcomes. A failed system call raises OSError instead.
DONE: Final[int]
BLOCKED: Final[int]
CONTENDED: Final[int]
NEEDS_ROOM: Final[int]
UNBOUND: Final[int]
OUTGROWN: Final[int]
CONFLICT: Final[int]
LIMITED: Final[int]
NOTHING: Final[int]
RECEIPT_EXPIRED: Final[int]
STALE: Final[int]
SHUT_DOWN: Final[int]
DEAD_SLOT: Final[int]
OUTDATED: Final[int]
DAMAGED: Final[int]

# Counters.
STREAMS: Final[int]
SEEDS: Final[int]
SAMPLE_CALLS: Final[int]
SAMPLED_ROWS: Final[int]
SAMPLE_WAITS: Final[int]
SAMPLE_POLLS: Final[int]
PRIORITIZED: Final[int]
STALE_UPDATES: Final[int]
SHARD_WRITERS: Final[int]
REMOTE_WRITERS: Final[int]
EVICTED: Final[int]

RECEIPTS: Final[int]
RECEIPT_BYTES: Final[int]
SEQUENCE_BITS: Final[int]
MAX_LATE: Final[int]
MAX_ENDS: Final[int]
MAX_EPISODE_CELLS: Final[int]
PRIORITY_HEADER_BYTES: Final[int]
FORMAT_VERSION: Final[int]
CONTROL_BYTES: Final[int]

def format(folder: bytes, /) -> int:
    """Writes the header to the control file in `folder`, which has zeros or format 2."""

def file_system(path: bytes, /) -> int:
    """The magic number that statfs gives for `path`, or 0."""

def lock_first_byte(fd: int, /) -> None:
    """Takes a shared lock that is independent of `flock`, and lasts as long as the descriptor."""

def is_first_byte_locked(fd: int, /) -> bool:
    """Whether another descriptor has that lock."""

def memory_file(name: str, /) -> int:
    """`os.memfd_create`, which conda's builds of Python lack."""

def prefer_huge_pages(fd: int, offset: int, length: int, /) -> None:
    """Tries to back a part of a file in memory with huge pages; `offset` is aligned to them."""

def count_threads_with(function: Callable[[], int], /) -> None:
    """Each large read then asks it how many threads to use."""

def fill_slots(address: int, ticket: int, count: int, capacity: int, /) -> None:
    """Writes the slots of `count` tickets from `ticket` on, as 64-bit integers."""

def add_to(address: int, amount: int, /) -> int:
    """Adds to a signed 64-bit integer atomically, and returns the sum."""

def raise_to(address: int, value: int, /) -> None:
    """Makes a 64-bit word at least `value`, atomically."""

def find_bad_priority(priorities: int, count: int, /) -> int:
    """The position of the first of `count` floats that is negative or not finite, or -1."""

def packed_size(sizes: list[int], /) -> int: ...
def pack(data: Any, addresses: list[int], sizes: list[int], outward: bool, /) -> list[int]:
    """Copies pieces into or out of `data`, but none at address 0. Returns their places in it."""

def view(address: int, size: int, /) -> memoryview:
    """That memory itself, for as long as its owner keeps it."""

def match_batch(
    kinds: tuple[Any, type, type, str, Any],
    plan: Any,
    columns: int,
    data: Any,
    batched: bool,
    ignored: str | None,
    /,
) -> tuple[list[Any], list[int], int] | None:
    """If `data` is just what `plan` describes: its tensors, their addresses, and its rows.

    Args:
        kinds: DLPack's exchange capsule; the tensor type; a type that wraps a dict, and the
            attribute that holds it; a function that may turn another value into a tensor of
            the dtype that it is given.
        plan: nested dicts whose leaves are (column, dtype, shape of a row, *vetoes). A veto
            takes the tensor, and must return False. A column that is left out gets None and 0.
        ignored: a key that the outermost dict may have besides the plan's.
    """

class Core:
    """One process's mappings of a ring, held until the object dies. Call `open` first.

    Writes never wait; they return (outcome, value, detail), as `Reply` in ring.h explains.
    `sources` and `targets` hold an address per column of some version of the schema, 0 for none.
    `streams` is the address of the rows' stream ids, or 0. A write takes `rows` rows of them, from
    row `start` on. `lease` is the address of a `Lease`, or 0.
    """

    def open(self, folder: bytes, /) -> int: ...
    def bind(
        self,
        columns: bytes,
        capacity: int,
        lanes: int,
        log_length: int,
        max_journal: int,
        widths: list[int],
        /,
    ) -> int: ...
    def bind_late(self, columns: bytes, first: int, sizes: list[tuple[int, int]], /) -> int:
        """Maps the late columns after the first `first`: each a width, and what it widens or -1."""

    def late(self) -> int:
        """How many late columns some process has mapped."""

    def append(
        self,
        sources: list[int],
        lease: int,
        priorities: int,
        start: int,
        rows: int,
        dropped: int,
        stream: int,
        streams: int,
        slot: int,
        bound: int,
        restarts: int,
        writer: int = 0,
        sequence: int = 0,
        /,
    ) -> tuple[int, int, int]: ...
    def edit(
        self, sources: list[int], lease: int, start: int, rows: int, tickets: int, since: int, /
    ) -> tuple[int, int, int]: ...
    def restart(
        self, ticket: int, written: int, inserted: int, taken: int, /
    ) -> tuple[int, int, int]: ...
    def claim(self, count: int, bound: int, restarts: int, /) -> tuple[int, int, int]: ...
    def shutdown(self) -> tuple[int, int, int]: ...
    def reopen(self) -> tuple[int, int, int]: ...
    def evict(self, floor: int, is_queue: bool, /) -> tuple[int, int, int]: ...
    def settle(self) -> tuple[int, int, int]: ...
    def seal(self, at_least: int, /) -> int:
        """Raises the seal, and returns it."""

    def recover_from_reboot(self) -> None: ...
    def read(
        self,
        indices: int,
        count: int,
        parts: int,
        targets: list[int],
        streams: int,
        generations: int,
        done: int,
        /,
    ) -> tuple[int, int]:
        """Reads from index number `done` on, and returns (outcome, the new `done`)."""

    def draw(
        self, tools: tuple[Any, ...], template: tuple[Any, int], count: int, generator: Any, /
    ) -> Any:
        """`count` uniform rows in a new batch like a model, counted as a sample; or None if there
        are no rows, the live slots do not start at 0, or anything else gets in the way.

        Args:
            tools: functions that give a tensor's address, fill it with integers below a
                bound, and make an object of a type; the attribute in which those hold a dict.
            template: the model, and its schema's number of columns. The model is nested dicts
                and such objects, whose leaves are (column, what makes its tensor). Two more
                columns are the slots and the generations.
        """

    def state(self) -> tuple[int, int, int, int, int, int, int, int]:
        """The fields of `ring.interface.State`, all of one moment."""

    def size(self) -> int: ...
    def count(self, counter: int, amount: int, /) -> int:
        """Adds to a counter, and returns its new value."""

    def count_sample(self, rows: int, calls: int = 1, /) -> None: ...
    def journal_grew(self, journal: int, size: int, /) -> None: ...
    def await_finish(self, word: int, seconds: float, /) -> None: ...
    def await_goal(self, number: int, taken: bool, count: int, seconds: float, /) -> None:
        """Sleeps until the state's `taken`, or else its `inserted`, reaches `count`."""

    def new_index(
        self, prioritized: bool, marks: tuple[int, int, int, int, tuple[int, ...]] | None, /
    ) -> object:
        """An index for this ring alone, and one thread at a time. index.h explains it."""

    def sample(
        self,
        index: object,
        rule: tuple[int, int, int, bool, float, float, float, bool],
        count: int,
        seed: int,
        min_weight: float,
        targets: list[int],
        cells: int,
        generations: int,
        weights: int,
        doubles: bool,
        lengths: int,
        /,
    ) -> tuple[int, float, float]:
        """Returns (outcome, mass, least weight). With a `count` of 0, only catches up."""

    def update_priorities(
        self, cells: int, generations: int, priorities: int, count: int, /
    ) -> int: ...
    def read_priorities(self, cells: int, count: int, priorities: int, /) -> int: ...
    def running_maximum(self, at_least: float, /) -> float: ...
