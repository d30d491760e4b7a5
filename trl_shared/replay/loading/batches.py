"""What `batches()` returns."""

import itertools
from collections.abc import Generator, Iterator
from typing import Any

import torch

from trl_shared.replay.compat.torchrl_private import has_steps
from trl_shared.replay.engine import generators
from trl_shared.replay.engine.engine import ThreadState
from trl_shared.replay.loading.prefetch import Cancellation, Handover, prefetch_in_thread
from trl_shared.replay.loading.stream import BatchStream
from trl_shared.replay.loading.to_device import Upload
from trl_shared.rows.ahead import DrawAhead
from trl_shared.runtime.arguments import whole_number
from trl_shared.tensors.torch_private import CPU

MAX_PREFETCH = 1024


def batches(stream: BatchStream, device: Any, prefetch: int | None) -> Iterator[Any]:
    buffer = stream.replay_buffer
    if prefetch is None:
        prefetch = 0 if buffer._storage._rows.store.is_queue else 2
    steps = whole_number("prefetch", prefetch, 0, MAX_PREFETCH)
    device = (buffer._storage._read_device or CPU) if device is None else device
    upload, cancellation = Upload(torch.device(device)), Cancellation()
    drawn = itertools.islice(stream.until(cancellation), stream.num_batches)
    # A transform may drop columns, which would then cross for nothing.
    thread = buffer._trl_shared.thread
    handovers = upload.each(drawn, ThreadState() if has_steps(buffer._transform) else thread)
    if not steps:
        return (handover() for handover in handovers)
    generator = generators.split(buffer._sampler._rng)

    def start_thread() -> Iterator[Handover]:
        upload.set_thread_device()
        thread.generator = generator
        return handovers

    def prefetched() -> Iterator[Any]:
        is_native = upload.does_nothing and _only_gathers(buffer)
        if not is_native or (yield from _while_native(buffer, handovers, generator)):
            yield from prefetch_in_thread(start_thread, cancellation, steps)

    return prefetched()


def _only_gathers(buffer: Any) -> bool:
    """Whether one native draw is nearly all of a sample's work, if it can make one."""
    is_expanded = buffer._sample_unit is not None or buffer._trl_shared.goals
    return not (has_steps(buffer._transform) or buffer._prefetch or is_expanded)


def _while_native(
    buffer: Any, handovers: Iterator[Handover], generator: Any
) -> Generator[Any, None, bool]:
    """Draws in the caller's thread for as long as the extension draws ahead, and at least once.
    Returns whether there may be more batches."""
    own, rows, ahead = buffer._trl_shared, buffer._storage._rows, DrawAhead()
    while True:
        before = own.thread.generator
        try:
            own.thread.generator, rows.thread.ahead, ahead.is_used = generator, ahead, False
            handover = next(handovers, None)
        finally:
            own.thread.generator, rows.thread.ahead = before, None
        if handover is None:
            return False
        yield handover()
        if not ahead.is_used:
            return True
