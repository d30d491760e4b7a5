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
REPEATED: Final[int]
RECEIPT_EXPIRED: Final[int]
FULL: Final[int]
DISPLACED: Final[int]
SHUT_DOWN: Final[int]
DEAD_SLOT: Final[int]
OUTDATED: Final[int]
DAMAGED: Final[int]
FAILED: Final[int]  # only of a task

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

# A codec's flags.
ARRAY: Final[int]
COMPRESSED: Final[int]
SHARED: Final[int]

ARENA_FILE: Final[int]
ARENA_CONTROL_BYTES: Final[int]
BLOCK_UNIT: Final[int]
RECEIPTS: Final[int]
RECEIPT_BYTES: Final[int]
SEQUENCE_BITS: Final[int]
REPLACEMENT: Final[int]
MAX_LATE: Final[int]
MAX_ENDS: Final[int]
MAX_EPISODE_CELLS: Final[int]
PRIORITY_HEADER_BYTES: Final[int]
FORMAT_VERSION: Final[int]
CONTROL_BYTES: Final[int]
FRAME_VERSION: Final[int]
MAX_PAYLOAD: Final[int]
PEER_BYTES: Final[int]
REMEMBERED_PEERS: Final[int]

_Served = tuple[bytes, Core, int, int, int]  # the fields of `Served` in answer.h
_Codec = Any  # a tuple of the fields of `Codec` in values.h
_Column = tuple[int, int, _Codec]  # its width, the column that it widens or -1, and its codec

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

def ragged_measure(
    arrays: tuple[int, int, int, int, int], usual: tuple[int, ...], /
) -> tuple[bytes, int, tuple[int, ...], int] | None:
    """The `Measures` of values.h, its `differing` and `largest`, and the count of elements.

    None if an array is damaged.
    """

def ragged_concatenate(
    arrays: tuple[int, int, int, int, int],
    usual: tuple[int, ...],
    empty: Callable[[tuple[int, ...], Any], Any],
    dtype: Any,
    address_of: Callable[[Any], int],
    adopt: Callable[[int, int, tuple[int, ...], Any], Any] | None,
    /,
) -> tuple[Any, bytes, int, int, int] | None:
    """Joins arrays along the one dimension in which they differ. It needs no room for the shapes.

    Arrays that lie end to end are not copied if `adopt` can make one of their address and bytes.

    Returns:
        The array, the offsets, that dimension, and the least and the most size in it. None if an
        array is damaged, or if more dimensions differ.
    """

def ragged_gather(
    arrays: tuple[int, int, int, int, int],
    measures: bytes,
    data: int,
    size: int,
    arrangement: int,
    padding: int,
    offsets: int,
    /,
) -> None: ...
def fill_slots(address: int, ticket: int, count: int, capacity: int, /) -> None:
    """Writes the slots of `count` tickets from `ticket` on, as 64-bit integers."""

def add_to(address: int, amount: int, /) -> int:
    """Adds to a signed 64-bit integer atomically, and returns the sum."""

def discount(
    rewards: int,
    are_doubles: bool,
    shape: tuple[int, int, int],
    later: int,
    gamma: float,
    firsts: int,
    sums: int,
    /,
) -> None:
    """For rewards of the `shape` (count, steps, width), gives each first step's, and the discounted
    sum of that and so many `later` ones, which are fewer than the steps."""

def find_bad_priority(priorities: int, count: int, /) -> int:
    """The position of the first of `count` floats that is negative or not finite, or -1."""

def packed_size(sizes: list[int], /) -> int: ...
def pack(data: Any, addresses: list[int], sizes: list[int], outward: bool, /) -> list[int]:
    """Copies pieces into or out of `data`, but none at address 0. Returns their places in it."""

def name_rows(fields: tuple[Any, ...], rows: list[Any], /) -> list[dict[Any, Any]] | None:
    """A dict for each row; or None unless all are plain tuples of that length."""

def view(address: int, size: int, /) -> memoryview:
    """That memory itself, for as long as its owner keeps it."""

def finish(task: object, /) -> int:
    """Waits a moment for a task. Returns its outcome, or BLOCKED if it has not ended."""

def exchange(
    fd: int, start: bytes, payload: Any, into: Any, new_bytes: Callable[[int], Any], end: float, /
) -> tuple[int, bytes, Any]:
    """Sends a message of ZeroMQ's protocol, and returns how far it got and the reply's two parts.

    Args:
        payload: the second part, as an array, as `Pieces`, or None.
        into: `Pieces` for the reply's second part, if that has their size. They are then returned.
        new_bytes: makes an array for any other.
        end: when to give up, by `time.monotonic`.
    """

def begin_exchange(fd: int, start: bytes, reply: Any, into: Any, owner: object, /) -> object:
    """A task that sends a message of one part. It is done if the reply fills `reply` and `into`.

    Its outcome is NOTHING if the reply has no payload, and is left for `exchange` to read.
    """

def use_zeromq(functions: list[int], /) -> None:
    """Takes the addresses of the functions in `ZeroMQ` of listen.h."""

def answer_one(
    rings: tuple[_Served, ...], header: bytes, payload: Any, new_bytes: Callable[[int], Any], /
) -> tuple[bytes, Any] | None:
    """The reply to a request, or None if it is left to Python, as answer.h explains."""

def answer_all(
    rings: tuple[_Served, ...], socket: int, inner_id: bytes, peers: int, /
) -> tuple[bytes, bytes, object, int, int] | None:
    """Answers a ROUTER socket's requests without the GIL, until one is left to Python.

    Returns:
        its peer, its header, and its payload's owner, address and size. None if a message from
        `inner_id` has begun, whose other parts the caller receives.
    """

def use_lz4(compress: int, decompress: int, /) -> None:
    """Takes the addresses of LZ4_compress_default and LZ4_decompress_safe."""

def new_pile(room: int = 0, size: int = 0, borrows: bool = False, most: int = 0, /) -> object:
    """Owns the values that reads copy, until it dies. They go to `room` first, end to end.

    With `most`, a read that would copy more bytes fails with `EMSGSIZE`.
    """

def pile_size(pile: object, /) -> int: ...
def rebase(extents: int, count: int, old: int, new: int, size: int, /) -> int:
    """Points extents into `size` bytes at `new` rather than at `old`; returns their total length.

    Raises:
        ValueError: one lies outside those bytes.
    """

def encode(
    sources: list[tuple[int, _Codec, int]], rows: int, encoded: bool, /
) -> tuple[object, int]:
    """The distinct values of some columns, each a number, a codec and an address; and their bytes.

    The result points into the columns.
    """

def join(values: object, extents: list[int], data: int, /) -> None:
    """Copies the values to `data`, and writes each source's extents, as offsets in it."""

def decode(codec: _Codec, extents: int, count: int, arrays: int, /) -> bool:
    """Writes the arrays that `count` extents stand for. False if a value is damaged."""

def address_of(array: Any, /) -> int:
    """Of a NumPy array's memory, in a tenth of the time that its `ctypes` takes."""

def match_batch(
    kinds: tuple[type, type, Any, type | None, type | None, str | None],
    plans: list[Any],
    columns: int,
    data: Any,
    batched: bool,
    ignored: tuple[str, ...] | None,
    may_list: bool = False,
    /,
) -> tuple[list[Any], list[int], int] | None:
    """If `data` is what a plan describes: the owners of its memory, the addresses, and its rows.

    Args:
        kinds: NumPy's types of arrays and of scalars. Then DLPack's exchange capsule, the tensor
            type, a type that wraps a dict, and the attribute that holds it; or None for each.
        plans: nested dicts whose leaves are (column, dtype, the code of its kind in NumPy or 0,
            itemsize, shape of a row, *vetoes). A veto takes a tensor, and must return False. A
            column that is left out gets None and 0.
        ignored: keys that the outermost dict may have besides the plan's.
        may_list: the long values of a list's rows may stay where they are. Their column's address
            is then one that only `Core.append` takes, and it stacks them as it stages them.
    """

def new_batch(tools: tuple[Any, ...], template: tuple[Any, int], /) -> tuple[Any, list[int]]:
    """The batch that `Core.draw` would fill, and its columns' addresses."""

class Core:
    """One process's mappings of a ring, held until the object dies. Call `open` first.

    Writes never wait; they return (outcome, value, detail), as `Reply` in ring.h explains.
    `sources` and `targets` hold an address per column of some version of the schema, 0 for none.
    `streams` is the address of the rows' stream ids, or 0. A write takes `rows` rows of them, from
    row `start` on. `values` is what `encode` gave for those rows, or None if there is no arena. A
    read needs a `pile` if it has a target for text, or for arrays that it leaves `encoded`.
    """

    def open(self, folder: bytes, /) -> int: ...
    def bind(
        self,
        columns: bytes,
        capacity: int,
        lanes: int,
        log_length: int,
        max_journal: int,
        is_ranked: bool,
        sizes: list[_Column],
        /,
    ) -> int: ...
    def bind_late(self, columns: bytes, first: int, sizes: list[_Column], /) -> int:
        """Maps the late columns after the first `first`."""

    def bind_arena(
        self,
        folder: bytes,
        capacity: int,
        budget: int,
        reach: int,
        hint_count: int,
        is_queue: bool,
        late: int,
        /,
    ) -> int:
        """Call it before binding the first column that has extents. ring.h has the fields."""

    def adopt_arena(self, tail: int, head: int, /) -> int:
        """For a migration; see arena.h."""

    def arena(self) -> tuple[int, int, int, int]:
        """The bytes from its tail to its head, those displaced, the sweep, and its file's size."""

    def late(self) -> int:
        """How many late columns some process has mapped."""

    def append(
        self,
        sources: list[int],
        values: object,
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
        self,
        sources: list[int],
        values: object,
        start: int,
        rows: int,
        tickets: int,
        since: int,
        moves: bool = False,
        /,
    ) -> tuple[int, int, int]: ...
    def replace(
        self,
        sources: list[int],
        priorities: int,
        start: int,
        tickets: int,
        rows: int,
        dropped: int,
        since: int,
        floor: int,
        cursor: int,
        writer: int = 0,
        sequence: int = 0,
        /,
    ) -> tuple[int, int, int]:
        """For a ranked ring. The tickets ascend, and any from the cursor on have no gaps."""

    def edited(self, column: int, /) -> int:
        """At least the number of the last edit that changed the column, but for replacements."""

    def restart(
        self, ticket: int, written: int, inserted: int, taken: int, /
    ) -> tuple[int, int, int]: ...
    def claim(self, count: int, bound: int, restarts: int, /) -> tuple[int, int, int]: ...
    def use(self, tickets: int, count: int, uses: int, restarts: int, /) -> tuple[int, int, int]:
        """Claims a queue's rows, none of which may have been given out `uses` times."""

    def assign(
        self, sources: list[int], slots: bytes, generations: bytes | None, flags: int, since: int, /
    ) -> tuple[int, int, int]:
        """`edit`, of plain columns, for the rows that are now in these slots.

        With `generations`, it skips rows that have others, and flags those that it has edited.
        """

    def is_intact(self, pile: object, /) -> bool:
        """Whether no value that a read has lent to the pile has been overwritten yet."""

    def awaited(self) -> int:
        """The least count of transitions taken that a writer waits for, or 0."""

    def shutdown(self) -> tuple[int, int, int]: ...
    def reopen(self) -> tuple[int, int, int]: ...
    def evict(self) -> tuple[int, int, int]:
        """Drops the oldest rows, until the arena is within its budget."""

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
        pile: object,
        encoded: bool,
        /,
    ) -> tuple[int, int]:
        """Reads from index number `done` on, and returns (outcome, the new `done`)."""

    def draw(
        self,
        tools: tuple[Any, ...],
        template: tuple[Any, int],
        count: int,
        choice: Any,
        is_counted: bool,
        is_task: bool = False,
        /,
    ) -> Any:
        """`count` uniform rows in a new batch like a model, perhaps counted; or None if there
        are no rows, the live slots do not start at 0, or anything else gets in the way.

        Args:
            tools: functions that give a tensor's address, fill it with integers below a
                bound, and make an object of a type; the attribute in which those hold a dict.
            template: the model, and its schema's number of columns. The model is nested dicts
                and such objects, whose leaves are (column, what makes its tensor). Two more
                columns are the slots and the generations.
            choice: torch's generator, or None; or the bytes of the slots to read; or, to claim
                a queue's oldest rows, how often it gives out each. A task claims nothing.
            is_task: returns the batch at once, uncounted, with a task that fills it.
        """

    def state(self) -> tuple[int, int, int, int, int, int, int, int]:
        """The fields of `ring.interface.State`, all of one moment."""

    def size(self) -> int: ...
    def usage(self) -> tuple[int, int, int, int, int]:
        """As `Store.usage`, but the last number only changes whenever the files' bytes do."""

    def count(self, counter: int, amount: int, /) -> int:
        """Adds to a counter, and returns its new value."""

    def count_sample(self, rows: int, calls: int = 1, /) -> None: ...
    def file_grew(self, file: int, size: int, /) -> None: ...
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
        pile: object,
        encoded: bool,
        owner: object = ...,
        /,
    ) -> Any:
        """Returns (outcome, mass, least weight). With a `count` of 0, only catches up.

        With the `owner` of the memory, it returns a task at once.
        """

    def locate(
        self,
        index: object,
        rule: tuple[int, int, int, bool, float, float, float, bool],
        questions: int,
        count: int,
        offsets: int,
        answers: int,
        /,
    ) -> tuple[int, int, int]:
        """Catches up and answers, as index.h explains; or with no questions, lists at most `count`
        episodes. Returns (outcome, the number of episodes, the number that have ended)."""

    def update_priorities(
        self, cells: int, generations: int, priorities: int, count: int, /
    ) -> int: ...
    def read_priorities(self, cells: int, count: int, priorities: int, /) -> int: ...
    def running_maximum(self, at_least: float, /) -> float: ...
