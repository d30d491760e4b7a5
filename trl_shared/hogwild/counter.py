"""`SharedCounter`."""

from typing import Any

import numpy as np

from trl_shared._native import core
from trl_shared.ring.schema import WORD
from trl_shared.runtime.arguments import whole_number
from trl_shared.shm.memory import map_memory, new_memory
from trl_shared.shm.segment import Segment

_LARGEST = (1 << 63) - 1


class SharedCounter:
    """A count that all processes add to, with no lock. Passing it to a process shares it.

    Each `add` returns the sum that it made, so exactly one caller crosses each multiple of `N`:
    the one for which `new // N > (new - n) // N`.

    Args:
        value: where a new counter starts.
        name: opens this user's counter of that name, or creates it. It then lasts until
            `trl_shared.unlink(name)` or a reboot.

    Example:
        >>> from trl_shared.hogwild import SharedCounter
        >>> steps = SharedCounter()
        >>> steps.add(), steps.add(32), steps.value
        (1, 33, 33)
    """

    def __init__(self, value: int = 0, *, name: str | None = None) -> None:
        start = np.int64(whole_number("value", value, -_LARGEST, _LARGEST)).tobytes()
        self.__setstate__(new_memory("counter", WORD, name, start))

    def add(self, n: int = 1) -> int:
        """Returns the new value. One that 64 bits cannot hold raises `OverflowError`."""
        amount = n if type(n) is int else whole_number("n", n, -_LARGEST, _LARGEST)
        return core.add_to(self._address, amount)

    @property
    def value(self) -> int:
        return core.add_to(self._address, 0)

    def __getstate__(self) -> Segment:
        return self._segment

    def __setstate__(self, segment: Segment) -> None:
        self._segment, self._word = segment, np.frombuffer(map_memory(segment, WORD), np.int64)
        self._address: int = self._word.ctypes.data

    def __deepcopy__(self, memo: dict[int, Any]) -> "SharedCounter":
        return type(self)(self.value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.value}, name={self._segment.name!r})"
