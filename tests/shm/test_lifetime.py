"""G7: memory is freed when the last user ends, and never before."""

import os
import pickle
import signal
import threading

import pytest

import trl_shared
from tests.processes import output_of, shared_integers, wait_for
from tests.ring.rows import append, contents, make_ring, reopen
from trl_shared._native import core
from trl_shared.ring.local.ring import LocalRing
from trl_shared.ring.schema import Column, Schema, Settings
from trl_shared.shm import segment

OWNER = """
    import pickle, sys
    from tests.ring.rows import *
    ring = make_ring(8)
    append(ring, [1])
    print(pickle.dumps(ring).hex(), flush=True)
    ring.close()
    sys.stdin.read()
"""


def test_closing_or_dropping_the_last_handle_frees_it(shared_dir):
    closed, dropped = make_ring(8), make_ring(8)
    closed.close()
    assert len(os.listdir(shared_dir)) == 1
    del dropped
    assert not os.listdir(shared_dir)


def test_handle_that_is_collected_as_python_ends_frees_it(processes, shared_dir):
    source = """
        import atexit, gc
        from tests.ring.rows import make_ring
        gc.disable()
        atexit.register(gc.collect)  # after the last finalizers, and before our own hook
        (cycle := [make_ring(8)]).append(cycle)
        del cycle
    """
    output_of(processes.program(source))
    assert not os.listdir(shared_dir)


def test_forked_child_keeps_it_alive_and_frees_it(processes, shared_dir):
    ring, go = make_ring(8), shared_integers(1)

    def outlive():
        wait_for(lambda: go[0])
        append(ring, [1, 2])  # makes a journal, so the folder must be there
        return contents(ring)[0]

    child = processes.start(outlive)
    ring.close()
    go[0] = 1
    assert child.result() == [1, 2]
    assert not os.listdir(shared_dir)


def test_threads_of_a_child_hold_it_until_they_end(processes, shared_dir):
    rows = shared_integers(1)

    def write_late(ring):
        threading.main_thread().join(60)
        rows[0] = len(append(ring, [1, 2]))

    processes.call(lambda: threading.Thread(target=write_late, args=[make_ring(8)]).start())
    assert (rows[0], os.listdir(shared_dir)) == (2, [])


def test_columns_of_a_killed_first_writer_go_before_others_are_reserved():
    ring = LocalRing.open(Settings(1 << 40))
    (ring.segment.path / f"columns-{'0' * 32}").mkdir()
    with pytest.raises(OSError, match="needs"):
        ring.define(Schema.fitted(ring.settings, (), (Column("int64", 8, ()),), None))
    assert not list(ring.segment.path.glob("columns-*"))


def test_network_file_system_is_refused(shared_dir, monkeypatch):
    here = core.file_system(bytes(shared_dir))
    monkeypatch.setitem(segment._NETWORK_FILE_SYSTEMS, here, "NFS")
    with pytest.raises(OSError, match="cannot be on NFS"):
        make_ring(8)
    assert not os.listdir(shared_dir)


def test_child_that_ends_leaves_it_to_its_parent(processes):
    ring = make_ring(8)
    processes.call(ring.close)
    append(ring, [1])
    assert ring.segment.path.exists()


def test_pickle_keeps_it_alive_until_its_maker_ends(processes, shared_dir):
    owner = processes.program(OWNER)
    pickled = bytes.fromhex(owner.stdout.readline())
    assert contents(pickle.loads(pickled))[0] == [1]
    output_of(owner)
    assert not os.listdir(shared_dir)
    with pytest.raises(FileNotFoundError, match="gone"):
        pickle.loads(pickled)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_next_buffer_frees_what_killed_processes_left(processes, shared_dir, how):
    (shared_dir / "someone else's").mkdir()
    paused, killed = processes.program(OWNER), processes.program(OWNER)
    alive = bytes.fromhex(paused.stdout.readline())
    killed.stdout.readline()
    paused.send_signal(signal.SIGSTOP)
    killed.send_signal(how)
    killed.wait(60)
    assert len(os.listdir(shared_dir)) == 3
    make_ring(8).close()
    assert len(os.listdir(shared_dir)) == 2
    assert contents(pickle.loads(alive))[0] == [1]


def test_daemon_child_does_not_keep_it_past_the_parents_exit(processes, shared_dir):
    program = """
        import multiprocessing, time
        from tests.ring.rows import *
        ring = make_ring(8)
        context = multiprocessing.get_context("fork")
        context.Process(target=time.sleep, args=(60,), daemon=True).start()
    """
    output_of(processes.program(program))
    assert not os.listdir(shared_dir)


def test_name_keeps_it_until_unlink(shared_dir):
    append(make_ring(8, name="run"), [1])
    make_ring(8).close()
    assert contents(reopen("run"))[0] == [1]
    trl_shared.unlink("run")
    assert not os.listdir(shared_dir)
    for call in (reopen, trl_shared.unlink):
        with pytest.raises(FileNotFoundError, match="no buffer is named 'run'"):
            call("run")


def test_unlinked_buffer_serves_its_users_and_its_name_is_free(shared_dir):
    old = make_ring(8, name="run")
    pickled = pickle.dumps(old)
    trl_shared.unlink("run")
    new = make_ring(4, name="run")
    append(old, [1])
    assert (pickle.loads(pickled).size(), new.size()) == (1, 0)
    old.close()
    assert not old.segment.path.exists()


def test_racing_creators_get_one_buffer(processes, shared_dir):
    go = shared_integers(1)

    def join(row):
        wait_for(lambda: go[0])
        append(make_ring(16, name="run"), [row])

    children = [processes.start(join, row) for row in range(1, 9)]
    go[0] = 1
    for child in children:
        child.result()
    assert sorted(contents(reopen("run"))[0]) == list(range(1, 9))
    assert len(os.listdir(shared_dir)) == 2


def test_other_settings_are_refused():
    make_ring(8, name="run")
    with pytest.raises(ValueError, match="max_size=8, not 9"):
        LocalRing.open(Settings(9), "run")
    with pytest.raises(ValueError, match="ndim=1, not 2"):
        LocalRing.open(Settings(8, 2), "run")


@pytest.mark.parametrize("name", ["run 1", "é", "-rf", "a.b", "..a", "%s%n", "*", "x" * 200])
def test_names_stay_text(shared_dir, name):
    append(make_ring(8, name=name), [1])
    assert reopen(name).segment.name == name
    trl_shared.unlink(name)
    assert not os.listdir(shared_dir)


@pytest.mark.parametrize(
    "name", ["", ".", "..", "../x", "/x", "a\0", "a\n", "\udcff", "é" * 101, 7]
)
def test_bad_name_makes_nothing(shared_dir, name):
    for call in (lambda: make_ring(8, name=name), lambda: trl_shared.unlink(name)):
        with pytest.raises((TypeError, ValueError), match="name"):
            call()
    assert not os.listdir(shared_dir)
