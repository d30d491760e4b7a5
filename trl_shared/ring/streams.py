"""Who wrote a row. Only rows of one stream can belong to one episode."""

import threading
from collections.abc import Callable

from trl_shared.runtime.hooks import renew_after_fork


class Streams:
    """One writer's stream ids: each thread, fork and copy of it gets its own."""

    def __init__(self) -> None:
        self.end()
        renew_after_fork(self)

    def end(self) -> None:
        self._local = threading.local()

    def current(self, new_id: Callable[[], int]) -> int:
        try:
            stream: int = self._local.stream
        except AttributeError:
            stream = self._local.stream = new_id()
        return stream

    def _after_fork(self) -> None:
        self.end()

    def __reduce__(self) -> tuple[type["Streams"], tuple[()]]:
        return Streams, ()


class GivenStream(Streams):
    """A client's, which it got from the ring before."""

    def __init__(self, stream: int) -> None:
        self._stream = stream

    def current(self, new_id: Callable[[], int]) -> int:
        return self._stream
