"""The methods of TorchRL's `ReplayBuffer` that move rows. The engine does their work."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from trl_shared.layout.keys import as_key
from trl_shared.replay.compat.torchrl_private import (
    ConditionalUpdateResult,
    has_steps,
    pin_memory_output,
)
from trl_shared.replay.engine import (
    drawing,
    priorities,
    sampling,
    trajectories,
    transforming,
    writing,
)
from trl_shared.replay.handle import Handle
from trl_shared.replay.loading.batches import batches
from trl_shared.replay.loading.stream import BatchStream
from trl_shared.replay.transforms.multi_step import MultiStepState
from trl_shared.replay.writer import SharedWriter
from trl_shared.ring import notebook, queues
from trl_shared.ring.errors import NoRows, ShutDown
from trl_shared.ring.stats import stats
from trl_shared.rows import edits, priority_updates, update_if_present
from trl_shared.rows.backend import as_tensor
from trl_shared.rows.tensordict_private import new_tensorclass, new_tensordict
from trl_shared.runtime.deadline import Deadline

_Self = TypeVar("_Self", bound="SharedBuffer")


class SharedBuffer(Handle):
    """What a `ReplayBuffer` becomes when it is given a `SharedStorage`."""

    _add = writing.add_through_writer
    _extend = writing.extend_through_writer
    _sample = drawing.sample

    def __len__(self) -> int:
        """Of a queue, the rows that are still to be given out."""
        store = self._trl_shared_rows.store
        return queues.length(store) if store.is_queue else len(self._storage)

    @property
    def write_count(self) -> int:
        """Rows written by all processes."""
        return self._trl_shared_rows.store.counts().written

    def stats(self) -> dict[str, Any]:
        """TorchRL's figures, counted over all processes, and "memory_bytes".

        It is a flat dict of numbers, so a TorchRL logger's `log_metrics` takes it.
        """
        return stats(self._trl_shared_rows.store, len(self._prefetch_queue))

    def _repr_html_(self) -> str | None:
        return notebook.as_html(type(self).__name__, self._trl_shared_rows.store)

    # Appending

    def add(self, data: Any, *, timeout: float | None = None) -> Any:
        """Writes one row, and returns its index. `timeout` is as for `extend`."""
        write = writing.transform_and_write if has_steps(self._transform) else writing.write
        return write(self, data, False, timeout)

    def extend(
        self, data: Any, *, update_priority: bool | None = None, timeout: float | None = None
    ) -> Any:
        """Writes a batch atomically, and returns its indices.

        Args:
            update_priority: has no effect here, as plain data carries no priorities.
            timeout: seconds to wait for room under a rate limit or in a queue, for ever if not
                given; and for a paused writer of the same slots, 20 if not given.
        """
        write = writing.transform_and_write if has_steps(self._transform) else writing.write
        return write(self, data, True, timeout)

    def end_streams(self) -> None:
        """The next rows that this handle writes continue no earlier episode.

        Call it after dropping steps, or before using trajectory ids anew, as a new collector does.
        """
        self._trl_shared.multi_step = MultiStepState()
        if isinstance(self._writer, SharedWriter):
            self._writer._streams.end()

    def empty(self, empty_write_count: bool = True) -> None:
        """Drops every row, for all processes. The keys and their shapes stay."""
        self._writer._empty(empty_write_count=empty_write_count)
        self._sampler._empty()

    # Sampling

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        *,
        wait: bool = False,
        timeout: float | None = None,
        cancel_event: Any = None,
        max_tokens: int | None = None,
        length_key: Any = "tokens",
    ) -> Any:
        """Draws a batch. With `wait`, sleeps until some process has written enough to draw one.

        Args:
            max_tokens: in place of `batch_size`, draws as many rows or whole groups as fit in so
                many tokens. The one that does not fit starts the next batch.
            length_key: the key of the tokens.
        """
        budget = sampling.budget_of(max_tokens, length_key)
        data, info = sampling.next_sample(self, batch_size, wait, timeout, cancel_event, budget)
        return (data, info) if return_info else data

    def __iter__(self) -> Iterator[Any]:
        if not self._trl_shared_rows.store.is_queue:
            yield from super().__iter__()
            return
        while True:  # as in TorchRL, until the queue has no batch
            try:
                yield self.sample()
            except (NoRows, ShutDown):
                return

    def as_dataset(
        self, *, num_batches: int | None = None, timeout: float | None = None
    ) -> BatchStream:
        """Batches for a `DataLoader(..., batch_size=None)`, whose workers wait for rows.

        Args:
            num_batches: in one pass, over all workers.
            timeout: seconds to wait for any one batch.
        """
        return BatchStream(self, None, num_batches, timeout)

    def batches(
        self,
        batch_size: int | None = None,
        *,
        device: torch.device | str | int | None = None,
        prefetch: int | None = None,
        num_batches: int | None = None,
        timeout: float | None = None,
    ) -> Iterator[Any]:
        """Batches on a device. It waits for rows, and ends when a shutdown leaves none to draw.

        On the CPU, with no transform or limit, the next batch is gathered without the GIL.
        Otherwise a thread draws it, with your current device and grad mode. It has a random stream
        of its own, so a seeded run repeats, unless a transform uses torch's global generator.

        A batch is ready on the CUDA stream that is current when you take it. For another stream,
        call `wait_stream` and each tensor's `record_stream`. For CUDA graphs, copy each batch into
        your static tensors. The thread's calls would break a capture, so capture before the loop,
        or with `capture_error_mode="thread_local"`.

        Args:
            device: by default the one that the buffer was given, or else the CPU.
            prefetch: how many are drawn ahead, at most; they are dropped if you leave the loop. By
                default 2, or 0 from a queue.
            timeout: seconds to wait for any one batch.
        """
        return batches(BatchStream(self, batch_size, num_batches, timeout), device, prefetch)

    def can_sample(self, batch_size: int | None = None) -> bool:
        return sampling.can_sample(self, sampling.size_of_batch(self, batch_size))

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        """Whether a batch can be drawn within `timeout`."""
        size = sampling.size_of_batch(self, min_items)
        return sampling.wait(self, size, size, Deadline(timeout), cancel_event)

    def _increment_counter(self, name: str, increment: int) -> None:
        # The count of calls goes with that of items.
        if name == "_sampled_item_count_value" and drawing.is_counted_later(self):
            self._trl_shared_rows.store.count_sample(increment)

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
            index, generation = priority_updates.flatten(self._trl_shared_rows, index, generation)
        priorities.update(self, index, priority, generation)

    # Indexing and editing

    @pin_memory_output
    def __getitem__(self, index: Any) -> Any:
        """A copy of the rows; changing it does not change the buffer."""
        return transforming.get(self, index)

    def get_at(self, key: Any, index: Any) -> Any:
        """`rb[index][key]`, without reading the other keys."""
        return transforming.get_at(self, as_key(key) or (key,), index)

    def __setitem__(self, index: Any, value: Any) -> None:
        """Edits live rows in place, all or none. They keep their generations."""
        if has_steps(self._transform) and not as_key(index):
            value = transforming.inverse(self, value)
        edits.assign(self._trl_shared_rows, index, value, self._dim_extend)

    def set_(self: _Self, key: Any, value: Any) -> _Self:
        """Edits one key of every row."""
        return self.set_at_(key, value, slice(None))

    def set_at_(self: _Self, key: Any, value: Any, index: Any) -> _Self:
        """Edits one key of these rows."""
        edits.assign_key(self._trl_shared_rows, as_key(key) or (key,), index, value)
        return self

    def update_(
        self: _Self,
        input_dict_or_td: Any,
        clone: bool = False,
        *,
        keys_to_update: Sequence[Any] | None = None,
    ) -> _Self:
        """Edits these keys of every row."""
        keys = keys_to_update and [as_key(key) or (key,) for key in keys_to_update]
        edits.update(self._trl_shared_rows, input_dict_or_td, keys)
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
        """Patches the rows that still have these generations, whichever process wrote them.

        With versions, the patch can be at most 256 MiB.
        """
        updated, rejected = update_if_present.update_if_present(
            self._trl_shared_rows, index, generation, patch, version_key, version, require_newer
        )
        if rejected is None:
            values, others = {"updated": updated}, {"version_rejected": None}
        else:
            values, others = {"updated": updated, "version_rejected": rejected}, {}
        result = new_tensordict(values, updated.shape, device=None)
        return new_tensorclass(ConditionalUpdateResult, result, others)

    # Episodes

    def query(self, predicate: Any = None, *, trajectory_key: Any = None) -> list[Any]:
        """Copies of the episodes that satisfy `predicate`, each of one writer, oldest first."""
        return trajectories.query(self, predicate, trajectory_key)

    def _export_dataset(self, trajectory_key: Any, step_key: Any) -> Any:
        if trajectory_key is None:
            return super()._export_dataset(None, None)
        return trajectories.export(self._trl_shared_rows, trajectory_key, step_key)
