"""Clients come and go."""

import itertools
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from torch.utils.data import DataLoader
from torchrl.data import tensordict_collate

import trl_shared
from tests.hogwild.test_parameters import network, value_of
from tests.net.zeromq.conftest import connect
from tests.processes import DEADLINE, is_stopped, output_of, wait_for
from tests.replay.rows import batch, ids_in
from trl_shared import SharedReplayBuffer
from trl_shared.hogwild import SharedParameters
from trl_shared.net.server import pending


def write(rb, first, batches=50):
    for start in range(first, first + 2 * batches, 2):
        rb.extend(batch([start, start + 1]))


def write_for_ever(address):
    with connect(address, batch_size=64) as rb:
        for start in itertools.count(0, 40):
            rb.extend(batch(range(start, start + 40)))
            rb.sample()


def test_client_may_start_first(serve, processes):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    with pytest.raises(TimeoutError, match="cannot be reached"):
        connect(port, timeout=0)
    early = processes.start(lambda: write(connect(port), 0, 1))
    time.sleep(0.3)
    serve(rb := SharedReplayBuffer(8), port)
    early.result()
    assert ids_in(rb[:]) == [0, 1]


@pytest.mark.usefixtures("warm_spawn")
def test_one_handle_in_threads_forks_spawns_and_loader_workers(command, processes):
    rb = connect(command("run", "--max-size=1000").address, batch_size=4)
    write(rb, 0)
    methods = enumerate(["fork", "fork", "spawn"], 1)
    children = [processes.start(write, rb, 100 * n, method=method) for n, method in methods]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, [rb] * 4, range(400, 800, 100), timeout=DEADLINE))
    for child in children:
        child.result()
    assert sorted(ids_in(rb[:])) == list(range(800))
    options = {"num_workers": 2, "collate_fn": tensordict_collate, "timeout": DEADLINE}
    loader = DataLoader(rb.as_dataset(num_batches=6), None, **options)
    assert len({tuple(ids_in(rows)) for rows in loader}) == 6


def test_killed_and_paused_clients_harm_nobody_and_leave_nothing(command, processes):
    served = command("run", "--max-size=1000")
    rb, descriptors = connect(served.address, timeout=5), f"/proc/{served.process.pid}/fd"
    rb.extend(batch(range(40)))  # the server takes its token
    before = len(os.listdir(descriptors))
    for _ in range(10):
        written, victim = rb.write_count, processes.start(write_for_ever, served.address)
        wait_for(lambda written=written: rb.write_count > written + 200)
        victim.pause()
        rb.extend(batch(range(40)))
        assert len(ids_in(rb[:])) >= 200
        victim.kill()
    assert rb.write_count % 40 == 0
    wait_for(lambda: len(os.listdir(descriptors)) <= before)


def test_waiting_writers_hold_a_bounded_number_of_bytes(serve, monkeypatch):
    monkeypatch.setattr(pending, "MAX_PENDING_BYTES", 2500)
    server = serve(queue := SharedReplayBuffer(1, consume_after_n_samples=1, batch_size=1))
    rb, rows = connect(server.address), [{"x": np.full(1000, n, np.uint8)} for n in range(6)]
    with ThreadPoolExecutor(6) as threads:
        added = threads.map(lambda row: rb.add(row, timeout=DEADLINE), rows)
        wait_for(lambda: len(server._service.pending._requests) == 5)
        assert sum(request.size for request in server._service.pending._requests) <= 2500
        taken = [int(queue.sample(wait=True, timeout=DEADLINE)["x"][0, 0]) for _ in rows]
        list(added)
    assert sorted(taken) == list(range(6))


def test_buffer_and_parameters_share_an_address(serve):
    first = serve(SharedReplayBuffer(8))
    serve(weights := SharedParameters(network(3)), first.address)
    rb, remote = connect(first.address), connect(first.address, kind="parameters")
    assert (len(rb), remote.pull(actor := network()), value_of(actor)) == (0, 0, 3)
    first.close()
    assert remote.publish(network(4)) == weights.pull(actor) == 1
    assert value_of(actor) == 4


def test_clients_hear_of_a_shutdown_after_the_server_has_gone(processes):
    program = """
        import trl_shared
        server = trl_shared.rpc.serve(trl_shared.SharedReplayBuffer(8), 0)
        print(server.address, flush=True)
        server.wait()
    """
    server = processes.program(program, warm=True)
    actor, learner = map(connect, [server.stdout.readline().strip()] * 2)
    learner.shutdown()
    output_of(server)
    for rb in (actor, learner):
        with pytest.raises(RuntimeError, match="shut down"):
            rb.add(batch(1))
        assert not rb.is_alive


def test_ctrl_c_ends_a_call_and_its_late_reply_is_dropped(command, processes):
    served = command("run", "--max-size=8")

    def interrupted(rb):
        write(rb, 0, 1)
        os.kill(served.process.pid, signal.SIGSTOP)
        wait_for(lambda: is_stopped(served.process.pid))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            rb.add(batch(2))
        os.kill(served.process.pid, signal.SIGCONT)
        return ids_in(rb[:2])

    assert processes.call(interrupted, connect(served.address)) == [0, 1]


def test_no_reply_is_dropped_when_round_trips_are_quick(processes):
    def ask():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        with trl_shared.rpc.serve(SharedReplayBuffer(8), 0) as server:
            for _ in range(30):
                with connect(server.address, timeout=10) as rb:
                    assert not any(len(rb) for _ in range(300))

    processes.call(ask)


def test_silent_server_does_not_pass_for_the_end_of_a_queue(command):
    (queue := SharedReplayBuffer(8, name="run", consume_after_n_samples=1)).extend(batch([1, 2]))
    queue.shutdown()
    served = command("run")
    batches = iter(connect(served.address, batch_size=1, timeout=1))
    assert ids_in(next(batches)) == [1]
    os.kill(served.process.pid, signal.SIGSTOP)
    wait_for(lambda: is_stopped(served.process.pid))
    with pytest.raises(ConnectionError, match="may have been lost"):
        next(batches)


def test_pickle_keeps_its_way_while_any_server_is_open(serve):
    rb = trl_shared.SharedReplayBuffer(4)
    alone = rb.storage._rows.store.__reduce__()[0]
    first, second = serve(rb), serve(rb)
    second.close()
    assert rb.storage._rows.store.__reduce__()[0] is not alone
    first.close()
    assert rb.storage._rows.store.__reduce__()[0] is alone


def test_pipelined_flush_takes_an_endless_timeout(serve):
    with connect(serve().address, pipeline=True) as rb:
        for row in range(50):
            rb.extend(batch([row]), timeout=float("inf"))
        rb.flush(float("inf"))
        assert len(rb) == 50


def test_wait_on_shards_is_counted(serve):
    shards = [serve(trl_shared.SharedReplayBuffer(8, samples_per_insert=1)) for _ in range(2)]
    with connect([shard.address for shard in shards]) as rb:
        with pytest.raises(TimeoutError):
            rb.sample(2, wait=True, timeout=1)
        assert rb.stats()["sample_wait_count"] == 1
