"""Many lists of integers in one array, so that NumPy can change or pick from all at once."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trl_shared.ring.sampler_index import Integers


class Buckets:
    """Each keeps its items in the order in which they came."""

    def __init__(self) -> None:
        self.sizes, self._starts, self._ends = np.zeros((3, 0), np.int64)
        self._items, self._used = np.empty(0, np.int64), 0

    def reserve(self, count: int) -> None:
        """Makes sure of so many buckets."""
        more = max(0, count - len(self.sizes))
        arrays = self.sizes, self._starts, self._ends
        self.sizes, self._starts, self._ends = (np.pad(array, (0, more)) for array in arrays)

    def at(self, buckets: Any, positions: Any) -> Integers:
        found: Integers = self._items[self._starts[buckets] + positions]
        return found

    def of(self, buckets: Integers) -> Integers:
        """All of their items."""
        return self._items[_ranges(self._starts[buckets], self.sizes[buckets])]

    def append(self, owners: Integers, items: Integers) -> None:
        order = owners.argsort(kind="stable")
        buckets, counts = _counted(owners[order])
        sizes = self.sizes[buckets]
        if (is_full := self._starts[buckets] + sizes + counts > self._ends[buckets]).any():
            self._move(buckets, (2 * sizes + counts), is_full)
        self._items[_ranges(self._starts[buckets] + sizes, counts)] = items[order]
        self.sizes[buckets] += counts

    def remove(self, owners: Integers, is_kept: Callable[[Integers], Any] | None) -> Integers:
        """Removes an item for each of `owners`: the oldest, or else those that are not kept.

        Returns the buckets that are empty now.
        """
        buckets, counts = _counted(np.sort(owners))
        items = self.of(buckets) if is_kept else None
        self._starts[buckets] += counts
        self.sizes[buckets] -= counts
        if is_kept and items is not None:
            self._items[_ranges(self._starts[buckets], self.sizes[buckets])] = items[is_kept(items)]
        return buckets.compress(self.sizes[buckets] == 0)

    def _move(self, buckets: Integers, rooms: Integers, is_full: Any) -> None:
        """Moves the full ones to the end, or if that has no room, all to a new array."""
        if self._used + rooms[is_full].sum() <= len(self._items):
            buckets, rooms, items = buckets[is_full], rooms[is_full], self._items
        else:
            every = self.sizes.copy()
            every[buckets] = rooms
            buckets, rooms, self._used = np.arange(len(every)), every, 0
            items = np.empty(2 * (int(rooms.sum()) + len(rooms)), np.int64)
        ends = self._used + rooms.cumsum()
        items[_ranges(ends - rooms, self.sizes[buckets])] = self.of(buckets)
        self._starts[buckets], self._ends[buckets] = ends - rooms, ends
        self._items, self._used = items, int(ends[-1])


def _counted(ordered: Integers) -> tuple[Integers, Integers]:
    """The distinct values, and how often each comes."""
    edges = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1], [True]]))
    return ordered[edges[:-1]], edges[1:] - edges[:-1]


def _ranges(starts: Integers, sizes: Integers) -> Integers:
    shifts: Integers = (starts - sizes.cumsum() + sizes).repeat(sizes)
    return shifts + np.arange(len(shifts))
