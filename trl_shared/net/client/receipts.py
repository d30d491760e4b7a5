"""Numbers a client's batches, so that one which is sent again goes in once (G1)."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from trl_shared.net.client.session import Session
from trl_shared.ring.errors import ReceiptExpired
from trl_shared.runtime.hooks import renew_after_fork


@dataclass
class _Writer:
    id: int = 0  # until the server has enrolled it
    next_sequence: int = 1


class Receipts:
    """Each call that is writing has a writer to itself, whose sequence numbers only grow."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._after_fork()
        renew_after_fork(self)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self._idle: list[_Writer] = []

    def numbered(self, batches: int, send: Callable[[list[int]], list[int]]) -> list[int]:
        """Calls `send` with a writer's id and the first batch's sequence number.

        If requests are never sent twice, it gets an empty list instead.
        """
        if not self._session.link.reconnects:
            return send([])
        writer = None
        try:
            with self._lock:
                if self._idle:
                    writer = self._idle[-1]  # after a call to pop(), Ctrl-C could drop it (G8)
                    del self._idle[-1]
            writer = writer or _Writer()
            writer.id = writer.id or self._session.call("enrol")[0]
            first = writer.next_sequence
            writer.next_sequence += batches
            return send([writer.id, first])
        except ReceiptExpired:
            writer = None
            raise
        finally:
            if writer and writer.id:
                self._idle.append(writer)
