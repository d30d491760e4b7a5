"""A ring's priorities. `_native/priority.h` explains them.

They come and go as the address of 32-bit floats, and cells as that of 64-bit integers.
"""

from trl_shared._native import core
from trl_shared.ring.ring import Ring

find_bad = core.find_bad_priority


def declare_used(ring: Ring) -> None:
    """Tells writers, which need no sampler, that some process draws by priority."""
    ring.count(core.PRIORITIZED, 1)


def are_used(ring: Ring) -> bool:
    return ring.count(core.PRIORITIZED) > 0


def running_maximum(ring: Ring) -> float:
    return ring.native.running_maximum() if ring.schema else 1.0


def update(ring: Ring, cells: int, generations: int, priorities: int, count: int) -> None:
    """Drops, and counts, the updates of rows that have gone. `find_bad` must have found none.

    With 0 for `generations`, it is for the rows there now, and a cell with none is an error.
    """
    ring.check_writable()
    if ring.schema is None:
        raise ring.error(core.DEAD_SLOT)
    outcome = ring.native.update_priorities(cells, generations, priorities, count)
    if outcome != core.DONE:
        raise ring.error(outcome)


def read(ring: Ring, cells: int, count: int, priorities: int) -> None:
    if (outcome := ring.native.read_priorities(cells, count, priorities)) != core.DONE:
        raise ring.error(outcome)
