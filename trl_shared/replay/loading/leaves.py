"""Reaches the plain tensors of a batch, whatever a transform or a collation has made of it."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, is_tensorclass
from tensordict.utils import is_non_tensor
from torch import Tensor

from trl_shared.rows.tensordict_private import entries, like, new_tensorclass, tensorclass_parts


def is_plain(value: Any) -> bool:
    """Whether its dtype, its shape and its bytes are all there is to it."""
    return (
        type(value) is Tensor
        and value.is_cpu
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_conj() or value.is_neg())
        and not (value.is_nested or value.is_quantized)
    )


def mapped(data: Any, change: Callable[[Any], Any], device: torch.device | None = None) -> Any:
    """A copy of plain TensorDicts and tensorclasses, with each leaf changed.

    They are said to be on `device`, if that is given. Any other container counts as a leaf.
    """
    if type(data) is TensorDict:
        values = {key: mapped(value, change, device) for key, value in entries(data).items()}
        return like(data, values, device)
    if type(data) is not Tensor and is_tensorclass(data) and not is_non_tensor(data):
        tensordict, others = tensorclass_parts(data)
        if type(tensordict) is TensorDict:
            return new_tensorclass(type(data), mapped(tensordict, change, device), others)
    return change(data)
