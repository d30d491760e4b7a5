"""Updates priorities, from any of the forms in which a buffer gives out indices."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict
from torch import Tensor

from trl_shared.layout.priorities import PriorityKey, checked, per_row
from trl_shared.rows import indexing
from trl_shared.rows.backend import TORCH, as_tensor
from trl_shared.rows.rows import Rows, are_slots
from trl_shared.tensors.threads import on_one_thread
from trl_shared.tensors.torch_private import CPU

_Update = tuple[Tensor, Tensor, Tensor | None]


class _HeldGenerations(threading.local):
    """A user's override of `update_priority` has only TorchRL's arguments, so the generations of
    its indices wait here until it calls ours."""

    index: Tensor | None = None
    generations: Tensor | None = None


_held = _HeldGenerations()


def across_override(call: Callable[[], object], index: Any, generations: Tensor | None) -> None:
    before = _held.index, _held.generations
    try:
        if generations is not None:
            _held.index, _held.generations = index, generations
        call()
    finally:
        _held.index, _held.generations = before


def flatten(rows: Rows, index: Any, generation: Any) -> tuple[Tensor, Tensor]:
    """Flat indices, and as many generations."""
    cells, generations = _cells(rows, index).view(-1), _integers(generation)
    if generations.numel() != cells.numel():
        raise ValueError(
            f"there are {cells.numel()} indices but {generations.numel()} generations; pass the "
            '"index" and "index_generation" of one sample'
        )
    return cells, generations


def update(rows: Rows, index: Any, priority: Any, generations: Tensor | None = None) -> None:
    """`index` holds flat indices, or coordinates as a tuple or along its last dimension."""
    cells = _cells(rows, index)
    errors = as_tensor(priority, ("priority",))
    if errors.numel() == 1:  # as in TorchRL, one priority is for all
        errors = errors.reshape(1).expand(cells.numel())
    if index is _held.index:
        generations = _held.generations
    rows.update_priorities(cells, generations, checked(TORCH, errors, cells.numel(), "priority"))


def from_batch(rows: Rows, data: Any, priority_key: PriorityKey, has_slices: bool) -> _Update:
    """The indices, priorities and generations in a TensorDict that a buffer returned."""
    if isinstance(data, LazyStackedTensorDict) and rows.layout.root.is_ragged:
        return _from_members(rows, data, priority_key, has_slices)
    real = data.get(("collector", "mask"), None) if has_slices else None
    if real is not None and real.shape == data.batch_size and not real.all():
        return on_one_thread(lambda: _without_padding(rows, data, real, priority_key))
    index, generations = data.get("index", None), data.get("index_generation", None)
    if index is None:
        raise KeyError('the batch has no "index"; keep the one that sample() gave it')
    shape, ndim = data.batch_size, 1 + len(rows.layout.lanes)
    # The batch's first dimensions count transitions; the others lie within one.
    lead = max(0, len(shape) - len(rows.layout.batch_shape))
    if has_slices and lead > 1:  # as in TorchRL, a slice's errors go to its first step
        lead -= 1
    count = shape[:lead].numel()
    if ndim > 1 and (index.shape[-1:] != (ndim,) or index.shape == shape):
        raise ValueError(
            f'with ndim={ndim}, "index" must hold coordinates, as it does after sample() or '
            "extend(); use update_priority(index, priority) for rows that you indexed"
        )
    if (index.shape != (count,) or ndim > 1) and count:
        index = index.reshape(count, -1, ndim)[:, 0]
    if generations is not None and generations.ndim > lead and count:
        generations = generations.reshape(count, -1)[:, 0]
    if generations is not None:
        index, generations = flatten(rows, index, generations)
    key, reduction, _ = priority_key
    if (errors := data.get(key, None)) is None:  # as in TorchRL
        return index, torch.tensor(rows.store.running_maximum(), device=CPU), generations
    if getattr(errors, "is_nested", False):
        return index, per_row(TORCH, errors.unbind(), key, reduction), generations
    errors = checked(TORCH, as_tensor(errors, (key,)), count, key, reduction)
    return index, errors.view(-1), generations


def _from_members(rows: Rows, data: Any, priority_key: PriorityKey, has_slices: bool) -> _Update:
    """Each row's errors, and even its batch size, may have a shape of their own."""
    key, reduction, _ = priority_key
    if -1 not in data.batch_size:
        with contextlib.suppress(RuntimeError):
            labels = data.select(
                "index", "index_generation", ("collector", "mask"), key, strict=False
            )
            return from_batch(rows, labels.contiguous(), priority_key, has_slices)
    members, ndim = data.unbind(0), rows.layout.ndim
    index = torch.stack([member["index"].reshape(-1, ndim)[0] for member in members])
    generations = None
    if "index_generation" in data:
        generations = torch.stack([m["index_generation"].reshape(-1)[0] for m in members])
        index, generations = flatten(rows, index, generations)
    if key not in data.keys(True):
        return index, torch.tensor(rows.store.running_maximum(), device=CPU), generations
    return (
        index,
        per_row(TORCH, [member.get(key) for member in members], key, reduction),
        generations,
    )


def to_anchors(
    rows: Rows, data: Any, index: Tensor, priorities: Tensor, generations: Tensor | None
) -> _Update:
    """`from_batch`'s result for a sample unit: each anchor gets the largest of its valid rows'."""
    cells, layout = _cells(rows, index).reshape(-1).numpy(), rows.layout
    coordinates = data["anchor_index"].reshape(cells.size, -1, layout.ndim)[:, 0]
    anchors, groups = np.unique(_flat(rows, coordinates.to(CPU)).numpy(), return_inverse=True)
    is_valid = np.ones(cells.size, bool)
    if (mask := data.get("validity_mask", None)) is not None:
        is_valid = mask.reshape(cells.size, -1)[:, 0].to(CPU).numpy()
    largest = np.full(anchors.size, -1, np.float32)
    np.maximum.at(largest, groups[is_valid], priorities.expand(cells.size).numpy()[is_valid])
    kept, found = largest >= 0, None
    if generations is not None:
        # An anchor comes less than a lap after the oldest of its rows.
        size, oldest = layout.schema.capacity * layout.lane_count, np.full(anchors.size, 1 << 62)
        np.minimum.at(oldest, groups, generations.numpy().reshape(-1) * size + cells)
        found = torch.from_numpy((oldest // size + (anchors < oldest % size))[kept])
    return torch.from_numpy(anchors[kept]), torch.from_numpy(largest[kept]), found


def _without_padding(rows: Rows, data: Any, real: Tensor, priority_key: PriorityKey) -> _Update:
    """Padding repeats a slice's last step, with errors that mean nothing."""
    data = data.select("index", "index_generation", priority_key[0], strict=False)
    if data.ndim == 1:
        return from_batch(rows, data[real], priority_key, False)
    pairs = zip(data.flatten(0, -2) if data.ndim > 2 else data, real.flatten(0, -2), strict=True)
    parts = [from_batch(rows, steps[kept][None], priority_key, True) for steps, kept in pairs]
    index, generations = torch.cat([part[0] for part in parts]), None
    if "index_generation" in data:
        index, generations = flatten(rows, index, data["index_generation"][..., 0])
    return index, torch.cat([part[1].reshape(1) for part in parts]), generations


def _integers(index: Any) -> Tensor:
    if type(index) is Tensor and are_slots(index):
        return index
    integers = torch.as_tensor(indexing.as_index((index,))[0], device=CPU)
    if integers.dtype is not torch.int64:
        raise IndexError("priorities go by integer indices, not by a mask; use its nonzero()")
    return integers


def _cells(rows: Rows, index: Any) -> Tensor:
    if isinstance(index, slice):
        rows.store.flush()
        lanes = rows.store.transitions(1) if rows.known_layout else 1
        live = [range(shard.start * lanes, shard.stop * lanes) for shard in rows.store.live()]
        return indexing.live_slots(index, live)
    ndim = rows.store.settings.ndim
    if isinstance(index, tuple):
        parts = list(map(_integers, index))
        cells = on_one_thread(lambda: torch.stack(torch.broadcast_tensors(*parts), -1))
    elif (cells := _integers(index)).ndim < 2 or ndim == 1:
        return cells
    if cells.shape[-1] != ndim:
        raise IndexError(f"each index needs {ndim} coordinates, but has {cells.shape[-1]}")
    return on_one_thread(lambda: _flat(rows, cells))


def _flat(rows: Rows, coordinates: Tensor) -> Tensor:
    cells = torch.zeros_like(coordinates[..., 0])
    shape = (rows.layout.schema.capacity, *rows.layout.lanes)
    for coordinate, size in zip(coordinates.unbind(-1), shape, strict=True):
        if ((coordinate < 0) | (coordinate >= size)).any():
            raise IndexError(f"an index lies outside the storage's shape, {shape}")
        cells = cells * size + coordinate
    return cells.contiguous()
