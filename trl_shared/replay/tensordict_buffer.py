"""What a `TensorDictReplayBuffer` adds to a shared buffer: labels, priorities and tuples."""

import warnings
from typing import Any

from torch import Tensor
from torchrl.data import RandomSampler, TensorDictReplayBuffer

from trl_shared.layout.keys import as_key
from trl_shared.layout.layout import LABELS, WEIGHT
from trl_shared.layout.tuples import name_row, name_rows
from trl_shared.replay.buffer import SharedBuffer
from trl_shared.replay.compat.torchrl_private import collate_nothing, has_steps
from trl_shared.replay.engine import drawing, labels, priorities, sampling, writing
from trl_shared.replay.samplers.prioritized import SharedPrioritizedSampler
from trl_shared.rows.by_index import try_get
from trl_shared.rows.tensordict_private import entries
from trl_shared.rows.usual_draws import try_draw
from trl_shared.runtime.deadline import check_timeout

# For each sampler that has a fast path, the keys of its info.
_USUAL_INFO = {RandomSampler: LABELS, SharedPrioritizedSampler: (WEIGHT, *LABELS)}


class SharedTensorDictBuffer(SharedBuffer, TensorDictReplayBuffer):
    """What a `TensorDictReplayBuffer` becomes when it is given a `SharedStorage`."""

    def add(self, data: Any, *, timeout: float | None = None) -> Any:
        """Writes one row, as a TensorDict, a dict, or with `fields` a tuple."""
        if (fields := self._trl_shared.fields) is not None:
            data = name_row(fields, data)
        write = writing.transform_and_write if has_steps(self._transform) else writing.write
        return write(self, data, False, timeout)

    def extend(
        self, tensordicts: Any, *, update_priority: bool | None = None, timeout: float | None = None
    ) -> Tensor:
        """Writes a batch atomically, and returns its indices.

        "index", "index_generation" and "priority_weight" are ignored in the input. A TensorDict
        gets its "index", unless it is locked, is backed by a file, or came through TorchRL's replay
        service.

        Args:
            tensordicts: a TensorDict, a dict of arrays or a list of rows; with `fields`, also a
                tuple of arrays.
            update_priority: False to give the rows the running maximum, not their "td_error".
            timeout: seconds to wait for room under a rate limit or in a queue, for ever if not
                given; and for a paused writer of the same slots, 20 if not given.
        """
        fields = self._trl_shared.fields
        data = tensordicts if fields is None else name_rows(fields, tensordicts)
        is_transformed = has_steps(self._transform) and not (isinstance(data, list) and not data)
        write = writing.transform_and_write if is_transformed else writing.write
        index: Tensor = write(self, data, True, timeout, update_priority is not False)
        return index

    def update_tensordict_priority(self, data: Any) -> None:
        """Sets the priorities of a sampled batch to its "td_error", for every process.

        Rows that were overwritten since the sample are skipped, and counted in `stats()`.

        Rows from `rb[index]` have no generation, so they update whichever row now has the slot.
        """
        is_overridden = type(self).update_priority is not SharedBuffer.update_priority
        priorities.update_from_batch(self, data, is_overridden)

    def __getitem__(self, index: Any) -> Any:
        is_usual = not self._dim_extend and _leaves_reads_alone(self)
        if is_usual and (data := try_get(self._storage._rows, index)) is not None:
            return data
        return super().__getitem__(index)

    def get_at(self, key: Any, index: Any) -> Any:
        """`rb[index][key]`, without reading the other keys."""
        is_usual = not self._dim_extend and _leaves_reads_alone(self)
        if is_usual and (values := try_get(self._storage._rows, index, key)) is not None:
            return values
        return super().get_at(key, index)

    def can_sample(self, batch_size: int | None = None) -> bool:
        """Whether a batch can be drawn now."""
        store = self._storage._rows.store
        if (
            store.is_unlimited
            and type(self._sampler) is RandomSampler
            and _usual_size(self, batch_size)
        ):
            return bool(store.size())
        return super().can_sample(batch_size)

    def __setitem__(self, index: Any, value: Any) -> None:
        fields = self._trl_shared.fields
        super().__setitem__(index, value if as_key(index) else name_rows(fields, value))

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        include_info: bool | None = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
        cancel_event: Any = None,
        max_tokens: int | None = None,
        length_key: Any = "tokens",
    ) -> Any:
        """Draws a batch, with the "index" and "index_generation" of each row that was read.

        With `wait`, sleeps until some process has written enough to draw one. With `max_tokens`, it
        has as many rows or whole groups as fit in so many of the tokens under `length_key`.

        `length_key` may name a column of lengths too; for TorchRL's `Tokens` it is `("tokens",
        "full")`. Every element of an integer tensor counts, and the first size of a float one. A
        row or group above the budget raises `ValueError`. A queue gives what it has, without
        waiting to fill the budget. A budget takes no slices, sample units, hindsight or `prefetch`.

        Each `rank` gets the whole budget. Without replacement, ranks divide the rows, which must
        not change meanwhile, into about equally many tokens. An epoch's last batch may then be
        empty on one rank, and a checkpoint does not keep the place in the epoch.
        """
        if include_info is not None:
            warnings.warn("include_info is going to be deprecated soon.", stacklevel=2)
        elif (
            max_tokens is None
            and (timeout is None or self._storage._rows.store.is_local)
            and (cancel_event is None or not cancel_event.is_set())
            and (kind := type(sampler := self._sampler)) in _USUAL_INFO
            and (size := _usual_size(self, batch_size))
            and (thread := self._trl_shared.thread).allocator is None
        ):
            if wait and timeout is not None:
                check_timeout(timeout)
            draw = try_draw if kind is RandomSampler else sampler._try_read
            data = draw(self._storage._rows, size, thread.generator or sampler._rng)
            if data is not None:
                return (
                    (data, {k: entries(data)[k] for k in _USUAL_INFO[kind]})
                    if return_info
                    else data
                )
        budget = sampling.budget_of(max_tokens, length_key)
        data, info = sampling.next_sample(self, batch_size, wait, timeout, cancel_event, budget)
        if include_info is not False:
            layout = self._storage._rows.layout
            is_flat = layout.is_tensordict and not layout.batch_shape
            is_own = self._trl_shared.has_own_sampler and _leaves_samples_alone(self)
            labels.add_info(data, info, is_flat and is_own)
        return (data, info) if return_info else data


def _usual_size(buffer: Any, batch_size: int | None) -> int:
    """The batch's size, if drawing rows is all that there is to do; or 0."""
    size = buffer._batch_size if batch_size is None else batch_size
    is_usual = (
        type(size) is int
        and size > 0
        and buffer._batch_size in (size, None)
        and not buffer._sample_dependency
        and buffer._sample_unit is None
        and _leaves_samples_alone(buffer)
    )
    return size if is_usual else 0


def _leaves_samples_alone(buffer: Any) -> bool:
    is_own = type(buffer)._sample is drawing.sample and not buffer._prefetch
    return is_own and _leaves_reads_alone(buffer)


def _leaves_reads_alone(buffer: Any) -> bool:
    return (
        buffer._collate_fn is collate_nothing
        and buffer._storage._read_device is None
        and not (buffer._pin_memory or has_steps(buffer._transform))
    )
