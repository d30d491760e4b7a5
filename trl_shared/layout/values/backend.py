"""What a layout needs of an array library and its containers."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trl_shared._native import core
from trl_shared.layout.keys import Key, describe
from trl_shared.layout.values import casts, sequences
from trl_shared.layout.values.casts import Shape
from trl_shared.layout.values.fields import entries_of, named_fields, tuple_fields
from trl_shared.layout.values.indexed import Indexed
from trl_shared.layout.values.non_tensor import ValueCodec
from trl_shared.layout.values.text import Texts
from trl_shared.ring import packed

_MAX_DEPTH = 64


class Stack(NamedTuple):
    """Keyed containers that stand for their stack along a dimension."""

    members: Sequence[Any]
    dim: int
    is_lazy: bool = False  # a lazy stack, and no list


class Backend:
    """This one knows NumPy and Python's containers. rows/backend.py adds torch and tensordict."""

    values = containers = ValueCodec()  # for non-tensor values, and for those of a `Whole` leaf

    match_kinds: Any = np.ndarray, np.generic, None, None, None, None  # for `core.match_batch`

    # Arrays

    def vetoes(self, dtype: Any) -> tuple[Any, ...]:
        """What tells that a tensor's memory does not hold its values."""
        return ()

    def new_slots(self, count: int | None) -> tuple[Any, int]:
        """An array of integers, or with None of one with no dimension; and its address."""
        slots = np.empty(() if count is None else count, np.int64)
        return slots, core.address_of(slots)

    def as_float32(self, array: Any) -> Any:
        """Contiguous too."""
        return self._contiguous(self._as_dtype(array, np.float32))

    def dtype_named(self, name: str) -> Any:
        """None if there is no such dtype."""
        return np.dtype(name) if name in np.sctypeDict else None

    def python_dtype(self, is_complex: bool) -> Any:
        """What a first write stores Python's floats as."""
        return np.dtype(np.complex64 if is_complex else np.float32)

    def promoted(self, one: Any, other: Any) -> Any:
        return np.promote_types(one, other)

    def from_numpy(self, array: NDArray[Any]) -> Any:
        return array

    def to_numpy(self, array: Any) -> NDArray[Any]:
        return np.asarray(array)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return np.empty(shape, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Any:
        array = self.empty(shape, dtype)
        packed.rows_at(self.address(array), 1, array.nbytes).fill(0)
        return array

    def address(self, array: Any) -> int:
        return core.address_of(array)

    def as_array(self, value: Any, key: Key) -> Any:
        return casts.as_array(value, key)

    def packed(self, nested: Any, key: Key) -> tuple[Any, NDArray[np.int64]] | None:
        """A nested tensor's members as one array, and their shapes; if it holds them so."""
        return None

    def stack(self, values: Sequence[Any], key: Key, dim: int = 0) -> Any:
        """One array from the values of many rows."""
        return self.from_numpy(np.moveaxis(casts.as_array(list(values), key), 0, dim))

    def conform(self, array: Any, dtype: Any, shape: Shape, key: Key, row: Shape) -> Any:
        """What `as_array` gave, as its column stores it. `row` is the shape of one row."""
        if array.shape != shape:
            if casts.squeezed(array.shape) != casts.squeezed(shape):
                raise casts.wrong_shape(array.shape, shape, key, row)
            array = array.reshape(shape)
        return self._contiguous(array if array.dtype == dtype else self._cast(array, dtype, key))

    def _cast(self, array: Any, dtype: Any, key: Key) -> Any:
        if 0 in array.shape:
            return self.empty(array.shape, dtype)
        casts.check_kinds(array.dtype, dtype, key)
        result = self._as_dtype(array, dtype)
        if casts.kind_of(array.dtype) == casts.BOOL or casts.survives(
            self._widened(array), partial(self._widened, result), self._limits(dtype)
        ):
            return result
        raise ValueError(
            f"{describe(key)} holds a value that does not fit {dtype}, which this buffer stores; "
            "clamp it, or make the buffer with a wider one in dtypes="
        )

    def narrowed(self, array: Any, dtype: Any) -> Any:
        """`array` in a dtype of a lower kind, if that changes no value; or else as it is."""
        source, target = casts.kind_of(array.dtype), casts.kind_of(dtype)
        if source not in (casts.INTEGER, casts.REAL) or target is None or source <= target:
            return array
        result = self._as_dtype(array, dtype)
        return result if np.array_equal(self._widened(result), self._widened(array)) else array

    def _as_dtype(self, array: Any, dtype: Any) -> Any:
        with np.errstate(over="ignore", invalid="ignore"):
            return array.astype(dtype)

    def _contiguous(self, array: Any) -> Any:
        return array if isinstance(array, Indexed) else np.asarray(array, order="C")

    def _widened(self, array: Any) -> NDArray[Any]:
        return np.asarray(array, np.result_type(array, float) if array.dtype.kind in "fc" else None)

    def _limits(self, dtype: Any) -> Any:
        return np.iinfo(dtype) if dtype.kind in "iu" else np.finfo(dtype)

    # Containers

    def is_keyed(self, data: Any) -> bool:
        return isinstance(data, Mapping) or named_fields(data) is not None

    def entries(self, data: Any, key: Key) -> Mapping[Any, Any] | Stack:
        """What a container holds under names. Anything else is refused."""
        return entries_of(data if type(data) is dict else self._named(data, key), key)

    def _named(self, data: Any, key: Key) -> Any:
        if isinstance(data, tuple) and (key or hasattr(data, "_fields")):
            return tuple_fields(data)
        if isinstance(data, Mapping):
            return data
        if fields := named_fields(data):
            return fields
        if hasattr(data, "items"):
            # A row of a DataFrame is no Mapping, and its `items` would drop its dtype.
            return dict(data) if hasattr(data, "dtype") else data
        raise TypeError(
            f"{describe(key)} must be a TensorDict or a dict, not a {type(data).__name__}; "
            "several rows go in a list, and tuples need SharedReplayBuffer(..., fields=...)"
        )

    def outline(self, data: Any, key: Key) -> tuple[dict[str, Any], Mapping[Any, Any]]:
        """For a first write: any "class", "shape" and "names" of a keyed container, and entries
        that have the right containers but perhaps only one row's arrays."""
        return {}, entries_of(self._named(data, key), key)

    def is_empty(self, data: Any, depth: int = _MAX_DEPTH) -> bool:
        """Whether it is nothing but keyed containers."""
        if not (depth and self.is_keyed(data)):
            return False
        return all(self.is_empty(value, depth - 1) for value in self.outline(data, ())[1].values())

    def items(self, data: Any) -> tuple[Sequence[Any], Any] | None:
        """The items of an ordered container, and what else its class needs to rebuild it."""
        return (data, None) if isinstance(data, tuple | list) else None

    def stack_containers(self, members: list[Any], dim: int) -> Any:
        """With None where one is missing."""
        return members

    def is_tensor(self, value: Any) -> bool:
        return False

    def is_number(self, value: Any) -> bool:
        """A list of numbers is one array; a list of anything else is a container."""
        return isinstance(value, int | float | complex) or getattr(value, "shape", None) == ()

    def text_shape(self, value: Any) -> tuple[int, ...] | None:
        """The shape of a wrapper of text, whose `tolist()` gives the values. None for all else."""
        return None

    # Text

    def texts(self, values: list[bytes], shape: Sequence[int]) -> Texts:
        return Texts(values, self.from_numpy(np.arange(len(values)).reshape(shape)))

    def blank_texts(self, shape: Sequence[int]) -> Texts:
        """They read as None."""
        return Texts([b""], self.from_numpy(np.zeros(shape, np.int64)))

    def starts_with_text(self, value: Any) -> bool:
        """A list of strings is one value, or a batch of them."""
        first = casts.first_item(value)
        return isinstance(first, str | bytes) or self.text_shape(first) is not None

    def is_text(self, value: Any, depth: int = _MAX_DEPTH) -> bool:
        """For a first write: whether it holds something that no array of numbers can."""
        if value is None or self.starts_with_text(value) or self.is_keyed(value):
            return True
        if kind := getattr(getattr(value, "dtype", None), "kind", None):
            if kind != "O":
                return kind in "SUT"
            value = list(np.asarray(value).flat)
        if not isinstance(value, list | tuple) or set(map(type, value)) <= {bool, int, float}:
            return False
        return not depth or any(self.is_text(item, depth - 1) for item in value)

    def as_texts(self, value: Any, ndim: int, key: Key) -> Texts:
        """The outer `ndim` levels of a list are dimensions. A wrapper has its own shape."""
        if isinstance(value, Texts):
            return value
        if (shape := self.text_shape(value)) is not None:
            if 0 in shape:
                return self.texts([], shape)
            value, ndim = value.tolist(), len(shape)
        elif ndim and type(value) is not list:
            length = sequences.batch_length([*sequences.values_in(value)])
            if length is not None and sequences.is_batch(value, length):
                value = sequences.rows_of(value, length)
        if not (ndim and isinstance(value, list)):
            return self.texts([self.values.encode(value, key)], ())
        if ndim == 1 and set(map(type, value)) <= {str, bytes, dict, list}:
            return self.texts([self.values.encode(item, key) for item in value], [len(value)])
        return self.stack_texts([self.as_texts(item, ndim - 1, key) for item in value], key)

    def stack_texts(self, parts: list[Texts], key: Key, dim: int = 0) -> Texts:
        if len(shapes := {tuple(part.shape) for part in parts}) > 1:
            raise casts.ragged(key, f"its shapes are {sorted(shapes)[:4]}")
        values = [value for part in parts for value in part.flat()]
        places = np.arange(len(values)).reshape(len(parts), *next(iter(shapes), ()))
        return Texts(values, self.from_numpy(np.moveaxis(places, 0, dim)))
