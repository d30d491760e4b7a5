"""Servers that make remote buffers with `SharedReplayBuffer`'s arguments."""

import concurrent.futures
import contextlib
import os
import tempfile
import threading

import trl_shared
from tests.processes import DEADLINE, wait_channel
from tests.replay.conftest import SETTINGS
from tests.rpc.hosts import Member, here, join_group

WORKERS = "buffer0", "buffer1"
LIMITS = "samples_per_insert", "min_size", "tolerance", "consume_after_n_samples"
SERVERS_KEYWORDS = *SETTINGS, *LIMITS
TOKEN = "t"


def _use_folder(folder):
    os.environ["TRL_SHARED_DIR"], here.servers = folder, []


def _serve(size, options, in_group):
    here.rb = trl_shared.SharedReplayBuffer(size, **options)
    here.servers.append(trl_shared.rpc.serve(here.rb, *(() if in_group else (0, TOKEN))))
    while len(here.servers) > 8:
        here.servers.pop(0).close()
    return here.servers[-1].address


class Servers(contextlib.ExitStack):
    """Two processes that serve on addresses, or in a torch RPC group with this one."""

    def __init__(self, in_group):
        super().__init__()
        folder = self.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        self._members, self._in_group, self._places = [Member() for _ in WORKERS], in_group, {}
        self.buffers_made = 0
        for member in self._members:
            self.callback(member.kill)
            member(_use_folder, folder)
        if in_group:
            self._form_group(f"{folder}/store")

    def _form_group(self, store):
        for rank, member in enumerate(self._members):
            member.start(join_group, WORKERS[rank], rank, 3, store)
        join_group("client", 2, 3, store)
        for member in self._members:
            member.result()

    def make(self, size, *, shards=1, name=None, **options):
        self.buffers_made += 1
        theirs = {key: options.pop(key) for key in SERVERS_KEYWORDS if key in options}
        if name:  # those who attach go by the creator's settings
            theirs |= {key: options[key] for key in ("sampler", "priority_key") if key in options}
        addresses = [
            serve(_serve, size, theirs, self._in_group) for serve in self._members[:shards]
        ]
        self._places[name] = (
            {"worker": WORKERS[:shards]}
            if self._in_group
            else {"address": addresses, "token": TOKEN}
        )
        return self.attach(name, **options)

    def attach(self, name, **options):
        return trl_shared.rpc.connect(**self._places[name], transport="network", **options)

    def call_with_buffer(self, function):
        """Calls it in the first server, with the buffer that was made last."""
        return self._members[0](lambda: function(here.rb))


class Thread:
    """Stands in for a `Child`."""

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


def awaits_a_reply(pid):
    place = wait_channel(pid)
    return "wait_woken" in place or "sk_wait_data" in place or "poll" in place


def sleeps_between_polls(pid):
    """As a waiter on shards does. Python 3.10 sleeps in `select`."""
    place = wait_channel(pid)
    return "nanosleep" in place or "select" in place
