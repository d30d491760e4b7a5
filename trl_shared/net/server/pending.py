"""Keeps requests that must wait, so that one thread waits for all of them (G8)."""

import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from trl_shared._native import core
from trl_shared.net.frames import Frame
from trl_shared.ring.limits import UNBOUNDED
from trl_shared.ring.local.ring import LocalRing
from trl_shared.runtime import deadline as clock

MAX_PENDING_BYTES = 256 << 20


class Deferred(Exception):
    """A request cannot be met yet.

    Args:
        result: what its client is told if it runs out of time.
        goal: whether it waits for `taken` rather than `inserted`, and for what count.
        need: equal for requests that would all fail if one does.
    """

    def __init__(self, result: Any, goal: tuple[bool, int], need: Hashable) -> None:
        self.result, self.goal, self.need = result, goal, need


_Attempt = Callable[[], tuple[Frame, Deferred | None]]


@dataclass(eq=False)
class _Request:
    attempt: _Attempt
    reply: Callable[[Frame], None]
    end: float
    deferred: Deferred
    size: int  # of the payload that it keeps


class PendingRequests:
    def __init__(self, ring: LocalRing) -> None:
        self._ring = ring
        self._changed = threading.Condition()
        self._requests: list[_Request] = []  # the oldest first
        self._is_open = True
        self._thread = threading.Thread(target=self._watch, name="trl_shared pending", daemon=True)
        self._thread.start()

    def run(
        self, attempt: _Attempt, reply: Callable[[Frame], None], seconds: float, size: int
    ) -> None:
        end = time.monotonic() + seconds
        for is_last in (False, False, True):
            operation = self._ring.state().operation
            frame, deferred = attempt()
            with self._changed:
                if deferred is None or not self._is_open:
                    break
                # The goal first: any commit that the check below misses then wakes the watcher.
                self._ring.native.await_goal(operation, *deferred.goal, 0)
                if is_last or self._ring.state().operation == operation:
                    return self._defer(_Request(attempt, reply, end, deferred, size), frame)
        reply(frame)

    def _defer(self, request: _Request, not_yet: Frame) -> None:
        if request.size and request.size + sum(r.size for r in self._requests) > MAX_PENDING_BYTES:
            # It only waits for its time to run out, and its client then sends it again.
            never = Deferred(None, (True, UNBOUNDED), object())
            request = _Request(lambda: (not_yet, never), request.reply, request.end, never, 0)
        self._requests.append(request)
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
                self._changed.wait_for(lambda: self._requests or not self._is_open)
                if not self._requests:
                    return
                operation, requests = ring.state().operation, list(self._requests)
            goals = self._retry(requests)
            ring.count(core.SAMPLE_POLLS, False in goals and operation == last)
            last = operation
            for number, goal in enumerate(goals.items(), 1):
                ring.native.await_goal(
                    operation, *goal, clock.POLL_INTERVAL * (number == len(goals))
                )

    def _retry(self, requests: list[_Request]) -> dict[bool, int]:
        """Returns the nearest goals of those that go on waiting."""
        failed: dict[Hashable, Deferred] = {}
        goals: dict[bool, int] = {}
        answered = set()
        for request in requests:
            is_over = time.monotonic() >= request.end or not self._is_open
            if is_over or (deferred := failed.get(request.deferred.need)) is None:
                frame, deferred = request.attempt()
                if is_over or deferred is None:
                    request.reply(frame)
                    answered.add(request)
                    continue
                request.deferred = failed[deferred.need] = deferred
            is_taken, count = deferred.goal
            goals[is_taken] = min(count, goals.get(is_taken, count))
        with self._changed:
            self._requests = [request for request in self._requests if request not in answered]
        return goals
