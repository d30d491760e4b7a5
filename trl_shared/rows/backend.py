"""Adds tensors and TensorDicts to what a layout can take apart."""

import contextlib
import functools
import operator
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import (
    LazyStackedTensorDict,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
    is_tensorclass,
)
from tensordict.utils import is_non_tensor
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from trl_shared.layout.classes import remember_class
from trl_shared.layout.keys import Key, describe
from trl_shared.layout.values import casts
from trl_shared.layout.values.backend import Backend, Stack
from trl_shared.layout.values.fields import entries_of
from trl_shared.rows.dense import as_bits, dense
from trl_shared.rows.tensordict_private import (
    ENTRIES,
    PYTREE_NODES,
    entries,
    new_non_tensor,
    new_stack,
    new_tensorclass,
    tensorclass_parts,
)
from trl_shared.rows.value_codecs import ContainerCodec, TensorCodec
from trl_shared.tensors.allocators import Shape, new_tensor
from trl_shared.tensors.threads import on_one_thread
from trl_shared.tensors.torch_private import CPU, DLPACK_EXCHANGE, empty_strided, jagged_parts

__all__ = ["TORCH", "as_bits", "as_tensor"]

_UNPROMOTED = torch.uint16, torch.uint32, torch.uint64  # torch mixes these with no other integers


class TorchBackend(Backend):
    values, containers = TensorCodec(), ContainerCodec()

    match_kinds = np.ndarray, np.generic, DLPACK_EXCHANGE, Tensor, TensorDict, ENTRIES

    # Arrays

    def vetoes(self, dtype: Any) -> tuple[Any, ...]:
        return (Tensor.is_neg, Tensor.is_conj) if dtype.is_complex else (Tensor.is_neg,)

    def new_slots(self, count: int | None) -> tuple[Tensor, int]:
        if count is None:
            slots = empty_strided((), (), torch.int64)
        else:
            slots = empty_strided((count,), (1,), torch.int64)
        return slots, slots.data_ptr()

    def as_float32(self, array: Any) -> Any:
        if array.dtype is torch.float32 and array.is_contiguous():
            return array
        return on_one_thread(lambda: array.to(torch.float32).contiguous())

    def dtype_named(self, name: str) -> Any:
        return dtype if isinstance(dtype := vars(torch).get(name), torch.dtype) else None

    def python_dtype(self, is_complex: bool) -> Any:
        return torch.tensor(1j if is_complex else 1.0, device=CPU).dtype

    def promoted(self, one: Any, other: Any) -> Any:
        return torch.promote_types(one, other)

    def to_numpy(self, array: Any) -> Any:
        return array.numpy()

    def from_numpy(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Tensor:
        return new_tensor(shape, dtype)

    address = staticmethod(Tensor.data_ptr)  # type: ignore[assignment]

    def as_array(self, value: Any, key: Key) -> Tensor:
        """A dense CPU tensor."""
        if isinstance(value, Tensor):
            return dense(value, key)
        if isinstance(value, list | tuple) and isinstance(casts.first_item(value), Tensor):
            return self.stack(value, key)
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            # This reads bfloat16 and GPUs' memory. What it refuses, `__array__` may still give.
            with contextlib.suppress(BufferError, RuntimeError, TypeError, ValueError):
                return dense(from_dlpack(value), key)
        return torch.from_numpy(casts.as_array(value, key))

    def packed(self, nested: Any, key: Key) -> tuple[Tensor, NDArray[np.int64]] | None:
        if not (found := jagged_parts(nested)):
            return None
        values, ends = dense(found[0], key), found[1].tolist()
        length, *sizes = values.shape
        if ends[0] < 0 or ends[-1] > length or ends != sorted(ends):
            raise ValueError(f"{describe(key)} has offsets that do not fit its values; mend them")
        shapes = np.empty((len(ends) - 1, 1 + len(sizes)), np.int64)
        shapes[:, 0] = [*map(operator.sub, ends[1:], ends)]
        if sizes:
            shapes[:, 1:] = sizes
        return values if ends[-1] - ends[0] == length else values[ends[0] : ends[-1]], shapes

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
            known = (torch.int64 if dtype in _UNPROMOTED else dtype for dtype in dtypes)
            common = functools.reduce(torch.promote_types, known)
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
            return Stack(data.tensordicts, data.stack_dim, is_lazy=True)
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

    def stack_containers(self, members: list[Any], dim: int) -> Any:
        kinds = {NonTensorStack if is_non_tensor(m) else type(m) for m in members}
        if kinds <= {TensorDict, LazyStackedTensorDict}:
            return new_stack(members, dim)
        if len(kinds) == 1 and is_tensorclass(members[0]) and not is_non_tensor(members[0]):
            inner = [tensorclass_parts(member)[0] for member in members]
            return new_tensorclass(type(members[0]), new_stack(inner, dim))
        if kinds != {NonTensorStack}:  # some are missing, so each is one object
            members = [m if is_non_tensor(m) else new_non_tensor(m, torch.Size()) for m in members]
        return new_stack(members, dim, NonTensorStack)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, Tensor)

    def is_number(self, value: Any) -> bool:
        return not isinstance(value, Tensor) and super().is_number(value)

    def text_shape(self, value: Any) -> tuple[int, ...] | None:
        return value.batch_size if is_non_tensor(value) else None


TORCH = TorchBackend()
as_tensor = TORCH.as_array
