"""Hosts that have IPv6 alone."""

import pickle

import pytest

import trl_shared
from tests.net.zeromq.conftest import connect
from tests.replay.rows import batch, ids_in
from tests.rpc.hosts import Cluster, can_make_hosts, here, shell

pytestmark = pytest.mark.skipif(not can_make_hosts(), reason="needs namespaces")


@pytest.fixture
def hosts(tmp_path):
    (names := tmp_path / "hosts").write_text("127.0.0.1 localhost\n::1 localhost\nfd00::1 buffer\n")
    with Cluster(["buffer", "actor"], None) as cluster:
        for number, host in enumerate(cluster.members.values(), 1):
            host(shell, f"mount --bind {names} /etc/hosts; ip -4 addr flush scope global")
            host(shell, "ip -4 addr flush dev lo")
            for prefix in ("fd00", "fe80"):
                host(shell, f"ip addr add {prefix}::{number}/64 dev eth0 nodad")
        yield cluster


def serve(address):
    here.rb = trl_shared.SharedReplayBuffer(8)
    return trl_shared.rpc.serve(here.rb, address).address, pickle.dumps(here.rb)


@pytest.mark.parametrize(
    ("host", "way"),
    [
        *[(host, "[fd00::1]") for host in ("[::]", "*", "[fd00::1]")],
        *[(host, host) for host in ("buffer", "[fe80::1%eth0]")],
    ],
)
def test_address_and_pickle_reach_the_server(hosts, host, way):
    pickled = hosts.buffer(serve, f"{host}:29500")[1]
    hosts.actor(lambda: connect(f"{way}:29500", timeout=10).add(batch(1)))
    hosts.actor(lambda: pickle.loads(pickled).add(batch(2), timeout=10))
    assert hosts.buffer(lambda: ids_in(here.rb[:])) == [1, 2]


@pytest.mark.parametrize("address", [29500, "localhost:29500"])
def test_loopback(hosts, address):
    assert hosts.buffer(serve, address)[0] == "[::1]:29500"
    assert hosts.buffer(lambda: len(connect(address, timeout=10))) == 0
