"""Numbers a client's batches, so that one which is sent again goes in once (G1)."""

from trl_shared.rpc.session import Session
from trl_shared.shm.forks import renew_after_fork


class Receipts:
    """Each call that is writing has a writer to itself, whose sequence numbers only grow."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._idle: list[list[int]] = []
        renew_after_fork(self)

    def _after_fork(self) -> None:
        self._idle = []

    def take(self) -> list[int]:
        """A writer and its next number, or nothing if requests are never sent twice."""
        if not self._session.link.reconnects:
            return []
        try:
            return self._idle.pop()
        except IndexError:
            return [self._session.call("enrol")[0], 1]

    def give_back(self, unused: list[int]) -> None:
        if unused:
            self._idle.append(unused)
