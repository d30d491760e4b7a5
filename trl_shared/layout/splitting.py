"""Takes the data of one call apart into one value for each column."""

import warnings
from collections import deque
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from trl_shared.layout import tree
from trl_shared.layout.keys import Key, describe
from trl_shared.layout.leaves import ABSENT, Leaf, Text
from trl_shared.layout.tree import Node, Notes
from trl_shared.layout.values import sequences
from trl_shared.layout.values.backend import Stack
from trl_shared.layout.values.casts import too_few_dimensions


class BatchForm(NamedTuple):
    """How the data of one call holds its rows."""

    batched: bool = True  # False for one row with no dimension for it
    time_dim: int = 0  # the dimension that rows lie along
    labelled: bool = False
    tensordicts: bool = False  # whether dicts become TensorDicts even without labels

    def leading(self, ndim: int) -> int:
        """How many of the data's dimensions count rows and lanes."""
        return max(ndim, self.time_dim + 1) - (not self.batched)

    def is_list(self, data: Any) -> bool:
        return self.batched and isinstance(data, list | deque)

    def within_row(self, dimensions: Sequence[Any], key: Key, ndim: int) -> list[Any]:
        """From a value's dimensions, those of one row. They start with its lanes."""
        found = [*[None] * (not self.batched), *dimensions]
        if len(found) < (needed := max(ndim, self.time_dim + 1)):
            raise too_few_dimensions(len(dimensions), needed - (not self.batched), key)
        found[0], found[self.time_dim] = found[self.time_dim], found[0]
        return found[1:]


class Splitter:
    def __init__(self, root: Node, leaves: list[Leaf], warns: bool = True) -> None:
        self.root, self._leaves = root, leaves
        self._has_text = any(type(leaf) is Text for leaf in leaves)
        self._has_warned = not warns

    def split(
        self,
        data: Any,
        leading: int,
        is_list: bool = False,
        length: int | None = None,
        ignored: Container[Key] = (),
    ) -> tuple[list[Any], Notes]:
        """The values are unchecked. `length` is the size of the first leading dimension."""
        root, values, notes = self.root, [ABSENT] * len(self._leaves), Notes(ignored)
        if not is_list:
            root.split(data, values, notes)
            if leading and (self._has_text or tuple in map(type, values)):
                self._read_tuples(values, leading, length)
        elif leading == 1 and (columns := tree.transposed(root, list(data))) is not None:
            root.split(columns, values, notes)
            values = [
                v if v is ABSENT else leaf.stack(v)
                for leaf, v in zip(self._leaves, values, strict=True)
            ]
        else:
            self._split_rows(data, leading, values, notes)
        return values, notes

    def _split_rows(self, data: Any, leading: int, values: list[Any], notes: Notes) -> None:
        notes.stacks = (Stack(data, 0),)
        rows = [[ABSENT] * len(values) for _ in data]
        for row, item in zip(rows, data, strict=True):
            self.root.split(item, row, notes)
            if leading > 1:
                self._read_tuples(row, leading - 1, None)
        for leaf in self._leaves:
            parts = [row[leaf.column] for row in rows]
            is_whole = rows[0][leaf.column] is not ABSENT and leaf.column not in notes.gaps
            values[leaf.column] = leaf.stack(parts) if is_whole else leaf.stack_with_gaps(parts)

    def _read_tuples(self, values: list[Any], leading: int, length: int | None) -> None:
        """Turns each tuple or mapping of batches into one value with the rows first."""
        if length is None:
            length = sequences.batch_length(
                [v for value in values for v in sequences.values_in(value)]
            )
        for leaf, value in zip(self._leaves, values, strict=True):
            if length is None or value is ABSENT or leaf.is_ragged:
                continue
            if type(leaf) is Text:
                if isinstance(value, dict | tuple) and sequences.is_batch(value, length):
                    rows = sequences.rows_of(value, length)
                    values[leaf.column] = (
                        self._over_lanes(rows, values, leading) if not value else rows
                    )
            elif isinstance(value, tuple):
                values[leaf.column] = self._joined(leaf, value, leading, length)

    @staticmethod
    def _over_lanes(rows: list[Any], values: list[Any], leading: int) -> Any:
        """An empty mapping has no shape, so it takes that of the other values."""
        shapes = (shape[:leading] for value in values if (shape := sequences.shape_of(value)))
        return np.full(next(shapes, len(rows)), {}).tolist()

    def _joined(self, leaf: Leaf, value: Any, leading: int, length: int) -> Any:
        if not (isinstance(value, tuple) and sequences.are_batches(value, length)):
            return value
        if len(value) != length:
            return leaf.stack([self._joined(leaf, v, leading, length) for v in value], leading)
        if length > 1 and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{describe(leaf.key)} is a tuple of {length} items of length {length}, in a batch "
                f"of {length}, and each item is taken for a row. If it is a Tuple observation, "
                "pass np.stack(observation, 1); if it holds rows, pass a list",
                stacklevel=2,
            )
        return value
