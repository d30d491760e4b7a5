"""Gives out a queue's rows in whole groups, the oldest first."""

import contextlib
import time
import warnings
from typing import Any, NamedTuple

import numpy as np

from trl_shared.replay.samplers.key_index import KeyIndex
from trl_shared.replay.samplers.keyed import KeyedChooser
from trl_shared.replay.samplers.offers import Offer
from trl_shared.ring import queues
from trl_shared.ring.errors import Limited, NoRows, ShutDown
from trl_shared.ring.sampler_index import Integers
from trl_shared.rows.rows import Rows

PATIENCE = 1.0  # seconds for which a full queue waits for the rest of its oldest groups


class Stall(NamedTuple):
    """Writers have waited for room since this time, and none has written."""

    cursor: int
    since: float


class QueuedGroups(KeyedChooser):
    is_random = False

    def __init__(self, sampler: Any, rows: Rows, size: int) -> None:
        super().__init__(sampler, rows, None)
        self._size, self._restarts = size, 0
        (self._ring,) = rows.store.rings

    def _has(self, index: KeyIndex, count: int) -> bool:
        return bool(len(self._ready(index, count, True)))

    def _choose(self, index: KeyIndex, count: int, fills: bool) -> tuple[Integers, Integers]:
        state = index.changes[0].state
        if not len(tickets := self._ready(index, count, fills)):
            if state.shut_down:
                raise ShutDown()
            raise NoRows(
                f"Fewer than {count if fills else 1} groups have {self._size} rows. To wait for "
                "them, pass wait=True."
            )
        self._restarts = state.restarts
        return index.owners[tickets[:, 0] % index.cells], tickets

    def claim(self, offer: Offer) -> None:
        tickets = offer.generations * self.rows.layout.schema.capacity + offer.cells
        self._ring.use(np.sort(tickets, None), self._restarts)

    def _ready(self, index: KeyIndex, count: int, fills: bool) -> Integers:
        """The tickets of a batch's groups. It is short only if no more groups can come."""
        while not (
            are_left := queues.are_left(self._ring, (found := self._oldest(index, count)).ravel())
        ).all():
            index.remove(found.ravel()[~are_left])  # other learners have had them
        if len(found) >= (count if fills else 1) or index.changes[0].state.shut_down:
            return found
        return found if self._unblock(index, found) else found[:0]

    def _oldest(self, index: KeyIndex, count: int) -> Integers:
        state, sizes, size = index.changes[0].state, index.buckets.sizes, self._size
        start, step, ready = state.head, 2 * count * size, dict[int, int]()
        while start < state.cursor and sum(ready.values()) < count:
            owners = index.owners[np.arange(start, min(state.cursor, start + step)) % index.cells]
            owners = owners[owners >= 0]
            owners = owners[sizes[owners] >= size]
            ready.update(zip(owners.tolist(), (sizes[owners] // size).tolist(), strict=True))
            start, step = start + step, 2 * step
        # A key that is used again has several groups.
        turns = [(owner, turn) for owner, most in ready.items() for turn in range(min(most, count))]
        owners, turn = np.array(turns, np.int64).reshape(-1, 2).T[:, :, None]
        tickets = index.buckets.at(owners, turn * size + np.arange(size))
        return tickets[tickets[:, 0].argsort()[:count]]

    def _unblock(self, index: KeyIndex, whole: Integers) -> bool:
        """Drops the unfinished groups that keep writers waiting, as a dead writer's would for ever.

        Returns whether whole groups are in the way too.
        """
        (state, _, awaited), now = index.changes[0], time.monotonic()
        if not state.taken < awaited <= state.inserted:
            return False
        if (stall := self.sampler._stall) is None or stall.cursor != state.cursor:
            stall = self.sampler._stall = Stall(state.cursor, now)
        if now < stall.since + PATIENCE:
            return False
        in_the_way = np.arange(state.head, state.head + awaited - state.taken)
        in_the_way = in_the_way[queues.are_left(self._ring, in_the_way)]
        if (dropped := in_the_way[~np.isin(in_the_way, whole)]).size:
            warnings.warn(
                f"the queue is full, so rows whose groups lack some of their {self._size} members "
                "are dropped; if their writers are only slow, use a larger max_size",
                RuntimeWarning,
                stacklevel=2,
            )
            with contextlib.suppress(Limited):  # another learner was quicker
                self._ring.use(dropped, state.restarts)
        return bool(dropped.size < in_the_way.size)
