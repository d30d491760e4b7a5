"""Changes rows in place. Each edit is one operation of the ring, so it keeps G2 and G3."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_shared.layout import tree
from trl_shared.layout.keys import Key, as_key
from trl_shared.layout.layout import LABELS
from trl_shared.layout.patch import Patch
from trl_shared.layout.values.backend import Stack
from trl_shared.ring.errors import Conflict, edit_timeout
from trl_shared.rows import by_index, indexing
from trl_shared.rows.backend import TORCH, as_bits
from trl_shared.rows.indexing import Index
from trl_shared.rows.layout import TensorLayout
from trl_shared.rows.rows import Rows
from trl_shared.runtime.deadline import DEFAULT_TIMEOUT, Deadline
from trl_shared.tensors.torch_private import CPU

# Alters copies of some rows' columns, given their generations. Returns which rows to write.
_Change = Callable[[dict[int, Tensor], Tensor], Tensor]


def assign(rows: Rows, index: Any, data: Any, time_dim: int = 0) -> None:
    """`rows[index] = data`, for the columns that `data` has."""
    if not time_dim and by_index.try_assign(rows, index, data):
        return None
    if key := as_key(index):
        return assign_key(rows, key, slice(None), data, time_dim)
    _assign(rows, index, data, time_dim, ())


def assign_key(rows: Rows, key: Key, index: Any, value: Any, time_dim: int = 0) -> None:
    if not time_dim and by_index.try_assign(rows, index, value, key):
        return
    if rows.labelled and key[0] in LABELS and rows.layout.column_of(key) is None:
        raise KeyError(f"the buffer itself sets {key[0]!r}; give these values another name")
    _assign(rows, index, {key: value}, time_dim, key)


def update(rows: Rows, data: Any, keys: Sequence[Key] | None) -> None:
    """Replaces whole columns: those that `data` has, or those of them under `keys`."""
    if keys and isinstance(data, TensorDictBase) and all(key in data.keys(True) for key in keys):
        data = data.select(*keys)  # a lazy stack's ragged values cannot be taken out as one
    elif keys is not None:
        data = {key: functools.reduce(_entry, key, data) for key in keys}
    _assign(rows, slice(None), data, 0, ())


def _entry(data: Any, name: str) -> Any:
    entries = TORCH.entries(data := TORCH.unwrap(data, ()), ())
    if name not in (entries := data if isinstance(entries, Stack) else entries):
        raise KeyError(
            f"keys_to_update has {name!r}, which the data lacks; add it, or leave it out"
        )
    return entries[name]


def _assign(rows: Rows, index: Any, data: Any, time_dim: int, key: Key) -> None:
    """`key` names the node that `index` applies to."""
    parts = indexing.as_index(index)
    rows.store.flush()  # or the index would count other rows than the caller has written
    is_whole = indexing.is_whole_rows(parts, time_dim)

    def attempt() -> None:
        layout, live = rows.layout, rows.store.live()
        if is_whole:
            slots, local = indexing.live_slots(parts[0], live), ()
        else:
            slots, local = indexing.narrow(parts, live, time_dim)

        def index_into(layout: TensorLayout, shape: tuple[int, ...]) -> Index:
            """In a TensorDict, `...` stands for batch dimensions only."""
            with contextlib.suppress(KeyError):  # a new key
                node = tree.find(layout.root, key)
                if isinstance(node, tree.Keyed) and node.kind == "tensordict":
                    rest = len(shape) - len(layout.lanes) - len(node.batch_shape)
                    return (*local, *[slice(None)] * rest)
            return local

        def picked(layout: TensorLayout, shape: tuple[int, ...]) -> tuple[int, ...]:
            """The shape that the index gives to rows of that shape."""
            if is_whole:
                return *slots.shape, *shape
            places = torch.zeros((), dtype=torch.bool, device=CPU).expand(len(slots), *shape)
            return (*places.swapaxes(0, time_dim)[index_into(layout, shape)].shape,)

        row = *layout.lanes, *layout.batch_shape
        patch = Patch(
            data, rows.labelled and not key, lambda: picked(layout, row), layout.batch_shape
        )
        layout, tensors = rows.fitting(
            partial(patch.columns, picked),
            lambda: patch,
            lambda schema, found: schema.journal_bytes(slots.numel(), found[1]),
        )
        if is_whole:
            return _overwrite(rows, layout, slots, tensors)

        def change(stored: dict[int, Tensor], _: Tensor) -> Tensor:
            for column, tensor in tensors.items():
                target = as_bits(stored[column]).swapaxes(0, time_dim)
                target[index_into(layout, layout.shapes[column])] = as_bits(tensor)
            return torch.ones_like(slots, dtype=torch.bool)

        modify(rows, slots, list(tensors), change)

    rows.retry_if_emptied(attempt)


def _overwrite(rows: Rows, layout: TensorLayout, slots: Tensor, values: dict[int, Any]) -> None:
    """The new values do not depend on the old, so no other edit can make this one start again."""
    tensors = {c: value.reshape(slots.numel(), *layout.shapes[c]) for c, value in values.items()}
    # Where a slot comes twice, its last value wins.
    distinct, from_end = np.unique(slots.reshape(-1).numpy()[::-1], return_index=True)
    positions = torch.from_numpy(slots.numel() - 1 - from_end)
    slots = torch.from_numpy(distinct)
    if not rows.store.is_ranked:
        _write(rows, slots, rows.read(slots, [])[1], tensors, positions)
        return

    def change(stored: dict[int, Tensor], generations: Tensor) -> Tensor:
        stored.update((column, as_bits(tensor)[positions]) for column, tensor in tensors.items())
        return generations.eq(meant)

    # A replacement keeps its ticket, so only a conditional edit is sure to miss the new row.
    meant = rows.read(slots, [])[1]
    modify(rows, slots, [], change)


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
    tickets, order = torch.sort(rows.store.laps(generations) * rows.layout.schema.capacity + slots)
    positions = positions[order]
    if not tensors:
        return positions
    ordered = {
        column: as_bits(tensor)[positions].contiguous() for column, tensor in tensors.items()
    }
    return positions[rows.edit(tickets, ordered, since) :]
