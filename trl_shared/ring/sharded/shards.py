"""What several rings have in common as shards: their limit, their schema and their counts."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from trl_shared._native import core
from trl_shared.ring.errors import DeadSlot, Outgrown
from trl_shared.ring.growth import Conversion, keys_of, merged
from trl_shared.ring.interface import Counts, Memory, Ring, Store
from trl_shared.ring.limits import NO_LIMIT, Limit
from trl_shared.ring.sampler_index import Integers
from trl_shared.ring.schema import ADD, Schema
from trl_shared.runtime.hooks import renew_after_fork
from trl_shared.runtime.threads import run_concurrently

_T = TypeVar("_T")


class Shards(Store):
    """The part of `ShardSet` that moves no rows."""

    def __init__(self, shards: Sequence[Ring]) -> None:
        first = shards[0]
        for name in ("ndim", "compress", "dedup", "ragged", "new_keys", "optional", "dtypes"):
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
        self._conversions: dict[tuple[int, int, int, bool], Conversion] = {}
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
        if self._limit is None and (limits := list(filter(None, self._all(lambda s: s.limit)))):
            if len({(replace(x, queue_size=bool(x.queue_size)), x.ranking) for x in limits}) > 1:
                found = sorted(set(map(str, limits)))
                raise ValueError(f"the shards have different limits, {found}; give all the same")
            self._limit = min(limits, key=lambda limit: limit.queue_size)
            self.is_unlimited = self._limit == NO_LIMIT
        return self._limit

    def require_limit(self, limit: Limit) -> None:
        self.offer_limit(limit)
        self._all(lambda shard: shard.require_limit(limit_for_shard(limit, shard)))

    def offer_limit(self, limit: Limit) -> None:
        self._all(lambda shard: shard.limit or shard.offer_limit(limit_for_shard(limit, shard)))

    @property
    def schema(self) -> Schema | None:
        """Shards may gain their late columns in any order, so this is a union by key."""
        if self._schema is None:
            self._merge(self._all(lambda shard: shard.schema))
        return self._schema

    def refresh(self) -> None:
        def latest(shard: Ring) -> Schema | None:
            shard.refresh()
            return shard.schema

        self._merge(self._all(latest))

    def _merge(self, schemas: list[Schema | None]) -> None:
        with self._choosing:
            for schema in filter(None, schemas):
                if self._schema is None:
                    capacities = [schema.refitted(s.settings).capacity for s in self._rings]
                    self.offsets = [0, *itertools.accumulate(capacities)]
                    first = replace(schema, capacity=self.offsets[-1])
                    self._schema = self._schema or first
                with contextlib.suppress(ValueError):  # raised when that shard is used
                    union = self._union(before := self._schema, schema)
                    # A signal handler's merge is the later one, and its columns keep their numbers.
                    if self._schema is before:
                        self._schema = union

    def _union(self, schema: Schema, other: Schema) -> Schema:
        ours, theirs = keys_of(schema), keys_of(other)
        fits = {*ours[: schema.first_count]} <= {*theirs}, {*theirs[: other.first_count]} <= {*ours}
        if schema.lanes == other.lanes and (any if self.settings.new_keys == ADD else all)(fits):
            with contextlib.suppress(ValueError):
                return merged(schema, other)
        raise ValueError(
            "a shard's rows have other keys, shapes or dtypes than another shard's; write the same "
            "rows to all"
        )

    def define(self, schema: Schema, first_rows: int = 0) -> Schema:
        self.check_writable()
        if self.schema is None:  # the first shard settles a race
            first = self._rings[0]
            first.define(schema.refitted(first.settings), first_rows)
        return self.require_schema()

    def grow(self, schema: Schema, spare: int = 0) -> None:
        """In order, so that the first shard with rows settles a race."""
        self.check_writable()
        for shard in self._rings:
            if shard.schema:
                shard.grow(schema.refitted(shard.settings), spare)
        self.refresh()

    def conversion(self, number: int, columns: int, writes: bool = False) -> Conversion:
        """From a shard's rows to those of the version with so many columns; or back."""
        shard = self._rings[number]
        if (own := shard.schema) is None:
            raise DeadSlot(f"an index names no row, as shard {number} is empty")
        if found := self._conversions.get(key := (number, len(own.columns), columns, writes)):
            return found
        schema = self.schema_for(columns)
        if self._union(schema, own) is not schema and not writes:
            raise Outgrown()
        if writes and merged(own, schema) is not own:
            shard.grow(schema.refitted(shard.settings))
            own = shard.require_schema()
        self._conversions[key] = Conversion(schema, own) if writes else Conversion(own, schema)
        return self._conversions[key]

    def split(self, indices: Integers, parts: int) -> Iterator[tuple[int, Integers, Integers]]:
        """For each shard that they name: its number, their positions, and its own indices."""
        starts = np.array(self.offsets) * parts
        if indices.size and not 0 <= indices.min() <= indices.max() < starts[-1]:
            raise DeadSlot("an index names no row of any shard")
        numbers = np.searchsorted(starts, indices, "right") - 1
        for number in np.unique(numbers).tolist():
            positions = np.flatnonzero(numbers == number)
            yield number, positions, indices[positions] - starts[number]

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

    def memory(self) -> Memory:
        return Memory._make(map(sum, zip(*self._all(lambda shard: shard.memory()), strict=True)))

    def count(self, counter: int, amount: int = 0) -> int:
        if amount and counter != core.PRIORITIZED:
            return self._rings[0].count(counter, amount)
        return sum(self._all(lambda shard: shard.count(counter, amount)))

    def _has_announced_sampler(self) -> bool:
        # A writer needs no shard but its own.
        return self._rings[self._home or 0]._has_announced_sampler()

    def new_seed(self) -> int:
        return self._rings[0].new_seed()


def limit_for_shard(limit: Limit, shard: Ring) -> Limit:
    return replace(limit, queue_size=limit.queue_size and shard.settings.max_size)
