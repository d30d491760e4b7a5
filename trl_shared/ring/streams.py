"""Who wrote a row. Only rows of one stream can belong to one episode."""

import os
import threading
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from trl_shared.ring.sampler_index import Integers
from trl_shared.runtime.hooks import renew_after_fork

_Ids = TypeVar("_Ids", int, Integers)

_NUMBER_BITS, _PID_BITS = 39, 22  # Linux has no larger pid
_NUMBER_ONLY = 1 << (_NUMBER_BITS + _PID_BITS + 1)


class Origin(NamedTuple):
    """What a stream's id tells of its writer. The rows of a loaded checkpoint have the pid 0."""

    pid: int
    is_remote: bool


def stream_id(number: int, is_remote: bool) -> int:
    """The ring's `number` makes it unique. The rest lets `trl-shared top` name a dead writer.

    The ids of one process grow with their numbers.
    """
    if number >> _NUMBER_BITS:
        return _NUMBER_ONLY | number
    return (is_remote << _PID_BITS | os.getpid()) << _NUMBER_BITS | number


def origin_of(stream: int) -> Origin:
    is_remote, pid = divmod(0 if stream & _NUMBER_ONLY else stream >> _NUMBER_BITS, 1 << _PID_BITS)
    return Origin(pid, bool(is_remote))


def number_of(streams: _Ids) -> _Ids:
    """Orders the streams of all processes by their first write."""
    return streams % (1 << _NUMBER_BITS)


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
