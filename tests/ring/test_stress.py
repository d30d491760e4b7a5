"""Writers, editors and readers at full speed, killed and paused at random moments."""

import contextlib
import random
import resource
import time

import numpy as np
import pytest

from tests.processes import output_of, shared_integers, wait_for
from tests.ring.rows import PER_WRITER, append, contents, edit, make_ring, read, reopen
from trl_shared.ring.errors import Conflict, DeadSlot

BATCH = 5


def ids_of(writer, batch):
    return writer * PER_WRITER + batch * BATCH + np.arange(BATCH)


def write(ring, writer, acknowledged, stop):
    while not stop[0]:
        append(ring, ids_of(writer, acknowledged[writer]), timeout=60)
        acknowledged[writer] += 1


def sample(ring, rounds, stop):
    """Besides whole rows: a ticket has one row, and a batch's rows are adjacent and in order."""
    generator = np.random.default_rng(rounds[0])
    while not stop[0]:
        with contextlib.suppress(DeadSlot):
            tickets, ids, _ = read(ring, generator.integers(ring.size() or 1, size=32))
            starts = tickets - ids % PER_WRITER % BATCH
            batches = ids - ids % PER_WRITER % BATCH
            pairs = set(zip(starts, batches, strict=True))
            assert len(pairs) == len(set(starts)) == len(set(batches))
            rounds[0] += 1


def raise_versions(ring, slots):
    since = ring.state().operation
    tickets, ids, versions = read(ring, slots)
    order = np.argsort(tickets)
    edit(ring, tickets[order], ids[order], versions[order] + 1, since, timeout=60)


def keep_editing(ring, stop):
    while not stop[0]:
        with contextlib.suppress(Conflict, DeadSlot):
            raise_versions(ring, range(0, ring.size(), 3))


def keep_emptying(ring, stop):
    while not stop[0]:
        ring.restart()
        time.sleep(0.005)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_kills_and_pauses_on_a_small_ring(processes, seed):
    ring, choice = make_ring(23, words=2048), random.Random(seed)
    acknowledged, rounds, stop = shared_integers(1000), shared_integers(1), shared_integers(1)
    writers = iter(range(1, 1000))
    roles = [
        *[lambda: processes.start(write, ring, next(writers), acknowledged, stop)] * 4,
        *[lambda: processes.start(sample, ring, rounds, stop)] * 2,
        lambda: processes.start(keep_editing, ring, stop),
        *[lambda: processes.start(keep_emptying, ring, stop)] * seed,
    ]
    children = [start() for start in roles]

    def none_failed():
        return all(child.process.is_alive() or child.result() for child in children)

    for _ in range(120):
        time.sleep(choice.random() / 100)
        number = choice.randrange(len(roles))
        if choice.random() < 0.4:
            children[number].pause()
            with contextlib.suppress(DeadSlot):
                read(ring, range(ring.size()))
        if choice.random() < 0.3:
            children[number].resume()
        else:
            children[number].kill()
            children[number] = roles[number]()
        before = sum(acknowledged), rounds[0]
        wait_for(lambda b=before: none_failed() and sum(acknowledged) > b[0] and rounds[0] > b[1])
    stop[0] = True
    for child in children:
        child.result()
    assert len(contents(ring)[0]) == ring.size()
    unacknowledged = ring.state().written - BATCH * sum(acknowledged)
    assert unacknowledged in range(0, BATCH * next(writers), BATCH)


def test_killed_writers_lose_nothing_that_was_acknowledged(processes):
    ring, choice = make_ring(3_000_000, words=4), random.Random(0)
    acknowledged, stop = shared_integers(61), shared_integers(1)
    for first in range(1, 61, 3):
        writers = range(first, first + 3)
        children = [processes.start(write, ring, n, acknowledged, stop) for n in writers]
        wait_for(lambda writers=writers: all(acknowledged[n] for n in writers))
        for child in children:
            time.sleep(choice.random() / 1000)
            child.kill()

    assert ring.state().floor == 0, "the ring is too small for this test to count rows"
    ids = read(ring, np.arange(ring.size()))[1]
    assert (np.diff(ids.reshape(-1, BATCH)) == 1).all()
    for writer in range(1, 61):
        sequence = ids[ids // PER_WRITER == writer] % PER_WRITER
        assert np.array_equal(sequence, np.arange(len(sequence)))
        assert len(sequence) - BATCH * acknowledged[writer] in (0, BATCH)


def test_no_conditional_edit_is_lost(processes):
    ring = make_ring(4, words=512)
    append(ring, [1, 2, 3, 4])

    def count_up():
        done = 0
        while done < 2000:
            with contextlib.suppress(Conflict):
                raise_versions(ring, [1, 2])
                done += 1

    for child in [processes.start(count_up) for _ in range(3)]:
        child.result()
    assert contents(ring)[1] == [0, 6000, 6000, 0]


@pytest.mark.slow
def test_long_edit_beside_quick_ones_ends(processes):
    ring, rows = make_ring(1_000_000, words=0), np.arange(1, 1_000_000)
    append(ring, np.arange(1, 1_000_001))

    def edit_the_first_row():
        while True:
            edit(ring, [0], [1], 1)

    def edit_the_rest():
        with contextlib.suppress(TimeoutError):
            edit(ring, rows, rows + 1, 1, ring.state().operation, timeout=0.1)

    processes.start(edit_the_first_row)
    wait_for(lambda: read(ring, [0])[2])
    processes.call(edit_the_rest)
    assert len(set(read(ring, rows)[2])) == 1


@pytest.mark.parametrize("seed", range(8))
def test_creator_killed_at_a_random_moment_blocks_nobody(processes, shared_dir, seed):
    started = shared_integers(1)

    def create():
        started[0] = 1
        append(make_ring(20_000, words=64, name="ring"), [1, 2, 3])
        time.sleep(60)

    creator = processes.start(create)
    wait_for(lambda: started[0])
    time.sleep(random.Random(seed).random() / 100)
    creator.pause()
    ring = make_ring(20_000, words=64, name="ring")
    creator.kill()
    append(ring, [9], timeout=0)
    assert contents(ring)[0] in ([9], [1, 2, 3, 9])
    make_ring(1).close()
    assert len(list(shared_dir.iterdir())) == 2  # the name and its folder


CROWD = """
    import os
    from tests.ring.rows import *
    ready, go = os.pipe(), os.pipe()
    for writer in range(1, 1025):
        if os.fork() == 0:
            try:
                os.close(go[1])
                ring = reopen("ring")
                os.write(ready[1], b"x")
                os.read(go[0], 1)
                append(ring, [writer])
            finally:
                os._exit(0)
    os.close(ready[1])
    for _ in range(1024):
        assert os.read(ready[0], 1)
    os.close(go[1])
    for _ in range(1024):
        os.wait()
"""


@pytest.mark.skipif(0 < resource.getrlimit(resource.RLIMIT_NPROC)[0] < 4096, reason="few pids")
@pytest.mark.slow
def test_1024_processes_attach_and_write_at_once(processes):
    ring = make_ring(2000, name="ring")
    output_of(processes.program(CROWD))
    assert sorted(contents(reopen("ring"))[0]) == list(range(1, 1025))
    assert ring.state().written == 1024
