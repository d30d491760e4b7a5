"""Which writes and samples a ring's limit admits. Nothing here sleeps.

Each side works out a bound from the other's count, and the commit checks its own count against
that bound. So any number of processes keep the limit together, and none holds a lock meanwhile.
"""

from collections.abc import Callable
from typing import TypeVar

from trl_shared.ring import queues
from trl_shared.ring.errors import DeadSlot, Limited, NoRoom, NoRows, ShutDown, no_rows_to_sample
from trl_shared.ring.interface import Ring, State, Store
from trl_shared.ring.limits import NO_LIMIT, Limit
from trl_shared.ring.sampler_index import Integers
from trl_shared.runtime.deadline import Deadline

_T = TypeVar("_T")


def bound_for_write(limit: Limit, state: State, rows: int, lanes: int) -> int:
    """The most rows that may have been inserted once these are. Raises if they can never fit."""
    bound = limit.most_inserted(state.taken) // lanes
    if limit.fits_write(rows * lanes):
        # Nobody samples before min_size, so holding back the write that reaches it would hang all.
        return max(bound, (limit.min_size - 1) // lanes + rows)
    if state.inserted + rows > bound:
        raise limit.misfit(f"a write of {rows * lanes:,}")
    return bound


def no_room(limit: Limit, count: int, deadline: Deadline) -> NoRoom:
    return NoRoom(
        f"no room for {count:,} more within {deadline.timeout} s, as samplers are behind "
        f"({limit}). If they wait too, use {limit.remedy}. If you drop these steps of an episode, "
        "call end_streams()"
    )


def sample_limit(store: Store) -> Limit:
    """What holds this handle's samples back. A read-only handle waits only for `min_size`."""
    limit = store.limit or NO_LIMIT
    return Limit(min_size=limit.min_size) if store.readonly and not limit.queue_size else limit


def allowance(ring: Ring, state: State, count: int) -> int:
    """How many of `count` transitions may be sampled: all or none, but for a queue's last."""
    limit = sample_limit(ring)
    limit.check_sample(count)
    if state.cursor == state.floor:
        return 0
    left = limit.most_taken(ring.transitions(state.inserted)) - state.taken
    if limit == NO_LIMIT or count <= left:
        return count
    return left if limit.queue_size and state.shut_down else 0


def allows(store: Store, count: int) -> bool:
    return any(allowance(ring, ring.state(), count) for ring in store.rings)


def take(
    store: Store,
    count: int,
    draw: Callable[[], tuple[_T, int]],
    read_queue: Callable[[Integers], _T] | None = None,
    calls: int = 1,
) -> _T:
    """Draws a batch, claims it under the limit, and counts it. Raises `NoRows` if not admitted.

    Args:
        draw: returns a batch and its number of transitions.
        read_queue: returns a queue's batch, from its rows' tickets.
    """
    batch, count = draw() if store.is_unlimited else _claim(store, count, draw, read_queue)
    if count:
        store.count_sample(count, calls)
    return batch


def _claim(
    ring: Store,
    count: int,
    draw: Callable[[], tuple[_T, int]],
    read_queue: Callable[[Integers], _T] | None,
) -> tuple[_T, int]:
    """G3: the claim comes after the copy, so a reader holds nothing that others wait for."""
    if not isinstance(ring, Ring):
        raise ValueError(
            "shards with a limit cannot count what this sampler reads; use RandomSampler or one of "
            "the shared samplers"
        )
    state = ring.state()
    if not (allowed := allowance(ring, state, count)) or not (limit := ring.limit):
        raise not_yet(ring, count)
    if limit == NO_LIMIT or (ring.readonly and not limit.queue_size):
        return draw()
    try:
        if limit.queue_size and read_queue:
            ring.check_writable()
            tickets = queues.oldest(ring, state, allowed)
            if tickets.size < (1 if state.shut_down else allowed):
                raise Limited()
            batch = read_queue(tickets)
            ring.use(tickets, state.restarts)
            return batch, tickets.size
        batch, count = draw()
        if count:
            bound = limit.most_taken(ring.transitions(ring.state().inserted))
            ring.claim(count, bound, state.restarts)
    except (Limited, DeadSlot):
        raise not_yet(ring, count) from None
    return batch, count


def not_yet(store: Store, count: int) -> RuntimeError:
    if (limit := sample_limit(store)) == NO_LIMIT:
        return no_rows_to_sample()
    limit.check_sample(count)
    if store.counts().shut_down == len(store.rings) and not allows(store, count):
        return ShutDown()
    return NoRows(
        f"Too few rows have been written for a batch of {count} ({limit}). To wait for them, pass "
        "wait=True.",
        count,
    )


def goal_for_sample(ring: Ring, state: State, count: int, seen: int | None) -> int:
    """The count of rows inserted at which a sampler should poll again, or 0 for at once.

    `seen` is the operation at which it was allowed a batch but found nothing to draw.
    """
    if allowance(ring, state, count):
        return state.inserted + 1 if state.operation == seen else 0
    if not state.inserted:
        return 1
    needed = sample_limit(ring).inserted_for(state.taken + count)
    return max(state.inserted + 1, needed // ring.transitions(1))
