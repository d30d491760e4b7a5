"""Runs the benchmark, prints Markdown tables, and fails if a target is missed."""

import argparse
import sys

import torch

from benchmarks import measure
from benchmarks.contenders import CONTENDERS, filled
from benchmarks.workloads import EXTEND_ROWS, WORKLOADS

Table = dict[str, dict[str, float]]

# Who must be how many times as fast as whom, and on which workloads.
TARGETS = [
    ("SharedReplayBuffer", 4.0, "TorchRL shared", ("small", "wide", "pixels")),
    ("SharedReplayBuffer", 1.5, "cpprb MP", ("small", "wide")),
    ("drop-in", 1.0, "TorchRL private", ("small", "wide", "pixels")),
]
MAX_MORE_BYTES_PER_ROW = 32
MAX_RECOVERY_MS = 100
KILLS = 50


def show(title: str, table: Table) -> None:
    columns = list(next(iter(table.values())))
    print(f"\n{title}\n\n| | {' | '.join(columns)} |\n|---|{'---:|' * len(columns)}")
    for name, row in table.items():
        cells = (f"{value:,.1f}" if value < 100 else f"{value:,.0f}" for value in row.values())
        print(f"| {name} | {' | '.join(cells)} |")


def misses(times: Table, memory: Table) -> list[str]:
    found = [
        f"{case}: {ours} is {row[peer] / row[ours]:.2f} times {peer}, not {ratio}"
        for case, row in times.items()
        for ours, ratio, peer, workloads in TARGETS
        if case.endswith(workloads) and row[peer] < ratio * row[ours]
    ]
    return found + [
        f"{name}: {row['more bytes per row']:.1f} more bytes per row"
        for name, row in memory.items()
        if row["more bytes per row"] > MAX_MORE_BYTES_PER_ROW
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="default: all")
    parser.add_argument("--seconds", type=float, default=5, help="for each measurement")
    options = parser.parse_args()
    torch.set_num_threads(1)

    times: Table = {}
    contended: Table = {}
    memory: Table = {}
    for name in options.workload or WORKLOADS:
        print(f"measuring {name}...", file=sys.stderr)
        contenders = {who: filled(who, WORKLOADS[name]) for who in CONTENDERS}
        samples = {who: contender.sample for who, contender in contenders.items()}
        extends = {who: contender.extend(EXTEND_ROWS) for who, contender in contenders.items()}
        times[f"sample {name}"] = measure.medians(samples, options.seconds)
        times[f"extend {name}"] = measure.medians(extends, options.seconds)
        memory[name] = measure.memory(contenders["SharedReplayBuffer"], WORKLOADS[name])
        for who in ("SharedReplayBuffer", "TorchRL shared", "cpprb MP"):
            contended[f"{name}, {who}"] = measure.beside_writers(contenders[who], options.seconds)
        del contenders, samples, extends

    ratios = {
        case: {f"{ours} over {peer}": row[peer] / row[ours] for ours, _, peer, _ in TARGETS}
        for case, row in times.items()
    }
    show("Median µs per call", times)
    show("Times as fast", ratios)
    show(f"A learner beside {measure.WRITERS} busy writers", contended)
    show("Memory", memory)
    recovery = measure.recovery(WORKLOADS["pixels"], KILLS)
    show("From kill -9 of a writer to the next write of its slots", {"pixels": recovery})

    missed = misses(times, memory)
    if recovery["longest ms"] > MAX_RECOVERY_MS:
        missed.append(f"recovery took {recovery['longest ms']:.0f} ms")
    if missed:
        sys.exit("\nMissed:\n" + "\n".join(missed))
    print("\nEvery target is met.")


if __name__ == "__main__":
    main()
