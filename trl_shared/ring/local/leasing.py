"""Writes of rows whose values go to a heap."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trl_shared._native import core
from trl_shared.ring.blobs import Blobs, Extents, extents_in
from trl_shared.ring.local.heap import Heap
from trl_shared.ring.local.mapping import MappedRing

_TRIES = 4
_TRIAL = np.zeros(4, np.int64)  # a lease with no heap


class Leasing:
    """Stands in for a native write of `count` rows from `start`, and first stores their values."""

    def __init__(
        self,
        ring: MappedRing,
        heap: Heap,
        blobs: Blobs,
        write: Callable[..., Any],
        start: int,
        count: int,
    ) -> None:
        self._ring, self._heap, self._write = ring, heap, write
        self._blobs, self._start, self._count = blobs, start, count
        self._stored: tuple[list[int], Extents | None, Any] | None = None

    def _extents(self, sources: list[int]) -> list[Extents]:
        return extents_in(self._ring.require_schema(), sources, self._count, start=self._start)

    def __call__(self, sources: list[int], _: int, *rest: int) -> Any:
        # A write that must wait would otherwise use up the heap, each time that it is sent again.
        if not self._stored and (trial := self._write(sources, _TRIAL.ctypes.data, *rest))[0]:
            return trial
        for _ in range(_TRIES):
            addresses, lease, _memory = self._stored = self._stored or self._store(sources)
            reply = self._write(addresses, 0 if lease is None else lease.ctypes.data, *rest)
            if reply[0] != core.STALE:
                return reply
            self._stored = None
        return core.CONTENDED, 0, 0

    def _store(self, sources: list[int]) -> tuple[list[int], Extents | None, Any]:
        """The caller's extents stay as they are, for another attempt."""
        ring, schema, addresses, memory = self._ring, self._ring.require_schema(), list(sources), []
        for column in schema.coded:
            if column < len(sources) and sources[column]:
                memory.append(
                    np.empty((self._start + self._count, schema.widths[column]), np.uint8)
                )
                addresses[column] = memory[-1].ctypes.data
        for own, given in zip(
            copies := self._extents(addresses), self._extents(sources), strict=True
        ):
            own[:] = given
        return (
            addresses,
            ring.use_files(self._heap.store, self._blobs, copies, ring.state().cursor),
            memory,
        )
