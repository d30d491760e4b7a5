"""Sequences of tokens beside `LazyStackStorage` and TransferQueue, and the samplers of GRPO."""

import itertools
import os
import statistics
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, lazy_stack
from torchrl.data import LazyStackStorage, LazyTensorStorage, ReplayBuffer
from torchrl.data.replay_buffers import PromptGroupSampler, StalenessAwareSampler

from benchmarks import measure, on_address, on_ray
from benchmarks.contenders import Call
from benchmarks.report import Table
from trl_shared import SharedReplayBuffer, SharedStorage

BATCH, CAPACITY, SHORTEST, LONGEST = 64, 4096, 200, 4000
DTYPES = {"tokens": torch.int64, "log_probs": torch.float32, "mask": torch.bool}
SIZES, GROUP, VERSIONS = (10**4, 10**6), 8, 50


def _sequences(seed: int) -> dict[str, list[torch.Tensor]]:
    torch.manual_seed(seed)
    lengths = torch.randint(SHORTEST, LONGEST + 1, [BATCH]).tolist()
    return {
        key: [torch.rand(length).mul(9).to(dtype) for length in lengths]
        for key, dtype in DTYPES.items()
    }


def _stacked(columns: dict[str, list[torch.Tensor]]) -> Any:
    return lazy_stack([TensorDict({k: v[n] for k, v in columns.items()}) for n in range(BATCH)])


def _jagged(columns: dict[str, list[torch.Tensor]]) -> TensorDict:
    nest = partial(torch.nested.as_nested_tensor, layout=torch.jagged)
    return TensorDict({key: nest(values) for key, values in columns.items()}, [BATCH])


def _bare_copy(batches: list[Any]) -> Call:
    """As many bytes as a sample has, from as large a store, each column in one piece."""
    columns = itertools.cycle([[part[key].values() for key in DTYPES] for part in batches])
    targets = [torch.empty(BATCH * LONGEST, dtype=dtype) for dtype in DTYPES.values()]
    return lambda: [t[: len(s)].copy_(s) for t, s in zip(targets, next(columns), strict=True)]


def _wrap(batch: TensorDict) -> Call:
    parts = [(batch[key].values(), batch[key].offsets()) for key in DTYPES]
    return lambda: [torch.nested.nested_tensor_from_jagged(*pair) for pair in parts]


def local(seconds: float) -> tuple[Table, Table, Table]:
    """The times of a padded sample and of a jagged one, and the memory."""
    batches = [_sequences(seed) for seed in range(CAPACITY // BATCH)]
    stock = ReplayBuffer(storage=LazyStackStorage(CAPACITY), batch_size=BATCH)
    padded, jagged = (
        SharedReplayBuffer(CAPACITY, ragged=True, ragged_as=form, batch_size=BATCH)
        for form in ("padded", "jagged")
    )
    for columns, rb in itertools.product(batches * 2, (stock, padded, jagged)):
        rb.extend(_stacked(columns))

    def sample_and_pad() -> Any:
        batch = stock.sample()
        return [batch.get(key, as_padded_tensor=True) for key in DTYPES]

    nested = list(map(_jagged, batches))
    peers = {"trl_shared": padded.sample, "LazyStackStorage": sample_and_pad}
    parts = {"trl_shared": jagged.sample, "a copy": _bare_copy(nested), "wrap": _wrap(nested[0])}
    tokens = sum(batch[key].values().nbytes for batch in nested for key in DTYPES)
    size = sum(measure.file_sizes(padded).values())
    return (
        {"padded sample": measure.medians(peers, seconds)},
        {"jagged sample": measure.medians(parts, seconds)},
        {"sequences": {"MB": size / 1e6, "times the tokens": size / tokens}},
    )


def _write_and_draw(sampler: Any, storage: Any) -> Call:
    rb, size, written = ReplayBuffer(storage=storage, sampler=sampler), storage.max_size, 0

    def write(count: int) -> None:
        nonlocal written
        numbers, written = torch.arange(written, written + count), written + count
        sampler.consumer_version = rb.sampler.consumer_version = written * VERSIONS // size
        rows = {"query": numbers // GROUP, "policy_version": numbers * VERSIONS // size}
        rb.extend(TensorDict(rows | {"tokens": torch.zeros(count, 16)}, [count]))

    def call() -> Any:
        write(BATCH)
        return rb.sample(BATCH)

    write(size)
    call()
    return call


def draws(seconds: float) -> Table:
    samplers = {
        "groups": partial(PromptGroupSampler, samples_per_group=GROUP),
        "staleness": partial(StalenessAwareSampler, VERSIONS // 2),
    }
    storages = {f"{size:,} rows": partial(SharedStorage, size) for size in SIZES}
    storages[f"TorchRL private, {SIZES[0]:,} rows"] = partial(LazyTensorStorage, SIZES[0])
    return {
        name: measure.medians(
            {who: _write_and_draw(sampler(), new()) for who, new in storages.items()}, seconds, 5
        )
        for name, sampler in samplers.items()
    }


def beside_transfer_queue(seconds: float) -> Table:
    return on_ray.offline(_put_and_get, seconds)


def _put_and_get(seconds: float) -> Table:
    os.environ["TQ_NUM_THREADS"] = "1"  # as the others have
    import transfer_queue
    from omegaconf import OmegaConf

    batch, times = _jagged(_sequences(0)), {"put": {}, "get": {}}
    settings = {"max_size": 4 * BATCH, "ragged": True, "consume_after_n_samples": 1}
    options = {"ragged_as": "jagged", "batch_size": BATCH}
    one_unit = {"backend": {"SimpleStorage": {"num_data_storage_units": 1}}}
    size = sum(batch[key].values().nbytes for key in DTYPES)
    with on_address.served(settings, size, **options) as (remote, port), on_ray.started(num_cpus=3):
        transfer_queue.init(OmegaConf.create(one_unit))
        client, asked = transfer_queue.get_client(), []

        def get() -> Any:
            asked.append(client.get_meta(list(DTYPES), BATCH, "rollouts", task_name="train"))
            return client.get_data(asked[-1])

        shared = SharedReplayBuffer(**settings, **options)
        contenders = {
            "shared memory": (partial(shared.extend, batch), shared.sample),
            "address": (partial(remote.extend, batch), remote.sample),
            "bare ZeroMQ": (on_address.bare(port, size), on_address.bare(port, 0)),
            "TransferQueue": (partial(client.put, batch, partition_id="rollouts"), get),
        }
        for _, (who, calls), _ in itertools.product(
            range(int(4 * seconds)), contenders.items(), range(5)
        ):
            for found, call in zip(times.values(), calls, strict=True):
                found.setdefault(who, []).extend(measure.microseconds(call, 1))
            while asked:  # it frees rows in a call of its own, which is not counted
                client.clear_samples(asked.pop())
        transfer_queue.close()
    return {
        name: {who: statistics.median(each) for who, each in found.items()}
        for name, found in times.items()
    }
