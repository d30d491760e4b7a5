"""The offers of single rows that a budget of tokens takes from, for each way of drawing."""

import heapq
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from trl_shared.replay.samplers.base import Sample
from trl_shared.replay.samplers.epochs import Epochs
from trl_shared.replay.samplers.offers import Chooser, Offer
from trl_shared.replay.units.expansion import Anchors
from trl_shared.ring import admission, queues
from trl_shared.ring.errors import no_rows_to_sample
from trl_shared.ring.sampler_index import Integers
from trl_shared.rows import indexing
from trl_shared.rows.rows import Rows

TOKENS = "trl_shared.tokens"  # the tag of each group's length


def _as_they_are(rows: Rows, cells: Any) -> Offer:
    generations = rows.read(cells, [], True)[1]
    return Offer(cells.numpy()[:, None], generations.numpy()[:, None])


class Uniform(Chooser):
    is_distinct = False

    def __init__(self, rows: Rows, generator: torch.Generator | None) -> None:
        super().__init__(rows)
        self._generator = generator

    def offer(self, count: int, fills: bool) -> Offer:
        if not self.rows.store.size():
            raise no_rows_to_sample()
        return _as_they_are(self.rows, indexing.any_cells(self.rows, count, self._generator))


class BySampler(Chooser):
    is_distinct = False

    def __init__(self, rows: Rows, sampler: Any, draw: Callable[[int], Sample]) -> None:
        super().__init__(rows)
        self.sampler, self._draw = sampler, draw

    def offer(self, count: int, fills: bool) -> Offer:
        drawn = Anchors.of(self.rows, self._draw(count), None)
        tags = {
            name: np.broadcast_to(value, (len(drawn.cells), *np.shape(value)[1:]))
            for name, value in drawn.info.items()
        }
        return Offer(drawn.cells[:, None], drawn.generations[:, None], tags)

    def info(self, offer: Offer) -> dict[Any, Any]:
        return {name: torch.from_numpy(tag) for name, tag in offer.tags.items() if name != TOKENS}


class QueuedRows(Chooser):
    """One shard gives the whole batch, as a claim is atomic within one."""

    is_random = False

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows)
        states = [ring.state() for ring in rows.store.rings]
        number = int(np.argmax([state.cursor - state.head for state in states]))
        self._ring, self._state = rows.store.rings[number], states[number]
        self._first_slot = getattr(rows.store, "offsets", [0])[number]

    def offer(self, count: int, fills: bool) -> Offer:
        if not (tickets := queues.oldest(self._ring, self._state, count)).size:
            raise admission.not_yet(self.rows.store, 1)
        laps, slots = np.divmod(tickets[:, None], self._ring.settings.max_size)
        return Offer(slots + self._first_slot, laps, {"ticket": tickets})

    def claim(self, offer: Offer) -> None:
        self._ring.use(offer.tags["ticket"], self._state.restarts)


class EpochRows(Chooser):
    """Every rank reads the same lengths, and so divides the rows alike."""

    is_random = False

    def __init__(self, rows: Rows, epochs: Epochs, sampler: Any, generator: Any) -> None:
        super().__init__(rows)
        self.epochs, self._sampler, self._generator, self._count = epochs, sampler, generator, 0

    def offer(self, count: int, fills: bool) -> Offer:
        rows, counts = self.rows, self.rows.store.counts()
        if not counts.size:
            raise no_rows_to_sample()
        if self.epochs.is_due(source := (rows.store.id, counts.restarts, counts.size)):
            size = rows.store.transitions(counts.size)
            self.epochs.begin(source, size, self._sampler.shuffle, self._generator)
        return _as_they_are(
            rows, indexing.cells_at(rows, torch.from_numpy(self.epochs.left[:count]))
        )

    def share(self, lengths: Integers, tokens: int) -> tuple[Integers, int]:
        """This rank's rows, and how many all ranks take."""
        (rank, ranks), left = self.epochs.world, len(self.epochs.left)
        owners = _packed(lengths, tokens, ranks)
        # The last batches must have a row for each rank, so these may leave them some.
        if 0 < left - len(owners) < ranks <= left - ranks:
            owners = owners[: left - ranks]
        order = np.argsort(-lengths[: len(owners)], kind="stable")
        if len(longest_first := _packed(lengths[order], tokens, ranks)) == len(owners):
            owners[order] = longest_first
        self._count = len(owners)
        return np.flatnonzero(owners == rank), self._count

    def advance(self) -> None:
        self.epochs.skip(self._count, self._sampler, self.epochs.world.size)


def _packed(lengths: Integers, tokens: int, ranks: int) -> Integers:
    """Each row goes to the rank that has the fewest tokens, until one does not fit there."""
    loads, owners = [(0, 0, rank) for rank in range(ranks)], []
    for length in lengths.tolist():
        load, count, rank = loads[0]
        if load + length > tokens:
            break
        heapq.heapreplace(loads, (load + length, count + 1, rank))
        owners.append(rank)
    return np.array(owners, np.int64)
