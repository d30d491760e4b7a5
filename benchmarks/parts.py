"""TorchRL's sampling parts and its max-value writer, on our storage and on its own."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torchrl.data import (
    HERReplayBuffer,
    LazyTensorStorage,
    ReplayBufferEnsemble,
    SliceSamplerWithoutReplacement,
    StreamingSliceSampler,
    TensorDictMaxValueWriter,
    TensorDictReplayBuffer,
)
from torchrl.data.replay_buffers import Sequence, SubgoalTriplet
from torchrl.envs.transforms import MultiStepTransform

from benchmarks import measure
from benchmarks.contenders import Call
from benchmarks.report import Table
from benchmarks.sampling import EPISODE_LENGTH, SLICE_LENGTH, SLICES
from benchmarks.workloads import EXTEND_ROWS, WORKLOADS
from trl_shared import NStep, SharedStorage

SMALL = WORKLOADS["small"]
SIZES = 10**4, SMALL.capacity, 10**7
ROWS = SLICES * SLICE_LENGTH


def _reward(data: TensorDict) -> torch.Tensor:
    return (data["achieved_goal"] == data["desired_goal"]).all(-1, keepdim=True).float()


def _with_unit(unit: Any, storage: Any) -> Any:
    return TensorDictReplayBuffer(storage=storage, sample_unit=unit)


def _with_sampler(cls: Any, storage: Any) -> Any:
    sampler = cls(slice_len=SLICE_LENGTH, traj_key="episode")
    return TensorDictReplayBuffer(storage=storage, sampler=sampler)


def _n_step(storage: Any) -> Any:
    """TorchRL computes the returns as it writes."""
    if isinstance(storage, SharedStorage):
        return _with_unit(NStep(3, 0.99), storage)
    return TensorDictReplayBuffer(storage=storage, transform=MultiStepTransform(3, 0.99))


# How to build each part's buffer, and the size to ask of it for a batch of `ROWS` rows.
PARTS: dict[str, tuple[Callable[[Any], Any], int]] = {
    "Sequence": (partial(_with_unit, Sequence(SLICE_LENGTH - 8, burn_in=8)), SLICES),
    "SubgoalTriplet": (partial(_with_unit, SubgoalTriplet()), ROWS // 4),
    "NStep": (_n_step, ROWS),
    "hindsight": (lambda storage: HERReplayBuffer(_reward, storage=storage), ROWS),
    "slices without replacement": (partial(_with_sampler, SliceSamplerWithoutReplacement), ROWS),
    "streaming slices": (partial(_with_sampler, StreamingSliceSampler), ROWS),
}


def _steps(first: int, count: int) -> TensorDict:
    steps, numbers = TensorDict(SMALL.rows(count), [count]), torch.arange(first, first + count)
    steps["episode"] = numbers // EPISODE_LENGTH
    steps["next", "done"] = (numbers[:, None] + 1) % EPISODE_LENGTH == 0
    steps["achieved_goal"], steps["desired_goal"] = torch.zeros(2, count, 3)
    return steps


def _write_and_sample(make: Any, count: int, storage: Any) -> Call:
    buffer, step = make(storage), storage.max_size // 50
    many = _steps(0, step)
    while len(buffer) < storage.max_size:
        buffer.extend(many.copy())
        many["episode"] = many["episode"] + step // EPISODE_LENGTH
    batches = itertools.cycle(_steps(0, 50 * EPISODE_LENGTH).split(EXTEND_ROWS))

    def call() -> Any:
        buffer.extend(next(batches))
        # TorchRL's hindsight buffer raises where it should find its cache outdated.
        vars(buffer)["_last_cache_key"] = None
        return buffer.sample(count)

    call()
    return call


def sampling(seconds: float) -> Table:
    table = {}
    for name, (make, count) in PARTS.items():
        storages = {f"{size:,} rows": SharedStorage(size) for size in SIZES}
        storages["TorchRL private"] = LazyTensorStorage(SMALL.capacity)
        calls = {who: _write_and_sample(make, count, storage) for who, storage in storages.items()}
        table[name] = measure.medians(calls, seconds)
        del storages, calls
    return table


def _ensemble(storage: Any) -> Call:
    members = [TensorDictReplayBuffer(storage=storage(SMALL.capacity)) for _ in range(2)]
    for member in members:
        member.extend(_steps(0, SMALL.capacity))
    return partial(ReplayBufferEnsemble(*members, sample_from_all=True).sample, ROWS)


def _ranked(storage: Any, rows: int) -> Call:
    """Ranks rise slowly, so that about half of the rows replace another."""
    writer, generator = TensorDictMaxValueWriter(), torch.Generator().manual_seed(0)
    buffer, size = TensorDictReplayBuffer(storage=storage(SIZES[0]), writer=writer), SIZES[0]
    steps = _steps(0, 20 * size)
    noise = torch.rand(len(steps), generator=generator)
    steps["next", "reward"] = (noise + torch.arange(len(steps)) / size / 8)[:, None]
    buffer.extend(steps[:size])
    batches = iter(steps[size:].split(rows) if rows > 1 else steps[size : 3 * size].unbind(0))
    write = buffer.extend if rows > 1 else buffer.add
    return lambda: write(next(batches))


def others(seconds: float) -> Table:
    kinds = {"trl_shared": SharedStorage, "TorchRL private": LazyTensorStorage}
    table = {"ensemble": measure.medians({k: _ensemble(v) for k, v in kinds.items()}, seconds)}
    for name, rows in {"max-value add": 1, "max-value extend": EXTEND_ROWS}.items():
        calls = {who: _ranked(storage, rows) for who, storage in kinds.items()}
        table[name] = measure.medians(calls, min(seconds, 2))  # before the rows run out
    return table
