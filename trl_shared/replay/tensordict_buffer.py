"""What a `TensorDictReplayBuffer` adds to a shared buffer: labels, priorities and tuples."""

import contextlib
import warnings
from typing import Any

import torch
from tensordict import TensorDictBase, is_tensor_collection
from torch import Tensor
from torchrl.data import RandomSampler, SliceSampler, TensorDictReplayBuffer

from trl_shared._threads import on_one_thread
from trl_shared.replay import priority_updates
from trl_shared.replay._compat import (
    CPU,
    collate_nothing,
    entries,
    has_steps,
    set_in_new,
    try_set_per_row,
)
from trl_shared.replay.buffer import SharedBuffer
from trl_shared.replay.layout import LABELS, clean
from trl_shared.replay.priority_values import PriorityKey
from trl_shared.replay.rows import spread
from trl_shared.replay.tails import multi_steps
from trl_shared.replay.values import Key, as_key
from trl_shared.replay.writer import SharedWriter
from trl_shared.ring.deadline import check_timeout


class SharedTensorDictBuffer(SharedBuffer, TensorDictReplayBuffer):
    """What a `TensorDictReplayBuffer` becomes when it is given a `SharedStorage`."""

    _fields: tuple[str | Key, ...] | None = None
    _reduction = "max"  # for a handle whose sampler has none

    def add(self, data: Any, *, timeout: float | None = None) -> Any:
        """Writes one row, as a TensorDict, a dict, or with `fields` a tuple."""
        if self._fields is not None:
            data = self._named(data)
        if not has_steps(self._transform):
            return self._add_row(data, timeout)
        as_step = bool(multi_steps(self._transform))  # which need a dimension for time
        data = self._as_tensordict(data, batched=False)
        return self._transform_and_write(data, lambda row: self._add_row(row, timeout), as_step)

    def extend(
        self, tensordicts: Any, *, update_priority: bool | None = None, timeout: float | None = None
    ) -> Tensor:
        """Writes a batch, whole or not at all, and returns its indices.

        Args:
            tensordicts: a TensorDict, a dict of arrays or a list of rows; with `fields`, also a
                tuple of arrays.
            update_priority: False to give the rows the running maximum, not their "td_error".
            timeout: seconds to wait for room under a rate limit or in a queue, for ever if not
                given; and for a paused writer of the same slots, 20 if not given.
        """
        data = tensordicts if self._fields is None else self._all_named(tensordicts, True)
        is_used = update_priority is not False
        if not has_steps(self._transform) or (isinstance(data, list) and not data):
            return self._add_batch(data, timeout, is_used)
        index: Tensor = self._transform_and_write(
            self._as_tensordict(data, batched=True),
            lambda rows: self._add_batch(rows, timeout, is_used),
        )
        return index

    def _add_row(self, data: Any, timeout: float | None) -> Any:
        is_usual = type(self)._add is SharedBuffer._add
        if is_usual and (slot := self._append(data, False, timeout, True)) is not None:
            return slot.tolist()
        index = super()._add_row(data, timeout)
        self._label(data, torch.as_tensor(index, device=CPU), batched=False)
        return index

    def _add_batch(self, data: Any, timeout: float | None, update_priority: bool) -> Tensor:
        is_usual = type(self)._extend is SharedBuffer._extend
        if is_usual and (slots := self._append(data, True, timeout, update_priority)) is not None:
            return slots
        index: Tensor = super()._add_batch(data, timeout, update_priority)
        self._label(data, index, batched=True)
        return index

    def _append(
        self, data: Any, batched: bool, timeout: float | None, is_used: bool
    ) -> Tensor | None:
        """What the usual writer would do with flat rows, in fewer calls. None for any other."""
        writer, storage = self._writer, self._storage
        if type(writer) is not SharedWriter or writer._storage is not storage:
            return None
        if storage.ndim > 1 or self._dim_extend:
            return None
        source = self._source(is_used)
        index: Tensor = storage._rows.append(data, batched, 0, timeout, writer._streams, source)
        if not _try_label(data, index):
            self._label(data, index, batched)
        return index

    def _as_tensordict(self, data: Any, batched: bool) -> Any:
        if is_tensor_collection(data):
            return data
        ndim = max(self._storage.ndim, self._dim_extend * batched + 1)
        return clean(data, ndim, batched, self._rows.known_layout)

    def _source(self, is_used: bool = True) -> PriorityKey:
        reduction = self._sampler.reduction if self._is_prioritized else self._reduction
        return self.priority_key, reduction, is_used

    def _defaults(self) -> dict[str, Any]:
        key, reduction, _ = self._source()
        own = {"fields": self._fields, "priority_key": key, "reduction": reduction}
        return super()._defaults() | own

    def update_tensordict_priority(self, data: Any) -> None:
        """Sets the priorities of a sampled batch to its "td_error", for every process.

        Rows that were overwritten since the sample are skipped, and counted in `stats()`.
        """
        rows = self._storage._rows
        if not (self._is_prioritized or rows.ring.has_priorities()):
            return
        is_plain = (
            self._has_own_sampler
            and (self._is_prioritized or self._has_warned_of_uniform)
            and not getattr(self._sampler, "_max_priority_within_buffer", False)
            and type(self).update_priority is SharedBuffer.update_priority
        )
        if is_plain and rows.try_update_priorities(data, self.priority_key):
            return
        has_slices = self._is_prioritized and isinstance(self._sampler, SliceSampler)
        self.update_priority(*priority_updates.from_batch(rows, data, self._source(), has_slices))

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value if as_key(index) else self._all_named(value, True))

    def _all_named(self, data: Any, batched: bool) -> Any:
        if not (batched and isinstance(data, list)):
            return self._named(data)
        fields = self._fields
        if fields and set(map(type, data)) == {tuple} and set(map(len, data)) == {len(fields)}:
            return [dict(zip(fields, row)) for row in data]  # noqa: B905
        return [self._named(row) for row in data]

    def _named(self, data: Any) -> Any:
        if self._fields is None or not isinstance(data, tuple | list):
            return data
        if set(getattr(data, "_fields", ())) == set(self._fields):  # a named tuple, in any order
            return {name: getattr(data, str(name)) for name in self._fields}
        if len(data) != len(self._fields):
            raise ValueError(
                f"a tuple has {len(data)} items, but fields names {len(self._fields)}: "
                f"{self._fields}; give one item for each field"
            )
        return dict(zip(self._fields, data, strict=True))

    def _label(self, data: Any, index: Tensor, batched: bool) -> None:
        """As TorchRL does, tells the caller's TensorDict where it went. The write is committed,
        so one that cannot take the label goes without."""
        if self._storage.ndim == 1 and not self._dim_extend and _try_label(data, index):
            return
        if type(data) is dict or not isinstance(data, TensorDictBase):
            return
        shape, time_dim = data.batch_size, self._dim_extend * batched
        if self._storage.ndim > 1 and index.numel():
            lanes = self._rows.layout.lanes
            index = index.reshape(*[-1] * batched, *lanes, 1 + len(lanes)).transpose(0, time_dim)
        elif time_dim:
            return
        with contextlib.suppress(RuntimeError):  # locked, in whole or in part
            if _fits(index, shape):
                data.set("index", spread(index, shape)).pop("index_generation", None)

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        include_info: bool | None = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
        cancel_event: Any = None,
    ) -> Any:
        """Draws a batch, with the "index" and "index_generation" of each row that was read.

        With `wait`, sleeps until some process has written enough to draw one.
        """
        if include_info is not None:
            warnings.warn("include_info is going to be deprecated soon.", stacklevel=2)
        elif cancel_event is None and (size := self._usual_size(batch_size)):
            if wait:
                check_timeout(timeout)
            if (data := self._storage._rows.try_draw(size, self._sampler._rng)) is not None:
                return (data, {key: entries(data)[key] for key in LABELS}) if return_info else data
        data, info = self._next_sample(batch_size, wait, timeout, cancel_event)
        if include_info is not False:
            is_new = self._returns_rows_as_built()
            for key, value in info.items():
                if type(value) is tuple:
                    value = _stacked(value)
                if is_new:
                    set_in_new(data, key, value)
                else:
                    _set_info(data, key, value)
        return (data, info) if return_info else data

    def _usual_size(self, batch_size: int | None) -> int:
        """The batch's size, if drawing uniform rows is all that there is to do; or 0."""
        size = self._batch_size if batch_size is None else batch_size
        is_usual = (
            type(self._sampler) is RandomSampler
            and type(size) is int
            and size > 0
            and self._batch_size in (size, None)
            and not self._sample_dependency
            and self._leaves_samples_alone()
        )
        return size if is_usual else 0

    def _leaves_samples_alone(self) -> bool:
        return (
            self._collate_fn is collate_nothing
            and type(self)._sample is SharedBuffer._sample
            and not (self._pin_memory or self._prefetch or has_steps(self._transform))
        )

    def _returns_rows_as_built(self) -> bool:
        """Then no user's code has touched the sample or its info, so they need no checks."""
        layout = self._storage._rows.layout
        is_flat = layout.is_tensordict and not layout.batch_shape
        return self._has_own_sampler and is_flat and self._leaves_samples_alone()


def _try_label(data: Any, index: Tensor) -> bool:
    if is_set := try_set_per_row(data, "index", index):
        entries(data).pop("index_generation", None)  # that of the place it was sampled from
    return is_set


def _stacked(coordinates: tuple[Tensor, ...]) -> Tensor:
    if len(coordinates) == 1:
        return coordinates[0].unsqueeze(-1)
    return on_one_thread(lambda: torch.stack(coordinates, -1))


def _fits(label: Tensor, shape: torch.Size) -> bool:
    return label.shape == shape or label.shape[: len(shape)] == shape[: label.ndim]


def _set_info(data: Any, key: str, value: Any) -> None:
    if type(value) is Tensor and type(key) is str and try_set_per_row(data, key, value):
        return
    if not isinstance(data, TensorDictBase):
        return
    value = torch.as_tensor(value)
    if not _fits(value, data.batch_size):
        raise RuntimeError(
            f"Failed to set the metadata {key!r}, as a transform changed the batch's shape to "
            f"{tuple(data.batch_size)}; use a ReplayBuffer and sample(return_info=True)"
        )
    with data.unlock_() if data.is_locked else contextlib.nullcontext():
        data.set(key, spread(value, data.batch_size))
