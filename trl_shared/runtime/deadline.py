"""The clock of every wait (G8)."""

import math
import time
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from numbers import Real
from typing import Any, TypeVar

_T = TypeVar("_T")

# A waker can be killed before it wakes anyone, and a dead writer wakes nobody, so every sleep
# is this short. It bounds how long a death goes unnoticed (G3).
POLL_INTERVAL = 0.02
# Seconds before a call with no timeout gives up on a wait that should take a moment (G4).
DEFAULT_TIMEOUT = 20.0


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        check_timeout(timeout)
        self.timeout = timeout
        self._start = time.monotonic()
        self._end = math.inf if timeout is None else self._start + timeout

    def interval(self, longest: float | None = None) -> float:
        """How long to sleep before the next poll; 0 once the time is up."""
        longest = POLL_INTERVAL if longest is None else longest
        return max(0.0, min(longest, self._end - time.monotonic()))

    def poll(
        self,
        ready: Callable[[], _T],
        sleep: Callable[[float], object] = time.sleep,
        longest: float | None = None,
    ) -> _T:
        """Returns the first true result of `ready`, or its last result once the time is up."""
        while not (result := ready()) and (seconds := self.interval(longest)):
            sleep(seconds)
        return result

    def waited(self) -> float:
        return time.monotonic() - self._start

    def left(self) -> float | None:
        return None if self.timeout is None else round(max(0.0, self._end - time.monotonic()), 3)

    def run(self, work: Callable[..., _T], *arguments: Any) -> _T:
        """Makes this the deadline of the round trips in `work`.

        The variable is set in a copy of the context, so Ctrl-C cannot leave it set for later calls.
        """
        if self.timeout is None and current_deadline.get() is None:
            return work(*arguments)
        (context := copy_context()).run(current_deadline.set, self)
        return context.run(work, *arguments)

    def retry(self, attempt: Callable[[], _T], transient: type[Exception]) -> _T:
        """Repeats `attempt` for as long as it raises `transient` and there is time."""
        while True:
            try:
                return attempt()
            except transient:
                if not (seconds := self.interval()):
                    raise
            time.sleep(seconds)


def check_timeout(timeout: object) -> None:
    if timeout is None:
        return
    if isinstance(timeout, bool) or not isinstance(timeout, (float, Real)):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if not float(timeout) >= 0:
        raise ValueError(f"timeout must be at least 0 seconds, not {timeout!r}")


# The deadline of the user's call, for its round trips. It cannot be an argument, because
# TorchRL's frames and users' overrides lie between the two.
current_deadline: ContextVar[Deadline | None] = ContextVar("current_deadline", default=None)
