"""Checks the usual batch, a TensorDict or dict laid out as it is stored, in one native call.

A fast path only ever says yes or "not sure"; slower code converts the rest and explains errors.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from trl_shared._native import core
from trl_shared.layout import tree
from trl_shared.layout.leaves import Text
from trl_shared.rows.tensordict_private import ENTRIES, entries
from trl_shared.tensors.torch_private import DLPACK_EXCHANGE

Match = tuple[list[Any], list[int], int]  # tensors, their addresses, and rows
# Takes the data, whether it is batched, and a key that it may have besides the columns'.
FastMatch = Callable[[Any, bool, str | None], Match | None]

# By a Python scalar's type and its column's dtype: NumPy's dtype, and the largest that is safe.
_SCALARS: dict[tuple[type, torch.dtype], tuple[type, float]] = {
    (bool, torch.bool): (np.bool_, 1),
    (int, torch.int64): (np.int64, 2**63 - 1),
    (int, torch.float32): (np.float32, 2**24),
    (float, torch.float32): (np.float32, torch.finfo(torch.float32).max),
    (float, torch.float64): (np.float64, torch.finfo(torch.float64).max),
}


def _from_plain(value: Any, dtype: torch.dtype) -> Tensor | None:
    """An array, or a scalar that `dtype` surely holds."""
    if (kind := type(value)) is np.ndarray:
        return torch.from_numpy(value) if value.flags.writeable else None  # torch would warn
    if scalar := _SCALARS.get((kind, dtype)):
        stored, largest = scalar
        return torch.from_numpy(np.array(value, stored)) if abs(value) <= largest else None
    return torch.from_numpy(np.array(value)) if isinstance(value, np.number | np.bool_) else None


_KINDS = DLPACK_EXCHANGE, Tensor, TensorDict, ENTRIES, _from_plain

# What `Core.draw` needs of Python to fill a batch template.
DRAW_TOOLS = Tensor.data_ptr, Tensor.random_, object.__new__, ENTRIES


def fast_match(
    root: tree.Node, dtypes: list[torch.dtype], shapes: list[tuple[int, ...]]
) -> FastMatch:
    if root.is_ragged or any(isinstance(node, tree.Ordered | Text) for node in tree.nodes(root)):
        return lambda *_: None

    def plan(node: Any) -> Any:
        if isinstance(node, tree.Keyed):
            return {key: plan(child) for key, child in node.children.items()}
        dtype = dtypes[node.column]
        # Such a view's memory does not hold its values.
        vetoes = (Tensor.is_neg, Tensor.is_conj) if dtype.is_complex else (Tensor.is_neg,)
        return node.column, dtype, shapes[node.column], *vetoes

    return partial(core.match_batch, _KINDS, plan(root), len(dtypes))


# By the dimensions of the index and of the errors, each of which may end in a 1.
_UPDATES = {
    (1 + len(index), 1 + len(errors)): {
        0: (0, torch.int64, index, Tensor.is_neg),
        1: (1, torch.int64, (), Tensor.is_neg),
        2: (2, torch.float32, errors, Tensor.is_neg),
    }
    for index in ((), (1,))
    for errors in ((), (1,))
}


def match_priority_update(data: Any, key: Any) -> Match | None:
    """The index, the generations and the errors of a flat sample."""
    if type(data) is not TensorDict or type(key) is not str or len(data.batch_size) != 1:
        return None
    get = entries(data).get
    index, errors = get("index"), get(key)
    is_padded = type(inner := get("collector")) is TensorDict and "mask" in entries(inner)
    if type(index) is not Tensor or type(errors) is not Tensor or is_padded:
        return None
    plan = _UPDATES.get((index.ndim, errors.ndim))
    values = {0: index, 1: get("index_generation"), 2: errors}
    return core.match_batch(_KINDS, plan, 3, values, True, None) if plan else None
