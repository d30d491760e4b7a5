"""Runs the benchmark, prints Markdown tables, and fails if a target is missed."""

import argparse
import collections
import shutil
import sys
from collections.abc import Callable
from functools import partial

import torch
from torchrl.data import LazyTensorStorage

from benchmarks import (
    calls,
    frames,
    learner,
    loading,
    long_runs,
    measure,
    network,
    on_address,
    on_ray,
    on_reverb,
    parts,
    rollouts,
    sampling,
    weights,
    without_torch,
)
from benchmarks import scaling as growth
from benchmarks.contenders import CONTENDERS, fill
from benchmarks.report import Table, show, too_large, too_slow
from benchmarks.workloads import EXTEND_ROWS, WORKLOADS, Workload
from tests.offline import can_go_offline
from trl_shared import SharedStorage

# Calls that move a megabyte are bound by memory, so they are held to a plain copy, not a peer. A
# sample's rows are scattered, and a write is two copies, of which the first stays in the cache.
UNIFORM_TARGETS = [
    (
        "SharedReplayBuffer",
        8.0,
        "TorchRL shared",
        ("small", "extend wide", "add wide", "add pixels"),
    ),
    ("SharedReplayBuffer", 2.5, "cpprb MP", ("small", "add wide")),
    ("SharedReplayBuffer", 1 / 2.5, "plain copy", ("sample wide",)),
    ("SharedReplayBuffer", 1 / 1.6, "plain copy", ("sample pixels", "extend pixels")),
    ("drop-in", 1 / 1.2, "SharedReplayBuffer", ("small", "wide", "pixels")),
    ("drop-in", 3.0, "TorchRL private", ("small", "wide", "pixels")),
]
CONTENDED = "SharedReplayBuffer", "TorchRL shared", "cpprb MP"
CONTENDED_TARGET = 5.0
SLACK = 1.25  # on how NumPy's gather grows with size, and a plain copy with cores
# Ten times the capacity or the writers is no more work for a call; ten times the keys is.
MAX_GROWTH = {"capacity": (1.5, 10.5), "keys": (12.0, 10.5), "writers": (1.5, 1.5)}  # time, memory
PRIORITY_TARGETS = [
    ("drop-in", 4.0, "TorchRL private", ("small", "wide", "pixels")),
    ("drop-in", 2.0, "cpprb MP", ("small", "wide")),
]
REMOTE_TARGETS = [
    ("group", 2.2, "TorchRL remote", ("small", "extend wide")),
    # For these, even bare RPC with plain copies is barely 2.2 times as fast as TorchRL.
    ("group", 1 / 1.5, "bare RPC", ("sample wide", "pixels")),
    ("address", 5.0, "TorchRL remote", ("small", "wide")),
    ("address", 1 / 1.3, "floor", ("small", "wide", "pixels")),
]
PIPELINE_TARGETS = [(way, 5.0, "TorchRL remote", ("small", "wide")) for way in ("group", "address")]
SLICE_ROWS = 10**4, 10**6, 10**7
SLICE_TARGET = 10.0
MAX_SLICE_GROWTH = 2
PART_TARGET = 5.0
MAX_WAKE_US = 1000
MAX_IDLE = 1  # per cent of a core
MAX_MORE_BYTES_PER_ROW = 32
MAX_RECOVERY_MS = 100
KILLS = 50
MOST_STOLEN = 0.05
MAX_FRAMES_PER_ROW = 1.15
DEDUP_TARGETS = {
    "sample 32": 1.15,
    "sample 256": 1.15,
    "extend": 1,
    "remote extend": 0.7,  # on loopback, comparing a frame costs much of what sending it does
    "remote extend, at 10 Gbit/s": 0.5,
}
NO_NAMESPACE = "\nSkipped: Ray starts only in a network namespace, and none can be made."


def uniform(workloads: list[Workload], seconds: float) -> list[str]:
    times: Table = {}
    contended: Table = {}
    memory: Table = {}
    for workload in workloads:
        name = workload.name
        contenders = {who: fill(make(workload)) for who, make in CONTENDERS.items()}
        samples = {who: contender.sample for who, contender in contenders.items()}
        extends = {who: contender.extend(EXTEND_ROWS) for who, contender in contenders.items()}
        times[f"sample {name}"] = measure.medians(samples, seconds)
        times[f"extend {name}"] = measure.medians(extends, seconds)
        adds = {who: contender.add() for who, contender in contenders.items()}
        times[f"add {name}"] = measure.medians(adds, seconds)
        memory[name] = measure.memory(contenders["SharedReplayBuffer"], workload)
        for who in CONTENDED:
            contended[f"{name}, {who}"] = measure.beside_writers(contenders[who], seconds)
        del contenders, samples, extends, adds

    missed = too_slow(times, UNIFORM_TARGETS)
    for name in memory:
        ours, theirs = (contended[f"{name}, {who}"]["samples/s"] for who in CONTENDED[:2])
        if ours < CONTENDED_TARGET * theirs:
            missed.append(f"{name} beside writers: {ours / theirs:.1f} times TorchRL shared")
    show(f"A learner beside {measure.WRITERS} busy writers", contended)
    show("Memory", memory)
    return missed + too_large(memory, "more bytes per row", MAX_MORE_BYTES_PER_ROW)


def other_calls(workloads: list[Workload], seconds: float) -> list[str]:
    times = {k: v for each in workloads for k, v in calls.run(each, seconds / 8).items()}
    for row in times.values():
        row["times as fast"] = row[calls.PEER] / row[calls.OURS]
    show("Median µs per call", times)
    return [
        f"{case}: {row['times as fast']:.2f} times as fast as its peer"
        for case, row in times.items()
        if row["times as fast"] < calls.target(case)
    ]


def scaling(_: list[Workload], seconds: float) -> list[str]:
    table: Table = {}
    missed = []
    for name, (time, memory) in MAX_GROWTH.items():
        rows = getattr(growth, name)(seconds)
        table |= {f"{name}, {figure}": row for figure, row in rows.items()}
        needed = rows.pop("NumPy's gather µs", {"growth": 0})["growth"]
        limits = {"MiB": memory, "sample µs": max(time, SLACK * needed)}
        for figure, row in rows.items():
            missed += too_large({f"{name}, {figure}": row}, "growth", limits.get(figure, time))
    show("At ten times the size", table)
    show("Rows written a second", rates := growth.cores(seconds))
    show(f"Median µs to sample {growth.LARGE_BATCH} rows of pixels", growth.threads(seconds))
    return missed + [
        f"{name}: writers reach {row['share of linear']:.2f} of linear"
        for name, row in rates.items()
        if SLACK * row["share of linear"] < min(1, row["a plain copy's share"])
    ]


def recovery(_: list[Workload], seconds: float) -> list[str]:
    table = {"pixels": measure.recovery(WORKLOADS["pixels"], KILLS)}
    show("From kill -9 of a writer to the next write of its slots", table)
    return too_large(table, "longest ms", MAX_RECOVERY_MS)


def priorities(workloads: list[Workload], seconds: float) -> list[str]:
    times = {
        f"sample and update {workload.name}": measure.medians(
            sampling.prioritized(workload), seconds
        )
        for workload in workloads
    }
    return too_slow(times, PRIORITY_TARGETS)


def slices(_: list[Workload], seconds: float) -> list[str]:
    small = WORKLOADS["small"]
    calls = {f"{rows:,} rows": sampling.slices(SharedStorage(rows), small) for rows in SLICE_ROWS}
    calls["TorchRL private"] = sampling.slices(LazyTensorStorage(small.capacity), small)
    times = measure.medians(calls, 2 * seconds)
    factor = times[f"{SLICE_ROWS[-1]:,} rows"] / times[f"{SLICE_ROWS[0]:,} rows"]
    target = f"{small.capacity:,} rows", SLICE_TARGET, "TorchRL private", ("slices",)
    missed = too_slow({"write and sample slices": times}, [target])
    return missed + [f"slices: the cost grows {factor:.2f} times"] * (factor >= MAX_SLICE_GROWTH)


def stock_parts(_: list[Workload], seconds: float) -> list[str]:
    times, sizes = parts.sampling(seconds), [f"{size:,} rows" for size in parts.SIZES]
    missed = too_slow(times, [(sizes[1], PART_TARGET, "TorchRL private", tuple(times))])
    factors = {name: {"times": row[sizes[-1]] / row[sizes[0]]} for name, row in times.items()}
    show(f"The cost at {sizes[-1]} over that at {sizes[0]}", factors)
    missed += too_large(factors, "times", MAX_SLICE_GROWTH)
    times = parts.others(seconds)
    return missed + too_slow(times, [("trl_shared", 1.0, "TorchRL private", tuple(times))])


def waiting(_: list[Workload], seconds: float) -> list[str]:
    table = sampling.waiters(WORKLOADS["small"], seconds)
    show("Waking a waiter, and what its waiting costs", table)
    return too_large(table, "median µs", MAX_WAKE_US) + too_large(table, "% of a core", MAX_IDLE)


def remote(workloads: list[Workload], seconds: float) -> list[str]:
    tables = network.run(workloads, seconds)
    for row in tables["calls"].values():
        row["floor"] = row["bare ZeroMQ"] + row["local"]
    missed = too_slow(tables["calls"], REMOTE_TARGETS)
    missed += too_slow(tables["pipelined"], PIPELINE_TARGETS)
    target = "address", 1 / 1.5, "bare ZeroMQ", ("extend small",)
    return missed + too_slow(tables["costs"], [target], "Processor µs that a call costs the server")


def crowd(_: list[Workload], seconds: float) -> list[str]:
    tables = (on_address.crowds(WORKLOADS["small"], workers, seconds) for workers in (1, 2))
    show(f"{on_address.CLIENTS} clients at once", dict(collections.ChainMap(*tables)))
    return []


def reverb(workloads: list[Workload], seconds: float) -> list[str]:
    if not (on_reverb.PYTHON.exists() and can_go_offline()):
        print("\nSkipped: Reverb needs the environment that make bench builds, and a namespace.")
        return []
    times = on_ray.offline(on_reverb.run, [each.name for each in workloads], seconds)
    peers = list(next(iter(times.values())))[1:]
    return too_slow(times, [("trl_shared", 1.0, peer, tuple(WORKLOADS)) for peer in peers])


def prefetch(workloads: list[Workload], seconds: float) -> list[str]:
    chosen = (each for each in workloads if each.name in learner.BATCH_SIZES)
    table = {k: v for each in chosen for k, v in learner.run(each, 2 * seconds).items()}
    show("Median µs of a learner's step", table)
    return too_large(table, "share", 0.35)


def loader(workloads: list[Workload], seconds: float) -> list[str]:
    times = {f"loader {w.name}": loading.loaders(w, seconds) for w in workloads}
    times["loader, heavy transform"] = loading.loaders(WORKLOADS["pixels"], seconds, loading.heavy)
    return too_slow(times, [("trl_shared", 2.0, "TorchRL", tuple(WORKLOADS))])


def gpu(workloads: list[Workload], seconds: float) -> list[str]:
    if not torch.cuda.is_available():
        print("\nSkipped: there is no GPU.")
        return []
    times = {f"to the GPU {w.name}": loading.to_gpu(w, seconds) for w in workloads}
    return too_slow(times, [("batches", 4.0, "TorchRL private", tuple(WORKLOADS))])


def dataset(_: list[Workload], seconds: float) -> list[str]:
    table = {"600 MiB, 50 workers": loading.dataset(600 << 20, 50)}
    show("A shared dataset", table)
    limits = {"loads": 1, "copies by PSS": 1.1, "ms to open": 10}
    return [miss for column, most in limits.items() for miss in too_large(table, column, most)]


def ray(_: list[Workload], seconds: float) -> list[str]:
    if not can_go_offline():
        print(NO_NAMESPACE)
        return []
    peers = {"local deque": 1.0, "buffer actor": 20.0, "RayReplayBuffer": 20.0}
    targets = [("trl_shared", ratio, peer, ("sample",)) for peer, ratio in peers.items()]
    return too_slow(on_ray.run(seconds), targets)


def parameters(_: list[Workload], seconds: float) -> list[str]:
    times, idle = weights.run(seconds)
    # A consistent version takes three copies: to the journal, to the ring and to the actor. They
    # touch more memory than the private copy, so less of it is in the cache.
    targets = [
        ("SharedParameters", 20.0, "Manager dict", ("small",)),
        ("SharedParameters", 1 / 4.5, "one private copy", tuple(weights.NETWORKS)),
    ]
    missed = too_slow(times, targets)
    show("A pull when nothing has changed", idle)
    return missed + too_large(idle, "median µs", 5)


def checkpoints(workloads: list[Workload], seconds: float) -> list[str]:
    table = {workload.name: long_runs.checkpoint(workload, seconds) for workload in workloads}
    show("Saving a full buffer to the temporary folder", table)
    # On a disk of 1 GB/s, checking small rows one by one takes half as long as writing them.
    return too_large(table, "times as slow", 1.7)


def compression(_: list[Workload], seconds: float) -> list[str]:
    results = {game: long_runs.compression(game, seconds) for game in long_runs.GAMES}
    times = {f"sample {game}": result[0] for game, result in results.items()}
    memory = {game: result[1] for game, result in results.items()}
    missed = too_slow(times, [("trl_shared", 3.0, "TorchRL", long_runs.GAMES)])
    show("Memory, with every file of the buffer", memory)
    return missed + too_large(memory, "share", 0.1)


def dedup(_: list[Workload], seconds: float) -> list[str]:
    times, memory = frames.local(seconds)
    times |= frames.remote(seconds) | frames.channels_last(seconds)
    if can_go_offline() and shutil.which("tc"):
        times |= on_ray.offline(frames.on_a_link, seconds)
    else:
        print("\nSkipped: the 10 Gbit/s link needs tc and a network namespace.")
    show("Memory, with every file of the buffer", memory)
    missed = too_large({"dedup": memory["dedup"]}, "frames a row", MAX_FRAMES_PER_ROW)
    show("Median µs per call", times)
    ratios = {case: {"times raw": row["dedup"] / row["raw"]} for case, row in times.items()}
    show("Time with dedup, over time with raw rows", ratios)
    for case in DEDUP_TARGETS.keys() & ratios.keys():
        missed += too_large({case: ratios[case]}, "times raw", DEDUP_TARGETS[case])
    return missed


def breakout(_: list[Workload], seconds: float) -> list[str]:
    times, memory = frames.breakout(seconds)
    show("A million steps with dedup and compress, with every file of the buffer", memory)
    missed = too_slow(times, [("dedup", 1 / 3, "raw", ("Breakout",))])
    return missed + too_large(memory, "MB", 1000)


def ragged(_: list[Workload], seconds: float) -> list[str]:
    padded, jagged, memory = rollouts.local(seconds)
    missed = too_slow(padded, [("trl_shared", 3.5, "LazyStackStorage", ("sample",))])
    for row in jagged.values():
        row["two copies and the wrap"] = 2 * row["a copy"] + row["wrap"]
    missed += too_slow(jagged, [("trl_shared", 1.0, "two copies and the wrap", ("sample",))])
    show("Memory, with every file of the buffer", memory)
    return missed + too_large(memory, "times the tokens", 1.1)


def grpo_samplers(_: list[Workload], seconds: float) -> list[str]:
    times = rollouts.draws(seconds)
    for row in times.values():
        few, many, _stock = row.values()
        row["growth"] = many / few
    show("Median µs to write and draw 64 rows", times)
    return too_large(times, "growth", MAX_SLICE_GROWTH)


def transfer_queue(_: list[Workload], seconds: float) -> list[str]:
    if not can_go_offline():
        print(NO_NAMESPACE)
        return []
    times = rollouts.beside_transfer_queue(seconds)
    targets = [
        ("shared memory", 20.0, "TransferQueue", ("put", "get")),
        ("address", 8.0, "TransferQueue", ("put", "get")),
    ]
    return too_slow(times, targets)


def numpy_actors(_: list[Workload], seconds: float) -> list[str]:
    table = without_torch.start()
    for row in table.values():
        row["times cpprb"] = row["trl_shared"] / row["cpprb"]
    show("Starting an actor", table)
    missed = too_slow(
        without_torch.calls(seconds), [("trl_shared", 2, "cpprb MP", ("add", "extend"))]
    )
    for (name, row), most in zip(table.items(), (1.5, 1.25), strict=True):
        missed += too_large({name: row}, "times cpprb", most)
    return missed


def sb3(_: list[Workload], seconds: float) -> list[str]:
    targets = [
        ("trl_shared", 4.0, "its own", ("sample",)),
        ("trl_shared", 0.97, "its own", ("step",)),  # the buffer is 1% of it, so the rest is noise
    ]
    return too_slow(without_torch.stable_baselines(seconds), targets)


PARTS = {
    part.__name__: part
    for part in (
        *(uniform, other_calls, scaling, recovery, priorities, slices, stock_parts, waiting),
        *(prefetch, loader, gpu, dataset, ray, parameters, remote, crowd, reverb),
        *(checkpoints, compression, dedup),
        *(ragged, grpo_samplers, transfer_queue, numpy_actors, sb3, breakout),
    )
}


def _run(part: str, workloads: list[Workload], seconds: float) -> dict[str, str]:
    """Returns what was missed, by its case."""
    print(f"\n## {part}", flush=True)
    before = measure.processor_ticks()
    missed = PARTS[part](workloads, seconds)
    busy, stolen = measure.processor_ticks() - before
    if stolen > MOST_STOLEN * busy:
        print(f"\nUnreliable: the host withheld {stolen / (busy + stolen):.0%} of the time.")
    print(*(f"\nMissed in this run: {miss}" for miss in missed), sep="", flush=True)
    return {miss.partition(": ")[0]: miss for miss in missed}


def _confirmed_misses(run: Callable[[], dict[str, str]]) -> list[str]:
    """Noise can slow one buffer for a whole run, so a miss counts if two runs of three have it."""
    if not (first := run()):
        return []
    second = run()
    third = run() if first.keys() != second.keys() else {}
    counts = collections.Counter([*first, *second, *third])
    return [miss for case, miss in (first | second).items() if counts[case] > 1]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--part", action="append", choices=PARTS, help="default: all")
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="default: all")
    parser.add_argument("--seconds", type=float, default=3, help="for each measurement")
    options = parser.parse_args()
    torch.set_num_threads(1)

    workloads, missed = [WORKLOADS[name] for name in options.workload or WORKLOADS], []
    for part in options.part or PARTS:
        missed += _confirmed_misses(partial(_run, part, workloads, options.seconds))
    if missed:
        sys.exit("\nMissed:\n" + "\n".join(missed))
    print("\nEvery target is met.")


if __name__ == "__main__":
    main()
