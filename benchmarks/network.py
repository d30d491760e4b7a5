"""A buffer in another process of a torch RPC group, over TCP on loopback."""

import multiprocessing
import os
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
from benchmarks import contenders, measure
from benchmarks.contenders import Call
from benchmarks.report import Table
from benchmarks.workloads import EXTEND_ROWS, Workload

SERVER = "buffer"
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


def _set_up(workload: Workload) -> None:
    torch.set_num_threads(1)
    if "server" in _held:
        _held["server"].close()
    storage = LazyTensorStorage(workload.capacity)
    stock = RemoteTensorDictReplayBuffer(storage=storage, batch_size=workload.batch_size)
    _held["stock"] = contenders.fill(contenders.TorchRL(stock, workload)).buffer
    _held["server"] = trl_shared.rpc.serve(contenders.fill(contenders.ours(workload)).buffer)
    _held["bytes"] = torch.zeros(workload.batch_size * workload.row_bytes, dtype=torch.uint8)


def _take(_: torch.Tensor) -> None:
    pass


def _give() -> torch.Tensor:
    return _held["bytes"]


def _stock(method: str, *arguments: Any) -> Any:
    return getattr(_held["stock"], method)(*arguments)


def _remote(function: Any, *arguments: Any) -> Call:
    return partial(rpc.rpc_sync, SERVER, function, arguments)


def _server_cost(call: Call, count: int) -> float:
    """Microseconds of processor time, over all the server's threads."""
    start = _remote(time.process_time)()
    for _ in range(count):
        call()
    return (_remote(time.process_time)() - start) / count * 1e6


def _measure(workload: Workload, seconds: float) -> tuple[Table, Table, Table]:
    _remote(_set_up, workload)()
    connect = partial(trl_shared.rpc.connect, worker=SERVER, transport="network")
    ours, pipelined = connect(batch_size=workload.batch_size), connect(pipeline=True)
    rows = TensorDict(workload.rows(EXTEND_ROWS), [EXTEND_ROWS])
    extends = {
        "trl_shared": partial(ours.extend, rows.clone()),
        "bare RPC": _remote(
            _take, torch.zeros(EXTEND_ROWS * workload.row_bytes, dtype=torch.uint8)
        ),
        "TorchRL remote": _remote(_stock, "extend", rows.clone()),
    }
    samples = {
        "trl_shared": ours.sample,
        "bare RPC": _remote(_give),
        "TorchRL remote": _remote(_stock, "sample"),
    }

    def burst() -> None:
        for _ in range(BURST):
            pipelined.extend(rows)
        pipelined.flush()

    name = workload.name
    times = {f"remote extend {name}": measure.medians(extends, seconds)}
    times[f"remote sample {name}"] = measure.medians(samples, seconds)
    bursts = measure.medians({"pipelined": burst, "stock": extends["TorchRL remote"]}, seconds)
    piped = {"pipelined": bursts["pipelined"] / BURST, "TorchRL remote": bursts["stock"]}
    costs = {
        "extend": _server_cost(extends["trl_shared"], 300),
        "pipelined extend": _server_cost(burst, 20) / BURST,
        "sample": _server_cost(ours.sample, 300),
    }
    return times, {f"remote extend {name}": piped}, {f"remote {name}": costs}


def _run_client(store: str, workloads: list[Workload], seconds: float) -> list[Table]:
    _join("client", store)
    results = [_measure(workload, seconds) for workload in workloads]
    _remote(_close)()
    rpc.shutdown()
    return [
        {k: v for part in parts for k, v in part.items()} for parts in zip(*results, strict=True)
    ]


def _close() -> None:
    _held.pop("server").close()


def run(workloads: list[Workload], seconds: float) -> list[Table]:
    """The times of single calls, those of pipelined writes, and what each costs the server."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, context) as pool:
        pool.submit(_run_server, f"{folder}/store")
        return pool.submit(_run_client, f"{folder}/store", workloads, seconds).result()
