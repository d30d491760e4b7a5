"""One sampler's private index of a ring in shared memory."""

import math
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from trl_shared._native import core
from trl_shared.ring import admission, packed
from trl_shared.ring.blobs import NO_BLOBS
from trl_shared.ring.local.mapping import MappedRing
from trl_shared.ring.sampler_index import (
    LISTED_WORDS,
    QUESTION_WORDS,
    UNCOUNTED,
    DrawOptions,
    EpisodeColumns,
    IndexStats,
    Integers,
    Output,
    SamplerIndex,
    SamplerParams,
    answer_words,
)
from trl_shared.ring.schema import WORD, Schema
from trl_shared.runtime import deadline as clock
from trl_shared.runtime.deadline import Deadline
from trl_shared.runtime.hooks import renew_after_fork
from trl_shared.runtime.tasks import outcome_of

_NO_ADDRESSES = [0] * 4
_T = TypeVar("_T")


class LocalIndex(SamplerIndex):
    store: MappedRing

    def __init__(
        self, ring: MappedRing, prioritized: bool, episodes: EpisodeColumns | None
    ) -> None:
        self.store = ring
        self.kind = prioritized, episodes
        self._after_fork()
        renew_after_fork(self)

    def _after_fork(self) -> None:
        # Another thread may have been halfway through changing it.
        self._lock = threading.RLock()  # a signal handler that draws builds an index of its own
        self._native: object = None
        self._begun: tuple[object, object] | None = None  # a task, and the index that it has

    def stats(self, params: SamplerParams, count: int) -> IndexStats:
        ring = self.store
        if ring.schema is None:
            return IndexStats(0, math.inf, 1, 0)
        mass, min_weight = self._draw(params, 0, 0, None, math.inf)
        allowed = count and admission.allowance(ring, ring.state(), count)
        return IndexStats(mass, min_weight, ring.running_maximum(), allowed)

    def draw(
        self,
        params: SamplerParams,
        count: int,
        seed: int,
        output: Output,
        options: DrawOptions = UNCOUNTED,
    ) -> int:
        ring = self.store

        def draw() -> tuple[int, int]:
            if not self._draw(params, count, seed, output, options.min_weight)[0]:
                return 0, 0
            return count, _steps(params, count, output, options)

        def read_queue(tickets: Integers) -> int:
            (*columns, cells, generations, _, _), rows = output.allocate(), tickets.size
            np.remainder(tickets, ring.require_schema().capacity, packed.integers_at(cells, rows))
            ring.read(cells, rows, columns, generations, 1, output.blobs)
            return rows

        if not options.takes:
            return draw()[0]
        return admission.take(ring, count * params.length, draw, read_queue, options.calls)

    def _draw(
        self, params: SamplerParams, count: int, seed: int, output: Output | None, min_weight: float
    ) -> tuple[float, float]:
        """Returns the mass, which is 0 if nothing was drawn, and the least weight."""
        arguments = self._arguments(output, min_weight)
        return self._call(self.store.native.sample, params, count, seed, *arguments)

    def can_begin(self, schema: Schema) -> bool:
        return self.store.is_unlimited

    def begin(
        self, params: SamplerParams, count: int, seed: int, output: Output, options: DrawOptions
    ) -> Callable[[], bool]:
        handle = self.store.native
        arguments: tuple[Any, ...] = *self._arguments(output, options.min_weight), output
        with self._lock:
            index = self._take_native(handle)
            task = handle.sample(index, params, count, seed, *arguments)
            self._begun, self.last_params = (task, index), params

        def finish() -> bool:
            if (is_done := outcome_of(task) == core.DONE) and options.takes:
                handle.count_sample(_steps(params, count, output, options), options.calls)
            return is_done

        return finish

    def _take_native(self, handle: core.Core) -> object:
        """It is put back only if its call ends well, as a failed one may leave it half changed."""
        index, begun, self._native, self._begun = self._native, self._begun, None, None
        if begun and outcome_of(begun[0]) not in (core.DAMAGED, core.FAILED):
            return begun[1]
        return index or handle.new_index(*self.kind)

    def _arguments(self, output: Output | None, min_weight: float) -> tuple[Any, ...]:
        are_doubles = output is not None and output.weight_bytes == WORD
        *columns, cells, generations, weights, lengths = (
            output.allocate() if output else _NO_ADDRESSES
        )
        blobs = output.blobs if output and output.schema.coded else NO_BLOBS
        outputs = columns, cells, generations, weights, are_doubles, lengths
        return min_weight, *outputs, blobs.new_pile(self.store.native), blobs.encoded

    def answer(self, params: SamplerParams, questions: Integers) -> Integers:
        answers = np.empty((len(questions), answer_words(questions)), np.int64)
        shape = len(questions), questions.shape[1] - QUESTION_WORDS
        if answers.size:
            locate = self.store.native.locate
            self._call(locate, params, core.address_of(questions), *shape, core.address_of(answers))
        return answers

    def list_episodes(self, params: SamplerParams, most: int) -> tuple[Integers, int, int]:
        listed = np.empty((most, LISTED_WORDS), np.int64)
        count, ended = self._call(self.store.native.locate, params, 0, most, 0, listed.ctypes.data)
        return listed[:count], count, ended

    def _call(
        self, method: Callable[..., tuple[int, _T, _T]], params: SamplerParams, *arguments: Any
    ) -> tuple[_T, _T]:
        ring, deadline, self.last_params = self.store, None, params
        handle = ring.native
        while True:
            with self._lock:
                index = self._take_native(handle)
                outcome, first, second = method(index, params, *arguments)
                if outcome != core.DAMAGED:
                    self._native = index
            if outcome in (core.DONE, core.NOTHING):
                return first, second
            if outcome != core.CONTENDED:
                raise ring.error(outcome)
            if not (deadline := deadline or Deadline(clock.DEFAULT_TIMEOUT)).interval():
                raise TimeoutError(
                    f"for {deadline.timeout} s, writers replaced or edited rows faster than they "
                    "could be drawn; use a larger buffer"
                )


def _steps(params: SamplerParams, count: int, output: Output, options: DrawOptions) -> int:
    """The transitions that a draw counts as."""
    if output.has_lengths and not options.padded:
        return int(packed.integers_at(output.allocate()[-1], count).sum())
    return count * params.length
