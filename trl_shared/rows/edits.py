"""Changes rows in place. Each edit is one operation of the ring, so it keeps G2 and G3."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_shared.layout import tree
from trl_shared.layout.backend import entries_of
from trl_shared.layout.keys import Key, as_key
from trl_shared.ring.errors import Conflict, edit_timeout
from trl_shared.rows import indexing
from trl_shared.rows.backend import TORCH, as_bits
from trl_shared.rows.indexing import Index
from trl_shared.rows.layout import TensorLayout
from trl_shared.rows.rows import Rows
from trl_shared.runtime.deadline import DEFAULT_TIMEOUT, Deadline

# Alters copies of some rows' columns, given their generations. Returns which rows to write.
_Change = Callable[[dict[int, Tensor], Tensor], Tensor]


def assign(rows: Rows, index: Any, data: Any, time_dim: int = 0) -> None:
    """`rows[index] = data`, for the columns that `data` has."""
    if key := as_key(index):
        return assign_key(rows, key, slice(None), data, time_dim)
    _assign(rows, index, _values_of(rows, data), time_dim, rows.layout.root)


def assign_key(rows: Rows, key: Key, index: Any, value: Any, time_dim: int = 0) -> None:
    layout = rows.layout
    node = tree.find(layout.root, key)
    _assign(rows, index, layout.split_edit({key: value}, False), time_dim, node)


def update(rows: Rows, data: Any, keys: Sequence[Key] | None) -> None:
    """Replaces whole columns: those that `data` has, or those of them under `keys`."""
    if keys is not None:
        data = {key: functools.reduce(_entry, key, data) for key in keys}
    _assign(rows, slice(None), _values_of(rows, data), 0, rows.layout.root)


def _entry(data: Any, name: str) -> Any:
    TORCH.entries(data, ())  # refuses what has no keys
    if name not in (entries := entries_of(TORCH.unwrap(data, ()), ())):
        raise KeyError(
            f"keys_to_update has {name!r}, which the data lacks; add it, or leave it out"
        )
    return entries[name]


def _values_of(rows: Rows, data: Any) -> dict[int, Any]:
    layout = rows.layout
    if not isinstance(data, list) or isinstance(layout.root, tree.Leaf):
        return layout.split_edit(data, rows.labelled)
    items = [layout.split_edit(item, rows.labelled) for item in data]
    if any(item.keys() != items[0].keys() for item in items):
        raise KeyError("the rows in this list have different keys; give each of them the same")
    columns = items[0] if items else ()
    return {c: layout.leaves[c].stack([item[c] for item in items]) for c in columns}


def _assign(rows: Rows, index: Any, values: dict[int, Any], time_dim: int, node: tree.Node) -> None:
    parts = indexing.as_index(index)
    rows.store.flush()  # or the index would count other rows than the caller has written
    if indexing.is_whole_rows(parts, time_dim):
        rows.retry_if_emptied(lambda: _overwrite(rows, parts[0], values))
    else:
        rows.retry_if_emptied(lambda: _patch(rows, parts, values, time_dim, node))


def _overwrite(rows: Rows, part: Any, values: dict[int, Any]) -> None:
    """The new values do not depend on the old, so no other edit can make this one start again."""
    layout = rows.layout
    slots = indexing.live_slots(part, rows.store.live())
    tensors = {}
    for column, value in values.items():
        shape = layout.shapes[column]
        tensor = _conform(layout, column, value, (*slots.shape, *shape))
        tensors[column] = tensor.reshape(slots.numel(), *shape)
    # Where a slot comes twice, its last value wins.
    distinct, from_end = np.unique(slots.reshape(-1).numpy()[::-1], return_index=True)
    positions = torch.from_numpy(slots.numel() - 1 - from_end)
    slots = torch.from_numpy(distinct)
    _write(rows, slots, rows.read(slots, [])[1], tensors, positions)


def _patch(
    rows: Rows, index: Index, values: dict[int, Any], time_dim: int, node: tree.Node
) -> None:
    layout = rows.layout
    slots, index = indexing.narrow(index, rows.store.live(), time_dim)

    def change(tensors: dict[int, Tensor], _: Tensor) -> Tensor:
        for column, value in values.items():
            target = as_bits(tensors[column]).swapaxes(0, time_dim)
            local = index
            if isinstance(node, tree.Keyed) and node.kind == "tensordict":
                # In a TensorDict, `...` stands for batch dimensions only.
                batch_dims = 1 + len(layout.lanes) + len(node.batch_shape)
                local += (slice(None),) * (target.ndim - batch_dims)
            target[local] = as_bits(_conform(layout, column, value, (*target[local].shape,)))
        return torch.ones_like(slots, dtype=torch.bool)

    modify(rows, slots, list(values), change)


def _conform(layout: TensorLayout, column: int, value: Any, shape: tuple[int, ...]) -> Any:
    tensor = layout.leaves[column].convert(value, len(shape))
    if not tensor.ndim and math.prod(shape) == 1:  # one number for one element is no broadcast
        tensor = tensor.reshape(shape)
    return layout.conform(column, tensor, shape)


def modify(rows: Rows, slots: Tensor, columns: Sequence[int], change: _Change) -> Tensor:
    """Reads, changes and writes distinct slots as one step. Returns which rows hold the change."""
    deadline = Deadline(DEFAULT_TIMEOUT)
    while deadline.interval():
        since = rows.store.edit_version()
        read, generations = rows.read(slots, columns)
        tensors = dict(zip(columns, read, strict=True))
        positions = change(tensors, generations).nonzero()[:, 0]
        try:
            written = _write(
                rows, slots[positions], generations[positions], tensors, positions, since
            )
        except Conflict:
            continue
        return torch.zeros_like(slots, dtype=torch.bool).index_fill_(0, written, True)
    raise edit_timeout(DEFAULT_TIMEOUT)


def _write(
    rows: Rows,
    slots: Tensor,
    generations: Tensor,
    tensors: dict[int, Tensor],
    positions: Tensor,
    since: Any = None,
) -> Tensor:
    """Writes the rows of `tensors` at `positions`, and returns the positions that took effect."""
    tickets, order = torch.sort(generations * rows.layout.schema.capacity + slots)
    positions = positions[order]
    if not tensors:
        return positions
    ordered = {
        column: as_bits(tensor)[positions].contiguous() for column, tensor in tensors.items()
    }
    return positions[rows.edit(tickets, ordered, since) :]
