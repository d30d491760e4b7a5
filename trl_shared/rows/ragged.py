"""Ragged columns as tensors."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_shared._native import core
from trl_shared.layout.keys import Key, describe
from trl_shared.layout.values.ragged import Gatherer, Ragged
from trl_shared.rows.backend import TORCH
from trl_shared.tensors.allocators import Shape, new_integers, new_tensor
from trl_shared.tensors.torch_private import CPU, Offsets


def as_lists(values: Ragged) -> Any:
    """A tensor for each place, in nested lists."""
    flat, offsets = (gatherer := Gatherer(TORCH, values)).packed()
    tensors = flat.split_with_sizes(np.diff(offsets.numpy()).tolist())
    if (rank := len(gatherer.largest)) > 1:
        tensors = map(Tensor.view, tensors, gatherer.shapes.view(-1, rank).tolist())
    return np.fromiter(tensors, object, len(offsets) - 1).reshape(values.shape).tolist()


def as_jagged(values: Ragged, key: Key, known: dict[bytes, Offsets]) -> Any:
    """Columns of equal lengths get the same `known` offsets, so that torch can combine them."""
    if not values.ndim:
        return as_lists(values)
    (dtype, usual), table = values.kind, values.extents()
    arrays = table.data_ptr(), values.shape[0], len(usual), dtype.itemsize, 0
    adopt = None if (reply := values.take_reply()) is None else partial(_adopted, reply)
    if values.ndim > 1 or not (
        found := core.ragged_concatenate(arrays, usual, new_tensor, dtype, Tensor.data_ptr, adopt)
    ):
        count = Gatherer(TORCH, values).differing.bit_count()  # which refuses a damaged value
        raise ValueError(
            f"a jagged tensor has one batch dimension and one that varies, but {describe(key)} has "
            f'{values.ndim} and {count or 1}; use ragged_as="padded" or "stack"'
        )
    tensor, words, dim, least, most = found
    if (offsets := known.get(words)) is None:
        core.view((own := new_integers(len(words) >> 3)).data_ptr(), len(words))[:] = words
        offsets = known[words] = Offsets(own)
    return offsets.jagged(tensor, 1 + dim, least, most)


def _adopted(reply: Any, address: int, size: int, shape: Shape, dtype: torch.dtype) -> Any:
    """It keeps the reply's memory from being used again."""
    offset, count = address - core.address_of(reply), size // dtype.itemsize
    if not 0 <= offset <= reply.size - size:  # it came from a shard in shared memory
        return None
    tensor = torch.frombuffer(reply, dtype=dtype, count=count, offset=offset)
    return tensor.view(shape) if shape[1:] else tensor


def lengths_of(values: Any) -> Any:
    """Of each transition's value in a column: its first size, or the number that it is.

    Integers are tokens in any shape, such as a tokenizer's `[1, length]`, so all of them count.
    """
    if isinstance(values, Ragged):
        if (shapes := Gatherer(TORCH, values).shapes.numpy()).ndim == values.ndim:
            return shapes
        return shapes[..., 0] if values.kind.dtype.is_floating_point else shapes.prod(-1)
    if values.ndim > 1 and (size := values.shape[1:].numel()) > 1:
        return np.full(len(values), values.shape[1] if values.is_floating_point() else size)
    return values.reshape(-1).to(CPU, torch.int64).numpy()


def reduced(values: Any, count: int, reduction: Any) -> Any:
    """One float64 for each of `count` transitions, by a NumPy ufunc; NaN if it has no element."""
    if isinstance(values, Ragged):
        flat, offsets = Gatherer(TORCH, values).packed()
        sizes = np.diff(offsets.numpy()).reshape(count, math.prod(values.shape[1:])).sum(1)
    else:
        flat, sizes = values.reshape(-1), np.full(count, values.numel() // max(1, count))
    found, has_any = np.full(count, np.nan), sizes > 0
    found[has_any] = reduction.reduceat(flat.double().numpy(), (sizes.cumsum() - sizes)[has_any])
    return found, sizes
