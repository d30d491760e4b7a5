"""Turns one value, as users pass it, into exactly the tensor that its column stores (G5)."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_shared._threads import on_one_thread
from trl_shared.replay._compat import CPU

Key = tuple[Any, ...]

_BOOL, _INTEGER, _REAL, _COMPLEX = range(4)
_KINDS = {torch.bool: _BOOL} | {
    getattr(torch, f"{sign}int{bits}"): _INTEGER for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_MAX_LIST_DEPTH = 64


def as_key(index: Any) -> Key | None:
    """The path of a nested key, or None if `index` is not one."""
    if isinstance(index, str):
        return (index,)
    if not isinstance(index, tuple) or not index:
        return None
    parts = [as_key(part) for part in index]
    return tuple(name for part in parts for name in part or ()) if all(parts) else None


def describe(key: Key) -> str:
    return f"column {key[0] if len(key) == 1 else key!r}" if key else "the data"


def conform(
    tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...], key: Key, lead: int
) -> Tensor:
    """What `as_tensor` gave, as its column stores it. The first `lead` dimensions are rows."""
    if tensor.shape != shape:
        raise ValueError(
            f"{describe(key)} has shape {tuple(tensor.shape)}, but {tuple(shape)} is needed, as "
            f"this buffer stores {tuple(shape[lead:])} per row; reshape or expand it, since "
            "nothing is broadcast"
        )
    if tensor.dtype is dtype and tensor.is_contiguous():
        return tensor
    return on_one_thread(lambda: as_bits(_cast(tensor, dtype, key)).contiguous().view(dtype))


def as_bits(tensor: Tensor) -> Tensor:
    """The same memory in a dtype that all of torch's copying and indexing supports."""
    return tensor.view(_BITS[tensor.element_size()]) if isinstance(tensor, Tensor) else tensor


def as_tensor(value: Any, key: Key) -> Tensor:
    """A dense CPU tensor that has lost nothing of `value`: Python floats become float64."""
    if isinstance(value, Tensor):
        return _dense(value, key)
    if isinstance(value, list | tuple) and isinstance(first_item(value), Tensor):
        return stack(value, key)
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{describe(key)} is a masked array; store its data and mask as two keys")
    if not isinstance(value, np.ndarray | np.generic | int | float | complex | list | tuple):
        raise _not_numbers(type(value).__name__, key)
    try:
        array = np.asarray(value)
    except (ValueError, RuntimeError) as error:
        raise _ragged(key, error) from None
    if array.dtype.kind == "O" and isinstance(first_item(value), int):
        raise ValueError(f"{describe(key)} holds a value that is no 64-bit number")
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
        raise _not_numbers(f"NumPy dtype {array.dtype}", key)
    flags = array.flags
    if not (flags.carray and array.dtype.isnative) or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def stack(values: Sequence[Any], key: Key, dim: int = 0) -> Tensor:
    """One tensor from the values of many rows."""
    is_flat = not any(issubclass(kind, Tensor | list | tuple) for kind in set(map(type, values)))
    if is_flat or not any(isinstance(first_item(value), Tensor) for value in values):
        return as_tensor(list(values), key)
    tensors = [as_tensor(value, key) for value in values]
    if len(shapes := {tuple(tensor.shape) for tensor in tensors}) > 1:
        raise _ragged(key, f"its shapes are {sorted(shapes)[:4]}")
    if len(dtypes := {tensor.dtype for tensor in tensors}) > 1:
        common = functools.reduce(torch.promote_types, dtypes)
        try:
            tensors = [conform(t, common, (*t.shape,), key, 0) for t in tensors]
        except ValueError:  # an integer that a narrow float would round, or make infinite
            widest = torch.promote_types(common, torch.float64)
            tensors = [conform(t, widest, (*t.shape,), key, 0) for t in tensors]
    return on_one_thread(lambda: torch.stack([*map(as_bits, tensors)], dim).view(tensors[0].dtype))


def first_item(value: Any) -> Any:
    """The first thing inside nested lists."""
    for _ in range(_MAX_LIST_DEPTH):
        if not (isinstance(value, list | tuple) and value):
            break
        value = value[0]
    return value


def dtype_to_store(value: Any, tensor: Tensor) -> torch.dtype:
    """For a first write. Python's numbers get the dtype that `torch.tensor` would give them."""
    if type(first_item(value)) in (int, float, complex) and _kind(tensor.dtype) in (
        _REAL,
        _COMPLEX,
    ):
        return torch.tensor(1j if tensor.is_complex() else 1.0, device=CPU).dtype
    return tensor.dtype


def _dense(tensor: Tensor, key: Key) -> Tensor:
    if tensor.is_nested:
        raise _ragged(key, "it is a nested tensor")
    if tensor.is_meta or tensor.is_quantized:
        raise _not_numbers("a meta or quantized tensor", key)
    if (
        tensor.layout is not torch.strided
        or not tensor.is_cpu
        or tensor.is_conj()
        or tensor.is_neg()
    ):
        tensor = on_one_thread(
            lambda: tensor.detach().to_dense().cpu().resolve_conj().resolve_neg()
        )
    if tensor.numel() and not tensor.data_ptr():
        raise _not_numbers(f"a {type(tensor).__name__} with no memory of its own", key)
    if type(tensor) is Tensor and not tensor.requires_grad:
        return tensor
    return tensor.detach().as_subclass(Tensor)


def _ragged(key: Key, detail: object) -> ValueError:
    return ValueError(f"{describe(key)} is ragged; pad its items to one shape ({detail})")


def _not_numbers(found: str, key: Key) -> TypeError:
    return TypeError(
        f"{describe(key)} holds {found}, but needs tensors, NumPy arrays or numbers; convert it, "
        "or leave it out. A column holds text only if its first write had strings, bytes or "
        "NonTensorData"
    )


def _kind(dtype: torch.dtype) -> int | None:
    """None for dtypes that are only bits to torch, such as packed 4-bit floats."""
    if dtype.is_complex:
        return _COMPLEX
    if dtype.is_floating_point and not str(dtype).endswith("_x2"):
        return _REAL
    return _KINDS.get(dtype)


def _cast(tensor: Tensor, dtype: torch.dtype, key: Key) -> Tensor:
    """Floats may round. No value may change its kind, overflow or stop being whole."""
    if tensor.dtype is dtype:
        return tensor
    if not tensor.numel():
        return tensor.new_empty(tensor.shape, dtype=dtype)
    have, want = _kind(tensor.dtype), _kind(dtype)
    if have is None or want is None or have > want:
        raise TypeError(
            f"{describe(key)} has dtype {tensor.dtype}, but this buffer stores {dtype}, which "
            "cannot hold such values; convert it yourself, or give the first write a wider dtype "
            "(0.0 rather than 0)"
        )
    result = tensor.to(dtype)
    if have != _BOOL and not _survives(tensor, result):
        raise ValueError(
            f"{describe(key)} holds a value that does not fit {dtype}, which this buffer stores; "
            "clamp it, or start the buffer with a wider dtype"
        )
    return result


def _survives(before: Tensor, after: Tensor) -> bool:
    if _kind(before.dtype) == _INTEGER:
        integers = before.numpy()
        if _kind(after.dtype) == _INTEGER:
            limits = torch.iinfo(after.dtype)
            return limits.min <= int(integers.min()) and int(integers.max()) <= limits.max
        with np.errstate(invalid="ignore"):
            return np.array_equal(_wide(after).real.astype(integers.dtype), integers)

    values, largest = _wide(before), torch.finfo(after.dtype).max
    if np.abs(values).max() <= largest:
        return True
    # Infinities and NaN pass if they stay what they are; some 8-bit floats have no infinity.
    parts = np.stack([values.real, values.imag])
    overflows = (np.abs(parts[np.isfinite(parts)]) > largest).any()
    return not overflows and np.array_equal(np.isinf(values), np.isinf(_wide(after)))


def _wide(tensor: Tensor) -> Any:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64).numpy()
