"""Replaces a buffer's rows by a checkpoint's. Whatever can refuse comes first (G5)."""

import itertools
import operator
from dataclasses import asdict
from typing import Any

import numpy as np

from trl_shared._native import core
from trl_shared.checkpoint.checkpoint import COUNTERS, Checkpoint, Part, Progress, no_progress
from trl_shared.layout.keys import describe
from trl_shared.ring.interface import Ring
from trl_shared.ring.limits import NO_LIMIT, Limit
from trl_shared.ring.scan import ChunkSizer
from trl_shared.ring.schema import Schema
from trl_shared.rows.layout import TensorLayout
from trl_shared.rows.rows import Rows
from trl_shared.tensors.threads import on_one_thread


def restore(rows: Rows, source: Checkpoint, progress: Progress = no_progress) -> None:
    store = rows.store
    store.check_writable()
    if source.layout is None:
        return store.empty(written=0)
    if source.settings.ndim != store.settings.ndim:
        raise ValueError(
            f"the checkpoint has ndim={source.settings.ndim}; load it into a buffer with the same"
        )
    layout = rows.known_layout or TensorLayout.fitted(store.settings, source.layout.schema)
    order = _order(source.layout, layout)
    schemas = [layout.schema.refitted(shard.settings) for shard in store.rings]
    parts = _distribute(source, [schema.capacity for schema in schemas])
    plans = [_plan(source, *each) for each in zip(store.rings, schemas, parts, strict=True)]
    for shard, schema in zip(store.rings, schemas, strict=True):
        if shard.define(schema) != schema:
            raise ValueError("another process has just written other rows; use another buffer")

    ends, done = itertools.accumulate(part.rows for part in parts), 0
    total = sum(plan.rows for plan in plans)
    for shard, plan, end in zip(store.rings, plans, ends, strict=True):
        _empty(shard, plan)
        for name, counter in COUNTERS.items():
            value, now = source.counts.get(name, 0), shard.count(counter)
            if counter == core.PRIORITIZED:
                shard.count(counter, value)
            else:
                shard.count(counter, value * (shard is store.rings[0]) - now)
        shard.running_maximum(source.maximum)
        for count in _fill(rows, shard, source, range(end - plan.rows, end), order):
            progress(done := done + count, total)


def _order(saved: TensorLayout, layout: TensorLayout) -> list[int]:
    """For each of the buffer's columns, the checkpoint's."""

    def kinds(of: TensorLayout) -> dict[Any, Any]:
        pairs = zip(of.leaves, of.schema.columns, strict=True)
        return {tuple(map(str, leaf.key)): (c.dtype, c.shape) for leaf, c in pairs}

    theirs, ours = kinds(saved), kinds(layout)
    for key in theirs | ours:
        if theirs.get(key) != ours.get(key):
            raise ValueError(
                f"{describe(key)} is {theirs.get(key, 'absent')} in the checkpoint, but "
                f"{ours.get(key, 'absent')} in this buffer; load it with trl_shared.load"
            )
    places = {key: place for place, key in enumerate(theirs)}
    return [places[key] for key in ours]


def _distribute(source: Checkpoint, capacities: list[int]) -> list[Part]:
    """A part for each shard. Unless they match those saved, rows go by the shards' sizes."""
    sizes = [part.rows for part in source.parts]
    if len(sizes) == len(capacities):
        must_move = sum(sizes) <= sum(capacities) and any(map(operator.gt, sizes, capacities))
        if source.limit.queue_size or not must_move:
            return source.parts
    if source.limit.queue_size:
        raise ValueError(f"this queue had {len(source.parts)} shards; load it into as many")
    rows, _, _, *counts = map(sum, zip(*source.parts, strict=True))

    def split(total: int) -> list[int]:
        ends = [total * end // sum(capacities) for end in itertools.accumulate(capacities)]
        return np.diff(ends, prepend=0).tolist()

    shares = zip(split(rows), *map(split, counts), strict=True)
    return [Part(share, 0, 0, *rest) for share, *rest in shares]


def _plan(source: Checkpoint, shard: Ring, schema: Schema, part: Part) -> Part:
    """What the shard will hold. Its counts leave neither side of its limit waiting for ever."""
    limit, rows = shard.limit or NO_LIMIT, min(part.rows, schema.capacity)
    inserted = max(part.inserted, rows)
    transitions, taken = inserted * schema.lane_count, part.taken
    if not limit.queue_size:
        taken = min(max(taken, limit.taken_for(transitions)), limit.most_taken(transitions))
        taken = part.taken if limit == source.limit else taken
    elif not source.limit.queue_size:
        taken = inserted - rows
    elif inserted - taken > rows:
        raise ValueError(
            f"the checkpoint's queue has {inserted - taken:,} rows waiting, but this one holds "
            f"{schema.capacity:,}; use a larger max_size"
        )
    else:
        rows = inserted - taken  # with the others, `taken` would be ahead until the load had ended
    # A ring that is not full starts at slot 0, as one that was never saved does.
    keeps_slots = rows == schema.capacity or not part.first % schema.capacity
    first = (
        part.first if keeps_slots and (part.rows, part.capacity) == (rows, schema.capacity) else 0
    )
    taken *= limit != NO_LIMIT
    return Part(rows, first, schema.capacity, max(part.written, rows), inserted, taken)


def _empty(shard: Ring, plan: Part) -> None:
    """The rows get their old generations, unless the buffer has used those since."""
    lap = -(-shard.state().cursor // plan.capacity) * plan.capacity
    shard.restart(
        ticket=max(plan.first, lap + plan.first % plan.capacity),
        written=plan.written - plan.rows,
        inserted=plan.inserted - plan.rows,
        taken=plan.taken,
    )


def _fill(rows: Rows, shard: Ring, source: Checkpoint, wanted: range, order: list[int]) -> Any:
    """Yields the size of each step."""
    sizer, start = ChunkSizer(shard.require_schema()), wanted.start
    ends = list(itertools.accumulate(part.rows for part in source.parts))
    fresh: dict[int, int] = {}
    while start < wanted.stop:
        stop = min(start + sizer.rows, wanted.stop, next(end for end in ends if end > start))
        tensors, streams, priorities = source.read(start, stop)
        streams = _renamed(shard, streams, fresh)
        sizer.learn(rows.restore(shard, [tensors[c] for c in order], streams, priorities))
        yield stop - start
        if (start := stop) in ends:  # another shard's ids were its own
            fresh.clear()


def _renamed(shard: Ring, streams: Any, fresh: dict[int, int]) -> Any:
    """Each saved stream gets an id that no writer has, so no later step joins its episodes."""
    starts = np.flatnonzero(np.diff(streams, prepend=~streams[0]))
    runs = streams[starts].tolist()
    if unknown := set(runs) - fresh.keys():
        last = shard.count(core.STREAMS, len(unknown))
        fresh.update(zip(unknown, itertools.count(last, -1)))
    return np.repeat([fresh[run] for run in runs], np.diff(starts, append=streams.size))


def fill_new_ring(ring: Ring, source: Checkpoint, progress: Progress = no_progress) -> None:
    """A ring that has no limit yet gets the checkpoint's, since its first rows fix one."""
    if ring.limit is None and (source.layout or source.limit != NO_LIMIT):
        ring.offer_limit(Limit.checked(ring.settings, **asdict(source.limit)))
    on_one_thread(lambda: restore(Rows(ring), source, progress))
