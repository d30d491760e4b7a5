"""A buffer of format 2 opens whole. The fixture's writer was killed halfway through its copy."""

import json
import os
import shutil
import tarfile

import pytest

from tests.conftest import ROOT
from tests.interrupts import at_each_point
from tests.processes import shared_integers, wait_for
from tests.ring.rows import append, contents, reopen
from trl_shared.shm.folder import Folder

ROWS = [2, 3, 4, 5, 6, 101, 102, 103], [0, 0, 0, 7, 0, 0, 0, 0]


def unpack(root):
    """Its paths hold the id of the user who made it."""
    with tarfile.open(ROOT / "tests/checkpoint/stored/named-2.tar.gz") as archive:
        archive.extractall(root, filter="data")
    theirs, ours = "trl_shared-0-", f"trl_shared-{os.geteuid()}-"
    for path in list(root.iterdir()):
        path.rename(root / path.name.replace(theirs, ours))
    link = root / f"{ours}name-ring"
    link.write_text(link.read_text().replace(theirs, ours))
    return root / json.loads(link.read_text())["folder"]


def formats(folder):
    """In the record, and in the control file."""
    record = json.loads((folder / "meta.json").read_text())
    return record["format"], (folder / "control").read_bytes()[8]


def assert_opens_whole(folder):
    ring = reopen("ring")
    assert (contents(ring), formats(folder)) == (ROWS, (3, 3))
    append(ring, range(200, 207), timeout=0)
    assert contents(ring)[0] == [103, *range(200, 207)]
    ring.close()
    assert folder.exists()


def test_named_buffer_opens_whole(shared_dir):
    assert_opens_whole(unpack(shared_dir))


def test_migration_that_is_killed_at_any_point_is_finished_by_the_next(shared_dir):
    folder, states = unpack(shared_dir), {}
    files = [folder / "meta.json", folder / "control"]
    original = [file.read_bytes() for file in files]

    def restore(data):
        for file, content in zip(files, data, strict=True):
            file.write_bytes(content)

    def note_what_a_kill_would_leave():
        states[formats(folder)] = [file.read_bytes() for file in files]

    for _ in at_each_point(lambda: reopen("ring").close(), note_what_a_kill_would_leave):
        restore(original)
    # With (2, 3), the earlier release would call it damaged, rather than say to upgrade.
    assert list(states) == [(2, 2), (3, 2), (3, 3)]
    for data in states.values():
        shutil.rmtree(shared_dir)
        unpack(shared_dir)
        restore(data)
        assert_opens_whole(folder)


def test_buffer_that_the_earlier_release_holds_is_refused_and_unchanged(shared_dir):
    held = Folder(folder := unpack(shared_dir))  # that release's hold is the same lock
    with pytest.raises(OSError, match=r"earlier release.*end that process"):
        reopen("ring")
    assert formats(folder) == (2, 2)
    held.release()
    assert_opens_whole(folder)


def test_racing_processes_all_open_it(shared_dir, processes):
    unpack(shared_dir)
    go, opened = shared_integers(1), shared_integers(6)

    def open_and_hold(number):
        wait_for(lambda: go[0])
        ring = reopen("ring")
        opened[number] = 1
        wait_for(lambda: all(opened), 10)
        return contents(ring)

    racers = [processes.start(open_and_hold, number) for number in range(6)]
    go[0] = 1
    assert [racer.result() for racer in racers] == [ROWS] * 6
