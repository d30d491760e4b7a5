"""Several pieces of memory as one run of bytes, each starting on a multiple of 64."""

import contextlib
import sys
from collections import deque
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trl_shared._native import core

Bytes = NDArray[np.uint8]

packed_size = core.packed_size

_LEAST_REUSED, _MOST_REUSED, _SPARES = 128 << 10, 64 << 20, 3
_spares: deque[Bytes] = deque(maxlen=_SPARES)


class Pieces(NamedTuple):
    """What would be packed, where it lies."""

    addresses: list[int]
    sizes: list[int]

    @property
    def size(self) -> int:
        return packed_size(self.sizes)


def reused(size: int) -> Bytes:
    """Memory that nobody refers to any more, if there is some. Fresh pages take longer to get than
    to fill."""
    if not _LEAST_REUSED <= size <= _MOST_REUSED:
        return np.empty(size, np.uint8)
    # A thread takes a spare out of the queue to look at it, so no two can both have it.
    with contextlib.suppress(IndexError):
        for _ in range(len(_spares)):
            spare = _spares.popleft()
            is_free = size <= spare.size <= 2 * size and sys.getrefcount(spare) == _alone()
            view = spare[:size]
            _spares.append(spare)
            if is_free:
                return view
    view = (spare := np.empty(size + size // 4, np.uint8))[:size]
    _spares.append(spare)
    return view


def _alone() -> int:
    """The count of references to an object that only a variable holds, which Python's versions
    differ on."""
    thing = object()
    return sys.getrefcount(thing)


def offsets(sizes: list[int]) -> list[int]:
    """Where each piece starts, and then where the last one's padding ends."""
    return [0, *accumulate(packed_size([size]) for size in sizes)]


def blank(sizes: list[int]) -> tuple[Bytes, list[int]]:
    """Room for pieces of these sizes, and their addresses. The padding holds nothing private."""
    data = reused(packed_size(sizes))
    return data, core.pack(data, [0] * len(sizes), sizes, False)


def pack(addresses: list[int], sizes: list[int], into: Bytes | None = None) -> Bytes:
    data = reused(packed_size(sizes)) if into is None else into
    core.pack(data, addresses, sizes, False)
    return data


def joined(payload: "Bytes | Pieces | None") -> Bytes | None:
    return pack(*payload) if isinstance(payload, Pieces) else payload


def unpack(data: Bytes, addresses: list[int], sizes: list[int]) -> list[int]:
    """Copies out the pieces whose address is not 0, and returns where each lies in `data`.

    Raises:
        ValueError: `data` is not of the size that the pieces take.
    """
    return core.pack(data, addresses, sizes, True)


def pieces(data: Bytes, sizes: list[int]) -> list[int]:
    return unpack(data, [0] * len(sizes), sizes)


def rows_at(address: int, count: int, width: int) -> Bytes:
    """The memory at `address` itself, as `count` rows of bytes."""
    return np.frombuffer(core.view(address, count * width), np.uint8).reshape(count, width)


def integers_at(address: int, count: int) -> NDArray[np.int64]:
    return np.frombuffer(core.view(address, 8 * count), np.int64)


def given(data: Bytes | None) -> Bytes:
    return np.empty(0, np.uint8) if data is None else data
