"""Buffers in a folder of their own."""

import json
import os
import pickle
import shutil
import signal

import pytest
from torchrl.data import TensorDictReplayBuffer

import trl_shared
from tests.replay.rows import batch, ids_in
from trl_shared import SharedReplayBuffer, SharedStorage, attach
from trl_shared.shm.segment import Segment


def reboot(path):
    """All that a buffer can tell of one."""
    (file,) = path.glob("trl_shared-buffer/*/boot.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"boot": "an earlier one"}))


def die_after(processes, work):
    def run():
        _kept = work()
        os.kill(os.getpid(), signal.SIGKILL)

    child = processes.start(run)
    with pytest.raises(EOFError):
        child.result()
    child.kill()  # its pipe closes before its locks do


def written(path, flush_after):
    rb = SharedReplayBuffer(8, path=path, compress=["observation"])
    for row in range(3):
        rb.add(batch(row))
        if row == flush_after:
            rb.flush()
    return rb


def test_it_outlives_every_process(processes, tmp_path, shared_dir):
    die_after(processes, lambda: written(tmp_path, None))
    assert ids_in(pickle.loads(pickle.dumps(attach(path=tmp_path)))[:]) == [0, 1, 2]
    storage = SharedStorage(8, path=str(tmp_path), compress=["observation"])
    assert len(TensorDictReplayBuffer(storage=storage)) == 3
    with pytest.raises(ValueError, match="same settings"):
        SharedStorage(9, path=tmp_path)
    assert not os.listdir(shared_dir)


@pytest.mark.parametrize("ending", ["flush", "close", "exit", "remote flush"])
def test_it_opens_after_a_reboot(processes, tmp_path, ending):
    def remotely():
        server = trl_shared.rpc.serve(written(tmp_path, None), 0)
        trl_shared.rpc.connect(server.address, transport="network").flush(timeout=60)
        return server

    if ending == "exit":
        processes.call(lambda: globals().update(kept=written(tmp_path, None)))
    else:
        endings = {
            "flush": lambda: written(tmp_path, 2),
            "close": lambda: written(tmp_path, 0).close(),
        }
        die_after(processes, endings.get(ending, remotely))
    reboot(tmp_path)
    (rb := attach(path=tmp_path)).add(batch(3))
    assert ids_in(rb[:]) == [0, 1, 2, 3]


@pytest.mark.parametrize("flush_after", [None, 1])
def test_after_a_power_cut_it_needs_force(processes, tmp_path, flush_after):
    die_after(processes, lambda: written(tmp_path, flush_after))
    reboot(tmp_path)
    for _ in range(2):
        with pytest.raises(OSError, match=r"rows may be torn.*force=True"):
            attach(path=tmp_path)
    assert ids_in(attach(path=tmp_path, force=True)[:]) == [0, 1, 2]
    assert len(attach(path=tmp_path)) == 3


def test_a_flushed_folder_can_be_copied_or_moved(tmp_path):
    rb = written(tmp_path / "first", 2)
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    rb.add(batch(3))
    shutil.copytree(tmp_path / "first", tmp_path / "unflushed")
    rb.close()
    (tmp_path / "first").rename(tmp_path / "moved")
    assert [len(attach(path=tmp_path / name)) for name in ("copy", "moved", "copy")] == [3, 4, 3]
    with pytest.raises(OSError, match="was copied"):
        attach(path=tmp_path / "unflushed")


def test_racing_makers_get_one_buffer(processes, tmp_path):
    def write(row):
        SharedReplayBuffer(8, path=tmp_path / "new/folder").add(batch(row))

    for maker in [processes.start(write, row) for row in range(6)]:
        maker.result()
    assert sorted(ids_in(attach(path=tmp_path / "new/folder")[:])) == list(range(6))
    assert os.listdir(tmp_path / "new/folder") == ["trl_shared-buffer"]


def test_refusals_leave_nothing(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no buffer"):
        attach(path=tmp_path)
    with pytest.raises(ValueError, match="no name"):
        SharedStorage(8, path=tmp_path, name="run")
    with pytest.raises(TypeError):
        SharedReplayBuffer(8, path=tmp_path, batch_sise=2)
    assert not os.listdir(tmp_path)


def test_handle_on_a_removed_buffer_cannot_reach_its_successor(tmp_path):
    (old := SharedReplayBuffer(8, path=tmp_path)).add({"text": "old"})
    shutil.rmtree(tmp_path)
    (new := SharedReplayBuffer(8, path=tmp_path)).extend({"text": ["one", "two"]})
    with pytest.raises(FileNotFoundError, match="were removed"):
        old.add({"text": "more than its arena has room for" * 1000})
    assert new["text"] == ["one", "two"]


def test_live_buffer_is_not_taken_for_a_rebooted_one(processes, tmp_path):
    """Containers can each have a boot id of their own."""
    rb = written(tmp_path, None)
    reboot(tmp_path)
    processes.call(lambda: attach(path=tmp_path).add(batch(3)))
    assert ids_in(rb[:]) == [0, 1, 2, 3]


def test_process_that_is_still_checking_does_not_count_as_a_user(processes, tmp_path):
    die_after(processes, lambda: written(tmp_path, None))
    reboot(tmp_path)
    _checking = Segment.find_on_disk(tmp_path)
    with pytest.raises(OSError, match="rows may be torn"):
        attach(path=tmp_path)
