import os
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.interrupts import at_each_point
from tests.ring.rows import append, contents, edit, make_ring, read
from tests.ring.values import values_in, write_values
from trl_shared.ring import schema
from trl_shared.ring.errors import DeadSlot, ShutDown
from trl_shared.ring.local.clone import clone
from trl_shared.ring.local.ring import LocalRing
from trl_shared.ring.packed import pack, rows_at, unpack
from trl_shared.ring.schema import TEXT, Column, Schema, Settings
from trl_shared.shm import reserve


def streams(ring):
    slots, ids = np.arange(ring.size()), np.empty(ring.size(), np.int64)
    ring.read(slots.ctypes.data, len(slots), [0, 0, 0], streams=ids.ctypes.data)
    return ids.tolist()


@given(
    capacity=st.integers(1, 9),
    words=st.sampled_from([0, 1, 3, 700]),
    piece_bytes=st.sampled_from([50, schema.PIECE_BYTES]),
    steps=st.lists(st.integers(0, 25) | st.just("empty") | st.sets(st.integers(0, 8)), max_size=12),
)
def test_ring_is_a_bounded_list(capacity, words, piece_bytes, steps):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schema, "PIECE_BYTES", piece_bytes)
        ring, ids, versions, written, cursor = make_ring(capacity, words), [], {}, 0, 0
        for number, step in enumerate(steps, 1):
            if step == "empty":
                ring.restart()
                ids, cursor = [], 0
            elif isinstance(step, int):
                new = range(written + 1, written + step + 1)
                assert append(ring, new).tolist() == [(cursor + i) % capacity for i in range(step)]
                ids, written, cursor = [*ids, *new][-capacity:], written + step, cursor + step
            else:
                ages = sorted(age for age in step if age < len(ids))
                chosen = [ids[age] for age in ages]
                assert edit(ring, [ring.state().floor + age for age in ages], chosen, number) == 0
                versions |= dict.fromkeys(chosen, number)
            assert contents(ring) == (ids, [versions.get(row, 0) for row in ids])
            assert ring.state().written == written

        copy = clone(ring)
        assert contents(copy) == contents(ring)
        assert copy.state()[1:4] == ring.state()[1:4]
        assert streams(copy) == streams(ring)


def test_every_state_between_pieces_is_a_whole_ring(monkeypatch):
    monkeypatch.setattr(schema, "PIECE_BYTES", 160)
    ring = make_ring(5)
    commit, seen = ring.commit, []

    def commit_and_look(*arguments):
        ticket = commit(*arguments)
        seen.append(contents(ring)[0])
        return ticket

    monkeypatch.setattr(ring, "commit", commit_and_look)
    append(ring, range(1, 8))
    assert seen == [[1, 2], [1, 2, 3, 4], [2, 3, 4, 5, 6], [3, 4, 5, 6, 7]]


def test_pieces_of_an_edit_go_by_the_columns_that_it_writes(monkeypatch):
    monkeypatch.setattr(schema, "PIECE_BYTES", 800)
    ring, tickets = make_ring(100), np.arange(100)
    append(ring, tickets + 1)
    before = ring.state().operation
    ring.edit([0, 0, tickets.ctypes.data], 100, tickets.ctypes.data)
    assert ring.state().operation == before + 1


def test_edit_skips_rows_that_were_overwritten():
    ring = make_ring(3)
    append(ring, [1, 2, 3, 4])
    assert edit(ring, [0, 2], [1, 3], 9) == 1
    assert contents(ring) == ([2, 3, 4], [0, 9, 0])


@pytest.mark.parametrize("slot", [-1, 2, 4, 2**62])
def test_dead_slot_is_refused(slot):
    ring = make_ring(4)
    append(ring, [1, 2])
    with pytest.raises(DeadSlot):
        read(ring, [0, slot])


def test_shutdown_refuses_every_write():
    ring = make_ring(4)
    append(ring, [1])
    ring.shutdown()
    ring.shutdown()
    for write in (lambda: append(ring, [2]), lambda: edit(ring, [0], [1], 1), ring.restart):
        with pytest.raises(ShutDown):
            write()
    assert contents(ring) == ([1], [0])


def test_no_stream_id_is_used_twice(processes):
    ring = make_ring(8)
    append(ring, [1])
    processes.call(append, ring, [2])
    processes.call(append, ring, [3])
    append(pickle.loads(pickle.dumps(ring)), [4])
    append(ring, [5])
    copy = clone(ring)
    append(copy, [6])
    first, *others, again, in_copy = streams(copy)
    assert first == again
    assert len({first, *others, in_copy}) == 5


@given(sizes=st.lists(st.integers(0, 200), max_size=5))
def test_packed_bytes_round_trip(sizes):
    given, taken = ([np.full(size, fill, np.uint8) for size in sizes] for fill in (7, 0))
    data = pack([piece.ctypes.data for piece in given], sizes)
    assert (data.size % 64, data.sum()) == (0, 7 * sum(sizes))
    places = unpack(data, [piece.ctypes.data for piece in taken], sizes)
    for piece, place, size in zip(taken, places, sizes, strict=True):
        assert piece.tolist() == rows_at(place, 1, size)[0].tolist() == [7] * size
    with pytest.raises(ValueError, match="bytes"):
        unpack(data, [0] * (len(sizes) + 1), [*sizes, 2**64 - 2])


def test_racing_first_writers_agree_on_one_schema(processes, shared_dir):
    ring = LocalRing.open(Settings(50_000))

    def define(words):
        columns = (Column("int64", 8, (words,)),)
        return ring.define(Schema.fitted(ring.settings, (), columns, None))

    children = [processes.start(define, 30 + number % 2) for number in range(6)]
    assert {child.result() for child in children} == {ring.schema}
    assert len(list(shared_dir.glob("*/columns-*"))) == 1


def test_close_at_any_point_gives_the_closed_error_and_leaves_no_file(shared_dir, monkeypatch):
    """Another thread can close the handle wherever a signal handler can."""
    rings = [LocalRing.open(Settings(4, heap_size=1024))]
    monkeypatch.setattr(reserve, "memory_limits", lambda _: ())  # which has most of the points
    schema = Schema.fitted(rings[0].settings, (), (Column(TEXT, 0, (), TEXT),), None)

    def use():
        try:
            rings[0].define(schema)
            write_values(rings[0], [b"value"])
            values_in(rings[0])
        except ValueError as error:
            if "is closed" not in str(error):
                raise

    for place in at_each_point(use, lambda: rings[0].close(), only_ours=True):
        assert not os.listdir(shared_dir), place
        rings[0] = LocalRing.open(rings[0].settings)
