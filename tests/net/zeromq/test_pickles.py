"""A served buffer that is pickled to another machine goes by the network."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from torchrl.data import TensorDictPrioritizedReplayBuffer

import trl_shared
from tests.hogwild.test_parameters import network
from tests.offline import check_offline, configure_ray
from tests.replay.rows import batch, ids_in
from tests.rpc.hosts import Cluster, can_make_hosts, here
from trl_shared import SharedReplayBuffer, SharedStorage
from trl_shared.hogwild import SharedParameters

pytestmark = pytest.mark.skipif(not can_make_hosts(), reason="needs namespaces")

RAY = Path(sys.executable).with_name("ray")
# Everything that Ray starts ends with the first process of this namespace.
ALONE = "unshare", "--pid", "--kill-child", "--mount-proc"
NODE = "--num-cpus=1", "--object-store-memory=80000000", "--disable-usage-stats", "--block"


@pytest.mark.parametrize("address", ["10.0.0.1:0", "0.0.0.0:0"])
def test_pickle_carries_the_way_and_the_token(address):
    def serve():
        here.rb = TensorDictPrioritizedReplayBuffer(storage=SharedStorage(8), alpha=1, beta=1)
        weights = SharedParameters(network(3))
        server = trl_shared.rpc.serve(here.rb, address, token="its own", encrypt=True)
        trl_shared.rpc.serve(weights, server.address, token="its own", encrypt=True)
        return pickle.dumps((here.rb, weights))

    def use(pickled, row):
        rb, weights = pickle.loads(pickled)
        rb.add(batch(row))
        assert "priority_weight" in rb.sample(2)
        assert weights.pull(network()) == 0
        return rb.transport, pickle.dumps((rb, weights))

    with Cluster(["buffer", "actor"], None) as hosts:
        near, pickled = hosts.buffer(use, hosts.buffer(serve), 1)
        assert (near, hosts.actor(use, pickled, 2)[0]) == ("shm", "network")
        assert hosts.buffer(lambda: ids_in(here.rb[:])) == [1, 2]


def drive():
    import ray

    @ray.remote(num_cpus=0)
    class Actor:
        def __init__(self, rb):
            self.rb = rb

        def write(self, row):
            self.rb.add(batch(row))
            return self.rb.transport

    check_offline()
    ray.init(address="10.0.0.1:6379", _node_ip_address="10.0.0.1")
    rb = SharedReplayBuffer(8)
    with trl_shared.rpc.serve(rb, "10.0.0.1:0"):
        actors = [Actor.options(resources={f"node:10.0.0.{n}": 0.1}).remote(rb) for n in (1, 2)]
        ways = ray.get([actor.write.remote(n) for n, actor in enumerate(actors)], timeout=150)
    print(ways, sorted(ids_in(rb[:])))


@pytest.mark.slow
def test_two_node_ray_cluster():
    pytest.importorskip("ray")
    head = f"{RAY} start --head --node-ip-address=10.0.0.1 --include-dashboard=false"
    driver = f"{sys.executable} -c 'from {__name__} import drive; drive()'"
    script = f"{head} {' '.join(NODE[:-1])} >&2 && {driver}"
    worker = [RAY, "start", "--address=10.0.0.1:6379", "--node-ip-address=10.0.0.2", *NODE]

    def configure(folder):
        configure_ray(folder)
        os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1", RAY_AUTH_TOKEN="ab" * 16)

    def start_worker():
        here.worker = subprocess.Popen([*ALONE, *worker], stdout=subprocess.DEVNULL)

    def run_head():
        done = subprocess.run([*ALONE, "sh", "-c", script], capture_output=True, timeout=240)
        return done.stdout.decode(), done.stderr.decode()

    with Cluster(["buffer", "actor"], None) as hosts:
        folder = hosts.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        for host in hosts.members.values():
            host(configure, folder)
        hosts.actor(start_worker)
        try:
            output, errors = hosts.buffer.start(run_head).result(250)
        finally:
            hosts.actor(lambda: here.worker.kill())
    assert "['shm', 'network'] [0, 1]" in output, errors
