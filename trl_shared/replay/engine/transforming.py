"""Runs a buffer's transforms on the rows that go in, and on those that come out."""

import functools
import operator
from typing import Any

import torch
from tensordict import is_tensor_collection
from torch import Tensor

from trl_shared.layout.keys import Key, as_key
from trl_shared.replay.compat.torchrl_private import (
    collate_nothing,
    dispatch_to_tensordict,
    has_steps,
)
from trl_shared.replay.transforms import step_boundaries
from trl_shared.ring.errors import DeadSlot
from trl_shared.rows import indexing
from trl_shared.tensors.threads import on_one_thread, on_safe_threads


def inverse(buffer: Any, data: Any) -> Any:
    with dispatch_to_tensordict(is_tensor_collection(data)):
        return on_safe_threads(buffer._transform.inv, data)


def forward_sample(buffer: Any, data: Any, info: dict[Any, Any], breaks: Tensor | None) -> Any:
    if breaks is None and _reads_neighbours(buffer):
        places = indexing.places(buffer._storage._rows, info["index"], info["index_generation"])
        breaks = _breaks(buffer, places)
    return _forward(buffer, data, breaks)


def get(buffer: Any, index: Any) -> Any:
    """`buffer[index]`."""
    rows, time_dim, is_transformed = (
        buffer._storage._rows,
        buffer._dim_extend,
        has_steps(buffer._transform),
    )
    is_partial = bool(as_key(index)) or (isinstance(index, tuple) and len(index) != 1)
    if is_partial and is_transformed:
        return buffer[:][index]  # a transform may add the key, or need the other dimensions
    if is_transformed and time_dim == buffer._storage.ndim - 1 and _reads_neighbours(buffer):
        data, places = indexing.get_with_places(rows, index, time_dim)
    else:
        data, places = indexing.get(rows, index, time_dim), None
    data = buffer._storage._on_device(data)
    if not is_partial and not isinstance(indexing.as_index(index)[0], int):
        data = buffer._collate_fn(data)
    return _forward(buffer, data, _breaks(buffer, places)) if is_transformed else data


def get_at(buffer: Any, key: Key, index: Any) -> Any:
    """`buffer[index][key]`."""
    is_as_stored = buffer._collate_fn is collate_nothing and not has_steps(buffer._transform)
    parts = indexing.as_index(index)
    if is_as_stored and indexing.is_whole_rows(parts, buffer._dim_extend):
        return buffer._storage._on_device(indexing.get_key(buffer._storage._rows, key, parts[0]))
    return functools.reduce(operator.getitem, key, buffer[index])


def _reads_neighbours(buffer: Any) -> bool:
    """Rows with batch dimensions of their own are each other's neighbours in no transform."""
    return (
        step_boundaries.are_read_by(buffer._transform)
        and not buffer._storage._rows.layout.batch_shape
    )


def _breaks(buffer: Any, places: Tensor | None) -> Tensor | None:
    if places is None or not places.ndim:
        return None
    try:
        return on_one_thread(lambda: step_boundaries.breaks_between(buffer._storage._rows, places))
    except DeadSlot:  # emptied since
        return torch.ones_like(places, dtype=torch.bool)


def _forward(buffer: Any, data: Any, breaks: Tensor | None) -> Any:
    with dispatch_to_tensordict(is_tensor_collection(data)):
        if breaks is None:
            return on_safe_threads(buffer._transform, data)
        return on_safe_threads(step_boundaries.forward, buffer._transform, data, breaks)
