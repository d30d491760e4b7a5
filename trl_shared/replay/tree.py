"""How a row's columns nest: takes containers apart into columns, and puts them together again."""

import ast
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase, is_tensorclass
from tensordict.utils import is_non_tensor
from torch import Tensor

from trl_shared.replay import _compat, texts
from trl_shared.replay.classes import find_class, is_named_tuple
from trl_shared.replay.values import Key, as_tensor, describe, stack

ABSENT: Any = object()  # the value of a column that an edit leaves alone

Tensors = Sequence[Tensor] | Mapping[int, Tensor]  # by column


class Leaf:
    def __init__(self, key: Key, column: int) -> None:
        self.key = key
        self.column = column
        self.columns = [column]

    def split(self, data: Any, values: list[Any], partial: bool) -> None:
        values[self.column] = data

    def build(self, tensors: Tensors, lead: torch.Size) -> Any:
        return tensors[self.column]

    def convert(self, value: Any, ndim: int) -> Any:
        """`ndim` is how many dimensions it should have."""
        return as_tensor(value, self.key)

    def stack(self, values: Sequence[Any], dim: int = 0) -> Any:
        return stack(values, self.key, dim)


class Text(Leaf):
    """Its column is `Texts` wherever another's is a tensor."""

    def __init__(self, key: Key, column: int, is_wrapped: bool) -> None:
        super().__init__(key, column)
        self._is_wrapped = is_wrapped  # in a TensorDict

    def build(self, tensors: Any, lead: torch.Size) -> Any:
        values = tensors[self.column]
        return values.as_non_tensor() if self._is_wrapped else values.as_array()

    def convert(self, value: Any, ndim: int) -> Any:
        return texts.as_texts(value, ndim, describe(self.key))

    def stack(self, values: Sequence[Any], dim: int = 0) -> Any:
        if not dim:
            return list(values)
        return texts.stacked([self.convert(value, 0) for value in values], dim, describe(self.key))


class Keyed:
    """A TensorDict, a tensorclass or a dict. Any of them may be written where one is stored."""

    def __init__(self, key: Key, record: dict[str, Any], children: dict[Any, "Node"]) -> None:
        self.key = key
        self.kind: str = record["kind"]
        self.children = children
        self.columns: list[int] = [c for child in children.values() for c in child.columns]
        self.class_name = record.get("class")
        self.batch_shape = torch.Size(record.get("shape", ()))  # of one row, after its lanes
        self.names = record.get("names")

    def split(
        self, data: Any, values: list[Any], partial: bool, ignored: tuple[str, ...] = ()
    ) -> None:
        """Puts each column's value in `values`. With `partial`, keys may be missing."""
        given: Mapping[Any, Any]
        if type(data) is TensorDict:
            given = _compat.entries(data)
        elif isinstance(data := unwrapped(data, self.key), LazyStackedTensorDict):
            return self._split_stack(data, values, partial, ignored)
        else:
            given = entries_of(data, self.key)

        for name, child in self.children.items():
            if name in given:
                child.split(given[name], values, partial)
            elif not partial:
                raise KeyError(
                    f"{describe(child.key)} is missing; every write needs all the keys that "
                    "the buffer's first write had"
                )
        for name in given:
            if name not in self.children and name not in ignored:
                raise KeyError(
                    f"{describe((*self.key, name))} is not in this buffer, whose first write had "
                    f"the keys {list(self.children)[:20]} here; leave it out, or start a new buffer"
                )

    def _split_stack(
        self, data: Any, values: list[Any], partial: bool, ignored: tuple[str, ...]
    ) -> None:
        # Member by member, as a lazy stack hides the keys that only some of them have.
        members = [[ABSENT] * len(values) for _ in data.tensordicts]
        for member, tensordict in zip(members, data.tensordicts, strict=True):
            self.split(tensordict, member, partial, ignored)
        for leaf in (node for node in nodes(self) if isinstance(node, Leaf)):
            parts = [member[leaf.column] for member in members]
            if any(part is not ABSENT for part in parts):
                values[leaf.column] = leaf.stack(parts, data.stack_dim)

    def build(self, tensors: Tensors, lead: torch.Size) -> Any:
        values = {}
        for name, child in self.children.items():
            values[name] = (
                tensors[child.column] if type(child) is Leaf else child.build(tensors, lead)
            )
        if self.kind == "dict":
            return values
        if self.kind == "ordered dict":
            return OrderedDict(values)
        names = self.names and [*[None] * len(lead), *self.names]
        batch_size = lead + self.batch_shape if self.batch_shape else lead
        tensordict = _compat.new_tensordict(values, batch_size, names)
        return _compat.new_tensorclass(self.cls, tensordict) if self.class_name else tensordict

    @cached_property
    def cls(self) -> type:
        return find_class(str(self.class_name))


class Ordered:
    """A tuple, a list, a named tuple, or a class registered with torch's pytree."""

    def __init__(self, key: Key, record: dict[str, Any], children: list["Node"]) -> None:
        self.key = key
        self.children = children
        self.columns: list[int] = [c for child in children for c in child.columns]
        self.class_name = str(record["class"])
        self.context = ast.literal_eval(record["context"])

    def split(self, data: Any, values: list[Any], partial: bool) -> None:
        items, context = items_of(data) or (None, None)
        if items is None or len(items) != len(self.children) or context != self.context:
            raise ValueError(
                f"{describe(self.key)} must be a {self.class_name.partition(':')[2]} of "
                f"{len(self.children)} items, as in the buffer's first write, but is a "
                f"{type(data).__name__}" + (f" of {len(items)}" if items is not None else "")
            )
        for child, item in zip(self.children, items, strict=True):
            child.split(item, values, partial)

    def build(self, tensors: Tensors, lead: torch.Size) -> Any:
        items = [child.build(tensors, lead) for child in self.children]
        if is_named_tuple(self.cls):
            return self.cls._make(items)
        return _compat.PYTREE_NODES[self.cls].unflatten_fn(items, self.context)

    @cached_property
    def cls(self) -> Any:
        return find_class(self.class_name)


Node = Leaf | Keyed | Ordered


def from_record(record: Any, found: list[Leaf], key: Key = ()) -> Node:
    """Adds the leaves to `found`, whose order is that of the columns."""
    if record is None:
        found.append(Leaf(key, len(found)))
        return found[-1]
    if record["kind"] == "text":
        found.append(Text(key, len(found), bool(record["wrapped"])))
        return found[-1]
    if record["kind"] == "sequence":
        items = [from_record(item, found, (*key, i)) for i, item in enumerate(record["items"])]
        return Ordered(key, record, items)
    children = {name: from_record(item, found, (*key, name)) for name, item in record["items"]}
    return Keyed(key, record, children)


def nodes(node: Node) -> Iterator[Node]:
    """`node` and all below it."""
    yield node
    if not isinstance(node, Leaf):
        for child in node.children.values() if isinstance(node, Keyed) else node.children:
            yield from nodes(child)


def find(node: Node, key: Key) -> Node:
    for name in key:
        if not isinstance(node, Keyed) or name not in node.children:
            raise KeyError(f"{describe(key)} is not in this buffer; its first write fixed the keys")
        node = node.children[name]
    return node


def transposed(node: Node, rows: list[Any]) -> Any:
    """Plain dicts with the same keys as one dict of lists, which is quicker to split. Or None."""
    if isinstance(node, Leaf):
        return rows
    if not isinstance(node, Keyed) or set(map(type, rows)) != {dict}:
        return None
    if len(set(map(len, rows))) > 1:
        return None
    columns = {}
    for name in rows[0]:
        try:
            child, values = (
                find(node, name if type(name) is tuple else (name,)),
                map(itemgetter(name), rows),
            )
            columns[name] = transposed(child, list(values))
        except KeyError:
            return None
    return None if any(column is None for column in columns.values()) else columns


def is_keyed(data: Any) -> bool:
    is_container = isinstance(data, Mapping | TensorDictBase) or is_tensorclass(data)
    return is_container and not is_non_tensor(data)


def unwrapped(data: Any, key: Key) -> Any:
    """A tensorclass's TensorDict; other keyed containers as they are."""
    if type(data) is dict:
        return data
    if not is_keyed(data):
        raise TypeError(
            f"{describe(key)} must be a TensorDict or a dict, not a {type(data).__name__}; "
            "several rows go in a list, and tuples need SharedReplayBuffer(..., fields=...)"
        )
    if not is_tensorclass(data):
        return data
    tensordict, others = _compat.tensorclass_parts(data)
    for name, value in others.items():
        if value is not None:
            raise TypeError(f"{describe((*key, name))} is not a tensor; make it one, or None")
    return tensordict


def entries_of(data: Any, key: Key) -> Mapping[Any, Any]:
    """As in a TensorDict, a tuple among a dict's keys is a path."""
    given = data if type(data) is dict else dict(data.items())
    if tuple not in map(type, given):
        return given
    groups: dict[Any, dict[Key, Any]] = {}
    for name, value in given.items():
        head, *rest = name if isinstance(name, tuple) and name else (name,)
        group = groups.setdefault(head, {})
        if group and (not rest or () in group):
            raise KeyError(f"{describe((*key, head))} is given twice; use one form of its key")
        group[tuple(rest)] = value
    return {name: group.get((), group) for name, group in groups.items()}


def items_of(data: Any) -> tuple[Sequence[Any], Any] | None:
    """The items of an ordered container, and what else its class needs to rebuild it."""
    if isinstance(data, tuple | list):
        return data, None
    if type(data) in _compat.PYTREE_NODES and not is_keyed(data) and not is_non_tensor(data):
        return _compat.PYTREE_NODES[type(data)].flatten_fn(data)
    return None
