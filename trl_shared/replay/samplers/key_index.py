"""A private index of a store's transitions by the value in one column."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from trl_shared.replay.samplers.buckets import Buckets
from trl_shared.ring.growth import columns_by_key
from trl_shared.ring.interface import Changes, Ring
from trl_shared.ring.sampler_index import Integers
from trl_shared.rows.rows import Rows

# From a column of transitions, a NumPy array of keys that compare and hash.
KeysOf = Callable[[Any], Any]

_NONE = -1
_FIRST_STEP, _LONGEST_STEP = 256, 1 << 14  # rows read at a time; text may make them large


class KeyIndex:
    """Its items are *places*: a transition's cell, plus all cells for each lap of its ring."""

    def __init__(self, rows: Rows, column: int, keys_of: KeysOf) -> None:
        self.rows, self.column, self._keys_of = rows, column, keys_of
        self._lanes = rows.layout.lane_count
        self.cells = rows.layout.schema.capacity * self._lanes
        self.changes: list[Changes] = []  # of each ring, at the last catching up
        self._clear()

    def _clear(self) -> None:
        self.buckets = Buckets()
        self.keys: Any = np.empty(0)  # of each bucket
        self.owners: Any = np.full(self.cells, _NONE, np.int32)  # each cell's bucket
        self._by_key: dict[Any, int] = {}
        self._free: list[int] = []
        self._spans = [range(0) for _ in self.rows.store.rings]  # the tickets that it has

    def catch_up(self) -> None:
        """A queue's rows leave the index at its head."""
        store, before = self.rows.store, self.changes
        self.changes = [ring.changes(self._columns_in(ring)) for ring in store.rings]
        for old, new in zip(before, self.changes, strict=False):
            is_edited = min(new.edited, new.state.operation) > old.state.operation
            if is_edited or (store.is_ranked and new.state.written != old.state.written):
                self._clear()

        for number, (state, *_) in enumerate(self.changes):
            old_span, first = self._spans[number], state.head if store.is_queue else state.floor
            if gone := range(old_span.start, min(first, old_span.stop)):
                self.remove(
                    self._places(number, gone), len(store.rings) == 1 and not store.is_queue
                )
            new_span, step = range(max(first, old_span.stop), state.cursor), _FIRST_STEP
            while new_span:
                self._add(self._places(number, new_span[:step]))
                new_span, step = new_span[step:], min(2 * step, _LONGEST_STEP)
            self._spans[number] = range(first, state.cursor)

    def _columns_in(self, ring: Ring) -> list[int]:
        """Shards may number their late columns differently."""
        layout = self.rows.layout
        if ring is self.rows.store:
            return [self.column]
        column = ring.schema and columns_by_key(ring.schema).get(layout.leaves[self.column].key)
        return [column] if isinstance(column, int) else []

    def _places(self, number: int, tickets: range) -> Integers:
        store, lanes = self.rows.store, self._lanes
        places: Integers = np.arange(tickets.start * lanes, tickets.stop * lanes)
        if len(store.rings) == 1:
            return places
        laps, cells = np.divmod(places, -(-store.rings[number].settings.max_size // lanes) * lanes)
        first: int = getattr(store, "offsets", [0])[number] * lanes
        shifted: Integers = laps * self.cells + cells + first
        return shifted

    def _add(self, places: Integers) -> None:
        laps, cells = np.divmod(places, self.cells)
        (values,), generations = self.rows.read(torch.from_numpy(cells), [self.column], True)
        keys = self._keys_of(values)
        # A row that has been replaced meanwhile is left out, and its successor comes next time.
        if not (is_same := self.rows.store.laps(generations.numpy()) == laps).all():
            places, cells, keys = places[is_same], cells[is_same], keys[is_same]
        if places.size:
            is_first = np.concatenate([[True], keys[1:] != keys[:-1]])
            owners = self._buckets_of(keys[is_first])[is_first.cumsum() - 1]
            self.owners[cells] = owners
            self.buckets.append(owners, places)

    def _buckets_of(self, keys: Any) -> Integers:
        known, hashable = self._by_key, keys.tolist()
        for key in hashable:
            if key not in known:
                known[key] = self._free.pop() if self._free else len(known)
        if len(known) > len(self.keys):
            old, self.keys = self.keys, np.zeros(len(known) + len(known) // 4, keys.dtype)
            if len(old):
                self.keys[: len(old)] = old
            self.buckets.reserve(len(self.keys))
        buckets = np.array([known[key] for key in hashable])
        self.keys[buckets] = keys
        return buckets

    def remove(self, places: Integers, are_oldest: bool = False) -> None:
        cells = places % self.cells
        owners = self.owners[cells]
        self.owners[cells] = _NONE
        if (owners := owners[owners != _NONE]).size:
            empty = self.buckets.remove(owners, None if are_oldest else self._has)
            self._free += map(self._by_key.pop, self.keys[empty].tolist())

    def _has(self, places: Integers) -> Any:
        return self.owners[places % self.cells] != _NONE
