"""A buffer in another process, by torch RPC and by ZeroMQ, over TCP on loopback."""

import collections
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch.distributed import rpc
from torchrl.data import LazyTensorStorage, RemoteTensorDictReplayBuffer

import trl_shared
from benchmarks import contenders, measure, on_address
from benchmarks.contenders import Call
from benchmarks.report import Table
from benchmarks.workloads import EXTEND_ROWS, Workload

SERVER = "buffer"
STOCK = "TorchRL remote"
COSTED = "group", "address", "bare ZeroMQ"
CALLS_PER_COST = 100
BURST = 50  # pipelined writes between two flushes

_held: dict[str, Any] = {}


def _join(name: str, store: str) -> None:
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    warnings.filterwarnings("ignore", "You are using a Backend")
    torch.set_num_threads(1)
    # What TensorPipe chooses between two machines.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{store}", _transports=["uv"], _channels=["mpt_uv", "basic"]
    )
    rpc.init_rpc(name, rank=int(name != SERVER), world_size=2, rpc_backend_options=options)


def _run_server(store: str) -> None:
    _join(SERVER, store)
    rpc.shutdown()


def _set_up(workload: Workload) -> tuple[str, str, int]:
    """Returns the plain and the encrypted server's addresses, and the bare one's port."""
    torch.set_num_threads(1)
    _close()
    storage = LazyTensorStorage(workload.capacity)
    stock = RemoteTensorDictReplayBuffer(storage=storage, batch_size=workload.batch_size)
    _held["stock"] = contenders.fill(contenders.TorchRL(stock, workload)).buffer
    _held["plain"] = contenders.fill(contenders.PlainCopy(workload))
    serve = partial(trl_shared.rpc.serve, contenders.fill(contenders.ours(workload)).buffer)
    plain, encrypted = (serve(0, on_address.TOKEN, encrypt) for encrypt in (False, True))
    _held["servers"] = serve(), plain, encrypted
    return plain.address, encrypted.address, on_address.echo(_held["plain"].batch.nbytes)


def _take(rows: torch.Tensor) -> None:
    _held["plain"].write(rows.numpy())


def _give() -> torch.Tensor:
    _held["plain"].sample()
    return torch.from_numpy(_held["plain"].batch)


def _stock(method: str, *arguments: Any) -> Any:
    return getattr(_held["stock"], method)(*arguments)


def _remote(function: Any, *arguments: Any) -> Call:
    return partial(rpc.rpc_sync, SERVER, function, arguments)


def _server_costs(calls: dict[str, Call]) -> dict[str, float]:
    """Microseconds of processor time for a call, over all the server's threads."""

    def cost(call: Call) -> float:
        start = _remote(time.process_time)()
        measure.microseconds(call, CALLS_PER_COST)
        return (_remote(time.process_time)() - start) / CALLS_PER_COST * 1e6

    turns = [list(map(cost, calls.values())) for _ in range(7)]
    return dict(zip(calls, map(statistics.median, zip(*turns, strict=True)), strict=True))


def burst(rb: Any, rows: TensorDict) -> None:
    for _ in range(BURST):
        rb.extend(rows)
    rb.flush()


def _measure(workload: Workload, seconds: float, tables: dict[str, Table]) -> None:
    plain, encrypted, port = _remote(_set_up, workload)()
    name, sent = workload.name, EXTEND_ROWS * workload.row_bytes
    rows = TensorDict(workload.rows(EXTEND_ROWS), [EXTEND_ROWS])
    ways = {
        "group": partial(trl_shared.rpc.connect, worker=SERVER, transport="network"),
        "address": partial(on_address.connect, plain),
        "encrypted": partial(on_address.connect, encrypted),
    }
    local = contenders.fill(contenders.ours(workload))
    ours = {way: connect(batch_size=workload.batch_size) for way, connect in ways.items()}
    extends = {way: partial(rb.extend, rows.clone()) for way, rb in ours.items()} | {
        "bare RPC": _remote(_take, torch.ones(EXTEND_ROWS, workload.row_bytes, dtype=torch.uint8)),
        "bare ZeroMQ": on_address.bare(port, sent),
        "local": local.extend(EXTEND_ROWS),
        STOCK: _remote(_stock, "extend", rows.clone()),
    }
    samples = {way: rb.sample for way, rb in ours.items()} | {
        "bare RPC": _remote(_give),
        "bare ZeroMQ": on_address.bare(port, 0),
        "local": local.sample,
        STOCK: _remote(_stock, "sample"),
    }
    tables["calls"][f"extend {name}"] = measure.medians(extends, 2 * seconds)
    tables["calls"][f"sample {name}"] = measure.medians(samples, 2 * seconds)

    bursts = {way: partial(burst, ways[way](pipeline=True), rows) for way in ("group", "address")}
    times = measure.medians({**bursts, STOCK: extends[STOCK]}, seconds, 5)
    tables["pipelined"][f"pipelined extend {name}"] = times | {w: times[w] / BURST for w in bursts}
    tables["costs"] |= {
        f"{call} {name}": _server_costs({way: calls[way] for way in COSTED})
        for call, calls in {"extend": extends, "sample": samples}.items()
    }


def _run_client(store: str, workloads: list[Workload], seconds: float) -> dict[str, Table]:
    _join("client", store)
    tables: dict[str, Table] = collections.defaultdict(dict)
    for workload in workloads:
        _measure(workload, seconds, tables)
    _remote(_close)()
    rpc.shutdown()
    return tables


def _close() -> None:
    for server in _held.pop("servers", ()):
        server.close()


def run(workloads: list[Workload], seconds: float) -> dict[str, Table]:
    """Single calls, pipelined writes, and what a call costs the server."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, context) as pool:
        pool.submit(_run_server, f"{folder}/store")
        return pool.submit(_run_client, f"{folder}/store", workloads, seconds).result()
