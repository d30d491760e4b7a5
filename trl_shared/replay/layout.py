"""A schema as torch sees it: turns users' data into a ring's columns, and columns into data."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from itertools import starmap
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from trl_shared.replay import tree
from trl_shared.replay._compat import empty_strided
from trl_shared.replay.allocation import Recipe, Shape, keep, recipe
from trl_shared.replay.blocks import current_block
from trl_shared.replay.express import express
from trl_shared.replay.inference import Inference
from trl_shared.replay.recycling import Recycler
from trl_shared.replay.texts import Texts
from trl_shared.replay.values import (
    Key,
    as_key,
    conform,
    describe,
    dtype_to_store,
)
from trl_shared.ring.schema import LZ4, TEXT, Column, Schema, Settings

# What a TensorDict buffer adds to the rows that it returns, and ignores in those that it gets.
LABELS = ("index", "index_generation")
# What a damaged record of a schema can raise.
FLAWS = AttributeError, KeyError, RecursionError, SyntaxError, TypeError, ValueError


class Form(NamedTuple):
    """How the data of one call holds its rows."""

    batched: bool = True  # False for one row with no dimension for it
    time_dim: int = 0  # the dimension that rows lie along
    labelled: bool = False
    tensordicts: bool = False  # whether dicts become TensorDicts even without labels


class Layout:
    def __init__(self, schema: Schema) -> None:
        """Raises one of `FLAWS` if the schema contradicts itself."""
        self.schema = schema
        self.lanes = schema.lanes
        self.lane_count = math.prod(schema.lanes)
        self.leaves: list[tree.Leaf] = []
        self.root = tree.from_record(schema.structure, self.leaves)
        self.dtypes = [_dtype(column) for column in schema.columns]
        self.shapes = [column.shape for column in schema.columns]
        _check_tree(self.root, schema)
        self.is_tensordict = (
            isinstance(self.root, tree.Keyed)
            and self.root.kind == "tensordict"
            and not self.root.class_name
        )
        self.batch_shape = getattr(self.root, "batch_shape", ())  # of one row, after its lanes
        self.express = express(self.root, self.dtypes, self.shapes)
        keys = [leaf.key for leaf in self.leaves]
        self._columns: dict[Any, int] = {key: column for column, key in enumerate(keys)}
        self._columns |= {key[0]: column for key, column in self._columns.items() if len(key) == 1}
        self._specs = list(zip(self.dtypes, self.shapes, keys, strict=True))
        self._in_rings = list(map(self._in_ring, schema.columns, self.dtypes))
        self.drop_spares()

    def drop_spares(self) -> None:
        """Frees the memory that is kept for samples."""
        self._recyclers = [Recycler() for _ in self.schema.columns]
        self._makers: dict[tuple[Shape, bool], list[Callable[[], Tensor]]] = {}

    def _in_ring(self, column: Column, dtype: torch.dtype) -> tuple[torch.dtype, tuple[int, ...]]:
        if not column.codec:
            return dtype, column.shape
        return torch.int64, (*(column.shape if column.codec == TEXT else self.lanes), 2)

    @classmethod
    def infer(
        cls, data: Any, settings: Settings, form: Form, doubles: Container[Key] = ()
    ) -> "Layout":
        """The layout that `data` would give an empty buffer; `doubles` keep Python floats whole."""
        is_list = form.batched and isinstance(data, list)
        added = [None] * (is_list or not form.batched)

        def within_row(dimensions: Sequence[Any], key: Key) -> list[Any]:
            return _time_first([*added, *dimensions], settings.ndim, form, key)[settings.ndim :]

        first = data[0] if is_list else data
        if form.labelled:
            tree.unwrapped(first, ())  # refuses what cannot carry labels
        structure = Inference(within_row, form.labelled or form.tensordicts).record(first)
        if form.labelled and "class" not in structure:
            structure["items"] = [item for item in structure["items"] if item[0] not in LABELS]

        leaves: list[tree.Leaf] = []
        root = tree.from_record(structure, leaves)
        values = _gather(root, leaves, data, form)
        originals = _split(root, len(leaves), first, form)
        columns = []
        for leaf, value, original in zip(leaves, values, originals, strict=True):
            tensor = leaf.convert(value, max(settings.ndim, form.time_dim + 1) - (not form.batched))
            shape = [*[1] * (not form.batched), *tensor.shape]
            shape = _time_first(shape, settings.ndim, form, leaf.key)
            if isinstance(leaf, tree.Text):
                columns.append(Column(TEXT, 0, (*shape[1:],), TEXT))
                continue
            dtype = tensor.dtype if leaf.key in doubles else dtype_to_store(original, tensor)
            columns.append(Column(str(dtype).removeprefix("torch."), dtype.itemsize, (*shape[1:],)))
        lanes = columns[0].shape[: settings.ndim - 1] if columns else ()
        return cls.fitted(settings, Schema(0, lanes, tuple(columns), structure))

    @classmethod
    def fitted(cls, settings: Settings, schema: Schema) -> "Layout":
        """Such rows in a buffer with these settings, which say how many and what to compress."""
        root = tree.from_record(schema.structure, [])
        try:
            wanted = {c for key in settings.compress for c in tree.find(root, key).columns}
        except KeyError as error:
            raise KeyError(
                f"compress= names a key that the rows lack ({error.args[0].partition(' is not')[0]}"
                "); list keys of the data, as in compress=['pixels', ('next', 'pixels')]"
            ) from None
        columns = tuple(
            column if column.codec == TEXT else replace(column, codec=LZ4 * (number in wanted))
            for number, column in enumerate(schema.columns)
        )
        return cls(Schema.fitted(settings, schema.lanes, columns, schema.structure))

    def column_of(self, key: Any) -> int | None:
        """The column under a key, nested or not, if there is one."""
        return self._columns.get(key if type(key) is str else as_key(key))

    def columns_of(self, data: Any, form: Form) -> tuple[list[Tensor], int]:
        """A batch as one checked tensor per column, and its number of rows."""
        values = _gather(self.root, self.leaves, data, form)
        tensors = [
            leaf.convert(value, form.batched + len(shape))
            for value, leaf, shape in zip(values, self.leaves, self.shapes, strict=True)
        ]
        if form.batched:
            tensors = [
                _transposed(tensor, form.time_dim, leaf.key)
                for tensor, leaf in zip(tensors, self.leaves, strict=True)
            ]
        lead = (len(tensors[0]),) if form.batched else ()
        tensors = [
            conform(tensor, dtype, lead + shape, key, len(lead))
            for tensor, (dtype, shape, key) in zip(tensors, self._specs, strict=True)
        ]
        return tensors, lead[0] if lead else 1

    def split_edit(self, data: Any, labelled: bool) -> dict[int, Any]:
        """The columns that `data` has, unchecked."""
        values = _split(self.root, len(self.leaves), data, Form(labelled=labelled), partial=True)
        return {column: value for column, value in enumerate(values) if value is not tree.ABSENT}

    def conform(self, column: int, value: Tensor, shape: tuple[int, ...]) -> Tensor:
        dtype, row, key = self._specs[column]
        return conform(value, dtype, shape, key, max(0, len(shape) - len(row)))

    def _recipes(self, lead: Shape, by_lane: bool) -> list[Recipe]:
        skip = len(self.lanes) * by_lane
        return [recipe(lead + shape[skip:], dtype) for dtype, shape in self._in_rings]

    def makers(self, lead: Shape, by_lane: bool = False) -> list[Callable[[], Tensor]]:
        """For samples, which come again and again in one shape."""
        if (makers := self._makers.get((lead, by_lane))) is None:
            makers = list(map(Recycler.maker, self._recyclers, self._recipes(lead, by_lane)))
            keep(self._makers, (lead, by_lane), makers)
        return makers

    def allocate_sample(self, lead: Shape, by_lane: bool = False) -> list[Tensor]:
        if current_block.get():
            return self.allocate(lead, None, by_lane)
        return [make() for make in self.makers(lead, by_lane)]

    def allocate(
        self, lead: tuple[int, ...], columns: Sequence[int] | None = None, by_lane: bool = False
    ) -> list[Tensor]:
        """Room for rows, or with `by_lane` for single transitions, as the ring holds them."""
        recipes = self._recipes(lead, by_lane)
        if columns is not None:
            recipes = [recipes[column] for column in columns]
        elif (block := current_block.get()) and not self.schema.coded:
            cut = [block.new(dtype, shape) for shape, _, dtype in recipes]
            if all(tensor is not None for tensor in cut):
                return cast(list[Tensor], cut)
        return list(starmap(empty_strided, recipes))


def clean(data: Any, ndim: int, batched: bool, stored: Layout | None) -> Any:
    """Dicts, arrays and lists of rows as the TensorDict that they stand for."""
    form = Form(batched, labelled=True)
    doubles = {key for dtype, _, key in stored._specs if dtype is torch.float64} if stored else ()
    layout = Layout.infer(data, Settings(1, ndim), form, doubles)
    tensors, rows = layout.columns_of(data, form)
    return layout.root.build(tensors, torch.Size([rows] * form.batched + [*layout.lanes]))


def _gather(root: tree.Node, leaves: list[tree.Leaf], data: Any, form: Form) -> list[Any]:
    if not (form.batched and isinstance(data, list)):
        return _split(root, len(leaves), data, form)
    if (columns := tree.transposed(root, data)) is not None:
        values = _split(root, len(leaves), columns, form)
        return [leaf.stack(values[leaf.column]) for leaf in leaves]
    rows = [_split(root, len(leaves), row, form) for row in data]
    return [leaf.stack([row[leaf.column] for row in rows]) for leaf in leaves]


def _split(root: tree.Node, count: int, data: Any, form: Form, partial: bool = False) -> list[Any]:
    values = [tree.ABSENT] * count
    if form.labelled and type(root) is tree.Keyed:
        root.split(data, values, partial, LABELS)
    else:
        root.split(data, values, partial)
    return values


def _time_first(dimensions: list[Any], ndim: int, form: Form, key: Key) -> list[Any]:
    if len(dimensions) < (needed := max(ndim, form.time_dim + 1)):
        raise _too_few_dimensions(len(dimensions), needed, key, form.batched)
    dimensions[0], dimensions[form.time_dim] = dimensions[form.time_dim], dimensions[0]
    return dimensions


def _transposed(tensor: Tensor, time_dim: int, key: Key) -> Tensor:
    if tensor.ndim <= time_dim:
        raise _too_few_dimensions(tensor.ndim, time_dim + 1, key)
    return tensor.transpose(0, time_dim) if time_dim else tensor


def _too_few_dimensions(found: int, needed: int, key: Key, batched: bool = True) -> ValueError:
    if not batched:
        found, needed = found - 1, needed - 1
    return ValueError(
        f"{describe(key)} has {found} batch dimensions, but needs {needed}; set the batch_size of "
        "a TensorDict, and use add() for one row and extend() for several"
    )


def _check_tree(root: tree.Node, schema: Schema) -> None:
    if root.columns != list(range(len(schema.columns))):
        raise ValueError("the keys and the columns differ in number")
    for node in tree.nodes(root):
        if isinstance(node, tree.Leaf) and (type(node) is tree.Text) != (
            schema.columns[node.column].codec == TEXT
        ):
            raise ValueError(
                f"{describe(node.key)} is text in only one of the keys and the columns"
            )
        lead = (*schema.lanes, *getattr(node, "batch_shape", ()))
        for column in node.columns:
            if (shape := schema.columns[column].shape)[: len(lead)] != lead:
                raise ValueError(
                    f"a tensor in {describe(node.key)} has shape {shape} per row, but the batch "
                    f"dimensions around it need it to start with {lead}"
                )


def _dtype(column: Column) -> torch.dtype:
    if column.codec == TEXT:
        return Texts.dtype
    dtype = vars(torch).get(column.dtype)
    if not isinstance(dtype, torch.dtype) or dtype.itemsize != column.itemsize:
        raise ValueError(
            f"{column.dtype!r} is not a dtype of {column.itemsize} bytes in this torch"
        )
    return dtype
