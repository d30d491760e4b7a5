"""Turns text and compressed columns into a heap's extents, and back. Calls need a blob scope."""

import errno
from collections.abc import Iterable
from typing import Any

import torch
from lz4 import block
from torch import Tensor

from trl_shared._native import core
from trl_shared.replay._compat import CPU
from trl_shared.replay.layout import Layout
from trl_shared.replay.texts import Texts
from trl_shared.replay.values import describe
from trl_shared.ring import blobs, packed
from trl_shared.ring.schema import LZ4, TEXT


def encoded(layout: Layout, columns: Iterable[int], tensors: Iterable[Any], rows: int) -> list[Any]:
    return [_encoded(layout, c, tensor, rows) for c, tensor in zip(columns, tensors, strict=True)]


def _encoded(layout: Layout, number: int, tensor: Any, rows: int) -> Any:
    column = layout.schema.columns[number]
    if column.codec == TEXT:
        values = tensor.flat()
    elif column.codec == LZ4:
        width = column.width // layout.lane_count
        steps = packed.rows_at(tensor.data_ptr(), rows * layout.lane_count, width)
        values = [block.compress(step, store_size=False) for step in steps]
    else:
        return tensor
    return torch.from_numpy(blobs.keep(values))


def decoded(layout: Layout, columns: Iterable[int] | None, tensors: list[Any]) -> list[Any]:
    """`tensors` are as `Layout.allocate` made them."""
    numbers = range(len(tensors)) if columns is None else columns
    return [_decoded(layout, c, tensor) for c, tensor in zip(numbers, tensors, strict=True)]


def _decoded(layout: Layout, number: int, extents: Tensor) -> Any:
    column = layout.schema.columns[number]
    if not column.codec:
        return extents
    values, lead = blobs.values_of(extents.numpy().reshape(-1, 2)), extents.shape[:-1]
    if column.codec == TEXT:
        return Texts.of(values, lead)
    shape, width = column.shape[len(layout.lanes) :], column.width // layout.lane_count
    tensor = torch.empty((*lead, *shape), dtype=layout.dtypes[number], device=CPU)
    memory = core.view(tensor.data_ptr(), tensor.nbytes)
    for step, value in enumerate(values):
        try:
            memory[step * width : (step + 1) * width] = block.decompress(value, width)
        except (block.LZ4BlockError, ValueError):
            what = describe(layout.leaves[number].key)
            message = f"a compressed value of {what} is damaged; load a checkpoint, or empty()"
            raise OSError(errno.EBADMSG, message) from None
    return tensor
