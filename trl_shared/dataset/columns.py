"""From the data that users give a dataset, to the columns that it stores."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import is_tensor_collection
from torch import Tensor

from trl_shared.checkpoint.as_data import EncodedRows, data_in
from trl_shared.dataset.files import DatasetColumns
from trl_shared.layout.codecs import with_codecs
from trl_shared.layout.layout import BatchForm
from trl_shared.ring.blobs import Blobs
from trl_shared.ring.packed import Bytes
from trl_shared.ring.schema import Schema, Settings
from trl_shared.ring.value_log import ValueLog
from trl_shared.rows.layout import TensorLayout

_STEP_BYTES = 16 << 20  # encoded or compared at a time
_PLAIN = Settings(1)


def as_columns(data: Any, settings: Settings = _PLAIN) -> DatasetColumns:
    """On the data's own memory, where that is laid out as needed."""
    form = BatchForm(tensordicts=True)
    if isinstance(data, str | os.PathLike):
        data = data_in(Path(data), lambda s: settings == _PLAIN or with_codecs(s, settings) == s)
        if isinstance(data, EncodedRows):
            return DatasetColumns(*data)
        form = BatchForm(tensordicts=_fits_a_tensordict(data))
    if isinstance(data, list) and not data:
        raise _no_rows()
    layout = TensorLayout.infer(data, settings, form)
    tensors, count = layout.columns_of(data, form)
    if not count:
        raise _no_rows()
    blobs = Blobs()  # holds the text until the end of this call
    columns = [_bytes_of(tensor, count) for tensor in layout.encode(tensors, blobs)]
    return _encoded(replace(layout.schema, capacity=count), columns)


def _encoded(schema: Schema, columns: list[Bytes]) -> DatasetColumns:
    values, step = bytearray(), _STEP_BYTES // schema.raw_width + 1
    log = ValueLog(lambda data: values.extend(data.data), lambda at, n: bytes(values[at : at + n]))
    shapes = {c: (schema.capacity, schema.file_widths[c]) for c in schema.coded}
    extents = {column: np.zeros(shape, np.uint8) for column, shape in shapes.items()}
    for start in range(0, schema.capacity * bool(schema.coded), step):
        count = min(step, schema.capacity - start)
        addresses = [column[start:].ctypes.data for column in columns]
        for column, found in log.add(schema, addresses, count).items():
            extents[column][start : start + count] = found.view(np.uint8).reshape(count, -1)
    columns = [extents.get(number, column) for number, column in enumerate(columns)]
    return DatasetColumns(schema, columns, np.frombuffer(values, np.uint8))


def _fits_a_tensordict(data: Any) -> bool:
    """A buffer's dicts may hold tuples too, and have numbers as keys."""
    if isinstance(data, dict):
        return all(type(key) is str and _fits_a_tensordict(value) for key, value in data.items())
    return isinstance(data, Tensor | np.ndarray) or is_tensor_collection(data)


def _no_rows() -> ValueError:
    return ValueError("a dataset needs at least one row, and this data has none")


def _bytes_of(tensor: Tensor, rows: int) -> Bytes:
    flat = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
    return flat.reshape(rows, flat.size // rows)


def are_equal(one: DatasetColumns, other: DatasetColumns) -> bool:
    if one.schema != other.schema or one.values.size != other.values.size:
        return False
    pairs = zip([*one.columns, one.values], [*other.columns, other.values], strict=True)
    return all(
        np.array_equal(ours[start : start + _STEP_BYTES], theirs[start : start + _STEP_BYTES])
        for ours, theirs in ((a.reshape(-1), b.reshape(-1)) for a, b in pairs)
        for start in range(0, ours.size, _STEP_BYTES)
    )
