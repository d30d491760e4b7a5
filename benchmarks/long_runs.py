"""Checkpoints against a file copy, and compression of real Atari frames."""

import os
import shutil
import tempfile
import tracemalloc
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tensordict import TensorDict
from torchrl.data import CompressedListStorage, TensorDictReplayBuffer

from benchmarks import contenders, measure
from benchmarks.workloads import EXTEND_ROWS, Workload
from trl_shared import SharedReplayBuffer

GAMES = "Pong", "Breakout", "Seaquest"
STEPS, BATCH_SIZE = 4000, 32


def _files(buffer: Any) -> list[Path]:
    return [path for path in buffer.storage._rows.store.segment.path.rglob("*") if path.is_file()]


def checkpoint(workload: Workload, seconds: float) -> dict[str, float]:
    """The peer copies the columns' files to the same disk, and syncs them as we do."""
    buffer = contenders.fill(contenders.ours(workload)).buffer
    columns = [path for path in _files(buffer) if path.name.isdigit()]
    with tempfile.TemporaryDirectory() as folder:

        def copy() -> None:
            for column in columns:
                with open(shutil.copyfile(column, f"{folder}/new"), "rb") as file:
                    os.fsync(file.fileno())
                os.replace(f"{folder}/new", f"{folder}/{column.name}")

        dumps = partial(buffer.dumps, f"{folder}/checkpoint")
        times = measure.medians({"dumps": dumps, "copy": copy}, 4 * seconds, turn=1)
        tracemalloc.start()
        dumps()
        extra = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    size = workload.capacity * workload.row_bytes
    return {
        "dumps MB/s": size / times["dumps"],
        "file copy MB/s": size / times["copy"],
        "times as slow": times["dumps"] / times["copy"],
        "extra MiB": extra / 2**20,
    }


def atari_steps(game: str, seed: int, count: int) -> Iterator[TensorDict]:
    """Batches of random play, with the usual grey 84 by 84 frames, four to a stack."""
    import ale_py
    import gymnasium
    from gymnasium import wrappers

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = wrappers.AtariPreprocessing(gymnasium.make(f"ALE/{game}-v5", frameskip=1))
    env = wrappers.FrameStackObservation(env, 4)
    env.action_space.seed(seed)
    pixels = env.reset(seed=seed)[0]
    keys = "pixels", "action", ("next", "pixels"), ("next", "reward"), ("next", "done")
    while True:
        rows = []
        for _ in range(count):
            after, reward, *ends, _ = env.step(action := env.action_space.sample())
            rows.append((pixels, action, after, np.float32(reward), any(ends)))
            pixels = env.reset()[0] if any(ends) else after
        columns = map(np.array, zip(*rows, strict=True))
        yield TensorDict(dict(zip(keys, columns, strict=True)), [count])


def compression(game: str, seconds: float) -> tuple[dict[str, float], dict[str, float]]:
    """The times of a sample, and the memory."""
    data, keys = next(atari_steps(game, 0, STEPS)), ["pixels", ("next", "pixels")]
    ours = SharedReplayBuffer(STEPS, compress=keys, batch_size=BATCH_SIZE)
    stock = TensorDictReplayBuffer(storage=CompressedListStorage(STEPS), batch_size=BATCH_SIZE)
    for batch in data.split(EXTEND_ROWS):
        ours.extend(batch.clone())
        stock.extend(batch.clone())
    used = ours.stats()["memory_bytes"]
    memory = {
        "raw MiB": data.bytes() / 2**20,
        "ours MiB": used / 2**20,
        "share": used / data.bytes(),
    }
    times = measure.medians({"trl_shared": ours.sample, "TorchRL": stock.sample}, seconds, turn=5)
    extend = measure.medians({"": partial(ours.extend, data[:EXTEND_ROWS].clone())}, 0.2)[""]
    return times, memory | {"extend µs": extend}
