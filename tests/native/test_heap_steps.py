"""A writer of values in the heap stops, while others free the chunks that it wrote to."""

import pytest

from tests.ring.values import make_heap_ring, values_in, write_values

STEPS = ["locked", "staged", "planned", "proposed", "marked"]


@pytest.mark.parametrize("size", [4, 1000], ids=["ring fills", "heap fills"])
@pytest.mark.parametrize("step", STEPS)
def test_paused_writer_points_to_no_freed_chunk(stop_at, step, size):
    ring = make_heap_ring(size)
    victim = stop_at(step, "values.write_values(ring, [b'late' * 20])")
    for number in range(100):
        write_values(ring, [b"%40d" % number])
    victim.finish()
    found = values_in(ring)
    assert found[-1] == b"late" * 20
    assert found[:-1] == [b"%40d" % number for number in range(101 - len(found), 100)]


def test_writer_that_commits_old_bytes_late_costs_few_rows(stop_at):
    ring = make_heap_ring(1000)
    victim = stop_at("staged", "values.write_values(ring, [b'late'])")
    for number in range(200):
        write_values(ring, [b"%10d" % number])
        if number == 90:
            victim.finish()
        assert ring.size() > min(number, 90)


def test_blocked_writer_uses_none_of_the_heap(stop_at):
    ring = make_heap_ring(1)
    stop_at("copying", "values.write_values(ring, [b'paused'])")
    for _ in range(3):
        with pytest.raises(TimeoutError):
            write_values(ring, [b"blocked"], 0)
    assert ring.heap_use() == (6, 1024)


def test_reader_whose_chunk_is_freed_reads_the_new_row(stop_at):
    write_values(ring := make_heap_ring(1), [b"old" * 20])
    reader = stop_at("reading", "values.values_in(ring)")
    write_values(ring, [b"new" * 20])
    assert reader.finish() == str([b"new" * 20])


def test_writer_that_passed_the_barrier_plans_anew_after_a_compaction(stop_at):
    ring = make_heap_ring(4)
    victim = stop_at("marked", "values.write_values(ring, [b'late' * 20])")
    # This fills the heap with no commit, which would make the victim plan anew anyway.
    stop_at("staged", "values.write_values(ring, [bytes(1000)])").kill()
    ring.heap.trim(ring)
    victim.finish()
    assert values_in(ring) == [b"late" * 20]


def test_reader_ignores_a_freed_chunk_that_a_paused_writer_made_again(stop_at):
    write_values(ring := make_heap_ring(1), [b"old"])
    reader = stop_at(None, "values.values_in(ring)", setup="stop_before('open')")
    writer = stop_at(
        None, "values.write_values(ring, [b'late'])", setup="stop_before('open', 'os.remove')"
    )
    for _ in range(3):
        write_values(ring, [b"new" * 20])
    writer.advance()  # the chunk is back, with a hole where the old value was
    assert reader.finish() == str([b"new" * 20])
