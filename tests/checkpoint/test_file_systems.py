"""Checkpoints on cluster file systems. Patched system calls stand for those."""

import errno
import fcntl
import os
import shutil

import pytest

from tests.replay.rows import batch, ids_in
from trl_shared import SharedDataset, SharedReplayBuffer, load
from trl_shared.replay.load import load_with
from trl_shared.ring import scan
from trl_shared.runtime.deadline import Deadline


def filled(ids):
    (rb := SharedReplayBuffer(8)).extend(batch(ids))
    return rb


@pytest.fixture
def refuse_locks(monkeypatch, tmp_path):
    def refuse(code=errno.ENOSYS, flock=fcntl.flock):
        def flock_elsewhere(fd, operation):
            if os.readlink(f"/proc/self/fd/{fd}").startswith(str(tmp_path)):
                raise OSError(code, os.strerror(code))
            flock(fd, operation)

        monkeypatch.setattr(fcntl, "flock", flock_elsewhere)

    return refuse


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_locks(tmp_path, refuse_locks, code):
    refuse_locks(code)
    (tmp_path / ".storage.trl_shared-new-of-a-killed-saver").mkdir()
    filled([1]).dumps(tmp_path)
    filled([2]).dumps(tmp_path)
    assert os.listdir(tmp_path) == ["storage"]
    assert (
        ids_in(load(tmp_path)[:]) == ids_in(SharedReplayBuffer(8, resume_from=tmp_path)[:]) == [2]
    )
    assert len(SharedDataset.create(batch([1, 2]), path=tmp_path / "dataset")) == 2


def test_savers_that_race_without_locks_leave_one_whole_checkpoint(
    shared_dir, tmp_path, refuse_locks, processes
):
    def save(number):
        rb = filled(range(number, number + 8))
        for _ in range(25):
            rb.dumps(tmp_path)

    refuse_locks()
    for saver in [processes.start(save, 10 * number) for number in range(3)]:
        saver.result()
    ids = ids_in(load(tmp_path)[:])
    assert ids == list(range(ids[0], ids[0] + 8))


def test_checkpoint_that_is_replaced_under_an_unlocked_load_mixes_no_rows(tmp_path, monkeypatch):
    filled(range(8)).dumps(tmp_path / "saved")
    filled(range(10, 18)).dumps(tmp_path / "newer")

    def replace(*_):
        shutil.rmtree(tmp_path / "saved/storage")
        shutil.copytree(tmp_path / "newer/storage", tmp_path / "saved/storage")

    monkeypatch.setattr(scan, "STEP_BYTES", 64)
    with pytest.raises(OSError, match="replaced while"):
        load_with(replace, tmp_path / "saved", Deadline(None), {})


def test_where_new_files_get_another_owner(tmp_path, monkeypatch):
    rb, other = filled([1, 2]), filled([3])
    other.extend(batch(range(8)))  # so that its journal has its full size
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    rb.dumps(tmp_path)
    other.loads(tmp_path)
    assert ids_in(other[:]) == [1, 2]
