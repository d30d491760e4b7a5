"""The private names of torch, tensordict and TorchRL that this package imports.

Private members that it overrides or takes over are in the code for their class: the subclasses,
adoption.py, samplers/stock.py and tails.py. Layers that import no TorchRL keep their own few.
"""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from tensordict import TensorDict
from tensordict._utils_key_json import _encode_key_for_filesystem as file_name_of
from tensordict.nn.utils import _set_dispatch_td_nn_modules as dispatch_to_tensordict
from torch.utils._pytree import SUPPORTED_NODES as PYTREE_NODES
from torch.utils._pytree import tree_map
from torchrl._utils import accept_remote_rref_invocation
from torchrl.data.replay_buffers.replay_buffers.base import ConditionalUpdateResult
from torchrl.data.replay_buffers.storages.utils import _collate_id as collate_nothing
from torchrl.data.replay_buffers.utils import pin_memory_output

__all__ = [
    "CPU",
    "DLPACK_EXCHANGE",
    "ENTRIES",
    "MEMMAP_TYPE",
    "PYTREE_NODES",
    "ConditionalUpdateResult",
    "accept_remote_rref_invocation",
    "collate_nothing",
    "dispatch_to_tensordict",
    "empty_strided",
    "entries",
    "file_name_of",
    "has_steps",
    "like",
    "new_tensorclass",
    "new_tensordict",
    "pin_memory_output",
    "reinterpret",
    "set_in_new",
    "tensorclass_parts",
    "tree_map",
    "try_set_per_row",
    "use_counter",
]

MEMMAP_TYPE = {"_type": str(TensorDict)}
CPU = torch.device("cpu")
DLPACK_EXCHANGE = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
# What compiled models use, in half the time of the public calls: a new CPU tensor; and a tensor on
# another's storage that is no view of it.
empty_strided: Callable[..., torch.Tensor] = vars(torch._C._dynamo.guards)["_empty_strided_cpu"]
reinterpret: Callable[..., torch.Tensor] = vars(torch._C._dynamo.guards)["_reinterpret_tensor"]


def new_tensordict(values: dict[str, Any], batch_size: torch.Size, names: Any = None) -> Any:
    """Skips the checks of shape and device, which the schema has made needless."""
    tensordict = object.__new__(TensorDict)  # as TensorDict._new_unsafe does, in a third the time
    tensordict.__dict__ = {
        "_device": CPU,
        "_tensordict": values,
        "_batch_size": batch_size,
        "_td_dim_names": names,
    }
    return tensordict


def like(model: Any, values: dict[str, Any], device: torch.device | None) -> Any:
    """An unlocked TensorDict with the shape and names of `model`, and by default its device."""
    tensordict = new_tensordict(values, model._batch_size, model._td_dim_names)
    tensordict._device = device or model._device
    return tensordict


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


def use_counter(storage: Any) -> Callable[[], int]:
    """Counts the tensors on a storage, which the caller keeps alive."""
    return partial(torch._C._storage_Use_Count, storage._cdata)


def has_steps(compose: Any) -> bool:
    """`len(compose) > 0`, without nn.Module's slow attribute lookup."""
    return compose is not None and bool(compose._modules["transforms"]._modules)
