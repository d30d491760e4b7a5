"""The usual batch, a TensorDict or dict laid out just as it is stored, checked in one native call.

This only ever says yes or "not sure"; `Layout.columns_of` converts the rest and explains errors.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from trl_shared._native import core
from trl_shared.replay import _compat, tree

# Takes the data, whether it is batched, and a key that it may have besides the columns'.
Express = Callable[[Any, bool, str | None], tuple[list[Any], list[int], int] | None]


def _from_array(value: Any) -> Tensor | None:
    # torch warns of a read-only array.
    return torch.from_numpy(value) if type(value) is np.ndarray and value.flags.writeable else None


_KINDS = _compat.DLPACK_EXCHANGE, Tensor, TensorDict, _compat.ENTRIES, _from_array


def express(root: tree.Node, dtypes: list[torch.dtype], shapes: list[tuple[int, ...]]) -> Express:
    if any(isinstance(node, tree.Ordered) for node in tree.nodes(root)):
        return lambda *_: None

    def plan(node: Any) -> Any:
        if isinstance(node, tree.Keyed):
            return {key: plan(child) for key, child in node.children.items()}
        dtype = dtypes[node.column]
        # Such a view's memory does not hold its values.
        vetoes = (Tensor.is_neg, Tensor.is_conj) if dtype.is_complex else (Tensor.is_neg,)
        return node.column, dtype, shapes[node.column], *vetoes

    return partial(core.match_batch, _KINDS, plan(root), len(dtypes))
