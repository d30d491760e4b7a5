"""Datasets with shared frames, compressed values and text."""

import pickle

import pytest
import torch
from tensordict import NonTensorStack
from torch.utils.data import DataLoader

from tests.replay.frames import FRAME, checked, steps
from tests.replay.rows import assert_same
from trl_shared import SharedDataset, SharedReplayBuffer
from trl_shared.dataset import columns

DEDUP = {"pixels": -3}


def with_text(rows):
    return rows.set("note", NonTensorStack(*(f"é{time}" * time for time in range(len(rows)))))


@pytest.mark.parametrize("compress", [None, ["pixels"]])
def test_frames_are_stored_once(tmp_path, monkeypatch, compress):
    monkeypatch.setattr(columns, "_STEP_BYTES", 5000)
    rows = steps(torch.arange(5), torch.arange(60)[:, None]).reshape(-1)
    made = SharedDataset.create(rows, path=tmp_path, dedup=DEDUP, compress=compress)
    for dataset in (made, pickle.loads(pickle.dumps(made)), SharedDataset.open(path=tmp_path)):
        assert_same(dataset[:], rows)
        assert_same(dataset[7], rows[7])
        checked(dataset.sample(9))
    others = 8 * 16 + 25
    assert (tmp_path / "rows").stat().st_size / 300 < 1.07 * FRAME + others + 2

    SharedDataset.create(rows, path=tmp_path, dedup=DEDUP, compress=compress)
    rows["pixels"][0, 0, 0, 0] += 1
    with pytest.raises(ValueError, match="exists, with other rows"):
        SharedDataset.create(rows, path=tmp_path, dedup=DEDUP, compress=compress)


def test_text():
    dataset = SharedDataset.create(rows := with_text(steps(0, 5)), name="notes")
    assert SharedDataset.open("notes")["note"] == rows["note"]
    assert (dataset[2]["note"], dataset[[4, 0]]["note"]) == ("é2é2", ["é4" * 4, ""])


def test_text_in_a_loader_of_tuples():
    dataset = SharedDataset.create((torch.arange(3), ["a", "bc", ""]))
    numbers, texts = next(iter(DataLoader(dataset, 3)))
    assert (numbers.tolist(), list(texts)) == ([0, 1, 2], ["a", "bc", ""])


@pytest.mark.parametrize("lanes", [(), (2,)])
def test_checkpoints_frames_stay_shared(tmp_path, lanes):
    rb = SharedReplayBuffer(200, ndim=1 + len(lanes), dedup=DEDUP)
    rows = steps(torch.arange(2)[:, None], 60) if lanes else with_text(steps(0, 60))
    rb.extend(rows.clone())
    rb.dumps(saved := tmp_path / "checkpoint")
    made = SharedDataset.create(saved, path=tmp_path / "dataset")
    other = SharedDataset.create(saved, dedup={"pixels": -1})
    for dataset in (SharedDataset.open(path=saved), made, other):
        expected = rows.transpose(0, 1) if lanes else rows.exclude("note")
        assert_same(dataset[:].exclude("note"), expected)
        assert lanes or dataset["note"] == rows["note"]
    assert (tmp_path / "dataset/rows").stat().st_size < rows["pixels"].numel()


def test_damaged_extent_is_an_error(tmp_path):
    SharedDataset.create({"note": ["a", "b"]}, path=tmp_path)
    (file := tmp_path / "rows").chmod(0o600)
    file.write_bytes(b"\x7f" * 8 + file.read_bytes()[8:])
    with pytest.raises(OSError, match="damaged"):
        SharedDataset.open(path=tmp_path)[0]
