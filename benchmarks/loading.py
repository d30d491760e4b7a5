"""Batches through a DataLoader and onto a GPU, and one dataset in many workers."""

import multiprocessing
import os
import statistics
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from torchrl.data import LazyTensorStorage, tensordict_collate

from benchmarks import contenders, measure
from benchmarks.workloads import Workload
from trl_shared import SharedDataset, SharedStorage

WORKERS = 2
BURST = 50  # batches timed together, many more than are prefetched
STATE_BYTES = 4096


def heavy(batch: Any) -> Any:
    pixels = batch["observation"] / 255
    return batch.set("observation", pixels + torch.randn_like(pixels))


def _pair(workload: Workload, **options: Any) -> list[Any]:
    storages = SharedStorage(workload.capacity), LazyTensorStorage(workload.capacity)
    return [contenders.fill(contenders.on_storage(s, workload, **options)).buffer for s in storages]


def _per_batch(sources: dict[str, Iterator[Any]], seconds: float, end: Any = int) -> Any:
    def burst(batches: Iterator[Any]) -> None:
        for _ in range(BURST):
            next(batches)
        end()

    calls = {name: partial(burst, batches) for name, batches in sources.items()}
    return {name: us / BURST for name, us in measure.medians(calls, seconds, turn=1).items()}


def loaders(workload: Workload, seconds: float, transform: Any = None) -> dict[str, float]:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    ours, stock = _pair(workload, transform=transform)
    options = {"collate_fn": tensordict_collate, "multiprocessing_context": "fork"}
    sources = {
        name: iter(DataLoader(buffer.as_dataset(), None, num_workers=WORKERS, **options))
        for name, buffer in {"trl_shared": ours, "TorchRL": stock}.items()
    }
    return _per_batch(sources | {"trl_shared, no workers": iter(ours)}, seconds)


def to_gpu(workload: Workload, seconds: float) -> dict[str, float]:
    ours, stock = _pair(workload)
    sources = {
        "batches": ours.batches(device="cuda"),
        "batches, no prefetch": ours.batches(device="cuda", prefetch=0),
        "TorchRL private": (batch.to("cuda") for batch in stock),
    }
    return _per_batch(sources, seconds, torch.cuda.synchronize)


def _pss(pid: int) -> int:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("Pss:"))


def dataset(size: int, workers: int) -> dict[str, float]:
    """All ask at once and read every row. Their PSS is compared with that for a dataset of one."""
    context, name = multiprocessing.get_context("fork"), f"benchmark-{os.getpid()}"
    loads = context.Value("q")

    def load(rows: int) -> Any:
        loads.value += 1
        return {"state": np.ones((rows, STATE_BYTES), np.uint8)}

    def work(rows: int, together: Any) -> None:
        together.wait()
        data = SharedDataset.create(partial(load, rows), name=name)
        for start in range(0, rows, 16):
            data[start : start + 16]
        together.wait()
        together.wait()

    def run(rows: int) -> tuple[int, float]:
        loads.value, together = 0, context.Barrier(workers + 1, timeout=600)
        started = [context.Process(target=work, args=(rows, together)) for _ in range(workers)]
        for process in started:
            process.start()
        together.wait()
        together.wait()
        total = sum(_pss(process.pid) for process in started)
        opening = measure.microseconds(partial(SharedDataset.open, name), 20)
        together.wait()
        for process in started:
            process.join()
        SharedDataset.open(name).unlink()
        return total, statistics.median(opening) / 1000

    (baseline, _), (total, opening) = run(1), run(size // STATE_BYTES)
    return {"loads": loads.value, "copies by PSS": (total - baseline) / size, "ms to open": opening}
