"""`StalenessAwareSampler` weighs all writers' rows by this learner's version."""

import functools
import itertools

import pytest
import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.data.replay_buffers import StalenessAwareSampler

from tests.processes import DEADLINE, is_asleep_on_a_futex, wait_for
from tests.replay.episodes import assert_drawn_in_proportion, handles
from tests.replay.rollouts import ids_of, rollouts
from tests.replay.rows import batch, ids_in
from trl_shared import SharedReplayBuffer


def versioned(ids):
    """A row's version is its id's tens."""
    data = batch(ids)
    return data.set("policy_version", data["id"] // 10)


def at_version(version, **options):
    sampler = StalenessAwareSampler(**options)
    sampler.consumer_version = version
    return sampler


def test_every_way_to_a_buffer_leaves_stale_rows_out(make):
    rb = make(9, sampler=at_version(3, max_staleness=1), batch_size=120)
    rb.extend(versioned([10, 20, 30, 11, 21]))
    assert set(ids_in(sample := rb.sample())) == {20, 21, 30}
    assert torch.equal(sample["staleness"], 3.0 - sample["policy_version"])
    rb.sampler.increment_consumer_version()
    assert set(ids_in(rb.sample())) == {30}


def test_weights_follow_the_function():
    sampler = at_version(4, max_staleness=3, staleness_weight_fn=lambda staleness: 0.5**staleness)
    rb = SharedReplayBuffer(7, sampler=sampler)
    for ids in ([41, 42, 0], [10, 11, 12, 20], [40, 30]):
        rb.extend(versioned(ids))
        rb.can_sample(1)
    counts = rb.sample(20_000)["index"].bincount(minlength=7)
    assert_drawn_in_proportion(counts, [8, 4, 0, 1, 1, 1, 2])


@pytest.mark.local_only("it compares with a private buffer")
def test_small_batch_has_no_row_twice_and_torchrls_distribution():
    torch.manual_seed(0)
    stock = TensorDictReplayBuffer(storage=LazyTensorStorage(4), sampler=at_version(5))
    counts = []
    for rb in (stock, SharedReplayBuffer(4, sampler=at_version(5))):
        rb.extend(versioned([50, 40, 0, 1]))
        drawn = torch.stack([rb.sample(2)["index"] for _ in range(1500)])
        assert (drawn[:, 0] != drawn[:, 1]).all()
        counts.append(drawn.flatten().bincount())
    assert (counts[0] - counts[1]).abs().max() < 120


def test_learner_sleeps_until_enough_rows_are_fresh(processes):
    rb = SharedReplayBuffer(9, sampler=at_version(5, max_staleness=1), batch_size=2)
    rb.extend(versioned([10, 30]))
    with pytest.raises(RuntimeError, match=r"All 2 entries .* exceed max_staleness=1"):
        rb.sample()
    learner = processes.start(lambda: ids_in(rb.sample(wait=True, timeout=DEADLINE)))
    if rb.storage._rows.store.is_local:
        wait_for(lambda: is_asleep_on_a_futex(learner.pid))
    rb.extend(versioned([31, 40]))
    with pytest.raises(TimeoutError):
        rb.sample(wait=True, timeout=0.05)
    rb.extend(versioned([50]))
    assert sorted(learner.result()) == [40, 50]


def test_writer_may_be_ahead_of_the_learner():
    rb = SharedReplayBuffer(9, sampler=at_version(1, max_staleness=0))
    rb.extend(versioned([0, 10, 20, 30]))
    assert set(ids_in(rb.sample(100))) == {10, 20, 30}


def test_row_is_as_old_as_its_oldest_token():
    rb = SharedReplayBuffer(9, ragged=True, sampler=at_version(3, max_staleness=1))
    rb.extend(rollouts([1, 2, 3], policy_version=lambda number: torch.arange(number, 4)))
    assert set(ids_of(rb.sample(50))) == {2, 3}


def test_environments_in_lanes_and_versions_as_objects():
    rb = SharedReplayBuffer(8, ndim=2, sampler=at_version(3, max_staleness=0))
    rb.extend(versioned([[10, 30, 20], [31, 21, 32]]))
    assert set(ids_in(rb.sample(60))) == {30, 31, 32}

    rb = SharedReplayBuffer(8, sampler=at_version(3, max_staleness=0))
    for version in (2, 3):
        rb.add(TensorDict(id=version).set_non_tensor("policy_version", version))
    assert rb.sample(5)["id"].tolist() == [3] * 5


def test_edited_version_counts():
    rb = SharedReplayBuffer(9, sampler=at_version(3, max_staleness=0))
    rb.extend(versioned([10, 30]))
    assert set(ids_in(rb.sample(9))) == {30}
    handles(rb, 1)[0].set_at_("policy_version", torch.tensor([3, 0]), slice(2))
    assert set(ids_in(rb.sample(9))) == {10}


def test_checkpoint_has_the_learners_version(tmp_path):
    rb = SharedReplayBuffer(9, sampler=at_version(3, max_staleness=1))
    rb.extend(versioned([10, 20]))
    rb.dumps(tmp_path / "saved")
    (loaded := SharedReplayBuffer(9, sampler=StalenessAwareSampler())).loads(tmp_path / "saved")
    assert (loaded.sampler.consumer_version, set(ids_in(loaded.sample(9)))) == (3, {20})


def test_rows_need_a_version():
    (rb := SharedReplayBuffer(9, sampler=StalenessAwareSampler())).extend(batch([1]))
    with pytest.raises(KeyError, match="policy_version"):
        rb.sample(1)
    rb["policy_version"] = ["a-uuid"]
    with pytest.raises(TypeError, match="must be numbers"):
        rb.sample(1)


@pytest.mark.not_in_rpc_group("its worker is forked")
def test_workers_are_refused_as_they_would_keep_an_old_version():
    (rb := SharedReplayBuffer(9, sampler=at_version(1), batch_size=1)).extend(versioned([10]))
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": DEADLINE}
    with pytest.raises(RuntimeError, match="num_workers=0"):
        next(iter(DataLoader(rb.as_dataset(), None, **options)))


@pytest.mark.not_in_rpc_group("it kills forked writers")
def test_no_stale_row_comes_beside_writers_that_are_killed(processes):
    rb = SharedReplayBuffer(64, sampler=at_version(5, max_staleness=2), batch_size=8)

    def write():
        for rows in itertools.cycle(versioned(torch.randperm(60)).split(7)):
            rb.extend(rows, timeout=DEADLINE)

    def has_written(goal):
        sample = rb.sample(wait=True, timeout=DEADLINE)
        assert min(ids_in(sample)) >= 30
        assert torch.equal(sample["staleness"], 5.0 - sample["id"] // 10)
        return rb.write_count > goal

    for _ in range(3):
        victim = processes.start(write)
        wait_for(functools.partial(has_written, rb.write_count + 3000))
        victim.kill()
