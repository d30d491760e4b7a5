"""G8: a signal handler raises, flushes or closes, at each point of a call."""

import contextlib
import gc
import itertools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trl_shared
from tests.interrupts import at_each_point
from tests.net.zeromq.conftest import connect
from tests.processes import DEADLINE, wait_for
from tests.replay.rows import batch, ids_in
from tests.rpc.hosts import Member, here
from trl_shared import SharedReplayBuffer
from trl_shared._native import core
from trl_shared.net.client import pipeline
from trl_shared.net.server.server import on_address

SOON = 10  # seconds, for what would otherwise hang


@pytest.fixture
def served():
    """Makes buffers that another process serves, so that only the client's threads are here."""

    def serve(name):
        here.rb = trl_shared.attach(name)
        return trl_shared.rpc.serve(here.rb, 0).address

    def start(size=100_000, **options):
        rb = SharedReplayBuffer(size, name=(name := f"run{next(numbers)}"), **options)
        return rb, host(serve, name)

    host, numbers = Member(), itertools.count()
    yield start
    host.kill()


def usage():
    return np.array([len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")])


@contextlib.contextmanager
def leaking_nothing():
    before = usage()
    yield
    wait_for(lambda: gc.collect() >= 0 and (usage() <= before).all(), SOON)


class Writer:
    """Writes numbered rows, and knows which of them must be in the buffer."""

    def __init__(self, rb, first=0):
        self.rb, self.accepted, self._numbers = rb, [], itertools.count(first)
        self.prepare()

    def prepare(self):
        self._row = batch([number := next(self._numbers)])
        self._number = number

    def write(self):
        self.rb.extend(self._row, timeout=SOON)
        self.accepted.append(self._number)

    def write_next(self):
        self.prepare()
        self.write()

    def check(self, *buffers):
        ids = [number for rb in buffers for number in ids_in(rb[:])]
        assert ids == sorted(set(ids))
        assert set(self.accepted) <= set(ids)


@pytest.mark.parametrize("is_pipelined", [False, True], ids=["direct", "pipelined"])
def test_ctrl_c_in_a_write_or_a_flush(served, is_pipelined):
    local, address = served()
    connect(address).close()
    with leaking_nothing(), connect(address, pipeline=is_pipelined) as rb:
        (writer := Writer(rb)).write()
        writer.prepare()
        for place in at_each_point(lambda: (writer.write(), rb.flush(SOON))):
            writer.write_next()
            rb.flush(SOON)
            assert ids_in(local[-1:]) == writer.accepted[-1:], place
            writer.prepare()
    writer.check(local)
    assert local.storage._rows.store.count(core.REMOTE_WRITERS) == 1


def test_ctrl_c_in_a_first_pipelined_write(served):
    local, address = served()
    (writer := Writer(connect(address))).write()

    def reconnect():
        writer.rb.close()
        writer.rb = connect(address, pipeline=True)
        writer.prepare()

    with leaking_nothing():
        reconnect()
        for _ in at_each_point(writer.write):
            writer.write_next()
            reconnect()
        writer.rb.close()
    writer.check(local)


def test_second_sender_that_ctrl_c_causes_sends_nothing(served, monkeypatch):
    def transmit_late(self, sent):
        is_sending.set()
        time.sleep(0.5)  # for another sender to take the same writes
        return transmit(self, sent)

    local, address = served()
    is_sending, transmit = threading.Event(), pipeline.Pipeline._transmit
    with connect(address, pipeline=True) as rb:
        rb.extend(batch([0]))
        rb.flush(SOON)
        rb.storage._rows.store._pipeline._has_sender = False  # as if Ctrl-C had come before this
        monkeypatch.setattr(pipeline.Pipeline, "_transmit", transmit_late)
        rb.extend(batch([1]))
        assert is_sending.wait(SOON)
        rb.extend(batch([2]))
    assert ids_in(local[:]) == [0, 1, 2]


def test_write_that_ctrl_c_left_in_a_full_pipeline_holds_up_no_other(served, monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_BATCHES", 1)
    local, address = served()
    with connect(address, pipeline=True) as rb:
        (writer := Writer(rb)).write()
        writer.prepare()
        for _ in at_each_point(writer.write):
            writer.write_next()
            rb.flush(SOON)
            writer.prepare()
    writer.check(local)


def test_dropped_handle_sends_its_rows_and_ends_its_thread(served):
    local, address = served()
    connect(address).close()
    with leaking_nothing():
        connect(address, pipeline=True).add(batch(1))
    assert len(local) == 1


def test_ctrl_c_does_not_hide_lost_rows(served):
    local, address = served()
    (rb := connect(address, pipeline=True)).extend(row := batch([0]))
    rb.flush()
    local.shutdown()
    errors = []

    def flush():
        try:
            rb.flush(SOON)
        except RuntimeError as error:
            errors.append(error)

    rb.extend(row)
    for place in at_each_point(flush):
        flush()
        assert len(errors) == 1, place
        errors.clear()
        rb.extend(row)


def test_ctrl_c_in_a_large_write(served, processes):
    local, address = served(2)

    def write():
        (rb := connect(address)).add(row := {"pixels": np.ones(1_200_000, np.uint8)})
        threads = usage()[1]
        for _ in at_each_point(lambda: rb.add(row)):
            rb.add(row, timeout=SOON)
        wait_for(lambda: usage()[1] <= threads, SOON)

    processes.call(write)
    assert local[:]["pixels"].all()


@pytest.mark.parametrize("action", ["flush", "dumps"])
def test_handler_may_flush_in_a_pipelined_write_or_a_flush(served, tmp_path, action):
    local, address = served()

    def handler():
        rb.flush(SOON) if action == "flush" else rb.dumps(tmp_path)
        writer.check(local if action == "flush" else trl_shared.load(tmp_path))

    with connect(address, pipeline=True) as rb:
        (writer := Writer(rb)).write()
        writer.prepare()
        for _ in at_each_point(lambda: (writer.write(), rb.flush(SOON)), handler):
            writer.write_next()
            writer.prepare()
    writer.check(local)


def test_flush_in_a_handler_wakes_an_idle_sender(served):
    local, address = served()
    with connect(address, pipeline=True) as rb:
        (writer := Writer(rb)).write()
        writer.prepare()
        rb.flush(SOON)
        for _ in at_each_point(writer.write, lambda: rb.flush(SOON), only_ours=True):
            rb.flush(SOON)  # a busy sender would find the next write without being woken
            writer.check(local)
            writer.prepare()


def test_handler_may_close_in_a_pipelined_write(served):
    local, address = served()

    def reconnect():
        writer.rb = connect(address, pipeline=True)
        writer.write_next()
        writer.rb.flush(SOON)
        writer.prepare()

    def write():
        with contextlib.suppress(ValueError):
            writer.write()

    connect(address).close()
    with leaking_nothing():
        writer = Writer(None)
        reconnect()
        for _ in at_each_point(write, lambda: writer.rb.close()):
            writer.check(local)
            reconnect()
        writer.rb.close()


def test_write_that_is_queued_as_an_earlier_one_fails_is_dropped_too(served):
    local, address = served(100)
    rb = connect(address, pipeline=True)
    rb.extend(good := batch([0]))
    rb.flush()
    queue, go_on = rb.storage._rows.store._pipeline, threading.Semaphore(0)
    transmit = queue._transmit

    def refuse_one(writes):
        queue._transmit = transmit
        assert go_on.acquire(timeout=DEADLINE)
        return RuntimeError("refused")

    def queue_one_to_fail():
        queue._transmit = refuse_one
        rb.extend(good)
        wait_for(lambda: queue._in_flight)

    def fail():
        go_on.release()
        wait_for(lambda: not queue._queue)

    def write():
        with contextlib.suppress(RuntimeError):
            rb.extend(good)

    queue_one_to_fail()
    for place in at_each_point(write, fail):
        with contextlib.suppress(RuntimeError):
            rb.flush(SOON)
        assert len(local) == 1, place
        queue_one_to_fail()
    fail()


def test_ctrl_c_on_shards(served):
    (first, second), addresses = zip(served(), served(), strict=True)
    first.add(batch(1)), second.add(batch(2))
    connect(addresses).close()
    with leaking_nothing(), connect(addresses, timeout=SOON) as rb:
        for place in at_each_point(lambda: len(rb)):
            assert len(rb) == 2, place


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_ctrl_c_in_connecting_or_closing(served):
    _, address = served()
    (rb := connect(address)).add(batch(1))
    link = rb.storage._rows.store.session.link
    link.close()
    with leaking_nothing():
        for place in at_each_point(lambda: (rb.write_count, link.close())):
            assert rb.write_count == 1, place
            link.close()


def test_ctrl_c_in_closing_a_pipelined_handle(served):
    local, address = served()
    connect(address).close()

    def reconnect():
        writer.rb = connect(address, pipeline=True)
        writer.write_next()

    with leaking_nothing():
        writer = Writer(None)
        reconnect()
        for _ in at_each_point(lambda: writer.rb.close()):
            with contextlib.suppress(ValueError):  # it says that the rows were lost
                writer.rb.close()
                writer.rb.flush(SOON)
                assert ids_in(local[-1:]) == writer.accepted[-1:]
            reconnect()


def test_ctrl_c_in_serving_waiting_or_closing():
    ring, servers = SharedReplayBuffer(8).storage._rows.store, []

    def serve_and_close():
        servers.append(on_address(ring, {}, 0, None, False))
        servers[0].wait(0)
        servers[0].close()

    with leaking_nothing():
        for _ in at_each_point(serve_and_close):
            while servers:
                servers.pop().close()


def test_handler_may_close_a_server_that_is_waiting_or_closing(serve):
    servers = [serve()]
    for _ in at_each_point(
        lambda: (servers[-1].wait(0.001), servers[-1].close()), lambda: servers[-1].close()
    ):
        assert servers[-1].wait(0)
        servers.append(serve())


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("is_pipelined", [False, True], ids=["direct", "pipelined"])
def test_close_beside_other_threads(served, shards, is_pipelined):
    buffers, addresses = zip(*(served() for _ in range(shards)), strict=True)
    for local in buffers:
        local.add(batch(0))
    connect(addresses).close()

    def repeat(call):
        for count in itertools.count():
            try:
                call()
            except ValueError as error:
                return count, str(error)

    def close_beside_them():
        rb, row = connect(addresses, pipeline=is_pipelined), batch([1])
        before = sum(local.write_count for local in buffers)
        calls = [lambda: rb.extend(row)] * 2 + [lambda: rb.sample(4), rb.stats]
        with ThreadPoolExecutor(len(calls)) as pool:
            outcomes = pool.map(repeat, calls, timeout=DEADLINE)
            wait_for(lambda: sum(local.write_count for local in buffers) > before + 5)
            rb.close()
            counts, errors = zip(*outcomes, strict=True)
        assert set(errors) == {"this handle on the buffer is closed; attach or unpickle another"}
        assert sum(local.write_count for local in buffers) == before + sum(counts[:2])
        return rb

    with leaking_nothing():
        _closed = [close_beside_them() for _ in range(15)]
