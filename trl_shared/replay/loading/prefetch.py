"""Prepares batches in a thread, some steps ahead of their consumer.

Ctrl-C can leave one of Python's conditions locked, so the two threads share only C's queues (G8).
"""

import threading
from collections.abc import Callable, Iterator
from multiprocessing import util
from queue import SimpleQueue
from typing import Any

import torch

Handover = Callable[[], Any]  # returns a batch, made safe to use on the caller's stream
_GradMode = tuple[bool, bool]  # whether inference mode and gradients are on


class Cancellation:
    """What `sample` needs of an event."""

    is_cancelled = False

    def is_set(self) -> bool:
        return self.is_cancelled


def prefetch_in_thread(
    start: Callable[[], Iterator[Handover]], cancellation: Cancellation, steps: int
) -> Iterator[Any]:
    """The thread calls `start` first, whose iterator must stop waiting once it is cancelled."""
    requests: SimpleQueue[_GradMode | None] = SimpleQueue()
    ready: SimpleQueue[Handover | BaseException] = SimpleQueue()

    def produce() -> None:
        try:
            handovers = start()
            while (mode := requests.get()) and not cancellation.is_cancelled:
                with torch.inference_mode(mode[0]), torch.set_grad_enabled(mode[1]):
                    ready.put(next(handovers))
        except BaseException as error:
            ready.put(error)

    def request() -> None:
        requests.put((torch.is_inference_mode_enabled(), torch.is_grad_enabled()))

    def stop() -> None:
        cancellation.is_cancelled = True
        requests.put(None)
        if thread.is_alive():
            thread.join()

    thread = threading.Thread(target=produce, name="trl_shared batches", daemon=True)
    # At exit too: Python would abort if it ended while the thread was inside torch.
    at_exit = util.Finalize(None, stop, exitpriority=0)
    try:
        thread.start()
        for _ in range(steps):
            request()
        while not isinstance(handover := ready.get(), BaseException):
            request()
            yield handover()
        if not isinstance(handover, StopIteration):
            raise handover
    finally:
        # Nothing can interrupt these two lines, so the thread ends even if the rest is skipped.
        cancellation.is_cancelled = True
        requests.put(None)
        at_exit()
