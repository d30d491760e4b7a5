"""Replaces a buffer's rows by a checkpoint's. Whatever can refuse comes first (G5)."""

import itertools
import operator
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from trl_shared._native import core
from trl_shared.checkpoint.checkpoint import COUNTERS, Checkpoint, Part, Progress, no_progress
from trl_shared.layout.codecs import with_codecs
from trl_shared.layout.keys import describe
from trl_shared.ring import growth, queues
from trl_shared.ring.blobs import Blobs, text_bytes
from trl_shared.ring.interface import Ring
from trl_shared.ring.limits import NO_LIMIT, Limit
from trl_shared.ring.scan import ChunkSizer
from trl_shared.ring.schema import ADD, Codec, Name, Schema, name_of_key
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
    layout = _layout_for(rows, source.layout)
    capacities = [layout.schema.refitted(shard.settings).capacity for shard in store.rings]
    parts = _distribute(source, capacities)
    plans = [_plan(source, layout.schema, *each) for each in zip(store.rings, parts, strict=True)]
    layouts = []
    for shard in store.rings:
        found = shard.define(schema := layout.schema.refitted(shard.settings))
        if found != schema:
            shard.grow(_layout_for(Rows(shard), source.layout).schema)
        layouts.append(TensorLayout(shard.require_schema(), store.settings))
    rows.refresh()
    if _codecs(layout) == _codecs(source.layout):  # or else their size is not known
        saved = max(1, sum(part.rows for part in source.parts))
        for shard, plan in zip(store.rings, plans, strict=True):
            if size := source.value_bytes * plan.rows // saved:
                shard.reserve_values(size)

    ends, done = itertools.accumulate(part.rows for part in parts), 0
    sizes = [
        (part if store.is_ranked else plan).rows for part, plan in zip(parts, plans, strict=True)
    ]
    total = sum(sizes)
    for shard, layout, plan, kept, end in zip(
        store.rings, layouts, plans, sizes, ends, strict=True
    ):
        _empty(shard, plan)
        for name, counter in COUNTERS.items():
            value, now = source.counts.get(name, 0), shard.count(counter)
            if counter == core.PRIORITIZED:
                shard.count(counter, value)
            else:
                shard.count(counter, value * (shard is store.rings[0]) - now)
        shard.running_maximum(source.maximum)
        # A ranked ring chooses among all of the rows, and any other keeps the newest.
        for count in _fill(shard, layout, source, range(end - kept, end)):
            progress(done := done + count, total)
    rows.warn_of_eviction()


def _codecs(layout: TensorLayout) -> dict[Name, Codec]:
    schema = layout.schema
    return {name: schema.codecs[c] for name, c in _by_name(layout).items() if c in schema.coded}


def _layout_for(rows: Rows, saved: TensorLayout) -> TensorLayout:
    """The buffer's, with the late columns that the checkpoint needs. Refuses other rows."""
    settings = rows.store.settings
    if rows.known_layout is None:
        return TensorLayout.fitted(settings, saved.schema)
    schema = (layout := rows.refresh()).schema
    ours, theirs = _by_name(layout), _by_name(saved)
    for name in theirs | ours:
        mine, other = ours.get(name), theirs.get(name)
        if mine is None:
            fits = settings.new_keys == ADD and other not in saved.required
        elif other is None:
            fits = mine not in layout.required
        else:
            column, stored = (
                replace(c, codec="", stack_dim=None)
                for c in (layout.schema.columns[mine], saved.schema.columns[other])
            )
            if column.may_widen and column.widened() == stored:
                schema, column = growth.widened(schema, mine), stored
            fits = column == stored or (stored.may_widen and stored.widened() == column)
        if not fits:
            raise ValueError(
                f"{describe(name)} is {_kind(saved, other)} in the checkpoint, but "
                f"{_kind(layout, mine)} in this buffer; load it with trl_shared.load"
            )
    if theirs.keys() - ours.keys():
        schema = growth.merged(schema, with_codecs(saved.schema, settings, checks=False))
    return TensorLayout(schema, settings)


def _by_name(layout: TensorLayout) -> dict[Name, int]:
    return {name_of_key(leaf.key): column for column, leaf in enumerate(layout.leaves)}


def _kind(layout: TensorLayout, column: int | None) -> object:
    if column is None:
        return "absent"
    return layout.schema.columns[column].dtype, layout.schema.columns[column].shape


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


def _plan(source: Checkpoint, schema: Schema, shard: Ring, part: Part) -> Part:
    """What the shard will hold. Its counts leave neither side of its limit waiting for ever."""
    schema = schema.refitted(shard.settings)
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


def _fill(shard: Ring, layout: TensorLayout, source: Checkpoint, wanted: range) -> Any:
    """Yields the size of each step."""
    assert source.layout
    sizer, start, theirs = ChunkSizer(layout.schema), wanted.start, _by_name(source.layout)
    places = [
        None if column in layout.schema.widened else theirs.get(name_of_key(leaf.key))
        for column, leaf in enumerate(layout.leaves)
    ]
    ends = list(itertools.accumulate(part.rows for part in source.parts))
    fresh: dict[int, int] = {}
    while start < wanted.stop:
        stop = min(start + sizer.rows, wanted.stop, next(end for end in ends if end > start))
        tensors, streams, priorities = source.read(start, stop)
        streams = _renamed(shard, streams, fresh)
        columns = [
            leaf.blank((stop - start, *shape), dtype)
            if place is None
            else _cast(tensors[place], dtype)
            for place, leaf, shape, dtype in zip(
                places, layout.leaves, layout.shapes, layout.dtypes, strict=True
            )
        ]
        sizer.learn(_append(shard, layout, columns, streams, priorities))
        yield stop - start
        if (start := stop) in ends:  # another shard's ids were its own
            fresh.clear()


def _cast(values: Any, dtype: Any) -> Any:
    """Only the integers of a column that the buffer has widened differ."""
    return values if values.dtype is dtype else values.to(dtype)


@torch.compiler.disable
def _append(
    ring: Ring, layout: TensorLayout, columns: list[Any], streams: Any, priorities: Any
) -> int:
    """Returns the bytes of their text."""
    tensors = layout.encode(columns, blobs := Blobs())
    addresses = [tensor.data_ptr() for tensor in tensors]
    queues.restore(ring, addresses, streams, priorities, blobs)
    return text_bytes(layout.schema, addresses, len(streams))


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
    if ring.limit is None and (source.layout or source.limit != NO_LIMIT or source.limit.ranking):
        ring.offer_limit(Limit.checked(ring.settings, **asdict(source.limit)))
    on_one_thread(lambda: restore(Rows(ring), source, progress))
