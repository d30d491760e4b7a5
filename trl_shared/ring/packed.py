"""Several pieces of memory as one run of bytes, each starting on a multiple of 64."""

from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from trl_shared._native import core

Bytes = NDArray[np.uint8]

packed_size = core.packed_size


def offsets(sizes: list[int]) -> list[int]:
    """Where each piece starts, and then where the last one's padding ends."""
    return [0, *accumulate(packed_size([size]) for size in sizes)]


def blank(sizes: list[int]) -> tuple[Bytes, list[int]]:
    """Room for pieces of these sizes, and their addresses. The padding holds nothing private."""
    data = np.empty(packed_size(sizes), np.uint8)
    return data, core.pack(data, [0] * len(sizes), sizes, False)


def pack(addresses: list[int], sizes: list[int], into: Bytes | None = None) -> Bytes:
    data = np.empty(packed_size(sizes), np.uint8) if into is None else into
    core.pack(data, addresses, sizes, False)
    return data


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
