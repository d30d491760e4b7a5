"""How a row's columns nest, and how its containers are taken apart into them."""

import ast
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from trl_shared.layout.backend import Backend, Stack
from trl_shared.layout.keys import Key, describe

ABSENT: Any = object()  # the value of a column that an edit leaves alone


class Leaf:
    def __init__(self, backend: Backend, key: Key, column: int) -> None:
        self.backend, self.key = backend, key
        self.column, self.columns = column, [column]

    def split(self, data: Any, values: list[Any], partial: bool) -> None:
        values[self.column] = data

    def convert(self, value: Any, ndim: int) -> Any:
        """`ndim` is how many dimensions the value should have."""
        return self.backend.as_array(value, self.key)

    def stack(self, values: Sequence[Any], dim: int = 0) -> Any:
        return self.backend.stack(values, self.key, dim)


class Text(Leaf):
    """Its column is `Texts` wherever another's is an array."""

    is_wrapped = False  # in a TensorDict

    def convert(self, value: Any, ndim: int) -> Any:
        return self.backend.as_texts(value, ndim, self.key)

    def stack(self, values: Sequence[Any], dim: int = 0) -> Any:
        if not dim:
            return list(values)
        return self.backend.stack_texts([self.convert(value, 0) for value in values], self.key, dim)


class Keyed:
    """A TensorDict, a tensorclass or a dict. Any of them may be written where one is stored."""

    cls: Any = None  # the class of that name, once it has been looked up

    def __init__(
        self, backend: Backend, key: Key, record: Any, children: dict[Any, "Node"]
    ) -> None:
        self.backend, self.key, self.children = backend, key, children
        self.kind: str = record["kind"]
        self.columns: list[int] = [c for child in children.values() for c in child.columns]
        self.class_name, self.names = record.get("class"), record.get("names")
        # Of one row, after its lanes.
        self.batch_shape = tuple(map(operator.index, record.get("shape", ())))

    def split(
        self, data: Any, values: list[Any], partial: bool, ignored: tuple[str, ...] = ()
    ) -> None:
        """Puts each column's value in `values`. With `partial`, keys may be missing."""
        if isinstance(given := self.backend.entries(data, self.key), Stack):
            return self._split_stack(given, values, partial, ignored)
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
        self, stack: Stack, values: list[Any], partial: bool, ignored: tuple[str, ...]
    ) -> None:
        # Member by member, as a lazy stack hides the keys that only some of them have.
        members = [[ABSENT] * len(values) for _ in stack.members]
        for member, data in zip(members, stack.members, strict=True):
            self.split(data, member, partial, ignored)
        for leaf in (node for node in nodes(self) if isinstance(node, Leaf)):
            parts = [member[leaf.column] for member in members]
            if any(part is not ABSENT for part in parts):
                values[leaf.column] = leaf.stack(parts, stack.dim)


class Ordered:
    """A tuple, a list, a named tuple, or a class registered with torch's pytree."""

    cls: Any = None  # the class of that name, once it has been looked up

    def __init__(self, backend: Backend, key: Key, record: Any, children: list["Node"]) -> None:
        self.backend, self.key, self.children = backend, key, children
        self.columns: list[int] = [c for child in children for c in child.columns]
        self.class_name = str(record["class"])
        self.context = ast.literal_eval(record["context"])

    def split(self, data: Any, values: list[Any], partial: bool) -> None:
        items, context = self.backend.items(data) or (None, None)
        if items is None or len(items) != len(self.children) or context != self.context:
            raise ValueError(
                f"{describe(self.key)} must be a {self.class_name.partition(':')[2]} of "
                f"{len(self.children)} items, as in the buffer's first write, but is a "
                f"{type(data).__name__}" + (f" of {len(items)}" if items is not None else "")
            )
        for child, item in zip(self.children, items, strict=True):
            child.split(item, values, partial)


Node = Leaf | Keyed | Ordered


def from_record(backend: Backend, record: Any, found: list[Leaf], key: Key = ()) -> Node:
    """Adds the leaves to `found`, whose order is that of the columns."""
    if record is None:
        found.append(Leaf(backend, key, len(found)))
        return found[-1]
    if record["kind"] == "text":
        found.append(leaf := Text(backend, key, len(found)))
        leaf.is_wrapped = bool(record["wrapped"])
        return leaf
    items = enumerate(record["items"]) if record["kind"] == "sequence" else record["items"]
    children = {name: from_record(backend, item, found, (*key, name)) for name, item in items}
    if record["kind"] == "sequence":
        return Ordered(backend, key, record, list(children.values()))
    return Keyed(backend, key, record, children)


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
            child = find(node, name if type(name) is tuple else (name,))
            columns[name] = transposed(child, list(map(operator.itemgetter(name), rows)))
        except KeyError:
            return None
    return None if any(column is None for column in columns.values()) else columns
