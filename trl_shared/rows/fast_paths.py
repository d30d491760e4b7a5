"""What the extension needs for a learner's usual calls, each of which it then makes at once."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from trl_shared._native import core
from trl_shared.layout.matching import Match, leaf_plan
from trl_shared.rows.backend import TORCH
from trl_shared.rows.tensordict_private import ENTRIES, entries

# What `Core.draw` needs of Python to fill a batch template.
DRAW_TOOLS = Tensor.data_ptr, Tensor.random_, object.__new__, ENTRIES

_UPDATE = {
    number: leaf_plan(TORCH, number, dtype, ())
    for number, dtype in enumerate([torch.int64, torch.int64, torch.float32])
}


def match_priority_update(data: Any, key: Any) -> Match | None:
    """The index, the generations and the errors of a flat sample."""
    if type(data) is not TensorDict or type(key) is not str or len(data.batch_size) != 1:
        return None
    get = entries(data).get
    index, errors = get("index"), get(key)
    is_padded = type(inner := get("collector")) is TensorDict and "mask" in entries(inner)
    if getattr(index, "dtype", None) is not torch.int64 or type(errors) is not Tensor or is_padded:
        return None
    values = {0: index, 1: get("index_generation"), 2: errors}
    return core.match_batch(TORCH.match_kinds, [_UPDATE], 3, values, True, None)
