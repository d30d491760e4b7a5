"""Where writers wait for room and samplers for rows, under a ring's limit (G8).

Each side works out a bound from the other's count, and the commit checks its own count against
that bound. So any number of processes keep the limit together, and none holds anything meanwhile.
"""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from trl_shared._native import core
from trl_shared.ring import deadline as clock
from trl_shared.ring.deadline import Deadline
from trl_shared.ring.errors import ShutDown
from trl_shared.ring.limits import NO_LIMIT, Limit
from trl_shared.ring.state import State

if TYPE_CHECKING:
    from trl_shared.ring.ring import Ring


def bound_for_write(limit: Limit, state: State, rows: int, lanes: int) -> int:
    """The most rows that may have been inserted once these are. Raises if that can never be."""
    bound = limit.most_inserted(state.taken) // lanes
    if limit.fits_write(rows * lanes):
        # Nobody samples before min_size, so holding back the write that reaches it would hang all.
        return max(bound, (limit.min_size - 1) // lanes + rows)
    if state.inserted + rows > bound:
        raise limit.misfit(f"a write of {rows * lanes:,}")
    return bound


def wait_for_room(ring: "Ring", limit: Limit, rows: int, deadline: Deadline) -> tuple[int, int]:
    """Returns a bound that admits the rows, and the count of restarts that it holds for."""
    lanes, stalemate = ring.transitions(1), None
    while not (state := ring.state()).shut_down:
        if state.inserted + rows <= (bound := bound_for_write(limit, state, rows, lanes)):
            return bound, state.restarts
        if not (nap := deadline.nap()):
            raise TimeoutError(
                f"no room for {rows * lanes:,} more within {deadline.timeout} s, as samplers are "
                f"behind ({limit}). If they wait too, use {limit.remedy}. If you drop these "
                "steps of an episode, call end_streams()"
            )
        if stalemate is None or stalemate.operation != state.operation:
            stalemate = _Stalemate(ring, state.operation)
        stalemate.check(limit)
        goal = max(limit.taken_for((state.inserted + rows) * lanes), state.taken + 1)
        ring.native.await_goal(state.operation, True, goal, nap)
    raise ShutDown()


class _Stalemate:
    """Batches that each fit the limit may not fit it together. Then nothing is committed, while
    a sampler, which counts its naps, goes on waiting too."""

    def __init__(self, ring: "Ring", operation: int) -> None:
        self.operation = operation
        self._ring = ring
        self._since, self._naps = time.monotonic(), ring.count(core.SAMPLE_NAPS)

    def check(self, limit: Limit) -> None:
        if (waited := time.monotonic() - self._since) < clock.PATIENCE:
            return
        naps = self._ring.count(core.SAMPLE_NAPS)
        if (naps - self._naps) * clock.NAP > waited / 2:
            raise RuntimeError(
                f"for {waited:.0f} s, writers and samplers have waited for each other ({limit}); "
                f"use {limit.remedy}, and for slices a min_size that holds a long enough episode"
            )
        self._since, self._naps = time.monotonic(), naps


def allowance(ring: "Ring", state: State, count: int) -> int:
    """How many of `count` transitions may be sampled: all or none, but for a queue's last."""
    limit = ring.limit or NO_LIMIT
    limit.check_sample(count)
    if state.cursor == state.floor:
        return 0
    left = limit.most_taken(ring.transitions(state.inserted)) - state.taken
    if limit == NO_LIMIT or count <= left:
        return count
    return left if limit.queue_size and state.shut_down else 0


def wait_for_rows(
    ring: "Ring",
    count: int,
    can_draw: Callable[[], bool],
    deadline: Deadline,
    cancelled: Callable[[], bool],
) -> bool:
    """Sleeps until the limit allows `count` and `can_draw()`. False if time is up or cancelled."""
    has_waited = False
    while not cancelled():
        state = ring.state()
        if (is_allowed := allowance(ring, state, count)) and can_draw():
            return True
        if state.shut_down:
            raise ShutDown()
        if not (nap := deadline.nap()):
            break
        ring.count(core.SAMPLE_WAITS, not has_waited)
        has_waited = True
        goal = state.inserted + 1
        if not is_allowed and state.inserted and (limit := ring.limit):
            goal = max(goal, limit.inserted_for(state.taken + count) // ring.transitions(1))
        ring.native.await_goal(state.operation, False, goal, nap)
        ring.count(core.SAMPLE_NAPS, ring.state().operation == state.operation)
    return False
