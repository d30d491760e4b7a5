"""One sampler's private index of a ring. `_native/index.h` explains it."""

import threading
from typing import NamedTuple

from trl_shared._native import core
from trl_shared.ring import deadline as clock
from trl_shared.ring.deadline import Deadline
from trl_shared.ring.ring import Ring
from trl_shared.shm.forks import renew_after_fork

NO_COLUMN = -1
MAX_ENDS = core.MAX_ENDS
MAX_EPISODE_CELLS = core.MAX_EPISODE_CELLS


class Marks(NamedTuple):
    """The columns that tell episodes apart."""

    id: int = NO_COLUMN
    step: int = NO_COLUMN
    next_step: int = NO_COLUMN  # if that is not one more
    start: int = NO_COLUMN
    ends: tuple[int, ...] = ()


class Rule(NamedTuple):
    """The settings that may change between two draws."""

    length: int = 1
    left: int = 0
    right: int = 0
    strict: bool = True
    alpha: float = 0.0
    beta: float = 0.0
    eps: float = 0.0
    lowers_maximum: bool = False


# The addresses that a draw fills, as `Draw` in index.h lists them: the columns' (of single
# transitions), the cells', the generations', the weights', whether those are doubles, the lengths'.
Outputs = tuple[list[int], int, int, int, bool, int]


class Index:
    def __init__(self, ring: Ring, prioritized: bool, marks: Marks | None) -> None:
        self.ring = ring
        self.last_rule: Rule | None = None
        self._kind = prioritized, marks
        self._after_fork()
        renew_after_fork(self)

    def _after_fork(self) -> None:
        # Another thread may have been halfway through changing it.
        self._lock = threading.Lock()
        self._native: object = None

    def can_draw(self, rule: Rule) -> bool:
        return self.draw(rule, 0, 0, ([], 0, 0, 0, False, 0))

    def draw(self, rule: Rule, count: int, seed: int, outputs: Outputs) -> bool:
        """Catches up, then draws and reads `count` slices. False if there is nothing to draw."""
        deadline, self.last_rule = None, rule
        while (outcome := self._attempt(rule, count, seed, outputs)) == core.OUTRUN:
            deadline, seed = deadline or Deadline(clock.PATIENCE), seed + 1
            if not deadline.nap():
                raise TimeoutError(
                    f"for {deadline.timeout} s, writers replaced or edited rows faster than they "
                    "could be drawn; use a larger buffer"
                )
        if outcome not in (core.DONE, core.NOTHING):
            raise self.ring.error(outcome)
        return outcome == core.DONE

    def _attempt(self, rule: Rule, count: int, seed: int, outputs: Outputs) -> int:
        handle = self.ring.native
        with self._lock:
            # Kept only if the call ends well, as a failed one may leave it half changed.
            index, self._native = self._native or handle.new_index(*self._kind), None
            outcome = handle.sample(index, rule, count, seed, *outputs)
            if outcome != core.DAMAGED:
                self._native = index
        return outcome
