"""What the shared samplers have in common: a private index that catches up before each draw."""

from typing import Any

from torch import Tensor
from torchrl.data.replay_buffers import Sampler

from trl_shared.replay.compat.unsupported import refusal_of_episodes, refuse_checkpoints
from trl_shared.replay.samplers.epochs import ALONE
from trl_shared.ring.errors import no_rows_to_sample
from trl_shared.ring.sampler_index import EpisodeColumns, SamplerIndex, SamplerParams
from trl_shared.rows.layout import TensorLayout
from trl_shared.rows.output import Drawn
from trl_shared.rows.rows import DrawContext, Rows

# The rows, their info, and for slices where the batch does not go on with the next step.
Sample = tuple[Any, dict[Any, Any], Tensor | None]


def as_sample(rows: Rows, drawn: Drawn, info: dict[str, Any]) -> Sample:
    """For single transitions."""
    index = rows.coordinates(drawn.cells) if rows.layout.lanes else drawn.cells
    info["index"], info["index_generation"] = index, drawn.generations
    slots = index[0] if isinstance(index, tuple) else index
    return rows.build(drawn.tensors, slots, by_lane=True), info, None


class IndexedSampler(Sampler):
    requires_shared_state = False  # of a kind that DataLoader workers would not share

    _is_prioritized = False
    _world = ALONE
    _rows: Rows | None = None
    _index: SamplerIndex | None = None
    _episodes_layout: object = None  # the layout in which the index found its episodes, if any

    def _bind(self, rows: Rows) -> None:
        if rows is not self._rows:
            self._rows, self._index = rows, None

    def _drop_index(self) -> None:
        self._index = None

    def _rows_of(self, storage: Any) -> Rows:
        rows = self._rows if storage is None else getattr(storage, "_rows", None)
        if not isinstance(rows, Rows):
            raise TypeError(
                f"a {type(self).__name__} needs a buffer on a SharedStorage, not "
                f"{type(storage).__name__}; pass storage=SharedStorage(max_size), or use TorchRL's "
                "own sampler"
            )
        return rows

    def _index_of(self, rows: Rows) -> SamplerIndex:
        index = self._index
        is_outdated = self._episodes_layout not in (None, rows._layout)
        if index is None or index.store is not rows.store or is_outdated:
            layout = rows.refresh()  # late columns may mark episodes
            if (episodes := self._episode_columns(layout)) and rows.store.is_ranked:
                raise refusal_of_episodes()
            index = rows.store.new_index(self._is_prioritized, episodes)
            # In one step, so that no thread pairs its index with another's layout.
            self.__dict__.update(_index=index, _episodes_layout=episodes and layout)
        return index

    def _episode_columns(self, layout: TensorLayout) -> EpisodeColumns | None:
        return None

    def _params(self, rows: Rows, batch_size: int) -> SamplerParams:
        return SamplerParams()

    def _read(self, rows: Rows, batch_size: int, context: DrawContext) -> Sample:
        """Draws and reads in one step, which is what buffers call."""
        raise NotImplementedError

    def sample(self, storage: Any, batch_size: int) -> tuple[Any, dict[Any, Any]]:
        """Indices, and info that holds while the rows have its "index_generation"."""
        if (rows := self._rows_of(storage)).known_layout is None:
            raise no_rows_to_sample()
        context = self._rng, rows.pool, False
        info = rows.retry_if_outgrown(lambda: self._read(rows, batch_size, context))[1]
        return info.pop("index"), info

    def can_sample(self, storage: Any, batch_size: int) -> bool:
        rows = self._rows_of(storage)
        params = self._params(rows, batch_size)
        if rows.known_layout is None:
            return False
        return rows.retry_if_outgrown(lambda: self._index_of(rows).can_draw(params))

    def add(self, index: Any) -> None:
        """The index learns of every process's rows by itself."""

    def extend(self, index: Any) -> None:
        """The index learns of every process's rows by itself."""

    def _empty(self) -> None:
        """The index notices that by itself too."""

    def __getstate__(self) -> dict[str, Any]:
        return {
            **self.__dict__,
            "_rng": None,
            "_rows": None,
            "_index": None,
            "_episodes_layout": None,
        }

    dumps = loads = state_dict = load_state_dict = refuse_checkpoints
