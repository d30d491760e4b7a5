"""A `SharedDataset` as the storage of a stock buffer, so that it can be a member of an ensemble."""

from typing import Any, NoReturn

import torch
from tensordict import is_tensor_collection
from torchrl.data import ImmutableDatasetWriter, ReplayBuffer, TensorDictReplayBuffer, TensorStorage

from trl_shared.dataset.dataset import SharedDataset
from trl_shared.tensors.torch_private import CPU


class DatasetStorage(TensorStorage):
    """It is a `TensorStorage` so that its batches are not collated again."""

    device, ndim, initialized = CPU, 1, True
    _compilable = False

    def __init__(self, dataset: SharedDataset) -> None:
        self._dataset = dataset
        self.max_size, self.checkpointer = len(dataset), None
        self._attached_entities_list: list[Any] = []

    def __len__(self) -> int:
        return self.max_size

    _len = _len_along_dim0 = property(__len__)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([self.max_size])

    _total_shape = shape

    def get(self, index: Any) -> Any:
        return self._dataset[index]

    def set(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a SharedDataset is read-only; create another from the changed rows")

    _empty = set

    def _share_memory_(self) -> None:
        pass

    def _fork_safe(self) -> bool:
        return True

    def state_dict(self, *_: Any) -> dict[str, Any]:
        """The rows never change, so a checkpoint needs none of them."""
        return {}

    load_state_dict = dumps = loads = state_dict

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rng": None, "_attached_entities_list": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __repr__(self) -> str:
        return repr(self._dataset)


def as_member(member: Any) -> Any:
    if not isinstance(member, SharedDataset):
        return member
    cls = TensorDictReplayBuffer if is_tensor_collection(member[:0]) else ReplayBuffer
    return cls(storage=DatasetStorage(member), writer=ImmutableDatasetWriter())
