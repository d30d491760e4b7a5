"""Keeps requests that must wait, so that one thread waits for all of them (G8)."""

import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from trl_shared._native import core
from trl_shared.ring import deadline as clock
from trl_shared.ring.limits import UNBOUNDED
from trl_shared.ring.ring import Ring
from trl_shared.rpc.frames import Frame

MAX_PARKED_BYTES = 256 << 20


class Later(Exception):
    """A request cannot be met yet.

    Args:
        result: what its client is told if it runs out of time.
        goal: whether it waits for `taken` rather than `inserted`, and for what count.
        need: equal for requests that would all fail if one does.
    """

    def __init__(self, result: Any, goal: tuple[bool, int], need: Hashable) -> None:
        self.result, self.goal, self.need = result, goal, need


_Attempt = Callable[[], tuple[Frame, Later | None]]


@dataclass(eq=False)
class _Parked:
    attempt: _Attempt
    reply: Callable[[Frame], None]
    end: float
    later: Later
    size: int  # of the payload that it keeps


class Parking:
    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._changed = threading.Condition()
        self._parked: list[_Parked] = []  # the oldest first
        self._is_open = True
        self._thread = threading.Thread(target=self._watch, name="trl_shared parking", daemon=True)
        self._thread.start()

    def run(
        self, attempt: _Attempt, reply: Callable[[Frame], None], seconds: float, size: int
    ) -> None:
        end = time.monotonic() + seconds
        for is_last in (False, False, True):
            operation = self._ring.state().operation
            frame, later = attempt()
            with self._changed:
                if later is None or not self._is_open:
                    break
                # The goal first: any commit that the check below misses then wakes the watcher.
                self._ring.native.await_goal(operation, *later.goal, 0)
                if is_last or self._ring.state().operation == operation:
                    return self._park(_Parked(attempt, reply, end, later, size), frame)
        reply(frame)

    def _park(self, request: _Parked, not_yet: Frame) -> None:
        if request.size and request.size + sum(r.size for r in self._parked) > MAX_PARKED_BYTES:
            # It only waits for its time to run out, and its client then sends it again.
            never = Later(None, (True, UNBOUNDED), object())
            request = _Parked(lambda: (not_yet, never), request.reply, request.end, never, 0)
        self._parked.append(request)
        self._changed.notify()

    def close(self) -> None:
        """Gives each request one more attempt, and its reply."""
        with self._changed:
            self._is_open = False
            self._changed.notify()
        self._thread.join()

    def _watch(self) -> None:
        ring, last = self._ring, -1
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._parked or not self._is_open)
                if not self._parked:
                    return
                operation, parked = ring.state().operation, list(self._parked)
            goals = self._retry(parked)
            ring.count(core.SAMPLE_POLLS, False in goals and operation == last)
            last = operation
            for number, goal in enumerate(goals.items(), 1):
                ring.native.await_goal(operation, *goal, clock.NAP * (number == len(goals)))

    def _retry(self, parked: list[_Parked]) -> dict[bool, int]:
        """Returns the nearest goals of those that go on waiting."""
        failed: dict[Hashable, Later] = {}
        goals: dict[bool, int] = {}
        answered = set()
        for request in parked:
            is_over = time.monotonic() >= request.end or not self._is_open
            if is_over or (later := failed.get(request.later.need)) is None:
                frame, later = request.attempt()
                if is_over or later is None:
                    request.reply(frame)
                    answered.add(request)
                    continue
                request.later = failed[later.need] = later
            is_taken, count = later.goal
            goals[is_taken] = min(count, goals.get(is_taken, count))
        with self._changed:
            self._parked = [request for request in self._parked if request not in answered]
        return goals
