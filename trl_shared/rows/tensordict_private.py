"""The private names of tensordict that this package uses, and those of torch's pytree, which
tensordict relies on too."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, NonTensorData, TensorDict
from tensordict._utils_key_json import _encode_key_for_filesystem as file_name_of
from torch.utils._pytree import SUPPORTED_NODES as PYTREE_NODES
from torch.utils._pytree import tree_map

from trl_shared.tensors.torch_private import CPU

__all__ = ["PYTREE_NODES", "file_name_of", "tree_map"]

MEMMAP_TYPE = {"_type": str(TensorDict)}


def new_tensordict(
    values: dict[str, Any], batch_size: torch.Size, names: Any = None, device: Any = CPU
) -> Any:
    """Skips the checks of shape and device, which the schema has made needless."""
    tensordict = object.__new__(TensorDict)  # as TensorDict._new_unsafe does, in a third the time
    tensordict.__dict__ = {
        "_device": device,
        "_tensordict": values,
        "_batch_size": batch_size,
        "_td_dim_names": names,
    }
    return tensordict


def new_stack(members: list[Any], dim: int, cls: Any = LazyStackedTensorDict) -> Any:
    return cls._new_lazy_unsafe(*members, stack_dim=dim)


def new_non_tensor(data: Any, batch_size: torch.Size) -> Any:
    """Its constructor takes ten times as long."""
    value = object.__new__(NonTensorData)
    vars(value).update(
        _tensordict=new_tensordict({}, batch_size),
        _non_tensordict={"data": data, "_metadata": None, "_is_non_tensor": True},
        _is_initialized=True,
    )
    return value


def like(model: Any, values: dict[str, Any], device: torch.device | None) -> Any:
    """An unlocked TensorDict with the shape and names of `model`, and by default its device."""
    return new_tensordict(values, model._batch_size, model._td_dim_names, device or model._device)


def try_set_per_row(data: Any, key: str, value: torch.Tensor) -> bool:
    """`data.set(key, value)`, if `data` is so plain that its checks can be skipped."""
    if (
        type(data) is TensorDict
        and not data._is_locked
        and data._device in (None, CPU)
        and value.shape == data._batch_size
    ):
        data._tensordict[key] = value
        return True
    return False


def set_in_new(data: Any, key: Any, value: torch.Tensor) -> None:
    """`data.set(key, value)`, for what `new_tensordict` has just made and a value that fits it."""
    if type(key) is str:
        data._tensordict[key] = value
    elif len(key) == 2 and type(inner := data._tensordict.get(key[0])) is TensorDict:
        inner._tensordict[key[1]] = value
    else:
        data.set(key, value)


# The dict inside a plain TensorDict.
ENTRIES = "_tensordict"
entries: Callable[[Any], dict[str, Any]] = attrgetter(ENTRIES)


def new_tensorclass(cls: Any, tensordict: Any, others: dict[str, Any] | None = None) -> Any:
    return cls._from_tensordict(tensordict, others and dict(others))


def tensorclass_parts(data: Any) -> tuple[Any, dict[str, Any]]:
    """Its TensorDict, and the fields that it keeps outside of that."""
    return data._tensordict, data._non_tensordict
