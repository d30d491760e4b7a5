"""The private names of torch that make allocation quicker. Each one has a public fallback."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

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


def use_counter(storage: Any) -> Callable[[], int]:
    """Counts the tensors on a storage, which the caller keeps alive."""
    return partial(_use_count, storage._cdata)
