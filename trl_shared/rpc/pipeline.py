"""Lets a writer go on while its batches travel. Those that pile up meanwhile go as one request."""

import threading
from typing import TYPE_CHECKING

import numpy as np

from trl_shared.ring import packed
from trl_shared.ring.deadline import Deadline
from trl_shared.ring.errors import closed_handle
from trl_shared.rpc import writes
from trl_shared.rpc.writes import Batch

if TYPE_CHECKING:
    from trl_shared.rpc.remote_ring import RemoteRing

# What may wait to be sent, beside the one request that is on its way. A larger batch waits alone.
MAX_BYTES = 4 << 20
MAX_BATCHES = 1024
_IDLE = 1.0  # seconds after which the sending thread ends, so that it keeps no handle alive


class Pipeline:
    """One request at a time keeps the batches in order, which torch RPC itself does not."""

    def __init__(self, ring: "RemoteRing") -> None:
        self._ring = ring
        self._changed = threading.Condition()
        self._batches: list[Batch] = []
        self._filling, self._spare = np.empty(0, np.uint8), np.empty(0, np.uint8)
        self._used = 0
        self._is_sending = self._has_thread = False
        self._error: Exception | None = None

    def put(self, batch: Batch, addresses: list[int], parts: list[int], deadline: Deadline) -> None:
        size = packed.packed_size(parts)

        def has_room() -> bool:
            fits = self._used + size <= self._filling.size and len(self._batches) < MAX_BATCHES
            return fits or not self._batches

        with self._changed:
            if self._ring.closed:
                raise closed_handle()
            if not self._changed.wait_for(has_room, deadline.left()):
                raise writes.NotWritten(
                    f"earlier writes to {self._ring.session.link} were still on their way after "
                    f"{deadline.timeout} s, so this one was not made"
                )
            self._report()
            if size > self._filling.size:
                self._filling = np.empty(max(size, MAX_BYTES), np.uint8)
            packed.pack(addresses, parts, self._filling[self._used : self._used + size])
            self._used += size
            self._batches.append(batch)
            self._changed.notify_all()
            if not self._has_thread:
                self._has_thread = True
                threading.Thread(target=self._send, name="trl_shared pipeline", daemon=True).start()

    def flush(self, deadline: Deadline) -> None:
        with self._changed:
            if not self._changed.wait_for(self._is_empty, deadline.left()):
                raise TimeoutError(
                    f"writes to {self._ring.session.link} were still on their way after "
                    f"{deadline.timeout} s, so their outcome is unknown; flush() again to wait on"
                )
            self._report()

    def _is_empty(self) -> bool:
        return not (self._batches or self._is_sending)

    def _report(self) -> None:
        error, self._error = self._error, None
        if error:
            raise error

    def _send(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._batches, _IDLE):
                    self._has_thread = False
                    return
                batches, payload = self._batches, self._filling[: self._used]
                self._filling, self._spare = self._spare, self._filling
                self._batches, self._used, self._is_sending = [], 0, True
                self._changed.notify_all()
            failure = None
            try:
                writes.append(self._ring, batches, payload, Deadline(None))
            except Exception as error:
                failure = error
            with self._changed:
                if failure:  # what follows must not go in without them
                    self._fail(failure, batches + self._batches)
                self._is_sending = False
                self._changed.notify_all()

    def _fail(self, error: Exception, lost: list[Batch]) -> None:
        self._batches, self._used = [], 0
        self._spare = np.empty(0, np.uint8)  # the transport may still be reading it
        self._ring.lose_streams(max(batch.stream for batch in lost))
        rows = sum(batch.rows for batch in lost)
        note = f"up to {rows:,} rows of earlier pipelined writes are not in the buffer"
        if isinstance(error, OSError) and error.errno:
            error.strerror = f"{error.strerror}; {note}"
        else:
            error.args = (f"{error}; {note}",)
        self._error = error
