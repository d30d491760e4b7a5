"""The guarantees as users meet them: through TorchRL's methods, from processes and threads."""

import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torchrl.data import SamplerWithoutReplacement, TensorDictReplayBuffer

from tests.processes import DEADLINE, shared_integers, wait_for
from tests.replay.rows import batch, ids_in
from trl_shared import SharedReplayBuffer, SharedStorage, attach

PER_WRITER, ROWS, WIDTH = 10**7, 7, 500


def batch_of(writer, number):
    return batch(torch.arange(ROWS) + writer * PER_WRITER + number * ROWS + 1, WIDTH)


def write(rb, writer, counts, stop):
    while not stop[0]:
        rb.extend(batch_of(writer, counts[writer]), timeout=DEADLINE)
        counts[writer] += 1


def test_four_writers_and_two_samplers_on_a_small_ring(processes):
    rb = TensorDictReplayBuffer(storage=SharedStorage(50), batch_size=64)
    stop = shared_integers(1)

    def writer(number):
        slots = {}
        for n in range(600):
            data = batch_of(number, n)
            slots |= zip(data["id"].tolist(), rb.extend(data).tolist(), strict=True)
        return slots

    def sampler():
        seen = set()
        while not stop[0]:
            data = rb.sample(wait=True, timeout=DEADLINE)
            tickets = data["index_generation"] * 50 + data["index"]
            seen.update(zip(tickets.tolist(), ids_in(data), strict=True))
        return seen

    samplers = [processes.start(sampler) for _ in range(2)]
    writers = [processes.start(writer, number) for number in range(4)]
    slots = {row: slot for child in writers for row, slot in child.result().items()}
    stop[0] = True
    seen = samplers[0].result() | samplers[1].result()

    assert rb.write_count == len(slots) == 4 * 600 * ROWS
    assert torch.tensor(list(slots.values())).bincount().tolist() == [len(slots) // 50] * 50
    assert len(seen) == len({ticket for ticket, _ in seen}) == len({row for _, row in seen}) > 50
    for ticket, row in seen:
        assert (ticket % 50, ticket % ROWS) == (slots[row], (row % PER_WRITER - 1) % ROWS)


def test_threads_never_see_a_mixed_row():
    rb, stop = SharedReplayBuffer(9, batch_size=16), threading.Event()
    rb.extend(batch(range(9), 20_000))

    def overwrite(data, edit):
        while not stop.is_set():
            rb.__setitem__(slice(4), data) if edit else rb.extend(data)

    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(overwrite, batch(range(n, n + 4), 20_000), n == 20) for n in (10, 20)]
        try:
            seen = {row for _ in range(100) for row in ids_in(rb.sample()) + ids_in(rb[:])}
        finally:
            stop.set()
        for job in jobs:
            job.result(DEADLINE)
    assert seen >= {10, 20}


def test_learner_never_queues_behind_paused_or_killed_actors(processes):
    rb, choice = SharedReplayBuffer(40, batch_size=32), random.Random(0)
    counts, stop = shared_integers(100), shared_integers(1)
    actors = [processes.start(write, rb, number, counts, stop) for number in range(5)]
    rb.wait_until_sampleable(timeout=DEADLINE)
    for number in range(5, 30):
        time.sleep(choice.random() / 100)
        for actor in actors:
            actor.pause()
        assert min(ids_in(rb.sample()) + ids_in(rb[:])) > 0
        actors.pop(choice.randrange(5)).kill()
        for actor in actors:
            actor.resume()
        actors.append(processes.start(write, rb, number, counts, stop))
        wait_for(lambda number=number: counts[number])
    stop[0] = True
    for actor in actors:
        actor.result()
    assert rb.write_count - ROWS * sum(counts) in range(0, 25 * ROWS + 1, ROWS)


def test_crashed_learner_attaches_again_while_actors_go_on(processes):
    counts, stop, batches = shared_integers(2), shared_integers(1), shared_integers(1)

    def learner():
        rb = SharedReplayBuffer(1000, name="run", batch_size=8)
        while not stop[0]:
            ids_in(rb.sample(wait=True, timeout=DEADLINE))
            batches[0] += 1

    def actor(number):
        write(attach("run", timeout=DEADLINE), number, counts, stop)

    actors = [processes.start(actor, number) for number in range(2)]
    for _ in range(3):
        batches[0], before = 0, sum(counts)
        child = processes.start(learner)
        wait_for(lambda before=before: batches[0] > 5 and sum(counts) > before)
        child.kill()
    stop[0] = True
    for child in actors:
        child.result()
    assert attach("run").write_count == ROWS * sum(counts)


@pytest.mark.parametrize("sampler", [None, SamplerWithoutReplacement])
def test_reads_and_edits_beside_a_process_that_empties(processes, sampler):
    rb, stop = SharedReplayBuffer(64, batch_size=16, sampler=sampler), shared_integers(1)
    rb.extend(batch([1]))

    def churn():
        fills = [batch(range(1, rows)) for rows in (2, 60, 9)]
        while not stop[0]:
            rb.empty()
            rb.extend(fills[rb.stats()["sample_calls"] % 3])
            time.sleep(0.0002)

    child = processes.start(churn)
    for _ in range(500):
        data = rb.sample(wait=True, timeout=DEADLINE)
        assert ids_in(data) == (data["index"] + 1).tolist()
        rb.update_if_present(
            index=data["index"], generation=data["index_generation"], patch=data.select("id")
        )
        assert ids_in(rows := rb[:]) == list(range(1, len(rows) + 1))
    stop[0] = True
    child.result()


def test_edits_of_different_lanes_of_one_row_are_all_kept(processes):
    rb = SharedReplayBuffer(6, ndim=2)
    rb.extend({"count": torch.zeros(3, 2, dtype=torch.int64)})

    def count_up(lane):
        for _ in range(1500):
            rb[lane, 1] = {"count": rb[lane, 1]["count"] + 1}

    for child in [processes.start(count_up, lane) for lane in range(3)]:
        child.result()
    assert rb["count"].tolist() == [[0, 1500]] * 3


def test_each_version_is_won_by_one_process(processes):
    rb = SharedReplayBuffer(1)
    rb.add({"version": 0})

    def compete():
        row = {"index": [0], "generation": [0], "patch": {}, "version_key": "version"}
        return sum(
            rb.update_if_present(
                **row, version=rb[0]["version"] + 1, require_newer=True
            ).updated_count
            for _ in range(500)
        )

    wins = [child.result() for child in [processes.start(compete) for _ in range(3)]]
    assert sum(wins) == rb[0]["version"]


def test_closing_wakes_this_handles_waiters():
    rb = SharedReplayBuffer(4, batch_size=1)
    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(rb.sample, wait=True, timeout=DEADLINE)
        wait_for(waiter.running)
        rb.close()
        with pytest.raises(ValueError, match="closed"):
            waiter.result(DEADLINE)


@pytest.mark.slow
def test_nothing_grows_as_the_ring_goes_round(shared_dir):
    rb, data = SharedReplayBuffer(400, batch_size=64), batch(range(40), WIDTH)

    def after_laps(laps):
        for _ in range(laps * 10):
            rb.extend(data)
            rb[:40] = rb.sample()[:40]
            attach_and_leave = SharedReplayBuffer(400_000, name="other")
            attach_and_leave.close()
        maps = Path("/proc/self/maps").read_text().count(str(shared_dir))
        blocks = sum(path.stat().st_blocks for path in shared_dir.rglob("*"))
        return maps, len(os.listdir("/proc/self/fd")), blocks, sys.getallocatedblocks()

    *before, objects = after_laps(10)
    for _ in range(6):  # Python 3.10 fills its caches over some thousands of calls
        objects_before, (*after, objects) = objects, after_laps(100)
        assert all(now <= then for now, then in zip(after, before, strict=True))
        if objects - objects_before < 500:
            break
    assert objects - objects_before < 500  # a leak of one per call would be 1,000
