"""The private names of TorchRL that the adapter imports.

The private methods that it overrides are in its subclasses. A test checks that TorchRL has each.
"""

from typing import Any

from tensordict.nn.utils import _set_dispatch_td_nn_modules as dispatch_to_tensordict
from torchrl._utils import accept_remote_rref_invocation
from torchrl.data.replay_buffers.dataloader import StorageDataset
from torchrl.data.replay_buffers.query import _query_source as query_source
from torchrl.data.replay_buffers.replay_buffers.base import ConditionalUpdateResult
from torchrl.data.replay_buffers.storages.utils import _collate_id as collate_nothing
from torchrl.data.replay_buffers.utils import pin_memory_output

__all__ = [
    "REPLAY_SERVICE",
    "ConditionalUpdateResult",
    "StorageDataset",
    "accept_remote_rref_invocation",
    "collate_nothing",
    "dispatch_to_tensordict",
    "has_steps",
    "pin_memory_output",
    "query_source",
]

# A buffer has this attribute while TorchRL's replay service runs on it. That service takes the keys
# of its first batch, as they are after the write, for those of all; so its batches get no label.
REPLAY_SERVICE = "_distributed_service"


def has_steps(compose: Any) -> bool:
    """`len(compose) > 0`, without nn.Module's slow attribute lookup."""
    return compose is not None and bool(compose._modules["transforms"]._modules)
