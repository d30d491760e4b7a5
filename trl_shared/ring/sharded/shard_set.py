"""Several rings as one. Each shard's slots come after those of the shards before it."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trl_shared._native import core
from trl_shared.ring import packed
from trl_shared.ring.blobs import NO_BLOBS, Blobs
from trl_shared.ring.errors import Conflict, DeadSlot
from trl_shared.ring.interface import ANY_SLOT, Counts, Ring, Store
from trl_shared.ring.limits import NO_LIMIT
from trl_shared.ring.sampler_index import EpisodeColumns
from trl_shared.ring.schema import PRIORITY_BYTES, WORD
from trl_shared.ring.sharded.index import ShardedIndex
from trl_shared.ring.sharded.shards import Shards, limit_for_shard
from trl_shared.ring.streams import Streams
from trl_shared.ring.waiting import poll_rows
from trl_shared.runtime.deadline import Deadline

_Integers = NDArray[np.int64]


class ShardSet(Shards):
    # Writes

    def _own_shard(self) -> int:
        """Writers take turns among the shards on their machine, or else among all."""
        with self._choosing:  # two shards could give two threads the same stream id
            if self._home is None:
                numbers = range(len(self._rings))
                near = [number for number in numbers if self._rings[number].is_local] or numbers
                turn = self._rings[near[0]].count(core.SHARD_WRITERS, 1) - 1
                shard = self._rings[home := near[turn % len(near)]]
                if shard.schema is None:
                    shard.require_limit(limit_for_shard(self.limit or NO_LIMIT, shard))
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
        blobs: Blobs = NO_BLOBS,
    ) -> int:
        self.check_writable()
        if not rows:
            return 0
        deadline = Deadline(timeout)
        home = deadline.run(self._own_shard)
        convert = deadline.run(self.conversion, home, len(sources), True)
        if at != ANY_SLOT:
            raise Conflict("shards have no common cursor")
        if not convert.is_identity:
            columns = convert(_gathered(sources, convert.source.widths, rows, slice(None)), rows)
            sources = _addresses(columns)
        first = self._rings[home].append(
            sources, rows, slots, timeout, at, streams, priorities, blobs
        )
        if slots:
            placed = packed.integers_at(slots, rows)
            placed[placed >= 0] += self.offsets[home]
        return first

    def flush(self, timeout: float | None = None) -> None:
        self._rings[self._home or 0].flush(timeout)

    def edit(
        self,
        sources: list[int],
        rows: int,
        tickets: int,
        since: Any = None,
        timeout: float | None = None,
        blobs: Blobs = NO_BLOBS,
    ) -> int:
        schema, gone = self.schema_for(len(sources)), 0
        generations, slots = np.divmod(packed.integers_at(tickets, rows), schema.capacity)
        for number, positions, local in self.split(slots, 1):
            convert = self.conversion(number, len(sources), True)
            local += generations[positions] * convert.target.capacity
            given = _gathered(sources, schema.widths, rows, positions)
            parts, version = convert(given, local.size, fills=False), since and since[number]
            gone += self._rings[number].edit(
                _addresses(parts), local.size, local.ctypes.data, version, timeout, blobs
            )
        return gone

    def persist(self, timeout: float | None = None) -> None:
        self._all(lambda shard: shard.persist(timeout))

    def empty(self, written: int | None = None) -> None:
        self._all(lambda shard: shard.empty(written))

    def shutdown(self) -> None:
        with contextlib.ExitStack() as stack:  # a lost shard must not keep the others running
            # Callbacks run last first, and the shard with pipelined writes must not be outrun.
            for shard in sorted(self._rings, key=lambda s: s is self._rings[self._home or 0]):
                stack.callback(shard.shutdown)

    # Reads

    def read(
        self,
        indices: int,
        count: int,
        targets: list[int],
        generations: int = 0,
        parts: int = 1,
        blobs: Blobs = NO_BLOBS,
        streams: int = 0,
    ) -> None:
        widths = [*(width // parts for width in self.schema_for(len(targets)).widths), WORD, WORD]
        places = list(zip([*targets, generations, streams], widths, strict=True))
        split = {n: rest for n, *rest in self.split(packed.integers_at(indices, count), parts)}

        def fetch(number: int) -> list[packed.Bytes | None]:
            local, convert = split[number][1], self.conversion(number, len(targets))
            wanted = {place for place, at in zip(convert.places, targets, strict=True) if at}
            columns = [
                np.empty((local.size, width // parts), np.uint8) if column in wanted else None
                for column, width in enumerate(convert.source.widths)
            ]
            words = [
                np.empty((local.size, WORD), np.uint8) if at else None
                for at in (generations, streams)
            ]
            own_generations, own_streams = _addresses(words)
            self._rings[number].read(
                local.ctypes.data,
                local.size,
                _addresses(columns),
                own_generations,
                parts,
                blobs,
                own_streams,
            )
            return [*convert(columns, local.size, parts), *words]

        for (positions, _), found in zip(split.values(), self.each(fetch, split), strict=True):
            for (target, width), rows in zip(places, found, strict=True):
                if target and rows is not None:
                    packed.rows_at(target, count, width)[positions] = rows

    def new_index(self, prioritized: bool, episodes: EpisodeColumns | None) -> ShardedIndex:
        return ShardedIndex(self, prioritized, episodes)

    def await_rows(self, count: int, seen: int | None, seconds: float) -> tuple[bool, Counts]:
        return poll_rows(self, count, seconds)

    # Priorities

    def update_priorities(self, cells: int, generations: int, priorities: int, count: int) -> None:
        self.check_writable()
        if (schema := self.schema) is None:
            raise DeadSlot("an index names no row; the buffer holds 0 rows")
        indices, lanes = packed.integers_at(cells, count), schema.lane_count
        split = {number: rest for number, *rest in self.split(indices, lanes)}
        if not generations and len(split) > 1:  # G5: before any shard is changed
            live = self.live()
            slots = indices // lanes
            if not np.any([(slots >= run.start) & (slots < run.stop) for run in live], 0).all():
                raise DeadSlot(f"an index names no row; the shards' rows are in {live}")

        given = [generations, priorities], [WORD, PRIORITY_BYTES], count
        parts = {number: _gathered(*given, positions) for number, (positions, _) in split.items()}

        def update(number: int) -> None:
            local, (known, values) = split[number][1], _addresses(parts[number])
            self._rings[number].update_priorities(local.ctypes.data, known, values, local.size)

        self.each(update, split)
        if packed.rows_at(priorities, count, PRIORITY_BYTES).view(np.float32).max() > self._maximum:
            self.running_maximum(self.running_maximum())

    def running_maximum(self, at_least: float = 0.0) -> float:
        self._maximum = max(self._all(lambda shard: shard.running_maximum(at_least)))
        return self._maximum


def join(rings: Sequence[Ring]) -> Store:
    return rings[0] if len(rings) == 1 else ShardSet(rings)


def _gathered(
    addresses: list[int], widths: list[int], count: int, positions: _Integers | slice
) -> list[packed.Bytes | None]:
    pairs = zip(addresses, widths, strict=True)
    return [packed.rows_at(at, count, width)[positions] if at else None for at, width in pairs]


def _addresses(arrays: Sequence[packed.Bytes | None]) -> list[int]:
    return [0 if array is None else array.ctypes.data for array in arrays]
