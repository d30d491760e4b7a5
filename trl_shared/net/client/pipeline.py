"""Lets a writer go on while its batches travel. Those that pile up meanwhile go as one request.

Callers only append to the queue, and only the sender's thread removes from it. Neither that thread
nor `flush` takes a lock, so a signal handler can flush, or raise, at any point of a call (G8).
"""

import copy
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import numpy as np

from trl_shared.net.client import writes
from trl_shared.net.client.connection import ConnectedRing
from trl_shared.net.payloads import Batch
from trl_shared.ring import packed
from trl_shared.ring.errors import closed_handle
from trl_shared.runtime.deadline import Deadline
from trl_shared.runtime.resources import start_thread
from trl_shared.runtime.threads import Notifier

# What may wait to be sent, beside the one request that is on its way. A larger batch waits alone.
MAX_BYTES = 4 << 20
MAX_BATCHES = 1024


@dataclass
class _Failure:
    cause: Exception
    rows: int
    untold: set[int | None]  # the threads that lost rows, and None for the next caller

    def report(self) -> None:
        if told := self.untold & {None, threading.get_ident()}:
            error = copy.copy(self.cause)
            note = f"up to {self.rows:,} rows of earlier pipelined writes are not in the buffer"
            if isinstance(error, OSError) and error.errno:
                error.strerror = f"{error.strerror}; {note}"
            else:
                error.args = (f"{error}; {note}",)
            self.untold -= told  # last, or Ctrl-C could hide the loss
            raise error


@dataclass(slots=True)
class _Write:
    batch: Batch
    payload: packed.Bytes
    offset: int  # the bytes that were queued before it
    thread: int
    last_failure: _Failure | None  # as far as its caller knew
    is_settled: bool = False  # it has arrived or failed


class Pipeline:
    """One request at a time keeps the batches in order, which torch RPC itself does not."""

    def __init__(self, ring: ConnectedRing) -> None:
        self._ring = ring
        self._queue: list[_Write] = []
        self._in_flight = 0  # so many at the head of the queue are on their way
        self._total_bytes = 0
        self._joined = np.empty(0, np.uint8)  # reused, as fresh pages are slow
        self._failure: _Failure | None = None
        self._progress = Notifier()
        self._is_closed, self._closing = False, threading.RLock()
        # The sender gets this pipeline when there is work, and ends on anything else. While idle it
        # holds no reference, so a handle that is dropped takes its thread along.
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._on_collection = weakref.ref(self, self._inbox.put)
        self._has_sender, self._sender_lock = False, threading.Lock()

    def put(self, batch: Batch, addresses: list[int], parts: list[int], deadline: Deadline) -> None:
        size = packed.packed_size(parts)
        if not (self._has_room(size) or self._wait_for(lambda: self._has_room(size), deadline)):
            raise writes.NotWritten(
                f"earlier writes to {self._ring.session.link} were still on their way after "
                f"{deadline.timeout} s, so this one was not made"
            )
        if failure := self._failure:
            failure.report()
        payload = packed.pack(addresses, parts)
        write = _Write(batch, payload, self._total_bytes, threading.get_ident(), failure)
        if not (self._has_sender or self._is_closed):
            start_thread(_send, self._inbox, self._sender_lock, self._on_collection)
            self._has_sender = True
        with self._closing:  # close() must flush every write that was accepted
            if self._is_closed:
                raise closed_handle()
            self._total_bytes += size
            self._queue.append(write)
        self._wake_sender()

    def _wake_sender(self) -> None:
        if self._inbox.empty():
            self._inbox.put(self)

    def _wait_for(self, predicate: Callable[[], bool], deadline: Deadline) -> bool:
        self._wake_sender()  # a signal may have come before put() did so
        return self._progress.wait_for(predicate, deadline)

    def _has_room(self, size: int) -> bool:
        start = self._in_flight
        if self._is_closed or not (first := self._queue[start : start + 1]):
            return True
        fits = self._total_bytes - first[0].offset + size <= MAX_BYTES
        return fits and len(self._queue) - start < MAX_BATCHES

    def flush(self, deadline: Deadline) -> None:
        last = self._queue[-1:]  # other threads may go on adding
        if last and not self._wait_for(lambda: last[0].is_settled, deadline):
            raise TimeoutError(
                f"writes to {self._ring.session.link} were still on their way after "
                f"{deadline.timeout} s, so their outcome is unknown; flush() again to wait on"
            )
        if self._failure:
            self._failure.report()

    def close(self) -> None:
        """Refuses further writes. The sender ends after those that are queued."""
        with self._closing:
            self._is_closed = True
            self._inbox.put(None)

    def _send_queued(self) -> None:
        while sent := self._queue[:]:
            self._in_flight = len(sent)
            self._progress.notify_all()
            if error := self._transmit(sent):
                sent = self._queue[:]  # what follows must not go in without them
                self._fail(error, sent)
            self._in_flight = 0
            del self._queue[: len(sent)]
            for write in sent:
                write.is_settled = True
            self._progress.notify_all()

    def _transmit(self, sent: list[_Write]) -> Exception | None:
        failure = self._failure
        if failure and any(write.last_failure is not failure for write in sent):
            return failure.cause  # one was queued just as those before it were dropped
        try:
            payload = self._join([write.payload for write in sent])
            writes.append(self._ring, [write.batch for write in sent], payload, Deadline(None))
        except Exception as error:
            self._joined = np.empty(0, np.uint8)  # the transport may still be reading it
            return copy.copy(error)  # without its traceback, which holds the rows
        return None

    def _join(self, payloads: list[packed.Bytes]) -> packed.Bytes:
        if len(payloads) == 1:
            return payloads[0]
        if (size := sum(map(len, payloads))) > self._joined.size:
            self._joined = np.empty(max(size, MAX_BYTES), np.uint8)
        return np.concatenate(payloads, out=self._joined[:size])

    def _fail(self, error: Exception, lost: list[_Write]) -> None:
        self._ring.lose_streams(max(write.batch.stream for write in lost))
        rows = sum(write.batch.rows for write in lost)
        untold = {None, *(write.thread for write in lost)}
        if self._failure and self._failure.untold:
            rows, untold = rows + self._failure.rows, untold | self._failure.untold
        self._failure = _Failure(error, rows, untold)


def _send(inbox: "SimpleQueue[Any]", lock: threading.Lock, alive: "weakref.ref[Pipeline]") -> None:
    # Two callers may each start a sender. The lock is never released, so only the first runs.
    if lock.acquire(blocking=False):
        while isinstance(pipeline := inbox.get(), Pipeline):
            pipeline._send_queued()
            del pipeline
        if pipeline := alive():  # it was closed, perhaps before put() could wake this thread
            pipeline._send_queued()
