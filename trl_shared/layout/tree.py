"""How a row's columns nest, and how its containers are taken apart into them."""

import ast
import operator
from collections.abc import Container, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast

from trl_shared.layout.classes import class_name
from trl_shared.layout.keys import Key, describe
from trl_shared.layout.leaves import ABSENT, Leaf, RaggedLeaf, Text, Whole
from trl_shared.layout.values.backend import Backend, Stack
from trl_shared.layout.values.casts import Uneven
from trl_shared.ring.schema import Schema


class NewValue(NamedTuple):
    """What some data has under a key that the tree lacks."""

    value: Any
    stacks: tuple[Stack, ...]  # it is in one member of each of these, the outermost first
    is_field: bool  # of a tensorclass, which had None for it before


class Notes:
    """How the data of one call differs from the tree."""

    def __init__(self, ignored: Container[Key] = ()) -> None:
        self.ignored = ignored  # the keys that are not worth a note
        self.new: dict[Key, NewValue] = {}
        self.gaps: set[int] = set()  # the columns that some or all of its rows lack
        self.stacks: tuple[Stack, ...] = ()  # those that are being taken apart


class _Container:
    cls: Any = None  # the class of its `class_name`, once that has been looked up

    @cached_property
    def leaves(self) -> list[Leaf]:
        return [node for node in nodes(cast("Node", self)) if isinstance(node, Leaf)]

    @cached_property
    def is_ragged(self) -> bool:
        return any(leaf.is_ragged for leaf in self.leaves)

    @cached_property
    def columns(self) -> list[int]:
        return [leaf.column for leaf in self.leaves]


class Keyed(_Container):
    """A TensorDict, a tensorclass or a dict. Any of them may be written where one is stored."""

    def __init__(
        self, backend: Backend, key: Key, record: Any, children: dict[Any, "Node"]
    ) -> None:
        self.backend, self.key, self.children = backend, key, children
        self.kind: str = record["kind"]
        self.class_name, self.names = record.get("class"), record.get("names")
        # Of one row, after its lanes.
        self.batch_shape = tuple(map(operator.index, record.get("shape", ())))
        self.varies = operator.index(record.get("varies", 0))  # how many more dimensions do

    def split(self, data: Any, values: list[Any], notes: Notes) -> None:
        """Puts each column's value in `values`."""
        if isinstance(data, list | tuple) and self._holds_rows(data):
            return split_stack(self, Stack(data, 0), values, notes)
        if isinstance(given := self.backend.entries(data, self.key), Stack):
            return split_stack(self, given, values, notes)
        for name, child in self.children.items():
            if name in given:
                child.split(given[name], values, notes)
            else:
                notes.gaps.update(child.columns)
        for name in given:
            if name in self.children or (key := (*self.key, name)) in notes.ignored:
                continue
            if key not in notes.new and not self.backend.is_empty(value := given[name]):
                is_field = class_name(type(data)) == self.class_name
                notes.new[key] = NewValue(value, notes.stacks, is_field)

    def _holds_rows(self, data: Sequence[Any]) -> bool:
        """Rather than this container's own items, as a Tuple observation does."""
        if not self.key or hasattr(data, "_fields"):
            return False
        size = len(self.children)
        are_tuples = all(isinstance(item, tuple) and len(item) == size for item in data)
        is_nested = isinstance(self.children.get("0"), Keyed)
        return "0" not in self.children or len(data) != size or (are_tuples and not is_nested)


def split_stack(node: "Node", stack: Stack, values: list[Any], notes: Notes) -> None:
    """Member by member, as each may have keys that the others lack."""
    members, outer = [[ABSENT] * len(values) for _ in stack.members], notes.stacks
    notes.stacks = (*outer, stack)
    for member, data in zip(members, stack.members, strict=True):
        node.split(data, member, notes)
    notes.stacks = outer
    for leaf in node.leaves:
        join = leaf.stack_with_gaps if leaf.column in notes.gaps else leaf.stack
        try:
            values[leaf.column] = join([member[leaf.column] for member in members], stack.dim)
        except Uneven as error:
            error.is_meant |= stack.is_lazy
            raise


class Ordered(_Container):
    """A tuple, a list, a named tuple, or a class registered with torch's pytree."""

    def __init__(self, backend: Backend, key: Key, record: Any, children: list["Node"]) -> None:
        self.backend, self.key, self.children = backend, key, children
        self.class_name = str(record["class"])
        self.context = ast.literal_eval(record["context"])

    def split(self, data: Any, values: list[Any], notes: Notes) -> None:
        items, context = self.backend.items(data) or (None, None)
        if items is None or len(items) != len(self.children) or context != self.context:
            raise ValueError(
                f"{describe(self.key)} must be a {self.class_name.partition(':')[2]} of "
                f"{len(self.children)} items, as in the buffer's first write, but is a "
                f"{type(data).__name__}" + (f" of {len(items)}" if items is not None else "")
            )
        for child, item in zip(self.children, items, strict=True):
            child.split(item, values, notes)


Node = Leaf | Keyed | Ordered


_LEAVES = {"ragged": RaggedLeaf, "text": Text, "whole": Whole}


def from_record(
    backend: Backend, record: Any, found: list[Leaf], key: Key = (), batch_ndim: int = 0
) -> Node:
    """Adds the leaves to `found`, whose order is that of the columns."""
    if record is None or record["kind"] in _LEAVES:
        found.append(
            leaf := (_LEAVES[record["kind"]] if record else Leaf)(backend, key, len(found))
        )
        leaf.batch_ndim = batch_ndim * leaf.is_ragged
        if isinstance(leaf, Text):
            leaf.is_wrapped = bool(record["wrapped"])
        return leaf
    items = enumerate(record["items"]) if record["kind"] == "sequence" else record["items"]
    ndim = len(record.get("shape", ()))
    children = {name: from_record(backend, item, found, (*key, name), ndim) for name, item in items}
    if record["kind"] == "sequence":
        return Ordered(backend, key, record, list(children.values()))
    return Keyed(backend, key, record, children)


def from_schema(backend: Backend, schema: Schema) -> tuple[Node, list[Leaf]]:
    """The root, and each column's leaf. That of a widened column's integers is in no tree."""
    leaves: list[Leaf] = []
    root = from_record(backend, schema.structure, leaves)
    for addition in schema.late:
        if addition.first != len(leaves):
            raise ValueError("the keys and the columns differ in number")
        if (old := addition.widens) is None:
            _graft(root, addition.structure, leaves)
        else:
            leaves.append(leaf := leaves[old])
            leaf.column, leaves[old] = addition.first, Leaf(backend, leaf.key, old)
    return root, leaves


def _graft(node: Node, record: Any, found: list[Leaf]) -> None:
    if not isinstance(node, Keyed):
        raise ValueError(f"{describe(node.key)} is added twice")
    for name, item in record["items"]:
        if name in node.children:
            _graft(node.children[name], item, found)
        else:
            node.children[name] = from_record(
                node.backend, item, found, (*node.key, name), len(node.batch_shape)
            )


def nodes(node: Node) -> Iterator[Node]:
    """`node` and all below it."""
    yield node
    if not isinstance(node, Leaf):
        for child in node.children.values() if isinstance(node, Keyed) else node.children:
            yield from nodes(child)


def find(node: Node, key: Key) -> Node:
    for name in key:
        if not isinstance(node, Keyed) or name not in node.children:
            raise KeyError(f"{describe(key)} is not in this buffer; write it first")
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
            child = find(node, name if type(name) is tuple else (name,))
            columns[name] = transposed(child, list(map(operator.itemgetter(name), rows)))
        except KeyError:
            return None
    return None if any(column is None for column in columns.values()) else columns
