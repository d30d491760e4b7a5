"""What a buffer holds: settings, fixed when it is made, and a schema, begun by its first write.

A schema only gains columns, so their number tells its versions apart.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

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
MAX_COMPRESSED = 0x7E000000  # the most bytes that LZ4 takes at once
TEXT, RAGGED, LZ4, FRAMES, LZ4_FRAMES = "text", "ragged", "lz4", "frames", "lz4 frames"
VARYING = {TEXT: 1, RAGGED: 2}  # how many extents each value has; these pass as extents always
MAX_RANK = 64
_FLAGS = {
    LZ4: core.ARRAY | core.COMPRESSED,
    FRAMES: core.ARRAY | core.SHARED,
    LZ4_FRAMES: core.ARRAY | core.SHARED | core.COMPRESSED,
}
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
    dedup: tuple[tuple[Name, int | None], ...] = ()  # with the dimension of each key's stack
    ragged: tuple[Name, ...] = ()  # the empty name covers all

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
        dedup: Any = (),
        ragged: Any = (),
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
            tuple(sorted({name_of_key(key): _dimension(dim) for key, dim in dedup}.items())),
            tuple(sorted(set(map(name_of_key, ragged)))),
        )


def name_of_key(key: Iterable[Any]) -> Name:
    return tuple(map(str, key))


def twins_of(name: Name) -> list[Name]:
    """The key itself, and then those that its value has one step later."""
    nexts = ((*name[:n], f"next_{name[n]}", *name[n + 1 :]) for n in range(len(name)))
    return [name, ("next", *name), *nexts]


def _dimension(dim: Any) -> int | None:
    return None if dim is None else whole_number("a dimension in dedup", dim, -64, 63)


class Codec(NamedTuple):
    """How the extension divides a column's rows into values; see `values.h`."""

    extents: int = 0
    flags: int = 0
    stack: int = 0
    frame: int = 0
    runs: int = 0


@dataclass(frozen=True)
class Column:
    dtype: str
    itemsize: int
    shape: tuple[int, ...]  # of one row, lanes included
    codec: str = ""  # if it has one, the ring holds extents of the arena
    # Its first values were Python's integers, so a float makes it float32.
    may_widen: bool = field(default=False, compare=False)
    stack_dim: int | None = None  # among one transition's dimensions, if it has several frames
    rank: int = 0  # of each ragged value
    # Their sizes in the first write, with -1 where they differed.
    sizes: tuple[int, ...] = field(default=(), compare=False)

    def widened(self) -> "Column":
        return Column("float32", 4, self.shape)

    @property
    def width(self) -> int:
        return self.itemsize * math.prod(self.shape)

    def codec_for(self, lanes: tuple[int, ...]) -> Codec:
        if self.codec not in _FLAGS:
            return Codec(math.prod(self.shape) * VARYING.get(self.codec, 0))
        step, dim = self.shape[len(lanes) :], self.stack_dim
        stack, runs = (1, 1) if dim is None else (step[dim], math.prod(step[:dim]))
        frame = self.itemsize * math.prod(step) // stack
        return Codec(math.prod(lanes) * stack, _FLAGS[self.codec], stack, frame, runs)

    def check_codec(self, lanes: tuple[int, ...]) -> None:
        if self.codec and self.codec not in _FLAGS | VARYING:
            raise ValueError("a column has an unknown codec")
        if (self.codec == RAGGED) != (0 < self.rank <= MAX_RANK) or self.rank != len(self.sizes):
            raise ValueError(f"only a ragged value has a rank, which is 1 to {MAX_RANK}")
        if self.stack_dim is not None:
            whole_number("a dimension", self.stack_dim, 0, len(self.shape) - len(lanes) - 1)
            if not self.width:
                raise ValueError("a stack of frames is empty")
        codec = self.codec_for(lanes)
        if codec.flags & core.COMPRESSED and codec.frame > MAX_COMPRESSED:
            raise ValueError(
                f"a compressed value can have {MAX_COMPRESSED:,} bytes, not {codec.frame:,}; "
                "leave its key out of compress="
            )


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

    is_encoded: ClassVar[bool] = False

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
        for column in columns:
            column.check_codec(lanes)
        return cls(-(-settings.max_size // math.prod(lanes)), lanes, columns, structure, late)

    @classmethod
    def from_record(cls, record: dict[str, Any], settings: Settings) -> "Schema":
        def sizes(values: Any, least: int = 0) -> tuple[int, ...]:
            return tuple(whole_number("a size", value, least, MAX_BYTES) for value in values)

        columns = tuple(
            Column(
                str(c["dtype"]),
                sizes([c["itemsize"]])[0],
                sizes(c["shape"]),
                c.get("codec", ""),
                bool(c.get("may_widen")),
                c.get("stack_dim"),
                sizes([c.get("rank", 0)])[0],
                sizes(c.get("sizes", ()), -1),
            )
            for c in record["columns"]
        )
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
        widths = (
            width if self.is_encoded or column.codec in VARYING else column.width
            for column, width in zip(self.columns, self.file_widths, strict=True)
        )
        return [0 if c in self.widened else width for c, width in enumerate(widths)]

    @cached_property
    def step_widths(self) -> list[int]:
        """The same for one lane of a row."""
        return [width // self.lane_count for width in self.widths]

    @cached_property
    def encoded(self) -> "Schema":
        """For calls whose addresses hold the extents of all coded columns; see blobs.py."""
        if self.is_encoded or not self.coded:
            return self
        return _EncodedSchema(self.capacity, self.lanes, self.columns, self.structure, self.late)

    @cached_property
    def codecs(self) -> list[Codec]:
        return [column.codec_for(self.lanes) for column in self.columns]

    @cached_property
    def codecs_by_lane(self) -> list[Codec]:
        return [codec._replace(extents=codec.extents // self.lane_count) for codec in self.codecs]

    @cached_property
    def file_widths(self) -> list[int]:
        pairs = zip(self.columns, self.codecs, strict=True)
        return [EXTENT_BYTES * codec.extents if c.codec else c.width for c, codec in pairs]

    @property
    def late_width(self) -> int:
        return sum(self.file_widths[self.first_count :])

    @cached_property
    def coded(self) -> list[int]:
        """The columns whose values are in the arena."""
        return [number for number, column in enumerate(self.columns) if column.codec]

    @cached_property
    def varying(self) -> list[int]:
        """The columns of text and of ragged arrays."""
        return [number for number in self.coded if self.columns[number].codec in VARYING]

    @cached_property
    def ragged(self) -> list[int]:
        return [number for number in self.coded if self.columns[number].codec == RAGGED]

    @cached_property
    def shared(self) -> list[int]:
        return [number for number in self.coded if self.codecs[number].flags & core.SHARED]

    @cached_property
    def _raw_widths(self) -> list[int]:
        return list(map(max, self.file_widths, (column.width for column in self.columns)))

    @cached_property
    def raw_width(self) -> int:
        """Of a row before encoding, but for its text. At least 1, and its width in the ring."""
        return max(1, sum(self._raw_widths))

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
            self._raw_widths,
            set(range(len(self.columns)) if columns is None else columns),
        )
        staged |= {integers for integers, floats in self.widened.items() if floats in staged}
        width = sum(widths[column] for column in staged)
        return min(self.capacity, -(-PIECE_BYTES // max(1, width)))

    def journal_bytes(self, rows: int, columns: Collection[int] | None = None) -> int:
        """Roughly what a write of so many rows stages at a time, to all columns or to these."""
        widths = self.encoded.widths
        width = sum(widths if columns is None else (widths[c] for c in columns))
        return min(rows, self.piece_rows(columns)) * (width + WORD)

    @property
    def max_journal(self) -> int:
        """Room for any piece of this or a later version, with all but the values in its journal."""
        per_row, per_column = 2 * WORD, WORD + 64
        width = sum(self.file_widths) + MAX_LATE_WIDTH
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


class _EncodedSchema(Schema):
    is_encoded = True
