"""What TorchRL's Flat, Nested and H5 checkpointers saved."""

import os
import sys
import warnings

import h5py
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import (
    FlatStorageCheckpointer,
    H5StorageCheckpointer,
    LazyTensorStorage,
    NestedStorageCheckpointer,
    TED2Flat,
    TensorDictReplayBuffer,
    TensorStorageCheckpointer,
)

from tests.replay.rows import assert_same
from trl_shared import SharedDataset, SharedReplayBuffer, SharedStorage, load

FLAT, NESTED, H5 = FlatStorageCheckpointer, NestedStorageCheckpointer, H5StorageCheckpointer
STEPS = 12


def steps(start, count, lanes=()):
    """Time comes first. Each lane's episodes end at other steps."""
    lane = torch.arange(torch.Size(lanes).numel()).view(lanes)
    time = torch.arange(start, start + count).view(-1, *[1] * len(lanes)) + 101 * lane
    done = (time % 5 == 3)[..., None]
    state = torch.stack([time, -time], -1).float()
    after = torch.where(done, state + 0.5, state + torch.tensor([1, -1]))
    columns = {
        "agent": {"state": state, "action": 3 * time},
        "done": torch.zeros_like(done),
        "next": {"agent": {"state": after}, "done": done, "reward": state[..., :1] / 2},
    }
    return TensorDict(columns, time.shape)


def stock_buffer(checkpointer, count=0, lanes=(), rows=steps):
    storage = LazyTensorStorage(STEPS * torch.Size(lanes).numel(), ndim=len(lanes) + 1)
    rb = TensorDictReplayBuffer(storage=storage, checkpointer=checkpointer, dim_extend=0)
    for start in range(0, count, 4):
        rb.extend(rows(start, 4, lanes))
    return rb


def assert_same_rows(ours, theirs):
    assert_same(ours[:].exclude("index"), theirs[:].exclude("index"))


@pytest.mark.parametrize(
    ("kind", "count", "lanes"),
    [
        *(
            (k, n, lanes)
            for k in (FLAT, NESTED)
            for n in (4, 12, 20)
            for lanes in ((), (3,), (2, 2))
        ),
        (H5, 4, (3,)),
        (H5, 20, ()),
        (H5, 20, (2, 2)),
    ],
)
def test_rows_and_cursor(tmp_path, kind, count, lanes):
    (stock := stock_buffer(kind(), count, lanes)).dumps(tmp_path)
    ours = load(tmp_path, dim_extend=0)
    assert_same_rows(ours, stock)
    for rb in (stock, ours):
        rb.extend(steps(count, 4, lanes))
    assert_same_rows(ours, stock)


@pytest.mark.parametrize("kind", [FLAT, NESTED, H5])
def test_rows_are_those_that_a_stock_buffer_loads(tmp_path, kind):
    stock_buffer(kind(), 16).dumps(tmp_path)
    (stock := stock_buffer(kind())).loads(tmp_path)
    assert_same_rows(SharedDataset.open(path=tmp_path), stock)


@pytest.mark.parametrize("kind", [FLAT, H5])
def test_empty_checkpoint_empties_the_buffer(tmp_path, kind):
    stock_buffer(kind()).dumps(tmp_path)
    (rb := SharedReplayBuffer(STEPS)).extend(steps(0, 4))
    rb.loads(tmp_path)
    assert len(rb) == 0


@pytest.mark.parametrize("hint", ["checkpointer", "row"])
def test_keys_of_its_own(tmp_path, hint):
    def rows(*arguments):
        data = steps(*arguments)
        data["crashed"], data["next", "crashed"] = data["done"], data["next", "done"]
        return data.rename_key_(("next", "reward"), ("next", "cost"))

    keys = {"done_keys": ["done", "crashed"], "reward_keys": ["cost"]}
    (stock := stock_buffer(FLAT(**keys), 16, rows=rows)).dumps(tmp_path)
    ours = SharedReplayBuffer(STEPS, checkpointer=FLAT(**keys) if hint == "checkpointer" else None)
    if hint == "row":
        ours.extend(rows(0, 1))
    ours.loads(tmp_path)
    assert_same_rows(ours, stock)


def test_save_hook_with_names_of_its_own(tmp_path):
    stock = stock_buffer(None, 16)
    stock.register_save_hook(TED2Flat(shift_key="offset", is_full_key="wrapped"))
    stock.dumps(tmp_path)
    assert_same_rows(load(tmp_path), stock)


def test_column_that_was_saved_with_no_next_is_not_made_up(tmp_path):
    stock = stock_buffer(FLAT(), 4, rows=lambda *at: steps(*at).exclude(("next", "agent")))
    stock.dumps(tmp_path)
    (ours := SharedReplayBuffer(STEPS)).extend(steps(0, 1))
    with pytest.raises(ValueError, match="absent in the checkpoint"):
        ours.loads(tmp_path)


def test_run_resumes_from_an_h5_file_of_any_name_and_saves_over_it(tmp_path):
    (stock := stock_buffer(H5(checkpoint_file="rows.hdf"), 8)).dumps(tmp_path)
    SharedReplayBuffer(STEPS, resume_from=tmp_path).dumps(tmp_path)
    assert_same_rows(load(tmp_path), stock)


def test_bare_storage_in_an_h5_file(tmp_path):
    (stock := stock_buffer(H5(), 16)).storage.dumps(tmp_path / "rows.h5")
    (ours := SharedReplayBuffer(STEPS)).storage.loads(tmp_path / "rows.h5")
    for rb in (stock, ours):
        rb.extend(steps(16, 2))
    assert_same_rows(ours, stock)


def test_other_programs_h5_files_are_neither_loaded_nor_replaced(tmp_path):
    (tmp_path / "storage").mkdir()
    with h5py.File(tmp_path / "storage/weights.h5", "w") as file:
        file["seq_len"] = 3
    rb = SharedReplayBuffer(STEPS, resume_from=tmp_path / "storage")
    with pytest.raises(FileExistsError, match="in the way"):
        rb.dumps(tmp_path)


def test_h5_without_h5py(tmp_path, monkeypatch):
    stock_buffer(H5(), 4).dumps(tmp_path)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match="pip install h5py"):
        load(tmp_path)


def test_h5_file_cannot_refer_to_another(tmp_path):
    for name in "ab":
        stock_buffer(H5(), 4).storage.dumps(tmp_path / f"{name}.h5")
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        del file["traj_0"]
        file["traj_0"] = h5py.ExternalLink(tmp_path / "b.h5", "traj_0")
    with pytest.raises(OSError, match="is a link"):
        load(tmp_path / "a.h5")
    with pytest.raises(ValueError, match="several checkpoints"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("kind", "name", "damage"),
    [
        (FLAT, "agent/state.memmap", lambda file: os.truncate(file, 8)),
        (FLAT, "done.memmap", lambda file: file.write_bytes(bytes(STEPS))),
        (NESTED, "reward.shape.memmap", lambda f: f.write_bytes(b"\xff" * f.stat().st_size)),
        (H5, "checkpoint.h5", lambda file: os.truncate(file, 2000)),
    ],
)
def test_damage_changes_nothing(tmp_path, kind, name, damage):
    stock_buffer(kind(), 16).dumps(tmp_path)
    damage(tmp_path / "storage" / name)
    (rb := SharedReplayBuffer(STEPS)).extend(steps(0, 2))
    with pytest.raises(OSError, match="damaged"):
        rb.loads(tmp_path)
    assert_same_rows(rb, steps(0, 2))


@pytest.mark.parametrize("bare", [False, True])
def test_checkpointer_does_not_save_and_warns_once(tmp_path, bare):
    rb = TensorDictReplayBuffer(storage=SharedStorage(STEPS), checkpointer=H5())
    rb.extend(steps(0, 4))
    with pytest.warns(UserWarning, match="H5StorageCheckpointer was not.*compress=") as warned:
        (rb.storage if bare else rb).dumps(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        rb.dumps(tmp_path)
    assert [warning.filename for warning in warned] == [__file__]
    assert_same_rows(load(tmp_path), rb)


@pytest.mark.filterwarnings("error")
def test_default_checkpointer_does_not_warn(tmp_path):
    SharedReplayBuffer(STEPS, checkpointer=TensorStorageCheckpointer()).dumps(tmp_path)
