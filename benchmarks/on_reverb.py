"""Calls on an address, beside Reverb's. Its server listens everywhere, so this runs offline."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch

from benchmarks import contenders, measure, network, on_address
from benchmarks.report import Table
from benchmarks.workloads import EXTEND_ROWS, WORKLOADS, Workload
from tests.offline import check_offline

# Reverb needs an old TensorFlow and NumPy, so `make bench` gives it an environment of its own.
PYTHON = Path(sys.prefix, "reverb/bin/python")


def run(names: list[str], seconds: float) -> Table:
    check_offline()
    torch.set_num_threads(1)
    table: Table = {}
    for workload in map(WORKLOADS.get, names):
        command = [PYTHON, "-m", "benchmarks.reverb_peer", workload.name, str(seconds / 2)]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        theirs = json.loads(output)
        for call, time in _ours(workload, seconds).items():
            table[f"{call} {workload.name}"] = {"trl_shared": time, **theirs[call]}
    return table


def _ours(workload: Workload, seconds: float) -> dict[str, float]:
    settings, size = {"max_size": workload.capacity}, workload.batch_size
    with on_address.served(settings, batch_size=size) as (rb, _):
        extend = contenders.fill(contenders.TorchRL(rb, workload)).extend(EXTEND_ROWS)
        times = measure.medians({"extend": extend, "sample": rb.sample}, seconds)
    with on_address.served(settings, pipeline=True) as (rb, _):
        contenders.fill(contenders.TorchRL(rb, workload))
        burst = {"pipelined extend": partial(network.burst, rb, *extend.args)}
        return times | {
            k: v / network.BURST for k, v in measure.medians(burst, seconds / 2, 1).items()
        }
