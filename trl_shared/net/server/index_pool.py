"""The indexes that a service keeps for its clients' samplers."""

import threading
from typing import Any

from trl_shared.ring.local.index import LocalIndex
from trl_shared.ring.local.ring import LocalRing
from trl_shared.ring.sampler_index import EpisodeColumns, SamplerParams

MAX_INDEXES = 8


class IndexPool:
    """Clients with the same settings share an index, and none needs to say that it has left."""

    def __init__(self, ring: LocalRing) -> None:
        self._ring = ring
        self._lock = threading.Lock()
        # By its settings, each index and its client if it has had only one. The oldest come first.
        self._indexes: dict[Any, tuple[LocalIndex, str]] = {}

    def get(
        self, who: str, prioritized: bool, episodes: EpisodeColumns | None, params: SamplerParams
    ) -> LocalIndex:
        key = (
            prioritized,
            episodes,
            params.length,
            params.right,
            params.strict,
            params.alpha,
            params.eps,
        )
        with self._lock:
            found = self._indexes.pop(key, None)
            index, user = found or self._spare(who, prioritized, episodes)
            self._indexes[key] = index, who if user == who else ""
        return index

    def _spare(
        self, who: str, prioritized: bool, episodes: EpisodeColumns | None
    ) -> tuple[LocalIndex, str]:
        # A client that schedules alpha takes its index along, rather than leave one at each step.
        for key, (index, last) in self._indexes.items():
            if last == who and index.kind == (prioritized, episodes):
                return self._indexes.pop(key)
        if len(self._indexes) == MAX_INDEXES:
            del self._indexes[next(iter(self._indexes))]
        return self._ring.new_index(prioritized, episodes), who
