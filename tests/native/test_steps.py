"""A crash and a pause at each step of the protocol, while others read and write."""

import contextlib

import numpy as np
import pytest

from tests.processes import is_asleep_on_a_futex, wait_for
from tests.ring.rows import append, contents, edit, make_ring, read
from trl_shared.ring.errors import Conflict

BEFORE_COMMIT = ["locked", "staging", "staged", "planned", "describing", "proposed", "marked"]
IN_FLIGHT = ["committed", "copying", "copied"]
STEPS = [*BEFORE_COMMIT, *IN_FLIGHT, "finished"]

APPEND = "append(ring, [101, 102, 103])"  # to slots 6, 7 and 0
EDIT = "edit(ring, [1, 4], [2, 5], 7)"
OLD = [1, 2, 3, 4, 5, 6]
EDITED = [0, 7, 0, 0, 7, 0]


@pytest.fixture
def ring():
    ring = make_ring(8, name="ring")
    append(ring, OLD)
    return ring


def go_round(ring):
    """One row at a time, so that journals are reused and every slot is overwritten."""
    expected = contents(ring)[0]
    for row in range(200, 217):
        append(ring, [row], timeout=0)
        expected = [*expected, row][-8:]
        assert contents(ring)[0] == expected


@pytest.mark.parametrize("step", STEPS)
def test_killed_append_is_whole_or_absent(ring, stop_at, step):
    victim = stop_at(step, APPEND)
    append(ring, [50], timeout=0)
    victim.kill()
    committed = [] if step in BEFORE_COMMIT else [101, 102, 103]
    assert contents(ring)[0] == [*OLD, *committed, 50][-8:]
    assert ring.state().written == 7 + len(committed)
    go_round(ring)


@pytest.mark.parametrize("step", STEPS)
def test_append_that_is_sent_again_after_a_kill_goes_in_once(ring, stop_at, step):
    writer = ring.new_writer()
    victim = stop_at(step, f"append(ring, [101], receipt=({writer}, 1))")
    victim.kill()
    for _ in range(2):
        assert list(append(ring, [101], receipt=(writer, 1))) == [6]
    assert contents(ring)[0] == [*OLD, 101]


@pytest.mark.parametrize("step", STEPS)
def test_append_that_is_sent_again_during_a_pause_goes_in_once(ring, stop_at, step):
    writer = ring.new_writer()
    victim = stop_at(step, f"append(ring, [101], receipt=({writer}, 1))")
    with pytest.raises(TimeoutError) if step in IN_FLIGHT else contextlib.nullcontext():
        append(ring, [101], timeout=0, receipt=(writer, 1))
    victim.finish()
    assert contents(ring)[0] == [*OLD, 101]


@pytest.mark.parametrize("step", STEPS)
def test_killed_append_is_recovered_by_the_next_write(ring, stop_at, step):
    stop_at(step, APPEND).kill()
    assert contents(ring)[0] == (OLD if step in BEFORE_COMMIT else [*OLD[1:], 101, 102, 103])
    go_round(ring)


@pytest.mark.parametrize("step", STEPS)
def test_paused_append_blocks_nobody_and_goes_on(ring, stop_at, step):
    victim = stop_at(step, APPEND)
    for row in (50, 51, 52):
        append(ring, [row], timeout=0)
    if step in BEFORE_COMMIT:
        assert contents(ring)[0] == [*OLD, 50, 51, 52][-8:]
        expected = [50, 51, 52, 101, 102, 103]
    else:
        expected = [101, 102, 103, 50, 51, 52]
        assert contents(ring)[0] == [5, 6, *expected]
    victim.finish()
    assert contents(ring)[0] == [5, 6, *expected]
    go_round(ring)


@pytest.mark.parametrize("fate", ["kill", "finish"])
@pytest.mark.parametrize("step", STEPS)
def test_edit_is_whole_or_absent(ring, stop_at, step, fate):
    victim = stop_at(step, EDIT)
    append(ring, [50], timeout=0)
    edit(ring, [2], [3], 0, timeout=0)  # between its rows, but none of them
    seen = [0] * 6 if step in BEFORE_COMMIT else EDITED
    assert contents(ring) == ([*OLD, 50], [*seen, 0])
    getattr(victim, fate)()
    append(ring, [51], timeout=0)
    assert contents(ring) == ([*OLD, 50, 51], [*(seen if fate == "kill" else EDITED), 0, 0])
    go_round(ring)


@pytest.mark.parametrize("fate", ["kill", "finish"])
@pytest.mark.parametrize("step", [step for step in STEPS if step not in ("staging", "copying")])
def test_empty_is_whole_or_absent(ring, stop_at, step, fate):
    victim = stop_at(step, "ring.restart()")
    append(ring, [50], timeout=0)
    getattr(victim, fate)()
    if step in BEFORE_COMMIT:
        assert contents(ring)[0] == ([*OLD, 50] if fate == "kill" else [])
    else:
        assert contents(ring)[0] == [50]
    go_round(ring)


@pytest.mark.parametrize("step", IN_FLIGHT)
def test_paused_writer_is_named_once_the_ring_comes_round(ring, stop_at, step):
    victim = stop_at(step, APPEND)
    append(ring, range(50, 55), timeout=0)
    before = contents(ring), ring.state()
    with pytest.raises(TimeoutError, match=rf"process {victim.pid}\b"):
        append(ring, [60], timeout=0.1)
    with pytest.raises(TimeoutError, match=rf"process {victim.pid}\b"):
        edit(ring, [7], [102], 1, timeout=0)
    assert (contents(ring), ring.state()) == before


def test_wait_with_no_timeout_ends_too(ring, stop_at, monkeypatch):
    monkeypatch.setattr("trl_shared.runtime.deadline.DEFAULT_TIMEOUT", 0.05)
    victim = stop_at("copying", APPEND)
    with pytest.raises(TimeoutError, match=rf"process {victim.pid}\b"):
        append(ring, range(50, 58))


@pytest.mark.parametrize("fate", ["kill", "finish"])
def test_blocked_writer_sleeps_then_goes_on(ring, stop_at, processes, fate, monkeypatch):
    if fate == "finish":  # a writer that lives must wake it
        monkeypatch.setattr("trl_shared.runtime.deadline.POLL_INTERVAL", 600)
    victim = stop_at("copying", APPEND)
    blocked = processes.start(append, ring, range(50, 56), 60)
    wait_for(lambda: not blocked.process.is_alive() or is_asleep_on_a_futex(blocked.pid))
    assert blocked.process.is_alive()
    getattr(victim, fate)()
    wait_for(lambda: not blocked.process.is_alive(), seconds=5)
    blocked.result()
    assert contents(ring)[0] == [102, 103, *range(50, 56)]


def test_append_waits_only_for_the_slots_of_an_edit_that_wraps_round(ring, stop_at):
    append(ring, range(7, 12))
    stop_at("committed", "edit(ring, [7, 10], [8, 11], 1)")  # slots 7 and 2
    ring.restart()
    append(ring, [50, 51], timeout=0)
    with pytest.raises(TimeoutError):
        append(ring, [52], timeout=0)


def test_blocked_writer_does_not_stage_a_large_batch(stop_at):
    make_ring(8, words=10_000, name="ring")
    stop_at("committed", APPEND)
    with pytest.raises(AssertionError, match="TimeoutError"):
        stop_at("staging", "append(ring, range(1, 9), timeout=0.1)")


def test_empty_does_not_let_a_writer_past_a_paused_one(ring, stop_at):
    victim = stop_at("committed", "append(ring, [101])")
    ring.restart()
    append(ring, range(50, 56), timeout=0)
    with pytest.raises(TimeoutError):
        append(ring, [56], timeout=0)
    victim.finish()
    append(ring, [56], timeout=0)
    assert contents(ring)[0] == list(range(50, 57))


@pytest.mark.parametrize("fate", ["kill", "finish"])
@pytest.mark.parametrize("step", ["recovering", "copying", "copied"])
def test_process_that_finishes_for_a_dead_one_may_stop_too(ring, stop_at, step, fate):
    stop_at("committed", APPEND).kill()
    helper = stop_at(step, "append(ring, [50])")
    assert contents(ring)[0] == [*OLD[1:], 101, 102, 103]
    with pytest.raises(TimeoutError, match=rf"process {helper.pid}\b"):
        append(ring, range(60, 68), timeout=0)
    getattr(helper, fate)()
    assert contents(ring)[0] == [*OLD, 101, 102, 103, *[50] * (fate == "finish")][-8:]
    go_round(ring)


READ = "[column.tolist() for column in read(ring, [0])]"  # stops after the first column


def test_reader_that_is_lapped_returns_the_new_row(ring, stop_at):
    reader = stop_at("reading", READ)
    append(ring, [7, 8, 9], timeout=0)
    assert reader.finish() == "[[8], [9], [0]]"


def test_reader_never_mixes_two_edits(ring, stop_at):
    reader = stop_at("reading", READ)
    editor = stop_at("copying", "edit(ring, [0], [1], 7)")  # has written one of two columns
    assert reader.finish() == "[[0], [1], [7]]"
    editor.finish()


def test_reader_notices_that_its_journal_was_reused(ring, stop_at):
    writer = stop_at("committed", APPEND)
    reader = stop_at("reading", READ)
    writer.finish()
    append(ring, [50, 51, 52], timeout=0)
    assert reader.finish() == "[[8], [103], [0]]"


def test_descriptor_that_the_word_names_is_not_rewritten(ring, stop_at):
    before = ring.state()
    stop_at("describing", APPEND)  # in the journal of the last write
    assert ring.state() == before


def test_conditional_edit_sees_an_edit_by_a_dead_process(ring, stop_at):
    since = ring.state().operation
    stop_at("committed", EDIT).kill()
    with pytest.raises(Conflict):
        edit(ring, [4], [5], 9, since)
    assert np.array_equal(read(ring, range(6))[2], EDITED)
