"""Arrays of one dtype and number of dimensions, whose sizes vary."""

import errno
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
MISSING = -1  # every size of a row that has no array


class Kind(NamedTuple):
    """What the arrays have in common. With no array at all, it may be unknown."""

    dtype: Any = None
    sizes: tuple[int, ...] = ()  # those of the first write, which only guide


class Ragged(Indexed):
    """Each row of its table has the extents of a shape and of some data, as a ring takes them."""

    def __init__(self, table: Integers, memory: list[Any], kind: Kind, places: Any) -> None:
        super().__init__(places)
        self.kind = kind
        self._tables, self._memory = [table], memory

    @classmethod
    def of_table(
        cls, backend: Backend, table: Integers, memory: list[Any], kind: Kind, shape: Sequence[int]
    ) -> "Ragged":
        return cls(table, memory, kind, backend.from_numpy(np.arange(len(table)).reshape(shape)))

    @classmethod
    def blank(cls, backend: Backend, kind: Kind, shape: Sequence[int]) -> "Ragged":
        places = backend.from_numpy(np.zeros(shape, np.int64))
        return cls(np.zeros((1, 4), np.int64), [], kind, places)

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
        starts = _starts(shapes.prod(1)) * array.dtype.itemsize
        return cls._of(backend, shapes, array.dtype, backend.address(array) + starts, array, shape)

    @classmethod
    def _of(
        cls,
        backend: Backend,
        shapes: Integers,
        dtype: Any,
        addresses: Any,
        memory: Any,
        shape: Sequence[int],
    ) -> "Ragged":
        (count, rank), table = shapes.shape, np.empty((len(shapes), 4), np.int64)
        table[:, 1] = size = rank * shapes.itemsize
        table[:, 0] = shapes.ctypes.data + size * np.arange(count)
        table[:, 2], table[:, 3] = addresses, shapes.prod(1) * dtype.itemsize
        return cls.of_table(backend, table, [shapes, memory], Kind(dtype, (VARIES,) * rank), shape)

    @classmethod
    def stacked(cls, backend: Backend, parts: list["Ragged"], kind: Kind, dim: int) -> "Ragged":
        table = np.concatenate([part.extents() for part in parts])
        places = np.moveaxis(np.arange(len(table)).reshape(len(parts), *parts[0].shape), 0, dim)
        return cls(table, [parts], kind, backend.from_numpy(places))

    def _absorb(self, other: "Ragged") -> int:
        first = sum(map(len, self._tables))
        self._tables += other._tables
        self._memory.append(other._memory)
        return first

    def extents(self) -> Integers:
        tables = self._tables
        table: Integers = np.concatenate(tables) if len(tables) > 1 else tables[0]
        return table.take(self._order(), 0)

    def sizes(self) -> tuple[int, ...]:
        """Those that its arrays have in common, and `VARIES` for the others."""
        if self.kind.dtype is None:
            return (VARIES,)
        if not (rank := len(self.kind.sizes)):
            return ()
        shapes = {
            core.view(address, length).tobytes()
            for address, length in self.extents()[:, :2].tolist()
        }
        found = np.frombuffer(b"".join(shapes), np.int64).reshape(-1, rank)
        return tuple(int(size[0]) if len(set(size)) == 1 else VARIES for size in found.T)

    def flat(self) -> list[bytes]:
        pairs = self.extents().reshape(-1, 2, 2).tolist()
        return [b"".join(core.view(*extent) for extent in pair) for pair in pairs]


class Gatherer:
    """Copies ragged arrays into one, in a single pass. A missing array counts as an empty one."""

    def __init__(self, backend: Backend, ragged: Ragged) -> None:
        self._backend, self._ragged, self._table = backend, ragged, ragged.extents()
        (self._dtype, sizes), count = ragged.kind, len(self._table)
        shapes = self.shapes = np.empty((count, len(sizes)), np.int64)
        arguments = count, len(sizes), self._dtype.itemsize, shapes.ctypes.data
        if not core.ragged_shapes(self._table.ctypes.data, *arguments):
            message = "a stored ragged value is damaged; load a checkpoint, or empty()"
            raise OSError(errno.EBADMSG, message)

        self.differing = [0]  # the dimensions in which these arrays differ
        if len(sizes) > 1:
            is_missing = shapes[:, 0] == MISSING
            present = shapes[~is_missing]
            self.differing = (present != present[:1]).any(0).nonzero()[0].tolist()
            shapes[is_missing] = present[0] if len(present) else sizes
        # Those in which any have differed, so that all batches are laid out alike.
        known = {dim for dim, size in enumerate(sizes) if size == VARIES}
        self.varying = sorted(known.union(self.differing)) or [0]
        self.dim = (self.differing or self.varying)[0]
        if len(sizes) > 1:
            shapes[is_missing, self.dim] = 0
        np.maximum(shapes, 0, out=shapes)

    def packed(self) -> tuple[Any, Integers]:
        """All elements in one dimension, and how many each array has."""
        counts = self.shapes.prod(1)
        return self._gathered((int(counts.sum()),), 0, _starts(counts), None), counts

    def padded(self, is_left: bool, padding: Any) -> Any:
        """`padding` is an array of one element."""
        sizes = self.shapes.max(0, initial=0)
        volume = math.prod(shape := sizes.tolist())
        starts = np.arange(len(self.shapes)) * volume
        if is_left:
            starts += (sizes - self.shapes) @ _strides(shape)
        return self._gathered((*self._ragged.shape, *shape), len(shape), starts, padding)

    def concatenated(self) -> tuple[Any, Integers]:
        """Along `dim`, the only one that may differ; and where each array starts, and all end."""
        offsets = np.zeros(len(self.shapes) + 1, np.int64)
        self.shapes[:, self.dim].cumsum(out=offsets[1:])
        shape = self.shapes.max(0, initial=0).tolist()
        shape[self.dim] = int(offsets[-1])
        starts = offsets * math.prod(shape[self.dim + 1 :])
        return self._gathered(tuple(shape), len(shape), starts, None), offsets

    def _gathered(self, shape: tuple[int, ...], rank: int, starts: Integers, padding: Any) -> Any:
        backend, sizes = self._backend, np.array(shape[len(shape) - rank :], np.int64)
        array = backend.empty(shape, self._dtype)
        target = backend.address(array), array.nbytes, self._dtype.itemsize, rank, sizes.ctypes.data
        values = self._table.ctypes.data, len(self._table), self.shapes.ctypes.data
        pad = 0 if padding is None else backend.address(padding)
        core.ragged_gather(*values, starts.ctypes.data, (*target, pad))
        return array


def _starts(counts: Integers) -> Integers:
    starts: Integers = counts.cumsum() - counts
    return starts


def _strides(shape: list[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
