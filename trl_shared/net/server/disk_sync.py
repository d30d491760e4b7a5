"""Syncs a served ring's disk in a thread, so that other clients go on meanwhile."""

import threading
import time

from trl_shared.ring.local.ring import LocalRing


class DiskSync:
    def __init__(self, ring: LocalRing) -> None:
        self._ring = ring
        self._lock = threading.Lock()
        self._is_syncing = False
        self._synced = -1  # when the last sync that has ended began
        self._error: Exception | None = None

    def poll(self, since: int | None) -> int | None:
        """Returns what to ask with next, or None once a sync that began after the first call has
        ended. That is a time, which every worker of the server can compare."""
        with self._lock:
            now = time.monotonic_ns()
            since = now if since is None else min(since, now)
            if self._synced >= since:
                if self._error:
                    raise self._error
                return None
            if not self._is_syncing:
                threading.Thread(target=self._persist, args=[now], daemon=True).start()
                self._is_syncing = True
            return since

    def _persist(self, start: int) -> None:
        failure = None
        try:
            self._ring.persist()
        except Exception as error:
            failure = error
        with self._lock:
            self._error, self._synced, self._is_syncing = failure, start, False
