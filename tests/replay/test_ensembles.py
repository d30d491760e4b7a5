"""Ensembles over shared, remote and stock members and datasets, and TorchRL's other wrappers."""

import itertools
import pickle

import pytest
import torch
from torchrl.data import (
    LazyTensorStorage,
    ReplayBuffer,
    ReplayBufferEnsemble,
    SliceSampler,
    TensorDictReplayBuffer,
    TensorDictRoundRobinWriter,
)
from torchrl.data.replay_buffers import OfflineToOnlineReplayBuffer

from tests.processes import DEADLINE, wait_for
from tests.replay.episodes import assert_drawn_in_proportion, interleave, slices_in
from tests.replay.rows import assert_same, batch, ids_in
from trl_shared import SharedDataset, SharedPrioritizedSampler, SharedReplayBuffer, SharedStorage


def stock(size, **options):
    writer = TensorDictRoundRobinWriter(track_generations=True)
    return TensorDictReplayBuffer(storage=LazyTensorStorage(size), writer=writer, **options)


def filled(rb, first):
    rb.extend(batch(range(first, first + 10)))
    return rb


@pytest.mark.parametrize(
    "options", [{"sample_from_all": True}, {"p": [0.3, 0.7], "num_buffer_sampled": 4}], ids=str
)
def test_samples_are_torchrls(options):
    samples = []
    for first in (SharedReplayBuffer(10), stock(10)):
        members = filled(first, 0), filled(stock(10), 100)
        rb = ReplayBufferEnsemble(*members, generator=torch.Generator().manual_seed(0), **options)
        samples.append(rb.sample(12))
    ours, theirs = (sample.contiguous() for sample in samples)
    assert torch.equal(ours["id"], ours["index", "index"] + 100 * ours["index", "buffer_ids"])
    ids_in(ours)
    assert {k: v.shape for k, v in ours.items(True, True)} == {
        k: v.shape for k, v in theirs.items(True, True)
    }


def test_members_of_every_kind_in_their_proportions(make):
    dataset = SharedDataset.create(batch(range(200, 210)))
    members = filled(make(40), 0), filled(stock(10), 100), dataset
    rb = ReplayBufferEnsemble(*members, p=[0.5, 0.2, 0.3], num_buffer_sampled=600)
    for ensemble in (rb, pickle.loads(pickle.dumps(rb))):
        ids = torch.tensor(ids_in(ensemble.sample(600).exclude("index").contiguous())).flatten()
        assert_drawn_in_proportion((ids // 100).bincount(), [5, 2, 3])


def test_routed_writes_patches_and_checkpoints(tmp_path):
    members = SharedReplayBuffer(10), stock(10)
    rb = ReplayBufferEnsemble(*members, routing_key="member", sample_from_all=True)
    places = rb.extend(batch(range(6)).set("member", torch.arange(6) % 2))
    assert [ids_in(member[:]) for member in members] == [[0, 2, 4], [1, 3, 5]]
    patch = {"member": torch.full([6], 7)}
    result = rb.update_if_present(index=places, generation=places["index_generation"], patch=patch)
    assert (result.updated_count, rb.stats()["size"]) == (6, 6)

    rb.dumps(tmp_path)
    state = rb.state_dict()
    for restore in (
        lambda other: other.loads(tmp_path),
        lambda other: other.load_state_dict(state),
    ):
        restore(other := ReplayBufferEnsemble(SharedReplayBuffer(10), stock(10)))
        for number, member in enumerate(members):
            assert_same(other[number][:].exclude("index"), member[:].exclude("index"))


def test_members_keep_their_samplers_and_transforms():
    members = [SharedReplayBuffer(500, sampler=SliceSampler(slice_len=3)) for _ in range(2)]
    for member in members:
        interleave(member)
    members[1].append_transform(lambda data: data.set("seen", data["step"] + 1))
    rb = ReplayBufferEnsemble(*members, sample_from_all=True)
    first, second = rb.sample(60).unbind(0)
    assert [len(slices_in(part)) for part in (first, second)] == [10, 10]
    assert torch.equal(second["seen"], second["step"] + 1)


def test_it_waits_for_rows_from_another_process(processes):
    members = SharedReplayBuffer(10), filled(stock(10), 100)
    rb = ReplayBufferEnsemble(*members, sample_from_all=True, batch_size=4)
    with pytest.raises(TimeoutError):
        rb.sample(wait=True, timeout=0.05)
    processes.start(lambda: filled(members[0], 0) is None)
    assert rb.sample(wait=True, timeout=DEADLINE).shape == (2, 2)


@pytest.mark.not_in_rpc_group("it forks a writer")
def test_labels_are_those_of_the_rows_beside_a_writer_that_laps_the_ring(processes):
    member = filled(SharedReplayBuffer(10, sampler=SharedPrioritizedSampler()), 0)
    rb = ReplayBufferEnsemble(member, member, sample_from_all=True, batch_size=32)
    processes.start(lambda: [member.add(batch(number)) for number in itertools.count(10)])

    def has_lapped():
        data = rb.sample()
        tickets = 10 * data["index_generation"] + data["index", "index"]
        assert ids_in(data.contiguous()) == tickets.tolist()
        return member.write_count > 2000

    wait_for(has_lapped)


@pytest.mark.local_only("it has no shared buffer")
def test_dataset_as_a_storage():
    rb = ReplayBuffer(storage=SharedDataset.create(batch(range(5))), batch_size=200)
    assert set(ids_in(rb.sample())) == set(range(5))
    with pytest.raises(TypeError, match="read-only"):
        rb.extend(batch([1]))


@pytest.mark.local_only("it builds its own storage")
def test_offline_to_online(processes):
    offline = filled(ReplayBuffer(storage=LazyTensorStorage(10)), 100)
    rb = OfflineToOnlineReplayBuffer(
        offline, online_storage=SharedStorage(10), offline_fraction=0.25
    )
    processes.start(lambda: filled(rb, 0) is None).result()
    ids = torch.tensor(ids_in(rb.sample(40)))
    assert (ids >= 100).sum() == 10
