"""What a sampler asks of an index, wherever that index is. `_native/index.h` has the details."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

from trl_shared._native import core
from trl_shared.ring.packed import Bytes
from trl_shared.ring.schema import WORD, Schema

NO_COLUMN = -1
MAX_ENDS = core.MAX_ENDS
MAX_EPISODE_CELLS = core.MAX_EPISODE_CELLS
MAX_ALPHA = 7  # any float32 to this power, and any sum of such, is a float64


class Marks(NamedTuple):
    """The columns that tell episodes apart."""

    id: int = NO_COLUMN
    step: int = NO_COLUMN
    next_step: int = NO_COLUMN  # if that is not one more
    start: int = NO_COLUMN
    ends: tuple[int, ...] = ()


class Rule(NamedTuple):
    """The settings that may change between two draws."""

    length: int = 1
    left: int = 0
    right: int = 0
    strict: bool = True
    alpha: float = 0.0
    beta: float = 0.0
    eps: float = 0.0
    lowers_maximum: bool = False


class Terms(NamedTuple):
    """How one draw counts."""

    takes: bool = False  # claim it under the ring's limit, and count it as sampled
    padded: bool = True  # a short slice counts as a whole one
    calls: int = 1
    lightest: float = math.inf  # in other shards


FREE, TAKING = Terms(), Terms(takes=True)


class Survey(NamedTuple):
    mass: float  # of all that can be drawn
    lightest: float
    maximum: float  # the running one
    allowed: int


# The addresses that a draw fills: the columns' (of single transitions), the cells', the
# generations', the weights', whether those are doubles, and the slices' lengths'. 0 for none.
Outputs = tuple[list[int], int, int, int, bool, int]


def addresses_in(outputs: Outputs) -> list[int]:
    columns, cells, generations, weights, _, lengths = outputs
    return [*columns, cells, generations, weights, lengths]


def as_outputs(addresses: list[int], weight_bytes: int, has_lengths: bool) -> Outputs:
    *columns, cells, generations, weights, lengths = addresses
    are_doubles = weight_bytes == WORD
    return columns, cells, generations, weight_bytes and weights, are_doubles, has_lengths * lengths


def kind_of(outputs: Outputs) -> tuple[int, bool]:
    """The bytes of a weight, and whether there are lengths."""
    return outputs[3] and (WORD if outputs[4] else WORD // 2), bool(outputs[5])


def bytes_per_slice(schema: Schema, length: int, weight_bytes: int, has_lengths: bool) -> list[int]:
    """In the order of `addresses_in`."""
    lanes = schema.lane_count
    per_step = *(width // lanes for width in schema.widths), WORD, WORD, weight_bytes
    return [*(length * size for size in per_step), WORD * has_lengths]


class AnyIndex(ABC):
    """With no priorities and no marks, it draws transitions uniformly, or reads a queue."""

    ring: object
    last_rule: Rule | None = None

    @abstractmethod
    def survey(self, rule: Rule, count: int) -> Survey:
        """Catches up. `count` is the transitions that a limit is asked for."""

    def can_draw(self, rule: Rule) -> bool:
        return self.survey(rule, 0).mass > 0

    @abstractmethod
    def draw(self, rule: Rule, count: int, seed: int, outputs: Outputs, terms: Terms = FREE) -> int:
        """Catches up, then draws and reads `count` slices, each padded to the rule's length.

        Returns:
            `count`, or fewer for a queue's last batch, or 0 if there is nothing to draw.
        """


class PackedIndex(AnyIndex):
    """One whose draws arrive as packed bytes, which a caller may keep rather than copy."""

    @abstractmethod
    def fetch(
        self, rule: Rule, count: int, seed: int, output: tuple[int, bool], terms: Terms
    ) -> tuple[int, Bytes]:
        """As `draw`, with `kind_of` its outputs. Also returns those."""
