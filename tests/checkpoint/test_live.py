"""Saving beside writers, and what a load restores."""

import io
import itertools
import os
import pickle
import random
import resource
import signal
import time

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import (
    LazyTensorStorage,
    ReplayBuffer,
    SamplerWithoutReplacement,
    TensorDictReplayBuffer,
)
from torchrl.envs import ObservationNorm

import trl_shared
from tests.processes import shared_integers, wait_for
from tests.replay.rows import assert_same, batch, ids_in
from trl_shared import (
    SharedPrioritizedSampler,
    SharedReplayBuffer,
    SharedSliceSampler,
    SharedStorage,
    load,
)
from trl_shared.checkpoint.access import read_checkpoint
from trl_shared.checkpoint.restore import restore
from trl_shared.ring import scan
from trl_shared.runtime.deadline import Deadline


def filled(count, size=8, **options):
    rb = SharedReplayBuffer(size, **options)
    rb.extend(batch(range(count)))
    return rb


@pytest.mark.parametrize("compress", [None, ["observation"]])
def test_checkpoint_beside_a_busy_writer_is_an_unbroken_run(
    processes, tmp_path, monkeypatch, compress
):
    monkeypatch.setattr(scan, "STEP_BYTES", 20_000)
    rb = filled(5000, 5000, compress=compress)

    def write():
        for start in itertools.count(5000, 50):
            rb.extend(batch(range(start, start + 50)))

    processes.start(write)
    for _ in range(10):
        wait_for(lambda written=rb.write_count: rb.write_count > written)
        rb.dumps(tmp_path)
        loaded = load(tmp_path)
        ids = sorted(ids_in(loaded[:]))
        assert ids == list(range(loaded.write_count - len(ids), loaded.write_count))
        assert ids


def test_killed_saver_leaves_a_whole_checkpoint(processes, tmp_path):
    rb, saves, choice = filled(2000, 2000), shared_integers(1), random.Random(0)

    def save():
        while True:
            rb.dumps(tmp_path)
            saves[0] += 1

    for _ in range(20):
        done, saver = saves[0], processes.start(save)
        wait_for(lambda done=done: saves[0] > done)
        time.sleep(choice.random() / 50)
        saver.kill()
        assert ids_in(load(tmp_path, timeout=5)[:]) == list(range(2000))
    rb.dumps(tmp_path)
    assert os.listdir(tmp_path) == ["storage"]


def test_saver_that_was_killed_between_its_renames(tmp_path):
    filled(3).dumps(tmp_path)
    (tmp_path / "storage").rename(tmp_path / ".storage.trl_shared-old")
    assert len(load(tmp_path)) == 3


def test_no_room_leaves_the_previous_checkpoint(processes, tmp_path):
    rb = filled(100_000, 100_000)

    def save():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        rb.dumps(tmp_path)

    filled(3).dumps(tmp_path)
    with pytest.raises(OSError, match="too large"):
        processes.call(save)
    assert (len(load(tmp_path)), os.listdir(tmp_path)) == (3, ["storage"])


def test_other_files_are_left_alone(tmp_path):
    (tmp_path / "model.pt").write_text("mine")
    filled(3).dumps(tmp_path)
    (tmp_path / "other/storage").mkdir(parents=True)
    (tmp_path / "other/storage/notes").write_text("mine")
    with pytest.raises(FileExistsError, match="no checkpoint"):
        filled(3).dumps(tmp_path / "other")
    assert [file.read_text() for file in (tmp_path / "model.pt", *tmp_path.glob("other/*/*"))] == [
        "mine"
    ] * 2


def test_only_filled_rows_are_saved_and_tensordict_opens_them(tmp_path):
    rb = SharedReplayBuffer(10**6)
    data = batch(range(5)).update(
        {key: torch.rand(5) for key in ("../a b", "", "é" * 300, "shape")}
    )
    rb.extend(data.clone())
    rb.dumps(tmp_path / "saved")
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) < 20_000
    opened = TensorDict.load_memmap(tmp_path / "saved/storage")
    assert (ids_in(opened), os.listdir(tmp_path)) == (list(range(5)), ["saved"])
    assert torch.equal(opened["../a b"], data["../a b"])
    assert_same(load(tmp_path / "saved")[:].exclude("index"), data)


@pytest.mark.parametrize(("size", "ids"), [(3, [8, 9, 10]), (8, None), (20, [*range(3, 11)])])
def test_another_capacity(tmp_path, size, ids):
    (rb := filled(11)).dumps(tmp_path)
    loaded = load(tmp_path, "again", max_size=size)
    assert ids_in(trl_shared.attach("again")[:]) == (ids or ids_in(rb[:]))
    loaded.extend(batch([11]))
    assert sorted(ids_in(loaded[:])) == list(range(max(3, 12 - size), 12))
    with pytest.raises(FileExistsError):
        load(tmp_path, "again", max_size=size)


def test_load_reaches_every_process_and_old_indices_go_stale(processes, tmp_path):
    (rb := filled(11, sampler=SharedPrioritizedSampler(), batch_size=4)).dumps(tmp_path)
    rb.extend(batch(range(20, 30)))
    sample = rb.sample()
    processes.call(rb.loads, tmp_path)
    assert ids_in(rb[:]) == [8, 9, 10, 3, 4, 5, 6, 7]
    rb.update_tensordict_priority(sample.set("td_error", torch.ones(4)))
    assert rb.stats()["stale_priority_updates"] == 4


def test_priorities_exponents_and_generator_come_back(tmp_path):
    sampler, rng = SharedPrioritizedSampler(0.9, 0.3), torch.Generator().manual_seed(0)
    rb = filled(11, sampler=sampler, generator=rng, batch_size=50)
    rb.update_priority(torch.arange(8), torch.arange(8.0) + 1)
    rb.sample()
    torch.save(rb.state_dict(), file := io.BytesIO())
    other = SharedReplayBuffer(8, sampler=SharedPrioritizedSampler())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert other.stats() == rb.stats()
    for each in (rb, other):
        each.extend(batch([11]))
    assert_same(other.sample(), rb.sample())


def test_epoch_goes_on(tmp_path):
    rb = filled(8, sampler=SamplerWithoutReplacement(), batch_size=4)
    first = ids_in(rb.sample())
    rb.dumps(tmp_path)
    (other := SharedReplayBuffer(8, sampler=SamplerWithoutReplacement())).loads(tmp_path)
    assert sorted(first + ids_in(other.sample())) == list(range(8))


def test_episodes_stay_whole_and_new_steps_join_none(tmp_path):
    def steps(ids):
        return {"id": list(ids), "episode": [0] * len(ids)}

    rb = SharedReplayBuffer(100, sampler=SharedSliceSampler(3), batch_size=600)
    other = pickle.loads(pickle.dumps(rb))
    for start in (0, 2):
        rb.extend(steps([start, start + 1]))
        other.extend(steps([start + 50, start + 51]))
    rb.dumps(tmp_path)
    rb.loads(tmp_path)
    rb.extend(steps([4, 5, 6]))
    other.extend(steps([54, 55]))
    slices = rb.sample()["id"].reshape(-1, 3)
    assert (slices.diff() == 1).all()
    assert set(slices[:, 0].tolist()) == {0, 1, 50, 51, 4}


def test_rate_limit_goes_on(tmp_path):
    rb = filled(12, 100, samples_per_insert=2, min_size=10, tolerance=10, batch_size=5)
    rb.sample()
    rb.dumps(tmp_path)
    for each in (rb, load(tmp_path)):
        each.sample()
        assert not each.can_sample()
        each.extend(batch(range(8)), timeout=0)
        with pytest.raises(TimeoutError):
            each.extend(batch([1]), timeout=0)


def test_another_limit_blocks_neither_side_for_ever(tmp_path):
    filled(90, 100).dumps(tmp_path)
    rb = load(tmp_path, samples_per_insert=2, min_size=10, tolerance=10, batch_size=4)
    for _ in range(20):
        rb.sample()
        rb.extend(batch([1, 2]), timeout=0)


def test_queue_gives_the_rows_that_were_waiting(tmp_path):
    rb = filled(8, consume_after_n_samples=1, batch_size=3)
    rb.sample()
    rb.extend(batch([8, 9]))
    rb.dumps(tmp_path)
    assert [ids_in(rows) for rows in load(tmp_path, max_size=7)] == [[3, 4, 5], [6, 7, 8]]
    with pytest.raises(ValueError, match="7 rows waiting"):
        load(tmp_path, "small", max_size=6)
    with pytest.raises(FileNotFoundError):
        trl_shared.attach("small")


def test_empty_buffers_plain_ones_and_several_environments(tmp_path):
    SharedReplayBuffer(8, fields=("a", "b")).dumps(tmp_path)
    load(tmp_path).add((1, 2))
    (rb := filled(3)).loads(tmp_path)
    assert len(rb) == 0

    (plain := ReplayBuffer(storage=SharedStorage(8))).extend((torch.arange(3), torch.ones(3, 2)))
    plain.dumps(tmp_path)
    assert_same(load(tmp_path)[:], plain[:])

    (lanes := SharedReplayBuffer(7, ndim=2)).extend(batch(torch.arange(10).reshape(2, 5)))
    lanes.dumps(tmp_path)
    assert_same(load(tmp_path)[:], lanes[:])


def test_other_keys_are_refused_but_another_order_is_not(tmp_path):
    filled(3).dumps(tmp_path)
    rb = SharedReplayBuffer(8, compress=["next"])
    rb.extend(dict(reversed(batch([9]).to_dict().items())))
    rb.loads(tmp_path)
    (wide := SharedReplayBuffer(8)).extend(batch([9], width=4))
    with pytest.raises(ValueError, match="'observation' is"):
        wide.loads(tmp_path)
    assert (ids_in(rb[:]), ids_in(wide[:])) == ([0, 1, 2], [9])


def test_shards_go_to_one_buffer_and_back(tmp_path):
    locals_ = filled(5), SharedReplayBuffer(4)
    locals_[1].extend(batch([7, 8]))
    with trl_shared.rpc.serve(locals_[0], 0) as one, trl_shared.rpc.serve(locals_[1], 0) as two:
        shards = trl_shared.rpc.connect([one.address, two.address], transport="network")
        shards.dumps(tmp_path)
        whole = load(tmp_path)
        assert ids_in(whole[:]) == [0, 1, 2, 3, 4, 7, 8]
        whole.dumps(tmp_path)
        shards.loads(tmp_path)
    assert [ids_in(rb[:]) for rb in locals_] == [[0, 1, 2, 3], [4, 7, 8]]


def test_interrupted_load_of_a_queue_skips_no_later_row(tmp_path, monkeypatch):
    rb = filled(8, consume_after_n_samples=1, batch_size=1)
    rb.sample(5)
    rb.dumps(tmp_path)
    monkeypatch.setattr(scan, "STEP_BYTES", 1)
    with pytest.raises(ZeroDivisionError):
        read_checkpoint(
            tmp_path,
            True,
            Deadline(None),
            lambda saved: restore(rb.storage._rows, saved, lambda *_: 1 / 0),
        )
    rb.extend(batch([20]))
    assert [ids_in(rows) for rows in rb] == [[5], [20]]


@pytest.mark.parametrize("way", ["loads", "load", "stock"])
def test_transforms_get_their_state(tmp_path, way):
    def norm(loc):
        return ObservationNorm(loc, 1.0, in_keys=["observation"])

    stock = TensorDictReplayBuffer(storage=LazyTensorStorage(8), transform=norm(5.0))
    stock.extend(batch([0]))
    filled(1, transform=norm(5.0)).dumps(tmp_path)
    rb = SharedReplayBuffer(8, transform=norm(0.0))
    if way == "load":
        rb = load(tmp_path, transform=norm(0.0))
    else:
        rb.loads(tmp_path) if way == "loads" else rb.load_state_dict(stock.state_dict())
    assert rb.sample(1)["observation"].tolist() == [[5, 6, 7]]


def test_whoever_attaches_to_a_loaded_buffer_reduces_errors_as_the_saved_one_did(tmp_path):
    sampler = trl_shared.SharedPrioritizedSampler(reduction="mean")
    rb = SharedReplayBuffer(4, sampler=sampler)
    rb.add({"td_error": torch.tensor([1.0, 3.0])})
    rb.dumps(tmp_path)
    with trl_shared.load(tmp_path, "again"), trl_shared.attach("again") as actor:
        actor.add({"td_error": torch.tensor([0.0, 4.0])})
        actor.set_sampler(trl_shared.SharedPrioritizedSampler())
        assert actor.sample(64)["priority_weight"].unique().tolist() == [1.0]
