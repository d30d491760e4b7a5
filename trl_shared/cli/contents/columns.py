"""Sums up one column's values, a chunk of rows at a time."""

from typing import Any

import numpy as np

from trl_shared.cli.contents.numbers import Tally, as_numbers
from trl_shared.cli.contents.source import Rows
from trl_shared.layout.keys import Key
from trl_shared.ring.description import describe
from trl_shared.ring.schema import RAGGED, TEXT, VARYING, Column


class ColumnSummary:
    def __init__(self, key: Key, number: int, column: Column) -> None:
        self._key, self._number, self._column = key, number, column
        self._values, self._lengths = Tally(), Tally()

    def add(self, rows: Rows) -> None:
        column, data = self._column, rows.columns[self._number]
        if column.codec == TEXT:  # a value's first byte tells its kind
            self._lengths.add((data.view(np.int64).reshape(-1, 2)[:, 1] - 1).clip(0))
            return
        if column.codec == RAGGED:  # a value has the extent of its shape, then that of its data
            extents = data.view(np.int64).reshape(-1, 4)[:, 2:]
            self._lengths.add(extents[:, 1] // column.itemsize)
            data = np.frombuffer(b"".join(rows.blobs.values_of(extents)), np.uint8)
        if (values := as_numbers(data, column.dtype)) is not None:
            self._values.add(values)

    def result(self) -> dict[str, Any]:
        """A "length" is in bytes for text, and in elements for ragged arrays."""
        found = describe(self._key, self._column) | self._values.result()
        if self._column.codec in VARYING:
            lengths = self._lengths.result()
            found["length"] = {name: lengths[name] for name in ("min", "max", "mean")}
        return found
