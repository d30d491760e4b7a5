"""The values of a heap's columns, on their way to or from a ring.

Such a column's memory holds *extents* of two 64-bit integers: a number and a length. In the ring
the number is an offset in the heap. Anywhere else it is a key in the `Blobs` that travels with the
addresses, so extents can be gathered and scattered like any other column.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from trl_shared.ring import packed
from trl_shared.ring.packed import Bytes
from trl_shared.ring.schema import WORD, Schema

Extents = NDArray[np.int64]  # of the shape (count, 2)

_keys = itertools.count(1)  # atomic, as the threads of one call on shards share its Blobs


class Blobs(dict[int, bytes]):
    """The variable-length values of one call."""

    def __missing__(self, key: int) -> bytes:
        """An extent of zeros is that of a row without the value."""
        if key:
            raise KeyError(key)
        return b""

    def put(self, values: Iterable[bytes]) -> Extents:
        added = dict(zip(_keys, values, strict=False))
        self.update(added)
        pairs = [(key, len(value)) for key, value in added.items()]
        return np.array(pairs, np.int64).reshape(-1, 2)

    def values_of(self, extents: Extents) -> list[bytes]:
        return list(map(self.__getitem__, extents[:, 0].tolist()))

    def join(self, columns: list[Extents]) -> Bytes:
        values = (value for extents in columns for value in self.values_of(extents))
        return np.frombuffer(b"".join(values), np.uint8)

    def split(self, data: Bytes, columns: list[Extents]) -> None:
        """Undoes `join`: points the extents to the parts of `data` that their lengths mark off."""
        if size_of(columns) != data.size or any((extents[:, 1] < 0).any() for extents in columns):
            raise ValueError(f"the values' lengths do not add up to their {data.size} bytes")
        whole, start = data.tobytes(), 0
        for extents in columns:
            ends = list(itertools.accumulate(extents[:, 1].tolist(), initial=start))
            extents[:], start = self.put(whole[a:b] for a, b in itertools.pairwise(ends)), ends[-1]


class _NoBlobs(Blobs):
    def put(self, values: Iterable[bytes]) -> NoReturn:
        raise TypeError("a call on a heap's column needs a Blobs of its own")


NO_BLOBS: Blobs = _NoBlobs()  # for a call that touches no column of a heap


def extents_in(
    schema: Schema, addresses: Sequence[int], count: int, parts: int = 1, start: int = 0
) -> list[Extents]:
    """For each coded column that has an address: `count` of its rows, or of their parts."""
    places = ((addresses[c], schema.widths[c] // parts) for c in schema.coded if c < len(addresses))
    return [
        packed.integers_at(address + start * width, count * width // WORD).reshape(-1, 2)
        for address, width in places
        if address
    ]


def size_of(columns: list[Extents]) -> int:
    return sum(sum(extents[:, 1].tolist()) for extents in columns)
