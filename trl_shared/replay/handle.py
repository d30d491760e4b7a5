"""The methods of TorchRL's `ReplayBuffer` that build, copy, save and close it."""

from typing import Any, TypeVar

import torch
from torchrl.data import PromptGroupSampler, RandomSampler, ReplayBuffer, TensorDictMaxValueWriter
from torchrl.data.replay_buffers import ConsumingSampler

from trl_shared.checkpoint.access import Extras
from trl_shared.checkpoint.checkpoint import Checkpoint
from trl_shared.replay.compat import unsupported
from trl_shared.replay.engine import copies, parts
from trl_shared.replay.engine.engine import Engine
from trl_shared.replay.persistence import handle_state
from trl_shared.replay.persistence.methods import Checkpointed
from trl_shared.replay.samplers.base import IndexedSampler
from trl_shared.replay.samplers.stock import make_shared
from trl_shared.replay.transforms.multi_step import MultiStepState
from trl_shared.replay.transforms.write_state import share_write_state
from trl_shared.replay.writer import SharedMaxValueWriter, SharedWriter
from trl_shared.ring.errors import ShutDown
from trl_shared.rows.rows import Rows
from trl_shared.runtime.deadline import Deadline

_Self = TypeVar("_Self", bound="Handle")


class Handle(Checkpointed, ReplayBuffer):
    """The part of `SharedBuffer` that moves no rows.

    Users subclass buffers, so a new private name here must start with `_trl_shared`.
    """

    _trl_shared: Engine
    _sampler: Any
    _update_executor: Any
    _prefetch_executor: Any

    @property
    def transport(self) -> str:
        """How this handle reaches the rows: "shm", or "network" if any are elsewhere."""
        return self._trl_shared_rows.store.transport

    # Its parts

    def _maybe_make_sampler(self, sampler: Any) -> Any:
        sampler = super()._maybe_make_sampler(sampler)
        make_shared(sampler)
        if type(sampler) is not ConsumingSampler or hasattr(self, "_writer"):
            unsupported.check_sampler(sampler)
        return sampler

    def _maybe_make_consuming_sampler(self) -> None:
        if isinstance(self._sampler, PromptGroupSampler):  # which TorchRL's queue refuses
            return
        super()._maybe_make_consuming_sampler()
        if isinstance(self._sampler, ConsumingSampler):
            self._sampler = RandomSampler()  # the store's limit makes the queue

    def _maybe_make_writer(self, writer: Any) -> Any:
        writer = super()._maybe_make_writer(writer)
        if unsupported.is_round_robin(writer):
            return SharedWriter()
        if type(writer) is TensorDictMaxValueWriter:  # in place, as samplers are
            writer.__class__ = SharedMaxValueWriter
        if not isinstance(writer, SharedWriter):
            unsupported.check_foreign_writer(writer)
        return writer

    def _maybe_make_transform(self, transform: Any, transform_factory: Any) -> Any:
        share_write_state(transform := super()._maybe_make_transform(transform, transform_factory))
        return transform

    def append_transform(self, transform: Any, *, invert: bool = False) -> Any:
        share_write_state(transform)
        return super().append_transform(transform, invert=invert)

    def insert_transform(self, index: int, transform: Any, *, invert: bool = False) -> Any:
        share_write_state(transform)
        return super().insert_transform(index, transform, invert=invert)

    def _initialize_prioritized_sampler(self) -> None:
        # The constructor's last step. TorchRL's would reset every process's priorities.
        parts.join(self, self._trl_shared_rows.store, self._sampler)
        parts.resume(self)

    def set_sampler(self, sampler: Any) -> Any:
        sampler = self._maybe_make_sampler(sampler)
        parts.join(self, self._trl_shared_rows.store, sampler)
        previous = super().set_sampler(sampler)
        self.set_rng(self._rng)
        return previous

    def set_writer(self, writer: Any) -> Any:
        writer = self._maybe_make_writer(writer)
        parts.join(self, self._trl_shared_rows.store, self._sampler, writer)
        return super().set_writer(writer)

    def set_storage(self, storage: Any, collate_fn: Any = None) -> Any:
        if not isinstance(getattr(storage, "_rows", None), Rows):
            raise TypeError(
                f"a shared buffer cannot move to a {type(storage).__name__}; pass another "
                "SharedStorage, or build a new buffer"
            )
        storage.attach(self)
        parts.join(self, storage._rows.store, self._sampler)
        previous = super().set_storage(storage, collate_fn)
        self._writer.register_storage(storage)
        self.set_rng(self._rng)
        parts.resume(self)
        return previous

    def set_rng(self, generator: torch.Generator | None) -> None:
        parts.bind(self, generator)

    # Its copies

    def share(self: _Self, shared: bool = True) -> _Self:
        """The rows are shared already. Unlike TorchRL's, this adds no lock."""
        self.shared = shared
        if shared and self._initialized:
            self._share_replay_buffer_transform()
        if not hasattr(self, "_replay_lock"):  # called by the constructor
            self._trl_shared = getattr(self, "_trl_shared", None) or Engine()
            copies.renew_locks(self)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return copies.get_state(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        copies.set_state(self, state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copies.deep_copy(self, memo)

    # Its checkpoints

    @property
    def _trl_shared_rows(self) -> Rows:
        rows: Rows = self._storage._rows
        return rows

    def _trl_shared_extras(self) -> Extras:
        self.synchronize()
        return handle_state.state_of(self), parts.defaults(self)

    def _trl_shared_restore(self, source: Checkpoint) -> None:
        self.synchronize()
        super()._trl_shared_restore(source)
        self._trl_shared.multi_step = MultiStepState()
        handle_state.apply(self, source.handle)

    def state_dict(self) -> dict[str, Any]:
        """What `dumps` would write, as tensors of bytes; and "_batch_size", as TorchRL's has."""
        return super().state_dict() | {"_batch_size": self._batch_size}

    # Its end

    @property
    def is_alive(self) -> bool:
        """False once the buffer is shut down, or this handle is closed."""
        store = self._trl_shared_rows.store
        try:
            return not store.closed and store.counts().shut_down < len(store.rings)
        except ShutDown:  # and its server has closed since
            return False

    def start(self: _Self) -> _Self:
        store = self._trl_shared_rows.store
        if store.counts().shut_down == len(store.rings):
            raise ShutDown()
        return self

    def flush(self, timeout: float | None = None) -> None:
        """Returns once every write so far is in the buffer. Only pipelined writes can lag.

        With `path=`, they are then on the disk too.
        """
        store, deadline = self._trl_shared_rows.store, Deadline(timeout)
        store.flush(timeout)
        store.persist(deadline.left())

    def shutdown(self, timeout: float | None = None) -> None:
        """Ends the run for every process: waiters wake with an error, and writes are refused.

        The rows stay readable. To leave without disturbing the others, use `close`.
        """
        if self._update_executor is not None:
            self._update_executor.submit(int).result(timeout)  # updates submitted before go first
        self._trl_shared_rows.store.shutdown()

    def close(self) -> None:
        """Detaches this handle. Other processes go on.

        Pipelined writes are flushed first, though Ctrl-C meanwhile drops them. Calls in other
        threads raise `ValueError`.
        """
        self._prefetch = False  # so that samples in other threads get the "closed" error
        for executor in (self._update_executor, self._prefetch_executor):
            if executor is not None:
                executor.shutdown()
        self._update_executor = self._prefetch_executor = None
        self._prefetch_queue.clear()
        if isinstance(self._sampler, IndexedSampler):
            self._sampler._drop_index()  # which may be large
        self._trl_shared.unit = self._trl_shared.expansion = self._trl_shared.goals = None
        self._storage.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
