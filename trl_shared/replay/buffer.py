"""The methods of TorchRL's `ReplayBuffer` that read and write rows, made right across processes."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from tensordict import is_tensor_collection
from torch import Tensor
from torchrl.data import RandomSampler, ReplayBuffer, SamplerWithoutReplacement

from trl_shared.replay import _compat, conditional, edits, indexing, support
from trl_shared.replay._compat import has_steps
from trl_shared.replay.handle import Handle
from trl_shared.replay.rows import NoRows, no_rows_to_sample
from trl_shared.replay.threads import on_one_thread, run_transform
from trl_shared.replay.writer import SharedWriter
from trl_shared.ring.deadline import Deadline
from trl_shared.ring.schema import MAX_SIZE, whole_number

_Self = TypeVar("_Self", bound="SharedBuffer")
_Sample = tuple[Any, dict[str, Any]]


class SharedBuffer(Handle):
    """What a `ReplayBuffer` becomes when it is given a `SharedStorage`."""

    # How often the buffer had been emptied when the epoch, and the prefetching, began.
    _epoch_restarts = _prefetch_restarts = 0

    def __len__(self) -> int:
        return len(self._storage)

    @property
    def write_count(self) -> int:
        """Rows written by all processes."""
        return self._rows.ring.state().written

    def stats(self) -> dict[str, Any]:
        """TorchRL's figures, counted over all processes."""
        ring = self._rows.ring
        state = ring.state()
        size, capacity = ring.transitions(state.cursor - state.floor), self._storage.max_size
        calls, returned = ring.count_samples(0, 0)
        return {
            "size": size,
            "storage_size": size,
            "sampleable_size": size,
            "write_count": state.written,
            "sample_calls": calls,
            "samples_returned": returned,
            "prefetch_queue_size": len(self._prefetch_queue),
            "initialized": True,
            "capacity": capacity,
            "utilization": size / capacity,
        }

    # Appending

    def add(self, data: Any, *, timeout: float | None = None) -> Any:
        """Writes one row, and returns its index. `timeout` is as for `extend`."""
        if has_steps(self._transform):
            # As in TorchRL, a transform sees one TensorDict row as a trajectory of one step.
            is_tensordict = is_tensor_collection(data)
            data = self._inverse(data.unsqueeze(-1) if is_tensordict else data)
            if data is None:
                return self._no_indices()
            data = data.squeeze(-1) if is_tensordict else data
        return self._add(data) if timeout is None else self._add(data, timeout)

    def extend(
        self, data: Any, *, update_priority: bool | None = None, timeout: float | None = None
    ) -> Any:
        """Writes a batch, whole or not at all, and returns its indices.

        Args:
            timeout: seconds to wait for a paused writer of the same slots; 20 if not given.
        """
        if has_steps(self._transform) and (data := self._inverse(data)) is None:
            return self._no_indices()
        return self._extend(data) if timeout is None else self._extend(data, timeout=timeout)

    def empty(self, empty_write_count: bool = True) -> None:
        """Drops every row, for all processes. The schema stays."""
        self._writer._empty(empty_write_count=empty_write_count)
        self._sampler._empty()

    # Users' overrides of these two know no timeout, so one is passed only when it is given.

    def _add(self, data: Any, timeout: float | None = None) -> Any:
        if not isinstance(writer := self._writer, SharedWriter):
            return writer.add(data)
        return writer.add(data, timeout=timeout)

    def _extend(
        self, data: Any, *, update_priority: bool | None = True, timeout: float | None = None
    ) -> Any:
        if not isinstance(writer := self._writer, SharedWriter):
            return writer.extend(data)
        return writer.extend(data, timeout=timeout, time_dim=self._dim_extend)

    def _inverse(self, data: Any) -> Any:
        with _compat.dispatch_to_tensordict(is_tensor_collection(data)):
            return run_transform(self._transform.inv, data)

    def _no_indices(self) -> Tensor:
        return torch.zeros((0, self._storage.ndim), dtype=torch.int64)

    # Sampling

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        *,
        wait: bool = False,
        timeout: float | None = None,
        cancel_event: Any = None,
    ) -> Any:
        """Draws a batch. With `wait`, sleeps until some process has written enough to draw one."""
        data, info = self._next_sample(batch_size, wait, timeout, cancel_event)
        return (data, info) if return_info else data

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        return self._wait(self._size_of_batch(min_items), Deadline(timeout), cancel_event)

    def _wait(self, size: int, deadline: Deadline, cancel_event: Any) -> bool:
        return self._rows.ring.wait_until(
            lambda: self._sampler.can_sample(self._storage, size),
            deadline,
            bool if cancel_event is None else cancel_event.is_set,
        )

    def _size_of_batch(self, batch_size: int | None) -> int:
        size = self._batch_size if batch_size is None else batch_size
        if size is None:
            raise RuntimeError("batch_size not specified; pass it to this call or to the buffer")
        if type(size) is int and size > 0:
            return size
        return whole_number("batch_size", size, 1, MAX_SIZE)

    def _next_sample(
        self, batch_size: int | None, wait: bool, timeout: float | None, cancel_event: Any
    ) -> _Sample:
        size = self._size_of_batch(batch_size)
        deadline = Deadline(timeout) if wait else None
        # TorchRL's own method orders prefetches and submitted updates, and warns of two sizes.
        is_direct = not (self._prefetch or self._sample_dependency) and (
            self._batch_size in (size, None) or self._warned_batch_size_conflict
        )
        while True:
            if deadline and not self._wait(size, deadline, cancel_event):
                if cancel_event is not None and cancel_event.is_set():
                    raise RuntimeError("Replay-buffer sampling was cancelled.")
                raise TimeoutError(f"no batch of {size} could be drawn within {timeout} s")
            try:
                if not is_direct:
                    self._drop_stale_prefetches()
                    sample: _Sample = ReplayBuffer.sample(self, size, return_info=True)
                    return sample
                sample = self._sample(size)
            except NoRows:
                if wait or len(self):  # the buffer was empty only for a moment
                    continue
                raise
            self._storage._rows.ring.count_samples(1, sample[1]["index_generation"].numel())
            return sample

    def _drop_stale_prefetches(self) -> None:
        with self._futures_lock:
            if self._prefetch_restarts != (restarts := self._rows.ring.state().restarts):
                self._prefetch_restarts = restarts
                self._clear_prefetch_queue_locked()

    def _increment_counter(self, name: str, increment: int) -> None:
        is_calls = name == "_sample_call_count_value"
        self._rows.ring.count_samples(increment * is_calls, increment * (not is_calls))

    @_compat.pin_memory_output
    def _sample(self, batch_size: int) -> _Sample:
        rows = self._storage._rows
        if type(self._sampler) is RandomSampler and self._storage.ndim == 1:
            data, index, generations = rows.draw(batch_size, self._sampler._rng)
            info = {"index": index, "index_generation": generations}
        else:
            data, info = rows.steadily(lambda: self._ask_sampler(batch_size))
        data = self._sampler._set_sample_names(self._collate_fn(data))
        return (self._forward(data) if has_steps(self._transform) else data), info

    def _ask_sampler(self, batch_size: int) -> _Sample:
        state = self._rows.ring.state()
        if state.cursor == state.floor:
            raise no_rows_to_sample()
        with self._replay_lock:
            if self._epoch_restarts != state.restarts:
                self._epoch_restarts = state.restarts
                if isinstance(self._sampler, SamplerWithoutReplacement):
                    self._sampler._empty()  # another process emptied the buffer: a new epoch
            index, info = self._sampler.sample(self._storage, batch_size)
        data, generations = indexing.take(self._rows, index)
        return data, {**info, "index": index, "index_generation": generations}

    def _forward(self, data: Any) -> Any:
        with _compat.dispatch_to_tensordict(is_tensor_collection(data)):
            return run_transform(self._transform, data)

    # Indexing and editing

    @_compat.pin_memory_output
    def __getitem__(self, index: Any) -> Any:
        """A copy of the rows; changing it does not change the buffer."""
        is_partial = isinstance(index, str) or (isinstance(index, tuple) and len(index) != 1)
        if is_partial and has_steps(self._transform):
            return self[:][index]  # a transform may add the key, or need the other dimensions
        data = indexing.get(self._rows, index, self._dim_extend)
        if not is_partial and not isinstance(indexing.as_index(index)[0], int):
            data = self._collate_fn(data)
        return self._forward(data) if has_steps(self._transform) else data

    def __setitem__(self, index: Any, value: Any) -> None:
        """Edits live rows in place, all or none. They keep their generations."""
        if has_steps(self._transform) and not indexing.as_key(index):
            value = self._inverse(value)
        edits.assign(self._rows, index, value, self._dim_extend)

    def set_(self: _Self, key: Any, value: Any) -> _Self:
        return self.set_at_(key, value, slice(None))

    def set_at_(self: _Self, key: Any, value: Any, index: Any) -> _Self:
        edits.assign_key(self._rows, indexing.as_key(key) or (key,), index, value)
        return self

    def update_(
        self: _Self,
        input_dict_or_td: Any,
        clone: bool = False,
        *,
        keys_to_update: Sequence[Any] | None = None,
    ) -> _Self:
        keys = keys_to_update and [indexing.as_key(key) or (key,) for key in keys_to_update]
        edits.update(self._rows, input_dict_or_td, keys)
        return self

    def update_if_present(
        self,
        *,
        index: Any,
        generation: Any,
        patch: Mapping[Any, Any],
        version_key: Any = None,
        version: Any = None,
        require_newer: bool = False,
    ) -> Any:
        """Patches the rows that still have these generations, whichever process wrote them."""
        arguments = self._rows, index, generation, patch, version_key, version, require_newer
        updated, rejected = on_one_thread(lambda: conditional.update_if_present(*arguments))
        return _compat.ConditionalUpdateResult(
            updated=updated, version_rejected=rejected, batch_size=updated.shape
        )

    # Episodes

    def query(self, *_: Any, **__: Any) -> NoReturn:
        support.refuse_trajectories("query()")

    def _export_dataset(self, trajectory_key: Any, step_key: Any) -> Any:
        if trajectory_key is not None:
            support.refuse_trajectories("export() by trajectory")
        return super()._export_dataset(None, None)
