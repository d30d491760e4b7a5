"""Ray actors push lists of tuples, while the driver samples."""

import collections
import contextlib
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, RayReplayBuffer

from benchmarks import measure
from benchmarks.report import Table
from benchmarks.workloads import EXTEND_ROWS
from tests.offline import check_offline, run_offline
from trl_shared import SharedReplayBuffer

FIELDS = "state", "action", "reward", "next_state", "done"
ACTORS, CAPACITY, BATCH_SIZE = 10, 100_000, 256
PAUSE = 0.01  # seconds between an actor's pushes


def _rows(count: int) -> list[tuple[Any, ...]]:
    new = np.random.default_rng()
    return [
        (new.random(200), new.integers(2, size=38), 1.0, new.random(200), False)
        for _ in range(count)
    ]


def _stacked(rows: list[tuple[Any, ...]]) -> list[np.ndarray]:
    return [np.array(column) for column in zip(*rows, strict=True)]


def _as_tensordict(rows: list[tuple[Any, ...]]) -> TensorDict:
    return TensorDict(dict(zip(FIELDS, _stacked(rows), strict=True)), [len(rows)])


class Deque:
    def __init__(self) -> None:
        self.rows = collections.deque(_rows(CAPACITY), CAPACITY)

    def extend(self, rows: list[tuple[Any, ...]]) -> None:
        self.rows.extend(rows)

    def sample(self) -> list[np.ndarray]:
        return _stacked(random.sample(self.rows, BATCH_SIZE))


class Pusher:
    def push(self, extend: Any, seconds: float) -> list[float]:
        rows, times, end = _rows(EXTEND_ROWS), [], time.monotonic() + seconds
        while time.monotonic() < end:
            times += measure.microseconds(partial(extend, rows), 1)
            time.sleep(PAUSE)
        return times


def offline(function: Callable[..., Table], *arguments: object) -> Table:
    """Measures in a program of its own, which has no route out."""
    call = f"m.{function.__name__}(*{arguments!r})"
    source = f"import json, {function.__module__} as m; print(json.dumps({call}))"
    done = run_offline([sys.executable, "-c", source], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


@contextlib.contextmanager
def started(**options: Any) -> Iterator[None]:
    import ray

    check_offline()
    torch.set_num_threads(1)
    options |= {"include_dashboard": False, "log_to_driver": False, "logging_level": "error"}
    ray.init(address="local", _node_ip_address="127.0.0.1", object_store_memory=1 << 30, **options)
    try:
        yield
    finally:
        ray.shutdown()


def run(seconds: float) -> Table:
    return offline(_measure, seconds)


@started()
def _measure(seconds: float) -> Table:
    import ray

    ours, local = SharedReplayBuffer(CAPACITY, fields=FIELDS, batch_size=BATCH_SIZE), Deque()
    actor = ray.remote(num_cpus=0)(Deque).remote()
    stock = RayReplayBuffer(storage=partial(LazyTensorStorage, CAPACITY), batch_size=BATCH_SIZE)
    for _ in range(100):
        ours.extend(rows := _rows(CAPACITY // 100))
        stock.extend(_as_tensordict(rows))
    pushers = [ray.remote(num_cpus=0)(Pusher).remote() for _ in range(ACTORS)]

    def beside(extend: Any, samples: dict[str, Any]) -> tuple[dict[str, float], float]:
        ray.get([pusher.push.remote(extend, 0.1) for pusher in pushers])
        pushing = [pusher.push.remote(extend, seconds) for pusher in pushers]
        times = measure.medians(samples, seconds, turn=5)
        return times, statistics.median(us for each in ray.get(pushing) for us in each)

    samples, push = beside(ours.extend, {"trl_shared": ours.sample, "local deque": local.sample})
    alone = measure.medians({"": partial(local.extend, _rows(EXTEND_ROWS))}, 0.1)[""]
    pushes = {"trl_shared": push, "local deque": alone}
    client = stock.client()  # the buffer itself cannot be pickled
    peers = {
        "buffer actor": (
            lambda rows: ray.get(actor.extend.remote(rows)),
            lambda: ray.get(actor.sample.remote()),
        ),
        "RayReplayBuffer": (lambda rows: client.extend(_as_tensordict(rows)), stock.sample),
    }
    for name, (extend, sample) in peers.items():
        times, pushes[name] = beside(extend, {name: sample})
        samples |= times
    return {"sample": samples, "push": pushes}
