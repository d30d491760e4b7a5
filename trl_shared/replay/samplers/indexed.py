"""What the shared samplers have in common: a private index that catches up before each draw."""

from typing import Any, NamedTuple

from torch import Generator, Tensor
from torchrl.data.replay_buffers import Sampler

from trl_shared.replay.rows import Drawn, Rows
from trl_shared.replay.support import refuse_checkpoints
from trl_shared.ring.draws import TAKING, AnyIndex, Marks, Rule
from trl_shared.ring.errors import no_rows_to_sample


class Sample(NamedTuple):
    data: Any
    info: dict[Any, Any]
    breaks: Tensor | None = None  # of slices: where the batch does not go on with the next step


def read_uniformly(rows: Rows, count: int, generator: Generator | None) -> Sample:
    """What `RandomSampler` or a queue would give, taken in one request to a ring elsewhere."""
    index = rows.ring.new_index(False, None)
    if not (drawn := rows.draw_from(index, Rule(), (count,), generator, None, TAKING)):
        raise no_rows_to_sample()
    return as_sample(rows, drawn, {})


def as_sample(rows: Rows, drawn: Drawn, info: dict[str, Any]) -> Sample:
    """For single transitions."""
    index = rows.coordinates(drawn.cells) if rows.layout.lanes else drawn.cells
    info["index"], info["index_generation"] = index, drawn.generations
    slots = index[0] if isinstance(index, tuple) else index
    return Sample(rows.build(drawn.tensors, slots, by_lane=True), info)


class IndexedSampler(Sampler):
    requires_shared_state = False  # of a kind that DataLoader workers would not share

    _is_prioritized = False
    _rows: Rows | None = None
    _index: AnyIndex | None = None

    def _bind(self, rows: Rows) -> None:
        if rows is not self._rows:
            self._rows, self._index = rows, None

    def _rows_of(self, storage: Any) -> Rows:
        rows = self._rows if storage is None else getattr(storage, "_rows", None)
        if not isinstance(rows, Rows):
            raise TypeError(
                f"a {type(self).__name__} needs a buffer on a SharedStorage, not "
                f"{type(storage).__name__}; pass storage=SharedStorage(max_size), or use TorchRL's "
                "own sampler"
            )
        return rows

    def _index_of(self, rows: Rows) -> AnyIndex:
        index = self._index
        if index is None or index.ring is not rows.ring:
            index = self._index = rows.ring.new_index(self._is_prioritized, self._marks(rows))
        return index

    def _marks(self, rows: Rows) -> Marks | None:
        return None

    def _rule(self, rows: Rows, batch_size: int) -> Rule:
        return Rule()

    def _read(self, rows: Rows, batch_size: int, takes: bool = False) -> Sample:
        """Draws and reads in one step, which is what buffers call. See `Terms` for `takes`."""
        raise NotImplementedError

    def sample(self, storage: Any, batch_size: int) -> tuple[Any, dict[Any, Any]]:
        """Indices, and info that holds while the rows have its "index_generation"."""
        info = self._read(self._rows_of(storage), batch_size).info
        return info.pop("index"), info

    def can_sample(self, storage: Any, batch_size: int) -> bool:
        rows = self._rows_of(storage)
        rule = self._rule(rows, batch_size)
        return rows.known_layout is not None and self._index_of(rows).can_draw(rule)

    def add(self, index: Any) -> None:
        """The index learns of every process's rows by itself."""

    def extend(self, index: Any) -> None:
        """The index learns of every process's rows by itself."""

    def _empty(self) -> None:
        """The index notices that by itself too."""

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_rng": None, "_rows": None, "_index": None}

    dumps = loads = state_dict = load_state_dict = refuse_checkpoints
