"""Draws one batch with whichever sampler the buffer has, and counts it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torchrl.data import RandomSampler, SamplerWithoutReplacement, SliceSampler

from trl_shared.layout.forms import STACK
from trl_shared.layout.layout import WEIGHT
from trl_shared.replay.compat import unsupported
from trl_shared.replay.compat.torchrl_private import has_steps, pin_memory_output
from trl_shared.replay.engine import budgets, transforming
from trl_shared.replay.samplers.base import IndexedSampler, Sample, as_sample
from trl_shared.replay.samplers.epochs import Epochs
from trl_shared.replay.samplers.keyed import KeyedSampler
from trl_shared.replay.units.custom import Checked
from trl_shared.replay.units.expansion import Anchors, Expansion, draw_expanded
from trl_shared.replay.units.stock import expansion_of
from trl_shared.ring import admission, queues
from trl_shared.ring.errors import NoRows, Outgrown, no_rows_to_sample
from trl_shared.ring.interface import Counts
from trl_shared.ring.limits import NO_LIMIT
from trl_shared.ring.sampler_index import UNIFORM, Integers
from trl_shared.rows import indexing
from trl_shared.rows.layout import reshaped
from trl_shared.rows.output import Drawn
from trl_shared.rows.rows import DrawContext, Rows
from trl_shared.rows.tensordict_private import entries
from trl_shared.rows.usual_draws import try_draw
from trl_shared.runtime.deadline import DEFAULT_TIMEOUT, Deadline
from trl_shared.tensors.allocators import Allocator, new_integers
from trl_shared.tensors.threads import on_one_thread


@pin_memory_output
def sample(buffer: Any, batch_size: int) -> tuple[Any, dict[Any, Any]]:
    """TorchRL's hook `_sample`."""
    storage = buffer._storage
    data, info, breaks = draw_rows(buffer, batch_size, _expansions(buffer))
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


def _expansions(buffer: Any) -> list[Expansion]:
    engine = buffer._trl_shared
    if buffer._sample_unit is not engine.unit:
        engine.expansion, engine.unit = expansion_of(buffer._sample_unit), buffer._sample_unit
    return [stage for stage in (engine.expansion, engine.goals) if stage]


def can_draw(buffer: Any, count: int) -> bool:
    storage, sampler = buffer._storage, buffer._sampler
    if buffer._trl_shared.thread.budget and isinstance(sampler, KeyedSampler):
        return sampler._chooser(storage._rows, budgets.group_size(buffer), None, True).can_offer(1)
    if type(sampler) is RandomSampler and (store := storage._rows.store).has_groups():
        return queues.length(store) >= (1 if store.counts().shut_down else count)
    if _divides_epochs(buffer) and not buffer._trl_shared.thread.budget:
        count *= buffer._storage._world.size
    return bool(sampler.can_sample(storage, count)) and all(
        storage._rows.retry_if_outgrown(partial(stage.can_sample, storage, count))
        for stage in _expansions(buffer)
    )


def draw_rows(buffer: Any, count: int, expansions: Sequence[Expansion] = ()) -> Sample:
    """With no `expansions`, the rows that the sampler itself chooses."""
    try:
        return _draw(buffer, count, expansions)
    except Outgrown:
        rows: Rows = buffer._storage._rows
        rows.refresh()
        return rows.retry_if_outgrown(lambda: _draw(buffer, count, expansions))


def _draw(buffer: Any, count: int, expansions: Sequence[Expansion]) -> Sample:
    rows, sampler, thread = buffer._storage._rows, buffer._sampler, buffer._trl_shared.thread
    store = rows.store
    if (layout := rows._layout or rows.known_layout) is None:
        raise admission.not_yet(store, count)
    if not count:
        return _nothing(rows, sampler)
    generator = thread.generator or sampler._rng
    # A block has no room for the extents that text and ragged arrays are read through.
    allocator = rows.pool if layout.schema.varying else thread.allocator or rows.pool
    is_counted = not (buffer._prefetch and is_counted_later(buffer))
    if budget := thread.budget:
        offered = partial(_from_sampler, buffer, context=(generator, rows.pool, False))
        return on_one_thread(lambda: budgets.draw(buffer, budget, generator, offered))
    if not expansions:
        return _from_sampler(buffer, count, (generator, allocator, is_counted))
    if store.is_queue:
        raise ValueError("a queue gives each row out once, so it takes no sample unit or hindsight")

    def draw() -> tuple[Sample, int]:
        expand = partial(_expanded, buffer, count, generator, expansions)
        found = on_one_thread(
            partial(_expanded_stack, rows, expand) if layout.root.is_ragged else expand
        )
        return found, found[1]["index_generation"].numel()

    return admission.take(store, count * expansions[0].size, draw) if is_counted else draw()[0]


def _expanded_stack(rows: Rows, expand: Callable[[], Sample]) -> Sample:
    data, info, breaks = rows.as_stacks(expand)
    return data if rows.form.kind == STACK else reshaped(data, rows.layout, rows.form), info, breaks


def _expanded(
    buffer: Any, count: int, generator: torch.Generator | None, expansions: Sequence[Expansion]
) -> Sample:
    rows, sampler = buffer._storage._rows, buffer._sampler
    if not expansions:
        return _from_sampler(buffer, count, (generator, rows.pool, False))
    *inner, last = expansions
    if not (type(last) is Checked or getattr(rows.layout.root, "kind", None) == "tensordict"):
        raise TypeError("sample units and hindsight require the storage to hold a TensorDict")

    def anchors(count: int) -> Anchors:
        return Anchors.of(rows, _expanded(buffer, count, generator, inner), generator)

    is_divisible = not (inner or isinstance(sampler, SliceSampler))
    tops_up = not isinstance(sampler, SamplerWithoutReplacement)
    return draw_expanded(buffer._storage, last, count, anchors, is_divisible, tops_up)


def _from_sampler(buffer: Any, count: int, context: DrawContext) -> Sample:
    rows, sampler, (generator, allocator, is_counted) = (
        buffer._storage._rows,
        buffer._sampler,
        context,
    )
    store = rows.store
    if is_queue := not store.is_unlimited and store.is_queue:
        unsupported.check_queue_sampler(sampler)
    is_uniform = type(sampler) is RandomSampler
    if not is_uniform and isinstance(sampler, KeyedSampler):
        return sampler._read(rows, count, context, buffer._trl_shared.thread.waits)
    if type(sampler).sample is IndexedSampler.sample:
        found: Sample = sampler._read(rows, count, context)
        return found
    is_usual = is_uniform and store.is_local and rows.labelled and allocator is rows.pool
    if is_uniform and (is_queue or not store.is_local) and not rows.builds_before_claim():
        if is_usual and (data := try_draw(rows, count, None, (), is_counted)) is not None:
            return _as_sample(data)
        return _from_uniform_index(rows, count, context)

    # No index takes part in these two, so their batches are claimed and counted here.
    def draw() -> tuple[Sample, int]:
        if is_usual and (data := try_draw(rows, count, generator, (), False)) is not None:
            return _as_sample(data), count
        if is_uniform and not rows.layout.lanes:
            data, slots, generations = rows.draw(count, generator, allocator)
            return (data, {"index": slots, "index_generation": generations}, None), count
        found = rows.retry_if_emptied(lambda: _ask_sampler(buffer, count, generator, allocator))
        return found, found[1]["index_generation"].numel()

    def read_queue(tickets: Integers) -> Sample:
        slots = torch.from_numpy(tickets % rows.layout.schema.capacity)
        data, generations = rows.take(slots, allocator)
        return data, {"index": slots, "index_generation": generations}, None

    return admission.take(store, count, draw, read_queue) if is_counted else draw()[0]


def _as_sample(data: Any) -> Sample:
    """For a batch that `try_draw` has labelled."""
    slots, generations = entries(data)["index"], entries(data).pop("index_generation")
    return data, {"index": slots, "index_generation": generations}, None


def _nothing(rows: Rows, sampler: Any) -> Sample:
    cells = new_integers(0)
    tensors, generations = rows.read(cells, None, True)
    info = {}
    if getattr(sampler, "_is_prioritized", False):
        info[WEIGHT] = cells.to(sampler.dtype)
    return as_sample(rows, Drawn(tensors, cells, generations, None, None), info)


def _from_uniform_index(rows: Rows, count: int, context: DrawContext) -> Sample:
    if rows.uniform_index is None and rows.layout.root.is_ragged:
        _nothing(rows, None)  # a form that cannot be built must fail before a server's claim (G5)
    index = rows.uniform_index = rows.uniform_index or rows.store.new_index(False, None)
    if not (drawn := rows.draw_from(index, UNIFORM, (count,), None, context)):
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
            if _divides_epochs(buffer):
                index, info = _share_of_epoch(buffer, counts, count), {}
            else:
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


def _divides_epochs(buffer: Any) -> bool:
    is_of_rows = type(buffer._sampler).sample is SamplerWithoutReplacement.sample
    return is_of_rows and buffer._storage._world.size > 1


def _share_of_epoch(buffer: Any, counts: Counts, count: int) -> Any:
    engine, sampler, rows = buffer._trl_shared, buffer._sampler, buffer._storage._rows
    epochs = engine.epochs = engine.epochs or Epochs(buffer._storage._world)
    if epochs.is_due(source := (rows.store.id, counts.restarts, counts.size)):
        epochs.begin(source, rows.store.transitions(counts.size), sampler.shuffle, None)
    index = rows.coordinates(torch.from_numpy(epochs.take(count, sampler)))
    return index if len(index) > 1 else index[0]


def _choose(storage: Any, sampler: Any, count: int, generator: torch.Generator | None) -> Any:
    own = sampler._rng
    try:
        storage._generator = sampler._rng = generator
        return sampler.sample(storage, count)
    finally:
        storage._generator = sampler._rng = own
