"""The values of a heap's columns, on their way to or from a ring.

Such a column's memory holds *extents* of two 64-bit integers: a number and a length. In the ring
the number is an offset in the heap. Anywhere else it names bytes that the current `scope` keeps, so
extents can be gathered and scattered like any other column.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar

import numpy as np
from numpy.typing import NDArray

from trl_shared.ring import packed
from trl_shared.ring.packed import Bytes
from trl_shared.ring.schema import WORD, Schema

Extents = NDArray[np.int64]  # of the shape (count, 2)

_kept: ContextVar[dict[int, bytes]] = ContextVar("blobs")
_numbers = itertools.count()  # over all threads, as those of one call share its scope


@contextlib.contextmanager
def scope() -> Iterator[None]:
    token = _kept.set({})
    try:
        yield
    finally:
        _kept.reset(token)


def extents_in(
    schema: Schema, addresses: Sequence[int], count: int, parts: int = 1, start: int = 0
) -> list[Extents]:
    """For each coded column that has an address: `count` of its rows, or of their parts."""
    places = ((addresses[column], schema.widths[column] // parts) for column in schema.coded)
    return [
        packed.integers_at(address + start * width, count * width // WORD).reshape(-1, 2)
        for address, width in places
        if address
    ]


def keep(values: Iterable[bytes]) -> Extents:
    kept = _kept.get()
    pairs = list(zip(values, _numbers, strict=False))
    kept.update((number, value) for value, number in pairs)
    return np.array([(number, len(value)) for value, number in pairs], np.int64).reshape(-1, 2)


def values_of(extents: Extents) -> list[bytes]:
    return list(map(_kept.get().__getitem__, extents[:, 0].tolist()))


def size_of(columns: list[Extents]) -> int:
    return sum(sum(extents[:, 1].tolist()) for extents in columns)


def joined(columns: list[Extents]) -> Bytes:
    return np.frombuffer(b"".join(v for extents in columns for v in values_of(extents)), np.uint8)


def split(data: Bytes, columns: list[Extents]) -> None:
    """Undoes `joined`: makes the extents name the parts of `data` that their lengths mark off."""
    if size_of(columns) != data.size or any((extents[:, 1] < 0).any() for extents in columns):
        raise ValueError(f"the values' lengths do not add up to their {data.size} bytes")
    whole, start = data.tobytes(), 0
    for extents in columns:
        ends = list(itertools.accumulate(extents[:, 1].tolist(), initial=start))
        extents[:], start = keep(whole[a:b] for a, b in itertools.pairwise(ends)), ends[-1]
