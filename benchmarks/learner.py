"""What drawing its batches adds to a learner's step."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks import contenders, measure, on_address
from benchmarks.report import Table
from benchmarks.workloads import Workload
from trl_shared import SharedStorage

BATCH_SIZES = {"wide": 1024, "pixels": 64}  # 3.6 MB of each
STEPS_PER_TURN = 4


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
    draws = {"alone": int, "`sample()`": lambda: rb.sample(size), "`batches()`": batches.__next__}
    turns, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        turns.append([_turn(draw, step) for draw in draws.values()])
    batches.close()
    # The machine's speed drifts, so each turn is compared with its neighbours alone.
    alone, *others = np.array(turns).T
    added = {
        f"{name} adds": float(np.median(times - alone))
        for name, times in zip(list(draws)[1:], others, strict=True)
    }
    plain, ahead = added.values()
    return {"step": float(np.median(alone)), **added, "share": ahead / plain}


def _turn(draw: Callable[[], object], step: Callable[[], None]) -> float:
    """Its first steps use batches that were drawn in the pause, so they do not count."""
    times = measure.microseconds(lambda: (draw(), step()), 2 * STEPS_PER_TURN)
    return statistics.mean(times[STEPS_PER_TURN:])


def run(workload: Workload, seconds: float, **options: Any) -> Table:
    """The server needs the spare core too, so the remote learner's step is longer."""
    size, storage = BATCH_SIZES[workload.name], SharedStorage(workload.capacity)
    workload = dataclasses.replace(workload, batch_size=size)
    local = contenders.fill(contenders.on_storage(storage, workload, **options)).buffer
    table = {f"{size:,} rows of {workload.name}": _steps(local, size, _learner(1300), seconds)}
    del local, storage
    with on_address.served({"max_size": workload.capacity}, **options) as (remote, _):
        contenders.fill(contenders.TorchRL(remote, workload))
        table[f"the same, remote {workload.name}"] = _steps(remote, size, _learner(5000), seconds)
    return table
