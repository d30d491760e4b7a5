"""Reads by index. We pick out the rows that an index can reach, and torch does the rest."""

import functools
import operator
from typing import Any

import numpy as np
import torch
from tensordict import is_tensor_collection
from torch import Tensor

from trl_shared.layout import tree
from trl_shared.layout.forms import LENGTHS, PADDED
from trl_shared.layout.keys import Key, as_key
from trl_shared.layout.layout import LABELS
from trl_shared.layout.leaves import Text
from trl_shared.rows.containers import build
from trl_shared.rows.rows import Rows
from trl_shared.rows.tensordict_private import tree_map
from trl_shared.tensors.allocators import FRESH, Allocator
from trl_shared.tensors.torch_private import CPU

Index = tuple[Any, ...]


def as_index(index: Any) -> Index:
    """A tuple in which every array, list or range has become a CPU tensor."""
    return tuple(map(_as_part, index if isinstance(index, tuple) else (index,)))


def _as_part(part: Any) -> Any:
    if part is None or part is ... or type(part) in (int, slice):
        return part
    if isinstance(part, Tensor):
        part = part.detach().cpu().numpy()
    array = np.asarray(part)
    if array.dtype.kind not in "biu" and array.size:
        raise IndexError(f"an index must hold integers or booleans, not {array.dtype} values")
    if array.dtype.kind == "b":
        return torch.from_numpy(array.copy())
    if array.dtype.kind == "u" and array.max(initial=0) > np.iinfo(np.int64).max:
        raise IndexError(f"index {array.max()} is out of range")
    return torch.from_numpy(array.astype(np.int64, order="C")) if array.ndim else int(array)


def takes_one_dimension(part: Any) -> bool:
    if isinstance(part, Tensor):
        return part.dtype is not torch.bool or part.ndim == 1
    return isinstance(part, int | slice)


def slots_of(part: Any, size: int) -> Tensor:
    """The slots that `part` picks from `size` rows, in the shape that indexing would give."""
    if isinstance(part, slice):
        return torch.from_numpy(np.arange(*part.indices(size), dtype=np.int64))
    if isinstance(part, int):
        if not -size <= part < size:
            raise _out_of_range(part, size)
        return torch.from_numpy(np.array(part % size))
    values = part.numpy()
    if values.dtype.kind == "b":
        if values.shape != (size,):
            raise IndexError(f"a mask of shape {values.shape} cannot pick from {size} rows")
        return torch.from_numpy(np.flatnonzero(values))
    low, high = (int(values.min()), int(values.max())) if values.size else (0, -1)
    if low < -size or high >= size:
        raise _out_of_range(high if high >= size else low, size)
    return torch.from_numpy(values % size if low < 0 else values.copy())


def live_slots(part: Any, live: list[range]) -> Tensor:
    """The same, where there may be gaps between the rows. A number from 0 up is a slot; a
    slice, a mask and a negative number count the rows."""
    size = sum(map(len, live))
    if live == [range(size)]:
        return slots_of(part, size)
    if isinstance(part, slice) or (isinstance(part, Tensor) and part.dtype is torch.bool):
        return _at_positions(slots_of(part, size), live)
    if isinstance(part, int) and not -size <= part < live[-1].stop:
        raise _out_of_range(part, size)
    slots = torch.as_tensor(part, device=CPU).clone()
    slots[slots < 0] = _at_positions(slots_of(slots[slots < 0], size), live)
    if (dead := ~are_live(slots, live)).any():
        raise IndexError(f"slot {int(slots[dead][0])} holds no row; the rows are in {live}")
    return slots


def are_live(slots: Tensor, live: list[range]) -> Tensor:
    return torch.stack([(slots >= shard.start) & (slots < shard.stop) for shard in live]).any(0)


def _at_positions(positions: Tensor, live: list[range]) -> Tensor:
    ends = np.cumsum([len(shard) for shard in live])
    shifts = np.array([shard.stop for shard in live]) - ends
    places = positions.numpy()
    return torch.as_tensor(places + shifts[np.searchsorted(ends, places, "right")], device=CPU)


def from_positions(rows: Rows, index: Any) -> Any:
    """Slots for what a sampler chose by counting the rows from 0."""
    if (live := rows.store.live()) == [range(live[0].stop)]:
        return index
    first, *lanes = as_index(index)
    slots = _at_positions(slots_of(first, sum(map(len, live))), live)
    return (slots, *lanes) if isinstance(index, tuple) else slots


def cells_at(rows: Rows, positions: Tensor) -> Tensor:
    """Of the transitions that come so many after the first."""
    lanes = rows.layout.lane_count
    cells: Tensor = from_positions(rows, positions // lanes) * lanes + positions % lanes
    return cells


def any_cells(rows: Rows, count: int, generator: torch.Generator | None) -> Tensor:
    size = max(1, rows.store.size()) * rows.layout.lane_count
    return cells_at(rows, torch.randint(size, (count,), generator=generator, device=CPU))


def _out_of_range(index: int, size: int) -> IndexError:
    return IndexError(f"index {index} is out of range for {size} rows")


def narrow(index: Index, live: list[range], time_dim: int) -> tuple[Tensor, Index]:
    """Distinct slots, and the index that gives from those rows what `index` gives from all."""
    if len(index) <= time_dim or not all(map(takes_one_dimension, index[: time_dim + 1])):
        return live_slots(slice(None), live), index
    part = index[time_dim]
    slots = live_slots(part, live)
    if isinstance(part, Tensor):
        slots, part = torch.unique(slots, return_inverse=True)
    else:
        slots, part = slots.reshape(-1), 0 if isinstance(part, int) else slice(None)
    return slots, (*index[:time_dim], part, *index[time_dim + 1 :])


def is_whole_rows(index: Index, time_dim: int) -> bool:
    return time_dim == 0 and len(index) == 1 and takes_one_dimension(index[0])


def get(rows: Rows, index: Any, time_dim: int = 0) -> Any:
    """What `index` picks from the live rows, laid out with time at `time_dim`."""
    if key := as_key(index):
        return get_key(rows, key, slice(None), time_dim)
    parts = as_index(index)
    return rows.retry_if_emptied(lambda: _get(rows, parts, time_dim))


def get_key(rows: Rows, key: Key, part: Any, time_dim: int = 0) -> Any:
    """The values under `key` of the rows that `part` picks."""
    return rows.retry_if_emptied(lambda: _get_key(rows, key, part, time_dim))


def take(rows: Rows, index: Any, allocator: Allocator = FRESH) -> tuple[Any, Tensor]:
    """The rows or transitions that a sampler chose, and their generations."""
    parts = as_index(index)
    shape = (rows.layout.schema.capacity, *rows.layout.lanes)
    if len(parts) not in (1, len(shape)) or not all(map(takes_one_dimension, parts)):
        raise IndexError(f"a sampler must return {len(shape)} tensors of indices, not {index!r}")
    coordinates = torch.broadcast_tensors(
        live_slots(parts[0], rows.store.live()), *map(slots_of, parts[1:], shape[1:])
    )
    indices = slots = coordinates[0].contiguous()
    for coordinate, size in zip(coordinates[1:], shape[1:], strict=False):
        indices = indices * size + coordinate
    by_lane = len(parts) > 1
    tensors, generations = rows.read(indices.contiguous(), None, by_lane, allocator)
    return rows.build(tensors, slots, by_lane), generations


def places(rows: Rows, index: Any, generations: Tensor) -> Tensor | None:
    """`ticket * lanes + lane` of each transition that a sampler chose; None for whole rows."""
    parts = as_index(index)
    shape = (rows.layout.schema.capacity, *rows.layout.lanes)
    if len(parts) != len(shape) or not all(isinstance(part, Tensor) for part in parts):
        return None
    place = rows.store.laps(generations.numpy())
    for part, size in zip(parts, shape, strict=True):
        place = place * size + part.numpy()
    return torch.as_tensor(place, device=CPU)


def get_with_places(rows: Rows, index: Any, time_dim: int) -> tuple[Any, Tensor]:
    """As `get`, for an index that is no key."""

    def attempt() -> tuple[Any, Tensor]:
        layout = rows.layout
        slots, parts = narrow(as_index(index), rows.store.live(), time_dim)
        tensors, generations = rows.read(slots)
        tickets = rows.store.laps(generations) * layout.schema.capacity + slots
        place = tickets[:, None] * layout.lane_count + torch.arange(layout.lane_count, device=CPU)
        data = rows.build(tensors, slots), place.reshape(len(slots), *layout.lanes)
        picked: tuple[Any, Tensor] = _pick(data, parts, time_dim)
        return picked

    return rows.retry_if_emptied(attempt)


def _get(rows: Rows, index: Index, time_dim: int) -> Any:
    lanes, live = rows.layout.lanes, rows.store.live()
    if is_whole_rows(index, time_dim):
        slots = live_slots(index[0], live)
        return rows.build(rows.read(slots)[0], slots)
    is_transitions = len(index) == 1 + len(lanes) and all(
        isinstance(part, Tensor) and part.dtype is torch.int64 for part in index
    )
    if is_transitions and not time_dim:
        return take(rows, index)[0]
    slots, index = narrow(index, live, time_dim)
    tensors = rows.read(slots)[0]
    # A ragged batch is built last, as the rows that are left decide its padding.
    if (
        rows.layout.root.is_ragged
        and len(index) <= 1 + len(lanes)
        and all(map(takes_one_dimension, index))
    ):
        cells = slots.view(-1, *[1] * len(lanes)).expand(-1, *lanes)
        *tensors, slots = (part.swapaxes(0, time_dim)[index] for part in (*tensors, cells))
        return rows.build(tensors, slots, by_lane=True)
    return _pick(rows.build(tensors, slots), index, time_dim)


def _get_key(rows: Rows, key: Key, part: Any, time_dim: int) -> Any:
    layout = rows.refresh()
    slots = live_slots(part, rows.store.live())
    if rows.labelled and key == LABELS[:1]:
        return _get(rows, (part,), time_dim)[key]
    if key[0] == LENGTHS and rows.form.kind == PADDED and layout.root.is_ragged:
        return functools.reduce(operator.getitem, key, _get(rows, (part,), time_dim))
    node = tree.find(layout.root, key)
    tensors = dict(zip(node.columns, rows.read(slots, node.columns)[0], strict=True))
    column = _pick(build(node, tensors, slots.shape + layout.lanes, rows.form), (), time_dim)
    return column.tolist() if type(node) is Text else column  # as a TensorDict does


def _pick(data: Any, index: Index, time_dim: int) -> Any:
    def pick(part: Any) -> Any:
        if isinstance(part, np.ndarray):  # of text
            places = pick(torch.from_numpy(np.arange(part.size).reshape(part.shape)))
            return part.ravel()[places.numpy()]
        part = part.transpose(0, time_dim) if time_dim else part
        return part[index] if index else part

    return tree_map(pick, data, is_leaf=is_tensor_collection)
