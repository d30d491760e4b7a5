"""The private names of torch that make allocation quicker. Each one has a public fallback."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

# The tests compare what is made here with torch's own jagged tensors, in this release.
if _KNOWS_JAGGED := torch.__version__.startswith("2.14."):
    from torch.nested._internal import nested_tensor as _internal

CPU = torch.device("cpu")
DLPACK_EXCHANGE = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)

_guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)


def _empty_strided(shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=CPU)


# What compiled models allocate with, in half the time of the public call.
empty_strided: Callable[..., torch.Tensor] = getattr(_guards, "_empty_strided_cpu", _empty_strided)

# A tensor on another's storage that is no view of it; and the number of tensors on a storage.
reinterpret: Callable[..., torch.Tensor] = getattr(_guards, "_reinterpret_tensor", None)  # type: ignore[assignment]
_use_count: Any = getattr(torch._C, "_storage_Use_Count", None)
CAN_REUSE_MEMORY = all([reinterpret, _use_count, hasattr(torch.UntypedStorage, "_cdata")])


_keys: Any = torch._C.DispatchKey
_JAGGED: dict[str, Any] = {
    "storage_offset": 0,
    "memory_format": torch.contiguous_format,
    "layout": torch.jagged,
    "device": CPU,
    "dispatch_sizes_strides_policy": "sizes",
    "dispatch_layout": True,
    "_extra_dispatch_keys": torch._C.DispatchKeySet(_keys.NestedTensor).add(
        _keys.AutogradNestedTensor
    ),
}


def use_counter(storage: Any) -> Callable[[], int]:
    """Counts the tensors on a storage, which the caller keeps alive."""
    return partial(_use_count, storage._cdata)


class Offsets:
    """Makes jagged tensors. `nested_tensor_from_jagged` takes several times as long, in dispatching
    and in the symbolic product of its first stride."""

    def __init__(self, offsets: torch.Tensor) -> None:
        self._offsets, self._count = offsets, offsets.numel() - 1
        self._length: Any = _KNOWS_JAGGED and _internal.get_tensor_symint(offsets)

    def jagged(self, values: torch.Tensor, dim: int, least: int, most: int) -> Any:
        offsets, length, shape, strides = self._offsets, self._length, values.shape, values.stride()
        if not _KNOWS_JAGGED:
            return torch.nested.nested_tensor_from_jagged(values, offsets, None, dim, least, most)
        size = self._count, *shape[: dim - 1], length, *shape[dim:]
        strides = length if strides[dim - 1] == 1 else length * strides[dim - 1], *strides
        nested: Any = torch.Tensor._make_wrapper_subclass(
            _internal.NestedTensor,
            size,
            strides,
            dtype=values.dtype,
            storage_size=values.nbytes,
            **_JAGGED,
        )
        nested._ragged_idx, nested._size, nested._strides = dim, size, strides
        nested.__init__(values, offsets)
        # Without these, padding the result would make it as long as all of its values together.
        nested._metadata_cache = {
            "min_seqlen": _size_as_tensor(least),
            "max_seqlen": _size_as_tensor(most),
        }
        return nested


@functools.lru_cache(maxsize=1 << 13)
def _size_as_tensor(size: int) -> torch.Tensor:
    with torch.inference_mode(False):
        tensor = empty_strided((size, 0), (1, 1), torch.float32)
    torch._dynamo.mark_dynamic(tensor, 0)
    return tensor


def jagged_parts(nested: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Its values and offsets, if its members lie one after another."""
    is_packed = getattr(nested, "_ragged_idx", 0) == 1 and nested._lengths is None
    return (nested._values, nested._offsets) if is_packed else None
