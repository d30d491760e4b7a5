"""Ways to wait that stay correct when a signal handler runs or raises (G8).

CPython runs handlers in the main thread: on entering a function, after a call, and on a backward
jump. So `with` on a plain lock is safe, but a `Condition`, an `Event` or a `Future`, which take
their locks in Python, can be left locked, or be locked while a handler needs them.
"""

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from trl_shared.ring.deadline import Deadline
from trl_shared.rpc.resources import start_thread

_T = TypeVar("_T")

_NAPS = 5  # a signal that goes to another thread does not end this one's sleep


class Notifier:
    """A condition variable with no lock. Change the state first, and then notify."""

    def __init__(self) -> None:
        self._waiters: set[threading.Lock] = set()

    def wait_for(self, predicate: Callable[[], object], deadline: Deadline) -> bool:
        """False on timeout."""
        waiter = threading.Lock()
        waiter.acquire()
        try:
            self._waiters.add(waiter)
            while not predicate():
                if not (nap := deadline.nap(_NAPS)):
                    return False
                waiter.acquire(timeout=nap)
            return True
        finally:
            self._waiters.discard(waiter)

    def notify_all(self) -> None:
        for waiter in self._waiters.copy():
            with contextlib.suppress(RuntimeError):  # it has been notified already
                waiter.release()


class Task(Generic[_T]):
    """Work in a thread of its own, where no signal handler runs."""

    _value: _T

    def __init__(self, work: Callable[[], _T]) -> None:
        self._error: BaseException | None = None
        self._is_done, self._ended = False, Notifier()
        start_thread(self._run, work)

    def _run(self, work: Callable[[], _T]) -> None:
        try:
            self._value = work()
        except BaseException as error:
            self._error = error
        self._is_done = True
        self._ended.notify_all()

    def wait(self) -> None:
        self._ended.wait_for(lambda: self._is_done, Deadline(None))

    def result(self) -> _T:
        self.wait()
        if self._error:
            raise self._error
        return self._value


def gets_signals() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def uninterrupted(work: Callable[[], _T]) -> _T:
    """Ctrl-C ends the wait for `work`, which still runs to its end."""
    if not gets_signals() or sys.is_finalizing():
        return work()
    try:
        task = Task(work)
    except OSError:  # there are no threads left, or Python is exiting
        return work()
    return task.result()
