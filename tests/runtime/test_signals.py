"""G8: a signal handler may run at any point of a call, and may raise or use the buffer."""

import contextlib
import os
import threading

import pytest

from tests.interrupts import at_each_point
from tests.processes import wait_for
from tests.replay.rows import batch, ids_in
from trl_shared import SharedPrioritizedSampler, SharedReplayBuffer, SharedStorage, attach, load


def locks_under(folder):
    """The file locks of this process."""
    found = []
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/self/fdinfo/{fd}") as info:
            if "lock:" in info.read():
                found.append(os.readlink(f"/proc/self/fd/{fd}"))
    return sorted(path for path in found if path.startswith(str(folder)))


@pytest.fixture
def storage():
    (storage := SharedStorage(4)).set([0], {"id": [0]})
    return storage


@pytest.mark.slow
def test_save_in_a_handler_interrupts_a_save_to_the_same_folder(storage, shared_dir):
    path, count = shared_dir / "saved", 0

    def saved_id():
        return int.from_bytes((path / "storage/id.memmap").read_bytes()[:8], "little")

    def change_and_save():
        storage[0] = {"id": count}
        storage.dumps(path, timeout=0)
        assert saved_id() == count

    storage.dumps(path)
    for place in at_each_point(lambda: storage.dumps(path), change_and_save, only_ours=True):
        assert load(path)[0]["id"] == count, f"the older save has replaced the newer; {place}"
        count += 1


@pytest.mark.slow
def test_save_in_a_handler_never_replaces_a_checkpoint_by_half_a_load(shared_dir):
    (rb := SharedReplayBuffer(4)).extend({"id": [1, 2, 3]})
    rb.dumps(path := shared_dir / "saved")
    refusals = []

    def save():
        try:
            rb.dumps(path, timeout=0)
        except RuntimeError as error:
            refusals.append(error)

    for place in at_each_point(lambda: rb.loads(path), save, only_ours=True):
        assert rb["id"].tolist() == [1, 2, 3], place
    assert "interrupted a load" in str(refusals[0])
    assert load(path)["id"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("method", ["dumps", "loads"])
@pytest.mark.slow
def test_ctrl_c_leaves_a_checkpoint_whole_and_unlocked(storage, shared_dir, method):
    storage.dumps(path := shared_dir / "saved")
    for place in at_each_point(lambda: getattr(storage, method)(path), only_ours=True):
        assert not locks_under(path), place
        storage.loads(path, timeout=0)
        assert storage[:]["id"].tolist() == [0], place
    assert os.listdir(path) == ["storage"]


def test_ctrl_c_while_opening_and_closing_leaks_no_hold(shared_dir):
    SharedStorage(4, name="run").close()
    for place in at_each_point(lambda: SharedStorage(4, name="run").close(), only_ours=True):
        assert not locks_under(shared_dir), place
    assert len(attach("run")) == 0


def run_out(rb):
    list(rb.batches(num_batches=2))


def leave_early(rb):
    with contextlib.closing(rb.batches()) as batches:
        next(batches), next(batches)


@pytest.mark.parametrize("consume", [run_out, leave_early])
def test_ctrl_c_ends_the_thread_of_batches(consume):
    rb = SharedReplayBuffer(4, batch_size=2, transform=lambda rows: rows)  # which needs the thread
    rb.extend({"id": [1, 2]})
    threads = set(threading.enumerate())  # those of earlier tests may yet end
    for place in at_each_point(lambda: consume(rb), only_ours=True):
        wait_for(lambda: threads.issuperset(threading.enumerate()), 10)
        assert len(next(rb.batches(timeout=10))) == 2, place


def test_handler_may_write_and_sample_at_any_point_of_either():
    rb = SharedReplayBuffer(10_000, sampler=SharedPrioritizedSampler(), batch_size=2)
    rows = batch([1, 2])

    def use():
        rb.extend(rows, timeout=0)
        ids_in(rb.sample())

    use()
    points = sum(1 for _ in at_each_point(use, use, only_ours=True))
    assert rb.write_count == 2 * (2 * points + 2)
