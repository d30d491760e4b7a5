"""What `sample` does around a draw: it waits for rows, and tries again if others were quicker."""

from functools import partial
from typing import Any, cast

from torchrl.data import ReplayBuffer

from trl_shared.replay.engine import budgets, drawing
from trl_shared.replay.engine.engine import Budget
from trl_shared.ring import admission
from trl_shared.ring.errors import NoRows, closed_handle
from trl_shared.ring.schema import MAX_SIZE
from trl_shared.ring.waiting import no_batch, wait_for_rows
from trl_shared.runtime.arguments import whole_number
from trl_shared.runtime.deadline import DEFAULT_TIMEOUT, Deadline

_Result = tuple[Any, dict[str, Any]]


def size_of_batch(buffer: Any, batch_size: int | None) -> int:
    size = buffer._batch_size if batch_size is None else batch_size
    if size is None:
        raise RuntimeError("batch_size not specified; pass it to this call or to the buffer")
    return size if type(size) is int and size > 0 else whole_number("batch_size", size, 1, MAX_SIZE)


def can_sample(buffer: Any, size: int) -> bool:
    return admission.allows(buffer._storage._rows.store, size) and drawing.can_draw(buffer, size)


def wait(buffer: Any, size: int, count: int, deadline: Deadline, cancel_event: Any) -> bool:
    """Until the sampler can draw `size`, and the limit allows `count` transitions."""
    can_draw = partial(drawing.can_draw, buffer, size)
    cancelled = None if cancel_event is None else cancel_event.is_set
    return wait_for_rows(buffer._storage._rows.store, count, can_draw, deadline, cancelled)


def budget_of(max_tokens: Any, length_key: Any) -> Budget | None:
    if max_tokens is None:
        return None
    return Budget(whole_number("max_tokens", max_tokens, 1, MAX_SIZE), length_key)


def _within(buffer: Any, budget: Budget, *arguments: Any) -> _Result:
    if buffer._prefetch:
        raise ValueError("prefetch draws batches of one size; leave it out, or max_tokens")
    thread = buffer._trl_shared.thread
    try:
        thread.budget = budget
        return next_sample(buffer, budgets.group_size(buffer), *arguments)
    finally:
        thread.budget = None


def next_sample(
    buffer: Any,
    batch_size: int | None,
    waits: bool,
    timeout: float | None,
    cancel_event: Any,
    budget: Budget | None = None,
) -> _Result:
    if budget:
        return _within(buffer, budget, waits, timeout, cancel_event)
    if batch_size == 0:  # a share of a mixed batch may come to nothing
        return cast(_Result, buffer._sample(0))
    size, deadline = size_of_batch(buffer, batch_size), Deadline(timeout) if waits else None
    if timeout is None or buffer._storage._rows.store.is_local:
        return _attempts(buffer, size, deadline, cancel_event)
    return (deadline or Deadline(timeout)).run(_attempts, buffer, size, deadline, cancel_event)


def _attempts(buffer: Any, size: int, deadline: Deadline | None, cancel_event: Any) -> _Result:
    count, retries = size, None
    # A server draws in one request, so that is tried before a wait, which would be another.
    must_wait = buffer._storage._rows.store.is_local or not buffer._trl_shared.has_own_sampler
    must_wait = must_wait or (cancel_event is not None and cancel_event.is_set())
    # TorchRL's own method orders prefetches and submitted updates, and warns of two sizes.
    thread = buffer._trl_shared.thread
    is_direct = thread.budget or (
        not (buffer._prefetch or buffer._sample_dependency)
        and (buffer._batch_size in (size, None) or buffer._warned_batch_size_conflict)
    )
    while True:
        if deadline and must_wait and not wait(buffer, size, count, deadline, cancel_event):
            raise _gave_up(buffer, size, deadline, cancel_event)
        try:
            thread.waits = bool(deadline)
            sample: _Result = (
                buffer._sample(size) if is_direct else _sample_as_torchrl(buffer, size)
            )
            return sample
        except NoRows as error:  # perhaps only for a moment, or another reader was quicker
            count, must_wait = max(count, error.count), True
            if not deadline and (count > size or not can_sample(buffer, size)):
                raise
            if not (retries := retries or deadline or Deadline(DEFAULT_TIMEOUT)).interval():
                raise _gave_up(buffer, size, retries, cancel_event) from None


def _sample_as_torchrl(buffer: Any, size: int) -> Any:
    engine, restarts = buffer._trl_shared, buffer._storage._rows.store.counts(cached=True).restarts
    with buffer._futures_lock:
        if engine.prefetch_restarts != restarts:  # those batches are of rows that were emptied
            engine.prefetch_restarts = restarts
            buffer._clear_prefetch_queue_locked()
    try:
        return ReplayBuffer.sample(buffer, size, return_info=True)
    except (AttributeError, IndexError, RuntimeError):
        if buffer._prefetch_cap and not buffer._prefetch:  # close() has ended the prefetching
            raise closed_handle() from None
        raise


def _gave_up(buffer: Any, size: int, deadline: Deadline, cancel_event: Any) -> Exception:
    if cancel_event is not None and cancel_event.is_set():
        return RuntimeError("Replay-buffer sampling was cancelled.")
    return no_batch(buffer._storage._rows.store, size, deadline)
