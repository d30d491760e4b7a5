"""The TorchRL writer whose cursor every process shares."""

from typing import Any

import numpy as np
import torch
from tensordict import is_tensor_collection
from torch import Tensor
from torchrl.data import TensorDictMaxValueWriter, Writer

from trl_shared.layout.keys import as_key
from trl_shared.layout.priorities import PriorityKey
from trl_shared.replay.compat.unsupported import refuse_checkpoints
from trl_shared.ring.streams import Streams
from trl_shared.rows import indexing
from trl_shared.rows.rows import Rows
from trl_shared.tensors.torch_private import CPU


class SharedWriter(Writer):
    """Writes to a `SharedStorage` first in, first out, in step with every other process.

    A buffer built on a `SharedStorage` gets one by itself. It always tracks generations; its
    arguments are `RoundRobinWriter`'s and have no effect.

    Example:
        >>> import torch
        >>> from torchrl.data import ReplayBuffer
        >>> from trl_shared import SharedStorage, SharedWriter
        >>> rb = ReplayBuffer(storage=SharedStorage(3), writer=SharedWriter())
        >>> rb.extend(torch.arange(4))
        tensor([0, 1, 2, 0])
    """

    tracks_generations = True
    _storage: Any  # a SharedStorage

    def __init__(self, compilable: bool = False, *, track_generations: bool = True) -> None:
        super().__init__()

    def register_storage(self, storage: Any) -> None:
        if not isinstance(getattr(storage, "_rows", None), Rows):
            raise TypeError(
                f"a SharedWriter cannot write to a {type(storage).__name__}; pass "
                "storage=SharedStorage(max_size), or use RoundRobinWriter"
            )
        self._storage = storage
        self._streams = Streams()

    def add(
        self, data: Any, *, timeout: float | None = None, _priority_key: PriorityKey | None = None
    ) -> int | Tensor | None:
        """Writes one row. Returns its slot, or with `ndim` above 1 its transitions' indices."""
        slots = self._storage._rows.append(data, False, 0, timeout, self._streams, _priority_key)
        if self._storage.ndim > 1:
            return self._per_transition(slots[None])
        return kept_slot(self._storage._rows, int(slots))

    def extend(
        self,
        data: Any,
        *,
        timeout: float | None = None,
        time_dim: int = 0,
        _priority_key: PriorityKey | None = None,
    ) -> Tensor:
        """Writes the rows along `time_dim` side by side, and returns their indices."""
        slots: Tensor = self._storage._rows.append(
            data, True, time_dim, timeout, self._streams, _priority_key
        )
        return slots if self._storage.ndim == 1 else self._per_transition(slots)

    def generations_of(self, index: Any) -> Tensor:
        """The generation of the row now in each slot, or -1 where there is none."""
        rows: Rows = self._storage._rows
        ndim = self._storage.ndim
        slots = torch.as_tensor(indexing.as_index(index)[0], device=CPU)
        if not isinstance(index, tuple) and ndim > 1 and slots.shape[1:][-1:] == (ndim,):
            slots = slots[..., 0]

        def attempt() -> Tensor:
            generations = torch.full_like(slots, -1)
            live = indexing.are_live(slots, rows.store.live())
            if live.any():
                generations[live] = rows.read(slots[live], [])[1]
            return generations

        return rows.retry_if_emptied(attempt)

    def _per_transition(self, slots: Tensor) -> Tensor:
        """As `_replicate_index`, which asks for the storage's length: a round trip if remote."""
        if not slots.numel():
            return slots.reshape(0, self._storage.ndim)
        shape = len(slots), *self._storage._rows.layout.lanes
        indices = np.indices(shape).reshape(len(shape), -1).T.copy()
        indices[:, 0] = slots.numpy()[indices[:, 0]]
        return torch.from_numpy(indices)

    def _empty(self, empty_write_count: bool = True) -> None:
        self._storage._rows.store.empty(written=0 if empty_write_count else None)

    @property
    def _cursor(self) -> int:
        return int(self._storage._rows.store.cursors()[1])

    @property
    def _write_count(self) -> int:
        return int(self._storage._rows.store.counts().written)

    dumps = loads = state_dict = load_state_dict = refuse_checkpoints


def kept_slot(rows: Rows, slot: int) -> int | None:
    """As in TorchRL, a row that ranks too low has no index."""
    return None if slot < 0 and rows.store.is_ranked else slot


class SharedMaxValueWriter(SharedWriter, TensorDictMaxValueWriter):
    """What TorchRL's becomes. It makes the store a ranked one, which then places every row."""

    @property
    def ranking(self) -> tuple[Any, str]:
        return as_key(self._rank_key) or (self._rank_key,), self._reduction

    def add(self, data: Any, **options: Any) -> Any:
        return super().add(self._checked(data), **options)

    def extend(self, data: Any, **options: Any) -> Any:
        return super().extend(self._checked(data), **options)

    def _checked(self, data: Any) -> Any:
        if not (self._storage._rows.labelled or is_tensor_collection(data)):
            raise RuntimeError(
                "TensorDictMaxValueWriter expects data to be a tensor collection, not a "
                f"{type(data).__name__}; write TensorDicts, or use a TensorDictReplayBuffer"
            )
        return data

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = Writer.__getstate__(self)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __repr__(self) -> str:
        return f"SharedMaxValueWriter(rank_key={self._rank_key!r}, reduction={self._reduction!r})"
