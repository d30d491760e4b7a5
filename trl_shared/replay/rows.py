"""A ring's rows as tensors. Every address that reaches the extension is taken here."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from trl_shared.replay import _compat
from trl_shared.replay._compat import CPU
from trl_shared.replay.layout import Form, Layout
from trl_shared.replay.threads import on_one_thread
from trl_shared.ring.deadline import check_timeout
from trl_shared.ring.errors import DeadSlot
from trl_shared.ring.ring import Ring
from trl_shared.shm.records import damaged

_T = TypeVar("_T")

_INTEGERS = torch.empty(0, dtype=torch.int64, device=CPU)


class NoRows(RuntimeError):
    """There is nothing to sample or index. Users meet it as TorchRL's RuntimeError."""


class Rows:
    """Methods that take addresses are kept from torch.compile, which frees a tensor as soon as
    it sees no further use of it."""

    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        self.labelled = False  # whether a TensorDict buffer uses this handle
        self._layout: Layout | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_layout": None}

    @property
    def known_layout(self) -> Layout | None:
        """None until some process has written."""
        if self._layout is None and (schema := self.ring.schema):
            try:
                self._layout = Layout(schema)
            except (KeyError, TypeError, ValueError, SyntaxError, RecursionError) as error:
                raise damaged(self.ring.segment.path, f"its schema: {error!r}") from None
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
        self, data: Any, batched: bool, time_dim: int, timeout: float | None = None, at: int = -1
    ) -> Tensor:
        """Returns the slots of the new rows."""
        if timeout is not None:
            check_timeout(timeout)
        layout = None if time_dim else self._layout
        # A TensorDict that is written again still has the label from its last write.
        if found := layout and layout.express(data, batched, "index" if self.labelled else None):
            tensors, addresses, count = found
        else:
            tensors, count = self._columns_of(data, Form(batched, time_dim, self.labelled))
            addresses = list(map(Tensor.data_ptr, tensors))
        slots = _INTEGERS.new_empty(count)
        self.ring.append(addresses, count, slots.data_ptr(), timeout, at)
        return slots

    def _columns_of(self, data: Any, form: Form) -> tuple[list[Tensor], int]:
        """Defines the schema, if `data` is the first write and is good (G5)."""
        if form.batched and _has_no_rows(data, form.time_dim):
            return [], 0
        layout = self.layout_for(data, form)
        tensors, count = layout.columns_of(data, form)
        if layout is not self._layout and count:
            self.ring.define(layout.schema, count)
            if self.layout.schema != layout.schema:  # another process was quicker
                return self.layout.columns_of(data, form)
        return tensors, count

    @torch.compiler.disable
    def read(
        self, indices: Tensor, columns: Sequence[int] | None = None, by_lane: bool = False
    ) -> tuple[list[Tensor], Tensor]:
        """The columns and generations of rows, or with `by_lane` of single transitions.

        `indices` may have any shape.
        """
        _check_integers(indices)
        layout = self._layout or self.layout
        tensors = layout.allocate((*indices.shape,), columns, by_lane)
        generations = torch.empty_like(indices)
        self.ring.read(
            indices.data_ptr(),
            indices.numel(),
            self._addresses(tensors, columns),
            generations.data_ptr(),
            layout.lane_count if by_lane else 1,
        )
        return tensors, generations

    @torch.compiler.disable
    def edit(self, tickets: Tensor, tensors: dict[int, Tensor], since: int | None = None) -> int:
        """`Ring.edit`, for ascending `tickets` and tensors that conform to their columns."""
        _check_integers(tickets)
        addresses = self._addresses(list(tensors.values()), list(tensors))
        return self.ring.edit(addresses, tickets.numel(), tickets.data_ptr(), since)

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
    def draw(self, count: int, generator: torch.Generator | None) -> tuple[Any, Tensor, Tensor]:
        """Uniform rows, their slots and generations. The draws are those of `RandomSampler`."""
        while size := self.ring.size():
            slots = _INTEGERS.new_empty(count).random_(size, generator=generator)
            generations = _INTEGERS.new_empty(count)
            tensors = (self._layout or self.layout).allocate((count,))
            targets = list(map(Tensor.data_ptr, tensors))
            try:
                self.ring.read(slots.data_ptr(), count, targets, generations.data_ptr())
            except DeadSlot:  # emptied meanwhile
                continue
            return self.build(tensors, slots), slots, generations
        raise no_rows_to_sample()

    def steadily(self, attempt: Callable[[], _T]) -> _T:
        """Repeats `attempt` if it fails while another process empties the buffer under it."""
        while True:
            restarts = self.ring.state().restarts
            try:
                return on_one_thread(attempt)
            except (IndexError, RuntimeError, ValueError):
                if self.ring.state().restarts == restarts:
                    raise


def no_rows_to_sample() -> NoRows:
    return NoRows("Cannot sample from an empty storage. To wait for rows, use sample(wait=True).")


def spread(values: Tensor, shape: torch.Size) -> Tensor:
    """One value per row, repeated over the row's own batch dimensions."""
    if (extra := len(shape) - values.ndim) <= 0:
        return values
    return values[(..., *[None] * extra)].expand(shape)


def _check_integers(tensor: Tensor) -> None:
    if not (tensor.dtype is torch.int64 and tensor.is_cpu and tensor.is_contiguous()):
        raise IndexError(f"slots must be contiguous int64 on the CPU, not {tensor.dtype}")


def _has_no_rows(data: Any, time_dim: int) -> bool:
    """Such a batch may have no keys either."""
    if isinstance(data, list):
        return not data
    shape = getattr(data, "batch_size", ())
    return len(shape) > time_dim and not shape[time_dim]
