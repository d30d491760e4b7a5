"""Reads the compact form of TorchRL's Flat, Nested and H5 checkpointers.

That form has no "next". Each column holds one lane after another, with the oldest step first. A
column that was under "next" too has one more value after each episode, and after a lane's newest
step. Rewards and done flags are those of "next".

TorchRL's own hooks expand all the rows at once, and need a storage to expand them into if there
are more than two dimensions. This expands only the rows that are asked for.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from trl_shared.checkpoint.memmap_folder import dtype_named, map_tensor, read_json
from trl_shared.checkpoint.stock.hints import Hints
from trl_shared.checkpoint.stock.stored import Stored, gather
from trl_shared.layout.keys import Key, describe
from trl_shared.rows.tensordict_private import file_name_of

SHAPE = "_storage_shape"
_DONE_NAMES = "done", "terminated", "truncated"


class Compact(Stored):
    def __init__(
        self, columns: dict[Key, Tensor], notes: dict[str, Any], length: int, hints: Hints
    ) -> None:
        """`notes` are the values that are no columns. Users may rename all but the shape."""
        by_type = {type(value): value for value in notes.values()}
        shift, is_full, shape = by_type[int], by_type[bool], notes[SHAPE]
        self.shape = (shape,) if isinstance(shape, int) else tuple(shape)
        self.length, self.cursor = length, shift % self.shape[0]
        self.rows = self.shape[0] if is_full else shift
        self._columns, self._hints = columns, hints
        self._oldest = self.cursor if is_full else 0
        self._ends = self._find_ends(self.rows - 1)

    def _find_ends(self, newest: int) -> Tensor:
        """The steps that have an extra value after them. A hook may have used any flag for that."""
        steps = math.prod(self.shape)
        sizes = {len(column) for column in self._columns.values()} - {steps}
        for key in sorted(self._columns, key=lambda key: key != ("done",)):
            if (column := self._columns[key]).dtype is torch.bool and column.numel() == steps:
                flags = column.reshape(-1, self.shape[0]).clone()
                flags[:, newest] = True
                ends = flags.view(-1).nonzero()[:, 0]
                if sizes <= {steps + len(ends)}:
                    return ends
        raise ValueError("its done flags do not match the lengths of its columns")

    def take(self, slots: Tensor) -> Any:
        capacity, *lanes = self.shape
        starts = capacity * torch.arange(math.prod(lanes), device="cpu")
        steps = ((slots[:, None] - self._oldest) % capacity + starts).view(len(slots), *lanes)
        spaced = steps + torch.searchsorted(self._ends, steps)
        rows = TensorDict(batch_size=steps.shape)
        for key, column in self._columns.items():
            if len(column) != math.prod(self.shape):
                rows[key], rows[("next", *key)] = gather(column, spaced), gather(column, spaced + 1)
                continue
            values, (at_root, in_next) = gather(column, steps), _places(key, column, self._hints)
            if in_next:
                rows[("next", *key)] = values
            if at_root:
                rows[key] = torch.zeros_like(values) if in_next else values
        return rows


def _places(key: Key, column: Tensor, hints: Hints) -> tuple[bool, bool]:
    """Whether a column with one value for each step belongs at the root, and under "next"."""
    is_done = key[-1] in _DONE_NAMES if hints.done_keys is None else key in hints.done_keys
    is_reward = key[-1] == "reward" if hints.reward_keys is None else key in hints.reward_keys
    at_root, in_next = key in hints.keys, ("next", *key) in hints.keys
    if at_root != in_next:
        return at_root, in_next
    # The root gets zeros, which would be wrong for an observation that was saved with no "next".
    if is_done or (at_root and (is_reward or column.dtype is torch.bool)):
        return True, True
    return not is_reward, is_reward


def open_compact(folder: Path, length: int, hints: Hints) -> Compact:
    notes = {
        name: read_json(folder / file_name_of(name) / "meta.json")["data"]
        for name, entry in _entries(folder)
        if entry.get("type") == "NonTensorData"
    }
    return Compact(dict(_columns(folder)), notes, length, hints)


def _columns(folder: Path, parent: Key = ()) -> Iterator[tuple[Key, Tensor]]:
    for name, entry in _entries(folder):
        key, stem = (*parent, name), file_name_of(name)
        if entry.get("type") == "TensorDict":
            yield from _columns(folder / stem, key)
        elif "type" not in entry:
            shape = entry["shape"]
            if entry.get("is_nested"):  # the same bytes, with each episode's shape in a second file
                shapes = map_tensor(folder / f"{stem}.shape.memmap", torch.int64, shape)
                if (shapes[:, 1:] != shapes[0, 1:]).any():
                    raise ValueError(f"the episodes of {describe(key)} differ in shape")
                shape = [int(shapes[:, 0].sum()), *shapes[0, 1:].tolist()]
            yield key, map_tensor(folder / f"{stem}.memmap", dtype_named(entry["dtype"]), shape)


def _entries(folder: Path) -> list[tuple[str, dict[str, Any]]]:
    record = read_json(folder / "meta.json")
    return [(name, entry) for name, entry in record.items() if isinstance(entry, dict)]
