"""The usual sample, plain TensorDicts of uniform rows, as a model that one native call fills."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from trl_shared.replay import _compat, tree
from trl_shared.replay.allocation import recipe
from trl_shared.replay.layout import LABELS, Layout

TOOLS = Tensor.data_ptr, Tensor.random_, object.__new__, _compat.ENTRIES


def model_of(layout: Layout, count: int) -> Any:
    """For `Core.draw`. None if the rows need more work than copying."""
    if layout.lanes or layout.batch_shape or layout.schema.coded or not layout.is_tensordict:
        return None
    if not all(map(_needs_only_copying, tree.nodes(layout.root))):
        return None
    leaves: Any = list(enumerate(layout.makers((count,))))
    model = layout.root.build(leaves, torch.Size([count]))
    for column, label in enumerate(LABELS, len(leaves) + 1):
        _compat.entries(model)[label] = (
            column,
            partial(_compat.empty_strided, *recipe((count,), torch.int64)),
        )
    return model


def _needs_only_copying(node: tree.Node) -> bool:
    if isinstance(node, tree.Keyed):
        return node.kind in ("tensordict", "dict") and not (node.class_name or node.names)
    return type(node) is tree.Leaf
