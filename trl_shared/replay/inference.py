"""Works out the structure of a buffer's rows from the first data written to it."""

import ast
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from tensordict import LazyStackedTensorDict, TensorDictBase, is_tensorclass
from torch import Tensor

from trl_shared.replay import tree
from trl_shared.replay.classes import is_named_tuple, remember_class
from trl_shared.replay.texts import is_text
from trl_shared.replay.values import Key, describe, first_item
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
        self, within_row: Callable[[Sequence[Any], Key], list[Any]], tensordicts: bool
    ) -> None:
        self._within_row = within_row
        self._tensordicts = tensordicts
        self._leaves = self._containers = 0

    def record(self, data: Any, key: Key = (), outer: dict[str, Any] | None = None) -> Any:
        """`outer` is the record of the TensorDict that holds `data`, if one does."""
        if tree.is_keyed(data):
            self._count_container(key)
            return self._keyed(data, key, outer)
        if (
            outer is None
            and not (_is_array(data) or is_text(data))
            and (items := tree.items_of(data))
        ):
            self._count_container(key)
            return self._ordered(type(data), *items, key)
        self._leaves += 1
        if self._leaves > MAX_COLUMNS:
            raise ValueError(f"a row can hold {MAX_COLUMNS:,} tensors at most; join some into one")
        return {"kind": "text", "wrapped": outer is not None} if is_text(data) else None

    def _count_container(self, key: Key) -> None:
        self._containers += 1
        if len(key) >= MAX_DEPTH or self._containers > MAX_CONTAINERS:
            raise ValueError(
                f"{describe(key)} is past the limit of {MAX_DEPTH} levels of nesting and "
                f"{MAX_CONTAINERS:,} containers; flatten the data"
            )

    def _keyed(self, data: Any, key: Key, outer: dict[str, Any] | None) -> dict[str, Any]:
        record: dict[str, Any] = {"kind": "tensordict"}
        if is_tensorclass(data):
            record["class"] = remember_class(type(data))
        data = tree.unwrapped(data, key)
        if isinstance(data, TensorDictBase):
            record["shape"] = self._within_row(data.batch_size, key)
            names = self._within_row(data.names, key)
            record["names"] = names if any(names) else None
        elif outer is not None or self._tensordicts:
            record |= {"shape": outer["shape"] if outer else [], "names": None}
        else:
            record["kind"] = "ordered dict" if isinstance(data, OrderedDict) else "dict"

        inner = record if record["kind"] == "tensordict" else None
        record["items"] = [
            [_checked_name(name, key, inner is not None), self.record(value, (*key, name), inner)]
            for name, value in _entries(data, key).items()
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


def _entries(data: Any, key: Key) -> Any:
    if not isinstance(data, LazyStackedTensorDict):
        return tree.entries_of(data, key)
    # Reading a lazy stack's tensors would stack them, and only its containers matter here.
    first = _entries(data.tensordicts[0], key)
    return {
        name: data.get(name) if tree.is_keyed(value) else value for name, value in first.items()
    }


def _is_array(data: Any) -> bool:
    """A list of plain numbers is one array; a list of anything else is a container."""
    item = first_item(data)
    is_number = isinstance(item, int | float | complex) or getattr(item, "shape", None) == ()
    return isinstance(data, list) and is_number and not isinstance(item, Tensor)


def _checked_name(name: Any, key: Key, in_tensordict: bool) -> Any:
    if type(name) is str or (type(name) in (int, bool) and not in_tensordict):
        return name
    if isinstance(name, str):
        return str.__str__(name)
    raise TypeError(
        f"{describe((*key, name))} has a key of type {type(name).__name__}; use strings as keys"
    )
