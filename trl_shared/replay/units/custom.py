"""A user's own sample unit, which knows only of slots."""

from typing import Any

import numpy as np

from trl_shared.replay.units.expansion import Anchors, Expanded, Expansion
from trl_shared.rows import indexing


class Checked(Expansion):
    """Such a unit takes neighbouring slots for neighbouring steps. That holds for a row if it is as
    far from its anchor in their writer's stream as it is in the ring."""

    def __init__(self, unit: Any) -> None:
        self._unit = unit

    def expand(self, storage: Any, anchors: Anchors) -> Expanded:
        rows, rings, count = storage._rows, storage._rows.store.rings, len(anchors.cells)
        states = [ring.state() for ring in rings]
        index, info = self._unit.expand(anchors.labels["index"], dict(anchors.info), storage)
        data, generations = indexing.take(rows, index, rows.pool)
        places = indexing.places(rows, index, generations)
        if places is None or places.ndim != 1 or len(places) % count:
            raise self._refusal(
                "it does not return equally many transitions for each anchor, in order, so they "
                "cannot be checked"
            )
        info = {**info, "index": index, "index_generation": generations}

        capacity, lanes = rows.layout.schema.capacity, rows.layout.lane_count
        read = places.numpy().reshape(count, -1)
        own = anchors.generations * capacity * lanes + anchors.cells
        offsets = read // lanes - own[:, None] // lanes
        found = self.locate(rows, anchors, offsets)
        is_wrong = (found.generations * capacity * lanes + found.cells != read).any(1)

        # The unit has not seen a row that came since it began, and the index lacks one that went.
        has_raced = np.zeros(count, bool)
        laps, slots = np.divmod(read // lanes, capacity)
        for ring, before, start in zip(
            rings, states, getattr(rows.store, "offsets", [0]), strict=False
        ):
            size = -(-ring.settings.max_size // lanes)
            tickets, is_here = (
                laps * size + slots - start,
                (start <= slots) & (slots < start + size),
            )
            is_stale = (tickets >= before.cursor) | (tickets < ring.state().floor)
            has_raced |= (is_here & is_stale).any(1)
        has_raced |= found.before < 0
        if (is_wrong & ~has_raced).any():
            raise self._refusal(
                "it returned a row that is not at that distance from its anchor among their "
                "writer's steps, as writers' rows are interleaved"
            )
        return Expanded(data, info, np.full(count, not has_raced.any()))

    def _refusal(self, reason: str) -> TypeError:
        return TypeError(
            f"{type(self._unit).__name__} cannot be right on a SharedStorage: {reason}; use "
            "Sequence, SubgoalTriplet or trl_shared.NStep, or write whole episodes as single rows"
        )
