"""The adapter stays out of its users' way, and fits the TorchRL that it runs on."""

import copy
import pickle

import pytest
import torch
from torchrl.data import (
    LazyTensorStorage,
    PrioritizedSampler,
    RateLimitedReplayBuffer,
    ReplayBuffer,
    RoundRobinWriter,
    TensorDictReplayBuffer,
)

import trl_shared
from tests.conftest import ROOT
from tests.replay.rows import batch, ids_in
from trl_shared import SharedPrioritizedSampler, SharedReplayBuffer, SharedStorage
from trl_shared.replay.class_swap import _SHARED

ORDINARY_NAMES = "_seed", "_source", "_rows", "_fields", "_rate", "_label", "_draw", "_wait"


def private_names(names):
    return {
        name
        for name in names
        if name[0] == "_" and not name.startswith(("__", "_trl_shared", "_repr_html_"))
    }


def own_names(cls):
    ours = (base for base in cls.__mro__ if base.__module__.startswith("trl_shared"))
    return private_names(name for base in ours for name in vars(base)) - {"_abc_impl"}


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (ReplayBuffer, {}),
        (TensorDictReplayBuffer, {}),
        (RateLimitedReplayBuffer, {"samples_per_insert": 2}),
    ],
)
def test_only_prefixed_names_are_added_to_a_buffer(cls, options):
    def used(storage):
        rb = cls(storage=storage(10), batch_size=2, prefetch=None, **options)
        rb.extend(batch(range(4)))
        rb.next()
        return rb

    stock, shared = used(LazyTensorStorage), used(SharedStorage)
    allowed = {*dir(stock), "_prefetch_executor"}  # which TorchRL sets only with prefetch=
    for rb in (shared, pickle.loads(pickle.dumps(shared)), copy.deepcopy(shared)):
        assert private_names(dir(rb)) <= allowed
        for name in {name for name in dir(rb) if name[0] != "_"} - allowed:
            assert f"SharedReplayBuffer.{name}" in (ROOT / "tests/api.txt").read_text()


def test_subclass_may_use_ordinary_private_names(processes):
    class Users(TensorDictReplayBuffer):
        def __init__(self, **options):
            super().__init__(**options)
            vars(self).update(dict.fromkeys(ORDINARY_NAMES, "mine"))

    rb = Users(storage=SharedStorage(1000), batch_size=8)
    rb.extend(batch(range(1000)))
    assert len({processes.call(lambda: tuple(ids_in(rb.sample()))) for _ in range(2)}) == 2
    assert {getattr(copy.deepcopy(rb), name) for name in ORDINARY_NAMES} == {"mine"}


def test_subclass_registers_itself_only_once():
    registry = []

    class Registered(TensorDictReplayBuffer):
        def __init_subclass__(cls, name):
            registry.append(name)

    class Users(Registered, name="mine"):
        pass

    assert isinstance(Users(storage=SharedStorage(10)), Users)
    assert registry == ["mine"]


def test_overrides_of_update_priority_keep_the_generations():
    class Sampler(SharedPrioritizedSampler):
        def update_priority(self, index, priority, *, storage=None):
            super().update_priority(index, priority * 2, storage=storage)

    class Buffer(SharedReplayBuffer):
        def update_priority(self, index, priority):
            super().update_priority(index, priority + 1)

    rb = Buffer(1, sampler=Sampler())
    rb.add(batch([0])[0])
    rb.update_tensordict_priority(sample := rb.sample(1).set("td_error", torch.ones(1)))
    assert rb.sampler.default_priority == 4
    rb.add(batch([1])[0])
    rb.update_tensordict_priority(sample)
    assert rb.stats()["stale_priority_updates"] == 1


@pytest.mark.parametrize(
    ("stock", "shared"), [*_SHARED.items(), (TensorDictReplayBuffer, SharedReplayBuffer)]
)
def test_every_hook_that_a_buffer_overrides_is_still_torchrls(stock, shared):
    """A hook that TorchRL has renamed would just stop being called."""
    assert own_names(shared) <= set(dir(stock))


def test_every_hook_that_the_parts_override_is_still_torchrls():
    (stock := ReplayBuffer(storage=LazyTensorStorage(2))).add(torch.ones(1))
    assert own_names(SharedStorage) - {
        "_on",
        "_on_device",
        "_read_device",
        "_resumed",
        "_use",
        "_world",
    } <= set(dir(stock.storage))
    assert own_names(trl_shared.SharedWriter) - {"_per_transition"} <= set(dir(RoundRobinWriter()))
    assert {"_empty", "_set_sample_names"} <= set(dir(PrioritizedSampler))
