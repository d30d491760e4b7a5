"""The indexes that a service keeps for its clients' samplers."""

import threading
from typing import Any

from trl_shared.ring.draws import Marks, Rule
from trl_shared.ring.index import Index
from trl_shared.ring.ring import Ring

MAX_INDEXES = 8


class IndexPool:
    """Clients with the same settings share an index, and none needs to say that it has left."""

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._lock = threading.Lock()
        # By its settings, each index and its client if it has had only one. The oldest come first.
        self._indexes: dict[Any, tuple[Index, str]] = {}

    def get(self, who: str, prioritized: bool, marks: Marks | None, rule: Rule) -> Index:
        key = prioritized, marks, rule.length, rule.right, rule.strict, rule.alpha, rule.eps
        with self._lock:
            found = self._indexes.pop(key, None)
            index, user = found or self._spare(who, prioritized, marks)
            self._indexes[key] = index, who if user == who else ""
        return index

    def _spare(self, who: str, prioritized: bool, marks: Marks | None) -> tuple[Index, str]:
        # A client that schedules alpha takes its index along, rather than leave one at each step.
        for key, (index, last) in self._indexes.items():
            if last == who and index.kind == (prioritized, marks):
                return self._indexes.pop(key)
        if len(self._indexes) == MAX_INDEXES:
            del self._indexes[next(iter(self._indexes))]
        return self._ring.new_index(prioritized, marks), who
