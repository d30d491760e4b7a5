"""Rows that can be read without a sampler, whether they are live or saved."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trl_shared.ring.blobs import Blobs
from trl_shared.ring.limits import Limit
from trl_shared.ring.packed import Bytes
from trl_shared.ring.sampler_index import Integers
from trl_shared.ring.schema import Schema


class Span(NamedTuple):
    """One ring's rows."""

    tickets: range
    is_whole: bool  # no earlier row has been dropped


class Rows(NamedTuple):
    """Each array has one entry per row."""

    tickets: Integers
    streams: Integers
    priorities: Any  # of each lane
    columns: dict[int, Bytes]
    blobs: Blobs

    @classmethod
    def blank(
        cls, schema: Schema, tickets: Integers, columns: Sequence[int], blobs: Blobs
    ) -> "Rows":
        count = tickets.size
        memory = {column: np.empty((count, schema.widths[column]), np.uint8) for column in columns}
        priorities = np.empty((count, schema.lane_count), np.float32)
        return cls(tickets.copy(), np.empty(count, np.int64), priorities, memory, blobs)

    def take(self, index: Any) -> "Rows":
        columns = {column: data[index] for column, data in self.columns.items()}
        return Rows(
            self.tickets[index], self.streams[index], self.priorities[index], columns, self.blobs
        )


class Source(ABC):
    schema: Schema | None
    limit: Limit

    @abstractmethod
    def spans(self) -> list[Span]:
        """As they are now."""

    @abstractmethod
    def has_priorities(self) -> bool:
        """Whether some process has drawn by priority."""

    @abstractmethod
    def read(self, tickets: Integers, columns: Sequence[int], priorities: bool = False) -> Rows:
        """For ascending tickets. A row that has been replaced gives its successor, with that row's
        ticket; one that has just gone is left out."""
