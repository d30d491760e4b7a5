"""In reads and edits, the values of a heap's columns follow the rest of the payload."""

import numpy as np

from trl_shared.ring import blobs, packed
from trl_shared.ring.blobs import Extents
from trl_shared.ring.packed import Bytes
from trl_shared.rpc.frames import check_size


def attach(data: Bytes, columns: list[Extents]) -> Bytes:
    if not columns:
        return data
    check_size(data.size + blobs.size_of(columns))
    return np.concatenate([data, blobs.joined(columns)])


def unpack(data: Bytes, addresses: list[int], sizes: list[int], columns: list[Extents]) -> None:
    """`packed.unpack`, where `columns` lie at some of those addresses."""
    size = packed.packed_size(sizes)
    packed.unpack(data[:size], addresses, sizes)
    blobs.split(data[size:], columns)
