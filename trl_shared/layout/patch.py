"""The data of an edit, which may have any of a buffer's keys, and new ones."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

from trl_shared.layout import tree
from trl_shared.layout.keys import Key, describe
from trl_shared.layout.layout import Layout
from trl_shared.layout.leaves import ABSENT, Leaf
from trl_shared.layout.splitting import Splitter

_Shape = tuple[int, ...]
_Layout = TypeVar("_Layout", bound=Layout)


class Patch:
    """A `late.Source`.

    Args:
        picked: gives the shape of the transitions that the edit reaches.
        batch_shape: the dimensions of the buffer's TensorDicts within a transition.
    """

    def __init__(
        self, data: Any, labelled: bool, picked: Callable[[], _Shape], batch_shape: _Shape
    ) -> None:
        self._data, self.labelled = data, labelled
        self._picked, self._batch_shape = picked, batch_shape

    @cached_property
    def _shape(self) -> _Shape:
        try:
            return self._picked()
        except IndexError:  # it reaches into the values, which a new key does not have yet
            return ()

    @property
    def leading(self) -> int:
        return len(self._shape)

    def split(self, splitter: Splitter, length: int | None = None) -> tuple[list[Any], tree.Notes]:
        is_list = isinstance(self._data, list) and not isinstance(splitter.root, Leaf)
        if is_list:
            return splitter.split(self._data or {}, 1, bool(self._data))
        return splitter.split(self._data, len(self._shape), False, (*self._shape, None)[0])

    def within_row(self, dimensions: Sequence[Any], key: Key) -> list[Any]:
        return [*self._batch_shape, *dimensions[self.leading :]]

    def columns(
        self, shape_of: Callable[[_Layout, _Shape], _Shape], layout: _Layout
    ) -> tuple[_Layout, dict[int, Any]]:
        """Each column that the data has, checked. `shape_of` gives its shape from that of a row."""
        values, notes = self.split(layout.splitter)
        layout.check_keys(notes, set(), self.labelled)
        columns = {}
        for column, value in enumerate(values):
            if value is ABSENT:
                continue
            if column in notes.gaps:
                raise KeyError(
                    "the rows in this list have different keys; give each of them the same"
                )
            try:
                shape = shape_of(layout, layout.shapes[column])
            except IndexError as error:
                if not (leaf := layout.leaves[column]).is_ragged:
                    raise
                raise IndexError(
                    f"{error}. The values of {describe(leaf.key)} vary in size, so an edit "
                    "replaces them whole; index only the rows"
                ) from None
            columns[column] = layout.conform(
                column, layout.convert(column, value, len(shape)), shape
            )
        return layout, columns
