"""Servers and clients that run short of descriptors, threads or address space."""

import contextlib
import errno
import itertools
import logging
import os
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import trl_shared
from tests.net.zeromq.conftest import connect
from tests.processes import DEADLINE, wait_for
from tests.rpc.hosts import Member, here
from trl_shared import SharedReplayBuffer


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def leave_descriptors(spare):
    """Lowers the hard limit too, so this is for a child."""
    limit = max(map(int, os.listdir("/proc/self/fd"))) + 100
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    held = []
    with contextlib.suppress(OSError):
        while True:
            held.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(spare):
        os.close(held.pop())
    return held


def leave_address_space(spare):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (4 << 20) * spare,) * 2)


def leave_threads(spare):
    os.setuid(60_000 + os.getpid() % 1000)  # root has no such limit
    resource.setrlimit(resource.RLIMIT_NPROC, (1 + spare,) * 2)


@pytest.fixture
def host():
    yield (member := Member())
    member.kill()


def serve_here(name=None):
    here.rb = SharedReplayBuffer(100, name=name)
    return trl_shared.rpc.serve(here.rb, 0).address


def test_server_raises_its_soft_limit(host):
    def serve():
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors() + 20, hard))
        return serve_here()

    address = host(serve)
    assert not any(map(len, [connect(address, timeout=5) for _ in range(40)]))


def test_full_server_says_so_serves_its_clients_and_recovers(host, tmp_path):
    def serve():
        logging.getLogger("trl_shared").addHandler(logging.FileHandler(tmp_path / "log"))
        address = serve_here()
        leave_descriptors(80)
        return address

    def connect_until_refused():
        for _ in range(80):
            clients.append(connect(address, timeout=1))

    clients = [first := connect(address := host(serve))]
    with pytest.raises(ConnectionError, match=r"no file descriptors to spare; raise `ulimit -n`"):
        connect_until_refused()
    assert (tmp_path / "log").read_text().count("refuses new connections") == 1
    # ZeroMQ spins for as long as a connection waits to be accepted.
    port = f":{int(address.rpartition(':')[2]):04X}"
    table = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    assert [row[4][9:] for row in table if row[1].endswith(port) and row[3] == "0A"] == ["0" * 8]

    first.add({"note": "the first text"})
    assert list(first.sample(1)["note"]) == ["the first text"]
    while clients[1:]:
        clients.pop().close()
    assert len(connect(address)) == 1


def test_request_that_finds_no_descriptor_is_retried(host):
    rb = connect(host(serve_here), timeout=1)
    rb.stats()
    host(lambda: setattr(here, "held", leave_descriptors(0)))
    with pytest.raises(ConnectionError, match="no file descriptors to spare"):
        rb.add({"note": "refused"})
    with ThreadPoolExecutor() as pool:
        adding = pool.submit(rb.add, {"note": "kept"})
        host(lambda: list(map(os.close, here.held)))
        adding.result(DEADLINE)
    assert list(rb[:]["note"]) == ["kept"]


@pytest.mark.parametrize("leave", [leave_descriptors, leave_address_space, leave_threads])
@pytest.mark.parametrize("call", ["serve", "connect"])
@pytest.mark.slow
def test_shortage_is_an_error_with_a_remedy_and_leaks_nothing(processes, command, leave, call):
    if leave is leave_threads and (call == "serve" or os.geteuid()):
        pytest.skip("needs another user, who could not open the buffer to serve it")
    address = command("run", "--max-size=8", "--encrypt").address  # so clients use libzmq
    rb = trl_shared.attach("run")
    row = {"pixels": np.zeros(1_200_000, np.uint8)}  # sent with no copy
    connect(address).add(row)

    def attempt(spare):
        before = descriptors()
        held = leave(spare) or []
        try:
            if call == "serve":
                trl_shared.rpc.serve(rb, 0).close()
            else:
                connect(address).add(row)
        except OSError as error:
            for descriptor in held:
                os.close(descriptor)
            wait_for(lambda: len(os.listdir("/proc/self/task")) == 1, 10)
            return error, descriptors() - before
        return None, 0

    for spare in itertools.count():
        error, leaked = processes.call(attempt, spare)
        if error is None:
            break
        assert error.errno in (errno.EMFILE, errno.EAGAIN)
        assert ("`ulimit -" in str(error), leaked) == (True, 0)
    assert spare > 0
    for more in range(1, 4):
        processes.call(attempt, spare + more)
