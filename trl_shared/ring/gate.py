"""Where writers wait for room and samplers for rows, under a ring's limit (G8).

Each side works out a bound from the other's count, and the commit checks its own count against
that bound. So any number of processes keep the limit together, and none holds anything meanwhile.
"""

import time
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from trl_shared._native import core
from trl_shared.ring import deadline as clock
from trl_shared.ring.deadline import Deadline
from trl_shared.ring.errors import DeadSlot, Limited, NoRoom, NoRows, ShutDown, no_rows_to_sample
from trl_shared.ring.limits import NO_LIMIT, Limit
from trl_shared.ring.notices import ROOM, ROWS, Notice
from trl_shared.ring.state import State

if TYPE_CHECKING:
    from trl_shared.ring.base import AnyRing
    from trl_shared.ring.ring import Ring

_T = TypeVar("_T")

NAPS = 2  # at a time: these waits can last hours, and only a waker's death needs a second look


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
    lanes, stalemate = ring.transitions(1), Stalemate(ring)
    with Notice(ring.segment.path) as notice:
        while not (state := ring.state()).shut_down:
            if state.inserted + rows <= (bound := bound_for_write(limit, state, rows, lanes)):
                return bound, state.restarts
            if not (nap := deadline.nap(NAPS)):
                raise no_room(limit, rows * lanes, deadline)
            stalemate.check(state.operation)
            notice.post(ROOM)
            goal = max(limit.taken_for((state.inserted + rows) * lanes), state.taken + 1)
            ring.native.await_goal(state.operation, True, goal, nap)
    raise ShutDown()


def no_room(limit: Limit, count: int, deadline: Deadline) -> NoRoom:
    return NoRoom(
        f"no room for {count:,} more within {deadline.timeout} s, as samplers are behind "
        f"({limit}). If they wait too, use {limit.remedy}. If you drop these steps of an episode, "
        "call end_streams()"
    )


class Stalemate:
    """Batches that each fit the limit may not fit it together. Then nothing is committed, while
    a sampler, which counts its naps, goes on waiting too. Only a warning is safe, as a third
    process may yet end it."""

    def __init__(self, ring: "AnyRing") -> None:
        self._ring = ring
        self._operation, self._since, self._naps = -1, 0.0, 0

    def check(self, operation: int) -> None:
        waited = time.monotonic() - self._since
        if operation == self._operation and waited < clock.PATIENCE:
            return
        naps, limit = self._ring.count(core.SAMPLE_POLLS), self._ring.limit or NO_LIMIT
        if operation == self._operation and (naps - self._naps) * clock.NAP > waited / 2:
            warnings.warn(
                f"writers and samplers are waiting for each other ({limit}); use {limit.remedy}, "
                "and for slices a min_size that holds a long enough episode",
                RuntimeWarning,
                stacklevel=2,
            )
        self._operation, self._since, self._naps = operation, time.monotonic(), naps


def allowance(ring: "AnyRing", state: State, count: int) -> int:
    """How many of `count` transitions may be sampled: all or none, but for a queue's last."""
    limit = ring.sample_limit
    limit.check_sample(count)
    if state.cursor == state.floor:
        return 0
    left = limit.most_taken(ring.transitions(state.inserted)) - state.taken
    if limit == NO_LIMIT or count <= left:
        return count
    return left if limit.queue_size and state.shut_down else 0


def take(
    ring: "AnyRing",
    count: int,
    draw: Callable[[], tuple[_T, int]],
    read_from: Callable[[int, int], _T],
) -> _T:
    """One attempt at a batch under the ring's limit. Raises `NoRows` if it fails.

    G3: the claim comes after the copy, so a reader holds nothing that others wait for.

    Args:
        draw: returns a batch and its number of transitions.
        read_from: returns a queue's batch, from its first ticket and its number of rows.
    """
    state = ring.state()
    if not (allowed := allowance(ring, state, count)) or not (limit := ring.limit):
        raise not_yet(ring, count)
    if limit == NO_LIMIT or (ring.readonly and not limit.queue_size):
        return draw()[0]
    try:
        if limit.queue_size:
            ring.check_writable()
            batch = read_from(state.cursor - (state.inserted - state.taken), allowed)
            ring.claim(allowed, state.taken + allowed, state.restarts)
        else:
            batch, count = draw()
            ring.claim(
                count, limit.most_taken(ring.transitions(ring.state().inserted)), state.restarts
            )
    except (Limited, DeadSlot):
        raise not_yet(ring, count) from None
    return batch


def not_yet(ring: "AnyRing", count: int) -> RuntimeError:
    if (limit := ring.sample_limit) == NO_LIMIT:
        return no_rows_to_sample()
    limit.check_sample(count)
    if ring.state().shut_down == len(ring.shards) and not ring.allowance(count):
        return ShutDown()
    return NoRows(
        f"Too few rows have been written for a batch of {count} ({limit}). To wait for them, pass "
        "wait=True.",
        count,
    )


def goal_for_sample(ring: "AnyRing", state: State, count: int) -> int:
    """The rows inserted at which a sample that is not allowed should look again."""
    if not state.inserted:
        return 1
    needed = ring.sample_limit.inserted_for(state.taken + count)
    return max(state.inserted + 1, needed // ring.transitions(1))


def wait_for_rows(
    ring: "Ring",
    count: int,
    can_draw: Callable[[], bool],
    deadline: Deadline,
    cancelled: Callable[[], bool],
) -> bool:
    """Sleeps until the limit allows `count` and `can_draw()`. False if time is up or cancelled."""
    has_waited = False
    with Notice(ring.segment.path) as notice:
        while not cancelled():
            state = ring.state()
            if (is_allowed := allowance(ring, state, count)) and can_draw():
                return True
            if state.shut_down:
                raise ShutDown()
            if not (nap := deadline.nap(NAPS)):
                break
            ring.count(core.SAMPLE_WAITS, not has_waited)
            has_waited = True
            notice.post(ROWS)
            goal = state.inserted + 1 if is_allowed else goal_for_sample(ring, state, count)
            ring.native.await_goal(state.operation, False, goal, nap)
            ring.count(core.SAMPLE_POLLS, NAPS * (ring.state().operation == state.operation))
    return False


def poll_for_rows(
    ring: "AnyRing",
    count: int,
    can_draw: Callable[[], bool],
    deadline: Deadline,
    cancelled: Callable[[], bool],
) -> bool:
    """The same, where no one server or futex can tell when to look again."""
    has_waited = False
    while not cancelled():
        has_ended = ring.last_state().shut_down == len(ring.shards)
        if ring.allowance(count) and can_draw():
            return True
        if has_ended:
            raise ShutDown()
        if not (nap := deadline.nap(NAPS)):
            break
        if not has_waited:
            has_waited = bool(ring.count(core.SAMPLE_WAITS, 1))
        time.sleep(nap)
    return False
