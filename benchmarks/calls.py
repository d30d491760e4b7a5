"""The calls beside the usual `sample` and `extend`, against the faster of TorchRL and cpprb."""

import itertools
from functools import partial
from typing import Any

import cpprb
import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictRoundRobinWriter

from benchmarks import contenders, measure
from benchmarks.contenders import Call
from benchmarks.report import Table
from benchmarks.workloads import EXTEND_ROWS, Workload
from trl_shared import SharedReplayBuffer

OURS, PEER = "trl_shared", "the faster peer"
REWARD = "next", "reward"


def target(case: str) -> float:
    """How many times as fast as its peer a call must be."""
    if case.endswith("small"):
        return 1 if case.startswith("`set_at_`") else 2
    # Here the peer makes one contiguous copy, where an atomic write makes two.
    return 0.5 if case in ("`rb[i:j] = batch` pixels", "`extend` of arrays pixels") else 1


def _by_index(rb: Any, workload: Workload, is_ours: bool) -> dict[str, Call]:
    size, generator = workload.batch_size, torch.Generator().manual_seed(0)
    index = torch.randint(workload.capacity, [size], generator=generator)
    rows, handles = rb[index].exclude("index"), rb.sample()
    patch = {"index": handles["index"], "generation": handles["index_generation"]}
    part = slice(7, 7 + size)
    return {
        "`update_if_present`": partial(rb.update_if_present, **patch, patch={REWARD: rows[REWARD]}),
        "`len`": partial(len, rb),
        "`can_sample`": rb.can_sample,
        "`stats`": rb.stats,
        "`next(iter(rb))`": partial(next, iter(rb)),
        "`rb[i]`": partial(rb.__getitem__, 7),
        "`rb[-1]`": partial(rb.__getitem__, -1),
        "`rb[indices]`": partial(rb.__getitem__, index),
        "`rb[array]`": partial(rb.__getitem__, index.numpy()),
        "`rb[i:j]`": partial(rb.__getitem__, part) if is_ours else lambda: rb[part].clone(),
        "one key of some rows": (
            partial(rb.get_at, REWARD, index) if is_ours else lambda: rb[REWARD][index]
        ),
        "`rb[i] = row`": partial(rb.__setitem__, 7, rows[0]),
        "`rb[indices] = batch`": partial(rb.__setitem__, index, rows),
        "`rb[i:j] = batch`": partial(rb.__setitem__, part, rows),
        "`set_at_`": partial(rb.set_at_, REWARD, rows[REWARD], index),
    }


def _as_environments_give(workload: Workload) -> list[tuple[Any, ...]]:
    """Floats are float64, and rewards and flags are Python's."""

    def given(value: np.ndarray) -> Any:
        if value.size == 1:
            return value.item()
        return value.astype(np.float64) if value.dtype.kind == "f" else value

    columns = workload.rows(EXTEND_ROWS).values()
    return [tuple(map(given, row)) for row in zip(*columns, strict=True)]


def _writes(workload: Workload, stock: Any) -> dict[str, dict[str, Call]]:
    keys, tuples = list(workload.columns), _as_environments_give(workload)
    ours = SharedReplayBuffer(workload.capacity, fields=keys)
    contenders.fill(contenders.TorchRL(ours, workload))
    theirs = contenders.fill(contenders.Cpprb(workload, cpprb.ReplayBuffer)).buffer
    names, arrays = ["_".join(key) for key in keys], workload.rows(EXTEND_ROWS)
    tensordicts = TensorDict(arrays, [EXTEND_ROWS]).unbind(0)

    def stack_for_cpprb() -> None:
        theirs.add(**dict(zip(names, map(np.array, zip(*tuples, strict=True)), strict=True)))

    return {
        "`add` of float64 arrays": {
            OURS: partial(ours.add, dict(zip(keys, tuples[0], strict=True))),
            "cpprb": partial(theirs.add, **dict(zip(names, tuples[0], strict=True))),
        },
        "`add` of a tuple": {
            OURS: partial(ours.add, tuples[0]),
            "cpprb": lambda: theirs.add(**dict(zip(names, tuples[0], strict=True))),
        },
        "`extend` of arrays": {
            OURS: partial(ours.extend, arrays),
            "cpprb": partial(theirs.add, **dict(zip(names, arrays.values(), strict=True))),
        },
        "`extend` of tuples": {OURS: partial(ours.extend, tuples), "cpprb": stack_for_cpprb},
        "`extend` of TensorDicts": {
            OURS: partial(ours.extend, [row.clone() for row in tensordicts]),
            "TorchRL": lambda: stock.extend(torch.stack(tensordicts)),
        },
    }


def run(workload: Workload, seconds: float) -> Table:
    writer = TensorDictRoundRobinWriter(track_generations=True)
    stock = contenders.on_storage(LazyTensorStorage(workload.capacity), workload, writer=writer)
    ours, stock = (contenders.fill(each).buffer for each in (contenders.drop_in(workload), stock))
    own, theirs = _by_index(ours, workload, True), _by_index(stock, workload, False)
    cases = {name: {OURS: own[name], "TorchRL": theirs[name]} for name in own}
    table = {}
    for name, calls in itertools.chain(cases.items(), _writes(workload, stock).items()):
        times = measure.medians(calls, seconds)
        table[f"{name} {workload.name}"] = {OURS: times.pop(OURS), PEER: min(times.values())}
    return table
