"""Strings and other non-tensor values, as they are stored."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trl_shared.layout.values.indexed import Indexed


class Texts(Indexed):
    def __init__(self, values: list[bytes], places: Any) -> None:
        super().__init__(places)
        self._values = values

    def _absorb(self, other: "Texts") -> int:
        first = len(self._values)
        self._values += other._values
        return first

    def flat(self) -> list[bytes]:
        return [self._values[place] for place in self._order().tolist()]

    def objects(self, decode: Callable[[bytes], Any]) -> Any:
        """A NumPy array of the values."""
        return np.fromiter(map(decode, values := self.flat()), object, len(values)).reshape(
            self.shape
        )
