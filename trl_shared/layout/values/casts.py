"""Which values a column accepts (G5). The rules go by dtype names and NumPy arrays, so they are the
same for every backend."""

import functools
import re
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trl_shared.layout.keys import Key, describe

BOOL, INTEGER, REAL, COMPLEX = range(4)

Shape = tuple[int, ...]

_MAX_LIST_DEPTH = 64


def name_of(dtype: object) -> str:
    """As a schema stores it. NumPy and torch name their common dtypes alike."""
    return str(dtype).removeprefix("torch.")


@functools.cache
def kind_of(dtype: object) -> int | None:
    """None for dtypes that are only bits, such as packed 4-bit floats."""
    if "complex" in (name := name_of(dtype)):
        return COMPLEX
    if "float" in name and not name.endswith("_x2"):
        return REAL
    return INTEGER if re.fullmatch("u?int(8|16|32|64)", name) else {"bool": BOOL}.get(name)


def as_array(value: Any, key: Key, others: Container[str] = ()) -> NDArray[Any]:
    """A writable, aligned array that has lost nothing of `value`: Python floats become float64.

    `others` names the dtypes that are numbers, though NumPy does not know it.
    """
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{describe(key)} is a masked array; store its data and mask as two keys")
    if (
        isinstance(value, list | tuple)
        and isinstance(first := first_item(value), list | tuple)
        and first
    ):
        raise ValueError(f"{describe(key)} holds itself, or is nested too deeply; pass an array")
    if (array := _read(value, key)).dtype.kind == "O" and array.ndim:
        items = [_read(item, key) if is_array_like(item) else item for item in array.flat]
        array = (joined := _read(items, key)).reshape(*array.shape, *joined.shape[1:])
    if array.dtype.kind == "O":
        if isinstance(first := first_item(array.flat[0]), int):
            raise ValueError(f"{describe(key)} holds a value that is no 64-bit number")
        raise not_numbers(type(first).__name__, key)
    is_number = array.dtype.kind in "biufc" and array.dtype.char not in "gG"
    if not (is_number or array.dtype.name in others):
        raise not_numbers(f"NumPy dtype {array.dtype}", key)
    if not (array.flags.carray and array.dtype.isnative) or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return array.view(np.uint64) if array.dtype.char == "Q" else array  # torch knows only that


def _read(value: Any, key: Key) -> NDArray[Any]:
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    try:
        return np.asarray(value)
    except (ValueError, RuntimeError) as error:
        raise ragged(key, error) from None
    except TypeError as error:  # such as for a tensor on a GPU
        raise not_numbers(f"{type(value).__name__} that NumPy refuses ({error})", key) from None


def is_array_like(value: Any) -> bool:
    return any(hasattr(value, name) for name in ("__array__", "__array_interface__", "__dlpack__"))


def squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def first_item(value: Any) -> Any:
    """The first thing inside nested lists."""
    for _ in range(_MAX_LIST_DEPTH):
        if not (isinstance(value, list | tuple) and value):
            break
        value = value[0]
    return value


def wrong_shape(found: Shape, shape: Shape, key: Key, row: Shape) -> ValueError:
    return ValueError(
        f"{describe(key)} has shape {tuple(found)}, but {tuple(shape)} is needed, as this buffer "
        f"stores {row} per row; reshape or expand it, since nothing is broadcast. "
        "Values that vary in size need ragged=[key], or dtypes={key: object}"
    )


class Uneven(ValueError):
    """Values differ in shape. A first write may answer that with a ragged column."""

    key: Key = ()
    is_meant = False  # as it is in a lazy stack or a nested tensor
    is_within = False  # what is one ragged value


def ragged(key: Key, detail: object, is_meant: bool = False) -> Uneven:
    error = Uneven(
        f"{describe(key)} is ragged; pad its items to one shape, or make the buffer with this key "
        f"in ragged= ({detail})"
    )
    error.key, error.is_meant = key, is_meant
    return error


def too_few_dimensions(found: int, needed: int, key: Key) -> ValueError:
    return ValueError(
        f"{describe(key)} has {found} batch dimensions, but needs {needed}; set the batch_size of "
        "a TensorDict, and use add() for one row and extend() for several"
    )


def not_numbers(found: str, key: Key) -> TypeError:
    return TypeError(
        f"{describe(key)} holds {found}, but needs tensors, arrays or numbers; convert it, or "
        "leave it out. For a column of other values, make the buffer with dtypes={key: object}"
    )


def check_kinds(have: object, want: object, key: Key) -> None:
    """A cast may go from booleans to integers to reals to complex numbers, and never back."""
    source, target = kind_of(have), kind_of(want)
    if source is None or target is None or source > target:
        raise TypeError(
            f"{describe(key)} has dtype {have}, but this buffer stores {want}, which cannot hold "
            "such values; convert it yourself, or make the buffer with a wider one in dtypes="
        )


def survives(before: NDArray[Any], after: Callable[[], NDArray[Any]], limits: Any) -> bool:
    """Floats may round in a cast. No value may overflow, and no integer may change.

    Args:
        before, after: the values, with floats widened to 64 bits.
        limits: the target dtype's `iinfo` or `finfo`.
    """
    if before.dtype.kind in "iu":
        if isinstance(limits.max, int):
            return bool(limits.min <= int(before.min()) and int(before.max()) <= limits.max)
        with np.errstate(invalid="ignore"):
            return np.array_equal(after().real.astype(before.dtype), before)
    if np.abs(before).max() <= limits.max:
        return True
    # Infinities and NaN pass if they stay what they are; some 8-bit floats have no infinity.
    parts = np.stack([before.real, before.imag])
    overflows = (np.abs(parts[np.isfinite(parts)]) > limits.max).any()
    return not overflows and np.array_equal(np.isinf(before), np.isinf(after()))
