"""A pytest plugin that makes the buffers of tests/replay remote ones, in a real torch RPC group.

A forked child cannot use the group, so threads stand in for the tests' other processes.
"""

import concurrent.futures
import os
import tempfile
import threading

import pytest

import trl_shared
from tests.processes import DEADLINE, Processes
from tests.replay import conftest
from tests.rpc.hosts import Member, here, join_group

WORKERS = "buffer0", "buffer1"
LIMITS = "samples_per_insert", "min_size", "tolerance", "consume_after_n_samples"

members = []


def _serve(size, options):
    here.servers = getattr(here, "servers", [])
    here.servers.append(trl_shared.rpc.serve(trl_shared.SharedReplayBuffer(size, **options)))
    while len(here.servers) > 8:
        here.servers.pop(0).close()


def connected(size, *, shards=1, **options):
    shared = {key: options.pop(key) for key in ("ndim", *LIMITS) if key in options}
    for member in members[:shards]:
        member(_serve, size, shared)
    return trl_shared.rpc.connect(worker=WORKERS[:shards], transport="network", **options)


class Thread:
    def __init__(self, function, args):
        self._future = concurrent.futures.Future()
        self.process = threading.Thread(target=self._run, args=(function, args), daemon=True)
        self.process.start()
        self.pid = self.process.native_id

    def _run(self, function, args):
        try:
            self._future.set_result(function(*args))
        except Exception as error:
            self._future.set_exception(error)

    def result(self):
        return self._future.result(DEADLINE)


def pytest_configure(config):
    folder = tempfile.TemporaryDirectory(dir="/dev/shm")
    os.environ["TRL_SHARED_DIR"] = folder.name
    members.extend(Member() for _ in WORKERS)
    for cleanup in (folder.cleanup, *(member.kill for member in members)):
        config.add_cleanup(cleanup)
    for rank, member in enumerate(members):
        member.start(join_group, WORKERS[rank], rank, 3, f"{folder.name}/store")
    join_group("client", 2, 3, f"{folder.name}/store")
    for member in members:
        member.result()

    conftest.WAYS.clear()
    conftest.WAYS.update(network=connected, shards=lambda *a, **k: connected(*a, shards=2, **k))
    Processes.start = lambda self, function, *args, **_: Thread(function, args)


@pytest.fixture(autouse=True)
def _remote_buffers(request, monkeypatch):
    if isinstance(getattr(request.module, "SharedReplayBuffer", None), type):
        monkeypatch.setattr(request.module, "SharedReplayBuffer", connected)
