"""Works out the structure of a buffer's rows from the first data written to it."""

import ast
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from trl_shared.layout.backend import Backend
from trl_shared.layout.casts import first_item
from trl_shared.layout.classes import is_named_tuple, remember_class
from trl_shared.layout.keys import Key, describe
from trl_shared.ring.schema import MAX_COLUMNS

MAX_DEPTH = 32
MAX_CONTAINERS = 4 * MAX_COLUMNS


class Inference:
    """Makes the records that `tree.from_record` reads.

    Args:
        within_row: picks, from a TensorDict's batch dimensions, those that belong to one row.
        tensordicts: store dicts as TensorDicts.
    """

    def __init__(
        self,
        backend: Backend,
        within_row: Callable[[Sequence[Any], Key], list[Any]],
        tensordicts: bool,
    ) -> None:
        self._backend, self._within_row = backend, within_row
        self._tensordicts = tensordicts
        self._leaves = self._containers = 0

    def record(self, data: Any, key: Key = (), outer: dict[str, Any] | None = None) -> Any:
        """`outer` is the record of the TensorDict that holds `data`, if one does."""
        backend = self._backend
        if backend.is_keyed(data):
            self._count_container(key)
            return self._keyed(data, key, outer)
        is_text = backend.is_text(data)
        is_array = isinstance(data, list) and backend.is_number(first_item(data))
        if outer is None and not (is_array or is_text) and (items := backend.items(data)):
            self._count_container(key)
            return self._ordered(type(data), *items, key)
        self._leaves += 1
        if self._leaves > MAX_COLUMNS:
            raise ValueError(f"a row can hold {MAX_COLUMNS:,} tensors at most; join some into one")
        return {"kind": "text", "wrapped": outer is not None} if is_text else None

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
            record["names"] = names if any(names) else None
        elif outer is not None or self._tensordicts:
            record |= {"shape": outer["shape"] if outer else [], "names": None}
        else:
            record["kind"] = "ordered dict" if isinstance(data, OrderedDict) else "dict"

        inner = record if record["kind"] == "tensordict" else None
        record["items"] = [
            [_checked_name(name, key, inner is not None), self.record(value, (*key, name), inner)]
            for name, value in entries.items()
        ]
        return record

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
            "items": [self.record(item, (*key, number)) for number, item in enumerate(items)],
        }


def _checked_name(name: Any, key: Key, in_tensordict: bool) -> Any:
    if type(name) is str or (type(name) in (int, bool) and not in_tensordict):
        return name
    if isinstance(name, str):
        return str.__str__(name)
    raise TypeError(
        f"{describe((*key, name))} has a key of type {type(name).__name__}; use strings as keys"
    )
