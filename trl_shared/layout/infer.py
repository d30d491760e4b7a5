"""Works out the structure and the columns of rows from the first data that has their keys."""

import ast
from collections import OrderedDict
from collections.abc import Callable, Container, Sequence
from typing import Any

from trl_shared.layout.classes import is_named_tuple, remember_class
from trl_shared.layout.keys import Key, describe
from trl_shared.layout.leaves import Leaf, Text
from trl_shared.layout.ragged_keys import RaggedKeys
from trl_shared.layout.values import sequences
from trl_shared.layout.values.backend import Backend
from trl_shared.layout.values.casts import COMPLEX, REAL, Shape, first_item, kind_of, name_of
from trl_shared.layout.values.fields import named_fields
from trl_shared.layout.values.ragged import VARIES, Ragged
from trl_shared.ring.schema import MAX_COLUMNS, RAGGED, TEXT, Column, Settings, name_of_key

MAX_DEPTH = 32
MAX_CONTAINERS = 4 * MAX_COLUMNS
OBJECT = "object"  # in `dtypes`, for a column of non-tensor values
_WHOLE = {"kind": "whole", "wrapped": True}

# Picks, from the dimensions of a value or of a TensorDict, those that lie within a transition.
WithinRow = Callable[[Sequence[Any], Key], list[Any]]


def declared_dtype(settings: Settings, key: Key) -> str | None:
    """What `dtypes` gives the key, or the nearest key above it."""
    name = name_of_key(key)
    return next((d for outer, d in reversed(settings.dtypes) if name[: len(outer)] == outer), None)


class Inference:
    """Makes the records that `tree.from_record` reads, and then their columns.

    Args:
        tensordicts: store dicts as TensorDicts.
        integers: keys whose values were Python's integers before a transform made them tensors.
    """

    def __init__(
        self,
        backend: Backend,
        settings: Settings,
        tensordicts: bool,
        ragged: RaggedKeys,
        integers: Container[Key] = (),
    ) -> None:
        self._backend, self._settings, self._ragged = backend, settings, ragged
        self._tensordicts, self._integers = tensordicts, integers
        self._firsts: dict[Key, type] = {}  # the type of each leaf's first number
        self._containers = 0

    def record(
        self,
        data: Any,
        within_row: WithinRow,
        length: Callable[[], int | None],
        key: Key = (),
        outer: dict[str, Any] | None = None,
    ) -> Any:
        """The record of `data`, which lies under `key`.

        Args:
            length: gives the size of the data's first leading dimension, or None if it has none.
            outer: the record of the TensorDict that holds `data`, if one does.
        """
        self._within_row, self._length = within_row, length
        return self._record(data, key, outer)

    def _record(self, data: Any, key: Key, outer: dict[str, Any] | None) -> Any:
        backend = self._backend
        is_object = declared_dtype(self._settings, key) == OBJECT
        if not is_object and self._is_keyed(data, key, outer is not None):
            self._count_container(key)
            return self._keyed(data, key, outer)
        is_ragged = key in self._ragged or bool(outer and outer.get("varies"))
        if outer is None and not is_object and (items := self._items(data, key)):
            self._count_container(key)
            return self._ordered(type(data), *items, key)
        self._firsts[key] = type(first_item(data))
        if len(self._firsts) > MAX_COLUMNS:
            raise ValueError(f"a row can hold {MAX_COLUMNS:,} tensors at most; join some into one")
        if not (is_object or backend.is_text(data)):
            return {"kind": "ragged"} if is_ragged else None
        is_whole = outer is not None and (outer.get("varies") or key in self._ragged.uneven)
        return _WHOLE if is_whole else {"kind": "text", "wrapped": outer is not None}

    def _is_keyed(self, data: Any, key: Key, in_tensordict: bool) -> bool:
        if not in_tensordict:
            return self._backend.is_keyed(data)
        if isinstance(data, tuple):
            return self._is_mixed_tuple(data)
        if type(data) is dict:  # a TensorDict could not have its other keys
            return all(isinstance(name, str | tuple) for name in data)
        if self._backend.is_keyed(data):
            return True
        return self._backend.text_shape(data) is None and named_fields(data) is not None

    def _is_mixed_tuple(self, data: tuple[Any, ...]) -> bool:
        """A Tuple observation whose parts make no one array."""
        if not data or sequences.shape_of(data) is not None:
            return False
        if (length := self._length()) is not None:
            return sequences.holds_parts(data, length)
        return any(
            sequences.shape_of(item) or self._backend.is_keyed(item) or isinstance(item, tuple)
            for item in data
        )

    def _items(self, data: Any, key: Key) -> tuple[Sequence[Any], Any] | None:
        """Outside TensorDicts, lists and tuples are containers, unless they hold one array."""
        backend = self._backend
        if backend.starts_with_text(data) and isinstance(data, list):
            return None
        if isinstance(data, list) and backend.is_number(first_item(data)):
            return None
        if key and type(data) in (list, tuple) and self._holds_rows(data):
            return None
        if key and key in self._ragged and isinstance(data, list) and len(data) == self._length():
            return None
        return backend.items(data)

    def _holds_rows(self, data: Sequence[Any]) -> bool:
        if len(data) != self._length():
            return False
        if not sequences.are_batches(data, len(data)):
            return sequences.shape_of(data) is not None or self._backend.starts_with_text(data)
        # Either reading fits. A list of tensors is a part of a pytree, as it is in TorchRL.
        is_arrays = isinstance(data, list) and not self._backend.is_tensor(data[0])
        return is_arrays and sequences.shape_of(data) is not None

    def _count_container(self, key: Key) -> None:
        self._containers += 1
        if len(key) >= MAX_DEPTH or self._containers > MAX_CONTAINERS:
            raise ValueError(
                f"{describe(key)} is past the limit of {MAX_DEPTH} levels of nesting and "
                f"{MAX_CONTAINERS:,} containers; flatten the data"
            )

    def _keyed(self, data: Any, key: Key, outer: dict[str, Any] | None) -> dict[str, Any]:
        header, entries = self._backend.outline(data, key)
        record: dict[str, Any] = {"kind": "tensordict", **header}
        if header:
            record["shape"] = self._within_row(header["shape"], key)
            names = self._within_row(header["names"], key)
            record["names"] = names if any(isinstance(name, str) for name in names) else None
        elif outer is not None or self._tensordicts:
            record |= {"shape": _all_dimensions(outer), "names": None}
        else:
            record["kind"] = "ordered dict" if isinstance(data, OrderedDict) else "dict"

        inner = record if record["kind"] == "tensordict" else None
        if inner and self._varies(inner["shape"], key, outer):
            fixed = outer["shape"] if outer else []
            if outer and self._ragged.has_uneven_members(key):
                return _WHOLE
            inner |= {"shape": fixed, "varies": len(inner["shape"]) - len(fixed), "names": None}
        record["items"] = [
            [checked_name(name, key, inner is not None), self._record(value, (*key, name), inner)]
            for name, value in entries.items()
        ]
        is_outermost = outer and record.get("varies", 0) > outer.get("varies", 0)
        has_text = any(item == _WHOLE for _, item in record["items"])
        return _WHOLE if is_outermost and has_text else record

    def _varies(self, shape: list[int], key: Key, outer: dict[str, Any] | None) -> bool:
        """Whether the dimensions that a TensorDict adds to those around it may differ by row."""
        if VARIES in shape or (outer and outer.get("varies")):
            return True
        is_ragged = key in self._ragged and not self._ragged.has_uneven_members(key)
        return is_ragged and len(shape) > len(_all_dimensions(outer))

    def _ordered(self, cls: type, items: Sequence[Any], context: Any, key: Key) -> dict[str, Any]:
        if issubclass(cls, tuple | list) and not is_named_tuple(cls):
            cls = tuple if issubclass(cls, tuple) else list
        try:
            ast.literal_eval(repr(context))
        except (ValueError, SyntaxError):
            raise TypeError(
                f"{describe(key)} is a {cls.__name__}, whose pytree context is not plain data; "
                "use a dict or a tensorclass"
            ) from None
        return {
            "kind": "sequence",
            "class": remember_class(cls),
            "context": repr(context),
            "items": [self._record(item, (*key, n), None) for n, item in enumerate(items)],
        }

    def column(self, leaf: Leaf, array: Any, shape: Sequence[int]) -> Column:
        """For a leaf of one of the records, whose first values are `array`."""
        if isinstance(leaf, Text):
            return Column(TEXT, 0, (*shape,), TEXT)
        dtype, first = array.kind.dtype if leaf.is_ragged else array.dtype, self._firsts[leaf.key]
        kind = kind_of(dtype)
        if declared := declared_dtype(self._settings, leaf.key):
            dtype = self._backend.dtype_named(declared)
        elif first in (int, float, complex) and kind in (REAL, COMPLEX):
            dtype = self._backend.python_dtype(kind == COMPLEX)
        if leaf.is_ragged:
            return self._ragged_column(leaf.key, array, dtype, (*shape,))
        is_bare = not declared and (first is int or leaf.key in self._integers)
        may_widen = is_bare and name_of(dtype) == "int64"
        return Column(name_of(dtype), dtype.itemsize, (*shape,), may_widen=may_widen)

    def _ragged_column(self, key: Key, values: Ragged, dtype: Any, shape: Shape) -> Column:
        if dtype is None:
            raise ValueError(
                f"the first values of {describe(key)} are empty lists, which have no dtype; pass "
                "empty arrays, or give the key a dtype in dtypes="
            )
        if not (sizes := values.sizes()) and key not in self._ragged:
            raise ValueError(
                f"{describe(key)} is a single number, but lies in a TensorDict whose batch size "
                "varies by row; give it that batch size, or store it beside that TensorDict"
            )
        self._ragged.note_sizes(key, sizes)
        return Column(name_of(dtype), dtype.itemsize, shape, RAGGED, rank=len(sizes), sizes=sizes)


def _all_dimensions(record: dict[str, Any] | None) -> list[int]:
    return [*record["shape"], *[VARIES] * record.get("varies", 0)] if record else []


def checked_name(name: Any, key: Key, in_tensordict: bool) -> Any:
    if type(name) is str or (type(name) in (int, bool) and not in_tensordict):
        return name
    if isinstance(name, str):
        return str.__str__(name)
    raise TypeError(
        f"{describe((*key, name))} has a key of type {type(name).__name__}; use strings as keys"
    )
