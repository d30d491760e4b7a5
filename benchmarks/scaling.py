"""What ten times the capacity, the keys or the writers cost, and what more cores give."""

import dataclasses
import mmap
import os
import time
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from benchmarks import measure
from benchmarks.contenders import Call, PlainCopy, fill, ours, torchrl_private
from benchmarks.report import Table
from benchmarks.workloads import EXTEND_ROWS, WORKLOADS
from trl_shared import SharedReplayBuffer

SMALL = WORKLOADS["small"]
LARGE_BATCH = 1024


def _compared(buffers: list[Any], batches: list[Any], seconds: float) -> Table:
    """The first buffer, the second, and their ratio."""
    calls = [rb.sample for rb in buffers] + list(map(_gather_like, buffers))
    samples = list(
        measure.medians({str(n): call for n, call in enumerate(calls)}, seconds).values()
    )
    extends = {str(n): partial(rb.extend, batches[n]) for n, rb in enumerate(buffers)}
    figures = {
        "sample µs": samples[:2],
        "NumPy's gather µs": samples[2:],
        "extend µs": measure.medians(extends, seconds).values(),
        "MiB": [sum(measure.file_sizes(rb).values()) / 2**20 for rb in buffers],
    }
    return {name: _growth(*pair) for name, pair in figures.items()}


def _gather_like(rb: Any) -> Call:
    """What the job needs: scattered reads grow slower as arrays outgrow the caches and the TLB."""
    rows, random = len(rb), np.random.default_rng(0)
    arrays = [_shared_copies(row.numpy(), rows) for row in _columns_of(rb[0])]

    def gather() -> Any:
        slots = random.integers(rows, size=rb.batch_size)
        return [array.take(slots, 0) for array in arrays]

    return gather


def _shared_copies(row: np.ndarray, count: int) -> np.ndarray:
    """NumPy's own memory has huge pages, which Linux by default gives to no shared memory."""
    array = np.ndarray((count, *row.shape), row.dtype, mmap.mmap(-1, count * row.nbytes))
    array[:] = row
    return array


def _columns_of(row: Any) -> list[torch.Tensor]:
    return list(row.exclude("index").values(True, True))


def _growth(before: float, after: float) -> dict[str, float]:
    return {"before": before, "ten times": after, "growth": after / before}


def capacity(seconds: float) -> Table:
    sizes = SMALL.capacity, 10 * SMALL.capacity
    buffers = [fill(ours(dataclasses.replace(SMALL, capacity=size))).buffer for size in sizes]
    return _compared(buffers, [TensorDict(SMALL.rows(EXTEND_ROWS), [EXTEND_ROWS])] * 2, seconds)


def keys(seconds: float) -> Table:
    buffers, batches = [], []
    for count in (10, 100):
        columns = {f"key{number}": torch.ones(EXTEND_ROWS, 8) for number in range(count)}
        batches.append(TensorDict(columns, [EXTEND_ROWS]))
        buffers.append(rb := SharedReplayBuffer(500_000, batch_size=SMALL.batch_size))
        while len(rb) < rb.storage.max_size:
            rb.extend(batches[-1])
    return _compared(buffers, batches, seconds)


def writers(seconds: float) -> Table:
    figures = []
    for count in (measure.WRITERS, 10 * measure.WRITERS):
        contender = fill(ours(SMALL))
        rate = _rate(contender, count, seconds)
        size = sum(measure.file_sizes(contender.buffer).values()) / 2**20
        figures.append((1e6 * EXTEND_ROWS / rate, size))
    times, sizes = zip(*figures, strict=True)
    return {"µs between commits": _growth(*times), "MiB": _growth(*sizes)}


def _rate(contender: Any, count: int, seconds: float) -> float:
    with measure.busy_writers(contender, count, seconds / 2) as rate:
        time.sleep(seconds)
        return rate()


def cores(seconds: float) -> Table:
    """Rows a second from one writer, and from one for each core."""
    count, table = len(os.sched_getaffinity(0)), {}
    for name, workload in WORKLOADS.items():
        alone, together, one_copy, copies = (
            _rate(contender, number, seconds)
            for contender in map(fill, (ours(workload), PlainCopy(workload)))
            for number in (1, count)
        )
        table[name] = {
            "one writer": alone,
            f"{count} writers": together,
            "share of linear": together / alone / count,
            "a plain copy's share": copies / one_copy / count,
        }
    return table


def threads(seconds: float) -> Table:
    """A batch large enough for torch, and us, to share among threads."""
    counts, pixels = (1, len(os.sched_getaffinity(0))), WORKLOADS["pixels"]
    pixels = dataclasses.replace(pixels, batch_size=LARGE_BATCH)
    makers = {"SharedReplayBuffer": ours, "TorchRL private": torchrl_private}
    calls, table = {who: fill(make(pixels)).sample for who, make in makers.items()}, {}
    for count in counts:
        torch.set_num_threads(count)
        table[f"threads: {count}"] = measure.medians(calls, seconds, turn=3)
    torch.set_num_threads(1)
    return table
