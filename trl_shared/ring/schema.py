"""What a buffer holds: settings, fixed when it is made, and a schema, fixed by its first write."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from trl_shared._native import core
from trl_shared.runtime.arguments import whole_number

MAX_SIZE = 1 << 40
MAX_NDIM = 8
MAX_COLUMNS = 4096
MAX_BYTES = 1 << 56  # keeps every offset in the extension far from overflow

PIECE_BYTES = 256 << 20
WORD = 8
PRIORITY_BYTES = 4
MAX_PRIORITY = float.fromhex("0x1.fffffep127")  # the largest float32
EXTENT_BYTES = 16
TEXT, LZ4 = "text", "lz4"  # with an extent for each element, and for each transition


@dataclass(frozen=True)
class Settings:
    """Binding on every process: opening a buffer with other settings is an error."""

    max_size: int
    ndim: int = 1
    compress: tuple[tuple[str, ...], ...] = ()  # keys
    heap_size: int | None = None

    @classmethod
    def checked(
        cls, max_size: Any, ndim: Any, compress: Any = (), heap_size: Any = None
    ) -> "Settings":
        return cls(
            whole_number("max_size", max_size, 1, MAX_SIZE),
            whole_number("ndim", ndim, 1, MAX_NDIM),
            tuple(sorted({tuple(map(str, key)) for key in compress})),
            None
            if heap_size is None
            else whole_number("heap_size", heap_size, 1024, MAX_SIZE << 4),
        )


@dataclass(frozen=True)
class Column:
    dtype: str
    itemsize: int
    shape: tuple[int, ...]  # of one row, lanes included
    codec: str = ""  # if it has one, the ring holds extents of the heap

    @property
    def width(self) -> int:
        return self.itemsize * math.prod(self.shape)


@dataclass(frozen=True)
class Schema:
    capacity: int  # in rows
    lanes: tuple[int, ...]  # with ndim above 1, a row is one step of this many environments
    columns: tuple[Column, ...]
    structure: Any  # how the layer above nests the columns, as JSON

    @classmethod
    def fitted(
        cls, settings: Settings, lanes: tuple[int, ...], columns: tuple[Column, ...], structure: Any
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
        return cls(-(-settings.max_size // math.prod(lanes)), lanes, columns, structure)

    @classmethod
    def from_record(cls, record: dict[str, Any], settings: Settings) -> "Schema":
        def sizes(values: Any) -> tuple[int, ...]:
            return tuple(whole_number("a size", value, 0, MAX_BYTES) for value in values)

        columns = tuple(
            Column(
                str(c["dtype"]), sizes([c["itemsize"]])[0], sizes(c["shape"]), c.get("codec", "")
            )
            for c in record["columns"]
        )
        if any(column.codec not in ("", TEXT, LZ4) for column in columns):
            raise ValueError("a column has an unknown codec")
        schema = cls.fitted(settings, sizes(record["lanes"]), columns, record["structure"])
        if schema.capacity != record["capacity"] or sum(schema.files().values()) > MAX_BYTES:
            raise ValueError("the capacity does not fit the settings")
        return schema

    def refitted(self, settings: Settings) -> "Schema":
        """The same rows, in a ring of another size."""
        return self.fitted(settings, self.lanes, self.columns, self.structure)

    def to_record(self) -> dict[str, Any]:
        return asdict(self)

    @cached_property
    def widths(self) -> list[int]:
        """What each column takes of a row in the ring."""
        extents = {TEXT: lambda column: math.prod(column.shape), LZ4: lambda _: self.lane_count}
        return [EXTENT_BYTES * extents[c.codec](c) if c.codec else c.width for c in self.columns]

    @cached_property
    def coded(self) -> list[int]:
        """The columns that are in the heap."""
        return [number for number, column in enumerate(self.columns) if column.codec]

    @cached_property
    def raw_width(self) -> int:
        """Of a row before compression, but for its text. At least 1, and its width in the ring."""
        return max(1, sum(map(max, self.widths, (column.width for column in self.columns))))

    @cached_property
    def lane_count(self) -> int:
        return math.prod(self.lanes)

    @property
    def log_length(self) -> int:
        """A sampler that falls further behind reads every priority, at most 16 per update."""
        return max(64, 1 << (self.capacity * self.lane_count // 16).bit_length())

    def piece_rows(self, columns: Iterable[int] | None = None) -> int:
        """The most rows that one operation writes, to all columns or to these."""
        widths = self.widths
        width = sum(widths if columns is None else (widths[column] for column in columns))
        return min(self.capacity, -(-PIECE_BYTES // max(1, width)))

    @property
    def max_journal(self) -> int:
        """Room for any piece, with its tickets, stream ids, priorities, offsets and padding."""
        per_row, per_column = 2 * WORD, WORD + 64
        width = sum(self.widths)
        data = min(self.capacity * width, PIECE_BYTES + width)
        data += PRIORITY_BYTES * self.lane_count * self.piece_rows()
        return data + per_row * self.piece_rows([]) + per_column * (len(self.columns) + 2)

    def files(self) -> dict[str, int]:
        """The ring's files and their sizes. Keys never become file names."""
        widths = {str(number): width for number, width in enumerate(self.widths)}
        widths |= {"streams": WORD, "stamps": WORD}
        priorities = self.capacity * self.lane_count + self.log_length
        return {name: width * self.capacity for name, width in widths.items()} | {
            "edited": WORD * (len(self.columns) + 1),
            "priorities": core.PRIORITY_HEADER_BYTES + WORD * priorities,
        }
