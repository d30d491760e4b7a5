"""A pytest plugin that makes the buffers of tests/replay remote ones, by the TRANSPORT given.

A forked child cannot use a torch RPC group, and would write to another shard than its parent, so
in those two cases threads stand in for other processes.
"""

import concurrent.futures
import os
import tempfile
import threading
from pathlib import Path

import pytest

import trl_shared
from tests.processes import DEADLINE, Processes
from tests.replay import conftest
from tests.rpc.hosts import Member, here, join_group

WORKERS = "buffer0", "buffer1"
LIMITS = "samples_per_insert", "min_size", "tolerance", "consume_after_n_samples"

IN_GROUP = os.environ["TRANSPORT"] == "group"

members = []


def _serve(size, options):
    here.servers = getattr(here, "servers", [])
    rb = trl_shared.SharedReplayBuffer(size, **options)
    here.servers.append(trl_shared.rpc.serve(rb) if IN_GROUP else trl_shared.rpc.serve(rb, 0, "t"))
    while len(here.servers) > 8:
        here.servers.pop(0).close()
    return here.servers[-1].address


def connected(size, *, shards=1, **options):
    shared = {
        key: options.pop(key)
        for key in ("ndim", "compress", "heap_size", *LIMITS)
        if key in options
    }
    addresses = [member(_serve, size, shared) for member in members[:shards]]
    where = {"worker": WORKERS[:shards]} if IN_GROUP else {"address": addresses, "token": "t"}
    return trl_shared.rpc.connect(**where, transport="network", **options)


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
    conftest.WAYS.clear()
    conftest.WAYS.update(network=connected, shards=lambda *a, **k: connected(*a, shards=2, **k))
    if IN_GROUP:
        _form_group(f"{folder.name}/store")


def _form_group(store):
    for rank, member in enumerate(members):
        member.start(join_group, WORKERS[rank], rank, 3, store)
    join_group("client", 2, 3, store)
    for member in members:
        member.result()


def _awaits_a_reply(pid):
    return "poll" in Path(f"/proc/{pid}/wchan").read_text()


@pytest.fixture(autouse=True)
def _remote_buffers(request, monkeypatch):
    if IN_GROUP or "shards" in request.node.name:
        monkeypatch.setattr(Processes, "start", lambda _, work, *args, **__: Thread(work, args))
    elif hasattr(request.module, "is_asleep_on_a_futex"):
        monkeypatch.setattr(request.module, "is_asleep_on_a_futex", _awaits_a_reply)
    if isinstance(getattr(request.module, "SharedReplayBuffer", None), type):
        monkeypatch.setattr(request.module, "SharedReplayBuffer", connected)
