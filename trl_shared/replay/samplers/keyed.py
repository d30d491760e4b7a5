"""What the samplers that go by a value in each row have in common."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from trl_shared.replay.samplers.base import IndexedSampler, Sample
from trl_shared.replay.samplers.key_index import KeyIndex
from trl_shared.replay.samplers.offers import Chooser, Offer, Taken
from trl_shared.ring.errors import NoRows, ShutDown
from trl_shared.ring.sampler_index import Integers
from trl_shared.rows.dense import as_bits
from trl_shared.rows.layout import TensorLayout
from trl_shared.rows.rows import DrawContext, Rows
from trl_shared.runtime.deadline import DEFAULT_TIMEOUT, Deadline
from trl_shared.tensors.allocators import new_integers

_T = TypeVar("_T")


class KeyedSampler(IndexedSampler):
    _key_index: KeyIndex | None = None

    def _column_in(self, layout: TensorLayout) -> int | None:
        raise NotImplementedError

    def _missing_key(self) -> KeyError:
        raise NotImplementedError

    def _keys_of(self, values: Any) -> Any:
        raise NotImplementedError

    def _shape(self, batch_size: int) -> tuple[int, int]:
        """How many groups a batch has, and how many rows each."""
        return batch_size, 1

    def _chooser(self, rows: Rows, size: int, generator: Any, waits: bool) -> "KeyedChooser":
        """`waits` says that the caller would rather wait than take a poorer batch."""
        raise NotImplementedError

    def _drop_index(self) -> None:
        self._key_index = None

    def _column(self, rows: Rows) -> int:
        if (column := self._column_in(rows.layout)) is None:
            column = self._column_in(rows.refresh())
        if column is None:
            raise self._missing_key()
        return column

    def _with_index(self, rows: Rows, work: Callable[[KeyIndex], _T]) -> _T:
        """Catches up first."""
        column = self._column(rows)
        with rows.sampler_lock:
            # Kept only if it has caught up, as a failed attempt may leave it half changed.
            index, self._key_index = self._key_index, None
            if index is None or index.rows is not rows or index.column != column:
                index = KeyIndex(rows, column, self._keys_of)
            index.catch_up()
            try:
                found = work(index)
            except (NoRows, ShutDown):
                self._key_index = index
                raise
            self._key_index = index
            return found

    def _read(
        self, rows: Rows, batch_size: int, context: DrawContext, waits: bool = False
    ) -> Sample:
        count, size = self._shape(batch_size)
        chooser = self._chooser(rows, size, context[0], waits)

        def draw() -> Taken:
            return rows.retry_if_emptied(lambda: _take(chooser, count))

        return chooser.counted(batch_size, draw) if context[2] else chooser.as_sample(draw())

    def can_sample(self, storage: Any, batch_size: int) -> bool:
        rows, (count, size) = self._rows_of(storage), self._shape(batch_size)
        return self._chooser(rows, size, None, True).can_offer(count)

    def mark_update(self, index: Any, *, storage: Any = None) -> None:
        """The index notices edits by itself."""

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_key_index": None}


class KeyedChooser(Chooser):
    def __init__(self, sampler: Any, rows: Rows, generator: torch.Generator | None) -> None:
        super().__init__(rows)
        self.sampler, self._generator = sampler, generator

    def _choose(self, index: KeyIndex, count: int, fills: bool) -> tuple[Integers, Integers]:
        """The buckets, and for each a row of places."""
        raise NotImplementedError

    def _has(self, index: KeyIndex, count: int) -> bool:
        raise NotImplementedError

    def _random(self) -> np.random.Generator:
        return np.random.default_rng(new_integers(1).random_(generator=self._generator).tolist())

    def can_offer(self, count: int) -> bool:
        rows = self.rows

        def attempt() -> bool:
            return bool(self.sampler._with_index(rows, lambda index: self._has(index, count)))

        return rows.known_layout is not None and rows.retry_if_emptied(attempt)

    def offer(self, count: int, fills: bool) -> Offer:
        def choose(index: KeyIndex) -> Offer:
            buckets, places = self._choose(index, count, fills)
            laps, cells = np.divmod(places, index.cells)
            return Offer(cells, laps, {"key": index.keys[buckets]})

        found: Offer = self.sampler._with_index(self.rows, choose)
        return found

    def still_fit(self, offer: Offer, tensors: list[Any]) -> Any:
        column = self.sampler._column_in(self.rows.layout_of(tensors))
        keys = self.sampler._keys_of(tensors[column]).reshape(offer.cells.shape)
        if keys.dtype != offer.tags["key"].dtype:  # the column has been widened
            return False
        return (keys == offer.tags["key"][:, None]).all(1)


def _take(chooser: Chooser, count: int) -> Taken:
    """Replaces only the groups that have gone, as busy writers could starve a whole batch."""
    taken, is_intact = chooser.read(chooser.offer(count, True))
    deadline = None
    while not is_intact.all():
        if not (deadline := deadline or Deadline(DEFAULT_TIMEOUT)).interval():
            raise TimeoutError(
                f"for {DEFAULT_TIMEOUT} s, writers replaced the rows that were chosen before they "
                "could be read; use a larger buffer"
            )
        offer, gaps = chooser.offer(count, True), np.flatnonzero(~is_intact)
        if not chooser.is_random:
            taken, is_intact = chooser.read(offer)
            continue
        order = np.argsort(~chooser.are_new(offer, taken.offer[is_intact]), kind="stable")
        more, is_good = chooser.read(offer[order[: gaps.size]])
        if len(more.tensors) != len(taken.tensors):  # a late column has come
            taken, is_intact = chooser.read(offer)
            continue
        _put(taken, gaps[: len(is_good)], more)
        is_intact[gaps[: len(is_good)]] = is_good
    return taken


def _put(taken: Taken, groups: Integers, more: Taken) -> None:
    ours, theirs = taken.offer, more.offer
    rows = torch.from_numpy(np.arange(ours.cells.size).reshape(ours.cells.shape)[groups].ravel())
    for target, source in zip(taken.tensors, more.tensors, strict=True):
        as_bits(target)[rows] = as_bits(source)
    ours.cells[groups], ours.generations[groups] = theirs.cells, theirs.generations
    for name, values in ours.tags.items():
        values[groups] = theirs.tags[name]
