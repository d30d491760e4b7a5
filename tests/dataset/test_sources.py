"""Datasets of every container in a DataLoader, and datasets on checkpoints."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from tensordict import tensorclass
from torch.utils.data import DataLoader, Subset
from torchrl.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ReplayBuffer,
    TensorDictReplayBuffer,
    tensordict_collate,
)

from tests.processes import DEADLINE
from tests.replay.rows import assert_same, batch, ids_in
from trl_shared import SharedDataset, SharedReplayBuffer, SharedStorage

X, Y = torch.eye(5), torch.arange(5)


class Pair(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor


@tensorclass
class Example:
    x: torch.Tensor
    y: torch.Tensor


CONTAINERS = {
    "array": np.eye(5),
    "tuple": (X, Y),
    "named tuple": Pair(X, Y),
    "tuple with a TensorDict": (batch(Y), Y),
    "dict": {"x": X, "y": Y},
    "TensorDict": batch(Y),
    "tensorclass": Example(X, Y, batch_size=[5]),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", CONTAINERS)
def test_default_collation(kind, workers):
    dataset = SharedDataset.create(CONTAINERS[kind])
    options = {"multiprocessing_context": "fork", "timeout": DEADLINE} if workers else {}
    loader = DataLoader(Subset(dataset, [4, 0, 2]), 2, num_workers=workers, **options)
    for rows, indices in zip(loader, ([4, 0], [2]), strict=True):
        # torch collates plain tuples into lists.
        assert_same(tuple(rows) if type(rows) is list else rows, dataset[indices])


@pytest.mark.parametrize("collate", [tensordict_collate, lambda rows: rows])
@pytest.mark.parametrize("data", [X, Pair(X, Y)])
def test_other_collation_gets_the_whole_batch(data, collate):
    (rows,) = DataLoader(SharedDataset.create(data), 5, collate_fn=collate)
    assert_same(rows, data)


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage, SharedStorage])
@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("inner", ["", "storage"])
def test_checkpoint_gives_only_its_written_rows(tmp_path, storage, ndim, inner):
    ids = torch.arange(1, 7) if ndim == 1 else torch.arange(1, 7).view(2, 3)
    rb = TensorDictReplayBuffer(storage=storage(18, ndim=ndim), dim_extend=0)
    rb.extend(batch(ids))
    rb.dumps(tmp_path)
    for dataset in (
        SharedDataset.open(path=tmp_path / inner),
        SharedDataset.create(tmp_path / inner),
    ):
        assert ids_in(dataset[:]) == ids.tolist()


@pytest.mark.parametrize("storage", [LazyTensorStorage, SharedStorage])
@pytest.mark.parametrize("data", [X, (X, Y), {"pair": (X, Y), 7: Y}])
def test_checkpoint_of_a_pytree(tmp_path, storage, data):
    (rb := ReplayBuffer(storage=storage(8))).extend(data)
    rb.dumps(tmp_path)
    assert_same(SharedDataset.open(path=tmp_path)[:], data)


@pytest.mark.parametrize("compress", [None, ["observation"]])
def test_checkpoint_with_text_and_compressed_columns(tmp_path, compress):
    (rb := SharedReplayBuffer(8, compress=compress)).extend(batch(Y).set("note", "text"))
    rb.dumps(tmp_path)
    found = SharedDataset.open(path=tmp_path)[:]
    assert_same(found.exclude("note"), batch(Y))
    assert found["note"] == ["text"] * 5


@pytest.mark.parametrize("storage", [LazyTensorStorage, SharedStorage])
def test_checkpoint_is_mapped_in_place(tmp_path, storage):
    (rb := TensorDictReplayBuffer(storage=storage(8))).extend(batch(Y))
    rb.dumps(tmp_path)
    dataset = SharedDataset.open(path=tmp_path)
    with open(tmp_path / "storage/id.memmap", "r+b") as file:
        file.write(np.int64(9).tobytes())
    assert dataset["id"].tolist() == [9, 1, 2, 3, 4]
