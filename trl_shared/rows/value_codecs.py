"""Adds tensors and TensorDicts to what a non-tensor value may hold."""

from typing import Any

import torch
from tensordict import LazyStackedTensorDict, NonTensorStack, TensorDictBase, is_tensorclass
from tensordict.utils import is_non_tensor
from torch import Tensor

from trl_shared.layout.classes import find_class, remember_class
from trl_shared.layout.keys import Key
from trl_shared.layout.values import casts
from trl_shared.layout.values.non_tensor import ValueCodec
from trl_shared.rows.dense import as_bits, dense
from trl_shared.rows.tensordict_private import (
    PYTREE_NODES,
    new_non_tensor,
    new_stack,
    new_tensorclass,
    new_tensordict,
    tensorclass_parts,
)


def container_class(name: str) -> Any:
    """A reader need not have imported the containers that TorchRL's generators write."""
    if name.startswith("torchrl.modules.llm."):
        import torchrl.modules.llm  # noqa: F401
    return find_class(name, reversed(PYTREE_NODES))


class TensorCodec(ValueCodec):
    """A TensorDict comes back as a dict."""

    def _tagged(self, value: Any, key: Key, depth: int) -> Any:
        if isinstance(value, Tensor):
            tensor = as_bits(dense(value, key))
            bits = super()._tagged(tensor.numpy().reshape(-1), key, depth)
            return {"tensor": [casts.name_of(value.dtype), tensor.shape, bits]}
        if is_non_tensor(value):
            value = value.tolist()
        elif isinstance(value, TensorDictBase) or is_tensorclass(value):
            value = dict(value.items())
        return super()._tagged(value, key, depth)

    def _untagged(self, tag: str, contents: Any) -> Any:
        if tag != "tensor":
            return super()._untagged(tag, contents)
        dtype, shape, bits = contents
        if not isinstance(dtype := vars(torch)[dtype], torch.dtype):
            raise TypeError(dtype)
        return torch.from_numpy(bits).view(dtype=dtype).reshape(shape)


class ContainerCodec(TensorCodec):
    """A TensorDict comes back as it was, with its class and the members of its lazy stacks."""

    def _tagged(self, value: Any, key: Key, depth: int) -> Any:
        def inner(part: Any) -> Any:
            return self._tagged(part, key, depth - 1)

        if depth and isinstance(value, LazyStackedTensorDict):
            members = list(map(inner, value.tensordicts))
            return {"stack": [members, value.stack_dim, is_non_tensor(value), value.batch_size]}
        if depth and isinstance(value, TensorDictBase):
            items = [[name, inner(part)] for name, part in value.items()]
            return {"tensordict": [items, value.batch_size]}
        if not (depth and is_tensorclass(value)):
            return super()._tagged(value, key, depth)
        if is_non_tensor(value):
            return {"data": [inner(value.data), value.batch_size]}
        return {"class": [remember_class(type(value)), *map(inner, tensorclass_parts(value))]}

    def _untagged(self, tag: str, contents: Any) -> Any:
        if tag == "stack":
            members, dim, is_text, shape = contents
            if not members:
                return new_tensordict({}, torch.Size(shape))
            return new_stack(members, dim, NonTensorStack if is_text else LazyStackedTensorDict)
        if tag == "tensordict":
            return new_tensordict(dict(contents[0]), torch.Size(contents[1]))
        if tag == "data":
            return new_non_tensor(contents[0], torch.Size(contents[1]))
        if tag == "class":
            name, tensordict, others = contents
            return new_tensorclass(container_class(name), tensordict, others)
        return super()._untagged(tag, contents)
