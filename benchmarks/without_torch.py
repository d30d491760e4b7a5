"""The NumPy face beside cpprb, and the buffer for Stable-Baselines3 beside its own."""

import functools
import os
import statistics
import subprocess
import sys
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common import buffers

import trl_shared
from benchmarks import measure
from benchmarks.contenders import Call, Cpprb, fill
from benchmarks.report import Table
from benchmarks.workloads import EXTEND_ROWS, WORKLOADS, Workload

SMALL = WORKLOADS["small"]
STARTS = 15

_ACTORS = {
    "NumPy alone": "",
    "trl_shared": "import trl_shared.numpy as shared; shared.attach(sys.argv[1]).add({'x': row})",
    "cpprb": "import cpprb; cpprb.MPReplayBuffer(1000, {'x': {'shape': 17}}).add(x=row)",
    "with torch": "import trl_shared; trl_shared.attach(sys.argv[1]).add({'x': row})",
}
_PROGRAM = """
import sys, time, numpy
row = numpy.zeros(17, "f")
{}
(private,) = (line for line in open("/proc/self/status") if line.startswith("RssAnon"))
print(time.process_time(), private.split()[1])
"""


def start() -> Table:
    """Of a new program, up to the end of its first write."""
    found: dict[str, list[Any]] = {who: [] for who in _ACTORS}
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has been compiled
    with trl_shared.numpy.ReplayBuffer(1000, name=(name := f"benchmark-{os.getpid()}")):
        for turn in range(STARTS):
            for who, source in list(_ACTORS.items())[: None if turn < 1 else -1]:
                command = [sys.executable, "-c", _PROGRAM.format(source), name]
                seconds, kib = subprocess.check_output(command, env=environment).split()
                found[who].append((1000 * float(seconds), int(kib) / 1024))
        trl_shared.unlink(name)
    medians = {
        who: [*map(statistics.median, zip(*runs, strict=True))] for who, runs in found.items()
    }
    return {
        figure: {who: values[number] for who, values in medians.items()}
        for number, figure in enumerate(["processor ms", "private MiB"])
    }


class Ours:
    def __init__(self, workload: Workload) -> None:
        self.buffer, self.workload = trl_shared.numpy.ReplayBuffer(workload.capacity), workload
        self.sample = partial(self.buffer.sample, workload.batch_size)

    def _nested(self, count: int, index: Any) -> dict[str, Any]:
        nested: dict[str, Any] = {}
        for (*path, name), array in self.workload.rows(count).items():
            functools.reduce(lambda d, key: d.setdefault(key, {}), path, nested)[name] = array[
                index
            ]
        return nested

    def extend(self, rows: int) -> Call:
        return partial(self.buffer.extend, self._nested(rows, ...))

    def add(self) -> Call:
        return partial(self.buffer.add, self._nested(1, 0))


def calls(seconds: float) -> Table:
    pair = {"trl_shared": fill(Ours(SMALL)), "cpprb MP": fill(Cpprb(SMALL))}
    kinds = {"add": lambda c: c.add(), "extend": lambda c: c.extend(EXTEND_ROWS)}
    return {
        name: measure.medians({who: make(each) for who, each in pair.items()}, seconds)
        for name, make in (kinds | {"sample": lambda c: c.sample}).items()
    }


def _step() -> tuple[Any, ...]:
    state, action = np.ones((1, 17), np.float32), np.zeros((1, 6), np.float32)
    return state, state.copy(), action, np.ones(1, np.float32), np.zeros(1, bool), [{}]


def _training_step(cls: Any) -> Call:
    """Of DQN, whose networks are the smallest, and which adds four rows for each sample."""
    model = DQN("MlpPolicy", "CartPole-v1", batch_size=256, replay_buffer_class=cls, device="cpu")
    model.learn(1000)
    callback = model._setup_learn(1 << 40, reset_num_timesteps=False)[1]

    def step() -> None:
        model.collect_rollouts(model.env, callback, model.train_freq, model.replay_buffer)
        model.train(1, model.batch_size)

    return step


def stable_baselines(seconds: float) -> Table:
    classes = {"trl_shared": trl_shared.sb3.ReplayBuffer, "its own": buffers.ReplayBuffer}
    states, actions = spaces.Box(-9, 9, (17,)), spaces.Box(-1, 1, (6,))
    pair = {who: cls(SMALL.capacity, states, actions, "cpu") for who, cls in classes.items()}
    one = _step()
    pair["trl_shared"].add(*one)
    rows = pair["trl_shared"]._rb
    for _ in range(100):
        rows.extend(rows.sample(SMALL.capacity // 100))
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        getattr(pair["its own"], name).fill(1)
    pair["its own"].full = True
    return {
        "sample": measure.medians({w: partial(rb.sample, 256) for w, rb in pair.items()}, seconds),
        "add": measure.medians({who: partial(rb.add, *one) for who, rb in pair.items()}, seconds),
        "training step": measure.medians(
            {who: _training_step(cls) for who, cls in classes.items()}, 4 * seconds, 1
        ),
    }
