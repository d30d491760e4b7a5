"""Shared frames against raw rows and against peers: memory, and the times of calls."""

import contextlib
import itertools
import multiprocessing
import subprocess
import tracemalloc
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from benchmarks import measure, on_address
from benchmarks.contenders import Call
from benchmarks.long_runs import atari_steps
from benchmarks.report import Table
from benchmarks.workloads import EXTEND_ROWS
from tests.offline import check_offline
from trl_shared import SharedReplayBuffer

STACK, SIDE = 4, 84
FRAME_BYTES = SIDE * SIDE
WRITERS, EPISODE = 8, 120
CAPACITY, BATCH_SIZES = 20_000, (32, 256)
DEDUP = {"dedup": {"pixels": -3}}
KINDS = {"dedup": DEDUP, "raw": {}}
BREAKOUT_STEPS = 1_000_000

_UNSHARED_ROWS = 4 * CAPACITY // 16  # far more than a buffer looks back


def _episodes(seed: int, rows: int, channels_last: bool) -> Iterator[TensorDict]:
    """Noise, and no padding: an episode starts with a whole stack of new frames."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        shape = EPISODE + STACK, SIDE, SIDE
        frames = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
        stacks = frames.unfold(0, STACK, 1)
        stacks = stacks if channels_last else stacks.permute(0, 3, 1, 2)
        after = {
            "pixels": stacks[1:].contiguous(),
            "reward": torch.zeros(EPISODE, 1),
            "done": torch.arange(EPISODE)[:, None] == EPISODE - 1,
        }
        action = torch.zeros(EPISODE, dtype=torch.int64)
        steps = TensorDict(
            pixels=stacks[:-1].contiguous(), action=action, next=after, batch_size=[EPISODE]
        )
        yield from steps.split(rows) if rows > 1 else steps


def interleaved(rows: int = EXTEND_ROWS, channels_last: bool = False) -> Iterator[TensorDict]:
    """The batches of several writers, who take turns."""
    writers = (_episodes(seed, rows, channels_last) for seed in range(WRITERS))
    return itertools.chain.from_iterable(zip(*writers, strict=True))


def _write_turns(rb: Any, seed: int, turns: list[Any], batches: int) -> None:
    for batch in itertools.islice(_episodes(seed, EXTEND_ROWS, False), batches):
        turns[seed].acquire()
        rb.extend(batch)
        turns[(seed + 1) % WRITERS].release()


def _filled(**settings: Any) -> Any:
    """For two laps, by processes that take turns, so that each is as far back as can be."""
    rb, context = SharedReplayBuffer(CAPACITY, **settings), multiprocessing.get_context("fork")
    turns = [context.Semaphore(number == 0) for number in range(WRITERS)]
    batches = 2 * CAPACITY // EXTEND_ROWS // WRITERS
    writers = [
        context.Process(target=_write_turns, args=(rb, seed, turns, batches))
        for seed in range(WRITERS)
    ]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    return rb


def _cpprb_bytes() -> int:
    """It takes one writer's steps, with channels last."""
    import cpprb

    batches = itertools.islice(_episodes(0, EPISODE, True), CAPACITY // EPISODE + 1)
    fields = {"obs": {"shape": (SIDE, SIDE, STACK), "dtype": np.uint8}, "rew": {}, "done": {}}
    tracemalloc.start()  # which sees NumPy's arrays, and not the tensors that feed them
    rb = cpprb.ReplayBuffer(CAPACITY, fields, next_of="obs", stack_compress="obs")
    for steps in batches:
        after = steps["next"].numpy()
        rb.add(
            obs=steps["pixels"].numpy(),
            next_obs=after["pixels"],
            rew=after["reward"],
            done=after["done"],
        )
        rb.on_episode_end()
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return size


def _sb3_bytes() -> int:
    from gymnasium import spaces
    from stable_baselines3.common.buffers import ReplayBuffer

    pixels = spaces.Box(0, 255, (STACK, SIDE, SIDE), np.uint8)
    options = {"optimize_memory_usage": True, "handle_timeout_termination": False}
    rb = ReplayBuffer(CAPACITY, pixels, spaces.Discrete(4), "cpu", **options)
    return sum(array.nbytes for array in vars(rb).values() if isinstance(array, np.ndarray))


def _in_turn(write: Any, batches: Iterator[Any], rows: int) -> Call:
    """So many differ that a repeated batch finds none of its frames in the buffer."""
    cycle = itertools.cycle(list(itertools.islice(batches, _UNSHARED_ROWS // rows)))
    return lambda: write(next(cycle))


def _times(buffers: dict[str, Any], seconds: float, channels_last: bool = False) -> Table:
    times = {
        f"sample {size}": measure.medians(
            {kind: lambda rb=rb, size=size: rb.sample(size) for kind, rb in buffers.items()},
            seconds,
        )
        for size in BATCH_SIZES
    }
    for name, rows in {"extend": EXTEND_ROWS, "add": 1}.items():
        calls = {
            kind: _in_turn(getattr(rb, name), interleaved(rows, channels_last), rows)
            for kind, rb in buffers.items()
        }
        times[name] = measure.medians(calls, seconds)
    return times


def local(seconds: float) -> tuple[Table, Table]:
    """The times, and the memory."""
    sizes = {"cpprb": _cpprb_bytes(), "Stable-Baselines3": _sb3_bytes()}
    buffers = {kind: _filled(**settings) for kind, settings in KINDS.items()}
    sizes = {kind: rb.stats()["memory_bytes"] for kind, rb in buffers.items()} | sizes
    memory = {
        name: {"bytes a row": size / CAPACITY, "frames a row": size / CAPACITY / FRAME_BYTES}
        for name, size in sizes.items()
    }
    return _times(buffers, seconds), memory


def channels_last(seconds: float) -> Table:
    buffers = {"dedup": SharedReplayBuffer(CAPACITY, dedup={"pixels": -1})}
    buffers["raw"] = SharedReplayBuffer(CAPACITY)
    for batch in itertools.islice(interleaved(channels_last=True), CAPACITY // EXTEND_ROWS):
        for rb in buffers.values():
            rb.extend(batch)
    return {f"{name}, channels last": row for name, row in _times(buffers, seconds, True).items()}


def remote(seconds: float) -> Table:
    with contextlib.ExitStack() as servers:
        buffers = {
            kind: servers.enter_context(on_address.served({"max_size": CAPACITY, **settings}))[0]
            for kind, settings in KINDS.items()
        }
        for batch in itertools.islice(interleaved(), CAPACITY // EXTEND_ROWS):
            for rb in buffers.values():
                rb.extend(batch)
        return {f"remote {name}": row for name, row in _times(buffers, seconds).items()}


def on_a_link(seconds: float) -> Table:
    """Loopback is as fast as memory, so this slows it to 10 Gbit/s, in a namespace of our own."""
    check_offline()
    torch.set_num_threads(1)
    shaping = "tc qdisc add dev lo root tbf rate 10gbit burst 256k latency 50ms"
    subprocess.run(shaping.split(), check=True)
    return {f"{name}, at 10 Gbit/s": row for name, row in remote(seconds).items()}


def _play_breakout(rb: Any, seed: int) -> None:
    steps = atari_steps("Breakout", seed, EXTEND_ROWS)
    for batch in itertools.islice(steps, BREAKOUT_STEPS // EXTEND_ROWS // WRITERS):
        rb.extend(batch)


def breakout(seconds: float) -> tuple[Table, Table]:
    """The times of a sample, and the memory. The raw buffer is shorter, as it would not fit."""
    rb = SharedReplayBuffer(BREAKOUT_STEPS, compress=["pixels"], **DEDUP)
    context = multiprocessing.get_context("fork")
    players = [context.Process(target=_play_breakout, args=(rb, seed)) for seed in range(WRITERS)]
    for player in players:
        player.start()
    for player in players:
        player.join()
    raw = SharedReplayBuffer(CAPACITY)
    for start in range(0, CAPACITY, EXTEND_ROWS):
        raw.extend(rb[start : start + EXTEND_ROWS])

    times = {
        f"sample {size} of Breakout": measure.medians(
            {"dedup": lambda size=size: rb.sample(size), "raw": lambda size=size: raw.sample(size)},
            seconds,
        )
        for size in BATCH_SIZES
    }
    return times, {"Breakout": {"rows": len(rb), "MB": rb.stats()["memory_bytes"] / 1e6}}
