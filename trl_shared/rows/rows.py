"""A store's rows as tensors."""

import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from trl_shared._native import core
from trl_shared.layout.appending import Appender
from trl_shared.layout.forms import AS_STACK, JAGGED, RaggedForm
from trl_shared.ring.blobs import Blobs, BorrowedBlobs
from trl_shared.ring.errors import DeadSlot, Outgrown, no_rows_to_sample
from trl_shared.ring.interface import Store
from trl_shared.ring.sampler_index import (
    DrawOptions,
    Integers,
    SamplerIndex,
    SamplerParams,
)
from trl_shared.rows.ahead import DrawAhead, begin_sample
from trl_shared.rows.containers import build, set_per_row, spread
from trl_shared.rows.fast_paths import match_priority_update
from trl_shared.rows.layout import TensorLayout
from trl_shared.rows.output import Drawn, TensorOutput
from trl_shared.rows.tensordict_private import entries
from trl_shared.runtime.hooks import renew_after_fork
from trl_shared.tensors.allocators import (
    FRESH,
    Allocator,
    Shape,
    new_integers,
    new_tensor,
)
from trl_shared.tensors.pool import Pool
from trl_shared.tensors.threads import on_one_thread

_T = TypeVar("_T")

_MOST_EVICTIONS = 64

# What a draw takes its random numbers and its memory from, and whether it claims and counts its
# batch. A plain tuple, as every sample makes one.
DrawContext = tuple[torch.Generator | None, Allocator, bool]


class _ThreadState(threading.local):
    form: RaggedForm | None = None
    ahead: DrawAhead | None = None


class Rows(Appender[TensorLayout]):
    """One handle's view of a store.

    Methods that take addresses are hidden from torch.compile, which frees a tensor as soon as it
    sees no further use of it.
    """

    layout_class = TensorLayout
    append = torch.compiler.disable(Appender.append)

    def __init__(self, store: Store, labelled: bool = False, form: RaggedForm = AS_STACK) -> None:
        super().__init__(store, labelled, form)
        self.pool = Pool()
        self.uniform_index: SamplerIndex | None = None  # made by the first draw that needs it
        self._after_fork()
        renew_after_fork(self)

    def _after_fork(self) -> None:
        self.sampler_lock = threading.RLock()  # for a sampler that remembers what it has drawn
        self.thread = _ThreadState()

    def __getstate__(self) -> dict[str, Any]:
        return {"ring": self.store, "labelled": self.labelled, "form": self.form}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Rows.__init__(self, state["ring"], state["labelled"], state.get("form", AS_STACK))

    def free_memory(self) -> None:
        self._templates.clear()
        self.pool = Pool()

    @torch.compiler.disable
    def read(
        self,
        indices: Tensor,
        columns: Sequence[int] | None = None,
        by_lane: bool = False,
        allocator: Allocator = FRESH,
        streams: int = 0,
        blobs: Blobs | None = None,
    ) -> tuple[list[Tensor], Tensor]:
        """The columns and generations of rows, or with `by_lane` of single transitions.

        `indices` may have any shape. Raises `Outgrown` if one of `columns` has been widened.
        """
        _check_integers(indices)
        generations = new_tensor(shape := (*indices.shape,))
        labels = indices.data_ptr(), generations.data_ptr(), streams
        return self._read(shape, labels, columns, by_lane, allocator, blobs), generations

    @torch.compiler.disable
    def read_cells(
        self, cells: Integers, columns: Sequence[int] | None
    ) -> tuple[list[Tensor], Integers]:
        """The same for a flat, contiguous array of transitions."""
        generations = np.empty(len(cells), np.int64)
        labels = core.address_of(cells), core.address_of(generations), 0
        return self._read(cells.shape, labels, columns, True, self.pool, None), generations

    def _read(
        self,
        shape: Shape,
        labels: tuple[int, int, int],
        columns: Sequence[int] | None,
        by_lane: bool,
        allocator: Allocator,
        blobs: Blobs | None,
    ) -> list[Tensor]:
        (indices, generations, streams), count = labels, math.prod(shape)
        blobs = Blobs() if blobs is None else blobs
        while True:
            layout = self._layout or self.layout
            tensors = layout.allocate(shape, columns, by_lane, allocator)
            targets = _addresses(layout, tensors, columns)
            parts = layout.lane_count if by_lane else 1
            try:
                self.store.read(indices, count, targets, generations, parts, blobs, streams)
            except Outgrown:
                self.refresh()
            else:
                return layout.decode(tensors, blobs, columns)

    @torch.compiler.disable
    def streams(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The stream ids and generations of rows."""
        streams = torch.empty_like(slots)
        return streams, self.read(slots, [], streams=streams.data_ptr())[1]

    @torch.compiler.disable
    def update_priorities(self, cells: Tensor, generations: Tensor | None, values: Tensor) -> None:
        """All are contiguous and of one size, and `values` is checked."""
        if count := cells.numel():
            known = 0 if generations is None else generations.data_ptr()
            self.store.update_priorities(cells.data_ptr(), known, values.data_ptr(), count)

    @torch.compiler.disable
    def try_update_priorities(self, data: Any, key: Any) -> bool:
        """The same, if `data` is the usual sample with good errors under `key`."""
        if self.store.settings.ndim > 1 or not (found := match_priority_update(data, key)):
            return False
        _tensors, (cells, generations, values), count = found
        if is_good := core.find_bad_priority(values, count) < 0:
            self.store.update_priorities(cells, generations, values, count)
        return is_good

    @torch.compiler.disable
    def edit(self, tickets: Tensor, tensors: dict[int, Tensor], since: Any = None) -> int:
        """`Store.edit`, for ascending `tickets` and tensors that conform to their columns."""
        _check_integers(tickets)
        count, blobs, layout = tickets.numel(), Blobs(), self.layout
        values = layout.encode(list(tensors.values()), blobs, tensors)
        addresses = _addresses(layout, values, list(tensors))
        gone = self.store.edit(addresses, count, tickets.data_ptr(), since, None, blobs)
        self.warn_of_eviction()
        return gone

    def build(self, tensors: list[Tensor], slots: Tensor, by_lane: bool = False) -> Any:
        """The rows that `read` returned, in their container, with "index" if it carries one."""
        if not (layout := self._layout) or len(tensors) != len(layout.leaves):
            layout = self.layout_of(tensors)
        has_lanes = layout.lanes and not by_lane
        lead = slots.shape + layout.lanes if has_lanes else slots.shape
        if layout.root.is_ragged:
            data = build(layout.root, tensors, lead, self.thread.form or self.form)
            if self.labelled and layout.is_tensordict and layout.column_of("index") is None:
                set_per_row(data, "index", slots)
            return data
        data = build(layout.root, tensors, lead)
        if self.labelled and layout.is_tensordict:
            label = spread(slots, data.batch_size) if has_lanes or layout.batch_shape else slots
            entries(data).setdefault("index", label)
        return data

    def take(self, indices: Tensor, allocator: Allocator) -> tuple[Any, Tensor]:
        """Reads and builds rows, and gives their generations. Ragged arrays are copied once."""
        read = partial(self.read, indices, None, False, allocator, 0)
        if (self._layout or self.layout).root.is_ragged:
            tensors, generations = read(blobs := BorrowedBlobs())
            try:
                data = self.build(tensors, indices)
                if blobs.are_intact():
                    return data, generations
            except Exception:
                if blobs.are_intact():
                    raise
        tensors, generations = read()
        return self.build(tensors, indices), generations

    def as_stacks(self, work: Callable[[], _T]) -> _T:
        """Within `work`, ragged rows are built as lazy stacks, which can be cut and joined."""
        before = self.thread.form
        try:
            self.thread.form = AS_STACK
            return work()
        finally:
            self.thread.form = before

    def builds_before_claim(self) -> bool:
        """Whether this is a queue whose rows are claimed only once they are a batch.

        A claim lets writers reuse the memory of ragged values. A server sends copies, but a jagged
        tensor may refuse those that vary in two dimensions, which must not lose them (G5).
        """
        store, layout = self.store, self.layout
        may_refuse = layout.has_ragged_matrices and self.form.kind == JAGGED
        is_needed = layout.root.is_ragged if store.is_local else may_refuse
        return is_needed and store.is_queue and len(store.rings) == 1

    @torch.compiler.disable
    def draw(
        self, count: int, generator: torch.Generator | None, allocator: Allocator
    ) -> tuple[Any, Tensor, Tensor]:
        """Uniform rows of one ring, their slots and generations, by `RandomSampler`'s stream."""
        (ring,) = self.store.rings
        while size := (state := ring.state()).cursor - state.floor:
            layout = self._layout or self.layout
            slots = new_integers(count).random_(size, generator=generator)
            if size < (capacity := layout.schema.capacity) and state.floor % capacity:
                slots = torch.from_numpy((slots.numpy() + state.floor) % capacity)
            try:
                data, generations = self.take(slots, allocator)
            except DeadSlot:  # emptied or evicted meanwhile
                continue
            return data, slots, generations
        raise no_rows_to_sample()

    @torch.compiler.disable
    def draw_from(
        self,
        index: SamplerIndex,
        params: SamplerParams,
        shape: Shape,
        dtype: torch.dtype | None,
        context: DrawContext,
        padded: bool = True,
        layout: TensorLayout | None = None,
    ) -> Drawn | None:
        """`shape` holds whole slices of `params.length`. `dtype` is that of the weights.

        With a `layout`, it raises `Outgrown` if there are later columns than those.
        """
        generator, allocator, is_counted = context
        layout = layout or self.layout
        new_output = partial(TensorOutput, layout, shape, params, dtype, allocator)
        options = DrawOptions(is_counted, padded)
        seed = partial(self.seed, generator)
        if (ahead := self.thread.ahead) and index.can_begin(layout.schema):
            # A batch that is one step ahead may go by the exponents of the step before.
            drawn: Drawn | None = ahead.take(
                (index, layout, shape, dtype, options, params._replace(alpha=0, beta=0)),
                lambda: begin_sample(index, params, seed(), new_output(), options),
            )
            if drawn:
                return drawn
        output = new_output()
        slices = index.draw(params, output.slices, seed(), output, options)
        return output.drawn(slices) if slices else None

    def seed(self, generator: torch.Generator | None) -> int:
        if not self.store.is_unlimited and self.store.is_queue:
            return 0  # it uses no random numbers, so it leaves the generator as it is
        seed: int = new_integers(1).random_(generator=generator).tolist()[0]
        return seed

    def coordinates(self, cells: Tensor) -> tuple[Tensor, ...]:
        """The slot and lanes of each cell."""
        if not (lanes := self.layout.lanes):
            return (cells,)
        parts = np.unravel_index(cells.numpy(), (self.layout.schema.capacity, *lanes))
        return tuple(torch.from_numpy(part.copy()) for part in parts)

    def retry_if_emptied(self, attempt: Callable[[], _T]) -> _T:
        """Repeats `attempt` if it fails while another process empties, evicts or widens."""
        evictions = 0
        while True:
            before = self.store.counts(cached=True)
            try:
                return on_one_thread(partial(self.retry_if_outgrown, attempt))
            except (IndexError, RuntimeError, ValueError):
                if (now := self.store.counts()).restarts == before.restarts:
                    evictions += 1
                    may_evict = now.dropped != before.dropped and self.layout.schema.coded
                    if not may_evict or evictions > _MOST_EVICTIONS:
                        raise


def _addresses(
    layout: TensorLayout, tensors: list[Tensor], columns: Sequence[int] | None
) -> list[int]:
    if columns is None:
        return list(map(Tensor.data_ptr, tensors))
    if layout.schema.widened.keys() & columns:
        raise Outgrown()
    addresses = [0] * len(layout.leaves)
    for column, tensor in zip(columns, tensors, strict=True):
        addresses[column] = tensor.data_ptr()
    return addresses


def are_slots(tensor: Tensor) -> bool:
    return tensor.dtype is torch.int64 and tensor.is_cpu and tensor.is_contiguous()


def _check_integers(tensor: Tensor) -> None:
    if not are_slots(tensor):
        raise IndexError(f"slots must be contiguous int64 on the CPU, not {tensor.dtype}")
