"""What a stock TorchRL buffer saved."""

import os
import pickle

import pytest
import torch
from torchrl.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ReplayBuffer,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)

from tests.replay.rows import assert_same, batch, ids_in
from trl_shared import SharedReplayBuffer, SharedStorage, load


@pytest.mark.parametrize("kind", [LazyTensorStorage, LazyMemmapStorage])
@pytest.mark.parametrize("steps", [2, 4, 7])
@pytest.mark.parametrize("ndim", [1, 2])
def test_rows_and_cursor(tmp_path, kind, steps, ndim):
    def write(rb, step):
        ids = 6 * step + torch.arange(6)
        rb.extend(batch(ids if ndim == 1 else ids.reshape(3, 2)))

    stock = TensorDictReplayBuffer(storage=kind(24, ndim=ndim), batch_size=3)
    for step in range(steps):
        write(stock, step)
    stock.dumps(tmp_path)
    (second := SharedReplayBuffer(24, ndim=ndim)).load_state_dict(stock.state_dict())
    first = load(tmp_path)
    for rb in (stock, first, second):
        write(rb, 50)
    assert ids_in(first[:]) == ids_in(second[:]) == ids_in(stock[:])
    assert (first.write_count, len(first.sample())) == (stock.write_count, 3)
    first.dumps(tmp_path)
    assert ids_in(load(tmp_path)[:]) == ids_in(first[:])


@pytest.mark.parametrize("in_memory", [False, True])
def test_priorities(tmp_path, in_memory):
    stock = TensorDictPrioritizedReplayBuffer(storage=LazyTensorStorage(8), alpha=0.6, beta=0.4)
    stock.extend(batch(range(5)))
    stock.extend(batch(range(5, 11)))
    stock.update_priority(torch.arange(8), torch.arange(8.0) + 1)
    stock.dumps(tmp_path)
    ours = TensorDictPrioritizedReplayBuffer(storage=SharedStorage(8), alpha=1, beta=1)
    ours.load_state_dict(stock.state_dict()) if in_memory else ours.loads(tmp_path)

    def weights(rb):
        rb.extend(batch([11]))
        sample = rb.sample(2000)
        return dict(zip(ids_in(sample), sample["priority_weight"].tolist(), strict=True))

    assert weights(ours) == pytest.approx(weights(stock), rel=1e-4)


@pytest.mark.parametrize(
    "data", [torch.arange(3), {"a": torch.arange(3), "b": {"c": torch.ones(3, 2)}}]
)
def test_pytrees(tmp_path, data):
    (stock := ReplayBuffer(storage=LazyTensorStorage(8))).extend(data)
    stock.dumps(tmp_path)
    assert_same(load(tmp_path)[:], data)


def test_its_pickles_never_run_and_damage_is_an_error(tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (stock := TensorDictReplayBuffer(storage=LazyTensorStorage(8))).extend(batch(range(3)))
    stock.dumps(tmp_path)
    (tmp_path / "prefetch.pkl").write_bytes(pickle.dumps(Code()))
    torch.save(Code(), tmp_path / "transform.t")
    rb = SharedReplayBuffer(8, transform=lambda data: data)
    with pytest.warns(UserWarning, match="left out"):
        rb.loads(tmp_path)
    os.truncate(tmp_path / "storage/id.memmap", 8)
    with pytest.raises(OSError, match=r"cannot be opened|damaged"):
        rb.loads(tmp_path)
    assert (ids_in(rb[:]), (tmp_path / "ran").exists()) == ([0, 1, 2], False)


def test_state_dict_with_a_part_missing_is_explained():
    stock = TensorDictReplayBuffer(storage=LazyTensorStorage(4))
    stock.extend(batch(range(2)))
    state = stock.state_dict()
    del state["_storage"]["_len"]
    with pytest.raises(KeyError, match="pass all of that"):
        SharedReplayBuffer(4).load_state_dict(state)


def test_load_takes_the_storages_keywords_for_plain_data_too(tmp_path):
    stock = ReplayBuffer(storage=LazyTensorStorage(4))
    stock.extend(torch.arange(3))
    stock.dumps(tmp_path)
    assert load(tmp_path, device="cpu", existsok=True)[:].tolist() == [0, 1, 2]
