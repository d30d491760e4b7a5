"""Containers that share /dev/shm but not their process ids: each writer here has the id 2."""

import pytest

from tests.processes import can_unshare, innermost, is_asleep_on_a_futex, output_of, wait_for
from tests.ring.rows import append, contents, make_ring

OPTIONS = ("--pid", "--fork", "--kill-child")
pytestmark = pytest.mark.skipif(not can_unshare(*OPTIONS), reason="cannot make a PID namespace")

# The first process of a namespace cannot stop itself, so a shell takes that place.
CONTAINER = ("unshare", *OPTIONS, "sh", "-c", '"$@"; exit $?', "sh")
WRITER = """
    import os, sys
    from tests.ring.rows import *
    assert os.getpid() == 2
    try:
        append(reopen("ring"), range(50, 54), float(sys.argv[1]))
    except TimeoutError as error:
        print(error)
"""


def test_colliding_ids_neither_free_a_live_writer_nor_hide_a_dead_one(stop_at, processes):
    ring = make_ring(4, name="ring")
    paused = stop_at("copying", "append(ring, [1, 2, 3])", wrapper=CONTAINER)
    assert "process 2 " in output_of(processes.program(WRITER, 0.1, wrapper=CONTAINER))

    waiter = processes.program(WRITER, 60, wrapper=CONTAINER)
    wait_for(lambda: is_asleep_on_a_futex(innermost(waiter.pid)))
    waiter.kill()
    waiter.communicate(timeout=60)
    with pytest.raises(TimeoutError):
        append(ring, range(60, 64), timeout=0.1)
    assert contents(ring)[0] == [1, 2, 3]

    paused.kill()
    assert output_of(processes.program(WRITER, 0, wrapper=CONTAINER)) == ""
    assert contents(ring)[0] == [50, 51, 52, 53]


# A timer kills each contender, so that it dies at any instruction, however busy the machine is.
CONTENDERS = """
    import ctypes, os, signal
    from tests.ring.rows import *
    from trl_shared._native import core
    CLONE_NEWPID = 0x20000000
    ring = reopen("ring")
    ring.require_schema()
    settle = ring.native.settle

    def status_of(work):
        if (pid := os.fork()) == 0:
            work()
            os._exit(0)
        return os.waitpid(pid, 0)[1]

    def contend():
        assert os.getpid() == 2
        assert settle()[0] == core.BLOCKED
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        while settle()[0] == core.BLOCKED:
            pass

    def be_the_first_process():
        assert status_of(contend) == signal.SIGALRM

    def make_a_namespace():
        assert ctypes.CDLL(None).unshare(CLONE_NEWPID) == 0
        assert status_of(be_the_first_process) == 0

    for _ in range(200):
        assert status_of(make_a_namespace) == 0
"""


def test_killing_contenders_with_its_id_never_frees_a_live_writer(stop_at, processes):
    ring = make_ring(4, name="ring")
    paused = stop_at("copying", "append(ring, [1, 2, 3])", wrapper=CONTAINER)
    output_of(processes.program(CONTENDERS))
    with pytest.raises(TimeoutError, match="process 2 "):
        append(ring, [4, 5], timeout=0)
    paused.finish()
