"""The batches of a buffer that may still be empty."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

from torch.utils.data import get_worker_info
from torchrl.data.replay_buffers.dataloader import ReplayBufferDataset

from trl_shared.replay.engine import copies, sampling
from trl_shared.replay.loading.worker_transfer import as_shared_batch
from trl_shared.ring.errors import ShutDown
from trl_shared.ring.schema import MAX_SIZE
from trl_shared.runtime.arguments import whole_number
from trl_shared.runtime.deadline import check_timeout


class BatchStream(ReplayBufferDataset):
    """Waits for each batch. It ends with the sampler's epoch, or when none can come any more."""

    _worker_seed: int | None

    def __init__(
        self, buffer: Any, batch_size: int | None, num_batches: int | None, timeout: float | None
    ) -> None:
        check_timeout(timeout)
        if num_batches is not None:
            num_batches = whole_number("num_batches", num_batches, 0, MAX_SIZE)
        super().__init__(buffer, num_batches=num_batches)
        self._batch_size, self._timeout = sampling.size_of_batch(buffer, batch_size), timeout

    def until(self, cancel_event: Any) -> Iterator[Any]:
        buffer, sampler = self.replay_buffer, self.replay_buffer.sampler
        if sampler.ran_out:
            sampler.ran_out = False
        options = {"wait": True, "timeout": self._timeout, "cancel_event": cancel_event}
        while not sampler.ran_out or buffer._prefetch_queue:
            try:
                yield buffer.sample(self._batch_size, **options)
            except ShutDown:
                return

    def __iter__(self) -> Iterator[Any]:
        count = self.num_batches
        if (worker := get_worker_info()) is None:
            yield from itertools.islice(self.until(None), count)
            return
        self._check_shared_state(self.replay_buffer)
        if self._worker_seed != worker.seed:  # a persistent worker goes on with its stream
            self._worker_seed = worker.seed
            copies.become_worker(self.replay_buffer, worker.seed)
        if count is not None:
            count = len(range(worker.id, count, worker.num_workers))
        yield from map(as_shared_batch, itertools.islice(self.until(_Orphaned()), count))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__  # TorchRL's would copy the buffer's attributes

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)


class _Orphaned:
    """A worker looks for its parent only between batches, so it would wait for rows for ever."""

    def __init__(self) -> None:
        self._parent = os.getppid()

    def is_set(self) -> bool:
        return os.getppid() != self._parent
