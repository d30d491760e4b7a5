"""The measurements of priorities, slices and waiting."""

import multiprocessing
import statistics
import time
from functools import partial
from typing import Any

import cpprb
import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, PrioritizedSampler, SliceSampler

from benchmarks import contenders
from benchmarks.contenders import Call
from benchmarks.workloads import EXTEND_ROWS, Workload
from trl_shared import SharedReplayBuffer, SharedStorage

ALPHA, BETA = 0.7, 0.5
SLICES, SLICE_LENGTH, EPISODE_LENGTH = 8, 32, 200
WAKES = 200


def _errors(workload: Workload) -> np.ndarray:
    return np.random.default_rng(0).exponential(size=workload.batch_size).astype(np.float32)


def _prioritized(storage: Any, workload: Workload) -> Call:
    sampler = PrioritizedSampler(workload.capacity, ALPHA, BETA)
    buffer = contenders.fill(contenders.on_storage(storage, workload, sampler=sampler)).buffer
    errors = torch.from_numpy(_errors(workload))

    def step() -> Any:
        batch = buffer.sample()
        buffer.update_tensordict_priority(batch.set("td_error", errors))
        return batch

    return step


def _cpprb_prioritized(workload: Workload) -> Call:
    kind = partial(cpprb.MPPrioritizedReplayBuffer, alpha=ALPHA)
    buffer, errors = contenders.fill(contenders.Cpprb(workload, kind)).buffer, _errors(workload)

    def step() -> Any:
        batch = buffer.sample(workload.batch_size, beta=BETA)
        buffer.update_priorities(batch["indexes"], errors)
        return batch

    return step


def prioritized(workload: Workload) -> dict[str, Call]:
    """Each call samples a batch and updates its priorities."""
    return {
        "drop-in": _prioritized(SharedStorage(workload.capacity), workload),
        "TorchRL private": _prioritized(LazyTensorStorage(workload.capacity), workload),
        "cpprb MP": _cpprb_prioritized(workload),
    }


def slices(storage: Any, workload: Workload) -> Call:
    """Each call writes a few steps, then samples slices."""
    sampler = SliceSampler(slice_len=SLICE_LENGTH, traj_key="episode")
    buffer = contenders.on_storage(storage, workload, sampler=sampler).buffer

    def write(steps: TensorDict) -> None:
        first = buffer.write_count
        steps["episode"] = torch.arange(first, first + len(steps)) // EPISODE_LENGTH
        buffer.extend(steps)

    def batch(rows: int) -> TensorDict:
        return TensorDict(workload.rows(rows), [rows]).zero_()

    many, few = batch(storage.max_size // 50), batch(EXTEND_ROWS)
    while len(buffer) < storage.max_size:
        write(many)

    def step() -> Any:
        write(few)
        return buffer.sample(SLICES * SLICE_LENGTH)

    step()
    return step


def _wait(buffer: Any, wait: Call, pipe: Any) -> None:
    while buffer.is_alive:
        clock = time.process_time()
        try:
            wait()
        except RuntimeError:  # shut down
            pipe.send(time.process_time() - clock)
        else:
            pipe.send(time.perf_counter())


def _waiter(buffer: Any, wait: Call, wake: Call, seconds: float) -> dict[str, float]:
    ours, theirs = multiprocessing.Pipe()
    waiter = multiprocessing.get_context("fork").Process(target=_wait, args=(buffer, wait, theirs))
    waiter.start()
    delays = []
    for pause in np.random.default_rng(0).uniform(0.005, 0.025, WAKES):
        time.sleep(pause)
        start = time.perf_counter()
        wake()
        delays.append((ours.recv() - start) * 1e6)
    time.sleep(seconds)
    buffer.shutdown()
    busy = ours.recv()
    waiter.join()
    return {
        "median µs": statistics.median(delays),
        "p99 µs": statistics.quantiles(delays, n=100)[-1],
        "% of a core": 100 * busy / seconds,
    }


def waiters(workload: Workload, seconds: float) -> dict[str, dict[str, float]]:
    """From the start of the call that frees a waiter to the end of the waiter's own call."""
    rows, table = TensorDict(workload.rows(EXTEND_ROWS), [EXTEND_ROWS]), {}
    half = EXTEND_ROWS // 2
    limits = {
        "rate limit": {"samples_per_insert": 1, "min_size": half, "tolerance": half},
        "queue": {"consume_after_n_samples": 1},
    }
    for name, limit in limits.items():
        for side in ("learner", "actor"):
            buffer = SharedReplayBuffer(EXTEND_ROWS, batch_size=EXTEND_ROWS, **limit)
            write, sample = partial(buffer.extend, rows), partial(buffer.sample, wait=True)
            write()
            if side == "learner":
                sample()
            calls = (sample, write) if side == "learner" else (write, sample)
            table[f"{name}, {side}"] = _waiter(buffer, *calls, seconds)
    return table
