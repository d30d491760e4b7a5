"""Each buffer behind one interface, given its data in the form that it likes best."""

import itertools
import logging
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import cpprb
import numpy as np
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, TensorDictReplayBuffer

from benchmarks.workloads import Workload
from trl_shared import SharedReplayBuffer, SharedStorage

Call = Callable[[], Any]

logging.getLogger("torchrl").setLevel(logging.WARNING)


class TorchRL:
    def __init__(self, buffer: Any, workload: Workload) -> None:
        self.buffer = buffer
        self.workload = workload
        self.sample = buffer.sample

    def extend(self, rows: int) -> Call:
        return partial(self.buffer.extend, TensorDict(self.workload.rows(rows), [rows]))

    def add(self) -> Call:
        return partial(self.buffer.add, TensorDict(self.workload.rows(1), [1])[0])


def ours(workload: Workload) -> TorchRL:
    return TorchRL(SharedReplayBuffer(workload.capacity, batch_size=workload.batch_size), workload)


def on_storage(storage: Any, workload: Workload, **options: Any) -> TorchRL:
    buffer = TensorDictReplayBuffer(storage=storage, batch_size=workload.batch_size, **options)
    return TorchRL(buffer, workload)


def drop_in(workload: Workload) -> TorchRL:
    return on_storage(SharedStorage(workload.capacity), workload)


def torchrl_private(workload: Workload) -> TorchRL:
    return on_storage(LazyTensorStorage(workload.capacity), workload)


def torchrl_shared(workload: Workload) -> TorchRL:
    folder = tempfile.mkdtemp(dir="/dev/shm")  # in memory, as ours is
    storage = LazyMemmapStorage(workload.capacity, scratch_dir=folder, auto_cleanup=True)
    return on_storage(storage, workload, shared=True)


class Cpprb:
    def __init__(self, workload: Workload, kind: Any = cpprb.MPReplayBuffer) -> None:
        columns = {
            "_".join(key): {"shape": shape or 1, "dtype": np.dtype(dtype)}
            for key, (shape, dtype) in workload.columns.items()
        }
        self.buffer = kind(workload.capacity, columns)
        self.workload = workload
        self.sample = partial(self.buffer.sample, workload.batch_size)

    def extend(self, rows: int) -> Call:
        arrays = {"_".join(key): array for key, array in self.workload.rows(rows).items()}
        return partial(self.buffer.add, **arrays)

    def add(self) -> Call:
        arrays = {"_".join(key): array[0] for key, array in self.workload.rows(1).items()}
        return partial(self.buffer.add, **arrays)


class PlainCopy:
    """The limit: one NumPy copy, to the next rows of one array, or from random rows of it."""

    def __init__(self, workload: Workload) -> None:
        self.ring = np.zeros((workload.capacity, workload.row_bytes), np.uint8)
        self.batch = np.zeros((workload.batch_size, workload.row_bytes), np.uint8)
        shape = 8 * workload.capacity // workload.batch_size, workload.batch_size
        self.slots = itertools.cycle(np.random.default_rng(0).integers(0, len(self.ring), shape))
        self.cursor = 0
        self.workload = workload

    def _next(self, rows: int) -> np.ndarray:
        start = self.cursor if self.cursor + rows <= len(self.ring) else 0
        self.cursor = start + rows
        return self.ring[start : self.cursor]

    def sample(self) -> None:
        self.ring.take(next(self.slots), 0, self.batch, "clip")

    def write(self, batch: np.ndarray) -> None:
        np.copyto(self._next(len(batch)), batch)

    def extend(self, rows: int) -> Call:
        return partial(self.write, np.ones((rows, self.ring.shape[1]), np.uint8))

    def add(self) -> Call:
        return self.extend(1)


CONTENDERS: dict[str, Callable[[Workload], Any]] = {
    "SharedReplayBuffer": ours,
    "drop-in": drop_in,
    "TorchRL shared": torchrl_shared,
    "TorchRL private": torchrl_private,
    "cpprb MP": Cpprb,
    "plain copy": PlainCopy,
}


def fill(contender: Any) -> Any:
    """Makes it a full buffer, every page of which this process has touched."""
    workload = contender.workload
    rows = workload.capacity // 500
    extend = contender.extend(rows)
    for _ in range(workload.capacity // rows):
        extend()
    return contender
