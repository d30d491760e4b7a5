"""What `batches()` returns."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from trl_shared.replay.compat.torchrl_private import has_steps
from trl_shared.replay.engine import generators
from trl_shared.replay.engine.engine import ThreadState
from trl_shared.replay.loading.prefetch import Cancellation, Handover, prefetch_in_thread
from trl_shared.replay.loading.stream import BatchStream
from trl_shared.replay.loading.to_device import Upload
from trl_shared.runtime.arguments import whole_number
from trl_shared.tensors.torch_private import CPU

MAX_PREFETCH = 1024


def batches(stream: BatchStream, device: Any, prefetch: int | None) -> Iterator[Any]:
    buffer = stream.replay_buffer
    if prefetch is None:
        prefetch = 0 if buffer._storage._rows.store.is_queue else 2
    steps = whole_number("prefetch", prefetch, 0, MAX_PREFETCH)
    device = (buffer._storage._read_device or CPU) if device is None else device
    upload, thread = Upload(torch.device(device)), buffer._trl_shared.thread

    def handovers(cancellation: Cancellation) -> Iterator[Handover]:
        drawn = itertools.islice(stream.until(cancellation), stream.num_batches)
        # A transform may drop columns, which would then cross for nothing.
        return upload.each(drawn, ThreadState() if has_steps(buffer._transform) else thread)

    if not steps:
        return (handover() for handover in handovers(Cancellation()))
    generator = generators.split(buffer._sampler._rng)

    def start_thread(cancellation: Cancellation) -> Iterator[Handover]:
        upload.set_thread_device()
        thread.generator = generator
        return handovers(cancellation)

    return prefetch_in_thread(start_thread, steps)
