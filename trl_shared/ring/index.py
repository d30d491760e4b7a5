"""One sampler's private index of a ring in shared memory."""

import math
import threading
from typing import TYPE_CHECKING

import numpy as np

from trl_shared._native import core
from trl_shared.ring import blobs, gate
from trl_shared.ring import deadline as clock
from trl_shared.ring.deadline import Deadline
from trl_shared.ring.draws import FREE, AnyIndex, Marks, Outputs, Rule, Survey, Terms
from trl_shared.ring.schema import WORD
from trl_shared.shm.forks import renew_after_fork

if TYPE_CHECKING:
    from trl_shared.ring.ring import Ring

_NO_OUTPUTS: Outputs = [], 0, 0, 0, False, 0


class Index(AnyIndex):
    ring: "Ring"

    def __init__(self, ring: "Ring", prioritized: bool, marks: Marks | None) -> None:
        self.ring = ring
        self.kind = prioritized, marks
        self._after_fork()
        renew_after_fork(self)

    def _after_fork(self) -> None:
        # Another thread may have been halfway through changing it.
        self._lock = threading.RLock()  # a signal handler that draws builds an index of its own
        self._native: object = None

    def survey(self, rule: Rule, count: int) -> Survey:
        ring = self.ring
        if ring.schema is None:
            return Survey(0, math.inf, 1, 0)
        mass, lightest = self._draw(rule, 0, 0, _NO_OUTPUTS, math.inf)
        return Survey(mass, lightest, ring.running_maximum(), count and ring.allowance(count))

    def draw(self, rule: Rule, count: int, seed: int, outputs: Outputs, terms: Terms = FREE) -> int:
        if not terms.takes:
            return count if self._draw(rule, count, seed, outputs, terms.lightest)[0] else 0

        def draw() -> tuple[tuple[int, int], int]:
            slices = count if self._draw(rule, count, seed, outputs, terms.lightest)[0] else 0
            steps = slices * rule.length
            if slices and outputs[5] and not terms.padded:
                steps = int(np.frombuffer(core.view(outputs[5], WORD * count), np.int64).sum())
            return (slices, steps), steps

        def read_from(ticket: int, rows: int) -> tuple[int, int]:
            columns, cells, generations = outputs[:3]
            core.fill_slots(cells, ticket, rows, self.ring.require_schema().capacity)
            self.ring.read(cells, rows, columns, generations)
            return rows, rows

        if self.ring.is_unlimited:
            slices, steps = draw()[0]
        else:
            slices, steps = gate.take(self.ring, count * rule.length, draw, read_from)
        self.ring.native.count_sample(steps, terms.calls * bool(slices))
        return slices

    def _draw(
        self, rule: Rule, count: int, seed: int, outputs: Outputs, lightest: float
    ) -> tuple[float, float]:
        """Returns the mass, which is 0 if nothing was drawn, and the lightest weight."""
        handle, deadline, self.last_rule = self.ring.native, None, rule
        while True:
            with self._lock:
                # Kept only if the call ends well, as a failed one may leave it half changed.
                index, self._native = self._native or handle.new_index(*self.kind), None
                outcome, mass, least = handle.sample(index, rule, count, seed, lightest, *outputs)
                if outcome != core.DAMAGED:
                    self._native = index
            if outcome == core.DONE and count and (heap := self.ring.heap):
                steps, lanes = count * rule.length, heap.schema.lane_count
                extents = blobs.extents_in(heap.schema, outputs[0], steps, lanes)
                if not self.ring.use_files(heap.fetch, extents):
                    outcome = core.CONTENDED
            if outcome in (core.DONE, core.NOTHING):
                return mass, least
            if outcome != core.CONTENDED:
                raise self.ring.error(outcome)
            deadline, seed = deadline or Deadline(clock.PATIENCE), seed + 1
            if not deadline.nap():
                raise TimeoutError(
                    f"for {deadline.timeout} s, writers replaced or edited rows faster than they "
                    "could be drawn; use a larger buffer"
                )
