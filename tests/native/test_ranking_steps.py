"""A crash and a pause at the steps of a replacement. A row's rank is its serial number."""

import threading
import time

import numpy as np
import pytest

from tests.native.test_steps import BEFORE_COMMIT
from tests.processes import DEADLINE, is_asleep_on_a_futex, wait_for
from tests.ring.draws import (
    by_priority,
    make_ranked_ring,
    seen_priorities,
    stored_priorities,
    stored_rows,
    update,
    write,
)
from trl_shared._native import core

REPLACE = "draws.write(ring, [5, 6], given=[5, 6])"  # in slots 0 and 1


@pytest.fixture
def ring():
    ring = make_ranked_ring(3, "ring")
    write(ring, [2, 3, 4], given=[2, 3, 4])
    return ring


def replacements(ring):
    return (np.array(stored_rows(ring)[1]) // core.REPLACEMENT).tolist()


@pytest.mark.parametrize("step", ["marked", "committed", "copying"])
def test_killed_replacement_is_whole_or_absent(ring, stop_at, step):
    index = by_priority(ring)
    assert seen_priorities(index) == {2: 1, 3: 1.5, 4: 2}
    victim = stop_at(step, REPLACE)
    serials = [2, 3, 4] if step in BEFORE_COMMIT else [5, 6, 4]
    assert stored_rows(ring)[0] == stored_priorities(ring) == serials
    assert seen_priorities(index) == {serial: serial / min(serials) for serial in serials}
    victim.kill()
    write(ring, [7, 8, 9], given=[7, 8, 9], timeout=0)
    assert sorted(stored_rows(ring)[0]) == [7, 8, 9]
    assert stored_priorities(ring) == stored_rows(ring)[0]
    assert replacements(ring) == ([1, 1, 1] if step in BEFORE_COMMIT else [2, 2, 1])


def test_replacement_that_is_overtaken_chooses_again(ring, stop_at):
    victim = stop_at("marked", REPLACE)
    write(ring, [9], timeout=0)
    victim.finish()
    assert stored_rows(ring)[0] == [9, 5, 6]


def test_successor_of_a_row_that_is_still_in_a_journal_has_a_new_generation(ring, stop_at):
    victim = stop_at("committed", REPLACE)
    write(ring, [9], timeout=0)  # through another journal, which this handle then keeps to
    victim.kill()
    generation = stored_rows(ring)[1][0]
    write(ring, [8], given=[8], timeout=0)
    update(ring, [0], 1, [generation])
    assert (stored_priorities(ring)[0], replacements(ring)) == (8, [2, 1, 1])


@pytest.mark.parametrize("given", [None, [2.0]])
def test_update_that_is_overtaken_leaves_the_new_row_alone(stop_at, given):
    write(ring := make_ranked_ring(1, "ring"), [1])
    victim = stop_at("updating", "draws.update(ring, [0], 9, [0])")
    write(ring, [2], given=given)
    victim.finish()
    assert stored_priorities(ring) == (given or [1])
    assert ring.count(core.STALE_UPDATES) == 1


def test_row_replaced_after_its_draw_does_not_keep_the_weight(ring, stop_at):
    victim = stop_at("drawn", "draws.seen_priorities(draws.by_priority(ring))")
    write(ring, [5, 6, 7], given=[4, 2, 1])
    assert eval(victim.finish()) == {5: 4, 6: 2, 7: 1}


@pytest.mark.parametrize("step", ["marked", "committed"])
def test_replacement_that_is_sent_again_after_a_kill_goes_in_once(ring, stop_at, step):
    receipt = ring.new_writer(), 1
    stop_at(step, f"draws.write(ring, [9], receipt={receipt})").kill()
    for _ in range(2):
        write(ring, [9], receipt=receipt)
    assert (stored_rows(ring)[0], ring.state().written) == ([9, 3, 4], 4)


def test_thread_that_waits_for_a_paused_writer_holds_up_no_other(ring, stop_at):
    victim = stop_at("committed", REPLACE)
    waiter = threading.Thread(target=write, args=(ring, [7, 8]), kwargs={"timeout": 4})
    waiter.start()
    wait_for(lambda: is_asleep_on_a_futex(waiter.native_id))
    start = time.monotonic()
    with pytest.raises(TimeoutError, match=rf"process {victim.pid}\b"):
        write(ring, [9, 10], timeout=0)
    assert time.monotonic() - start < 2
    victim.finish()
    waiter.join(DEADLINE)
    assert stored_rows(ring)[0] == [8, 6, 7]
