"""What several rings have in common as shards: their limit, their schema and their counts."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from trl_shared._native import core
from trl_shared.ring.errors import DeadSlot
from trl_shared.ring.interface import Counts, Ring, Store
from trl_shared.ring.limits import NO_LIMIT, Limit
from trl_shared.ring.schema import Schema
from trl_shared.runtime.hooks import renew_after_fork
from trl_shared.runtime.threads import run_concurrently

_T = TypeVar("_T")


class Shards(Store):
    """The part of `ShardSet` that moves no rows."""

    def __init__(self, shards: Sequence[Ring]) -> None:
        first = shards[0]
        for name in ("ndim", "compress"):
            if len(found := {getattr(shard.settings, name) for shard in shards}) > 1:
                raise ValueError(f"the shards have {name} {sorted(found)}; give them all the same")
        self._rings = shards
        size, heaps = (
            sum(s.settings.max_size for s in shards),
            [s.settings.heap_size for s in shards],
        )
        heap_size = None if None in heaps else sum(filter(None, heaps))
        self.settings = replace(first.settings, max_size=size, heap_size=heap_size)
        self.readonly = any(shard.readonly for shard in shards)
        self.id = "+".join(shard.id for shard in shards)
        self.name, self.defaults = None, first.defaults
        self.transport = "shm" if all(shard.is_local for shard in shards) else "network"
        self.offsets: list[int] = [0] * (len(shards) + 1)  # known with the schema
        self._schema: Schema | None = None
        self._limit: Limit | None = None
        self._checked: set[int] = set()
        self._maximum = 0.0
        self._after_fork()
        renew_after_fork(self)

    def _after_fork(self) -> None:
        self._home: int | None = None  # the shard that this handle appends to
        self._choosing = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._rings,)

    @property
    def rings(self) -> Sequence[Ring]:
        return self._rings

    def each(self, work: Callable[[int], _T], numbers: Iterable[int] | None = None) -> list[_T]:
        """Runs concurrently, so that the round trips overlap."""
        numbers = range(len(self._rings)) if numbers is None else list(numbers)
        remote = [number for number in numbers if not self._rings[number].is_local]
        return run_concurrently(work, numbers, remote[1:])

    def _all(self, work: Callable[[Ring], _T]) -> list[_T]:
        return self.each(lambda number: work(self._rings[number]))

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for shard in self._rings:
                stack.callback(shard.close)

    @property
    def closed(self) -> bool:
        return self._rings[0].closed

    def damaged(self, what: str) -> Exception:
        return self._rings[0].damaged(what)

    # The limit and the schema

    @property
    def limit(self) -> Limit | None:
        if self._limit is None and (limits := set(self._all(lambda s: s.limit)) - {None}):
            if len({replace(one, queue_size=bool(one.queue_size)) for one in limits if one}) > 1:
                found = sorted(map(str, limits))
                raise ValueError(f"the shards have different limits, {found}; give all the same")
            self._limit = min(filter(None, limits), key=lambda limit: limit.queue_size)
            self.is_unlimited = self._limit == NO_LIMIT
        return self._limit

    def require_limit(self, limit: Limit) -> None:
        self.offer_limit(limit)
        self._all(lambda shard: shard.require_limit(limit_for_shard(limit, shard)))

    def offer_limit(self, limit: Limit) -> None:
        self._all(lambda shard: shard.limit or shard.offer_limit(limit_for_shard(limit, shard)))

    @property
    def schema(self) -> Schema | None:
        if self._schema is None and (
            found := next(filter(None, self._all(lambda s: s.schema)), None)
        ):
            capacities = [found.refitted(shard.settings).capacity for shard in self._rings]
            self.offsets = [0, *itertools.accumulate(capacities)]
            self._schema = replace(found, capacity=self.offsets[-1])
        return self._schema

    def define(self, schema: Schema, first_rows: int = 0) -> Schema:
        self.check_writable()
        if self.schema is None:  # the first shard settles a race
            first = self._rings[0]
            first.define(schema.refitted(first.settings), first_rows)
        return self.require_schema()

    def checked(self, number: int) -> Ring:
        """A shard that is about to give or take rows, whose bytes must mean what the others' do."""
        shard = self._rings[number]
        if number not in self._checked:
            if shard.schema is None:
                raise DeadSlot(f"an index names no row, as shard {number} is empty")
            if shard.schema != self.require_schema().refitted(shard.settings):
                raise ValueError(
                    f"shard {number}'s first write had other keys, shapes or dtypes than another "
                    "shard's, or had them in another order; write the same rows to all"
                )
            self._checked.add(number)
        return shard

    # Counts

    def counts(self, cached: bool = False) -> Counts:
        found = [r.counts(True) for r in self._rings] if cached else self._all(lambda r: r.counts())
        return Counts._make(map(sum, zip(*found, strict=True)))

    def edit_version(self) -> list[Any]:
        return self._all(lambda shard: shard.edit_version())

    def cursors(self) -> tuple[int | None, int]:
        home = self._home or 0
        newest, following = self._rings[home].cursors()
        offset = self.offsets[home] if self.schema else 0
        return None if newest is None else offset + newest, offset + following

    def live_by_ring(self) -> list[list[range]]:
        found = self._all(lambda shard: shard.live())
        if any(map(any, found)):
            self.require_schema()
        return [
            [range(offset + run.start, offset + run.stop) for run in runs]
            for offset, runs in zip(self.offsets, found, strict=False)
        ]

    def heap_use(self) -> tuple[int, int]:
        used, budgets = zip(*self._all(lambda shard: shard.heap_use()), strict=True)
        return sum(used), sum(budgets)

    def count(self, counter: int, amount: int = 0) -> int:
        if amount and counter != core.PRIORITIZED:
            return self._rings[0].count(counter, amount)
        return sum(self._all(lambda shard: shard.count(counter, amount)))

    def has_priorities(self) -> bool:
        # A writer needs no shard but its own.
        return self._rings[self._home or 0].has_priorities()

    def new_seed(self) -> int:
        return self._rings[0].new_seed()


def limit_for_shard(limit: Limit, shard: Ring) -> Limit:
    return replace(limit, queue_size=limit.queue_size and shard.settings.max_size)
