"""A ring's rows as tensors."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from trl_shared._native import core
from trl_shared._threads import on_one_thread
from trl_shared.replay import _compat, codecs, priority_writes, views
from trl_shared.replay._compat import empty_strided
from trl_shared.replay.allocation import keep, new_integers, new_tensor
from trl_shared.replay.blocks import current_block
from trl_shared.replay.express import express_update
from trl_shared.replay.layout import FLAWS, Form, Layout
from trl_shared.replay.models import TOOLS, model_of
from trl_shared.replay.priority_values import PriorityKey
from trl_shared.ring import blobs
from trl_shared.ring.base import AnyRing
from trl_shared.ring.deadline import Deadline, check_timeout
from trl_shared.ring.draws import FREE, AnyIndex, PackedIndex, Rule, Terms
from trl_shared.ring.errors import DeadSlot, NoRows, no_rows_to_sample
from trl_shared.ring.streams import Streams

_T = TypeVar("_T")

_MOST_EVICTIONS = 64


class Drawn(NamedTuple):
    """Transitions from an index, in the shape that was asked for."""

    tensors: list[Tensor]
    cells: Tensor
    generations: Tensor
    weights: Tensor | None
    lengths: Tensor | None  # of the slices, unless all are whole


class _ThreadState(threading.local):
    generator: torch.Generator | None = None  # in place of the handle's, for a prefetch thread


class Rows:
    """Methods that take addresses are kept from torch.compile, which frees a tensor as soon as
    it sees no further use of it."""

    loading_thread: int | None = None  # the one that is replacing the rows through this handle

    def __init__(self, ring: AnyRing) -> None:
        self.ring = ring
        self.labelled = False  # whether a TensorDict buffer uses this handle
        self._layout: Layout | None = None
        self._models: dict[int, Any] = {}
        self.thread = _ThreadState()

    def __getstate__(self) -> dict[str, Any]:
        return {
            **self.__dict__,
            "_layout": None,
            "_models": {},
            "loading_thread": None,
            "thread": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, thread=_ThreadState())

    def close(self) -> None:
        self.ring.close()
        self._models.clear()
        if self._layout:
            self._layout.drop_spares()

    @property
    def known_layout(self) -> Layout | None:
        """None until some process has written."""
        if self._layout is None and (schema := self.ring.schema):
            try:
                self._layout = Layout(schema)
            except FLAWS as error:
                raise self.ring.damaged(f"its schema: {error!r}") from None
        return self._layout

    @property
    def layout(self) -> Layout:
        if layout := self._layout or self.known_layout:
            return layout
        raise NoRows("Cannot get elements out of a non-initialized storage: write a row first.")

    def layout_for(self, data: Any, form: Form) -> Layout:
        """The buffer's layout, or the one that `data` would give it."""
        return self.known_layout or Layout.infer(data, self.ring.settings, form)

    @torch.compiler.disable
    def append(
        self,
        data: Any,
        batched: bool,
        time_dim: int,
        timeout: float | None = None,
        streams: Streams | None = None,
        source: PriorityKey | None = None,
        at: int = -1,
    ) -> Tensor:
        """Returns the slots of the new rows, or the one row's with no dimension."""
        if timeout is not None:
            check_timeout(timeout)
        layout = None if time_dim else self._layout
        # A TensorDict that is written again still has the label from its last write.
        if layout and (found := layout.express(data, batched, "index" if self.labelled else None)):
            tensors, addresses, count = found
            sent = None
            if source and layout.column_of(source[0]) is not None:
                sent = priority_writes.among(self.ring, layout, tensors, count, source)
        else:
            form = Form(batched, time_dim, self.labelled)
            if timeout is None:
                tensors, count, sent = self._columns_of(data, form, source)
            else:
                tensors, count, sent = Deadline(timeout).run(self._columns_of, data, form, source)
            addresses = [tensor.data_ptr() for tensor in tensors if isinstance(tensor, Tensor)]
        slots = empty_strided((count,) * batched, (1,) * batched, torch.int64)
        given = 0 if sent is None else sent.data_ptr()
        if count and (self._layout or self.layout).schema.coded:
            with blobs.scope():
                tensors = codecs.encoded(self.layout, range(len(tensors)), tensors, count)
                addresses = list(map(Tensor.data_ptr, tensors))
                self.ring.append(addresses, count, slots.data_ptr(), timeout, at, streams, given)
        else:
            self.ring.append(addresses, count, slots.data_ptr(), timeout, at, streams, given)
        return slots

    def _columns_of(
        self, data: Any, form: Form, source: PriorityKey | None
    ) -> tuple[list[Tensor], int, Tensor | None]:
        """Defines the schema, if `data` is the first write and is good (G5)."""
        if form.batched and _has_no_rows(data, form.time_dim):
            return [], 0, None
        layout = self.layout_for(data, form)
        batch = priority_writes.columns_of(self.ring, layout, data, form, source)
        if layout is not self._layout and (count := batch[1]):
            self.ring.define(layout.schema, count)
            if self.layout.schema != layout.schema:  # another process was quicker
                return priority_writes.columns_of(self.ring, self.layout, data, form, source)
        return batch

    @torch.compiler.disable
    def read(
        self,
        indices: Tensor,
        columns: Sequence[int] | None = None,
        by_lane: bool = False,
        is_sample: bool = False,
    ) -> tuple[list[Tensor], Tensor]:
        """The columns and generations of rows, or with `by_lane` of single transitions.

        `indices` may have any shape.
        """
        _check_integers(indices)
        layout = self._layout or self.layout
        lead = (*indices.shape,)
        tensors = (
            layout.allocate_sample(lead) if is_sample else layout.allocate(lead, columns, by_lane)
        )
        generations = torch.empty_like(indices)
        arguments = (
            indices.data_ptr(),
            indices.numel(),
            self._addresses(tensors, columns),
            generations.data_ptr(),
            layout.lane_count if by_lane else 1,
        )
        if not layout.schema.coded:
            self.ring.read(*arguments)
            return tensors, generations
        with blobs.scope():
            self.ring.read(*arguments)
            return codecs.decoded(layout, columns, tensors), generations

    @torch.compiler.disable
    def streams(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The stream ids and generations of rows."""
        _check_integers(slots)
        streams, generations = torch.empty_like(slots), torch.empty_like(slots)
        targets = [*self._addresses([], []), streams.data_ptr()]
        self.ring.read(slots.data_ptr(), slots.numel(), targets, generations.data_ptr())
        return streams, generations

    @torch.compiler.disable
    def update_priorities(self, cells: Tensor, generations: Tensor | None, values: Tensor) -> None:
        """All are contiguous and of one size, and `values` is checked."""
        if count := cells.numel():
            known = 0 if generations is None else generations.data_ptr()
            self.ring.update_priorities(cells.data_ptr(), known, values.data_ptr(), count)

    @torch.compiler.disable
    def try_update_priorities(self, data: Any, key: Any) -> bool:
        """The same, if `data` is the usual sample with good errors under `key`."""
        if self.ring.settings.ndim > 1 or not (found := express_update(data, key)):
            return False
        _tensors, (cells, generations, values), count = found
        if is_good := core.find_bad_priority(values, count) < 0:
            self.ring.update_priorities(cells, generations, values, count)
        return is_good

    @torch.compiler.disable
    def edit(self, tickets: Tensor, tensors: dict[int, Tensor], since: Any = None) -> int:
        """`Ring.edit`, for ascending `tickets` and tensors that conform to their columns."""
        _check_integers(tickets)
        with blobs.scope():
            values = codecs.encoded(self.layout, tensors, tensors.values(), tickets.numel())
            addresses = self._addresses(values, list(tensors))
            return self.ring.edit(addresses, tickets.numel(), tickets.data_ptr(), since)

    @torch.compiler.disable
    def restore(self, shard: AnyRing, tensors: list[Any], streams: Any, priorities: Any) -> int:
        """`AnyRing.restore`. Returns how many bytes went to the heap."""
        schema, count = self.layout.schema, len(streams)
        with blobs.scope():
            tensors = codecs.encoded(self.layout, range(len(tensors)), tensors, count)
            addresses = [*map(Tensor.data_ptr, tensors), streams.ctypes.data]
            shard.restore(addresses, count, priorities.ctypes.data)
            return blobs.size_of(blobs.extents_in(schema, addresses, count))

    def _addresses(self, tensors: list[Tensor], columns: Sequence[int] | None) -> list[int]:
        if columns is None:
            return list(map(Tensor.data_ptr, tensors))
        addresses = [0] * len(self.layout.leaves)
        for column, tensor in zip(columns, tensors, strict=True):
            addresses[column] = tensor.data_ptr()
        return addresses

    def build(self, tensors: list[Tensor], slots: Tensor, by_lane: bool = False) -> Any:
        """The rows that `read` returned, in their container, with "index" if it carries one."""
        layout = self._layout or self.layout
        has_lanes = layout.lanes and not by_lane
        data = layout.root.build(tensors, slots.shape + layout.lanes if has_lanes else slots.shape)
        if self.labelled and layout.is_tensordict:
            label = spread(slots, data.batch_size) if has_lanes or layout.batch_shape else slots
            _compat.entries(data).setdefault("index", label)
        return data

    @torch.compiler.disable
    def try_draw(self, count: int, generator: torch.Generator | None) -> Any:
        """As `draw`, with its labels set and the sample counted. None unless all is as usual."""
        try:
            model = self._models[count]
        except KeyError:
            if not (self.ring.is_local and (layout := self.known_layout)):
                return None
            keep(self._models, count, model := model_of(layout, count))
        ring: Any = self.ring  # a local one, if there is a model
        if model is None or not ring.is_unlimited or current_block.get():
            return None
        return ring.native.draw(TOOLS, model, count, self.thread.generator or generator)

    @torch.compiler.disable
    def draw(self, count: int, generator: torch.Generator | None) -> tuple[Any, Tensor, Tensor]:
        """Uniform rows, their slots and generations. The draws are those of `RandomSampler`."""
        while size := (state := self.ring.state()).cursor - state.floor:
            layout = self._layout or self.layout
            slots = new_integers(count).random_(size, generator=self.thread.generator or generator)
            if size < (capacity := layout.schema.capacity) and state.floor % capacity:
                slots = torch.from_numpy((slots.numpy() + state.floor) % capacity)
            try:
                tensors, generations = self.read(slots, is_sample=True)
            except DeadSlot:  # emptied or evicted meanwhile
                continue
            return self.build(tensors, slots), slots, generations
        raise no_rows_to_sample()

    @torch.compiler.disable
    def draw_from(
        self,
        index: AnyIndex,
        rule: Rule,
        shape: tuple[int, ...],
        generator: torch.Generator | None,
        dtype: torch.dtype | None,
        terms: Terms = FREE,
    ) -> Drawn | None:
        """`shape` holds whole slices of the rule's length. `dtype` is that of the weights."""
        count = math.prod(shape) // rule.length
        seed = new_integers(1).random_(generator=self.thread.generator or generator).tolist()[0]
        are_whole = rule.strict and not (rule.left or rule.right)
        layout = self._layout or self.layout
        if not self.ring.is_local and isinstance(index, PackedIndex) and not layout.schema.coded:
            output = dtype.itemsize if dtype else 0, not are_whole
            drawn, data = index.fetch(rule, count, seed, output, terms)
            if not drawn:
                return None
            shape = shape if drawn == count else (drawn,)
            *tensors, cells, generations, weights, lengths = views.on(
                data, self.layout, shape, dtype, drawn * (not are_whole)
            )
            return Drawn(tensors, cells, generations, weights, lengths)
        tensors = layout.allocate_sample(shape, True)
        cells, generations = new_tensor(shape), new_tensor(shape)
        weights = None if dtype is None else new_tensor(shape, dtype)
        lengths = None if are_whole else new_integers(count)
        outputs = (
            list(map(Tensor.data_ptr, tensors)),
            cells.data_ptr(),
            generations.data_ptr(),
            0 if weights is None else weights.data_ptr(),
            dtype is torch.float64,
            0 if lengths is None else lengths.data_ptr(),
        )
        if layout.schema.coded:
            with blobs.scope():
                drawn = index.draw(rule, count, seed, outputs, terms)
                filled = tensors if drawn == count else [part[:drawn] for part in tensors]
                tensors = codecs.decoded(layout, None, filled)
        else:
            drawn = index.draw(rule, count, seed, outputs, terms)
        if drawn == count:
            return Drawn(tensors, cells, generations, weights, lengths)
        *tensors, cells, generations = (part[:drawn] for part in (*tensors, cells, generations))
        return Drawn(tensors, cells, generations, None, None) if drawn else None

    def read_in_order(self, ticket: int, count: int) -> tuple[Any, Tensor, Tensor]:
        """The rows in the slots of `count` tickets, those slots, and the rows' generations."""
        slots = torch.from_numpy(np.arange(ticket, ticket + count) % self.layout.schema.capacity)
        tensors, generations = self.read(slots)
        return self.build(tensors, slots), slots, generations

    def coordinates(self, cells: Tensor) -> tuple[Tensor, ...]:
        """The slot and lanes of each cell."""
        if not (lanes := self.layout.lanes):
            return (cells,)
        parts = np.unravel_index(cells.numpy(), (self.layout.schema.capacity, *lanes))
        return tuple(torch.from_numpy(part.copy()) for part in parts)

    def steadily(self, attempt: Callable[[], _T]) -> _T:
        """Repeats `attempt` if it fails while another process empties or evicts under it."""
        evictions = 0
        while True:
            before = self.ring.last_state()
            try:
                return on_one_thread(attempt)
            except (IndexError, RuntimeError, ValueError):
                if (now := self.ring.state()).restarts == before.restarts:
                    evictions += 1
                    may_evict = now.floor != before.floor and self.layout.schema.coded
                    if not may_evict or evictions > _MOST_EVICTIONS:
                        raise


def spread(values: Tensor, shape: torch.Size) -> Tensor:
    """One value per row, repeated over the row's own batch dimensions."""
    if (extra := len(shape) - values.ndim) <= 0:
        return values
    return values[(..., *[None] * extra)].expand(shape)


def are_slots(tensor: Tensor) -> bool:
    return tensor.dtype is torch.int64 and tensor.is_cpu and tensor.is_contiguous()


def _check_integers(tensor: Tensor) -> None:
    if not are_slots(tensor):
        raise IndexError(f"slots must be contiguous int64 on the CPU, not {tensor.dtype}")


def _has_no_rows(data: Any, time_dim: int) -> bool:
    """Such a batch may have no keys either."""
    if isinstance(data, list):
        return not data
    shape = getattr(data, "batch_size", ())
    return len(shape) > time_dim and not shape[time_dim]
