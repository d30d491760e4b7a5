"""A store's rows as nested dicts of arrays."""

import itertools
from typing import Any

import numpy as np

from trl_shared.layout import tree
from trl_shared.layout.appending import Appender
from trl_shared.layout.forms import LENGTHS, PADDED, RaggedForm, as_padded, check_room_for_lengths
from trl_shared.layout.layout import LABELS, Layout
from trl_shared.layout.leaves import Leaf, RaggedLeaf, Text
from trl_shared.layout.values.ragged import Gatherer, Ragged
from trl_shared.numpy.backend import NUMPY
from trl_shared.ring import admission
from trl_shared.ring.blobs import Blobs
from trl_shared.ring.errors import no_rows_to_sample
from trl_shared.ring.sampler_index import (
    COUNTED,
    UNIFORM,
    Output,
    SamplerIndex,
)


class ArrayLayout(Layout):
    backend = NUMPY


class _ArrayOutput(Output):
    weight_bytes, has_lengths = 0, False

    def __init__(self, layout: ArrayLayout, count: int) -> None:
        self.layout, self.schema, self.blobs = layout, layout.schema, Blobs()
        self.arrays = [
            np.empty((count, *layout.shape_in_ring(column)[len(layout.lanes) :]), dtype)
            for column, dtype in enumerate(layout.dtypes)
        ]
        self.arrays += [np.empty(count, np.int64) for _ in LABELS]

    def allocate(self) -> list[int]:
        return [*(NUMPY.address(array) if array.size else 0 for array in self.arrays), 0, 0]


class ArrayRows(Appender[ArrayLayout]):
    layout_class = ArrayLayout
    index: SamplerIndex | None = None
    _checked: ArrayLayout | None = None  # the last one that is known to have this handle's form

    def coordinates(self, cells: Any) -> Any:
        """As TorchRL gives them: with lanes, a row of the slot and the lanes for each."""
        if not (lanes := self.layout.lanes):
            return cells
        return np.stack(np.unravel_index(cells, (self.layout.schema.capacity, *lanes)), -1)

    def draw(self, count: int, seed: int) -> Any:
        """Uniform transitions, or a queue's next ones. They are claimed and counted."""
        if self.known_layout is None:
            raise admission.not_yet(self.store, count)
        index = self.index = self.index or self.store.new_index(False, None)

        def attempt() -> Any:
            # A form that cannot be built must fail before any claim (G5).
            if self._checked is not (layout := self.layout) or not count:
                nothing, self._checked = self._build(_ArrayOutput(layout, 0), 0), layout
                if not count:
                    return nothing
            output = _ArrayOutput(layout, count)
            if not (drawn := index.draw(UNIFORM, count, seed, output, COUNTED)):
                raise no_rows_to_sample()
            return self._build(output, drawn)

        return self.retry_if_outgrown(attempt)

    def _build(self, output: _ArrayOutput, count: int) -> Any:
        layout, arrays, lengths = output.layout, output.arrays, dict[Any, Any]()
        if count < len(arrays[-1]):
            arrays = [array[:count] for array in arrays]
        *columns, cells, generations = arrays
        data = _built(layout.root, layout.decode(columns, output.blobs), self.form, lengths)
        if type(data) is dict:
            if lengths:
                check_room_for_lengths(layout.root)
                data[LENGTHS] = lengths
            if self.labelled and getattr(layout.root, "kind", None) == "tensordict":
                data.update(zip(LABELS, (self.coordinates(cells), generations), strict=True))
        return data


def _built(node: tree.Node, columns: list[Any], form: RaggedForm, lengths: dict[Any, Any]) -> Any:
    """Adds the lengths of what it pads, under their keys."""
    if isinstance(node, tree.Keyed):
        return {key: _built(child, columns, form, lengths) for key, child in node.children.items()}
    if not isinstance(node, Leaf):
        items = [_built(child, columns, form, lengths) for child in node.children]
        return items if node.class_name == "builtins:list" else tuple(items)
    values = columns[node.column]
    if isinstance(node, Text):
        return values.objects(NUMPY.values.decode)
    if not isinstance(node, RaggedLeaf):
        return values
    if form.kind != PADDED:
        return _as_objects(values)
    for name in node.key[:-1]:
        lengths = lengths.setdefault(name, {})
    padded, lengths[node.key[-1] if node.key else None] = as_padded(NUMPY, values, node.key, form)
    return padded


def _as_objects(values: Ragged) -> Any:
    flat, offsets = (gatherer := Gatherer(NUMPY, values)).packed()
    shapes = gatherer.shapes.reshape(-1, len(gatherer.largest)).tolist()
    pairs = zip(itertools.pairwise(offsets.tolist()), shapes, strict=True)
    arrays = (flat[start:stop].reshape(shape) for (start, stop), shape in pairs)
    return np.fromiter(arrays, object, len(shapes)).reshape(values.shape)
