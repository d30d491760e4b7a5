"""The measurements: calls alone, a learner beside writers, recovery, and memory."""

import contextlib
import dataclasses
import multiprocessing
import os
import random
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import Call, ours
from benchmarks.workloads import EXTEND_ROWS, Workload

CALLS_PER_TURN = 20
WRITERS = 5
_WORDS_APART = 16  # so that no two writers' counts share a cache line


def microseconds(call: Call, count: int) -> list[float]:
    times = []
    for _ in range(count):
        start = time.perf_counter_ns()
        _batch = call()  # kept until the next one comes, as in a training loop
        times.append((time.perf_counter_ns() - start) / 1000)
    return times


def medians(calls: dict[str, Call], seconds: float, turn: int = CALLS_PER_TURN) -> dict[str, float]:
    """The contenders take short turns in random order, so that noise falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    order, end = random.Random(0), time.monotonic() + seconds
    while time.monotonic() < end:
        for name in order.sample(list(calls), len(calls)):
            times[name] += microseconds(calls[name], turn)
    return {name: statistics.median(values) for name, values in times.items()}


def processor_ticks() -> np.ndarray:
    """Those that this machine has used, and those for which its host ran others instead."""
    user, nice, system, *_, stolen = map(int, Path("/proc/stat").read_text().split()[1:9])
    return np.array([user + nice + system, stolen])


def _write(extend: Call, stop: Any, batches: Any, number: int) -> None:
    while not stop.value:
        extend()
        batches[number] += 1


@contextlib.contextmanager
def busy_writers(contender: Any, count: int, warm_up: float) -> Iterator[Callable[[], float]]:
    """Processes that extend without a pause. Gives a function for their rows a second so far."""
    context = multiprocessing.get_context("fork")
    stop, batches = context.RawValue("b"), context.RawArray("q", count * _WORDS_APART)
    arguments = contender.extend(EXTEND_ROWS), stop, batches
    writers = [
        context.Process(target=_write, args=(*arguments, number * _WORDS_APART))
        for number in range(count)
    ]
    for writer in writers:
        writer.start()
    time.sleep(warm_up)  # each child faults its pages in anew
    start, before = time.monotonic(), sum(batches)
    try:
        yield lambda: (sum(batches) - before) * EXTEND_ROWS / (time.monotonic() - start)
    finally:
        stop.value = True
        for writer in writers:
            writer.join()


def beside_writers(contender: Any, seconds: float) -> dict[str, float]:
    times: list[float] = []
    with busy_writers(contender, WRITERS, seconds / 2) as rate:
        start = time.monotonic()
        while (elapsed := time.monotonic() - start) < seconds:
            times += microseconds(contender.sample, CALLS_PER_TURN)
        rows = rate()
    return {
        "samples/s": len(times) / elapsed,
        "median µs": statistics.median(times),
        "p99 µs": statistics.quantiles(times, n=100)[-1],
        "rows written/s": rows,
    }


def _write_for_ever(extend: Call) -> None:
    while True:
        extend()


def recovery(workload: Workload, kills: int) -> dict[str, float]:
    """Milliseconds from killing a writer in mid-copy to the end of a write that needs its slots."""
    contender = ours(dataclasses.replace(workload, capacity=EXTEND_ROWS))
    extend, times = contender.extend(EXTEND_ROWS), []
    while len(times) < kills:
        victim = multiprocessing.get_context("fork").Process(target=_write_for_ever, args=[extend])
        written = contender.buffer.write_count
        victim.start()
        while contender.buffer.write_count == written:
            time.sleep(0.001)
        os.kill(victim.pid, signal.SIGSTOP)
        os.waitpid(victim.pid, os.WUNTRACED)
        try:
            extend(timeout=0)
        except TimeoutError:  # it stopped while copying
            start = time.perf_counter()
            victim.kill()
            extend()
            times.append((time.perf_counter() - start) * 1000)
        victim.kill()
        victim.join()
    return {"kills": kills, "median ms": statistics.median(times), "longest ms": max(times)}


def file_sizes(buffer: Any) -> dict[Path, int]:
    """What the buffer's files really take."""
    folder: Path = buffer.storage._rows.store.segment.path
    return {path: path.stat().st_blocks * 512 for path in folder.rglob("*") if path.is_file()}


def memory(contender: Any, workload: Workload) -> dict[str, float]:
    sizes = file_sizes(contender.buffer)
    journals = sum(size for path, size in sizes.items() if path.name.startswith("journal"))
    per_row = (sum(sizes.values()) - journals) / workload.capacity
    return {
        "row bytes": workload.row_bytes,
        "more bytes per row": per_row - workload.row_bytes,
        "journals KiB": journals / 1024,
    }
