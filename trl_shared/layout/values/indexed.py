"""Values that make no array, in a form that indexes as an array does."""

import copy
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

_Self = TypeVar("_Self", bound="Indexed")


class Indexed:
    """It has the methods of an array that reads and edits use.

    `places` is an array of any backend, of indices into a subclass's values.
    """

    def __init__(self, places: Any) -> None:
        self._places = places
        self.shape, self.ndim, self.dtype = places.shape, places.ndim, places.dtype

    def _at(self: _Self, places: Any) -> _Self:
        other = copy.copy(self)
        Indexed.__init__(other, places)
        return other

    def _absorb(self: _Self, other: _Self) -> int:
        """Adds the other's values to its own, and returns the index of the first."""
        raise NotImplementedError

    def flat(self) -> list[bytes]:
        """Equal for equal values."""
        raise NotImplementedError

    def _order(self) -> NDArray[np.int64]:
        return np.asarray(self._places).ravel()

    def __len__(self) -> int:
        return len(self._places)

    def reshape(self: _Self, *shape: Any) -> _Self:
        return self._at(self._places.reshape(*shape))

    def swapaxes(self: _Self, one: int, other: int) -> _Self:
        return self._at(self._places.swapaxes(one, other))

    def is_contiguous(self) -> bool:
        return True

    def contiguous(self: _Self) -> _Self:
        return self

    def view(self: _Self, dtype: object) -> _Self:
        return self

    def __getitem__(self: _Self, index: Any) -> _Self:
        return self._at(self._places[index])

    def __setitem__(self: _Self, index: Any, other: _Self) -> None:
        self._places[index] = other._places + self._absorb(other)
