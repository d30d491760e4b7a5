"""G9: only the owner can open a buffer."""

import os
import stat

import pytest

from tests.ring.rows import append, make_ring, reopen
from trl_shared.shm.segment import Segment

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="cannot act as another user")


def test_nothing_is_open_to_other_users_whatever_the_umask(shared_dir, processes):
    def create():
        os.umask(0)
        append(make_ring(8, name="run"), [1])

    processes.call(create)
    modes = {stat.S_IMODE(path.lstat().st_mode) for path in shared_dir.rglob("*")}
    assert modes == {0o600, 0o700}


@needs_root
def test_another_user_cannot_open_it_and_has_names_of_their_own(shared_dir, processes):
    shared_dir.chmod(0o1777)
    ring = make_ring(8, name="run")
    append(ring, [1])

    def as_nobody():
        os.setuid(NOBODY)
        with pytest.raises(PermissionError):
            Segment(ring.segment.path)
        return make_ring(4, name="run").size()

    assert processes.call(as_nobody) == 0


@needs_root
def test_files_of_another_user_are_not_trusted():
    ring = make_ring(8, name="run")
    os.chown(ring.segment.path, NOBODY, NOBODY)
    with pytest.raises(PermissionError, match="only the user who made"):
        reopen("run")


def test_nothing_listens_and_a_writer_keeps_two_descriptors():
    def descriptors():
        return {entry.name: os.readlink(entry) for entry in os.scandir("/proc/self/fd")}

    before = descriptors()
    ring = make_ring(8)
    append(ring, [1])
    kept = {str(ring.segment.path), str(ring.segment.path / "control")}
    assert set(descriptors().values()) - set(before.values()) == kept
