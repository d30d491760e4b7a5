"""The private names of torch, tensordict and TorchRL that this package imports or reaches into.

The private methods that it overrides are in the subclasses themselves.
"""

from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn.utils import _set_dispatch_td_nn_modules as dispatch_to_tensordict
from torch.utils._pytree import SUPPORTED_NODES as PYTREE_NODES
from torch.utils._pytree import tree_map
from torchrl._utils import accept_remote_rref_invocation
from torchrl.data.replay_buffers.replay_buffers.base import ConditionalUpdateResult
from torchrl.data.replay_buffers.utils import pin_memory_output

__all__ = [
    "CPU",
    "PYTREE_NODES",
    "TORCH_LIBRARY",
    "ConditionalUpdateResult",
    "accept_remote_rref_invocation",
    "dispatch_to_tensordict",
    "entries",
    "has_steps",
    "new_tensorclass",
    "new_tensordict",
    "pin_memory_output",
    "tensorclass_parts",
    "tree_map",
]

CPU = torch.device("cpu")
TORCH_LIBRARY: str = torch._C.__file__


def new_tensordict(values: dict[str, Any], batch_size: torch.Size, names: Any = None) -> Any:
    """Skips the checks of shape and device, which the schema has made needless."""
    return TensorDict._new_unsafe(values, batch_size, CPU, names, nested=False)


def entries(tensordict: Any) -> dict[str, Any]:
    """The dict inside a plain TensorDict."""
    values: dict[str, Any] = tensordict._tensordict
    return values


def new_tensorclass(cls: Any, tensordict: Any) -> Any:
    return cls._from_tensordict(tensordict)


def tensorclass_parts(data: Any) -> tuple[Any, dict[str, Any]]:
    """Its TensorDict, and the fields that it keeps outside of that."""
    return data._tensordict, data._non_tensordict


def has_steps(compose: Any) -> bool:
    """`len(compose) > 0`, without nn.Module's slow attribute lookup."""
    return compose is not None and bool(compose._modules["transforms"]._modules)
