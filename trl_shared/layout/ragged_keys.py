"""Decides which keys of a first write are ragged. Only converting their values can tell."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from trl_shared.layout.keys import Key
from trl_shared.layout.values.casts import Uneven
from trl_shared.ring.schema import Name, Settings, name_of_key, twins_of

_T = TypeVar("_T")

# Slices and sample units read these natively.
_MARKERS = "done", "terminated", "truncated", "is_init", "step_count", "traj_ids"


class RaggedKeys:
    """Args:
    takes_lists: whether arrays of different shapes in a plain list are meant to be so.
    """

    def __init__(self, settings: Settings, takes_lists: bool = False) -> None:
        self._named, self._takes_lists = settings.ragged, takes_lists
        self._coded = [*settings.compress, *(t for key, _ in settings.dedup for t in twins_of(key))]
        self.uneven: set[Key] = set()
        self._uneven_within: set[Key] = set()  # along a dimension of their TensorDict
        self._dense: set[Key] = set()

    def __contains__(self, key: Key) -> bool:
        if key in self._dense or _is_under(name := name_of_key(key), self._coded):
            return False
        return key in self.uneven or _is_under(name, self._named)

    def has_uneven_members(self, key: Key) -> bool:
        """As the agents of a row have, if their observations differ in size."""
        return any(inner[: len(key)] == key for inner in self._uneven_within)

    def note_sizes(self, key: Key, sizes: tuple[int, ...]) -> None:
        is_marker = sizes == (1,) and key[-1:] and key[-1] in _MARKERS
        if not sizes or (is_marker and name_of_key(key) not in self._named):
            self._dense.add(key)

    def settled(self, attempt: Callable[[], _T]) -> _T:
        """Repeats an inference until it has learnt nothing new."""
        while True:
            dense = len(self._dense)
            try:
                found = attempt()
            except Uneven as error:
                keys = self._uneven_within if error.is_within else self.uneven
                if error.key in keys or not (
                    error.is_meant or error.is_within or self._takes_lists
                ):
                    raise
                keys.add(error.key)
                continue
            if len(self._dense) == dense:
                return found


def _is_under(name: Name, outers: Sequence[Name]) -> bool:
    return any(name[: len(outer)] == outer for outer in outers)
