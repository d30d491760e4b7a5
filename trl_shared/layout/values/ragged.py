"""Arrays of one dtype and number of dimensions, whose sizes vary."""

import errno
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trl_shared._native import core
from trl_shared.layout.values.backend import Backend
from trl_shared.layout.values.indexed import Indexed

Integers = NDArray[np.int64]

VARIES = -1  # among a column's sizes
_WORDS = 4  # of one array's two extents
_PACKED, _PADDED_RIGHT = 0, 2  # as in values.h, where the left follows


class Kind(NamedTuple):
    """What the arrays have in common. With no array at all, it may be unknown."""

    dtype: Any = None
    sizes: tuple[int, ...] = ()  # those of the first write, which only guide


class Ragged(Indexed):
    """For each place, its table has the extents of a shape and of some data, as a ring takes them.

    Most are never indexed, so they get their places only then.
    """

    def __init__(
        self, backend: Backend, table: Any, memory: list[Any], kind: Kind, reply: Any = None
    ) -> None:
        """`reply` is an array of bytes that holds these arrays, and that a batch may keep."""
        self._reply = reply
        self.kind, self._backend, self._tables, self._memory = kind, backend, [table], memory
        self.shape, self.ndim, self.dtype = table.shape[:-1], table.ndim - 1, table.dtype

    @functools.cached_property
    def _places(self) -> Any:
        return self._backend.from_numpy(np.arange(math.prod(self.shape)).reshape(self.shape))

    def __len__(self) -> int:
        return int(self.shape[0])

    @classmethod
    def blank(cls, backend: Backend, kind: Kind, shape: Sequence[int]) -> "Ragged":
        return cls(backend, backend.from_numpy(np.zeros((*shape, _WORDS), np.int64)), [], kind)

    @classmethod
    def of_arrays(cls, backend: Backend, arrays: list[Any], shape: Sequence[int]) -> "Ragged":
        """They are contiguous, and of one kind."""
        rank = arrays[0].ndim
        sizes = itertools.chain.from_iterable([array.shape for array in arrays])
        shapes = np.fromiter(sizes, np.int64, len(arrays) * rank).reshape(len(arrays), rank)
        addresses = list(map(backend.address, arrays))
        return cls._of(backend, shapes, arrays[0].dtype, addresses, arrays, shape)

    @classmethod
    def of_packed(
        cls, backend: Backend, array: Any, shapes: Integers, shape: Sequence[int]
    ) -> "Ragged":
        """`array` is contiguous, and holds arrays of these shapes one after another."""
        return cls._of(backend, shapes, array.dtype, backend.address(array), array, shape)

    @classmethod
    def _of(
        cls,
        backend: Backend,
        shapes: Integers,
        dtype: Any,
        addresses: list[int] | int,
        memory: Any,
        shape: Sequence[int],
    ) -> "Ragged":
        (count, rank), table = shapes.shape, np.empty((len(shapes), _WORDS), np.int64)
        first, size = shapes.ctypes.data, rank * shapes.itemsize
        table[:, 0], table[:, 1] = np.arange(first, first + size * count, size) if size else 0, size
        table[:, 3] = lengths = (shapes[:, 0] if rank == 1 else shapes.prod(1)) * dtype.itemsize
        is_packed = type(addresses) is int
        table[:, 2] = lengths.cumsum() - lengths + addresses if is_packed else addresses
        extents = backend.from_numpy(table.reshape(*shape, _WORDS))
        return cls(backend, extents, [shapes, memory], Kind(dtype, (VARIES,) * rank))

    @classmethod
    def stacked(cls, backend: Backend, parts: list["Ragged"], kind: Kind, dim: int) -> "Ragged":
        table = np.stack([backend.to_numpy(part.extents()) for part in parts], dim)
        return cls(backend, backend.from_numpy(np.ascontiguousarray(table)), [parts], kind)

    def _absorb(self, other: "Ragged") -> int:
        first = sum(math.prod(table.shape[:-1]) for table in self._tables)
        self._tables += other._tables
        self._memory.append(other._memory)
        return first

    def extents(self) -> Any:
        """A contiguous array of the backend."""
        if "_places" not in vars(self):
            return self._tables[0]
        tables = [self._backend.to_numpy(table).reshape(-1, _WORDS) for table in self._tables]
        table = np.concatenate(tables) if len(tables) > 1 else tables[0]
        return self._backend.from_numpy(table.take(self._order(), 0).reshape(*self.shape, _WORDS))

    def take_reply(self) -> Any:
        """Only once, and not after indexing, so that no two batches share memory."""
        reply, self._reply = self._reply, None
        return None if "_places" in vars(self) else reply

    def sizes(self) -> tuple[int, ...]:
        """Those that its arrays have in common, and `VARIES` for the others."""
        if self.kind.dtype is None:
            return (VARIES,)
        if not (rank := len(self.kind.sizes)):
            return ()
        shapes = {
            core.view(address, length).tobytes()
            for address, length in self.extents().reshape(-1, _WORDS)[:, :2].tolist()
        }
        found = np.frombuffer(b"".join(shapes), np.int64).reshape(-1, rank)
        return tuple(int(size[0]) if len(set(size)) == 1 else VARIES for size in found.T)

    def flat(self) -> list[bytes]:
        pairs = self.extents().reshape(-1, 2, 2).tolist()
        return [b"".join(core.view(*extent) for extent in pair) for pair in pairs]


class Gatherer:
    """Copies ragged arrays into one, in a single pass. A missing array counts as an empty one.

    Attributes:
        shapes: of each array; just its length if it has one dimension.
        differing: a bit for each dimension in which these arrays differ.
        largest: of the sizes in each dimension.
    """

    def __init__(self, backend: Backend, ragged: Ragged) -> None:
        self._backend, self._ragged, self._table = backend, ragged, ragged.extents()
        (self._dtype, usual), self._count = ragged.kind, math.prod(ragged.shape)
        shape = (*ragged.shape, len(usual)) if len(usual) > 1 else ragged.shape
        self.shapes = backend.empty(shape, ragged.dtype)
        table, shapes = backend.address(self._table), backend.address(self.shapes)
        self._arrays = table, self._count, len(usual), self._dtype.itemsize, shapes
        if not (found := core.ragged_measure(self._arrays, usual)):
            message = "a stored ragged value is damaged; load a checkpoint, or empty()"
            raise OSError(errno.EBADMSG, message)
        self._measures, self.differing, self.largest, self._elements = found

    def packed(self) -> tuple[Any, Any]:
        """All elements in one dimension; and where each array starts, and all end."""
        offsets = self._backend.empty((self._count + 1,), self._ragged.dtype)
        address = self._backend.address(offsets)
        return self._gathered((self._elements,), _PACKED, 0, address), offsets

    def padded(self, is_left: bool, padding: Any) -> Any:
        """`padding` is an array of one element."""
        shape, side = (*self._ragged.shape, *self.largest), _PADDED_RIGHT + is_left
        return self._gathered(shape, side, self._backend.address(padding), 0)

    def _gathered(self, shape: tuple[int, ...], *how: int) -> Any:
        array = self._backend.empty(shape, self._dtype)
        target = self._backend.address(array), array.nbytes
        core.ragged_gather(self._arrays, self._measures, *target, *how)
        return array
