"""Servers die, replies get lost, and links are cut."""

import itertools
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import trl_shared
from tests.net.zeromq.conftest import connect
from tests.net.zeromq.relay import Relay
from tests.processes import DEADLINE, shared_integers, wait_for
from tests.replay.rows import batch, ids_in
from tests.rpc.hosts import Cluster, can_make_hosts, here
from trl_shared import SharedReplayBuffer
from trl_shared._native import core
from trl_shared.net import frames
from trl_shared.rpc import session


def write_until_told(address, number, stop, pipeline):
    with connect(address, pipeline=pipeline) as rb:
        for count in itertools.count(0, 2):
            if stop[0]:
                return count
            rb.extend(batch([10**6 * number + count, 10**6 * number + count + 1]))
            time.sleep(0.0002)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "term"])
@pytest.mark.slow
def test_every_row_goes_in_once_and_in_order_across_restarts(command, processes, ending):
    served, stop, choice = command("run", "--max-size=500000"), shared_integers(1), random.Random(0)
    writers = [processes.start(write_until_told, served.address, n, stop, n > 1) for n in range(4)]
    rb = trl_shared.attach("run")
    for _ in range(8):
        goal = rb.write_count + choice.randrange(500, 3000)
        wait_for(lambda goal=goal: rb.write_count > goal)
        served.process.send_signal(ending)
        served.process.wait(DEADLINE)
        served.start()
    stop[0] = True
    counts, ids = [writer.result() for writer in writers], ids_in(rb[:])
    for number, count in enumerate(counts):
        assert [row % 10**6 for row in ids if row // 10**6 == number] == list(range(count))


@pytest.mark.parametrize("meanwhile", ["nothing", "queue is full", "shutdown"])
def test_write_whose_reply_is_lost_goes_in_once(serve, meanwhile):
    local = SharedReplayBuffer(3, consume_after_n_samples=1 if "queue" in meanwhile else None)
    with Relay(serve(local).address) as relay:
        (rb := connect(relay.address)).add(batch(0))
        relay.lose_reply_to("append_one", local.shutdown if meanwhile == "shutdown" else bool)
        assert rb.extend(batch([1, 2]), timeout=5).tolist() == [1, 2]
        assert relay.requests("append_one") == 3
    assert local.write_count == 3


def test_past_the_window_a_lost_reply_is_reported_and_a_new_write_is_not(serve):
    server = serve(local := SharedReplayBuffer(8))

    def take_the_receipt_over():
        local.storage._rows.store.count(core.REMOTE_WRITERS, core.RECEIPTS - 1)
        connect(server.address).add(batch(9))

    with Relay(server.address) as relay:
        (rb := connect(relay.address)).add(batch(0))
        take_the_receipt_over()
        rb.add(batch(1))
        relay.lose_reply_to("append_one", take_the_receipt_over)
        with pytest.raises(ConnectionError, match="outcome of this write is unknown"):
            rb.add(batch(2))
        rb.add(batch(3))
    assert ids_in(local[:]) == [0, 9, 1, 2, 9, 3]


def test_what_must_not_happen_twice_is_reported(serve):
    (queue := SharedReplayBuffer(8, consume_after_n_samples=1)).extend(batch([1, 2, 3]))
    with Relay(serve(queue).address) as relay:
        rb = connect(relay.address, batch_size=1)
        relay.lose_reply_to("uniform")
        with pytest.raises(ConnectionError, match="may have been lost"):
            rb.sample()
        assert ids_in(rb.sample()) == [2]
        relay.lose_reply_to("restart", lambda: queue.add(batch(4)))
        with pytest.raises(ConnectionError, match="unknown"):
            rb.empty()
        assert ids_in(rb.sample()) == [4]


def test_idle_and_waiting_clients_carry_on(command, processes):
    served = command("run", "--max-size=8")
    rb = connect(served.address)
    waiter = processes.start(lambda: ids_in(rb.sample(1, wait=True, timeout=DEADLINE)))
    wait_for(lambda: rb.storage._rows.store.count(core.SAMPLE_WAITS))
    served.kill()
    served.start()
    rb.empty()
    rb.add(batch(5))
    assert waiter.result() == [5]


def test_restart_on_another_buffer_is_an_error(serve):
    rb = connect((server := serve()).address, timeout=1)
    server.close()
    serve(other := SharedReplayBuffer(1000), server.address)
    with pytest.raises(ConnectionError, match="connect again"):
        rb.add(batch(1))
    assert len(other) == 0


@pytest.mark.parametrize("pipeline", [False, True])
def test_client_waits_for_a_closed_server_whose_port_still_answers(serve, monkeypatch, pipeline):
    # A server that is ending answers for a moment after it has let go of its buffers.
    monkeypatch.setattr(session, "_RESERVING", 0)
    address = serve().address
    server = serve(local := SharedReplayBuffer(8), address)
    with Relay(address) as relay, ThreadPoolExecutor() as pool:
        (rb := connect(relay.address, pipeline=pipeline)).add(batch(0))
        rb.flush()
        server.close()
        writing = pool.submit(lambda: (rb.add(batch(1)), rb.flush()))
        wait_for(
            lambda: writing.done() or relay.seen.count(frames.reply_header(frames.CLOSING, [])) > 2
        )
        serve(local, address)
        writing.result(DEADLINE)
    assert ids_in(local[:]) == [0, 1]


def test_server_with_another_buffer_that_goes_again_does_not_shorten_the_wait(serve, monkeypatch):
    monkeypatch.setattr(session, "_RESERVING", 1.5)
    server = serve(local := SharedReplayBuffer(8))
    with Relay(server.address) as relay, ThreadPoolExecutor() as pool:
        rb = connect(relay.address)
        server.close()
        with serve(address=server.address):
            writing = pool.submit(rb.add, batch(1))
            wait_for(lambda: b"connect again" in relay.seen)
        time.sleep(2)
        serve(local, server.address)
        writing.result(DEADLINE)
    assert ids_in(local[:]) == [1]


def test_forked_child_does_not_keep_a_dead_servers_port(serve, processes):
    shared, local = shared_integers(2), SharedReplayBuffer(8)

    def serve_and_fork():
        port = int(trl_shared.rpc.serve(local, 0).address.rpartition(":")[2])
        shared[0] = port
        wait_for(lambda: len(local))
        if child := os.fork():
            shared[1] = child
        time.sleep(DEADLINE)
        os._exit(0)

    server = processes.start(serve_and_fork)
    wait_for(lambda: shared[0])
    (rb := connect(shared[0], timeout=10)).add(batch(1))
    wait_for(lambda: shared[1])
    try:
        len(rb), time.sleep(0.2)
        os.kill(server.pid, signal.SIGKILL)
        os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOWAIT)
        serve(local, shared[0])
        assert rb.add(batch(2)) == 1
    finally:
        os.kill(shared[1], signal.SIGKILL)


@pytest.mark.slow
def test_slow_lossy_link_that_is_cut_and_mended():
    host = "10.0.0.1" if can_make_hosts() else "127.0.0.1"

    def timed(call):
        start = time.monotonic()
        with pytest.raises(TimeoutError) as caught:
            call()
        return time.monotonic() - start < 5, "unknown" in str(caught.value)

    def join(address):
        here.rb = connect(address, timeout=DEADLINE, batch_size=1)
        here.hasty = connect(address, timeout=2)
        for start in range(0, 60, 2):
            here.rb.extend(batch([start, start + 1]))

    with Cluster(["buffer0", "actor"], None, delay=0.005, loss=0.02) as hosts:
        address = hosts.buffer0(
            lambda: trl_shared.rpc.serve(SharedReplayBuffer(100), f"{host}:0").address
        )
        hosts.actor(join, address)
        hosts.cut()
        assert hosts.actor(timed, lambda: here.rb.add(batch(60), timeout=1)) == (True, True)
        assert hosts.actor(timed, lambda: here.rb.sample(wait=True, timeout=1)) == (True, False)
        assert hosts.actor(timed, lambda: len(here.hasty)) == (True, False)
        hosts.actor.start(lambda: here.rb.add(batch(61)))
        hosts.mend()
        hosts.actor.result()
        ids = hosts.actor(lambda: ids_in(here.rb[:]))
        assert ids in ([*range(60), 61], [*range(62)])
