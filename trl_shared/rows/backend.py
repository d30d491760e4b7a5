"""Adds tensors and TensorDicts to what a layout can take apart."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase, is_tensorclass
from tensordict.utils import is_non_tensor
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from trl_shared.layout.classes import remember_class
from trl_shared.layout.keys import Key, describe
from trl_shared.layout.values import casts
from trl_shared.layout.values.backend import Backend, Stack
from trl_shared.layout.values.fields import entries_of
from trl_shared.layout.values.non_tensor import ValueCodec
from trl_shared.rows.tensordict_private import PYTREE_NODES, entries, tensorclass_parts
from trl_shared.tensors.allocators import Shape, has_memory, new_tensor
from trl_shared.tensors.threads import on_one_thread
from trl_shared.tensors.torch_private import CPU

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


class _TensorValueCodec(ValueCodec):
    def _tagged(self, value: Any, key: Key, depth: int) -> Any:
        if isinstance(value, Tensor):
            tensor = as_bits(_dense(value, key))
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
        return torch.from_numpy(bits).view(dtype=TORCH.dtype_named(dtype)).reshape(shape)


class TorchBackend(Backend):
    values = _TensorValueCodec()

    # Arrays

    def dtype_named(self, name: str) -> Any:
        return dtype if isinstance(dtype := vars(torch).get(name), torch.dtype) else None

    def python_dtype(self, is_complex: bool) -> Any:
        return torch.tensor(1j if is_complex else 1.0, device=CPU).dtype

    def from_numpy(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Tensor:
        return new_tensor(shape, dtype)

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def as_array(self, value: Any, key: Key) -> Tensor:
        """A dense CPU tensor."""
        if isinstance(value, Tensor):
            return _dense(value, key)
        if isinstance(value, list | tuple) and isinstance(casts.first_item(value), Tensor):
            return self.stack(value, key)
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            # This reads bfloat16 and GPUs' memory. What it refuses, `__array__` may still give.
            with contextlib.suppress(BufferError, RuntimeError, TypeError, ValueError):
                return _dense(from_dlpack(value), key)
        return torch.from_numpy(casts.as_array(value, key))

    def stack(self, values: Sequence[Any], key: Key, dim: int = 0) -> Tensor:
        may_nest = any(issubclass(kind, Tensor | list | tuple) for kind in set(map(type, values)))
        if not (may_nest and any(isinstance(casts.first_item(v), Tensor) for v in values)):
            return (
                self.as_array(list(values), key).movedim(0, dim)
                if dim
                else self.as_array(list(values), key)
            )
        tensors = [self.as_array(value, key) for value in values]
        if len(shapes := {tuple(tensor.shape) for tensor in tensors}) > 1:
            raise casts.ragged(key, f"its shapes are {sorted(shapes)[:4]}")
        if len(dtypes := {tensor.dtype for tensor in tensors}) > 1:
            common = functools.reduce(torch.promote_types, dtypes)
            try:
                tensors = [self.conform(t, common, (*t.shape,), key, ()) for t in tensors]
            except ValueError:  # an integer that a narrow float would round, or make infinite
                widest = torch.promote_types(common, torch.float64)
                tensors = [self.conform(t, widest, (*t.shape,), key, ()) for t in tensors]
        bits = list(map(as_bits, tensors))
        return on_one_thread(lambda: torch.stack(bits, dim).view(tensors[0].dtype))

    def conform(self, array: Any, dtype: Any, shape: Shape, key: Key, row: Shape) -> Any:
        if array.dtype is dtype and array.shape == shape and array.is_contiguous():
            return array
        return on_one_thread(partial(super().conform, array, dtype, shape, key, row))

    def _as_dtype(self, array: Any, dtype: Any) -> Any:
        return array.to(dtype)

    def _contiguous(self, array: Any) -> Any:
        return as_bits(array).contiguous().view(array.dtype)

    def _widened(self, array: Any) -> Any:
        if array.is_complex() or array.is_floating_point():
            array = array.to(torch.complex128 if array.is_complex() else torch.float64)
        return array.numpy()

    def _limits(self, dtype: Any) -> Any:
        return torch.iinfo(dtype) if casts.kind_of(dtype) == casts.INTEGER else torch.finfo(dtype)

    # Containers

    def is_keyed(self, data: Any) -> bool:
        if isinstance(data, Mapping | TensorDictBase) or is_tensorclass(data):
            return not is_non_tensor(data)
        return type(data) not in PYTREE_NODES and super().is_keyed(data)

    def entries(self, data: Any, key: Key) -> Mapping[Any, Any] | Stack:
        if type(data) is TensorDict:
            return entries(data)
        if isinstance(data := self.unwrap(data, key), LazyStackedTensorDict):
            return Stack(data.tensordicts, data.stack_dim)
        return super().entries(data, key)

    def unwrap(self, data: Any, key: Key) -> Any:
        """A tensorclass's TensorDict; anything else as it is."""
        if type(data) is dict or not (is_tensorclass(data) and self.is_keyed(data)):
            return data
        tensordict, others = tensorclass_parts(data)
        for name, value in others.items():
            if value is not None:
                raise TypeError(f"{describe((*key, name))} is not a tensor; make it one, or None")
        return tensordict

    def outline(self, data: Any, key: Key) -> tuple[dict[str, Any], Mapping[Any, Any]]:
        header: dict[str, Any] = (
            {"class": remember_class(type(data))} if is_tensorclass(data) else {}
        )
        if isinstance(data := self.unwrap(data, key), TensorDictBase):
            header |= {"shape": data.batch_size, "names": data.names}
        if not header:
            return super().outline(data, key)
        if not isinstance(data, LazyStackedTensorDict):
            return header, entries_of(data, key)
        # Reading a lazy stack's tensors would stack them, and only its containers matter here.
        first = self.outline(data.tensordicts[0], key)[1]
        common = set(data.keys())
        return header, {
            k: data.get(k) if k in common and self.is_keyed(v) else v for k, v in first.items()
        }

    def items(self, data: Any) -> tuple[Sequence[Any], Any] | None:
        if isinstance(data, tuple | list) or type(data) not in PYTREE_NODES:
            return super().items(data)
        is_ordered = not (self.is_keyed(data) or is_non_tensor(data))
        return PYTREE_NODES[type(data)].flatten_fn(data) if is_ordered else None

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, Tensor)

    def is_number(self, value: Any) -> bool:
        return not isinstance(value, Tensor) and super().is_number(value)

    def text_shape(self, value: Any) -> tuple[int, ...] | None:
        return value.batch_size if is_non_tensor(value) else None


TORCH = TorchBackend()
as_tensor = TORCH.as_array


def as_bits(tensor: Tensor) -> Tensor:
    """The same memory in a dtype that all of torch's copying and indexing supports."""
    return tensor.view(_BITS[tensor.element_size()]) if isinstance(tensor, Tensor) else tensor


def _dense(tensor: Tensor, key: Key) -> Tensor:
    if tensor.is_nested:
        raise casts.ragged(key, "it is a nested tensor")
    if tensor.is_meta or tensor.is_quantized:
        raise casts.not_numbers("a meta or quantized tensor", key)
    is_strided, is_cpu = tensor.layout is torch.strided, tensor.is_cpu
    if is_strided and (is_cpu or tensor.is_cuda) and not has_memory(tensor):
        raise casts.not_numbers(f"a {type(tensor).__name__} with no memory of its own", key)
    if not (is_strided and is_cpu) or tensor.is_conj() or tensor.is_neg():
        tensor = on_one_thread(
            lambda: tensor.detach().to_dense().cpu().resolve_conj().resolve_neg()
        )
    if type(tensor) is Tensor and not tensor.requires_grad:
        return tensor
    return tensor.detach().as_subclass(Tensor)
