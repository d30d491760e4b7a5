"""Stores the values that vary in size, in files of one size, each written once and then removed.

A writer takes the next bytes, writes them, and commits rows that point to them. Nothing is ever
written twice, so a writer that is paused or killed spoils no other's bytes (G3, G4).
"""

import contextlib
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trl_shared._native import core
from trl_shared.ring.blobs import Blobs, Extents
from trl_shared.ring.local.compaction import HeapRing, vacate
from trl_shared.ring.schema import LZ4, TEXT, WORD, Schema, Settings
from trl_shared.shm.records import damaged, open_own
from trl_shared.shm.reserve import reserve

FILE = "heap"
_HEAD, _BARRIER, _FREED, _ENDS = 0, 1, 2, 8  # the words of `Heap` in layout.h
_SPARE, _TEXT_PER_TRANSITION = 1 << 30, 4096
_PASSES = 16  # each makes room for this share of the budget


def budget_of(settings: Settings, schema: Schema) -> int:
    """By default, only text or edits can fill it. A heap takes memory only as it is used."""
    cells = schema.capacity * schema.lane_count
    sizes = [schema.capacity * column.width for column in schema.columns if column.codec == LZ4]
    # LZ4 can make bytes a little longer, and a batch's are freed only with its last row.
    for_tensors = 2 * sum(size + 16 * cells for size in sizes)
    for_text = _TEXT_PER_TRANSITION * cells * any(c.codec == TEXT for c in schema.columns)
    return settings.heap_size or _SPARE + for_text + for_tensors


def _geometry(budget: int) -> tuple[int, int]:
    """The bytes in a chunk, and how many chunks have an end of their own."""
    chunk = min(budget // 32, 1 << 20)
    return chunk, 2 * (budget // chunk) + 64


def files(settings: Settings, schema: Schema) -> dict[str, int]:
    return (
        {FILE: WORD * (_ENDS + _geometry(budget_of(settings, schema))[1])} if schema.coded else {}
    )


class Heap:
    def __init__(self, folder: Path, settings: Settings, schema: Schema) -> None:
        self.budget = budget_of(settings, schema)
        self._folder, self._prefix = folder, f"{folder}/chunk-"
        self._chunk, self._ends = _geometry(self.budget)
        try:
            with open(open_own(folder / FILE, os.O_RDWR), "r+b") as file:
                self._words = np.frombuffer(
                    mmap.mmap(file.fileno(), WORD * (_ENDS + self._ends)), np.int64
                )
        except (FileNotFoundError, ValueError):
            raise damaged(folder, "its heap is missing or cut short") from None
        self._address: int = self._words.ctypes.data
        # Far more than all the writes that can be under way would take. Freeing it would hang.
        barrier, most = self._word(_BARRIER) * self._chunk, 1024 * self.budget + (4 << 20)
        freed, head = self._word(_FREED) * self._chunk, self._word(_HEAD)
        if not (0 <= freed <= head and barrier <= head and self.used <= most):
            raise damaged(folder, "its heap's bounds")

    def allow_for(self, settings: Settings, schema: Schema) -> None:
        """Late columns raise the default budget. Chunks may then share an end, which is safe."""
        self.budget = max(self.budget, budget_of(settings, schema))

    def _word(self, number: int) -> int:
        return core.add_to(self._address + WORD * number, 0)

    def _raise(self, number: int, value: int) -> None:
        core.raise_to(self._address + WORD * number, value)

    @property
    def used(self) -> int:
        freed = self._word(_FREED)  # first, so that the difference is never negative
        return self._word(_HEAD) - freed * self._chunk

    def _pieces(self, offset: int, length: int) -> Iterator[tuple[int, int, int]]:
        """Each chunk that those bytes touch, with their place and their length in it."""
        while length:
            chunk, place = divmod(offset, self._chunk)
            yield chunk, place, (size := min(length, self._chunk - place))
            offset, length = offset + size, length - size

    def _remove(self, chunk: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self._prefix}{chunk}")

    # Writing

    def check_fits(self, size: int) -> None:
        if size > self.budget:
            raise ValueError(
                f"this batch's text and compressed values take {size:,} bytes, but the heap holds "
                f"{self.budget:,}; write smaller batches, or give the buffer a larger heap_size"
            )

    def store(self, blobs: Blobs, columns: list[Extents], cursor: int) -> Extents | None:
        """Writes the values, and points their extents to them. Returns the rows' lease."""
        if not (data := blobs.join(columns)).size:
            for extents in columns:
                extents[:] = 0
            return None
        start = offset = core.add_to(self._address, data.size) - data.size
        pieces = list(self._pieces(start, data.size))
        # Mark the chunks in use, so that they are not freed before the commit.
        for chunk, _, _ in pieces:
            self._raise(_ENDS + chunk % self._ends, cursor + 1)
        if len(pieces) > 1 or not pieces[0][1]:
            reserve(self._folder, {}, spare=data.size + self._chunk)  # G7
        for chunk, place, size in pieces:
            with open(
                os.open(f"{self._prefix}{chunk}", os.O_WRONLY | os.O_CREAT, 0o600), "wb"
            ) as f:
                f.seek(place)
                f.write(data[:size].data)
            if chunk < self._word(_FREED):  # while this process was paused
                self._remove(chunk)
            data = data[size:]
        for extents in columns:
            extents[:, 0] = offset + np.cumsum(extents[:, 1]) - extents[:, 1]
            offset += int(extents[:, 1].sum())
        return np.array([self._address, self._ends, pieces[0][0], pieces[-1][0]], np.int64)

    def trim(self, ring: HeapRing, coming: int = 0) -> None:
        """Frees the chunks that no row needs, and then enough to be within the budget."""
        for _ in range(_PASSES):
            while self._free_oldest(ring, coming):
                pass
            if not self._is_over(self._word(_FREED), 0) or ring.is_queue:
                return
            room = self.budget - self.budget // _PASSES
            goal = (self._word(_HEAD) - room) // self._chunk
            self._raise(_BARRIER, goal)
            if not vacate(ring, goal * self._chunk, room):
                return
            self._free_below(goal)

    def _is_over(self, chunk: int, coming: int) -> bool:
        return (chunk + 1) * self._chunk <= self._word(_HEAD) + coming - self.budget

    def _free_oldest(self, ring: HeapRing, coming: int) -> bool:
        """A queue drops the rows that it has given out, if it needs their room."""
        if (chunk := self._word(_FREED)) >= self._word(_HEAD) // self._chunk:
            return False
        end = _ENDS + chunk % self._ends
        may_evict = ring.is_queue and self._is_over(chunk, coming)
        if not may_evict and self._word(end) > ring.state().floor:
            return False
        self._raise(_BARRIER, chunk + 1)  # first: see hold_chunks in write.c
        floor = self._word(end)
        if is_free := floor <= ring.state().floor or (may_evict and ring.evict(floor)):
            self._free_below(chunk + 1)
        return is_free

    def _free_below(self, goal: int) -> None:
        first = self._word(_FREED)
        self._remove(first - 1)  # which a killed process may have left
        for chunk in range(first, goal):
            self._raise(_FREED, chunk + 1)
            self._remove(chunk)

    def make_room(self, ring: HeapRing, size: int) -> bool:
        """For a queue, which evicts only the rows that have been taken."""
        self.trim(ring, size)
        return self.used + size < self.budget + self._chunk

    # Reading

    def fetch(self, blobs: Blobs, columns: list[Extents]) -> bool:
        """Reads the values of a ring's extents into `blobs`. False if any row has gone."""
        if not columns or not (extents := np.concatenate(columns)).size:
            return True
        if extents.min() < 0 or (extents[:, 0] > self._word(_HEAD) - extents[:, 1]).any():
            raise damaged(self._folder, "a row points outside the heap")
        order = np.argsort(extents[:, 0])  # the oldest are in most danger
        if (values := self._read(extents[order].tolist())) is None:
            return False
        extents[order] = blobs.put(values)
        for column in columns:
            column[:], extents = extents[: len(column)], extents[len(column) :]
        return True

    def _read(self, extents: list[list[int]]) -> list[bytes] | None:
        values: list[bytes] = []
        current, fd = -1, -1
        try:
            for offset, length in extents:
                value, chunk = b"", offset // self._chunk
                for chunk, place, size in self._pieces(offset, length):
                    if chunk != current:
                        fd, before = os.open(f"{self._prefix}{chunk}", os.O_RDONLY), fd
                        if before >= 0:
                            os.close(before)
                        # G2: a paused writer can make a freed chunk's file again, with holes.
                        if (current := chunk) < self._word(_FREED):
                            return None
                    value += os.pread(fd, size, place)
                if len(value) != length:
                    raise FileNotFoundError
                values.append(value)
        except FileNotFoundError:
            if chunk < self._word(_FREED):
                return None
            raise damaged(self._folder, "a chunk of the heap is missing or cut short") from None
        finally:
            if fd >= 0:
                os.close(fd)
        return values
