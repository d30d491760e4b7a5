"""Reads and edits by index, beside TorchRL's private buffer."""

from functools import partial
from typing import Any

import torch

from benchmarks import measure
from benchmarks.contenders import Call, drop_in, fill, torchrl_private
from benchmarks.report import Table
from benchmarks.workloads import Workload


def _calls(rb: Any, workload: Workload) -> dict[str, Call]:
    generator = torch.Generator().manual_seed(0)
    index = torch.randint(workload.capacity, [workload.batch_size], generator=generator)
    rows = rb[index].exclude("index")
    return {
        "rb[i]": partial(rb.__getitem__, 7),
        "rb[indices]": partial(rb.__getitem__, index),
        "rb[i] = row": partial(rb.__setitem__, 7, rows[0]),
        "rb[indices] = batch": partial(rb.__setitem__, index, rows),
        "set_at_": partial(rb.set_at_, ("next", "reward"), rows["next", "reward"], index),
    }


def run(workload: Workload, seconds: float) -> Table:
    makers = {"drop-in": drop_in, "TorchRL private": torchrl_private}
    calls = {who: _calls(fill(make(workload)).buffer, workload) for who, make in makers.items()}
    return {
        f"{name} {workload.name}": measure.medians({w: c[name] for w, c in calls.items()}, seconds)
        for name in calls["drop-in"]
    }
