"""The methods of TorchRL's `ReplayBuffer` that sample, made right across processes."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import is_tensor_collection
from torch import Tensor
from torchrl.data import RandomSampler, ReplayBuffer, SamplerWithoutReplacement

from trl_shared._threads import on_one_thread, on_safe_threads
from trl_shared.replay import _compat, indexing, neighbours, support
from trl_shared.replay._compat import has_steps
from trl_shared.replay.allocation import new_integers
from trl_shared.replay.handle import Handle
from trl_shared.replay.loading.ahead import Claim, ahead
from trl_shared.replay.loading.stream import BatchStream
from trl_shared.replay.loading.upload import Upload
from trl_shared.replay.samplers.indexed import IndexedSampler, Sample, read_uniformly
from trl_shared.ring import gate
from trl_shared.ring.deadline import PATIENCE, Deadline
from trl_shared.ring.errors import DeadSlot, NoRows, ShutDown, closed_handle, no_rows_to_sample
from trl_shared.ring.limits import NO_LIMIT
from trl_shared.ring.schema import MAX_SIZE, whole_number

MAX_PREFETCH = 1024

_Result = tuple[Any, dict[str, Any]]
_Drawn = tuple[Any, dict[str, Any], Tensor | None]  # a `Sample`, but quicker to make


class Sampling(Handle):
    """The part of `SharedBuffer` that draws rows."""

    # How often the buffer had been emptied when the epoch, and the prefetching, began.
    _epoch_restarts = _prefetch_restarts = 0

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

    def __iter__(self) -> Iterator[Any]:
        if not self._rows.ring.is_queue:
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
        device: torch.device | str | int = "cpu",
        prefetch: int | None = None,
        num_batches: int | None = None,
        timeout: float | None = None,
    ) -> Iterator[Any]:
        """Batches on a device. It waits for rows, and ends when a shutdown leaves none to draw.

        Args:
            prefetch: how many a thread draws ahead; they are dropped if you leave the loop. By
                default 2, or 0 from a queue.
            timeout: seconds to wait for any one batch.
        """
        stream = BatchStream(self, batch_size, num_batches, timeout)
        if prefetch is None:
            prefetch = 0 if self._rows.ring.is_queue else 2
        steps = whole_number("prefetch", prefetch, 0, MAX_PREFETCH)
        upload = Upload(torch.device(device))

        def claims(cancel_event: Any) -> Iterator[Claim]:
            batches = itertools.islice(stream.until(cancel_event), stream.num_batches)
            # A transform may drop columns, which would then cross for nothing.
            return upload.each(batches, not has_steps(self._transform))

        if not steps:
            return (claim() for claim in claims(None))
        generator = self._split_generator()

        def start_thread(cancel_event: Any) -> Iterator[Claim]:
            upload.set_thread_device()
            self._rows.thread.generator = generator
            return claims(cancel_event)

        return ahead(start_thread, steps)

    def _split_generator(self) -> torch.Generator:
        """A stream for another thread, so that a seeded run does not depend on who draws first.

        It goes on from this handle's generator, which jumps elsewhere.
        """
        if (own := self._sampler._rng) is None:
            return _seeded_from(None)
        split: torch.Generator = own.clone_state()
        own.set_state(_seeded_from(own).get_state())
        return split

    # Waiting

    def can_sample(self, batch_size: int | None = None) -> bool:
        size = self._size_of_batch(batch_size)
        return self._rows.ring.allowance(size) > 0 and self._can_draw(size)

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        size = self._size_of_batch(min_items)
        return self._wait(size, size, Deadline(timeout), cancel_event)

    def _can_draw(self, size: int) -> bool:
        return bool(self._sampler.can_sample(self._storage, size))

    def _wait(self, size: int, count: int, deadline: Deadline, cancel_event: Any) -> bool:
        cancelled = None if cancel_event is None else cancel_event.is_set
        return self._rows.ring.wait_for_rows(
            count, lambda: self._can_draw(size), deadline, cancelled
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
    ) -> _Result:
        size, deadline = self._size_of_batch(batch_size), Deadline(timeout) if wait else None
        if timeout is None or self._rows.ring.is_local:
            return self._attempts(size, deadline, cancel_event)
        return (deadline or Deadline(timeout)).run(self._attempts, size, deadline, cancel_event)

    def _attempts(self, size: int, deadline: Deadline | None, cancel_event: Any) -> _Result:
        ring, count, patience = self._storage._rows.ring, size, None
        # A ring elsewhere takes and counts a batch in one request, so that is tried before a wait.
        is_afar = not ring.is_local and self._has_own_sampler
        must_wait = not is_afar or (cancel_event is not None and cancel_event.is_set())
        # TorchRL's own method orders prefetches and submitted updates, and warns of two sizes.
        is_direct = not (self._prefetch or self._sample_dependency) and (
            self._batch_size in (size, None) or self._warned_batch_size_conflict
        )
        while True:
            if deadline and must_wait and not self._wait(size, count, deadline, cancel_event):
                raise self._gave_up(size, deadline.timeout, cancel_event)
            try:
                if not is_direct:
                    self._drop_stale_prefetches()
                    return self._sample_as_torchrl(size)
                sample: _Result = self._sample(size)
                break
            except NoRows as error:  # perhaps only for a moment, or another reader was quicker
                count, must_wait = max(count, error.count), True
                if not deadline and (count > size or not self.can_sample(size)):
                    raise
                if not (patience := patience or deadline or Deadline(PATIENCE)).nap():
                    raise self._gave_up(size, patience.timeout, cancel_event) from None
        if not is_afar:
            ring.count_sample(sample[1]["index_generation"].numel())
        return sample

    def _sample_as_torchrl(self, size: int) -> _Result:
        try:
            sample: _Result = ReplayBuffer.sample(self, size, return_info=True)
        except (AttributeError, IndexError, RuntimeError):
            if self._prefetch_cap and not self._prefetch:  # close() has ended the prefetching
                raise closed_handle() from None
            raise
        return sample

    def _gave_up(self, size: int, timeout: float | None, cancel_event: Any) -> Exception:
        if cancel_event is not None and cancel_event.is_set():
            return RuntimeError("Replay-buffer sampling was cancelled.")
        limit = self._rows.ring.limit or NO_LIMIT
        advice = "; check that a writer is running, or pass a longer timeout"
        if limit != NO_LIMIT:
            advice = f" ({limit}). If writers wait too, use {limit.remedy}"
        return TimeoutError(f"no batch of {size} could be drawn within {timeout} s{advice}")

    def _drop_stale_prefetches(self) -> None:
        with self._futures_lock:
            if self._prefetch_restarts != (restarts := self._rows.ring.last_state().restarts):
                self._prefetch_restarts = restarts
                self._clear_prefetch_queue_locked()

    def _increment_counter(self, name: str, increment: int) -> None:
        ring = self._rows.ring
        # The count of calls goes with that of items.
        if name == "_sampled_item_count_value" and (ring.is_local or not self._has_own_sampler):
            ring.count_sample(increment)

    # Drawing

    @_compat.pin_memory_output
    def _sample(self, batch_size: int) -> _Result:
        ring = self._storage._rows.ring
        if not ring.is_local and self._has_own_sampler:
            data, info, breaks = self._take_from_afar(batch_size)
        else:
            data, info, breaks = (self._draw if ring.is_unlimited else self._draw_and_claim)(
                batch_size
            )
        try:
            data = self._sampler._set_sample_names(self._collate_fn(data))
            if not has_steps(self._transform):
                return data, info
            if breaks is None and self._reads_neighbours():
                places = indexing.places(self._rows, info["index"], info["index_generation"])
                breaks = self._breaks(places)
            return self._forward(data, breaks), info
        except NoRows as error:  # of another buffer, so drawing again would only lose rows
            raise RuntimeError(*error.args) from error

    def _draw(self, batch_size: int) -> _Drawn:
        rows, sampler = self._storage._rows, self._sampler
        if type(sampler) is RandomSampler and self._storage.ndim == 1:
            data, index, generations = rows.draw(batch_size, sampler._rng)
            return data, {"index": index, "index_generation": generations}, None
        if type(sampler).sample is IndexedSampler.sample:
            sample: Sample = sampler._read(rows, batch_size)
            return sample
        return rows.steadily(lambda: self._ask_sampler(batch_size))

    def _take_from_afar(self, batch_size: int) -> _Drawn:
        rows, sampler = self._storage._rows, self._sampler
        if rows.known_layout is None:
            raise gate.not_yet(rows.ring, batch_size)
        if type(sampler) is RandomSampler:
            return read_uniformly(rows, batch_size, sampler._rng)
        if rows.ring.is_queue:
            support.check_queue_sampler(sampler)
        sample: Sample = sampler._read(rows, batch_size, takes=True)
        return sample

    def _ask_sampler(self, batch_size: int) -> Sample:
        deadline = Deadline(PATIENCE)
        while deadline.nap():
            state = self._rows.ring.state()
            if state.cursor == state.floor:
                raise no_rows_to_sample()
            with self._replay_lock:
                if self._epoch_restarts != state.restarts:
                    self._epoch_restarts = state.restarts
                    if isinstance(self._sampler, SamplerWithoutReplacement):
                        self._sampler._empty()  # another process emptied the buffer: a new epoch
                index, info = self._choose(batch_size)
            if not isinstance(self._sampler, IndexedSampler):
                index = indexing.from_positions(self._rows, index)
            data, generations = indexing.take(self._rows, index)
            # A subclass of ours says which rows it meant.
            meant = info.get("index_generation", generations)
            if meant.shape != generations.shape or torch.equal(meant, generations):
                return Sample(data, {**info, "index": index, "index_generation": generations})
        raise TimeoutError(
            f"for {PATIENCE} s, writers replaced the rows that {type(self._sampler).__name__} "
            "chose before they could be read; use a larger buffer"
        )

    def _choose(self, batch_size: int) -> Any:
        sampler, own = self._sampler, self._sampler._rng
        try:
            self._storage._generator = sampler._rng = self._rows.thread.generator or own
            return sampler.sample(self._storage, batch_size)
        finally:
            self._storage._generator = sampler._rng = own

    def _draw_and_claim(self, batch_size: int) -> _Drawn:
        def draw() -> tuple[_Drawn, int]:
            sample = self._draw(batch_size)
            return sample, sample[1]["index_generation"].numel()

        def read_from(ticket: int, count: int) -> _Drawn:
            support.check_queue_sampler(self._sampler)
            data, index, generations = self._rows.read_in_order(ticket, count)
            return data, {"index": index, "index_generation": generations}, None

        return gate.take(self._rows.ring, batch_size, draw, read_from)

    # Transforms

    def _reads_neighbours(self) -> bool:
        """Rows with batch dimensions of their own are each other's neighbours in no transform."""
        return neighbours.are_read_by(self._transform) and not self._rows.layout.batch_shape

    def _breaks(self, places: Tensor | None) -> Tensor | None:
        if places is None or not places.ndim:
            return None
        try:
            return on_one_thread(lambda: neighbours.breaks_between(self._rows, places))
        except DeadSlot:  # emptied since
            return torch.ones_like(places, dtype=torch.bool)

    def _forward(self, data: Any, breaks: Tensor | None = None) -> Any:
        with _compat.dispatch_to_tensordict(is_tensor_collection(data)):
            if breaks is None:
                return on_safe_threads(self._transform, data)
            return on_safe_threads(lambda d: neighbours.forward(self._transform, d, breaks), data)


def _seeded_from(generator: torch.Generator | None) -> torch.Generator:
    return torch.Generator().manual_seed(int(new_integers(1).random_(generator=generator)))
