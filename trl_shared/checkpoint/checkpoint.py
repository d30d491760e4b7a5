"""What restoring needs of a checkpoint, whoever wrote it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trl_shared._native import core
from trl_shared.ring.limits import NO_LIMIT, Limit
from trl_shared.ring.schema import Settings
from trl_shared.rows.layout import TensorLayout

COUNTERS = {
    "sample_calls": core.SAMPLE_CALLS,
    "sampled_rows": core.SAMPLED_ROWS,
    "sample_waits": core.SAMPLE_WAITS,
    "prioritized": core.PRIORITIZED,
    "stale_updates": core.STALE_UPDATES,
    "evicted": core.EVICTED,
}

Progress = Callable[[int, int], object]  # takes the rows done, and those in all


def no_progress(done: int, total: int) -> None:
    """The `Progress` of a call that shows none."""


class Part(NamedTuple):
    """One shard's unbroken run of rows, and its counts."""

    rows: int
    first: int  # ticket
    capacity: int
    written: int
    inserted: int
    taken: int


@dataclass
class Checkpoint(ABC):
    settings: Settings
    layout: TensorLayout | None  # None if nothing was ever written
    parts: list[Part]
    limit: Limit = NO_LIMIT
    defaults: dict[str, Any] = field(default_factory=dict)
    maximum: float = 1.0
    counts: dict[str, int] = field(default_factory=dict)
    handle: dict[str, Any] = field(default_factory=dict)

    @property
    def value_bytes(self) -> int:
        """What the values of its coded columns take, as they are stored."""
        return 0

    @abstractmethod
    def read(self, start: int, stop: int) -> tuple[list[Any], Any, Any]:
        """Those rows' columns, and arrays of their stream ids and float32 priorities.

        Rows count from the oldest of the first part.
        """

    def read_some(
        self, numbers: Sequence[int], start: int, stop: int
    ) -> tuple[list[Any], Any, Any]:
        """`read`, for only these columns."""
        tensors, streams, priorities = self.read(start, stop)
        return [tensors[number] for number in numbers], streams, priorities
