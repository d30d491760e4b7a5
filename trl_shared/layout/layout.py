"""A schema for one array library: turns users' data into a ring's columns."""

import functools
import itertools
from collections.abc import Collection, Container, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from trl_shared.layout import late, tree
from trl_shared.layout.codecs import with_codecs
from trl_shared.layout.infer import Inference, declared_dtype
from trl_shared.layout.keys import Key, as_key, describe
from trl_shared.layout.leaves import ABSENT, Leaf, RaggedLeaf, Text
from trl_shared.layout.matching import FastMatch, fast_match
from trl_shared.layout.ragged_keys import RaggedKeys
from trl_shared.layout.splitting import BatchForm, Splitter
from trl_shared.layout.tree import Notes
from trl_shared.layout.values import sequences
from trl_shared.layout.values.backend import Backend
from trl_shared.layout.values.casts import too_few_dimensions
from trl_shared.layout.values.ragged import Kind, Ragged
from trl_shared.ring.blobs import Blobs
from trl_shared.ring.schema import (
    ADD,
    MAX_COLUMNS,
    RAGGED,
    TEXT,
    VARYING,
    Column,
    Schema,
    Settings,
    name_of_key,
)

__all__ = ["LABELS", "SCHEMA_ERRORS", "BatchForm", "Layout", "NewKeys"]

# What a TensorDict buffer adds to the rows that it returns, and ignores in those that it gets.
LABELS = ("index", "index_generation")
WEIGHT = "priority_weight"  # which a prioritized sampler adds too
# No write needs these, and none adds them to a TensorDict buffer that has rows.
_READ_LABELS = {(name,) for name in (*LABELS, WEIGHT)}
# What a damaged record of a schema can raise.
SCHEMA_ERRORS = AttributeError, KeyError, RecursionError, SyntaxError, TypeError, ValueError

_NO_SETTINGS = Settings(1)
_PLACES = Column("int64", 8, ())
_Self = TypeVar("_Self", bound="Layout")


class NewKeys(KeyError):
    """The data has keys that the layout lacks. Users meet it under `new_keys="error"`."""

    def __init__(self, message: str, keys: Sequence[Key] = ()) -> None:
        super().__init__(message)
        self.keys = keys


class Layout:
    backend = Backend()

    def __init__(self, schema: Schema, settings: Settings = _NO_SETTINGS) -> None:
        """Raises one of `SCHEMA_ERRORS` if the schema contradicts itself."""
        self.schema, self.lanes, self.lane_count = schema, schema.lanes, schema.lane_count
        self.settings, self.ndim = settings, 1 + len(schema.lanes)
        self.root, self.leaves = tree.from_schema(self.backend, schema)
        _check_tree(self.root, self.leaves, schema)
        columns = [
            replace(column, shape=(*self.lanes, 0)) if number in schema.widened else column
            for number, column in enumerate(schema.columns)
        ]
        # Text and ragged arrays have those of their places.
        self.dtypes = [_dtype(self.backend, _PLACES if c.codec in VARYING else c) for c in columns]
        self.shapes = [column.shape for column in columns]
        self.batch_shape = getattr(self.root, "batch_shape", ())  # of one row, after its lanes
        for leaf, column in zip(self.leaves, columns, strict=True):
            leaf.ndim = len(column.shape)
            if isinstance(leaf, Text):
                leaf.inner_ndim = leaf.ndim - len(self.lanes)
            if isinstance(leaf, RaggedLeaf):
                leaf.kind = Kind(_dtype(self.backend, column), column.sizes)
                leaf.is_declared = bool(declared_dtype(settings, leaf.key))
        keys = [leaf.key for leaf in self.leaves]
        self._columns: dict[Any, int] = {key: column for column, key in enumerate(keys)}
        self._columns |= {key[0]: column for key, column in self._columns.items() if len(key) == 1}
        self._specs = list(zip(self.dtypes, self.shapes, keys, strict=True))
        self._declared = {c for c, key in enumerate(keys) if declared_dtype(settings, key)}
        self.splitter = Splitter(self.root, self.leaves)
        self.fast_match = fast_match(self.root, self.dtypes, self.shapes)
        self._matches: dict[int, FastMatch] = {}
        self.ignored: set[Key] = set()  # the new keys that have been dropped

        def is_optional(key: Key) -> bool:
            name = name_of_key(key)
            return key in _READ_LABELS or any(name[: len(k)] == k for k in settings.optional)

        needed = {key for key in keys[: schema.first_count] if not is_optional(key)}
        self.required = {self._columns[key] for key in needed}

    @classmethod
    def infer(
        cls: type[_Self],
        data: Any,
        settings: Settings,
        form: BatchForm,
        integers: Container[Key] = (),
    ) -> _Self:
        """The layout that `data` would give an empty buffer. `integers` is as in `Inference`."""
        backend, ndim, is_list = cls.backend, settings.ndim, form.is_list(data)
        first, leading = data[0] if is_list else data, form.leading(ndim)
        if form.labelled and not backend.is_keyed(first):
            first = backend.entries(first, ())  # refuses what cannot carry labels

        def within_row(dimensions: Sequence[Any], key: Key) -> list[Any]:
            return form.within_row([*[None] * is_list, *dimensions], key, ndim)[ndim - 1 :]

        @functools.cache
        def length() -> int | None:
            if leading == is_list:
                return None
            if isinstance(first, tuple) or not (form.labelled or form.tensordicts):
                lengths = set(itertools.islice(sequences.pytree_lengths(first), MAX_COLUMNS))
                if len(lengths) == 1 and all(lengths):
                    return lengths.pop()
            parts = first if isinstance(first, tuple) else [first]
            values = [value for part in parts for value in sequences.values_in(part)]
            # Outside TensorDicts, a list of arrays may be a part of a pytree, and not its rows.
            arrays = [v for v in values if sequences.is_nested(v) or hasattr(v, "shape")]
            return sequences.batch_length(arrays or values)

        def attempt() -> tuple[Any, list[Column], Notes]:
            tensordicts = form.labelled or form.tensordicts
            inference = Inference(backend, settings, tensordicts, ragged, integers)
            structure = inference.record(first, within_row, length)
            if form.labelled and "class" not in structure:
                structure["items"] = [item for item in structure["items"] if item[0] not in LABELS]

            leaves: list[Leaf] = []
            root = tree.from_record(backend, structure, leaves)
            values, notes = Splitter(root, leaves, warns=False).split(data, leading, is_list)
            columns = []
            for leaf, value in zip(leaves, values, strict=True):
                array = leaf.convert(value, leading + leaf.batch_ndim)
                shape = form.within_row(array.shape, leaf.key, ndim)
                columns.append(inference.column(leaf, array, shape))
            return structure, columns, notes

        structure, columns, notes = (ragged := RaggedKeys(settings)).settled(attempt)
        lanes = columns[0].shape[: ndim - 1] if columns else ()
        layout = cls.fitted(settings, Schema(0, lanes, tuple(columns), structure))
        if settings.new_keys == ADD and layout.new_keys(notes, form.labelled):
            return layout.grown_for(late.Rows(data, form, ndim), integers)
        return layout

    @classmethod
    def fitted(cls: type[_Self], settings: Settings, schema: Schema) -> _Self:
        """Such rows in a buffer with these settings, which say how many and how to encode them."""
        return cls(with_codecs(schema, settings).refitted(settings), settings)

    def grown_for(self: _Self, source: late.Source, integers: Container[Key] = ()) -> _Self:
        """A layout that can hold the new keys and the floats of some data, or this one."""
        layout = self
        while True:
            values, notes = source.split(layout.splitter)
            new = {key: notes.new[key] for key in layout.new_keys(notes, source.labelled)}
            if new:
                schema = late.with_keys(layout, new, values, source, integers)
            elif (schema := late.with_floats(layout, values)) is layout.schema:
                return layout
            layout = type(self)(schema, self.settings)
            layout.ignored = self.ignored

    def column_of(self, key: Any) -> int | None:
        """The column under a key, nested or not, if there is one."""
        if type(key) is str or (type(key) is tuple and key in self._columns):
            return self._columns.get(key)
        return self._columns.get(as_key(key))

    def match_of(self, key: Any) -> FastMatch | None:
        """The `fast_match` for the value of one plain column."""
        if (column := self.column_of(key)) is None or column in self.schema.coded:
            return None
        if column not in self._matches:
            self._matches[column] = fast_match(self.leaves[column], self.dtypes, self.shapes)
        return self._matches[column]

    def columns_of(self, data: Any, form: BatchForm) -> tuple[list[Any], int]:
        """A batch as one checked array per column, and its number of rows."""
        return self.conformed(*self.split(data, form), form)

    def split(self, data: Any, form: BatchForm) -> tuple[list[Any], Notes]:
        ignored = _READ_LABELS if form.labelled else ()
        return self.splitter.split(data, form.leading(self.ndim), form.is_list(data), None, ignored)

    def conformed(self, values: list[Any], notes: Notes, form: BatchForm) -> tuple[list[Any], int]:
        """The rest of `columns_of`."""
        if notes.new or notes.gaps:
            self.check_keys(notes, self.required, form.labelled)
        arrays = list(values)
        lead: tuple[int, ...] | None = None if form.batched else ()
        for column, leaf in enumerate(self.leaves):
            if (value := values[column]) is not ABSENT:
                array = self.convert(column, value, form.batched + leaf.ndim)
                if form.batched and (form.time_dim or not array.ndim):
                    array = _time_first(array, form.time_dim, leaf.key)
                lead = (len(array),) if lead is None else lead
                arrays[column] = self.conform(column, array, lead + self.shapes[column])
        if lead is None:
            raise KeyError("the data has none of this buffer's keys, so it has no rows; add one")
        for column, array in enumerate(arrays):
            if array is ABSENT:
                dtype, shape, _ = self._specs[column]
                arrays[column] = self.leaves[column].blank(lead + shape, dtype)
        return arrays, lead[0] if lead else 1

    def new_keys(self, notes: Notes, labelled: bool) -> list[Key]:
        ignored = self.ignored | _READ_LABELS if labelled else self.ignored
        return [key for key in notes.new if key not in ignored]

    def check_keys(self, notes: Notes, required: set[int], labelled: bool) -> None:
        new = self.new_keys(notes, labelled)
        if missing := notes.gaps & required:
            found = f", though the data has the new {describe(new[0])}" if new else ""
            raise KeyError(
                f"{describe(self.leaves[min(missing)].key)} is missing{found}; every write needs "
                "all the keys that the buffer's first write had, but for those in optional="
            )
        if new:
            known = list(getattr(tree.find(self.root, new[0][:-1]), "children", ()))[:20]
            raise NewKeys(
                f"{describe(new[0])} is not in this buffer, which has the keys {known} here; leave "
                "it out, or make the buffer with new_keys='add'",
                new,
            )

    def convert(self, column: int, value: Any, ndim: int) -> Any:
        leaf = self.leaves[column]
        is_objects = type(value) is np.ndarray and value.dtype.kind == "O" and value.ndim == 1
        if not is_objects or column in self.required or column in self.schema.varying:
            return leaf.convert(value, ndim)
        # A vector environment's info has None for the environments that lack the key.
        stacked = leaf.stack_with_gaps([ABSENT if item is None else item for item in value])
        shape = len(value), *self.shapes[column][leaf.ndim - ndim + 1 :]
        return leaf.blank(shape, self.dtypes[column]) if stacked is ABSENT else stacked

    def conform(self, column: int, array: Any, shape: tuple[int, ...]) -> Any:
        dtype, row, key = self._specs[column]
        if column in self._declared:
            array = self.backend.narrowed(array, dtype)
        return self.backend.conform(array, dtype, shape, key, row)

    def shape_in_ring(self, column: int) -> tuple[int, ...]:
        """Of one row. Text and ragged arrays have extents for each value."""
        extents = VARYING.get(self.schema.columns[column].codec)
        return self.shapes[column] + ((2 * extents,) if extents else ())

    def encode(
        self, arrays: list[Any], blobs: Blobs, columns: Collection[int] | None = None
    ) -> list[Any]:
        """The arrays of all columns, or of these, as a ring takes them."""
        varying = self.schema.varying

        def encoded(values: Any) -> Any:
            blobs.append(values)
            if isinstance(values, Ragged):
                return values.extents()
            return self.backend.from_numpy(blobs.put(values.flat()))

        pairs = enumerate(arrays) if columns is None else zip(columns, arrays, strict=True)
        return [encoded(array) if column in varying else array for column, array in pairs]

    def decode(
        self, arrays: list[Any], blobs: Blobs, columns: Collection[int] | None = None
    ) -> list[Any]:
        if not (varying := self.schema.varying):
            return arrays

        def decoded(leaf: Leaf, extents: Any) -> Any:
            if isinstance(leaf, RaggedLeaf):
                return Ragged(self.backend, extents, [blobs], leaf.kind, blobs.reply)
            *shape, words = extents.shape
            table = self.backend.to_numpy(extents).reshape(-1, words)
            return self.backend.texts(blobs.values_of(table), shape)

        pairs = enumerate(arrays) if columns is None else zip(columns, arrays, strict=True)
        return [decoded(self.leaves[c], array) if c in varying else array for c, array in pairs]


def _time_first(array: Any, time_dim: int, key: Key) -> Any:
    if array.ndim <= time_dim:
        raise too_few_dimensions(array.ndim, time_dim + 1, key)
    return array.swapaxes(0, time_dim)


def _check_tree(root: tree.Node, leaves: list[Leaf], schema: Schema) -> None:
    if len(leaves) != len(schema.columns) or len(root.columns) + len(schema.widened) != len(leaves):
        raise ValueError("the keys and the columns differ in number")
    for node in tree.nodes(root):
        if isinstance(node, Leaf):
            codec = schema.columns[node.column].codec
            if (isinstance(node, Text), isinstance(node, RaggedLeaf)) != (
                codec == TEXT,
                codec == RAGGED,
            ):
                raise ValueError(f"{describe(node.key)} is of another kind than its column")
        lead = (*schema.lanes, *getattr(node, "batch_shape", ()))
        for column in node.columns:
            if (shape := schema.columns[column].shape)[: len(lead)] != lead:
                raise ValueError(
                    f"a tensor in {describe(node.key)} has shape {shape} per row, but the batch "
                    f"dimensions around it need it to start with {lead}"
                )


def _dtype(backend: Backend, column: Column) -> Any:
    if (dtype := backend.dtype_named(column.dtype)) is None or dtype.itemsize != column.itemsize:
        raise ValueError(f"{column.dtype!r} is not a known dtype of {column.itemsize} bytes")
    return dtype
