"""Writes rows' values in one run, for a checkpoint or a dataset, with each frame only once."""

from collections.abc import Callable, Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from trl_shared.ring.blobs import Extents, Values
from trl_shared.ring.packed import Bytes
from trl_shared.ring.schema import Schema

_REMEMBERED = 1 << 15  # frames at least, and twice as many at most


class ValueLog:
    """`append` adds bytes at offset `size`, and `read` gives back so many from an offset."""

    def __init__(
        self, append: Callable[[Bytes], object], read: Callable[[int, int], bytes], size: int = 0
    ) -> None:
        self._append, self._read, self._size = append, read, size
        self._recent: dict[int, int] = {}  # offsets by hash
        self._older: dict[int, int] = {}

    def add(self, schema: Schema, addresses: Sequence[int], count: int) -> dict[int, Extents]:
        """Returns the extents of each coded column that has an address, as offsets in the log."""
        values = Values(schema, addresses, count)
        columns = values.join(data := np.empty(values.size, np.uint8))
        if values.size and schema.shared:
            data = self._without_known(data, list(columns.values()))
        else:
            for extents in columns.values():
                extents[:, 0] += self._size
        self._append(data)
        self._size += data.size
        return columns

    def _without_known(self, data: Bytes, columns: list[Extents]) -> Bytes:
        """`Values` has found what these rows share with each other, but not with earlier ones."""
        starts = np.unique(np.concatenate([extents[:, 0] for extents in columns]))
        if len(self._recent) > _REMEMBERED:
            self._older, self._recent = self._recent, {}
        offsets, kept, end, added = [], [data[:0]], self._size, {}
        for value in np.split(data, starts[1:]):
            offset = self._recent.get(key := xxh3_64_intdigest(value.data), self._older.get(key))
            if offset is None or self._read(offset, value.size) != value.tobytes():
                offset = added[key] = end
                end += value.size
                kept.append(value)
            offsets.append(offset)
        self._recent |= added
        for extents in columns:
            extents[:, 0] = np.array(offsets)[np.searchsorted(starts, extents[:, 0])]
        return np.concatenate(kept)
