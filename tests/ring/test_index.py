"""Indexes against plain lists: whatever happens to the ring, they draw what the lists allow."""

import itertools
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ring.draws import (
    BY_FLAG,
    BY_ID,
    LINEAR,
    by_priority,
    draw,
    make_ring,
    seen_priorities,
    stored_priorities,
    update,
    write,
)
from trl_shared._native import core
from trl_shared.ring import schema
from trl_shared.ring.errors import DeadSlot
from trl_shared.ring.limits import Limit
from trl_shared.ring.local.clone import clone
from trl_shared.ring.local.index import LocalIndex
from trl_shared.ring.sampler_index import SamplerParams
from trl_shared.ring.streams import Streams

VALUES = st.sampled_from([0.0, 0.5, 1.0, 2.0, 4.0])


@given(
    capacity=st.integers(1, 20),
    piece_bytes=st.sampled_from([30, schema.PIECE_BYTES]),
    steps=st.lists(
        st.tuples(st.just("write"), st.integers(1, 25))
        | st.tuples(st.just("send"), st.lists(VALUES, min_size=1, max_size=8))
        | st.tuples(st.just("update"), st.lists(st.tuples(st.integers(0, 60), VALUES), max_size=80))
        | st.tuples(st.sampled_from(["empty", "draw", "draw"]), st.none()),
        max_size=15,
    ),
)
def test_priorities_are_a_dict_of_tickets(capacity, piece_bytes, steps):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schema, "PIECE_BYTES", piece_bytes)
        ring = make_ring(capacity)
        index, expected, largest, stale = by_priority(ring), {}, 1.0, 0
        for kind, argument in [*steps, ("draw", None)]:
            cursor = ring.state().cursor
            if kind in ("write", "send"):
                values = [largest] * argument if kind == "write" else argument[:capacity]
                tickets = range(cursor, cursor + len(values))
                write(ring, np.array(tickets) + 1, given=values if kind == "send" else None)
                expected = dict([*expected.items(), *zip(tickets, values, strict=True)][-capacity:])
                largest = max(largest, *values)
            elif kind == "update" and argument:
                tickets, values = map(np.array, zip(*argument, strict=True))
                update(ring, tickets % capacity, values, (tickets // capacity).tolist())
                stale += sum(ticket not in expected for ticket in tickets)
                largest = max([largest, *(value for t, value in argument if t in expected)])
                expected |= {ticket: value for ticket, value in argument if ticket in expected}
            elif kind == "empty":
                ring.restart()
                expected, largest = {}, 1.0
            elif least := min(filter(None, expected.values()), default=0):
                relative = {t + 1: value / least for t, value in expected.items() if value}
                assert seen_priorities(index, 3000) == relative
            else:
                assert not index.can_draw(LINEAR)

        in_slots = [expected[t] for t in sorted(expected, key=lambda ticket: ticket % capacity)]
        for each in (ring, clone(ring)):
            assert stored_priorities(each) == in_slots
            assert each.running_maximum() == largest
            assert each.count(core.STALE_UPDATES) == stale


def allowed_slices(episodes, rule, prioritized):
    for steps in filter(None, episodes):
        length = min(rule.length, len(steps))
        if prioritized:
            starts = [s for s in range(len(steps)) if len(steps) - s + rule.right >= rule.length]
            yield from (
                tuple(steps[s : s + rule.length]) for s in {*starts, *[0] * (not rule.strict)}
            )
        elif length == rule.length or not rule.strict:
            left, right = min(rule.left, length - 1), min(rule.right, length - 1)
            for start in range(-left, len(steps) - length + right + 1):
                yield tuple(steps[max(0, start) : start + length])


RULES = st.builds(
    lambda length, left, right, strict: SamplerParams(
        length, left % length, right % length, strict, 1.0
    ),
    st.integers(1, 4),
    *[st.sampled_from([0, 0, 1, 3])] * 2,
    st.booleans(),
)
STEP = st.tuples(st.integers(0, 2), st.sampled_from([False] * 4 + [True]))  # its id, and done


@settings(max_examples=200)
@given(
    capacity=st.integers(1, 14),
    lanes=st.sampled_from([(), (2,)]),
    marks=st.sampled_from([BY_ID, BY_FLAG]),
    prioritized=st.booleans(),
    steps=st.lists(
        st.tuples(st.integers(0, 1), st.lists(st.tuples(STEP, STEP), min_size=1, max_size=9))
        | st.just("empty")
        | RULES,
        max_size=14,
    ),
    last=RULES,
)
def test_slices_are_those_of_the_live_episodes(capacity, lanes, marks, prioritized, steps, last):
    ring, writers, serials = make_ring(capacity, lanes), (Streams(), Streams()), itertools.count(1)
    index, width = LocalIndex(ring, prioritized, marks), len(lanes) + 1
    episodes, unfinished, live = [], {}, []
    for step in [*steps, last]:
        if step == "empty":
            ring.restart()
            live = []
        elif isinstance(step, SamplerParams):
            parts = [[serial for serial in episode if serial in live] for episode in episodes]
            drawn = draw(index, step, 1500) or []
            assert {piece for piece, _ in drawn} == set(allowed_slices(parts, step, prioritized))
        else:
            writer, rows = step
            written = []
            for lane, (name, done) in (pair for row in rows for pair in enumerate(row[:width])):
                key = writer, lane, name * (marks is BY_ID)
                if key not in unfinished:
                    episodes.append(unfinished.setdefault(key, []))
                written.append((next(serials), name, done))
                (unfinished.pop if done else unfinished.get)(key).append(written[-1][0])
            columns = np.array(written).T.reshape(3, -1, *lanes)
            write(ring, *columns, streams=writers[writer])
            live = [*live, *(serial for serial, _, _ in written)][-capacity * width :]


def test_thousands_of_open_episodes_and_one_longer_than_the_ring():
    ring = make_ring(30_000)
    index = LocalIndex(ring, False, BY_ID)
    for step in range(10):
        write(ring, np.arange(1, 5001) * 100 + step, ids=np.arange(5000))
        assert index.can_draw(SamplerParams(3)) == (step >= 2)
    assert all(
        np.diff(piece).tolist() == [1] * 5 for piece, _ in draw(index, SamplerParams(6), 500)
    )
    for first in range(1, 100_000, 7000):
        write(ring, range(first, first + 7000), ids=-1)
        index.can_draw(SamplerParams(3))
    assert draw(index, SamplerParams(30_000), 1) == [(tuple(range(75_001, 105_001)), 1.0)]


def test_millions_of_updates_over_24_orders_of_magnitude_leave_no_drift():
    ring, random = make_ring(4096), np.random.default_rng(0)
    write(ring, range(1, 1001))
    index = by_priority(ring)
    for seed in range(8000):
        update(ring, random.integers(0, 1000, 256), 10 ** random.uniform(-12, 12, 256))
        assert max(draw(index, LINEAR, 4, seed))[0][0] <= 1000
    for first in range(0, 1000, 200):  # by the log, not by a rebuild
        update(ring, range(first, first + 200), [1e-12, 3e-12] * 100)
        index.can_draw(LINEAR)
    drawn = draw(index, LINEAR, 40_000)
    assert drawn == draw(by_priority(ring), LINEAR, 40_000)
    assert np.mean([serial % 2 for (serial,), _ in drawn]) == pytest.approx(0.25, abs=0.01)


def test_update_reaches_an_index_at_once_in_a_ring_too_long_to_rescan():
    ring = make_ring(100_000)
    write(ring, range(1, 100_001), given=[0.0])
    index = by_priority(ring)
    assert not index.can_draw(LINEAR)
    update(ring, [70_000], 1)
    assert seen_priorities(index) == {70_001: 1}
    update(ring, [90_000] + [70_000] * ring.schema.log_length, [2] + [1] * ring.schema.log_length)
    assert seen_priorities(index) == {70_001: 1, 90_001: 2}


def test_update_with_a_dead_cell_changes_nothing():
    ring = make_ring(4)
    write(ring, [1, 2])
    for cells, generations in (([0, 2], None), ([0, -1], None), ([0, 4], [0, 0])):
        with pytest.raises(DeadSlot):
            update(ring, cells, 5, generations)
    update(ring, [0, 1], 5, [-1, 2**62])
    assert (stored_priorities(ring), ring.running_maximum()) == ([1, 1], 1)


def test_each_thread_writes_its_own_episodes():
    ring = make_ring(8)
    write(ring, [1])
    thread = threading.Thread(target=write, args=(ring, [10, 11]))
    thread.start()
    thread.join(60)
    write(ring, [2])
    assert set(draw(LocalIndex(ring, False, BY_FLAG), SamplerParams(2), 50)) == {
        ((1, 2), 1),
        ((10, 11), 1),
    }


@pytest.mark.parametrize("queue_size", [0, 6])
def test_copy_that_a_writer_overtakes_has_no_rows_out_of_order(queue_size, monkeypatch):
    ring = make_ring(6, limit=Limit(queue_size=queue_size))
    write(ring, range(1, 7))
    read = ring.read

    def late_read(*arguments):
        ring.claim(2, 6, 0)
        write(ring, [7, 8])
        read(*arguments)

    monkeypatch.setattr(ring, "read", late_read)
    copy = clone(ring)
    assert {piece for piece, _ in draw(LocalIndex(copy, False, BY_FLAG), SamplerParams(2), 99)} == {
        (3, 4),
        (4, 5),
        (5, 6),
    }
    assert copy.state().taken == (2 if queue_size else 0)


def test_random_bytes_in_the_priorities_crash_nothing():
    ring, random = make_ring(50), np.random.default_rng(0)
    write(ring, range(1, 40))
    index, path = by_priority(ring), ring.columns / "priorities"
    for _ in range(300):
        words = random.integers(0, 2**32, path.stat().st_size // 8, np.uint64)
        words |= random.choice(np.array([0, 1 << 32, 1 << 42], np.uint64), words.size)
        with open(path, "r+b") as file:
            file.write(words.tobytes())
        write(ring, [1])
        assert all(0 <= weight <= 1 for _, weight in draw(index, LINEAR, 20))


def test_priorities_hold_where_the_generations_tag_wraps():
    ring = make_ring(4)
    ring.restart(ticket=4 * (2**32 - 1))
    write(ring, [1])
    write(ring, [2], given=[5])
    assert stored_priorities(ring) == [1, 5]
