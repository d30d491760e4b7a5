"""Overlaps the round trips to several shards."""

from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import partial
from typing import TypeVar

from trl_shared.rpc.signal_safety import Task

_T = TypeVar("_T")


def side_by_side(work: Callable[[int], _T], numbers: Sequence[int], aside: list[int]) -> list[_T]:
    """Those `aside` get threads. All end before an error is raised, but not before a Ctrl-C, so
    `work` must own the memory that it uses."""
    tasks = {number: Task(partial(copy_context().run, work, number)) for number in aside}
    try:
        results = {number: work(number) for number in numbers if number not in tasks}
        return [results[n] if n in results else tasks[n].result() for n in numbers]
    except Exception:
        for task in tasks.values():
            task.wait()
        raise
