"""The interrupts reach the faults that real signals do, and no others."""

import sys
import threading

import pytest

from tests.interrupts import at_each_point


def leaves_held(use):
    lock, held = threading.Lock(), []
    for place in at_each_point(lambda: use(lock)):
        if lock.locked():
            held.append(place)
            lock.release()
    return bool(held)


@pytest.mark.xfail(
    sys.version_info >= (3, 12), reason="what a tracer raises at a loop's jump gets past `with`"
)
def test_a_plain_lock_is_safe_and_a_condition_is_not():
    def hold(guard):
        with guard:
            return [abs(number) for number in range(3)]

    assert not leaves_held(hold)
    assert leaves_held(lambda lock: hold(threading.Condition(lock)))


def test_handler_runs_once_in_each_call_and_in_loops():
    def count():
        for _ in (1, 2, 3):
            pass

    runs = []
    places = list(at_each_point(count, lambda: runs.append(1)))
    assert len(runs) == len(places)
    assert {place.split()[0] for place in places} == {"call", "loop"}
