"""Reverb's server and client, for a Python of their own. Run as `python -m benchmarks.reverb_peer`.

Each call is timed under several settings, of which the best counts.
"""

import contextlib
import itertools
import json
import multiprocessing
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import reverb
import tensorflow as tf

from benchmarks.workloads import EXTEND_ROWS, WORKLOADS, Workload

MOST_ROWS = 4000  # filling a larger table takes minutes, and makes no call quicker
ITEM_ROWS = {"a row an item": 1, f"{EXTEND_ROWS} rows an item": EXTEND_ROWS}


def _items(workload: Workload, rows: int) -> list[dict[str, np.ndarray]]:
    columns = {"_".join(key): array for key, array in workload.rows(EXTEND_ROWS).items()}
    starts = range(0, EXTEND_ROWS, rows)
    return [{key: array[at : at + rows] for key, array in columns.items()} for at in starts]


def _serve(workload: Workload, pipe: Any) -> None:
    def table(name: str, rows: int) -> reverb.Table:
        item = _items(workload, rows)[0]
        return reverb.Table(
            name,
            reverb.selectors.Uniform(),
            reverb.selectors.Fifo(),
            MOST_ROWS // rows,
            reverb.rate_limiters.MinSize(1),
            signature={key: tf.TensorSpec(array.shape, array.dtype) for key, array in item.items()},
        )

    server = reverb.Server(list(itertools.starmap(table, ITEM_ROWS.items())))
    pipe.send(server.port)
    pipe.recv()
    server.stop()


def _mean(call: Callable[[], object], seconds: float, end: Callable[[], object] = int) -> float:
    """A mean, since both writes and samples run ahead of their calls."""
    call()
    start, count = time.perf_counter(), 0
    while time.perf_counter() < start + seconds:
        call()
        count += 1
    end()
    return 1e6 * (time.perf_counter() - start) / count


def _write(writer: Any, table: str, items: list[Any], in_flight: int) -> None:
    for item in items:
        writer.append(item)
        writer.create_item(table, 1.0, {key: writer.history[key][-1] for key in item})
    writer.flush(in_flight * len(items))


def _extend(address: str, table: str, items: list[Any], in_flight: int, seconds: float) -> float:
    with reverb.Client(address).trajectory_writer(1) as writer:
        return _mean(partial(_write, writer, table, items, in_flight), seconds, writer.flush)


def _sample(address: str, table: str, size: int, depth: int, streams: int, seconds: float) -> float:
    def stream(_: Any) -> Any:
        return reverb.TrajectoryDataset.from_table_signature(address, table, depth * size).batch(
            size
        )

    dataset = tf.data.Dataset.range(streams).interleave(stream, streams, 1, streams, False)
    return _mean(partial(next, dataset.as_numpy_iterator()), seconds)


def measure(workload: Workload, address: str, seconds: float) -> dict[str, dict[str, float]]:
    times: dict[str, dict[str, float]] = {"extend": {}, "pipelined extend": {}, "sample": {}}
    for table, rows in ITEM_ROWS.items():
        items, size = _items(workload, rows), workload.batch_size
        times["extend"][table] = _extend(address, table, items, 0, seconds)
        times["pipelined extend"][table] = _extend(address, table, items, 8, seconds)
        count = -(-size // rows)
        times["sample"][table] = (size / (count * rows)) * min(
            _sample(address, table, count, depth, streams, seconds / 2)
            for depth, streams in itertools.product((2, 8), (1, 2))
        )
    return times


def main() -> None:
    workload, context = WORKLOADS[sys.argv[1]], multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    (server := context.Process(target=_serve, args=(workload, theirs), daemon=True)).start()
    with contextlib.closing(ours):
        print(json.dumps(measure(workload, f"127.0.0.1:{ours.recv()}", float(sys.argv[2]))))
        ours.send(None)
    server.join()


if __name__ == "__main__":
    main()
