"""Overlaps the round trips to several shards."""

import contextvars
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import TypeVar

_T = TypeVar("_T")


def side_by_side(work: Callable[[int], _T], numbers: Sequence[int], aside: list[int]) -> list[_T]:
    """Those `aside` get threads. All end before an error is raised, but not before a Ctrl-C, so
    `work` must own the memory that it uses."""
    futures = {number: _start(work, number) for number in aside}
    try:
        results = {number: work(number) for number in numbers if number not in futures}
    except Exception:
        wait(futures.values())
        raise
    wait(futures.values())
    return [results[n] if n in results else futures[n].result() for n in numbers]


def _start(work: Callable[[int], _T], number: int) -> "Future[_T]":
    # An executor would be joined at exit, and refuses work once the main thread has ended.
    future: Future[_T] = Future()

    def run() -> None:
        try:
            future.set_result(work(number))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    return future
