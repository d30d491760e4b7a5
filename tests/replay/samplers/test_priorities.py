"""One set of priorities for all processes, with TorchRL's formula."""

import copy
import math
import pickle
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchrl.data import (
    LazyTensorStorage,
    PrioritizedReplayBuffer,
    PrioritizedSampler,
    ReplayBuffer,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
    tensordict_collate,
)
from torchrl.data.replay_buffers.scheduler import LinearScheduler

from tests.processes import shared_integers, wait_for
from tests.replay.episodes import assert_drawn_in_proportion
from tests.replay.rows import batch, ids_in
from trl_shared import SharedPrioritizedSampler, SharedReplayBuffer, SharedStorage, attach

BAD = [math.nan, math.inf, -math.inf, -1.0, -1e-30, 1e39]


def linear(**options):
    """Its weights are the least priority divided by each row's."""
    return SharedPrioritizedSampler(**{"alpha": 1, "beta": 1, "eps": 0} | options)


def make(size=8, **options):
    return SharedReplayBuffer(size, **{"sampler": linear()} | options)


def sent(ids, errors):
    return batch(ids).set("td_error", torch.as_tensor(errors))


def seen(rb):
    """Each row's priority, relative to the least."""
    data = rb.sample(rb.batch_size or 2000)
    pairs = zip(ids_in(data), data["priority_weight"].tolist(), strict=True)
    return {row: round(1 / weight, 3) for row, weight in pairs}


@pytest.mark.parametrize(("alpha", "beta", "eps"), [(0.7, 0.5, 1e-8), (0, 1, 0), (2, 0.1, 0.5)])
@pytest.mark.local_only("it builds its own storage")
def test_frequencies_and_weights_are_the_formulas_and_torchrls(alpha, beta, eps):
    torch.manual_seed(0)
    priorities, weights = torch.rand(700) * 4 + 0.3, []
    for storage in (SharedStorage(1000), LazyTensorStorage(1000)):
        rb = TensorDictPrioritizedReplayBuffer(storage=storage, alpha=alpha, beta=beta, eps=eps)
        rb.update_priority(rb.extend(batch(range(700))), priorities)
        data, mass = rb.sample(200_000), (priorities + eps) ** alpha
        assert_drawn_in_proportion(data["id"].bincount(minlength=700), mass)
        weights.append(torch.zeros(700).index_put((data["index"],), data["priority_weight"]))
    torch.testing.assert_close(weights[0], (mass / mass.min()) ** -beta)
    torch.testing.assert_close(*weights)


def test_the_chi_square_test_can_fail():
    rb = make(sampler=linear(alpha=0.9))
    rb.extend(sent([0, 1], [1.0, 3.0]))
    with pytest.raises(AssertionError):
        assert_drawn_in_proportion(rb.sample(200_000)["id"].bincount(), [1, 3])


STOCK = {
    "sampler": lambda s: TensorDictReplayBuffer(storage=s, sampler=PrioritizedSampler(8, 1, 1, 0)),
    "buffer": lambda s: TensorDictPrioritizedReplayBuffer(storage=s, alpha=1, beta=1, eps=0),
    "sync=False": lambda s: TensorDictPrioritizedReplayBuffer(
        storage=s, alpha=1, beta=1, eps=0, sync=False, shared=True
    ),
}


@pytest.mark.parametrize("kind", STOCK)
@pytest.mark.local_only("it builds its own storage")
def test_stock_classes_share_their_priorities(kind, processes):
    rb = STOCK[kind](SharedStorage(8))
    assert type(rb.sampler) is SharedPrioritizedSampler
    processes.call(lambda: rb.extend(sent([1, 2], [1.0, 2.0]), timeout=1))
    assert seen(rb) == {1: 1, 2: 2}
    processes.call(pickle.loads(pickle.dumps(rb)).update_priority, 0, 6.0)
    assert seen(STOCK[kind](rb.storage)) == seen(rb) == {1: 3, 2: 1}  # a new buffer resets nothing


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.local_only("it builds its own storage")
def test_plain_prioritized_buffer(sync, processes):
    rb = PrioritizedReplayBuffer(
        storage=SharedStorage(8), alpha=1, beta=1, eps=0, dtype=torch.float64, sync=sync
    )
    rb.extend(torch.arange(3))
    processes.call(rb.update_priority, [0, 1, 2], [0, 1, 4])
    data, info = rb.sample(200, return_info=True)
    assert set(zip(data.tolist(), info["priority_weight"].tolist(), strict=True)) == {
        (1, 1),
        (2, 0.25),
    }
    assert (info["priority_weight"].dtype, rb.prioritized_sampler) == (torch.float64, rb.sampler)


def test_new_rows_get_the_running_maximum_or_their_error_from_an_actor_with_no_sampler(processes):
    rb = make(name="run")

    def act(data, **options):
        processes.call(lambda: attach("run").extend(data, **options))

    act(batch([1, 2]))
    rb.update_priority([0, 1], [5, 2])
    rb.update_priority(0, 1)
    act(batch([3]))
    act(sent([4], [3.0]))  # a key that the first write did not have
    act(sent([5], [3.0]), update_priority=False)
    act([{**batch(6), "td_error": 8}])
    act(batch([7]))
    assert seen(rb) == {1: 1, 2: 2, 3: 5, 4: 3, 5: 5, 6: 8, 7: 8}
    rb.empty()
    assert rb.sampler.default_priority == 1


def test_stored_error_is_the_running_maximum_where_a_batch_has_none():
    rb = make()
    rb.add(sent(1, 4.0))
    rb.add(batch(2))
    rb.extend(batch([3]))
    assert rb["td_error"].tolist() == [4, 4, 4]
    with pytest.raises(KeyError, match="observation"):
        rb.extend(batch([4]).exclude("observation"))


def test_actor_and_learner_with_no_sampler_go_by_the_creators_key_and_reduction():
    rb = make(name="run", sampler=linear(reduction="sum"), priority_key=("loss", "td"))
    other = attach("run")
    other.extend(batch([1, 2]).set(("loss", "td"), torch.tensor([[0.5, 0.5], [1, 2]])))
    assert seen(rb) == {1: 1, 2: 3}
    other.update_tensordict_priority(other[1:].set(("loss", "td"), torch.tensor([[2.0, 3.0]])))
    assert seen(rb) == {1: 1, 2: 5}


@pytest.mark.parametrize("reduction", ["max", "min", "mean", "median", "sum"])
@pytest.mark.local_only("it builds its own storage")
def test_rows_with_a_time_dimension_are_reduced_as_in_torchrl(reduction):
    errors, weights = torch.tensor([[1.0, 2, 6], [3, 4, 8]]), []
    for storage in (SharedStorage(2), LazyTensorStorage(2)):
        rb = TensorDictPrioritizedReplayBuffer(
            storage=storage, alpha=1, beta=1, reduction=reduction
        )
        rb.extend(batch([[0] * 3, [1] * 3]))
        data = rb.sample(100)
        rb.update_tensordict_priority(data.set("td_error", errors[data["id"][:, 0]]))
        weights.append(rb.sample(100)["priority_weight"].unique())
    torch.testing.assert_close(*weights)


def test_each_environment_of_a_row_has_its_own_priority():
    rb, ids = make(12, ndim=2), torch.arange(6).view(2, 3)
    index = rb.extend(written := sent(ids, ids + 1.0))
    assert seen(rb) == {row: row + 1 for row in range(6)}
    rb.update_priority(index, 6.0 - ids)
    assert seen(rb) == {row: 6 - row for row in range(6)}
    rb.update_tensordict_priority(written)
    data, info = rb.sample(300, return_info=True)
    assert seen(rb) == {row: row + 1 for row in range(6)}
    rb.update_tensordict_priority(data.set("td_error", data["id"] % 2 + 1))
    assert seen(rb) == {row: row % 2 + 1 for row in range(6)}
    rb.update_priority(info["index"], data["id"] % 3 + 1, generation=info["index_generation"])
    assert seen(rb) == {row: row % 3 + 1 for row in range(6)}
    with pytest.raises(ValueError, match="coordinates"):
        rb.update_tensordict_priority(rb[:])
    with pytest.raises(IndexError, match="outside"):
        rb.update_priority(torch.tensor([[0, 2]]), 1.0)


class Clipping(TensorDictReplayBuffer):
    def update_priority(self, index, priority):
        super().update_priority(index, priority.clamp(max=4))


@pytest.mark.parametrize("form", ["flat", "column", "reshaped", "float64", "by hand", "subclass"])
@pytest.mark.local_only("it builds its own storage")
def test_update_of_an_overwritten_row_is_dropped_and_counted(form, processes):
    cls = Clipping if form == "subclass" else TensorDictReplayBuffer
    rb = cls(storage=SharedStorage(4), sampler=linear())
    rb.extend(batch([0, 1, 2, 3]))
    data = rb.sample(64)
    processes.call(rb.extend, batch([4, 5]))
    errors = torch.where(data["id"] < 2, 100.0, 9.0 if form == "subclass" else 4.0)
    data["td_error"] = {"column": errors[:, None], "float64": errors.double()}.get(form, errors)
    if form == "by hand":
        rb.update_priority(
            data["index"].numpy(), errors.tolist(), generation=data["index_generation"]
        )
    else:
        rb.update_tensordict_priority(data.reshape(8, 8) if form == "reshaped" else data)
    assert (seen(rb), rb.sampler.default_priority) == ({2: 4, 3: 4, 4: 1, 5: 1}, 4)
    assert rb.stats()["stale_priority_updates"] == (data["id"] < 2).sum()


def test_update_from_before_empty_is_dropped():
    rb = make()
    rb.extend(batch([1, 2]))
    data = rb.sample(9).set("td_error", torch.full((9,), 5.0))
    rb.empty()
    rb.extend(batch([3, 4, 5]))
    rb.update_tensordict_priority(data)
    assert seen(rb) == {3: 1, 4: 1, 5: 1}


def test_batch_written_to_a_second_buffer_updates_its_new_rows():
    first, second = make(1), make()
    first.extend(batch([1, 2]))
    second.extend(batch([1]))
    second.extend(data := first.sample(1).exclude("priority_weight"))
    second.update_tensordict_priority(data.set("td_error", torch.tensor([3.0])))
    assert seen(second) == {1: 1, 2: 3}


@pytest.mark.parametrize("bad", BAD)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bad_priority_is_refused_and_changes_nothing(bad, dtype):
    rb, errors = make(name="run"), torch.tensor([7, bad], dtype=torch.float64).to(dtype)
    actor = attach("run")
    with pytest.raises(ValueError, match="td_error"):
        actor.extend(sent([1, 2], errors))
    assert not rb.storage.initialized
    actor.extend(sent([1, 2], torch.ones(2, dtype=dtype)))
    for call in (
        lambda: rb.update_priority([0, 1], errors),
        lambda: actor.update_priority(0, bad),
        lambda: rb.update_tensordict_priority(rb.sample(2).set("td_error", errors)),
        lambda: rb.update_tensordict_priority(rb.sample(1).set("td_error", errors[None])),
        lambda: actor.extend(sent([3, 4], errors)),
    ):
        with pytest.raises(ValueError, match="must be finite"):
            call()
    assert (seen(rb), rb.sampler.default_priority) == ({1: 1, 2: 1}, 1)


def test_signed_errors_are_only_data_where_nobody_draws_by_priority():
    rb = SharedReplayBuffer(4)
    rb.extend(sent([1, 2, 3], [-1.0, math.nan, 2.0]))
    with pytest.raises(KeyError, match="td_error"):
        rb.extend(batch([4]))
    rb.set_sampler(linear())
    assert seen(rb) == {1: 1, 2: 1, 3: 2}


@pytest.mark.parametrize(
    ("index", "priority", "error"),
    [
        ([0, 2], 3, IndexError),
        (-1, 3, IndexError),
        ([0.0], 3, IndexError),
        ([True, False], 3, IndexError),
        ([0, 1], [3, 3, 3], ValueError),
        (0, "3", TypeError),
        (0, 3j, TypeError),
    ],
)
def test_bad_update_is_refused_and_changes_nothing(index, priority, error):
    rb = make()
    rb.extend(batch([1, 2]))
    with pytest.raises(error):
        rb.update_priority(index, priority)
    assert seen(rb) == {1: 1, 2: 1}


@pytest.mark.parametrize(
    "priority",
    [
        [2, 4],
        np.array([4.0, 2.0], np.float16)[::-1],
        torch.tensor([[2.0], [4.0]], requires_grad=True),
        torch.tensor([2, 0, 4])[::2],
        torch.tensor([2.0, 4.0]).bfloat16(),
    ],
)
@pytest.mark.parametrize("index", [[1, 2], np.array([1, 2], np.uint8), slice(1, 3), range(1, 3)])
def test_updates_as_users_pass_them(index, priority):
    rb = make()
    rb.extend(batch([0, 1, 2]))
    rb.update_priority(index, priority)
    rb.update_priority([], [])
    assert seen(rb) == {0: 1, 1: 2, 2: 4}


@pytest.mark.parametrize(
    "options",
    [
        *({name: value} for name in ("alpha", "beta", "eps") for value in (-1, math.nan, "1")),
        *({"alpha": 1000}, {"reduction": "most"}, {"dtype": torch.int64}),
    ],
)
@pytest.mark.local_only("it makes no buffer")
def test_bad_settings(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        SharedPrioritizedSampler(**options)


def test_schedules_steer_the_stock_sampler_that_was_passed():
    sampler = PrioritizedSampler(8, alpha=0, beta=0, eps=0)
    schedules = [LinearScheduler(sampler, name, 2, num_steps=2) for name in ("alpha", "beta")]
    rb = make(sampler=sampler)
    rb.extend(sent([1, 2], [1.0, 2.0]))
    for ratio in (1, 2, 16):
        assert seen(rb) == {1: 1, 2: ratio}
        assert_drawn_in_proportion(rb.sample(9000)["index"].bincount(), [1, 2**sampler.alpha])
        for schedule in schedules:
            schedule.step()


def test_maximum_within_the_buffer_falls_and_mark_update_resets():
    rb = make(3, sampler=linear(max_priority_within_buffer=True))
    rb.extend(sent([1, 2], [9.0, 0.5]))
    rb.update_tensordict_priority(rb[:1].set("td_error", torch.tensor([0.25])))
    rb.extend(batch([3]))
    assert seen(rb) == {1: 1, 2: 2, 3: 2}
    rb.mark_update(0)
    assert seen(rb) == {1: 1, 2: 1, 3: 1}


def test_nothing_to_draw():
    rb = make(batch_size=2)
    with pytest.raises(RuntimeError, match="empty storage"):
        rb.sample()
    with pytest.raises(IndexError):
        rb.update_priority(0, 1)
    rb.extend(sent([1], [0.0]))
    with pytest.raises(RuntimeError, match="every priority is 0"):
        rb.sample()
    with pytest.raises(TimeoutError):
        rb.sample(wait=True, timeout=0.01)


def test_copies_read_only_handles_and_other_storages():
    rb = make(name="run")
    rb.extend(sent([1, 2], [1.0, 2.0]))
    clone, reader = copy.deepcopy(rb), attach("run", sampler=linear(), readonly=True)
    clone.sampler.update_priority(0, 8)
    with pytest.raises(PermissionError):
        reader.update_priority(0, 5)
    assert (seen(clone), seen(reader)) == ({1: 4, 2: 1}, {1: 1, 2: 2})
    assert len(pickle.dumps(rb)) < 5000
    with pytest.raises(TypeError, match="SharedStorage"):
        ReplayBuffer(storage=LazyTensorStorage(4), sampler=linear()).extend(torch.ones(1))


@pytest.mark.not_in_rpc_group("it is about forks")
def test_same_seed_draws_the_same_rows_and_forks_do_not(processes):
    rb = make(100, batch_size=20)
    rb.extend(batch(range(100)))
    draws = []
    for _ in range(2):
        rb.set_rng(torch.Generator().manual_seed(1))
        draws += [ids_in(rb.sample()), processes.call(lambda: ids_in(rb.sample()))]
    assert draws[0] == draws[2]
    assert len(set(map(tuple, draws))) == 3


@pytest.mark.not_in_rpc_group("loader workers are forked")
def test_data_loader_workers_follow_the_learners_updates():
    rb = make(batch_size=16)
    rb.extend(batch([0, 1, 2]))
    loader = DataLoader(
        rb.as_dataset(num_batches=4),
        batch_size=None,
        collate_fn=tensordict_collate,
        num_workers=2,
        persistent_workers=True,
        multiprocessing_context="fork",
        timeout=60,
    )
    for row in range(3):
        rb.update_priority([0, 1, 2], torch.eye(3)[row])
        assert {each for data in loader for each in data["id"].tolist()} == {row}


@pytest.mark.not_in_rpc_group("it kills forked writers")
def test_weights_are_those_of_the_rows_beside_writers_learners_and_kills(processes):
    """A row's priority is always 1 + its id % 4, whoever sets it."""
    rb, rounds = make(200, batch_size=64), shared_integers(3)
    rb.extend(sent(range(200), torch.arange(200) % 4 + 1.0))

    def write(number):
        for first in range(200, 10**9, 7):
            ids = torch.arange(first, first + 7)
            rb.extend(sent(ids, ids % 4 + 1.0))
            rounds[number] += 1

    def learn(number):
        while True:
            data = rb.sample()
            rb.update_tensordict_priority(data.set("td_error", data["id"] % 4 + 1.0))
            rounds[number] += 1

    for _ in range(6):
        rounds[:] = 0, 0, 0
        children = [processes.start(job, n) for n, job in enumerate((write, learn, learn))]
        wait_for(lambda: all(rounds))
        end = time.monotonic() + 0.3
        while time.monotonic() < end:
            data = rb.sample()
            ids_in(data)
            torch.testing.assert_close(data["priority_weight"], 1 / (data["id"] % 4 + 1))
        for child in children:
            assert child.process.is_alive()
            child.kill()
    assert rb.stats()["stale_priority_updates"] > 0
    assert all(priority == row % 4 + 1 for row, priority in seen(rb).items())
