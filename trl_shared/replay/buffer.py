"""The methods of TorchRL's `ReplayBuffer` that count, write and index, for many processes."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from tensordict import is_tensor_collection
from torch import Tensor

from trl_shared._native import core
from trl_shared._threads import on_one_thread, on_safe_threads
from trl_shared.replay import _compat, conditional, edits, indexing, priority_updates, support
from trl_shared.replay._compat import has_steps
from trl_shared.replay.priority_values import PriorityKey
from trl_shared.replay.sampling import Sampling
from trl_shared.replay.tails import Tails
from trl_shared.replay.values import as_key, as_tensor
from trl_shared.replay.writer import SharedWriter
from trl_shared.ring.limits import NO_LIMIT

_Self = TypeVar("_Self", bound="SharedBuffer")


class SharedBuffer(Sampling):
    """What a `ReplayBuffer` becomes when it is given a `SharedStorage`."""

    def __len__(self) -> int:
        """Of a queue, the rows that nobody has taken yet."""
        ring = self._rows.ring
        if not ring.is_queue:
            return len(self._storage)
        state = ring.state()
        return max(0, state.inserted - state.taken)  # a load sets `taken` first

    @property
    def write_count(self) -> int:
        """Rows written by all processes."""
        return self._rows.ring.state().written

    def stats(self) -> dict[str, Any]:
        """TorchRL's figures, counted over all processes."""
        ring = self._rows.ring
        state, limit = ring.state(), ring.limit or NO_LIMIT
        size, capacity = ring.transitions(state.cursor - state.floor), self._storage.max_size
        calls, returned = ring.count(core.SAMPLE_CALLS), ring.count(core.SAMPLED_ROWS)
        sampleable = max(0, state.inserted - state.taken) if limit.queue_size else size
        stats = {
            "size": sampleable,
            "storage_size": size,
            "sampleable_size": sampleable,
            "write_count": state.written,
            "sample_calls": calls,
            "samples_returned": returned if limit == NO_LIMIT else state.taken,
            "prefetch_queue_size": len(self._prefetch_queue),
            "initialized": True,
            "capacity": capacity,
            "utilization": size / capacity,
        }
        if (schema := ring.schema) and schema.coded:
            stats["heap_bytes"], stats["heap_size"] = ring.heap_use()
            stats["evicted_rows"] = ring.count(core.EVICTED)
        if ring.has_priorities():
            stats["stale_priority_updates"] = ring.count(core.STALE_UPDATES)
        if limit.samples_per_insert is not None:
            inserted = ring.transitions(state.inserted)
            stats |= {
                "target_samples_per_insert": limit.samples_per_insert,
                "samples_per_insert": state.taken / inserted if inserted else 0.0,
                "sample_budget": limit.most_taken(inserted) - state.taken,
                "reserved_samples": 0,
                "sample_wait_count": ring.count(core.SAMPLE_WAITS),
            }
        return stats

    # Appending

    def add(self, data: Any, *, timeout: float | None = None) -> Any:
        """Writes one row, and returns its index. `timeout` is as for `extend`."""
        if not has_steps(self._transform):
            return self._add_row(data, timeout)
        # As in TorchRL, a transform sees one TensorDict row as a trajectory of one step.
        as_step = is_tensor_collection(data)
        return self._transform_and_write(data, lambda row: self._add_row(row, timeout), as_step)

    def extend(
        self, data: Any, *, update_priority: bool | None = None, timeout: float | None = None
    ) -> Any:
        """Writes a batch, whole or not at all, and returns its indices.

        Args:
            update_priority: has no effect here, as plain data carries no priorities.
            timeout: seconds to wait for room under a rate limit or in a queue, for ever if not
                given; and for a paused writer of the same slots, 20 if not given.
        """
        if not has_steps(self._transform):
            return self._add_batch(data, timeout, True)
        return self._transform_and_write(data, lambda rows: self._add_batch(rows, timeout, True))

    def end_streams(self) -> None:
        """The next rows that this handle writes continue no earlier episode.

        Call it after dropping steps, or before using trajectory ids anew, as a new collector does.
        """
        self._tails = Tails()
        if isinstance(self._writer, SharedWriter):
            self._writer._streams.end()

    def empty(self, empty_write_count: bool = True) -> None:
        """Drops every row, for all processes. The schema stays."""
        self._writer._empty(empty_write_count=empty_write_count)
        self._sampler._empty()

    def _transform_and_write(
        self, data: Any, write: Callable[[Any], Any], as_step: bool = False
    ) -> Any:
        tails, given = self._tails, data.unsqueeze(-1) if as_step else data
        data, held = tails.run(self._transform, self._inverse, given)
        index = self._no_indices() if data is None else write(data.squeeze(-1) if as_step else data)
        tails.held = held
        return index

    # Users' overrides of `_add` and `_extend` know no timeout, so it is passed only when given.

    def _add_row(self, data: Any, timeout: float | None) -> Any:
        return self._add(data) if timeout is None else self._add(data, timeout)

    def _add_batch(self, data: Any, timeout: float | None, update_priority: bool) -> Any:
        if timeout is not None:
            return self._extend(data, update_priority=update_priority, timeout=timeout)
        return self._extend(data) if update_priority else self._extend(data, update_priority=False)

    def _source(self, is_used: bool = True) -> PriorityKey | None:
        return None

    def _add(self, data: Any, timeout: float | None = None) -> Any:
        if not isinstance(writer := self._writer, SharedWriter):
            return writer.add(data)
        return writer.add(data, timeout=timeout, _source=self._source())

    def _extend(
        self, data: Any, *, update_priority: bool | None = True, timeout: float | None = None
    ) -> Any:
        if not isinstance(writer := self._writer, SharedWriter):
            return writer.extend(data)
        source = self._source(update_priority is not False)
        return writer.extend(data, timeout=timeout, time_dim=self._dim_extend, _source=source)

    def _inverse(self, data: Any) -> Any:
        with _compat.dispatch_to_tensordict(is_tensor_collection(data)):
            return on_safe_threads(self._transform.inv, data)

    def _no_indices(self) -> Tensor:
        return torch.zeros((0, self._storage.ndim), dtype=torch.int64)

    # Priorities

    def update_priority(self, index: Any, priority: Any, *, generation: Any = None) -> None:
        """Sets priorities for every process, whichever sampler this one has.

        Args:
            generation: the sample's "index_generation". Rows that were overwritten since then are
                skipped, and counted in `stats()`. Without it, their successors are updated.
        """
        if self._dim_extend and (errors := as_tensor(priority, ("priority",))).ndim > 1:
            # As in TorchRL, they come as the batch did, for the indices that `extend` returned.
            is_flat = not isinstance(index, tuple) and torch.as_tensor(index).ndim <= 2
            priority = errors.transpose(0, self._dim_extend) if is_flat else errors
        if generation is not None:
            index = priority_updates.with_generations(self._rows, index, generation)
        if self._is_prioritized or not self._rows.ring.has_priorities():
            self._sampler.update_priority(index, priority, storage=self._storage)
        else:
            priority_updates.update(self._rows, index, priority)
            self._warn_of_uniform()

    def _warn_of_uniform(self) -> None:
        if not self._has_warned_of_uniform:
            self._has_warned_of_uniform = True
            warnings.warn(
                f"this handle updates priorities, but its {type(self._sampler).__name__} does not "
                "sample by them; a sampler belongs to one handle, so pass "
                "sampler=SharedPrioritizedSampler() to attach(), connect() or load()",
                stacklevel=3,
            )

    # Indexing and editing

    @_compat.pin_memory_output
    def __getitem__(self, index: Any) -> Any:
        """A copy of the rows; changing it does not change the buffer."""
        is_partial = bool(as_key(index)) or (isinstance(index, tuple) and len(index) != 1)
        if is_partial and has_steps(self._transform):
            return self[:][index]  # a transform may add the key, or need the other dimensions
        is_time_last = self._dim_extend == self._storage.ndim - 1
        if has_steps(self._transform) and is_time_last and self._reads_neighbours():
            data, places = indexing.get_with_places(self._rows, index, self._dim_extend)
        else:
            data, places = indexing.get(self._rows, index, self._dim_extend), None
        if not is_partial and not isinstance(indexing.as_index(index)[0], int):
            data = self._collate_fn(data)
        return self._forward(data, self._breaks(places)) if has_steps(self._transform) else data

    def __setitem__(self, index: Any, value: Any) -> None:
        """Edits live rows in place, all or none. They keep their generations."""
        if has_steps(self._transform) and not as_key(index):
            value = self._inverse(value)
        edits.assign(self._rows, index, value, self._dim_extend)

    def set_(self: _Self, key: Any, value: Any) -> _Self:
        return self.set_at_(key, value, slice(None))

    def set_at_(self: _Self, key: Any, value: Any, index: Any) -> _Self:
        edits.assign_key(self._rows, as_key(key) or (key,), index, value)
        return self

    def update_(
        self: _Self,
        input_dict_or_td: Any,
        clone: bool = False,
        *,
        keys_to_update: Sequence[Any] | None = None,
    ) -> _Self:
        keys = keys_to_update and [as_key(key) or (key,) for key in keys_to_update]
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
