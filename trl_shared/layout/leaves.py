"""The kinds of column, and how each takes the values that users give it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trl_shared.layout.keys import Key, describe
from trl_shared.layout.values import casts
from trl_shared.layout.values.backend import Backend
from trl_shared.layout.values.casts import Uneven, squeezed
from trl_shared.layout.values.indexed import Indexed
from trl_shared.layout.values.ragged import Kind, Ragged
from trl_shared.layout.values.sequences import is_nested

ABSENT: Any = object()  # the value of a column that the data lacks


class Leaf:
    is_ragged = False  # whether its values differ in shape
    batch_ndim = 0  # if so, the dimensions of the TensorDict around it, after the lanes

    def __init__(self, backend: Backend, key: Key, column: int) -> None:
        self.backend, self.key, self.column = backend, key, column
        self.ndim = 0  # of one row, once that is known

    @property
    def columns(self) -> list[int]:
        return [self.column]

    @property
    def leaves(self) -> list["Leaf"]:
        return [self]

    def split(self, data: Any, values: list[Any], notes: object) -> None:
        values[self.column] = data

    def convert(self, value: Any, ndim: int) -> Any:
        """`ndim` is how many dimensions the value should have."""
        return self.backend.as_array(value, self.key)

    def stack(self, values: Sequence[Any], dim: int = 0) -> Any:
        try:
            return self.backend.stack(values, self.key, dim)
        except ValueError:
            arrays = [self.convert(value, 0) for value in values]
            if len({squeezed(array.shape) for array in arrays}) > 1:
                raise
        return self.backend.stack([a.reshape(arrays[0].shape) for a in arrays], self.key, dim)

    def stack_with_gaps(self, values: Sequence[Any], dim: int = 0) -> Any:
        if (model := next((value for value in values if value is not ABSENT), ABSENT)) is ABSENT:
            return ABSENT
        blank = self.blank((array := self.convert(model, self.ndim)).shape, array.dtype)
        return self.stack([blank if value is ABSENT else value for value in values], dim)

    def blank(self, shape: tuple[int, ...], dtype: Any) -> Any:
        """What rows without the key hold."""
        return self.backend.zeros(shape, dtype)


class Text(Leaf):
    """Its column is `Texts` wherever another's is an array."""

    is_wrapped = False  # in a TensorDict
    inner_ndim = 0  # of a row's values, after the lanes

    def convert(self, value: Any, ndim: int) -> Any:
        return self.backend.as_texts(value, ndim, self.key)

    def stack(self, values: Sequence[Any], dim: int = 0) -> Any:
        if not dim:
            return list(values)
        return self.backend.stack_texts([self.convert(value, 0) for value in values], self.key, dim)

    def blank(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return self.backend.blank_texts(shape)


class _Members:
    """Values that stand for their stack along a dimension, which may lie within each value."""

    def __init__(self, values: Sequence[Any], dim: int) -> None:
        self.values, self.dim = values, dim


class _Varying(Leaf):
    """Its column has one value for each place in the dimensions around it."""

    is_ragged = True

    def stack(self, values: Sequence[Any], dim: int = 0) -> Any:
        return _Members(values, dim)

    def stack_with_gaps(self, values: Sequence[Any], dim: int = 0) -> Any:
        return ABSENT if all(value is ABSENT for value in values) else _Members(values, dim)

    def convert(self, value: Any, ndim: int) -> Any:
        if isinstance(value, Indexed):
            return value
        if ndim and _is_sequence(value):
            value = _Members(value, 0)
        if type(value) is _Members and value.dim < ndim:
            return self._of_members(value.values, value.dim, ndim)
        return self._of_one(self._joined(value), ndim)

    def _of_members(self, values: Sequence[Any], dim: int, ndim: int) -> Any:
        parts = [None if value is ABSENT else self.convert(value, ndim - 1) for value in values]
        if not (shapes := {tuple(part.shape) for part in parts if part is not None}):
            return self.blank((len(parts), *[0] * (ndim - 1)), None)
        if len(shapes) > 1:
            raise casts.ragged(self.key, f"its batch shapes are {sorted(shapes)[:4]}")
        blank = self.blank(shapes.pop(), None)
        return self._stacked([blank if part is None else part for part in parts], dim)

    def _joined(self, value: Any) -> Any:
        if type(value) is not _Members:
            return value
        try:
            return self._stacked_within([*map(self._joined, value.values)], value.dim)
        except Uneven as error:
            error.is_within = True
            raise

    def _of_one(self, value: Any, ndim: int) -> Any:
        raise NotImplementedError

    def _stacked(self, parts: list[Any], dim: int) -> Any:
        raise NotImplementedError

    def _stacked_within(self, values: list[Any], dim: int) -> Any:
        raise NotImplementedError


def _is_sequence(value: Any) -> bool:
    is_objects = type(value) is np.ndarray and value.dtype.kind == "O" and value.ndim
    return isinstance(value, list | tuple) or bool(is_objects)


class Whole(_Varying, Text):
    """A container whose size varies and that holds more than arrays, such as a conversation."""

    def _of_one(self, value: Any, ndim: int) -> Any:
        if not ndim:
            return self.backend.texts([self.backend.containers.encode(value, self.key)], ())
        if not len(getattr(value, "batch_size", ())):
            raise casts.too_few_dimensions(0, ndim, self.key)
        return self._of_members(value.unbind(0), 0, ndim)

    def _stacked(self, parts: list[Any], dim: int) -> Any:
        return self.backend.stack_texts(parts, self.key, dim)

    def _stacked_within(self, values: list[Any], dim: int) -> Any:
        return self.backend.stack_containers([None if v is ABSENT else v for v in values], dim)


class RaggedLeaf(_Varying):
    """Its column is `Ragged` wherever another's is an array."""

    kind = Kind()  # until the schema has it
    is_declared = False  # in `dtypes`

    def blank(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return Ragged.blank(self.backend, self.kind, shape)

    def _of_members(self, values: Sequence[Any], dim: int, ndim: int) -> Any:
        if ndim > 1 or not len(values) or any(map(_is_nothing, values)):
            return super()._of_members(values, dim, ndim)
        arrays = [self.backend.as_array(self._joined(value), self.key) for value in values]
        kind = self._kind_of([Kind(array.dtype, array.shape) for array in arrays])
        arrays = [self._conformed(array, kind.dtype) for array in arrays]
        return Ragged.of_arrays(self.backend, arrays, [len(arrays)])

    def _of_one(self, value: Any, ndim: int) -> Any:
        backend = self.backend
        if _is_nothing(value):
            return self.blank((), None)
        if ndim == 1 and (found := backend.packed(value, self.key)):
            (array, shapes), lead = found, (len(found[1]),)
        elif ndim and is_nested(value):
            return self._of_members(value.unbind(0), 0, ndim)
        else:
            if (array := backend.as_array(value, self.key)).ndim < ndim:
                raise casts.too_few_dimensions(array.ndim, ndim, self.key)
            lead, sizes = tuple(array.shape[:ndim]), np.array(array.shape[ndim:], np.int64)
            shapes = np.tile(sizes, (math.prod(lead), 1))
        kind = self._kind_of([Kind(array.dtype, (0,) * shapes.shape[1])])
        return Ragged.of_packed(backend, self._conformed(array, kind.dtype), shapes, lead)

    def _stacked(self, parts: list[Any], dim: int) -> Any:
        # Only a first write's dtypes can differ here, and of that only the shapes are used.
        kinds = [part.kind for part in parts if part.kind.dtype is not None]
        return Ragged.stacked(self.backend, parts, self._kind_of(kinds), dim)

    def _stacked_within(self, values: list[Any], dim: int) -> Any:
        return Leaf(self.backend, self.key, self.column).stack_with_gaps(values, dim)

    def _kind_of(self, kinds: list[Kind]) -> Kind:
        """The column's, or else one that holds all of these."""
        if (kind := self.kind).dtype is None and kinds:
            dtypes = {other.dtype for other in kinds if 0 not in other.sizes} or {kinds[0].dtype}
            kind = Kind(functools.reduce(self.backend.promoted, dtypes), kinds[0].sizes)
        if others := {len(other.sizes) for other in kinds} - {len(kind.sizes)}:
            raise ValueError(
                f"{describe(self.key)} has a value of {others.pop()} dimensions, but its column's "
                f"have {len(kind.sizes)}; only their sizes may vary, so reshape it"
            )
        return kind

    def _conformed(self, array: Any, dtype: Any) -> Any:
        if self.is_declared:
            array = self.backend.narrowed(array, dtype)
        return self.backend.conform(array, dtype, array.shape, self.key, ())


def _is_nothing(value: Any) -> bool:
    """An empty list has no dtype, and stands for any number of dimensions."""
    return value is ABSENT or (isinstance(value, list | tuple) and not value)
