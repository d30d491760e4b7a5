"""Runs an iterator some steps ahead of its consumer, in a thread."""

import queue
import threading
from collections.abc import Callable, Iterator
from multiprocessing import util
from typing import Any, TypeVar

_T = TypeVar("_T")


def ahead(make: Callable[[threading.Event], Iterator[_T]], steps: int) -> Iterator[_T]:
    """`make` gets an event that is set when the consumer has left, and must then stop waiting."""
    has_left, room = threading.Event(), threading.Semaphore(steps)
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def produce() -> None:
        try:
            items = make(has_left)
            while room.acquire() and not has_left.is_set():
                ready.put((next(items), None))
        except BaseException as error:
            ready.put((None, error))

    def stop() -> None:
        has_left.set()
        room.release()
        thread.join()

    thread = threading.Thread(target=produce, name="trl_shared batches", daemon=True)
    thread.start()
    # At exit too: Python would abort if it ended while the thread was inside torch.
    at_exit = util.Finalize(None, stop, exitpriority=0)
    try:
        while True:
            item, error = ready.get()
            if isinstance(error, StopIteration):
                return
            if error:
                raise error
            room.release()
            yield item
    finally:
        at_exit()
