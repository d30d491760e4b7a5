"""Several rings as one. Each shard's slots come after those of the shards before it."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from trl_shared._native import core
from trl_shared.ring import gate, packed
from trl_shared.ring.base import ANY_SLOT, AnyRing
from trl_shared.ring.deadline import Deadline
from trl_shared.ring.draws import Marks
from trl_shared.ring.errors import Conflict, DeadSlot
from trl_shared.ring.limits import NO_LIMIT, Limit
from trl_shared.ring.schema import PRIORITY_BYTES, WORD, Schema
from trl_shared.ring.state import State
from trl_shared.ring.streams import Streams
from trl_shared.rpc.sharded_index import ShardedIndex
from trl_shared.rpc.side_by_side import side_by_side
from trl_shared.shm.forks import renew_after_fork

_T = TypeVar("_T")
_Integers = NDArray[np.int64]


class ShardedRing(AnyRing):
    def __init__(self, shards: list[AnyRing]) -> None:
        first = shards[0]
        for name in ("ndim", "compress"):
            if len(found := {getattr(shard.settings, name) for shard in shards}) > 1:
                raise ValueError(f"the shards have {name} {sorted(found)}; give them all the same")
        self._shards = shards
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
        self._home: int | None = None
        self._choosing = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardedRing, (self._shards,)

    @property
    def shards(self) -> list[AnyRing]:
        return self._shards

    def joined(self, shards: list[AnyRing]) -> AnyRing:
        return ShardedRing(shards)

    def each(self, work: Callable[[int], _T], numbers: Iterable[int] | None = None) -> list[_T]:
        """Side by side, so that the round trips overlap."""
        numbers = range(len(self._shards)) if numbers is None else list(numbers)
        remote = [number for number in numbers if not self._shards[number].is_local]
        return side_by_side(work, numbers, remote[1:])

    def _all(self, work: Callable[[AnyRing], _T]) -> list[_T]:
        return self.each(lambda number: work(self._shards[number]))

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for shard in self._shards:
                stack.callback(shard.close)

    @property
    def closed(self) -> bool:
        return self._shards[0].closed

    def damaged(self, what: str) -> Exception:
        return self._shards[0].damaged(what)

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
        self._all(lambda shard: shard.require_limit(_for_shard(limit, shard)))

    def offer_limit(self, limit: Limit) -> None:
        self._all(lambda shard: shard.limit or shard.offer_limit(_for_shard(limit, shard)))

    @property
    def schema(self) -> Schema | None:
        if self._schema is None and (
            found := next(filter(None, self._all(lambda s: s.schema)), None)
        ):
            capacities = [found.refitted(shard.settings).capacity for shard in self._shards]
            self.offsets = [0, *itertools.accumulate(capacities)]
            self._schema = replace(found, capacity=self.offsets[-1])
        return self._schema

    def define(self, schema: Schema, first_rows: int = 0) -> Schema:
        self.check_writable()
        if self.schema is None:  # the first shard settles a race
            first = self._shards[0]
            first.define(schema.refitted(first.settings), first_rows)
        return self.require_schema()

    def checked(self, number: int) -> AnyRing:
        """A shard that is about to give or take rows, whose bytes must mean what the others' do."""
        shard = self._shards[number]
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

    def state(self) -> State:
        return _summed(self._all(lambda shard: shard.state()))

    def last_state(self) -> State:
        return _summed([shard.last_state() for shard in self._shards])

    def moment(self) -> list[Any]:
        return self._all(lambda shard: shard.moment())

    def live(self) -> list[range]:
        return list(itertools.chain(*self.live_by_shard()))

    def live_by_shard(self) -> list[list[range]]:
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
            return self._shards[0].count(counter, amount)
        return sum(self._all(lambda shard: shard.count(counter, amount)))

    def has_priorities(self) -> bool:
        # A writer needs no shard but its own.
        return self._shards[self._home or 0].has_priorities()

    def new_seed(self) -> int:
        return self._shards[0].new_seed()

    # Writes

    def _own_shard(self) -> int:
        """Writers take turns among the shards on their machine, or else among all."""
        with self._choosing:  # two shards could give two threads the same stream id
            if self._home is None:
                numbers = range(len(self._shards))
                near = [number for number in numbers if self._shards[number].is_local] or numbers
                turn = self._shards[near[0]].count(core.SHARD_WRITERS, 1) - 1
                shard = self._shards[home := near[turn % len(near)]]
                if shard.schema is None:
                    shard.require_limit(_for_shard(self.limit or NO_LIMIT, shard))
                    shard.define(self.require_schema().refitted(shard.settings))
                if self._home is None:  # unless a signal handler has written meanwhile
                    self._home = home
            return self._home

    def append(
        self,
        sources: list[int],
        rows: int,
        slots: int = 0,
        timeout: float | None = None,
        at: int = ANY_SLOT,
        streams: Streams | None = None,
        priorities: int = 0,
    ) -> int:
        self.check_writable()
        if not rows:
            return 0
        deadline = Deadline(timeout)
        shard = deadline.run(self.checked, home := deadline.run(self._own_shard))
        if at != ANY_SLOT:
            raise Conflict("shards have no common cursor")
        first = shard.append(sources, rows, slots, timeout, at, streams, priorities)
        if slots and first >= 0:
            packed.integers_at(slots, rows)[:] += self.offsets[home]
        return first

    def flush(self, timeout: float | None = None) -> None:
        self._shards[self._home or 0].flush(timeout)

    def edit(
        self,
        sources: list[int],
        rows: int,
        tickets: int,
        since: Any = None,
        timeout: float | None = None,
    ) -> int:
        schema, gone = self.require_schema(), 0
        generations, slots = np.divmod(packed.integers_at(tickets, rows), schema.capacity)
        for number, positions, local in self._split(slots, 1):
            shard = self.checked(number)
            local += generations[positions] * shard.require_schema().capacity
            parts = _gathered(sources, schema.widths, rows, positions)
            moment = since and since[number]
            gone += shard.edit(_addresses(parts), local.size, local.ctypes.data, moment, timeout)
        return gone

    def persist(self, timeout: float | None = None) -> None:
        self._all(lambda shard: shard.persist(timeout))

    def restart(self, *, written: int | None = None, **_: int) -> None:
        self._all(lambda shard: shard.restart(written=written))

    def shutdown(self) -> None:
        with contextlib.ExitStack() as stack:  # a lost shard must not keep the others running
            # Callbacks run last first, and the shard with pipelined writes must not be outrun.
            for shard in sorted(self._shards, key=lambda s: s is self._shards[self._home or 0]):
                stack.callback(shard.shutdown)

    # Reads

    def _split(self, indices: _Integers, parts: int) -> Iterator[tuple[int, _Integers, _Integers]]:
        """For each shard that they name: its number, their positions, and its own indices."""
        starts = np.array(self.offsets) * parts
        if indices.size and not 0 <= indices.min() <= indices.max() < starts[-1]:
            raise DeadSlot("an index names no row of any shard")
        numbers = np.searchsorted(starts, indices, "right") - 1
        for number in np.unique(numbers).tolist():
            positions = np.flatnonzero(numbers == number)
            yield number, positions, indices[positions] - starts[number]

    def _read_each(
        self,
        indices: _Integers,
        parts: int,
        targets: list[int],
        widths: list[int],
        read: Callable[[AnyRing, _Integers, list[int]], None],
    ) -> None:
        split = {number: rest for number, *rest in self._split(indices, parts)}

        def fetch(number: int) -> list[packed.Bytes | None]:
            local = split[number][1]
            pairs = zip(targets, widths, strict=True)
            found = [np.empty((local.size, w), np.uint8) if at else None for at, w in pairs]
            read(self.checked(number), local, _addresses(found))
            return found

        for (positions, _), found in zip(split.values(), self.each(fetch, split), strict=True):
            for target, width, rows in zip(targets, widths, found, strict=True):
                if rows is not None:
                    packed.rows_at(target, indices.size, width)[positions] = rows

    def read(
        self, indices: int, count: int, targets: list[int], generations: int = 0, parts: int = 1
    ) -> None:
        def read(shard: AnyRing, local: _Integers, into: list[int]) -> None:
            shard.read(local.ctypes.data, local.size, into[:-1], into[-1], parts)

        widths = [width // parts for width in (*self.require_schema().widths, WORD)][: len(targets)]
        slots = packed.integers_at(indices, count)
        self._read_each(slots, parts, [*targets, generations], [*widths, WORD], read)

    def new_index(self, prioritized: bool, marks: Marks | None) -> ShardedIndex:
        return ShardedIndex(self, prioritized, marks)

    def allowance(self, count: int) -> int:
        return max(self._all(lambda shard: shard.allowance(count)))

    def claim(self, count: int, bound: int, restarts: int) -> None:
        raise ValueError(
            "shards with a limit cannot count what this sampler reads; use RandomSampler or one of "
            "the shared samplers"
        )

    def wait_for_rows(
        self,
        count: int,
        can_draw: Callable[[], bool],
        deadline: Deadline,
        cancelled: Callable[[], bool] | None,
    ) -> bool:
        return deadline.run(gate.poll_for_rows, self, count, can_draw, deadline, cancelled or bool)

    # Priorities

    def update_priorities(self, cells: int, generations: int, priorities: int, count: int) -> None:
        self.check_writable()
        if (schema := self.schema) is None:
            raise DeadSlot("an index names no row; the buffer holds 0 rows")
        indices, lanes = packed.integers_at(cells, count), schema.lane_count
        split = {number: rest for number, *rest in self._split(indices, lanes)}
        if not generations and len(split) > 1:  # G5: before any shard is changed
            live = self.live()
            slots = indices // lanes
            if not np.any([(slots >= run.start) & (slots < run.stop) for run in live], 0).all():
                raise DeadSlot(f"an index names no row; the shards' rows are in {live}")

        given = [generations, priorities], [WORD, PRIORITY_BYTES], count
        parts = {number: _gathered(*given, positions) for number, (positions, _) in split.items()}

        def update(number: int) -> None:
            local, (known, values) = split[number][1], _addresses(parts[number])
            self.checked(number).update_priorities(local.ctypes.data, known, values, local.size)

        self.each(update, split)
        if packed.rows_at(priorities, count, PRIORITY_BYTES).view(np.float32).max() > self._maximum:
            self.running_maximum(self.running_maximum())

    def read_priorities(self, cells: int, count: int, priorities: int) -> None:
        def read(shard: AnyRing, local: _Integers, into: list[int]) -> None:
            shard.read_priorities(local.ctypes.data, local.size, *into)

        indices, lanes = packed.integers_at(cells, count), self.require_schema().lane_count
        self._read_each(indices, lanes, [priorities], [PRIORITY_BYTES], read)

    def running_maximum(self, at_least: float = 0.0) -> float:
        self._maximum = max(self._all(lambda shard: shard.running_maximum(at_least)))
        return self._maximum


def _for_shard(limit: Limit, shard: AnyRing) -> Limit:
    return replace(limit, queue_size=limit.queue_size and shard.settings.max_size)


def _summed(states: list[State]) -> State:
    return State._make(map(sum, zip(*states, strict=True)))


def _gathered(
    addresses: list[int], widths: list[int], count: int, positions: _Integers
) -> list[packed.Bytes | None]:
    pairs = zip(addresses, widths, strict=True)
    return [packed.rows_at(at, count, width)[positions] if at else None for at, width in pairs]


def _addresses(arrays: list[packed.Bytes | None]) -> list[int]:
    return [0 if array is None else array.ctypes.data for array in arrays]
