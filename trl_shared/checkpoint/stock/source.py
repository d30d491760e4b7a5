"""Makes a `Checkpoint` of a stock storage's rows and of its buffer's counts."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase

from trl_shared.checkpoint.checkpoint import Checkpoint, Part
from trl_shared.checkpoint.stock.hints import Hints
from trl_shared.checkpoint.stock.stored import Stored, Tensors, Unsupported, no_rows, rows_error
from trl_shared.layout.layout import BatchForm
from trl_shared.ring.limits import UNBOUNDED, Limit
from trl_shared.ring.scan import ChunkSizer
from trl_shared.ring.schema import MAX_PRIORITY, Settings
from trl_shared.rows.layout import TensorLayout
from trl_shared.runtime.arguments import whole_number

Record = Mapping[str, Any]


class Saved(NamedTuple):
    """A bare storage has only its rows, and an immutable dataset has no writer."""

    stored: Stored
    buffer: Record
    writer: Record
    consumer: Record  # the state of a sampler that uses rows up


@dataclass
class Stock(Checkpoint):
    stored: Stored = field(default_factory=no_rows)
    form: BatchForm = field(default_factory=BatchForm)
    unconsumed: Any = None  # their slots, oldest first, if some rows have been consumed
    uses: Any = None  # by slot, in a queue
    priorities: Callable[[Any], Any] | None = None  # of the cells given

    def read(self, start: int, stop: int) -> tuple[list[Any], Any, Any]:
        assert self.layout
        slots, lanes = self._slots(start, stop), self.layout.lane_count
        rows = self.stored.take(torch.from_numpy(slots))
        with _storable():
            tensors = self.layout.columns_of(rows, self.form)[0]
        cells = (slots[:, None] * lanes + np.arange(lanes)).ravel()
        found = self.priorities(cells) if self.priorities else np.full(cells.size, self.maximum)
        found = found.clip(0, MAX_PRIORITY)
        if self.uses is not None:  # as `Ring.read_priorities` gives them
            found = np.where(self.uses[slots], -self.uses[slots], found)
        return tensors, np.ones_like(slots), found.astype(np.float32)

    def as_data(self) -> Any:
        """All the rows in the order of their slots."""
        if not (count := sum(part.rows for part in self.parts)):
            return []
        if self.unconsumed is None:
            return self.stored.head(count)
        return self.stored.take(torch.from_numpy(np.sort(self.unconsumed)))

    def _slots(self, start: int, stop: int) -> Any:
        if self.unconsumed is not None:
            return self.unconsumed[start:stop]
        (part,) = self.parts
        return np.arange(part.first + start, part.first + stop) % part.capacity


def source_of(saved: Saved, labelled: bool, hints: Hints) -> Stock:
    stored, buffer, writer, consumer = saved
    calls, sampled = (_count(buffer.get(key, 0)) for key in ("sample_calls", "sampled_items"))
    source = Stock(Settings(1), None, [], counts={"sample_calls": calls, "sampled_rows": sampled})
    source.handle, source.stored = {"batch_size": buffer.get("batch_size")}, stored
    if not _count(stored.length):
        return source
    written = _count(writer.get("write_count") or 0)
    # A writer that has never written knows nothing of the rows that the storage came with.
    cursor = _count(writer["cursor"]) if written or writer.get("cursor") else stored.cursor
    ndim, rows = _extent(stored, cursor, written, hints.ndim)
    capacity, lanes = stored.shape[0], math.prod(stored.shape[1:ndim])
    if buffer and cursor is None and rows == -(-capacity // lanes):
        rows = capacity  # a storage that is made from data counts its rows, not its transitions
    source.settings = Settings.checked(capacity * lanes, ndim)
    first, written = (cursor or 0) % rows * (rows == capacity), max(rows, written)
    if consumer:
        slots = _unconsumed(consumer, rows, cursor or 0)
        if len(slots) < rows:
            source.unconsumed, rows, first = slots, len(slots), 0
        source.limit = Limit.checked(
            source.settings, queue_size=1, uses=consumer["max_sample_count"]
        )
        source.uses = _uses(consumer, capacity)
    taken = written - rows if source.limit.queue_size else sampled
    source.parts = [Part(rows, first, capacity, written, written, taken)]
    _add_layout(source, labelled, hints.settings)
    return source


def _extent(stored: Stored, cursor: int | None, written: int, hint: int | None) -> tuple[int, int]:
    """The storage's `ndim`, which is not saved, and how many rows it holds."""
    shape, length = stored.shape, stored.length

    def evidence(ndim: int, rows: int) -> tuple[int, ...]:
        """The strongest comes first."""
        is_full = rows == shape[0]
        return (
            cursor is None or is_full or rows == cursor,
            ndim == hint,
            rows * math.prod(shape[1:ndim]) == length,
            written >= rows if is_full else written == rows,
            rows * _is_labelled_as_written(stored, rows - 1),
            is_full,
        )

    sizes = {ndim: math.prod(shape[1:ndim]) for ndim in range(1, len(shape) + 1)}
    fits = [(ndim, -(-length // size)) for ndim, size in sizes.items() if length <= size * shape[0]]
    if not (fits := [fit for fit in fits if stored.rows in (None, fit[1])]):
        raise ValueError(f"its length, {length}, does not fit its shape")
    best = max(fits, key=lambda fit: evidence(*fit))
    if stored.has_batch_size and any(
        fit[1] != best[1] and evidence(*fit) == evidence(*best) for fit in fits
    ):
        raise Unsupported(
            f"this checkpoint does not tell the ndim of its storage, of shape {shape}, and so "
            "which rows were written; make a buffer with that ndim, and call its loads()"
        )
    return best


def _is_labelled_as_written(stored: Stored, slot: int) -> bool:
    """A TensorDict buffer's writer puts each row's slot under "index"."""
    if not (isinstance(stored, Tensors) and isinstance(stored.data, TensorDictBase)):
        return False
    label = stored.data[slot].get("index", None)
    return isinstance(label, torch.Tensor) and bool((label == slot).all())


def _unconsumed(consumer: Record, rows: int, cursor: int) -> Any:
    is_live = np.ones(rows, bool)  # as are the rows that the sampler has not seen yet
    if (mask := consumer["_live_mask"]) is not None:
        seen = min(rows, _count(consumer["_known_storage_len"]))
        is_live[:seen] = mask[:seen].cpu().numpy()
    slots = np.roll(np.arange(rows), -cursor)
    return slots[is_live[slots]]


def _uses(consumer: Record, capacity: int) -> Any:
    uses = np.zeros(capacity, np.int64)
    if (counts := consumer["_sample_count"]) is not None:
        seen = min(capacity, _count(consumer["_known_storage_len"]))
        uses[:seen] = counts[:seen].cpu().numpy().clip(0)
    return uses


def _add_layout(source: Stock, labelled: bool, wanted: Settings) -> None:
    stored, settings = source.stored, source.settings
    if wanted.ragged:  # which leaves out the keys of the other two
        settings = replace(
            settings, ragged=wanted.ragged, dedup=wanted.dedup, compress=wanted.compress
        )
    first = stored.head(1)
    row = first[0] if isinstance(first, list) else first
    source.form = BatchForm(labelled=labelled and isinstance(row, TensorDictBase))
    with _storable():
        source.layout = TensorLayout.infer(first, settings, source.form)
    if not stored.is_dense:  # any row may be refused, and that must come before a change (G5)
        count, step = source.parts[0].rows, ChunkSizer(source.layout.schema).most
        for start in range(0, count, step):
            source.read(start, min(start + step, count))


@contextlib.contextmanager
def _storable() -> Iterator[None]:
    """What a layout refuses is not damaged."""
    try:
        yield
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise rows_error(error) from None


def _count(value: Any) -> int:
    return whole_number("a count", value, 0, UNBOUNDED >> 2)
