"""Strings and other non-tensor values, in a form that indexes as an array does."""

from collections.abc import Callable
from typing import Any

import numpy as np


class Texts:
    """Encoded values, with the methods of an array that reads and edits use.

    `places` is an array of any backend, of indices into `values`.
    """

    def __init__(self, values: list[bytes], places: Any) -> None:
        self._values, self._places = values, places
        self.shape, self.ndim, self.dtype = places.shape, places.ndim, places.dtype

    def __len__(self) -> int:
        return len(self._places)

    def flat(self) -> list[bytes]:
        return [self._values[place] for place in np.asarray(self._places).ravel().tolist()]

    def reshape(self, *shape: Any) -> "Texts":
        return Texts(self._values, self._places.reshape(*shape))

    def swapaxes(self, one: int, other: int) -> "Texts":
        return Texts(self._values, self._places.swapaxes(one, other))

    def is_contiguous(self) -> bool:
        return True

    def contiguous(self) -> "Texts":
        return self

    def view(self, dtype: object) -> "Texts":
        return self

    def __getitem__(self, index: Any) -> "Texts":
        return Texts(self._values, self._places[index])

    def __setitem__(self, index: Any, other: "Texts") -> None:
        self._places[index] = other._places + len(self._values)
        self._values += other._values

    def as_array(self, decode: Callable[[bytes], Any]) -> Any:
        """A NumPy array of objects, or with no dimensions the one value."""
        array = np.fromiter(map(decode, values := self.flat()), object, len(values))
        return array.reshape(self.shape)[()]
