"""What a tuple or a list under a key stands for: a batch's rows, or the parts of each row.

`zip(*transitions)` gives tuples of rows. A vector environment gives a Tuple observation as a tuple
of batches. Only the length of the batch tells the two apart.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trl_shared.layout.values.casts import first_item
from trl_shared.layout.values.fields import named_fields

_MAX_DEPTH = 32
_SCALARS = int | float | complex | str | bytes | None


def _fields(value: Any) -> Mapping[Any, Any] | None:
    return (
        value if isinstance(value, Mapping) and not hasattr(value, "shape") else named_fields(value)
    )


def values_in(data: Any, depth: int = _MAX_DEPTH) -> Iterator[Any]:
    """What nested mappings hold. A TensorDict counts as one value, as it has a shape."""
    if hasattr(data, "batch_size") or (fields := _fields(data)) is None:
        yield data
    elif not depth:
        raise ValueError(f"the data holds itself, or has over {_MAX_DEPTH} levels; flatten it")
    else:
        for value in fields.values():
            yield from values_in(value, depth - 1)


def is_nested(value: Any) -> bool:
    """Asking some nested tensors for their shape is an error."""
    return not hasattr(value, "batch_size") and getattr(value, "is_nested", False) is True


def length_of(value: Any) -> int | None:
    """The size of its first dimension, if it has one."""
    if is_nested(value):
        return int(value.size(0))
    if (shape := getattr(value, "shape", None)) is not None:
        return shape[0] if len(shape) else None
    has_items = hasattr(value, "__len__") and not isinstance(value, str | bytes | Mapping)
    return len(value) if has_items else None


def batch_length(values: Sequence[Any]) -> int | None:
    """By the values that are no tuples, or else by the reading that suits all the tuples."""
    lengths = (length_of(value) for value in values if not isinstance(value, tuple))
    if (length := next((n for n in lengths if n is not None), None)) is not None:
        return length
    if not (tuples := [value for value in values if isinstance(value, tuple) and value]):
        return None
    readings = len(tuples[0]), batch_length([*values_in(tuples[0][0])][:1])
    fitting = (n for n in readings if n is not None and all(is_batch(t, n) for t in tuples))
    return next(fitting, readings[0])


def pytree_lengths(data: Any, depth: int = _MAX_DEPTH) -> Iterator[int | None]:
    """Those of its leaves, if it is read as TorchRL reads a pytree. But a list of NumPy's arrays is
    one leaf, as it is where a script collects observations."""
    for value in values_in(data, depth):
        first = value[0] if isinstance(value, list) and value else None
        is_leaf = isinstance(first_item(first), _SCALARS | np.ndarray | np.generic)
        if depth and (isinstance(value, tuple) or not is_leaf):
            for item in value:
                yield from pytree_lengths(item, depth - 1)
        else:
            yield length_of(value)


def is_batch(value: Any, length: int | None, depth: int = _MAX_DEPTH) -> bool:
    """Whether it can be read as so many rows."""
    if isinstance(value, tuple) and len(value) != length:
        return are_batches(value, length, depth)
    return all(
        is_batch(v, length, depth - 1) if v is not value else length_of(v) == length
        for v in values_in(value, depth)
    )


def are_batches(items: Sequence[Any], length: int | None, depth: int = _MAX_DEPTH) -> bool:
    return bool(items and depth) and all(is_batch(item, length, depth - 1) for item in items)


def shape_of(value: Any, depth: int = _MAX_DEPTH) -> tuple[int, ...] | None:
    """That of the array of numbers that it would make. None if it makes none."""
    if isinstance(value, int | float | complex):
        return ()
    if isinstance(value, list | tuple):
        first = shape_of(value[0], depth - 1) if value and depth else () if depth else None
        is_even = first is not None and all(shape_of(v, depth - 1) == first for v in value[1:])
        return (len(value), *(first or ())) if is_even else None
    if is_nested(value):
        return None
    is_numbers = getattr(getattr(value, "dtype", None), "kind", "f") in "biufc"
    has_shape = is_numbers and hasattr(value, "shape") and not hasattr(value, "batch_size")
    return tuple(value.shape) if has_shape else None


def holds_parts(value: tuple[Any, ...], length: int | None) -> bool:
    """Whether a tuple in a batch of that length is a Tuple observation, rather than its rows."""
    are_alike = len(value) == length and len(set(map(_kind, value))) == 1
    return not are_alike and are_batches(value, length)


def _kind(value: Any) -> object:
    """What the rows under one key have in common."""
    return shape_of(value), _fields(value) is None


def rows_of(value: Any, length: int) -> list[Any]:
    """Splits nested mappings and tuples of batches into one such value for each row."""
    if isinstance(value, tuple) and holds_parts(value, length):
        return list(zip(*(rows_of(item, length) for item in value), strict=True))
    if hasattr(value, "batch_size") or (fields := _fields(value)) is None:
        return list(value)
    columns = {name: rows_of(item, length) for name, item in fields.items()}
    return [{name: rows[n] for name, rows in columns.items()} for n in range(length)]
