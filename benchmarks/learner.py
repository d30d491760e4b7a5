"""What drawing its batches adds to a learner's step."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import contenders, on_address
from benchmarks.report import Table
from benchmarks.workloads import Workload
from trl_shared import SharedStorage

BATCH_SIZES = {"wide": 1024, "pixels": 32}
STEPS_PER_TURN = 30


def _learner(microseconds: float) -> Callable[[], None]:
    """Many small torch calls, each of which gives up the GIL and wants it back."""
    values, weights = torch.ones(16, 16), torch.eye(16)

    def step(count: int) -> None:
        for _ in range(count):
            torch.relu(values @ weights) + 1

    step(100)
    start = time.perf_counter()
    step(2000)
    count = round(microseconds / (1e6 * (time.perf_counter() - start) / 2000))
    return lambda: step(count)


def _steps(rb: Any, size: int, step: Callable[[], None], seconds: float) -> dict[str, float]:
    batches = rb.batches(size)
    draws = {"alone": int, "sample()": lambda: rb.sample(size), "batches()": batches.__next__}
    times: dict[str, list[float]] = {name: [] for name in draws}
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        for name, draw in draws.items():
            for _ in range(STEPS_PER_TURN):
                start = time.perf_counter()
                _batch = draw()
                step()
                times[name].append(1e6 * (time.perf_counter() - start))
    batches.close()
    row = {name: statistics.median(values) for name, values in times.items()}
    return row | {"share": (row["batches()"] - row["alone"]) / (row["sample()"] - row["alone"])}


def run(workload: Workload, seconds: float, **options: Any) -> Table:
    """The server needs the spare core too, so the remote learner's step is longer."""
    size, storage = BATCH_SIZES[workload.name], SharedStorage(workload.capacity)
    local = contenders.fill(contenders.on_storage(storage, workload, **options)).buffer
    table = {f"{size:,} rows of {workload.name}": _steps(local, size, _learner(1300), seconds)}
    del local, storage
    with on_address.served({"max_size": workload.capacity}, **options) as (remote, _):
        contenders.fill(contenders.TorchRL(remote, workload))
        table[f"the same, remote {workload.name}"] = _steps(remote, size, _learner(5000), seconds)
    return table
