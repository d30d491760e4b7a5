"""The server's side of the ZeroMQ benchmarks, their bare peer, and a crowd of clients."""

import contextlib
import multiprocessing
import statistics
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import zmq

import trl_shared
from benchmarks.contenders import Call, TorchRL, fill
from benchmarks.workloads import EXTEND_ROWS, Workload

TOKEN = "a token for loopback"
CLIENTS = 64


def echo(reply_bytes: int) -> int:
    """Answers an empty message with so many bytes, and any other with none. Returns its port."""
    socket, data = zmq.Context.instance().socket(zmq.ROUTER), np.ones(reply_bytes, np.uint8)
    port: int = socket.bind_to_random_port("tcp://127.0.0.1")

    def answer() -> None:
        while True:
            peer, request = socket.recv_multipart(copy=False)
            socket.send_multipart([peer, b"" if len(request) else data], copy=False)

    threading.Thread(target=answer, daemon=True).start()
    return port


def bare(port: int, request_bytes: int) -> Call:
    socket, data = zmq.Context.instance().socket(zmq.DEALER), np.ones(request_bytes, np.uint8)
    socket.connect(f"tcp://127.0.0.1:{port}")

    def call() -> Any:
        socket.send(data, copy=False)
        return socket.recv(copy=False)

    return call


def connect(address: str, **options: Any) -> Any:
    return trl_shared.rpc.connect(address, token=TOKEN, transport="network", **options)


def _serve(settings: dict[str, Any], reply_bytes: int, workers: int, pipe: Any) -> None:
    rb = trl_shared.SharedReplayBuffer(**settings)
    with trl_shared.rpc.serve(rb, "127.0.0.1:0", token=TOKEN, workers=workers) as server:
        pipe.send((server.address, echo(reply_bytes)))
        pipe.recv()


@contextlib.contextmanager
def served(
    settings: dict[str, Any], reply_bytes: int = 0, workers: int = 1, **options: Any
) -> Iterator[Any]:
    """A handle on a buffer that another process makes and serves, and the port of its `echo`."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    arguments = settings, reply_bytes, workers, theirs
    (server := context.Process(target=_serve, args=arguments, daemon=True)).start()
    try:
        address, port = ours.recv()
        yield connect(address, **options), port
    finally:
        ours.send(None)
        server.join()


def _client(call: Call, ready: Any, seconds: float, results: Any) -> None:
    call()
    ready.wait()
    times = [time.perf_counter()]
    while times[-1] < times[0] + seconds:
        call()
        times.append(time.perf_counter())
    results.put(np.diff(times))


def crowd(call: Call, rows: int, seconds: float) -> dict[str, float]:
    """Each of many processes calls without a pause."""
    context = multiprocessing.get_context("fork")
    ready, results = context.Barrier(CLIENTS), context.Queue()
    for _ in range(CLIENTS):
        context.Process(target=_client, args=(call, ready, seconds, results)).start()
    each = [results.get(timeout=120) for _ in range(CLIENTS)]
    times = 1000 * np.concatenate(each)
    return {
        "rows/s": len(times) * rows / seconds,
        "median ms": float(np.median(times)),
        "p99 ms": float(np.quantile(times, 0.99)),
        "slowest client over mean": min(map(len, each)) / statistics.mean(map(len, each)),
    }


def crowds(workload: Workload, workers: int, seconds: float) -> dict[str, Any]:
    size = workload.batch_size
    with served({"max_size": workload.capacity}, workers=workers, batch_size=size) as (rb, _):
        extend = fill(TorchRL(rb, workload)).extend(EXTEND_ROWS)
        return {
            f"extend {workload.name}, workers={workers}": crowd(extend, EXTEND_ROWS, seconds),
            f"sample {workload.name}, workers={workers}": crowd(rb.sample, size, seconds),
        }
