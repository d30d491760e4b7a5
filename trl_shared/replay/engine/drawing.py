"""Draws one batch with whichever sampler the buffer has, and counts it."""

from typing import Any

import torch
from torchrl.data import RandomSampler, SamplerWithoutReplacement

from trl_shared.replay.compat import unsupported
from trl_shared.replay.compat.torchrl_private import has_steps, pin_memory_output
from trl_shared.replay.engine import transforming
from trl_shared.replay.engine.engine import Engine
from trl_shared.replay.samplers.base import IndexedSampler, Sample, as_sample
from trl_shared.ring import admission
from trl_shared.ring.errors import NoRows, Outgrown, no_rows_to_sample
from trl_shared.ring.limits import NO_LIMIT
from trl_shared.ring.sampler_index import SamplerParams
from trl_shared.rows import indexing
from trl_shared.rows.output import Drawn
from trl_shared.rows.rows import DrawContext, Rows
from trl_shared.runtime.deadline import DEFAULT_TIMEOUT, Deadline
from trl_shared.tensors.allocators import Allocator, new_integers


@pin_memory_output
def sample(buffer: Any, batch_size: int) -> tuple[Any, dict[Any, Any]]:
    """TorchRL's hook `_sample`."""
    storage = buffer._storage
    try:
        data, info, breaks = _draw(buffer, batch_size)
    except Outgrown:
        data, info, breaks = storage._rows.retry_if_outgrown(lambda: _draw(buffer, batch_size))
    # `batches()` makes its own, quicker copy of what it has gathered into its block.
    if storage._read_device is not None and buffer._trl_shared.thread.allocator is None:
        data = storage._on_device(data)
    try:
        data = buffer._sampler._set_sample_names(buffer._collate_fn(data))
        if has_steps(buffer._transform):
            data = transforming.forward_sample(buffer, data, info, breaks)
    except NoRows as error:  # of another buffer, so drawing again would only lose rows
        raise RuntimeError(*error.args) from error
    return data, info


def is_counted_later(buffer: Any) -> bool:
    """As in TorchRL, a prefetched batch counts when it is returned, unless a server drew it."""
    store = buffer._storage._rows.store
    is_drawn_here = store.is_local or not buffer._trl_shared.has_own_sampler
    return buffer._prefetch and is_drawn_here and store.limit == NO_LIMIT


def _draw(buffer: Any, count: int) -> Sample:
    rows, sampler, thread = buffer._storage._rows, buffer._sampler, buffer._trl_shared.thread
    store = rows.store
    if (layout := rows._layout or rows.known_layout) is None:
        raise admission.not_yet(store, count)
    if not count:
        return _nothing(rows, sampler)
    generator = thread.generator or sampler._rng
    # A block has no room for the extents that text is read through.
    allocator = rows.pool if layout.schema.texts else thread.allocator or rows.pool
    is_counted = not (buffer._prefetch and is_counted_later(buffer))
    context = generator, allocator, is_counted

    if is_queue := not store.is_unlimited and store.is_queue:
        unsupported.check_queue_sampler(sampler)
    if type(sampler).sample is IndexedSampler.sample:
        found: Sample = sampler._read(rows, count, context)
        return found
    is_uniform = type(sampler) is RandomSampler
    if is_uniform and (is_queue or not store.is_local):
        return _from_uniform_index(buffer._trl_shared, rows, count, context)

    # No index takes part in these two, so their batches are claimed and counted here.
    def draw() -> tuple[Sample, int]:
        if is_uniform and not layout.lanes:
            data, slots, generations = rows.draw(count, generator, allocator)
            return (data, {"index": slots, "index_generation": generations}, None), count
        found = rows.retry_if_emptied(lambda: _ask_sampler(buffer, count, generator, allocator))
        return found, found[1]["index_generation"].numel()

    return admission.take(store, count, draw) if is_counted else draw()[0]


def _nothing(rows: Rows, sampler: Any) -> Sample:
    cells = new_integers(0)
    tensors, generations = rows.read(cells, None, True)
    info = {}
    if getattr(sampler, "_is_prioritized", False):
        info["priority_weight"] = cells.to(sampler.dtype)
    return as_sample(rows, Drawn(tensors, cells, generations, None, None), info)


def _from_uniform_index(engine: Engine, rows: Rows, count: int, context: DrawContext) -> Sample:
    index = engine.uniform_index = engine.uniform_index or rows.store.new_index(False, None)
    if not (drawn := rows.draw_from(index, SamplerParams(), (count,), None, context)):
        raise no_rows_to_sample()
    return as_sample(rows, drawn, {})


def _ask_sampler(
    buffer: Any, count: int, generator: torch.Generator | None, allocator: Allocator
) -> Sample:
    """For a sampler that only chooses indices, as TorchRL's and users' do."""
    engine, sampler, rows = buffer._trl_shared, buffer._sampler, buffer._storage._rows
    deadline = Deadline(DEFAULT_TIMEOUT)
    while deadline.interval():
        if not (counts := rows.store.counts()).size:
            raise no_rows_to_sample()
        with buffer._replay_lock:
            if engine.epoch_restarts != counts.restarts:
                engine.epoch_restarts = counts.restarts
                if isinstance(sampler, SamplerWithoutReplacement):
                    sampler._empty()  # another process emptied the buffer: a new epoch
            index, info = _choose(buffer._storage, sampler, count, generator)
        if not isinstance(sampler, IndexedSampler):
            index = indexing.from_positions(rows, index)
        data, generations = indexing.take(rows, index, allocator)
        # A subclass of ours says which rows it meant.
        meant = info.get("index_generation", generations)
        if meant.shape != generations.shape or torch.equal(meant, generations):
            return data, {**info, "index": index, "index_generation": generations}, None
    raise TimeoutError(
        f"for {DEFAULT_TIMEOUT} s, writers replaced the rows that {type(sampler).__name__} chose "
        "before they could be read; use a larger buffer"
    )


def _choose(storage: Any, sampler: Any, count: int, generator: torch.Generator | None) -> Any:
    own = sampler._rng
    try:
        storage._generator = sampler._rng = generator
        return sampler.sample(storage, count)
    finally:
        storage._generator = sampler._rng = own
