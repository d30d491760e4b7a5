"""Ways to wait that stay correct when a signal handler runs or raises (G8).

CPython runs handlers in the main thread: on entering a function, after a call, and on a backward
jump. So `with` on a plain lock is safe, but a `Condition`, an `Event` or a `Future`, which take
their locks in Python, can be left locked, or be locked while a handler needs them.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import partial
from typing import Generic, TypeVar

from trl_shared.runtime.deadline import Deadline
from trl_shared.runtime.resources import start_thread

_T = TypeVar("_T")

_LONGEST_SLEEP = 0.1  # a signal that goes to another thread does not end this one's sleep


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
            sleep = partial(waiter.acquire, True)
            return bool(deadline.poll(predicate, sleep, _LONGEST_SLEEP))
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


def run_concurrently(
    work: Callable[[int], _T], numbers: Sequence[int], in_threads: list[int]
) -> list[_T]:
    """Every call ends before an error is raised, but not before a Ctrl-C, so `work` must own the
    memory that it uses. An executor would not do: it refuses work while Python exits."""
    tasks = {number: Task(partial(copy_context().run, work, number)) for number in in_threads}
    try:
        results = {number: work(number) for number in numbers if number not in tasks}
        return [results[n] if n in results else tasks[n].result() for n in numbers]
    except Exception:
        for task in tasks.values():
            task.wait()
        raise
