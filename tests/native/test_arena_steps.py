"""A process stops at a step of using the arena, while others go on and use its bytes again."""

import pytest

from tests.ring.values import (
    FRAME,
    edit_value,
    frames_in,
    make_frame_ring,
    make_text_ring,
    values_in,
    write_frames,
    write_values,
)
from trl_shared import SharedReplayBuffer, attach

BEFORE_COMMIT = ["locked", "staged", "extending", "planned", "proposed", "marked"]
AFTER_COMMIT = ["committed", "copying values", "copied"]


def large(number):
    return b"%3000d" % number


@pytest.mark.parametrize("step", BEFORE_COMMIT)
def test_paused_writer_shares_no_frame_that_has_gone(stop_at, step):
    write_frames(ring := make_frame_ring(4), [1])
    victim = stop_at(step, "values.write_frames(ring, [1, 200])")
    for number in range(2, 30):
        write_frames(ring, [number])
    victim.finish()
    assert frames_in(ring) == [28, 29, 1, 200]


@pytest.mark.parametrize("step", BEFORE_COMMIT + AFTER_COMMIT)
def test_killed_writers_values_are_whole_or_absent(stop_at, step):
    write_values(ring := make_text_ring(4), [large(0)])
    stop_at(step, "values.write_values(ring, [b'a' * 9000, b'b'])").kill()
    assert values_in(ring) == [large(0), *[b"a" * 9000, b"b"] * (step in AFTER_COMMIT)]
    for number in range(1, 30):
        write_values(ring, [large(number)], 0)
        assert values_in(ring)[-1] == large(number)
    assert ring.memory().room < 32_000


def test_bytes_that_are_not_yet_written_are_not_shared(stop_at):
    ring = make_frame_ring(4)
    victim = stop_at("committed", "values.write_frames(ring, [7])")
    write_frames(ring, [0])  # which is what the arena holds there so far
    assert frames_in(ring) == [7, 0]
    victim.finish()
    assert frames_in(ring) == [7, 0]


def test_processes_share_each_others_frames(stop_at):
    ring = make_frame_ring(40)
    stop_at("finished", "values.write_frames(ring, [1, 2])").finish()
    write_frames(ring, [2, 3, 1])
    assert (frames_in(ring), ring.memory().values) == ([1, 2, 2, 3, 1], 3 * FRAME)


def test_writer_waits_for_a_paused_copy_to_its_bytes(stop_at):
    ring = make_text_ring(100, heap_size=8000)
    victim = stop_at("committed", "values.write_values(ring, [b'late' * 1000])")

    def fill():
        for number in range(10):
            write_values(ring, [large(number)], 0)

    with pytest.raises(TimeoutError, match=f"process {victim.pid} "):
        fill()
    before = values_in(ring)
    victim.finish()
    assert values_in(ring) == before
    fill()


def test_paused_writer_that_holds_up_a_sweep_does_not_lift_the_bound(stop_at):
    write_values(ring := make_text_ring(1000, heap_size=30_000), [large(0)])
    victim = stop_at("committed", "values.write_values(ring, [b'late'])")
    edit_value(ring, 0, large(0))

    def fill():
        for number in range(100):
            write_values(ring, [large(number)], 0)

    with pytest.raises(TimeoutError, match=f"process {victim.pid} "):
        fill()
    assert ring.memory().values < 70_000
    victim.finish()
    fill()
    assert ring.memory().values <= 30_000


def test_seal_is_stale_on_the_disk_before_the_table_changes(stop_at):
    write_values(ring := make_text_ring(4), [large(0)])
    ring.native.seal(ring.state().operation + 1)
    stop_at("unsealing", "values.write_values(ring, [bytes(9000)])").kill()
    assert 0 < ring.native.seal(0) <= ring.state().operation


def test_blocked_writer_uses_none_of_the_arena(stop_at):
    ring = make_text_ring(1, heap_size=1024)
    stop_at("copying values", "values.write_values(ring, [b'paused'])")
    for _ in range(3):
        with pytest.raises(TimeoutError):
            write_values(ring, [b"blocked"], 0)
    assert ring.memory().values == 6


def test_reader_whose_bytes_are_used_again_reads_the_new_row(stop_at):
    write_values(ring := make_text_ring(1), [large(0)])
    reader = stop_at("reading values", "int(values.values_in(ring)[0])")
    for number in range(1, 10):
        write_values(ring, [large(number)])
    assert reader.finish() == "9"


@pytest.mark.parametrize("step", ["reading values", "staged", "committed", "copying values"])
@pytest.mark.parametrize("is_killed", [False, True], ids=["paused", "killed"])
def test_sweep_that_stops_loses_no_edit(stop_at, step, is_killed):
    ring, expected = make_text_ring(8, heap_size=1 << 20), [large(n) for n in range(8)]
    write_values(ring, expected)
    for _ in range(20):
        edit_value(ring, 7, expected[7])
    setup = "from trl_shared.ring.local.trimming import trim"
    victim = stop_at(step, "trim(ring, 1 << 20, coming=1 << 20)", setup=setup)
    assert values_in(ring) == expected
    if is_killed:
        victim.kill()
    if is_killed or step not in AFTER_COMMIT:
        expected[0] = b"edited"
        edit_value(ring, 0, expected[0])
    if not is_killed:
        victim.finish()
    for _ in range(400):
        edit_value(ring, 7, expected[7])
    assert values_in(ring) == expected
    assert ring.memory().values <= 1 << 20


@pytest.mark.filterwarnings("ignore:adding ")
def test_operation_of_a_process_that_lacks_the_arena_keeps_its_state():
    (rb := SharedReplayBuffer(4, name="ring")).add({"id": 0})
    (unaware := attach("ring"))[:]
    rb.add({"id": 1, "note": "text"})
    unaware.shutdown()
    assert rb["note"] == [None, "text"]
