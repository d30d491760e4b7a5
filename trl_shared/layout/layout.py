"""A schema for one array library: turns users' data into a ring's columns."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from trl_shared.layout import tree
from trl_shared.layout.backend import Backend
from trl_shared.layout.casts import COMPLEX, REAL, first_item, kind_of, name_of
from trl_shared.layout.codecs import CODECS
from trl_shared.layout.infer import Inference
from trl_shared.layout.keys import Key, as_key, describe
from trl_shared.ring.blobs import Blobs
from trl_shared.ring.schema import LZ4, TEXT, Column, Schema, Settings

# What a TensorDict buffer adds to the rows that it returns, and ignores in those that it gets.
LABELS = ("index", "index_generation")
# What a damaged record of a schema can raise.
SCHEMA_ERRORS = AttributeError, KeyError, RecursionError, SyntaxError, TypeError, ValueError


class BatchForm(NamedTuple):
    """How the data of one call holds its rows."""

    batched: bool = True  # False for one row with no dimension for it
    time_dim: int = 0  # the dimension that rows lie along
    labelled: bool = False
    tensordicts: bool = False  # whether dicts become TensorDicts even without labels


_Self = TypeVar("_Self", bound="Layout")


class Layout:
    backend = Backend()

    def __init__(self, schema: Schema) -> None:
        """Raises one of `SCHEMA_ERRORS` if the schema contradicts itself."""
        self.schema, self.lanes, self.lane_count = schema, schema.lanes, schema.lane_count
        self.leaves: list[tree.Leaf] = []
        self.root = tree.from_record(self.backend, schema.structure, self.leaves)
        self.dtypes = [_dtype(self.backend, column) for column in schema.columns]
        self.shapes = [column.shape for column in schema.columns]
        _check_tree(self.root, schema)
        self.batch_shape = getattr(self.root, "batch_shape", ())  # of one row, after its lanes
        self.codecs = [
            CODECS[column.codec](leaf, column, self.lanes, dtype)
            for leaf, column, dtype in zip(self.leaves, schema.columns, self.dtypes, strict=True)
        ]
        keys = [leaf.key for leaf in self.leaves]
        self._columns: dict[Any, int] = {key: column for column, key in enumerate(keys)}
        self._columns |= {key[0]: column for key, column in self._columns.items() if len(key) == 1}
        self._specs = list(zip(self.dtypes, self.shapes, keys, strict=True))

    @classmethod
    def infer(
        cls: type[_Self],
        data: Any,
        settings: Settings,
        form: BatchForm,
        doubles: Container[Key] = (),
    ) -> _Self:
        """The layout that `data` would give an empty buffer; `doubles` keep Python floats whole."""
        is_list = form.batched and isinstance(data, list)
        added = [None] * (is_list or not form.batched)

        def within_row(dimensions: Sequence[Any], key: Key) -> list[Any]:
            return _time_first([*added, *dimensions], settings.ndim, form, key)[settings.ndim :]

        backend, first = cls.backend, data[0] if is_list else data
        if form.labelled:
            backend.entries(first, ())  # refuses what cannot carry labels
        structure = Inference(backend, within_row, form.labelled or form.tensordicts).record(first)
        if form.labelled and "class" not in structure:
            structure["items"] = [item for item in structure["items"] if item[0] not in LABELS]

        leaves: list[tree.Leaf] = []
        root = tree.from_record(backend, structure, leaves)
        values = _gather(root, leaves, data, form)
        originals = _split(root, len(leaves), first, form)
        columns = []
        for leaf, value, original in zip(leaves, values, originals, strict=True):
            array = leaf.convert(value, max(settings.ndim, form.time_dim + 1) - (not form.batched))
            shape = [*[1] * (not form.batched), *array.shape]
            shape = _time_first(shape, settings.ndim, form, leaf.key)
            if isinstance(leaf, tree.Text):
                columns.append(Column(TEXT, 0, (*shape[1:],), TEXT))
                continue
            kind, dtype = kind_of(array.dtype), array.dtype
            is_python = type(first_item(original)) in (int, float, complex)
            if is_python and kind in (REAL, COMPLEX) and leaf.key not in doubles:
                dtype = backend.python_dtype(kind == COMPLEX)
            columns.append(Column(name_of(dtype), dtype.itemsize, (*shape[1:],)))
        lanes = columns[0].shape[: settings.ndim - 1] if columns else ()
        return cls.fitted(settings, Schema(0, lanes, tuple(columns), structure))

    @classmethod
    def fitted(cls: type[_Self], settings: Settings, schema: Schema) -> _Self:
        """Such rows in a buffer with these settings, which say how many and what to compress."""
        root = tree.from_record(cls.backend, schema.structure, [])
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

    def columns_of(self, data: Any, form: BatchForm) -> tuple[list[Any], int]:
        """A batch as one checked array per column, and its number of rows."""
        values = _gather(self.root, self.leaves, data, form)
        arrays = [
            leaf.convert(value, form.batched + len(shape))
            for value, leaf, shape in zip(values, self.leaves, self.shapes, strict=True)
        ]
        if form.batched:
            arrays = [
                _transposed(array, form.time_dim, leaf.key)
                for array, leaf in zip(arrays, self.leaves, strict=True)
            ]
        lead = (len(arrays[0]),) if form.batched else ()
        arrays = [
            self.backend.conform(array, dtype, lead + shape, key, len(lead))
            for array, (dtype, shape, key) in zip(arrays, self._specs, strict=True)
        ]
        return arrays, lead[0] if lead else 1

    def split_edit(self, data: Any, labelled: bool) -> dict[int, Any]:
        """The columns that `data` has, unchecked."""
        values = _split(
            self.root, len(self.leaves), data, BatchForm(labelled=labelled), partial=True
        )
        return {column: value for column, value in enumerate(values) if value is not tree.ABSENT}

    def conform(self, column: int, value: Any, shape: tuple[int, ...]) -> Any:
        dtype, row, key = self._specs[column]
        return self.backend.conform(value, dtype, shape, key, max(0, len(shape) - len(row)))

    def encode(
        self, arrays: list[Any], rows: int, blobs: Blobs, columns: Iterable[int] | None = None
    ) -> list[Any]:
        """The arrays of all columns, or of these, as a ring takes them."""
        codecs = self.codecs if columns is None else map(self.codecs.__getitem__, columns)
        return [codec.encode(a, rows, blobs) for codec, a in zip(codecs, arrays, strict=True)]

    def decode(
        self, arrays: list[Any], blobs: Blobs, columns: Iterable[int] | None = None
    ) -> list[Any]:
        if not self.schema.coded:
            return arrays
        codecs = self.codecs if columns is None else map(self.codecs.__getitem__, columns)
        return [codec.decode(array, blobs) for codec, array in zip(codecs, arrays, strict=True)]


def _gather(root: tree.Node, leaves: list[tree.Leaf], data: Any, form: BatchForm) -> list[Any]:
    if not (form.batched and isinstance(data, list)):
        return _split(root, len(leaves), data, form)
    if (columns := tree.transposed(root, data)) is not None:
        values = _split(root, len(leaves), columns, form)
        return [leaf.stack(values[leaf.column]) for leaf in leaves]
    rows = [_split(root, len(leaves), row, form) for row in data]
    return [leaf.stack([row[leaf.column] for row in rows]) for leaf in leaves]


def _split(
    root: tree.Node, count: int, data: Any, form: BatchForm, partial: bool = False
) -> list[Any]:
    values = [tree.ABSENT] * count
    if form.labelled and type(root) is tree.Keyed:
        root.split(data, values, partial, LABELS)
    else:
        root.split(data, values, partial)
    return values


def _time_first(dimensions: list[Any], ndim: int, form: BatchForm, key: Key) -> list[Any]:
    if len(dimensions) < (needed := max(ndim, form.time_dim + 1)):
        raise _too_few_dimensions(len(dimensions), needed, key, form.batched)
    dimensions[0], dimensions[form.time_dim] = dimensions[form.time_dim], dimensions[0]
    return dimensions


def _transposed(array: Any, time_dim: int, key: Key) -> Any:
    if array.ndim <= time_dim:
        raise _too_few_dimensions(array.ndim, time_dim + 1, key)
    return array.swapaxes(0, time_dim) if time_dim else array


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


def _dtype(backend: Backend, column: Column) -> Any:
    if column.codec == TEXT:
        return backend.dtype_named("int64")
    if (dtype := backend.dtype_named(column.dtype)) is None or dtype.itemsize != column.itemsize:
        raise ValueError(f"{column.dtype!r} is not a known dtype of {column.itemsize} bytes")
    return dtype
