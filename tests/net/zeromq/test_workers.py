"""Several processes behind one address."""

import contextlib
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import trl_shared
from tests.net.zeromq.conftest import connect
from tests.net.zeromq.relay import Relay
from tests.net.zeromq.test_restarts import write_until_told
from tests.processes import DEADLINE, shared_integers, wait_for
from tests.replay.rows import batch, ids_in
from trl_shared import SharedPrioritizedSampler, SharedReplayBuffer
from trl_shared.hogwild import SharedParameters
from trl_shared.net.server.disk_sync import DiskSync


def workers_of(pid):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            parent = int((process / "stat").read_text().rpartition(")")[2].split()[1])
            if parent == pid and is_worker(process.name):
                found.append(int(process.name))
    return sorted(found)


def is_worker(pid):
    with contextlib.suppress(OSError):
        return b"server.worker" in Path(f"/proc/{pid}/cmdline").read_bytes()


def sockets_of(pid):
    return sum(os.readlink(fd).startswith("socket") for fd in Path(f"/proc/{pid}/fd").iterdir())


@pytest.mark.parametrize("encrypt", [False, True])
def test_clients_are_spread_and_see_one_buffer(serve, encrypt):
    server = serve(local := SharedReplayBuffer(100), workers=2, encrypt=encrypt)
    before = {pid: sockets_of(pid) for pid in workers_of(os.getpid())}
    clients = [connect(server.address, sampler=SharedPrioritizedSampler(eps=0)) for _ in range(30)]
    for number, rb in enumerate(clients):
        assert rb.add(batch(number)) == number
    assert [sockets_of(pid) > count for pid, count in before.items()] == [True, True]
    assert "libtorch" not in Path(f"/proc/{min(before)}/maps").read_text()
    clients[0].update_priority(torch.arange(30), torch.arange(30) == 7)
    assert all(ids_in(rb.sample(2)) == [7, 7] for rb in clients)
    with pytest.raises(PermissionError):
        connect(server.address, token="wrong")

    local.shutdown()
    assert server.wait(DEADLINE)
    server.close()
    assert not workers_of(os.getpid())
    for rb in clients:
        with pytest.raises(RuntimeError, match="shut down"):
            len(rb)


@pytest.mark.parametrize("workers", [1, 2])
def test_objects_share_the_workers_and_leave_one_by_one(serve, workers):
    first = serve(workers=workers)
    second = serve(SharedParameters(source := torch.nn.Linear(2, 2)), first.address)
    with pytest.raises(ValueError, match="workers="):
        serve(address=first.address, workers=3)
    rb = connect(first.address, kind="buffer", timeout=1)
    for number in range(3):  # the last is answered in the extension, which then waits for more
        rb.add(batch(number))
    first.close()
    with pytest.raises(ConnectionError, match="closed"):
        rb.add(batch(3))
    connect(second.address, kind="parameters").pull(target := torch.nn.Linear(2, 2))
    assert torch.equal(source.weight, target.weight)
    assert len(workers_of(os.getpid())) == (0 if workers == 1 else workers)


def test_write_on_one_worker_wakes_readers_on_all(serve):
    address = serve(SharedReplayBuffer(16, consume_after_n_samples=1), workers=3).address
    with ThreadPoolExecutor(8) as pool:
        takers = [pool.submit(connect(address).sample, 1, wait=True, timeout=30) for _ in range(8)]
        connect(address).extend(batch(range(8)))
        assert sorted(ids_in(taker.result(DEADLINE))[0] for taker in takers) == list(range(8))


def test_write_whose_worker_dies_before_it_replies_goes_in_once(serve):
    def kill_all():
        for pid in workers_of(os.getpid()):
            os.kill(pid, signal.SIGKILL)

    with Relay(serve(local := SharedReplayBuffer(8), workers=2).address) as relay:
        (rb := connect(relay.address)).add(batch(0))
        relay.lose_reply_to("append_one", kill_all)
        assert rb.add(batch(1)) == 1
        assert relay.requests("append_one") >= 3  # a retry may meet a worker that is not ready
    assert ids_in(local[:]) == [0, 1]


@pytest.mark.slow
def test_every_row_goes_in_once_and_in_order_as_workers_are_killed(command, processes):
    served, stop = command("run", "--max-size=2000000", "--workers=3"), shared_integers(1)
    writers = [processes.start(write_until_told, served.address, n, stop, n > 3) for n in range(6)]
    rb, choice = trl_shared.attach("run"), random.Random(0)
    for _ in range(10):
        goal = rb.write_count + choice.randrange(500, 3000)
        wait_for(lambda goal=goal: rb.write_count > goal and workers_of(served.process.pid)[2:])
        os.kill(choice.choice(workers_of(served.process.pid)), signal.SIGKILL)
    stop[0] = True
    counts, ids = [writer.result() for writer in writers], ids_in(rb[:])
    for number, count in enumerate(counts):
        assert [row % 10**6 for row in ids if row // 10**6 == number] == list(range(count))


def test_workers_end_with_a_killed_server_and_its_port_is_refused_until_then(command, serve):
    served = command("run", "--max-size=8", "--workers=2")
    for workers in (1, 2):
        with pytest.raises(OSError, match="use another port"):
            serve(address=served.address, workers=workers)
    rb, workers = connect(served.address), workers_of(served.process.pid)
    served.kill()
    wait_for(lambda: not any(map(is_worker, workers)))
    served.start()
    assert (len(workers), rb.add(batch(1))) == (2, 0)


def test_flush_waits_for_a_sync_that_began_after_it_on_any_worker(tmp_path):
    ring = SharedReplayBuffer(8, path=tmp_path / "rows").storage._rows.store
    first, second = DiskSync(ring), DiskSync(ring)
    earlier = second.poll(None)
    wait_for(lambda: second.poll(earlier) is None)
    since = first.poll(None)
    assert second.poll(since) == since
    wait_for(lambda: second.poll(since) is None)


@pytest.mark.parametrize("workers", [0, -1, 1.5, "2", 10**6])
def test_bad_count(serve, workers):
    with pytest.raises((TypeError, ValueError), match="workers"):
        serve(workers=workers)


def test_group_has_no_workers():
    with pytest.raises(ValueError, match="give an address"):
        trl_shared.rpc.serve(SharedReplayBuffer(8), workers=2)
