"""G8: a wait sleeps, is woken, ends on time and answers Ctrl-C."""

import os
import signal
from functools import partial

import pytest

from tests.processes import is_asleep_on_a_futex, wait_for
from tests.ring.rows import append, make_ring
from trl_shared.ring.waiting import wait_for_rows, waits_of
from trl_shared.runtime.deadline import Deadline


def wait_for_a_row(ring, timeout=None):
    return wait_for_rows(ring, 1, ring.size, Deadline(timeout))


def test_wait_ends_on_time():
    assert not wait_for_a_row(make_ring(4), 0.05)


def test_waiter_is_woken_rather_than_left_to_look_again(processes, monkeypatch):
    monkeypatch.setattr("trl_shared.runtime.deadline.POLL_INTERVAL", 600)
    ring = make_ring(4)
    child = processes.start(wait_for_a_row, ring)
    wait_for(lambda: is_asleep_on_a_futex(child.pid))
    append(ring, [1])
    wait_for(lambda: not child.process.is_alive(), seconds=5)
    assert child.result()


def test_waiter_answers_ctrl_c(processes, monkeypatch):
    monkeypatch.setattr("trl_shared.runtime.deadline.POLL_INTERVAL", 600)

    def wait():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        wait_for_a_row(make_ring(4))

    child = processes.start(wait)
    wait_for(lambda: is_asleep_on_a_futex(child.pid))
    os.kill(child.pid, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        child.result()


def test_killed_waiters_leave_no_growing_trace(processes):
    ring = make_ring(4)
    for _ in range(3):
        waiter = processes.start(wait_for_a_row, ring)
        wait_for(partial(waits_of, ring.segment.path, waiter.pid))
        waiter.kill()
    assert len(list(ring.segment.path.glob("waiting-*"))) == 1
