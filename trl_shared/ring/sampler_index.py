"""What a sampler asks of an index, wherever that index is. See `_native/sampling/index.h`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trl_shared._native import core
from trl_shared.ring import packed
from trl_shared.ring.blobs import Blobs
from trl_shared.ring.schema import WORD, Schema

Integers = NDArray[np.int64]

QUESTION_WORDS, ANSWER_WORDS, LISTED_WORDS = 2, 4, 5  # of the structs in index.h
NO_COLUMN = -1
MAX_ENDS = core.MAX_ENDS
MAX_EPISODE_CELLS = core.MAX_EPISODE_CELLS
MAX_ALPHA = 7  # any float32 to this power, and any sum of such, is a float64


class EpisodeColumns(NamedTuple):
    """The columns that tell episodes apart."""

    id: int = NO_COLUMN
    step: int = NO_COLUMN
    next_step: int = NO_COLUMN  # if that is not one more
    start: int = NO_COLUMN
    ends: tuple[int, ...] = ()


class SamplerParams(NamedTuple):
    """The settings that may change between two draws."""

    length: int = 1
    left: int = 0
    right: int = 0
    strict: bool = True
    alpha: float = 0.0
    beta: float = 0.0
    eps: float = 0.0
    lowers_maximum: bool = False


class DrawOptions(NamedTuple):
    """How one draw counts."""

    takes: bool = False  # claim it under the ring's limit, and count it as sampled
    padded: bool = True  # a short slice counts as a whole one
    calls: int = 1
    min_weight: float = math.inf  # in other shards


UNIFORM, UNCOUNTED, COUNTED = SamplerParams(), DrawOptions(), DrawOptions(takes=True)


class IndexStats(NamedTuple):
    mass: float  # of all that can be drawn
    min_weight: float
    maximum: float  # the running one
    allowed: int  # transitions, under the limit


class Located(NamedTuple):
    """Where some steps lie in their episodes. The counts are -1 for one that has gone."""

    before: Integers  # how many live steps come before each
    after: Integers
    ordinal: Integers  # its number in its episode, which stays when earlier steps go
    has_ended: Any  # whether its episode's last step has a done flag
    cells: Integers  # for each offset; one that passes an end gives the step at that end
    generations: Integers


class Output(ABC):
    """The memory that one draw fills: the columns of single transitions, and then their cells,
    generations and weights, and the slices' lengths."""

    schema: Schema
    weight_bytes: int  # 0 for no weights
    has_lengths: bool
    blobs: Blobs

    @abstractmethod
    def allocate(self) -> list[int]:
        """Their addresses, the same at each call, with 0 for unwanted weights or lengths."""

    def widths(self, length: int, form: Schema | None = None) -> list[int]:
        """The bytes that one slice takes at each address, or would take in another form."""
        per_step = *(form or self.schema).step_widths, WORD, WORD, self.weight_bytes
        return [length * size for size in per_step] + [WORD * self.has_lengths]


class PackedOutput(Output):
    """One run of bytes, as a reply carries them. With no `addresses`, call `reserve`."""

    def __init__(
        self,
        schema: Schema,
        weight_bytes: int,
        has_lengths: bool,
        blobs: Blobs,
        addresses: list[int] | None = None,
    ) -> None:
        self.schema, self.blobs, self._addresses = schema, blobs, addresses or []
        self.weight_bytes, self.has_lengths = weight_bytes, has_lengths

    def reserve(self, sizes: list[int]) -> None:
        self._data, (*rest, weights, lengths) = packed.blank(sizes)
        self._addresses = [*rest, self.weight_bytes and weights, self.has_lengths * lengths]

    def allocate(self) -> list[int]:
        return self._addresses


class SamplerIndex(ABC):
    """With no priorities and no episodes, it draws transitions uniformly, or reads a queue."""

    store: object
    last_params: SamplerParams | None = None

    @abstractmethod
    def stats(self, params: SamplerParams, count: int) -> IndexStats:
        """Catches up. `count` is the transitions that a limit is asked for."""

    def can_draw(self, params: SamplerParams) -> bool:
        return self.stats(params, 0).mass > 0

    @abstractmethod
    def draw(
        self,
        params: SamplerParams,
        count: int,
        seed: int,
        output: Output,
        options: DrawOptions = UNCOUNTED,
    ) -> int:
        """Catches up, then draws and reads `count` slices, each padded to `params.length`.

        Returns:
            `count`, or fewer for a queue's last batch, or 0 if there is nothing to draw.
        """

    def can_begin(self, schema: Schema) -> bool:
        """Whether a draw can go on without Python. A limit's claims cannot."""
        return False

    def begin(
        self, params: SamplerParams, count: int, seed: int, output: Output, options: DrawOptions
    ) -> Callable[[], bool] | None:
        """Starts a `draw`, unless it cannot just now.

        The result waits for it, and says whether all was drawn. If not, `draw` finds the cause.
        """
        return None

    @abstractmethod
    def answer(self, params: SamplerParams, questions: Integers) -> Integers:
        """Catches up, and gives an `Answer` of index.h for each `Question`."""

    @abstractmethod
    def list_episodes(self, params: SamplerParams, most: int) -> tuple[Integers, int, int]:
        """Catches up. Returns so many `Listed` at most, and counts all and those that ended."""

    def locate(
        self, params: SamplerParams, cells: Integers, generations: Any, offsets: Any = None
    ) -> Located:
        """`offsets` count from each step. They are the same for all, or have a row for each."""
        width = 0 if offsets is None else offsets.shape[-1]
        questions = np.empty((len(cells), QUESTION_WORDS + width), np.int64)
        questions[:, 0], questions[:, 1] = cells, generations
        if width:
            questions[:, QUESTION_WORDS:] = offsets
        answers = self.answer(params, questions)
        counts = answers[:, 0], answers[:, 1], answers[:, 2], answers[:, 3] > 0
        return Located(*counts, answers[:, ANSWER_WORDS::2], answers[:, ANSWER_WORDS + 1 :: 2])

    def episodes(self, params: SamplerParams) -> Integers:
        """For each: its first step's cell and generation, those of its last, and its length."""
        most = 1024
        while len((found := self.list_episodes(params, most))[0]) < found[1]:
            most = found[1] + found[1] // 8
        return found[0]


def answer_words(questions: Integers) -> int:
    """How many words the answer to each of them has."""
    return ANSWER_WORDS + 2 * (int(questions.shape[1]) - QUESTION_WORDS)
