"""`torch.save` keeps an unnamed buffer's rows; every other pickle shares them."""

import io
import pickle
import warnings

import pytest
import torch
from torchrl.data import ReplayBuffer, TensorDictReplayBuffer

import trl_shared
from tests.replay.rows import assert_same, batch, ids_in
from trl_shared import SharedPrioritizedSampler, SharedReplayBuffer, SharedStorage


def saved(thing, **options):
    torch.save(thing, file := io.BytesIO(), **options)
    return file.getvalue()


def loaded(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def test_rows_outlive_the_saver(processes):
    def save():
        generator = torch.Generator().manual_seed(0)
        options = {"sampler": SharedPrioritizedSampler(), "generator": generator, "batch_size": 9}
        rb = TensorDictReplayBuffer(storage=SharedStorage(8, compress=["next"]), **options)
        rb.extend(batch(range(11)).set("td_error", torch.arange(11.0)))
        rb.sample()
        return saved({"rb": rb, "again": rb.storage}), rb[:], rb.sample()

    data, rows, next_sample = processes.call(save)
    rb, storage = loaded(data).values()
    assert (rb.storage is storage, rb.write_count) == (True, 11)
    assert_same(rb[:], rows)
    assert_same(rb.sample(), next_sample)


@pytest.mark.parametrize("is_zip", [True, False])
def test_loaded_buffer_is_independent_and_can_be_shared(processes, is_zip):
    (rb := ReplayBuffer(storage=SharedStorage(8))).extend(torch.arange(2))
    copy = loaded(saved(rb, _use_new_zipfile_serialization=is_zip))
    rb.add(torch.tensor(7))
    processes.call(pickle.loads(pickle.dumps(copy)).add, torch.tensor(9))
    assert (rb[:].tolist(), copy[:].tolist()) == ([0, 1, 7], [0, 1, 9])


def test_empty_queue_stays_a_queue():
    copy = loaded(saved(SharedReplayBuffer(8, consume_after_n_samples=1)))
    copy.extend(batch([1, 2]))
    assert (ids_in(copy.sample(1)), len(copy)) == ([1], 1)


def test_unnamed_shards_elsewhere_are_saved_too():
    shards = [SharedReplayBuffer(4), SharedReplayBuffer(4)]
    shards[0].extend(batch([1, 2]))
    shards[1].extend(batch([3]))
    with trl_shared.rpc.serve(shards[0], 0) as one, trl_shared.rpc.serve(shards[1], 0) as other:
        data = saved(trl_shared.rpc.connect([one.address, other.address], transport="network"))
    assert ids_in(loaded(data)[:]) == [1, 2, 3]


@pytest.mark.parametrize("transport", [None, "network"])
@pytest.mark.parametrize("place", ["name", "path"])
def test_buffer_with_a_place_is_saved_as_a_handle(tmp_path, place, transport):
    rb = SharedReplayBuffer(8, **{place: "run" if place == "name" else tmp_path})
    with trl_shared.rpc.serve(rb, 0) as server, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        handle = trl_shared.rpc.connect(server.address, transport=transport) if transport else rb
        loaded(saved(handle)).add(batch(1))
    assert ids_in(rb[:]) == [1]
    assert sum("rb.dumps(path)" in str(warning.message) for warning in caught) == (place == "name")


def test_plain_pickle_that_outlived_its_buffer_names_dumps(processes):
    data = processes.call(lambda: pickle.dumps(SharedReplayBuffer(8)))
    with pytest.raises(FileNotFoundError, match=r"rb\.dumps\(path\)"):
        pickle.loads(data)
