"""Epochs of rows and of episodes, alone and divided among ranks; new windows; whole episodes."""

import itertools
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchrl.data import (
    LazyTensorStorage,
    SamplerWithoutReplacement,
    SliceSamplerWithoutReplacement,
    StreamingSliceSampler,
    TensorDictReplayBuffer,
)
from torchrl.data.replay_buffers import traj

import trl_shared
from tests.replay.episodes import (
    assert_drawn_in_proportion,
    before_each_read,
    beside_killed_writers,
    handles,
    interleave,
    observation,
    played,
    rollout,
    slices_in,
)
from tests.replay.rows import assert_same, batch, ids_in
from trl_shared import SharedReplayBuffer, attach
from trl_shared.replay.engine import trajectories
from trl_shared.replay.samplers.epochs import Epochs, World

pytestmark = pytest.mark.filterwarnings(
    "ignore:SliceSampler returned a short", "ignore:No trajectory id"
)

EPISODES = [writer * 10**5 + number for writer in range(3) for number in range(5)]


def epoch_of(rb):
    return [found for data in rb for found in slices_in(data.reshape(-1))]


@pytest.mark.parametrize("is_strict", [True, False])
def test_an_epoch_has_one_slice_of_each_episode(make, is_strict):
    sampler = SliceSamplerWithoutReplacement(slice_len=5, strict_length=is_strict)
    rb = make(500, sampler=sampler, batch_size=20)
    interleave(rb)
    epochs = [epoch_of(rb) for _ in range(2)]
    for found in epochs:
        expected = [(who, 4 if who % 10 == 4 else 5) for who in EPISODES]
        assert sorted((who, n) for who, _, n in found) == [
            e for e in expected if e[1] == 5 or not is_strict
        ]
    assert epochs[0] != epochs[1]


def test_slices_start_anywhere_in_their_episode():
    rb = SharedReplayBuffer(9000, sampler=SliceSamplerWithoutReplacement(slice_len=5))
    rb.extend(played(0, 0, 9000))
    starts = torch.tensor([start for _, start, _ in slices_in(rb.sample(5000))])
    assert_drawn_in_proportion(starts.bincount(), torch.ones(5))


@pytest.mark.parametrize("layout", ["flat", "batch_time"])
def test_whole_episodes_in_order_are_torchrls(layout):
    def sampler():
        options = {"strict_length": False, "shuffle": False, "output_layout": layout}
        return SliceSamplerWithoutReplacement(slice_len=9, **options)

    ours = SharedReplayBuffer(99, sampler=sampler(), batch_size=18)
    stock = TensorDictReplayBuffer(storage=LazyTensorStorage(99), sampler=sampler(), batch_size=18)
    for rb in (ours, stock):
        rb.extend(played(0, 0, 54 if layout == "batch_time" else 50))
    for found, expected in zip(ours, stock, strict=True):
        assert_same(found.select(*expected.keys(True, True)), expected)


def test_an_epoch_outlasts_a_few_writes_but_not_a_refill():
    rb = SharedReplayBuffer(900, sampler=SliceSamplerWithoutReplacement(slice_len=2), batch_size=2)
    rb.extend(played(0, 0, 720))
    seen = []
    for data in rb:
        seen += slices_in(data)
        rb.extend(played(1, len(seen), 1))
    assert sorted(who for who, _, _ in seen) == list(range(80))
    rb.sample()
    rb.empty()
    rb.extend(played(2, 0, 27))
    assert sorted(who % 10 for who, _, _ in epoch_of(rb)) == [0, 1, 2]


def test_drop_last():
    sampler = SliceSamplerWithoutReplacement(num_slices=4, drop_last=True)
    rb = SharedReplayBuffer(99, sampler=sampler, batch_size=8)
    rb.extend(played(0, 0, 27))
    assert not rb.can_sample()
    rb.extend(played(0, 27, 63))
    assert list(map(len, rb)) == [8, 8]


@pytest.mark.parametrize("sampler", [SliceSamplerWithoutReplacement, StreamingSliceSampler])
def test_checkpoint_has_the_sampler(tmp_path, sampler):
    rb = SharedReplayBuffer(500, sampler=sampler(slice_len=3), batch_size=6)
    interleave(rb)
    rb.dumps(tmp_path)
    loaded = trl_shared.load(tmp_path)
    assert isinstance(loaded.sampler, sampler)
    assert len(slices_in(loaded.sample())) == 2


def test_each_new_window_of_each_writer_comes_once_and_first(make):
    rb = make(500, sampler=StreamingSliceSampler(slice_len=4), batch_size=12)
    interleave(rb, size=3)
    found = [window for _ in range(9) for window in slices_in(rb.sample())]
    expected = [(who, start, 4) for who in EPISODES for start in (0, 4)[: 1 + (who % 10 < 4)]]
    assert sorted(found) == expected

    (writer,) = handles(rb, 1)
    writer.extend(played(7, 0, 3))
    assert 7 * 10**5 not in [who for who, _, _ in slices_in(rb.sample())]
    writer.extend(played(7, 3, 2))
    first, *others = slices_in(rb.sample())
    assert (first, len(others)) == ((7 * 10**5, 0, 4), 2)


def test_new_windows_are_torchrls():
    ours = SharedReplayBuffer(40, sampler=StreamingSliceSampler(slice_len=3), batch_size=6)
    stock = TensorDictReplayBuffer(
        storage=LazyTensorStorage(40), sampler=StreamingSliceSampler(slice_len=3), batch_size=6
    )
    for first in range(0, 90, 10):
        for rb in (ours, stock):
            rb.extend(played(0, first, 10))
        expected = stock.sample()
        assert_same(ours.sample().select(*expected.keys(True, True)), expected)


@pytest.mark.not_in_rpc_group("it kills forked writers")
def test_slices_and_episodes_beside_writers_that_lap_the_ring_and_are_killed(processes):
    rb = SharedReplayBuffer(300)
    samplers = SliceSamplerWithoutReplacement(slice_len=4), StreamingSliceSampler(slice_len=4)
    readers = [
        TensorDictReplayBuffer(storage=rb.storage, sampler=s, batch_size=32) for s in samplers
    ]

    def check():
        for reader in readers:
            assert {length for _, _, length in slices_in(reader.sample())} == {4}
        episodes_in(rb.query())

    beside_killed_writers(processes, rb, check)


def episodes_in(trajectories):
    found = []
    for data in (trajectory.data for trajectory in trajectories):
        assert torch.equal(data["observation"], observation(data["who"][0], data["step"]))
        assert (data["step"].diff() == 1).all()
        found.append((int(data["who"][0]), int(data["step"][0]), len(data)))
    return found


def test_query_gives_whole_episodes_also_from_a_checkpoint(make, tmp_path):
    interleave(rb := make(500))
    rb.dumps(tmp_path)
    for buffer in (rb, trl_shared.load(tmp_path)):
        assert sorted(episodes_in(buffer.query())) == [
            (w, 0, 4 if w % 10 == 4 else 9) for w in EPISODES
        ]
        assert {n for _, _, n in episodes_in(buffer.query(traj.length < 9))} == {4}


@pytest.mark.parametrize("ndim", [1, 2])
def test_query_is_torchrls(ndim):
    data = rollout(0, 3, 0, 30)
    ours = SharedReplayBuffer(60, ndim=ndim)
    stock = TensorDictReplayBuffer(storage=LazyTensorStorage(60, ndim=ndim))
    for rb in (ours, stock):
        for part in (data if ndim == 2 else data.reshape(-1)).split(10, -1):
            rb.extend(part.clone())
    for found, expected in zip(ours.query(), stock.query(), strict=True):
        assert_same(found.data.exclude("index"), expected.data.exclude("index"))


class Listing:
    def to_external(self, dataset):
        rows = (dataset[number] for number in range(len(dataset)))
        return [(int(row["who"]), int(row["step"])) for row in rows]


def test_export_keeps_writers_with_the_same_ids_apart(make):
    writers = handles(rb := make(500), 2)
    for time, (number, writer) in itertools.product(range(12), enumerate(writers)):
        writer.extend(rollout(number, 2, time, 1)[:, 0])
    found = rb.export(Listing(), trajectory_key=("collector", "traj_ids"), step_key="step")
    runs = [[step for _, step in run] for _, run in itertools.groupby(found, lambda row: row[0])]
    assert runs == [list(range(length)) for length in (7, 9, 5, 3)] * 2


def test_export_orders_an_episode_whose_first_step_goes_meanwhile_by_its_own_id(monkeypatch):
    rb, later = SharedReplayBuffer(14), [rollout(0, 1, 14, 1)[0]]
    rb.extend(rollout(0, 1, 0, 14)[0])
    before_each_read(monkeypatch, trajectories, lambda: later and rb.extend(later.pop()))
    found = rb.export(Listing(), trajectory_key=("collector", "traj_ids"), step_key="step")
    assert found == [divmod(time, 7) for time in range(1, 14)]


@pytest.mark.local_only("it needs no buffer")
@given(st.integers(1, 60), st.integers(1, 5), st.integers(1, 9), st.booleans())
def test_ranks_get_equally_many_disjoint_batches_that_cover_the_epoch(length, ranks, size, drops):
    sampler, epochs = SamplerWithoutReplacement(drops), []
    if drops and length < ranks * size:
        return
    for rank in range(ranks):
        (own := Epochs(World(rank, ranks))).begin("rows", length, True, None)
        epochs.append([own.take(size, sampler).tolist()])
        while not sampler.ran_out:
            epochs[-1].append(own.take(size, sampler).tolist())
    batches = [found for epoch in epochs for found in epoch]
    drawn = sorted(itertools.chain(*batches))
    assert len(set(map(len, epochs))) == 1
    assert max(map(len, batches)) <= size
    if drops:
        assert len(set(drawn)) == len(drawn) == length - length % (ranks * size)
    else:
        assert drawn == list(range(length))
        assert all(batches) or size == 1 or length < ranks


@pytest.mark.parametrize("ndim", [1, 2])
def test_learners_in_several_processes_cover_each_epoch_once(processes, ndim):
    rb = SharedReplayBuffer(128, ndim=ndim, name="rollout")
    rb.extend(batch(torch.arange(128).reshape([4, 32] if ndim == 2 else [128])))

    def learn(rank):
        torch.manual_seed(rank)
        options = {"sampler": SamplerWithoutReplacement(), "rank": rank, "world_size": 3}
        own = pickle.loads(pickle.dumps(attach("rollout", batch_size=16, **options)))
        return [[ids_in(data) for data in own] for _ in range(2)]

    results = [learner.result() for learner in [processes.start(learn, rank) for rank in range(3)]]
    for epoch in zip(*results, strict=True):
        assert list(map(len, epoch)) == [3, 3, 3]
        assert sorted(n for share in epoch for ids in share for n in ids) == list(range(128))
    assert results[0][0] != results[0][1]


def test_ranks_divide_episodes_too():
    interleave(SharedReplayBuffer(500, name="episodes"))
    ranks = [
        attach(
            "episodes",
            sampler=SliceSamplerWithoutReplacement(slice_len=3),
            batch_size=6,
            rank=rank,
            world_size=2,
        )
        for rank in range(2)
    ]
    for _ in range(2):
        assert sorted(who for rb in ranks for who, _, _ in epoch_of(rb)) == EPISODES


@pytest.mark.local_only("it is refused where the buffer is made")
def test_bad_ranks():
    for bad in ({"rank": 0}, {"world_size": 2}, {"rank": 2, "world_size": 2}):
        with pytest.raises(ValueError, match="rank"):
            SharedReplayBuffer(8, **bad)
