"""The late columns that some data needs: for its new keys, and for floats among integers."""

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from trl_shared.layout import tree
from trl_shared.layout.codecs import with_codecs
from trl_shared.layout.infer import Inference, checked_name
from trl_shared.layout.keys import Key, describe
from trl_shared.layout.leaves import ABSENT, Leaf
from trl_shared.layout.ragged_keys import RaggedKeys
from trl_shared.layout.splitting import BatchForm, Splitter
from trl_shared.layout.tree import NewValue, Notes
from trl_shared.layout.values import sequences
from trl_shared.layout.values.casts import REAL, kind_of
from trl_shared.ring import growth
from trl_shared.ring.schema import Schema, Settings


class Source(Protocol):
    """The data of an append or of an edit."""

    labelled: bool

    @property
    def leading(self) -> int:
        """How many of its dimensions pick transitions."""

    def split(self, splitter: Splitter, length: int | None = None) -> tuple[list[Any], Notes]: ...

    def within_row(self, dimensions: Sequence[Any], key: Key) -> list[Any]:
        """From a value's dimensions, those that its column has after the lanes."""


class Rows:
    """The `Source` of an append."""

    def __init__(self, data: Any, form: BatchForm, ndim: int) -> None:
        self._data, self._form, self._ndim = data, form, ndim
        self.labelled, self.leading = form.labelled, form.leading(ndim)

    def split(self, splitter: Splitter, length: int | None = None) -> tuple[list[Any], Notes]:
        return splitter.split(self._data, self.leading, self._form.is_list(self._data), length)

    def within_row(self, dimensions: Sequence[Any], key: Key) -> list[Any]:
        return self._form.within_row(dimensions, key, self._ndim)[self._ndim - 1 :]


class _Layout(Protocol):
    schema: Schema
    settings: Settings
    root: tree.Node
    leaves: list[Leaf]


def with_floats(layout: _Layout, values: list[Any]) -> Schema:
    schema = layout.schema
    for leaf, column, value in zip(layout.leaves, layout.schema.columns, values, strict=True):
        is_given = column.may_widen and value is not ABSENT
        if is_given and kind_of(leaf.convert(value, 0).dtype) == REAL:
            schema = growth.widened(schema, leaf.column)
    return schema


def with_keys(
    layout: _Layout,
    new: dict[Key, NewValue],
    values: list[Any],
    source: Source,
    integers: Container[Key] = (),
) -> Schema:
    """`values` are those of the layout's own columns."""
    ragged = RaggedKeys(layout.settings, takes_lists=bool(layout.schema.ragged))

    def attempt() -> Schema:
        inference = Inference(layout.root.backend, layout.settings, False, ragged, integers)
        return _addition(layout, new, values, source, inference)

    addition = with_codecs(ragged.settled(attempt), layout.settings, checks=False)
    return growth.merged(layout.schema, addition)


def _addition(
    layout: _Layout,
    new: dict[Key, NewValue],
    values: list[Any],
    source: Source,
    inference: Inference,
) -> Schema:
    given = [*values, *(found.value for found in new.values() if not found.stacks)]
    given = [part for value in given for part in sequences.values_in(value)]
    length = sequences.batch_length(given) if source.leading else None
    records: dict[Key, dict[str, Any]] = {}
    for key, found in new.items():
        outer = _record_of(layout.root, key[:-1], records, found.is_field)
        in_tensordict = outer["kind"] == "tensordict"
        own_length = length
        if found.stacks:
            has_lanes = source.leading > len(found.stacks)
            own_length = (
                sequences.batch_length([*sequences.values_in(found.value)]) if has_lanes else None
            )
        record = inference.record(
            found.value,
            partial(_within_row, source, found),
            partial(_same, own_length),
            key,
            outer if in_tensordict else None,
        )
        outer["items"].append([checked_name(key[-1], key[:-1], in_tensordict), record])

    leaves: list[Leaf] = []
    root = tree.from_record(layout.root.backend, records[()], leaves)
    columns, lanes = [], layout.schema.lanes
    counted = len(source.within_row([None] * source.leading, ()))  # as an edit's leading ones
    for leaf in leaves:
        leaf.ndim = len(lanes)
    for leaf, value in zip(
        leaves, source.split(Splitter(root, leaves, False), length)[0], strict=True
    ):
        array = leaf.convert(value, source.leading + max(0, leaf.batch_ndim - counted))
        shape = *lanes, *source.within_row(array.shape, leaf.key)
        columns.append(inference.column(leaf, array, shape))
    return replace(layout.schema, columns=tuple(columns), structure=records[()], late=())


def _same(length: int | None) -> int | None:
    return length


def _within_row(source: Source, found: NewValue, dimensions: Sequence[Any], key: Key) -> list[Any]:
    stacked = list(dimensions)
    for stack in reversed(found.stacks):
        stacked.insert(stack.dim, len(stack.members))
    return source.within_row(stacked, key)


def _record_of(
    root: tree.Node, key: Key, records: dict[Key, dict[str, Any]], is_field: bool
) -> dict[str, Any]:
    """That of a container that the buffer has, holding only what is new."""
    if key not in records:
        node = root
        for name in key:
            node = node.children[name] if isinstance(node, tree.Keyed) else node
        if not isinstance(node, tree.Keyed) or (node.class_name and not is_field):
            raise KeyError(
                f"{describe(key)} is a tuple or a tensorclass, or lies in a tuple, and so cannot "
                "gain keys; put them in the first write"
            )
        records[key] = {"kind": node.kind, "shape": list(node.batch_shape), "items": []}
        if node.varies:
            records[key]["varies"] = node.varies
        if node.class_name:
            records[key]["class"] = node.class_name
        if key:
            _record_of(root, key[:-1], records, True)["items"].append([key[-1], records[key]])
    return records[key]
