"""TorchRL's slice samplers that choose their own episodes or windows, for many writers."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torchrl.data.replay_buffers import SliceSamplerWithoutReplacement, StreamingSliceSampler

from trl_shared.replay.samplers.epochs import Epochs
from trl_shared.replay.samplers.slices import SharedSliceSampler
from trl_shared.ring import admission
from trl_shared.ring.errors import NoRows, Outgrown
from trl_shared.ring.sampler_index import Integers, SamplerIndex, SamplerParams
from trl_shared.rows.backend import as_bits
from trl_shared.rows.episodes import Steps, read_steps
from trl_shared.rows.output import Drawn
from trl_shared.rows.rows import DrawContext, Rows
from trl_shared.runtime.deadline import DEFAULT_TIMEOUT, Deadline
from trl_shared.tensors.allocators import Shape
from trl_shared.tensors.torch_private import CPU

_RENEWING_SHARE = 8


class _ChosenSlices(SharedSliceSampler):
    requires_shared_state = True  # each worker of a loader would go through the same slices

    def _slices(
        self, rows: Rows, params: SamplerParams, count: int, context: DrawContext
    ) -> Drawn | None:
        """At most `count`, one after another. None if there is nothing to draw."""
        raise NotImplementedError

    def _draw(
        self, rows: Rows, params: SamplerParams, shape: Shape, context: DrawContext
    ) -> Drawn | None:
        count = math.prod(shape) // params.length

        def draw() -> tuple[Drawn | None, int]:
            if (drawn := rows.retry_if_emptied(attempt)) is None:
                return None, 0
            is_whole = drawn.lengths is None or self.pad_output or len(shape) > 1
            steps = (
                drawn.cells.numel()
                if is_whole or drawn.lengths is None
                else int(drawn.lengths.sum())
            )
            return _by_slice(drawn, params.length) if len(shape) > 1 else drawn, steps

        def attempt() -> Drawn | None:
            with rows.sampler_lock:
                return self._slices(rows, params, count, (context[0], rows.pool, False))

        return admission.take(rows.store, count * params.length, draw) if context[2] else draw()[0]


def _by_slice(drawn: Drawn, length: int) -> Drawn:
    shape = len(drawn.cells) // length, length
    *tensors, cells, generations = (part.reshape(*shape, *part.shape[1:]) for part in _parts(drawn))
    return Drawn(tensors, cells, generations, None, drawn.lengths)


def _intact(steps: Steps, length: int, lengths: Integers | None) -> Drawn:
    parts = [*steps.tensors, torch.from_numpy(steps.cells), torch.from_numpy(steps.generations)]
    if np.count_nonzero(steps.is_intact) < len(steps.is_intact):
        kept = torch.from_numpy(np.flatnonzero(steps.is_intact.repeat(length)))
        parts = [as_bits(part)[kept].view(part.dtype) for part in parts]
    *tensors, cells, generations = parts
    kept_lengths = None if lengths is None else torch.from_numpy(lengths[steps.is_intact])
    return Drawn(tensors, cells, generations, None, kept_lengths)


class SharedSliceSamplerWithoutReplacement(_ChosenSlices, SliceSamplerWithoutReplacement):
    """An epoch has one slice of each episode that was long enough when it began."""

    _epochs: Epochs | None = None
    _began_at = 0  # the count of rows written
    _last_steps: Integers  # of the epoch's episodes, each a cell and its generation

    def _slices(
        self, rows: Rows, params: SamplerParams, count: int, context: DrawContext
    ) -> Drawn | None:
        index, generator = self._index_of(rows), context[0]
        epochs = self._epochs = self._epochs or Epochs(self._world)
        deadline = Deadline(DEFAULT_TIMEOUT)
        while deadline.interval():
            if epochs.is_due(source := self._source(rows, params)):
                listed = in_order(rows, index.episodes(params))
                self._last_steps = listed[listed[:, 4] >= params.length * params.strict, 2:4]
                if not self._last_steps.size:
                    return None
                epochs.begin(source, len(self._last_steps), self.shuffle, generator)
            cells, generations = self._last_steps[epochs.take(count, self)].T
            drawn = self._slices_of(rows, index, params, cells, generations, generator)
            # A rank keeps in step with the others, even if all of its episodes have gone.
            if drawn.cells.numel() or self._world.size > 1:
                return drawn
        return None

    def _source(self, rows: Rows, params: SamplerParams) -> Hashable:
        """Alone, an epoch outlasts a few writes, as listing the episodes takes time."""
        counts = rows.store.counts()
        leeway = counts.size // _RENEWING_SHARE if self._world.size == 1 else 0
        if not 0 <= counts.written - self._began_at <= leeway:
            self._began_at = counts.written
        return rows.store.id, counts.restarts, self._began_at, params.length

    @staticmethod
    def _slices_of(
        rows: Rows,
        index: SamplerIndex,
        params: SamplerParams,
        cells: Integers,
        generations: Integers,
        generator: torch.Generator | None,
    ) -> Drawn:
        found = index.locate(params, cells, generations)
        lengths = np.minimum(params.length, steps := found.before + 1 + found.after)
        share = torch.rand(len(cells), generator=generator, device=CPU).numpy()
        starts = (share * (steps - lengths + 1)).astype(np.int64) - found.before
        offsets = starts[:, None] + np.minimum(np.arange(params.length), lengths[:, None] - 1)
        found = index.locate(params, cells, generations, offsets)
        read = read_steps(rows, found.cells, found.generations)
        is_long = lengths >= (params.length if params.strict else 1)
        read.is_intact[:] &= is_long & (starts >= -found.before) & (offsets[:, -1] <= found.after)
        return _intact(read, params.length, None if params.strict else lengths)

    def can_sample(self, storage: Any, batch_size: int) -> bool:
        if not (self.drop_last and (rows := self._rows_of(storage)).known_layout):
            return super().can_sample(storage, batch_size)
        params = self._params(rows, batch_size)
        needed = batch_size * (self._batch_size_multiplier or 1) // params.length * self._world.size
        return rows.retry_if_outgrown(lambda: self._index_of(rows).stats(params, 0).mass) >= needed

    def _empty(self) -> None:
        self._epochs, self.ran_out = None, False

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_epochs": None, "_last_steps": None}


def in_order(rows: Rows, listed: Integers) -> Integers:
    """Lane by lane, and the oldest first, as TorchRL has them."""
    slots, lanes = np.divmod(listed[:, 0], rows.layout.lane_count)
    return listed[np.lexsort([slots, listed[:, 1], lanes])]


class SharedStreamingSliceSampler(_ChosenSlices, StreamingSliceSampler):
    """Each handle gets each whole window of any writer once, and random slices when none is new."""

    _seen: dict[int, int]  # for each ring, `ticket * lanes + lane` of the next step to look at

    def _slices(
        self, rows: Rows, params: SamplerParams, count: int, context: DrawContext
    ) -> Drawn | None:
        index = self._index_of(rows)
        cells, generations = self._new_windows(rows, index, params, count)
        fresh = _intact(read_steps(rows, cells, generations), params.length, None)
        if (new := fresh.cells.numel()) == count * params.length:
            return fresh
        shape = (count * params.length,)
        drawn: Drawn | None = rows.draw_from(
            index, params, shape, None, context, True, rows.layout_of(fresh.tensors)
        )
        if drawn is None:
            return fresh if new else None
        for ours, theirs in zip(_parts(fresh), _parts(drawn), strict=True):
            as_bits(theirs)[:new] = as_bits(ours)
        if drawn.lengths is not None:
            drawn.lengths[: new // params.length] = params.length
        return drawn

    def _draw(
        self, rows: Rows, params: SamplerParams, shape: Shape, context: DrawContext
    ) -> Drawn | None:
        with rows.sampler_lock:
            seen = dict(self._seen)
            try:
                return super()._draw(rows, params, shape, context)
            except (NoRows, Outgrown):  # its windows were not given out
                self._seen = seen
                raise

    def _new_windows(
        self, rows: Rows, index: SamplerIndex, params: SamplerParams, count: int
    ) -> tuple[Integers, Integers]:
        """A window is new once its last step is written. The first starts with its episode."""
        length, lanes, rings = params.length, rows.layout.lane_count, rows.store.rings
        spans = []
        for number, ring in enumerate(rings):
            state = ring.state()
            start = max(self._seen.get(number, 0), state.floor * lanes)
            spans.append((start - state.cursor * lanes, number, start, state.cursor * lanes))

        windows: list[Any] = []
        offsets = np.arange(1 - length, 1)
        # The shard that is furthest behind comes first, so that none is starved.
        for _, number, start, stop in sorted(spans):
            size = -(-rings[number].settings.max_size // lanes) * lanes
            first_cell = rows.store.offsets[number] * lanes if number else 0  # type: ignore[attr-defined]
            step = (count + 2) * length
            while count and start < stop:
                lap, cell = divmod(start, size)
                seen = min(step, stop - start, size - cell)
                cells = np.arange(first_cell + cell, first_cell + cell + seen)
                found = index.locate(params, cells, lap)
                is_end = (found.ordinal % length == length - 1) & (found.before >= length - 1)
                if (ends := is_end.nonzero()[0][:count]).size:
                    found = index.locate(params, cells[ends], lap, offsets)
                    windows.append((found.cells, found.generations))
                    if min(found.before.tolist()) < length - 1:  # some have lost steps meanwhile
                        windows[-1] = tuple(a[found.before >= length - 1] for a in windows[-1])
                    if not (count := count - ends.size):
                        seen = int(ends[-1]) + 1
                start = self._seen[number] = start + seen
                step *= 2
        if len(windows) == 1:
            return windows[0][0], windows[0][1]
        nothing = np.empty((2, 0, length), np.int64)
        cells, generations = np.concatenate([nothing, *windows], 1)
        return cells, generations

    def _bind(self, rows: Rows) -> None:
        if rows is not self._rows:
            self._seen = {}
        super()._bind(rows)

    def mark_update(self, index: Any, *, storage: Any = None) -> None:
        """The index learns of every process's rows by itself."""

    def _end_stream(self, index: Any, *, storage: Any) -> None:
        """The index sees the flag that ends it."""


def _parts(drawn: Drawn) -> list[Any]:
    return [*drawn.tensors, drawn.cells, drawn.generations]
