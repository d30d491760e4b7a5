"""Lets a writer go on while its batches travel. Those that pile up meanwhile go as one request."""

import copy
import threading
from typing import TYPE_CHECKING

import numpy as np

from trl_shared.ring import packed
from trl_shared.ring.deadline import Deadline
from trl_shared.ring.errors import closed_handle
from trl_shared.rpc import writes
from trl_shared.rpc.sizes import Batch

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
        self._put = self._settled = 0  # batches so far, and those that have arrived or failed
        self._thread: threading.Thread | None = None
        self._writers: dict[int, int] = {}  # by thread, the count of its last batch
        self._error: Exception | None = None
        self._untold: set[int | None] = set()  # threads that lost rows; None for the next caller

    def put(self, batch: Batch, addresses: list[int], parts: list[int], deadline: Deadline) -> None:
        size = packed.packed_size(parts)

        def has_room() -> bool:
            fits = self._used + size <= self._filling.size and len(self._batches) < MAX_BATCHES
            return fits or not self._batches

        with self._changed:
            if self._ring.closed:
                raise closed_handle()
            if not self._changed.wait_for(has_room, deadline.within(threading.TIMEOUT_MAX)):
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
            self._put = self._writers[threading.get_ident()] = self._put + 1
            self._changed.notify_all()
            self._keep_sending()

    def _keep_sending(self) -> None:
        # Ctrl-C may have come before the last one started. Should that yet run, it ends at once.
        if self._batches and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._send, name="trl_shared pipe", daemon=True)
            self._thread.start()

    def flush(self, deadline: Deadline) -> None:
        with self._changed:
            goal = self._put  # not the end of the line, which other threads keep moving
            self._keep_sending()
            if not self._changed.wait_for(
                lambda: self._settled >= goal, deadline.within(threading.TIMEOUT_MAX)
            ):
                raise TimeoutError(
                    f"writes to {self._ring.session.link} were still on their way after "
                    f"{deadline.timeout} s, so their outcome is unknown; flush() again to wait on"
                )
            self._report()

    def _report(self) -> None:
        if self._error and (told := self._untold & {None, threading.get_ident()}):
            self._untold -= told
            raise copy.copy(self._error)

    def _send(self) -> None:
        while True:
            with self._changed:
                if self._thread is not threading.current_thread():
                    return
                if not self._changed.wait_for(lambda: self._batches, _IDLE):
                    self._thread = None
                    return
                batches, payload = self._batches, self._filling[: self._used]
                self._filling, self._spare = self._spare, self._filling
                self._batches, self._used = [], 0
                self._changed.notify_all()
            failure = None
            try:
                writes.append(self._ring, batches, payload, Deadline(None))
            except Exception as error:
                failure = error
            with self._changed:
                if failure:  # what follows must not go in without them
                    self._fail(failure, batches + self._batches)
                self._settled = self._put if failure else self._settled + len(batches)
                self._writers = {
                    k: last for k, last in self._writers.items() if last > self._settled
                }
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
        self._untold |= {None, *self._writers}
