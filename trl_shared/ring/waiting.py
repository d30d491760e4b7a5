"""Waits for rows, shows who waits for what, and notices when all wait for each other (G8)."""

import contextlib
import math
import os
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from trl_shared._native import core
from trl_shared.ring import admission
from trl_shared.ring.errors import NoRows, ShutDown
from trl_shared.ring.interface import Counts, Ring, Store
from trl_shared.ring.limits import NO_LIMIT
from trl_shared.runtime import deadline as clock
from trl_shared.runtime.deadline import Deadline

ROWS, ROOM = "rows", "room"  # or else the pid of a writer
DELAY = 0.1  # seconds, before which a wait costs nothing more

# Waits for rows and room can last hours, and only a waker's death needs a second poll.
SLOW_POLLS = 2

_T = TypeVar("_T")
_PREFIX = "waiting"
_CANCEL_INTERVAL = 0.1  # as in TorchRL


def wait_for_rows(
    store: Store,
    count: int,
    can_draw: Callable[[], bool],
    deadline: Deadline,
    cancelled: Callable[[], bool] | None = None,
) -> bool:
    """Sleeps until the limit allows `count` and `can_draw()`. False if time is up or cancelled."""
    seen, seconds = None, 0.0
    with WaitMarker(store.folder) as marker:
        while not (cancelled and cancelled()):
            is_allowed, counts = deadline.run(store.await_rows, count, seen, seconds)
            if is_allowed and deadline.run(can_draw):
                return True
            if counts.shut_down == len(store.rings):
                raise ShutDown()
            seen, is_first = counts.operations if is_allowed else None, not seconds
            if not (seconds := deadline.interval(_CANCEL_INTERVAL if cancelled else math.inf)):
                break
            if is_first:
                deadline.run(store.count, core.SAMPLE_WAITS, 1)
            marker.post(ROWS)
    return False


def draw_when_ready(
    store: Store, count: int, draw: Callable[[], _T], waits: bool, timeout: float | None
) -> _T:
    """For a draw that any row will do for. It tries again if another reader was quicker."""
    deadline, retries = Deadline(timeout), None
    while True:
        try:
            return deadline.run(draw)
        except NoRows:
            if not (waits or (admission.allows(store, count) and store.size())):
                raise
        retries = retries or (deadline if waits else Deadline(clock.DEFAULT_TIMEOUT))
        is_ready = not waits or wait_for_rows(store, count, lambda: store.size() > 0, deadline)
        if not (is_ready and retries.interval()):
            raise no_batch(store, count, retries)


def no_batch(store: Store, count: int, deadline: Deadline) -> TimeoutError:
    limit = store.limit or NO_LIMIT
    advice = "; check that a writer is running, or pass a longer timeout"
    if limit != NO_LIMIT:
        advice = f" ({limit}). If writers wait too, use {limit.remedy}"
    return TimeoutError(f"no batch of {count} could be drawn within {deadline.timeout} s{advice}")


def poll_rows(store: Store, count: int, seconds: float) -> tuple[bool, Counts]:
    """`await_rows`, where no one server or futex can tell when to poll again."""
    time.sleep(min(seconds, SLOW_POLLS * clock.POLL_INTERVAL))
    counts = store.counts(cached=True)  # first, so that no last rows come before a shutdown
    return admission.allows(store, count), counts


def poll_room(store: Store, rows: int, deadline: Deadline) -> None:
    """Until the limit admits a write, for one that must change nothing if it times out (G5)."""
    if (limit := store.limit or NO_LIMIT) == NO_LIMIT:
        return
    lanes = store.transitions(1)

    def admits(ring: Ring) -> bool:
        state = ring.state()
        bound = admission.bound_for_write(ring.limit or limit, state, rows, lanes)
        return bool(state.shut_down) or state.inserted + rows <= bound

    if not deadline.poll(lambda: any(map(admits, store.rings))):
        raise admission.no_room(limit, rows * lanes, deadline)


class DeadlockDetector:
    """For a writer that waits. A write and a sample that each fit the limit may not fit it
    together: nothing is committed, yet samplers go on polling. It only warns, because a third
    process may still end the wait."""

    def __init__(self, ring: Store) -> None:
        self._ring = ring
        self._operation, self._since, self._polls = -1, 0.0, 0

    def check(self, operation: int) -> None:
        waited = time.monotonic() - self._since
        if operation == self._operation and waited < clock.DEFAULT_TIMEOUT:
            return
        polls, limit = self._ring.count(core.SAMPLE_POLLS), self._ring.limit or NO_LIMIT
        if (
            operation == self._operation
            and (polls - self._polls) * clock.POLL_INTERVAL > waited / 2
        ):
            warnings.warn(
                f"writers and samplers are waiting for each other ({limit}); use {limit.remedy}, "
                "and for slices a min_size that holds a long enough episode",
                RuntimeWarning,
                stacklevel=2,
            )
        self._operation, self._since, self._polls = operation, time.monotonic(), polls


class WaitMarker:
    """A long wait leaves an empty file in the ring's folder, for `trl-shared top` to see."""

    _file: Path | None = None

    def __init__(self, folder: Path | None, waited: float = 0) -> None:
        self._folder, self._due = folder, time.monotonic() + DELAY - waited

    def post(self, what: object) -> None:
        if self._folder and self._file is None and time.monotonic() >= self._due:
            self._file = self._folder / f"{_PREFIX}-{os.getpid()}-{threading.get_ident()}-{what}"
            with contextlib.suppress(OSError):  # a full disk must not end the wait
                _remove_stale(self._folder)
                self._file.touch(0o600)

    def __enter__(self) -> "WaitMarker":
        return self

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            self._file.unlink(missing_ok=True)


def _remove_stale(folder: Path) -> None:
    """Removes the markers of killed waiters. Those of other PID namespaces go too."""
    for file in folder.glob(f"{_PREFIX}-*-*"):
        if not Path("/proc", file.name.split("-")[1]).exists():
            file.unlink(missing_ok=True)


def waits_of(folder: Path, pid: int) -> list[str]:
    return sorted({file.name.rpartition("-")[2] for file in folder.glob(f"{_PREFIX}-{pid}-*")})
