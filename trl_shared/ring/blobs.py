"""The values of an arena's columns, on their way to or from a ring.

Text and ragged arrays pass as *extents* of two 64-bit integers, an address and a length, which can
be gathered and scattered like any other column. Compressed and shared arrays pass as plain arrays,
and the ring converts them. Servers and checkpoints only move those, so they take them *encoded*: as
extents too, which point to the values as they are stored.
"""

import ctypes
import errno
import itertools
from collections.abc import Sequence

import numpy as np
from lz4.block import _block
from numpy.typing import NDArray

from trl_shared._native import core
from trl_shared.ring import packed
from trl_shared.ring.packed import Bytes
from trl_shared.ring.schema import WORD, Schema

Extents = NDArray[np.int64]  # of the shape (count, 2)

_ROOM_FOR_SHAPES = 8192  # which saves allocating each

# The extension calls liblz4 itself, without the GIL.
_lz4 = ctypes.CDLL(_block.__file__)
core.use_lz4(
    ctypes.cast(_lz4.LZ4_compress_default, ctypes.c_void_p).value or 0,
    ctypes.cast(_lz4.LZ4_decompress_safe, ctypes.c_void_p).value or 0,
)


class Blobs(list[object]):
    """Keeps alive the memory that one call's extents point to."""

    encoded = False
    reply: Bytes | None = None  # if all values lie in it, and nothing else will use it

    def form_of(self, schema: Schema) -> Schema:
        return schema.encoded if self.encoded else schema

    def new_pile(self, native: core.Core) -> object:
        self.append(pile := core.new_pile())
        return pile

    def put(self, values: list[bytes]) -> Extents:
        data = np.frombuffer(b"".join(values), np.uint8)
        self.append(data)
        lengths = list(map(len, values))
        starts = itertools.accumulate(lengths, initial=core.address_of(data))
        return np.array([*zip(starts, lengths, strict=False)], np.int64).reshape(-1, 2)

    def point_into(self, data: Bytes, extents: int, count: int) -> int:
        """Turns offsets in `data` into addresses, as `core.rebase` does."""
        self.append(data)
        return core.rebase(extents, count, 0, core.address_of(data), data.size)

    def values_of(self, extents: Extents) -> list[bytes]:
        return [core.view(address, length).tobytes() for address, length in extents.tolist()]


class EncodedBlobs(Blobs):
    encoded = True


class BorrowedBlobs(Blobs):
    """Long values stay in the arena, which saves a copy. What was made of them counts only if they
    `are_intact` afterwards (G2)."""

    def __init__(self) -> None:
        self._loans: list[tuple[core.Core, object]] = []  # which keep the arenas mapped

    def new_pile(self, native: core.Core) -> object:
        self.append(room := ctypes.create_string_buffer(_ROOM_FOR_SHAPES))
        self._loans.append((native, pile := core.new_pile(ctypes.addressof(room), len(room), True)))
        return pile

    def are_intact(self) -> bool:
        return all(itertools.starmap(core.Core.is_intact, self._loans))


class _NoBlobs(Blobs):
    def new_pile(self, native: core.Core) -> None:
        """The extension then refuses to read text."""


NO_BLOBS: Blobs = _NoBlobs()  # for a call that has no extents


def extents_at(schema: Schema, column: int, address: int, count: int) -> Extents:
    """The memory itself of `count` encoded rows."""
    words = count * schema.file_widths[column] // WORD
    return packed.integers_at(address, words).reshape(-1, 2)


def coded_among(schema: Schema, addresses: Sequence[int]) -> list[int]:
    return [column for column in schema.coded if column < len(addresses) and addresses[column]]


def text_bytes(schema: Schema, addresses: Sequence[int], count: int) -> int:
    columns = (c for c in coded_among(schema, addresses) if c in schema.varying)
    return sum(int(extents_at(schema, c, addresses[c], count)[:, 1].sum()) for c in columns)


class Values:
    """The distinct values of `count` rows from `start`, or of their parts, as they are stored.

    It points into the rows, which `schema` describes as encoded or not.
    """

    def __init__(
        self, schema: Schema, addresses: Sequence[int], count: int, parts: int = 1, start: int = 0
    ) -> None:
        self.columns = coded_among(schema, addresses)
        codecs, widths = schema.codecs_by_lane if parts > 1 else schema.codecs, schema.widths
        sources = [(c, codecs[c], addresses[c] + start * widths[c] // parts) for c in self.columns]
        self._counts = [count * codecs[c].extents for c in self.columns]
        self.native, self.size = core.encode(sources, count, schema.is_encoded)

    def join(self, data: Bytes) -> dict[int, Extents]:
        """Fills `data`, which has `size` bytes. Returns each column's extents, as offsets in it."""
        found = [np.empty((count, 2), np.int64) for count in self._counts]
        core.join(self.native, list(map(core.address_of, found)), core.address_of(data))
        return dict(zip(self.columns, found, strict=True))


def decode(schema: Schema, column: int, extents: Extents, arrays: int) -> None:
    """Writes the arrays that the extents of whole transitions stand for."""
    if not core.decode(schema.codecs[column], core.address_of(extents), len(extents), arrays):
        message = "a compressed value or a frame is damaged; load a checkpoint, or empty()"
        raise OSError(errno.EBADMSG, message)
