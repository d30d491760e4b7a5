"""What a buffer holds: settings, fixed when it is made, and a schema, begun by its first write.

A schema only gains columns, so their number tells its versions apart.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from trl_shared._native import core
from trl_shared.runtime.arguments import whole_number

MAX_SIZE = 1 << 40
MAX_NDIM = 8
MAX_COLUMNS = 4096
MAX_LATE_WIDTH = 64 << 20  # of a row's late columns together, for which each journal has room
MAX_BYTES = 1 << 56  # keeps every offset in the extension far from overflow

PIECE_BYTES = 256 << 20
WORD = 8
PRIORITY_BYTES = 4
MAX_PRIORITY = float.fromhex("0x1.fffffep127")  # the largest float32
EXTENT_BYTES = 16
TEXT, LZ4 = "text", "lz4"  # with an extent for each element, and for each transition
ADD, IGNORE, ERROR = "add", "ignore", "error"  # what to do with a new key

Name = tuple[str, ...]  # a nested key, as settings have it


@dataclass(frozen=True)
class Settings:
    """Binding on every process: opening a buffer with other settings is an error."""

    max_size: int
    ndim: int = 1
    compress: tuple[Name, ...] = ()
    heap_size: int | None = None
    new_keys: str = ADD
    optional: tuple[Name, ...] = ()
    dtypes: tuple[tuple[Name, str], ...] = ()

    @classmethod
    def checked(
        cls,
        max_size: Any,
        ndim: Any = 1,
        compress: Any = (),
        heap_size: Any = None,
        new_keys: Any = ADD,
        optional: Any = (),
        dtypes: Any = (),
    ) -> "Settings":
        if new_keys not in (ADD, IGNORE, ERROR):
            raise ValueError(f'new_keys must be "add", "ignore" or "error", not {new_keys!r}')
        return cls(
            whole_number("max_size", max_size, 1, MAX_SIZE),
            whole_number("ndim", ndim, 1, MAX_NDIM),
            tuple(sorted(set(map(name_of_key, compress)))),
            None
            if heap_size is None
            else whole_number("heap_size", heap_size, 1024, MAX_SIZE << 4),
            new_keys,
            tuple(sorted(set(map(name_of_key, optional)))),
            tuple(sorted((name_of_key(key), str(dtype)) for key, dtype in dtypes)),
        )


def name_of_key(key: Iterable[Any]) -> Name:
    return tuple(map(str, key))


@dataclass(frozen=True)
class Column:
    dtype: str
    itemsize: int
    shape: tuple[int, ...]  # of one row, lanes included
    codec: str = ""  # if it has one, the ring holds extents of the heap
    # Its first values were Python's integers, so a float makes it float32.
    may_widen: bool = field(default=False, compare=False)

    def widened(self) -> "Column":
        return Column("float32", 4, self.shape)

    @property
    def width(self) -> int:
        return self.itemsize * math.prod(self.shape)


@dataclass(frozen=True)
class Addition:
    """Late columns: those of some new keys, or one of floats that replaces one of integers."""

    first: int  # the number of its first column
    structure: Any = None  # from the root down, with only the new keys
    widens: int | None = None


@dataclass(frozen=True)
class Schema:
    capacity: int  # in rows
    lanes: tuple[int, ...]  # with ndim above 1, a row is one step of this many environments
    columns: tuple[Column, ...]
    structure: Any  # how the layer above nests the first write's columns, as JSON
    late: tuple[Addition, ...] = ()

    @classmethod
    def fitted(
        cls,
        settings: Settings,
        lanes: tuple[int, ...],
        columns: tuple[Column, ...],
        structure: Any,
        late: tuple[Addition, ...] = (),
    ) -> "Schema":
        """A ring long enough for `max_size` transitions."""
        if not 1 <= len(columns) <= MAX_COLUMNS:
            raise ValueError(
                f"a row must hold 1 to {MAX_COLUMNS:,} tensors, but this one holds {len(columns):,}"
            )
        if len(lanes) != settings.ndim - 1 or 0 in lanes:
            raise ValueError(
                f"with ndim={settings.ndim}, a row needs {settings.ndim - 1} leading dimensions "
                f"that are not empty, but this one has {lanes}"
            )
        return cls(-(-settings.max_size // math.prod(lanes)), lanes, columns, structure, late)

    @classmethod
    def from_record(cls, record: dict[str, Any], settings: Settings) -> "Schema":
        def sizes(values: Any) -> tuple[int, ...]:
            return tuple(whole_number("a size", value, 0, MAX_BYTES) for value in values)

        columns = tuple(
            Column(
                str(c["dtype"]),
                sizes([c["itemsize"]])[0],
                sizes(c["shape"]),
                c.get("codec", ""),
                bool(c.get("may_widen")),
            )
            for c in record["columns"]
        )
        if any(column.codec not in ("", TEXT, LZ4) for column in columns):
            raise ValueError("a column has an unknown codec")
        late = tuple(Addition(**addition) for addition in record.get("late", ()))
        schema = cls.fitted(settings, sizes(record["lanes"]), columns, record["structure"], late)
        schema._check_additions()
        if schema.capacity != record["capacity"] or sum(schema.files().values()) > MAX_BYTES:
            raise ValueError("the capacity does not fit the settings")
        return schema

    def _check_additions(self) -> None:
        firsts = [
            whole_number("a column", addition.first, 1, MAX_COLUMNS) for addition in self.late
        ]
        for addition, end in zip(self.late, [*firsts[1:], len(self.columns)], strict=False):
            if addition.first >= end:
                raise ValueError("the late columns are out of order")
            if addition.widens is not None:
                old = self.columns[whole_number("a column", addition.widens, 0, addition.first - 1)]
                is_int64 = old == Column("int64", 8, old.shape)
                if not is_int64 or self.columns[addition.first : end] != (old.widened(),):
                    raise ValueError("a column cannot be widened so")

    def refitted(self, settings: Settings) -> "Schema":
        """The same rows, in a ring of another size."""
        return self.fitted(settings, self.lanes, self.columns, self.structure, self.late)

    def to_record(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def first_count(self) -> int:
        """How many columns the first write had."""
        return self.late[0].first if self.late else len(self.columns)

    def as_of(self, count: int) -> "Schema":
        """The version that had so many columns."""
        if count == len(self.columns):
            return self
        firsts = [addition.first for addition in self.late]
        if count not in firsts:
            raise ValueError(f"this buffer never had {count} columns")
        return replace(self, columns=self.columns[:count], late=self.late[: firsts.index(count)])

    @cached_property
    def widened(self) -> dict[int, int]:
        """For each column of integers that has been replaced, its column of floats."""
        return {add.widens: add.first for add in self.late if add.widens is not None}

    @cached_property
    def widths(self) -> list[int]:
        """What each column takes of a row at its address. Only the ring reads replaced integers."""
        return [0 if c in self.widened else width for c, width in enumerate(self.file_widths)]

    @cached_property
    def file_widths(self) -> list[int]:
        extents = {TEXT: lambda column: math.prod(column.shape), LZ4: lambda _: self.lane_count}
        return [EXTENT_BYTES * extents[c.codec](c) if c.codec else c.width for c in self.columns]

    @property
    def late_width(self) -> int:
        return sum(self.file_widths[self.first_count :])

    @cached_property
    def coded(self) -> list[int]:
        """The columns that are in the heap."""
        return [number for number, column in enumerate(self.columns) if column.codec]

    @cached_property
    def raw_width(self) -> int:
        """Of a row before compression, but for its text. At least 1, and its width in the ring."""
        return max(1, sum(map(max, self.file_widths, (column.width for column in self.columns))))

    @cached_property
    def lane_count(self) -> int:
        return math.prod(self.lanes)

    @property
    def log_length(self) -> int:
        """A sampler that falls further behind reads every priority, at most 16 per update."""
        return max(64, 1 << (self.capacity * self.lane_count // 16).bit_length())

    def piece_rows(self, columns: Iterable[int] | None = None) -> int:
        """The most rows that one operation writes, to all columns or to these."""
        widths, staged = (
            self.file_widths,
            set(range(len(self.columns)) if columns is None else columns),
        )
        staged |= {integers for integers, floats in self.widened.items() if floats in staged}
        width = sum(widths[column] for column in staged)
        return min(self.capacity, -(-PIECE_BYTES // max(1, width)))

    def journal_bytes(self, rows: int, columns: Collection[int] | None = None) -> int:
        """Roughly what a write of so many rows stages at a time, to all columns or to these."""
        width = sum(self.widths if columns is None else (self.widths[c] for c in columns))
        return min(rows, self.piece_rows(columns)) * (width + WORD)

    @property
    def max_journal(self) -> int:
        """Room for any piece of this or a later version, with all that a journal adds to it."""
        per_row, per_column = 2 * WORD, WORD + 64
        width = sum(self.widths) + MAX_LATE_WIDTH
        data = min(self.capacity * width, PIECE_BYTES + width)
        data += PRIORITY_BYTES * self.lane_count * self.piece_rows()
        columns = len(self.columns) + core.MAX_LATE + 2
        return data + per_row * self.piece_rows([]) + per_column * columns

    def files(self) -> dict[str, int]:
        """The ring's files and their sizes. Keys never become file names."""
        widths = {str(number): width for number, width in enumerate(self.file_widths)}
        widths |= {"streams": WORD, "stamps": WORD}
        priorities = self.capacity * self.lane_count + self.log_length
        return {name: width * self.capacity for name, width in widths.items()} | {
            "edited": WORD * (len(self.columns) + 1),
            "priorities": core.PRIORITY_HEADER_BYTES + WORD * priorities,
        }
