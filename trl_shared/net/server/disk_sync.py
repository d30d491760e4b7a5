"""Syncs a served ring's disk in a thread, so that other clients go on meanwhile."""

import threading

from trl_shared.ring.local.ring import LocalRing


class DiskSync:
    def __init__(self, ring: LocalRing) -> None:
        self._ring = ring
        self._lock = threading.Lock()
        self._begun = self._ended = 0
        self._error: Exception | None = None

    def poll(self, number: int | None) -> int | None:
        """Returns the number to ask with next, or None once a sync that began after the first
        call has ended."""
        with self._lock:
            number = self._begun + 1 if number is None else min(number, self._begun + 1)
            if self._ended >= number:
                if self._error:
                    raise self._error
                return None
            if self._begun == self._ended:
                threading.Thread(target=self._persist, daemon=True).start()
                self._begun += 1
            return number

    def _persist(self) -> None:
        failure = None
        try:
            self._ring.persist()
        except Exception as error:
            failure = error
        with self._lock:
            self._error, self._ended = failure, self._begun
