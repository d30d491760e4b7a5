"""Rate limits and queues hold over all processes."""

import contextlib
import copy
import itertools
import math
import os
import pickle
import signal

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchrl.data import (
    LazyTensorStorage,
    RandomSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    TensorDictReplayBuffer,
)
from torchrl.data.replay_buffers import ConsumingSampler, RateLimitedReplayBuffer

from tests.processes import is_asleep_on_a_futex, shared_integers, wait_for
from tests.replay.episodes import slices_in, steps
from tests.replay.rows import batch, counts_of, ids_in
from trl_shared import (
    SharedPrioritizedSampler,
    SharedReplayBuffer,
    SharedSliceSampler,
    SharedStorage,
    attach,
    load,
    rpc,
)
from trl_shared.ring import schema
from trl_shared.rows import layout

RATE = {"samples_per_insert": 2, "min_size": 4, "tolerance": 4}
QUEUE = {"consume_after_n_samples": 1}
LIMITS = pytest.mark.parametrize("limit", [RATE, QUEUE], ids=["rate", "queue"])
PER_WRITER = 10**6


def rows(count):
    return {"x": torch.zeros(count)}


def outcome(call):
    try:
        call()
    except (TimeoutError, ValueError) as error:
        return TimeoutError if isinstance(error, TimeoutError) else ValueError
    return None


@given(
    ratio=st.sampled_from([0.25, 1, 1.5, 4]),
    min_size=st.integers(0, 12),
    tolerance=st.none() | st.sampled_from([2.5, 4, 9]),
    calls=st.lists(st.integers(-12, 12), max_size=25),
)
def test_rate_limit_is_its_formula(ratio, min_size, tolerance, calls):
    """Positive numbers are writes, negative ones samples, and 0 empties the buffer."""
    rb = SharedReplayBuffer(12, samples_per_insert=ratio, min_size=min_size, tolerance=tolerance)
    width = 2 * (tolerance or math.inf)
    low = min_size * ratio - tolerance if tolerance else 0
    written = sampled = 0
    for count in calls:
        if count > 0:
            fits = count * ratio <= width
            may = (written + count) * ratio - sampled <= low + width or (
                fits and written < min_size
            )
            found = outcome(lambda count=count: rb.extend(rows(count), timeout=0))
            written += count * may
        elif count < 0:
            fits = -count <= width
            may = fits and written >= max(1, min_size) and written * ratio - sampled + count >= low
            found = outcome(lambda count=count: rb.sample(-count, wait=True, timeout=0))
            sampled -= count * may
        else:
            rb.empty()
            written = sampled = 0
            continue
        assert found is (None if may else TimeoutError if fits else ValueError)
        assert (rb.write_count, rb.stats()["samples_returned"]) == (written, sampled)


@pytest.mark.parametrize("sampler", [None, SharedPrioritizedSampler])
@pytest.mark.not_in_rpc_group("it kills forked writers")
def test_actors_that_outrun_learners_wait_and_the_ratio_holds_through_kills(sampler, processes):
    limit = {"samples_per_insert": 3, "min_size": 50, "tolerance": 30}
    rb = SharedReplayBuffer(100, name="run", sampler=sampler, **limit)

    def act():
        actor = attach("run")
        while True:
            actor.extend(batch(range(5)))

    def learn():
        while True:
            ids_in(rb.sample(16, wait=True))

    def holds_until(sampled):
        stats = rb.stats()
        if stats["samples_returned"]:
            assert abs(stats["write_count"] * 3 - stats["samples_returned"] - 150) <= 30
        return stats["samples_returned"] >= sampled

    children = [processes.start(act) for _ in range(3)]
    wait_for(lambda: rb.write_count >= 60)
    wait_for(lambda: all(is_asleep_on_a_futex(child.pid) for child in children))
    assert rb.write_count == 60
    children += [processes.start(learn) for _ in range(2)]
    for number in range(10):
        wait_for(lambda number=number: holds_until(3000 * (number + 1)))
        assert children[number % 5].process.is_alive()
        children[number % 5].kill()
        children[number % 5] = processes.start(act if number % 5 < 3 else learn)


@pytest.mark.local_only("it builds its own storage")
def test_stock_rate_limited_buffer_counts_all_processes_as_it_counted_one(processes):
    def use(rb, call):
        call(rb.extend, torch.arange(5))
        call(rb.sample, 4)
        assert (rb.can_sample(3), rb.can_sample(4)) == (True, False)
        with pytest.raises(RuntimeError, match="wait=True"):
            rb.sample(4)
        with pytest.raises(TimeoutError):
            rb.sample(4, wait=True, timeout=0.01)
        return counts_of(rb)

    ours, theirs = (
        RateLimitedReplayBuffer(storage=storage, samples_per_insert=1.5, shared=True)
        for storage in (SharedStorage(8), LazyTensorStorage(8))
    )
    assert use(pickle.loads(pickle.dumps(ours)), processes.call) == use(theirs, lambda f, x: f(x))
    assert isinstance(ours, RateLimitedReplayBuffer)
    with pytest.raises(AttributeError, match="applies to all"):
        ours.samples_per_insert = 2


def test_batch_that_fills_the_whole_band_works_where_writes_are_in_step_with_it():
    rb = SharedReplayBuffer(9, samples_per_insert=1, tolerance=4, batch_size=8)
    for _ in range(20):
        rb.add({"x": 0}, timeout=0)
        while rb.can_sample():
            rb.sample()
    assert rb.stats()["samples_returned"] == 24


def test_limit_counts_transitions_and_the_steps_that_slices_return():
    sampler = SharedSliceSampler(4, strict_length=False)
    rb = SharedReplayBuffer(40, ndim=2, sampler=sampler, samples_per_insert=1, tolerance=6)
    rb.extend(steps([[0], [1]], range(3)))
    with pytest.raises(TimeoutError):
        rb.extend(steps([[0], [1]], [3]), timeout=0)
    with pytest.warns(UserWarning, match="short"):
        assert len(slices_in(rb.sample(8))) == 2
    assert rb.stats()["samples_returned"] == 6


def test_sampler_that_returns_more_than_it_is_asked_for_waits_for_all_of_it():
    rb = SharedReplayBuffer(9, sampler=SharedSliceSampler(2), samples_per_insert=1)
    rb.sampler._batch_size_multiplier = 2
    rb.extend(steps(0, range(3)))
    with pytest.raises(RuntimeError, match="batch of 4"):
        rb.sample(2)
    with pytest.raises(TimeoutError):
        rb.sample(2, wait=True, timeout=0.01)


def test_min_size_alone_is_a_warm_up():
    rb = SharedReplayBuffer(9, min_size=3, batch_size=100)
    rb.extend(rows(2))
    assert not rb.can_sample()
    rb.extend(rows(100))
    assert len(rb.sample()) == 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"samples_per_insert": bad}, "samples_per") for bad in (0, -1, math.inf, math.nan, "1")),
        ({"samples_per_insert": 8, "tolerance": 4}, "wait for each other"),
        ({"samples_per_insert": 1, "tolerance": 0}, "wait for each other"),
        ({"tolerance": 4}, "samples_per_insert too"),
        ({"min_size": 9}, "never hold"),
        ({"min_size": 0.5}, "min_size"),
        (RATE | {"batch_size": 9}, "never fit"),
        ({"samples_per_insert": 8, "tolerance": 5, "batch_size": 8}, "smallest write"),
        (RATE | {"batch_size": 2, "prefetch": 2}, "prefetch"),
        (RATE | QUEUE, "own pace"),
        (QUEUE | {"batch_size": 9}, "never fit"),
        (QUEUE | {"ndim": 2}, "ndim=1"),
        (QUEUE | {"sampler": SharedPrioritizedSampler}, "RandomSampler"),
        ({"consume_after_n_samples": 0}, "consume_after_n_samples"),
    ],
)
@pytest.mark.local_only("it is about creating the buffer")
def test_settings_that_cannot_work_are_refused_and_make_nothing(options, message, shared_dir):
    with pytest.raises((TypeError, ValueError), match=message):
        SharedReplayBuffer(8, name="run", **options)
    assert not os.listdir(shared_dir)


@LIMITS
def test_write_that_can_never_fit_is_refused_before_it_changes_anything(limit, monkeypatch):
    monkeypatch.setattr(schema, "PIECE_BYTES", 8)
    rb = SharedReplayBuffer(6, **limit)
    with pytest.raises(ValueError, match="never fit"):
        rb.extend(batch(range(7)))
    rb.extend(rows(6))
    with pytest.raises(ValueError, match="never fit"):
        rb.extend(rows(7))
    assert rb.write_count == 6


@LIMITS
@pytest.mark.local_only("it opens the storage by name")
def test_limit_binds_every_way_to_the_buffer(limit):
    rb = SharedReplayBuffer(6, name="run", **limit)
    rb.extend(rows(6))
    plain = TensorDictReplayBuffer(storage=SharedStorage(6, name="run"))
    for other in (attach("run"), attach("run", **limit), plain, copy.deepcopy(rb)):
        with pytest.raises(TimeoutError, match="samplers are behind"):
            other.add({"x": 0.0}, timeout=0)
    for other in ({}, RATE | {"tolerance": 5}):
        with pytest.raises(ValueError, match="applies to all processes"):
            SharedReplayBuffer(6, name="run", **other)
    assert len(plain.sample(4)) == 4
    copy.deepcopy(rb).extend(rows(2), timeout=0)


@pytest.mark.local_only("it builds its own storage")
def test_limit_reaches_a_process_that_had_the_storage_first(processes):
    storage = SharedStorage(4)
    early = ReplayBuffer(storage=storage)
    reader = processes.start(lambda: early.sample(2, wait=True, timeout=60).tolist())
    wait_for(lambda: is_asleep_on_a_futex(reader.pid))
    rb = ReplayBuffer(storage=storage, sampler=ConsumingSampler())
    rb.extend(torch.arange(3))
    assert (reader.result(), len(rb), len(storage)) == ([0, 1], 1, 3)


@pytest.mark.local_only("it builds its own storage")
def test_limit_cannot_come_after_the_first_write():
    rb = ReplayBuffer(storage=SharedStorage(4))
    rb.extend(torch.arange(3))
    with pytest.raises(ValueError, match="first write"):
        RateLimitedReplayBuffer(storage=rb.storage, samples_per_insert=1)
    with pytest.raises(TypeError, match="consume_after_n_samples"):
        rb.set_sampler(ConsumingSampler())


@pytest.fixture
def stuck(processes, monkeypatch):
    """A buffer on which a writer and a sampler wait for each other, and only a wake ends that."""

    def start(limit):
        rb = SharedReplayBuffer(6, **limit)
        rb.extend(rows(4))

        def wait(call, argument, **options):
            signal.signal(signal.SIGINT, signal.default_int_handler)
            call(argument, **options)

        children = [
            processes.start(wait, rb.extend, rows(3)),
            processes.start(lambda: wait(rb.sample, 5, wait=True)),
        ]
        wait_for(lambda: all(is_asleep_on_a_futex(child.pid) for child in children))
        return rb, *children

    monkeypatch.setattr("trl_shared.runtime.deadline.POLL_INTERVAL", 600)
    return start


def ends_soon(child):
    wait_for(lambda: not child.process.is_alive(), seconds=5)
    return child.result()


@LIMITS
@pytest.mark.not_in_rpc_group("its waiters are processes that take signals")
def test_shutdown_wakes_both_sides(limit, stuck):
    rb, writer, reader = stuck(limit)
    rb.shutdown()
    with pytest.raises(RuntimeError, match="shut down"):
        ends_soon(writer)
    is_queue = limit is QUEUE  # whose reader gets the last, short batch
    with contextlib.nullcontext() if is_queue else pytest.raises(RuntimeError, match="shut down"):
        ends_soon(reader)
    with pytest.raises(RuntimeError, match="shut down"):
        rb.sample(5, wait=True)
    assert len(rb[:]) == 4


@LIMITS
@pytest.mark.not_in_rpc_group("its waiters are processes that take signals")
def test_each_side_wakes_the_other(limit, stuck):
    rb, writer, reader = stuck(limit)
    rb.sample(2)
    assert ends_soon(writer) is ends_soon(reader) is None


@LIMITS
@pytest.mark.not_in_rpc_group("it signals a forked reader")
def test_empty_frees_a_writer_and_waiters_answer_ctrl_c(limit, stuck):
    rb, writer, reader = stuck(limit)
    rb.empty(empty_write_count=False)
    ends_soon(writer)
    os.kill(reader.pid, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        ends_soon(reader)
    assert len(rb) == 3


@LIMITS
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.not_in_rpc_group("it kills a forked reader")
def test_stalemate_gives_a_warning_but_a_slow_learner_does_not(limit, stuck, monkeypatch):
    monkeypatch.setattr("trl_shared.runtime.deadline.POLL_INTERVAL", 0.02)
    monkeypatch.setattr("trl_shared.runtime.deadline.DEFAULT_TIMEOUT", 0.3)
    rb, writer, reader = stuck(limit)
    with pytest.raises(RuntimeWarning, match="waiting for each other"):
        writer.result()
    reader.kill()
    with pytest.raises(TimeoutError):
        rb.extend(rows(3), timeout=0.7)


@pytest.mark.local_only("a remote sample is drawn and claimed in one step")
def test_reader_that_is_always_beaten_to_the_rows_gives_up_on_time(monkeypatch):
    rb = SharedReplayBuffer(8, name="run", **QUEUE)
    rb.extend(rows(4))
    rival, claim = attach("run"), rb.storage._rows.store.use
    rival.extend(rival.sample(1))

    def late(step):
        return lambda *arguments: (rival.extend(rival.sample(1)), step(*arguments))[1]

    # The extension allocates a batch between its choice of rows and its claim.
    monkeypatch.setattr(layout, "empty_strided", late(layout.empty_strided))
    monkeypatch.setattr(rb.storage._rows.store, "use", late(claim))
    with pytest.raises(TimeoutError):
        rb.sample(2, wait=True, timeout=0.05)


def test_empty_buffer_inside_a_transform_costs_one_batch():
    other = SharedReplayBuffer(4)
    rb = SharedReplayBuffer(8, transform=lambda _: other.sample(1), **QUEUE)
    rb.extend(rows(8))
    with pytest.raises(RuntimeError, match="empty storage"):
        rb.sample(2, wait=True)
    assert len(rb) == 6


@pytest.mark.local_only("a remote waiter asks again twice a second")
def test_waiter_sleeps_through_writes_that_are_too_few(processes, monkeypatch):
    monkeypatch.setattr("trl_shared.runtime.deadline.POLL_INTERVAL", 600)
    rb = SharedReplayBuffer(100, min_size=100)
    rb.extend(rows(1))
    learner = processes.start(lambda: len(rb.sample(1, wait=True)))

    def sleeps():
        wait_for(lambda: is_asleep_on_a_futex(learner.pid))
        with open(f"/proc/{learner.pid}/status") as file:
            return next(line for line in file if line.startswith("voluntary"))

    before = sleeps()
    for _ in range(98):
        rb.extend(rows(1))
    assert sleeps() == before
    rb.extend(rows(1))
    assert ends_soon(learner) == 1


def test_queue_gives_each_row_to_one_reader_in_order(processes):
    rb = SharedReplayBuffer(23, **QUEUE)

    def write(writer):
        for first in range(writer * PER_WRITER, writer * PER_WRITER + 2100, 7):
            rb.extend(batch(range(first, first + 7)))

    def read(size):
        taken = []
        with contextlib.suppress(RuntimeError):
            while True:
                data = rb.sample(size, wait=True, timeout=60)
                tickets = data["index_generation"] * 23 + data["index"]
                taken += zip(tickets.tolist(), ids_in(data), strict=True)
        return taken

    readers = [processes.start(read, size) for size in (3, 8, 11)]
    for writer in [processes.start(write, number) for number in range(3)]:
        writer.result()
    rb.shutdown()
    taken = [reader.result() for reader in readers]
    assert all(part == sorted(part) for part in taken)
    tickets, ids = zip(*sorted(itertools.chain(*taken)), strict=True)
    assert tickets == tuple(range(6300))
    for writer in range(3):
        assert [row % PER_WRITER for row in ids if row // PER_WRITER == writer] == [*range(2100)]


def test_queue_gives_each_row_as_often_as_asked(tmp_path):
    rb = SharedReplayBuffer(4, consume_after_n_samples=3)
    rb.extend(batch([1, 2, 3]))
    assert [ids_in(rb.sample(size)) for size in (2, 1, 3)] == [[1, 2], [1], [1, 2, 3]]
    assert len(rb) == 2
    with pytest.raises(TimeoutError):
        rb.extend(batch([4, 5, 6]), timeout=0)
    rb.extend(batch([4, 5]), timeout=0)
    rb.dumps(tmp_path / "saved")
    for queue in (rb, load(tmp_path / "saved")):
        found = [ids_in(queue.sample(size)) for size in (4, 3, 2)]
        assert (found, len(queue)) == ([[2, 3, 4, 5], [3, 4, 5], [4, 5]], 0)


@pytest.mark.not_in_rpc_group("it kills forked readers")
@pytest.mark.parametrize("uses", [1, 2])
def test_readers_death_costs_at_most_its_batch(processes, uses):
    rb = SharedReplayBuffer(16, batch_size=4, consume_after_n_samples=uses)
    total, kills = 8000 // uses, 12
    tallies = np.frombuffer(shared_integers(total * (kills + 2)), np.int64).reshape(-1, total)

    def write():
        for first in range(0, total, 8):
            rb.extend(batch(range(first, first + 8)))

    def read(reader):
        with contextlib.suppress(RuntimeError):
            while True:
                tallies[reader, ids_in(rb.sample(wait=True, timeout=60))] += 1

    writer, readers = processes.start(write), [processes.start(read, n) for n in range(2)]
    for number in range(kills):
        wait_for(lambda number=number: rb.write_count > total // 16 * number)
        readers.pop(0).kill()
        readers.append(processes.start(read, 2 + number))
    writer.result()
    rb.shutdown()
    for reader in readers:
        reader.result()
    assert tallies.sum(0).max() == uses
    assert uses * total - tallies.sum() <= 4 * kills


def test_queue_has_no_other_sampler_and_no_read_only_reader():
    rb = SharedReplayBuffer(4, name="run", **QUEUE)
    rb.extend(batch([1, 2]))
    with pytest.raises(ValueError, match="queue"):
        attach("run", sampler=SharedPrioritizedSampler())
    with pytest.raises(PermissionError):
        attach("run", readonly=True).sample(1)
    with pytest.raises(RuntimeError, match="wait=True"):
        rb.sample(3)
    assert ids_in(rb.sample(1)) == [1]
    assert [rb.stats()[key] for key in ("size", "storage_size", "samples_returned")] == [1, 2, 1]


@pytest.mark.parametrize(
    "sampler", [RandomSampler, SharedPrioritizedSampler, SamplerWithoutReplacement]
)
@pytest.mark.parametrize("transport", ["auto", "network"])
@pytest.mark.local_only("it serves the buffer itself")
def test_read_only_handle_waits_for_min_size_and_spends_nothing(sampler, transport, request):
    rb = SharedReplayBuffer(50, samples_per_insert=1, min_size=4, tolerance=4)
    request.addfinalizer((server := rpc.serve(rb, 0)).close)
    watcher = rpc.connect(server.address, transport=transport, readonly=True, sampler=sampler())
    rb.extend(batch(range(3)))
    assert not watcher.can_sample(1)
    rb.extend(batch([3]))
    before = rb.stats()["sample_budget"]
    for _ in range(3):
        assert ids_in(watcher.sample(20, wait=True, timeout=10))
    assert rb.stats()["sample_budget"] == before == len(rb.sample(before))
    assert ids_in(watcher.sample(20, wait=True, timeout=10))


@pytest.mark.local_only("it builds its own storage")
def test_min_size_of_a_storage_binds_every_process(processes):
    rb = TensorDictReplayBuffer(storage=SharedStorage(10, name="run", min_size=4), batch_size=2)
    rb.extend(batch(range(3)))
    with pytest.raises(TimeoutError, match="min_size=4"):
        TensorDictReplayBuffer(storage=SharedStorage(10, name="run")).sample(
            2, wait=True, timeout=0
        )
    with pytest.raises(ValueError, match="has min_size=4, not min_size=5"):
        SharedStorage(10, name="run", min_size=5)
    with pytest.raises(ValueError, match="never hold more than max_size"):
        SharedStorage(10, min_size=11)
    learner = processes.start(lambda: (len(rb.sample(wait=True)), len(rb)))
    rb.add(batch(3))
    assert learner.result() == (2, 4)
