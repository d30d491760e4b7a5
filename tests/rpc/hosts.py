"""Real members of a torch RPC group, on separate hosts where this user may make them.

A host is a network namespace with its own /dev/shm. Its veth ends on one of two bridges, in one
more namespace, and a relay between the bridges delays and drops frames.
"""

import collections
import contextlib
import ctypes
import fcntl
import functools
import multiprocessing
import os
import pickle
import random
import select
import shutil
import signal
import struct
import subprocess
import time

import cloudpickle
import torch
from torch.distributed import rpc

from tests.offline import go_offline
from tests.processes import DEADLINE, can_unshare

_NEW_NET, _NEW_MOUNTS = 0x40000000, 0x20000
_TUNSETIFF, _TAP = 0x400454CA, 0x1002


class here:
    """What a member keeps from one call to the next. A class is pickled by its name."""


@functools.cache
def can_make_hosts():
    return bool(shutil.which("ip")) and can_unshare("--net", "--mount")


def shell(command):
    subprocess.run(["sh", "-ec", command], check=True, timeout=DEADLINE)


def _unshare(flags):
    assert ctypes.CDLL(None).unshare(flags) == 0


def _obey(pipe):
    torch.set_num_threads(1)
    while function := cloudpickle.loads(pipe.recv_bytes()):
        try:
            outcome = True, function()
        except BaseException as error:
            outcome = False, error
        pipe.send_bytes(pickle.dumps(outcome))


class Member:
    """A forked process that runs the functions that it is sent."""

    def __init__(self):
        self._pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=_obey, args=[theirs])
        self.process.start()
        self.pid = self.process.pid

    def start(self, function, *args):
        self._pipe.send_bytes(cloudpickle.dumps(function and functools.partial(function, *args)))
        return self

    def result(self, seconds=DEADLINE):
        assert self._pipe.poll(seconds), "the member hangs"
        returned, value = pickle.loads(self._pipe.recv_bytes())
        if not returned:
            raise value
        return value

    def __call__(self, function, *args):
        return self.start(function, *args).result()

    def kill(self):
        self.process.kill()
        self.process.join(DEADLINE)


def _make_bridges():
    _unshare(_NEW_NET)
    here.taps = [os.open("/dev/net/tun", os.O_RDWR) for _ in range(2)]
    for side, tap in zip(("near", "far"), here.taps, strict=True):
        fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH", f"tap-{side}".encode(), _TAP))
        shell(f"ip link add {side} up type bridge; ip link set tap-{side} master {side} up")


def _relay(delay, loss):
    queue, choice = collections.deque(), random.Random(0)
    while True:
        wait = max(0, queue[0][0] - time.monotonic()) if queue else None
        for tap in select.select(here.taps, [], [], wait)[0]:
            frame = os.read(tap, 1 << 16)
            if choice.random() >= loss:
                queue.append((time.monotonic() + delay, sum(here.taps) - tap, frame))
        while queue and queue[0][0] <= time.monotonic():
            os.write(*queue.popleft()[1:])


def become_host():
    go_offline()
    _unshare(_NEW_MOUNTS)
    shell("mount --make-rprivate /; mount -t tmpfs shm /dev/shm")


def join_group(name, rank, size, store, interface="lo"):
    os.environ.update(TP_SOCKET_IFNAME=interface, GLOO_SOCKET_IFNAME=interface)
    # TCP alone: TensorPipe would otherwise see that the hosts share a kernel. Few threads, so that
    # a test can use them all up.
    options = rpc.TensorPipeRpcBackendOptions(
        num_worker_threads=3, init_method=f"file://{store}", _transports=["uv"], _channels=["basic"]
    )
    rpc.init_rpc(name, rank=rank, world_size=size, rpc_backend_options=options)


class Cluster(contextlib.ExitStack):
    """Members whose names start with "buffer" are on one side of the relay, the rest opposite."""

    def __init__(self, names, store, delay=0.0, loss=0.0):
        super().__init__()
        self.members = {name: self._member() for name in names}
        if can_make_hosts():
            self._connect_hosts(delay, loss)
        if store is not None:
            self._form_group(store)

    def _form_group(self, store):
        interface = "eth0" if can_make_hosts() else "lo"
        for rank, (name, member) in enumerate(self.members.items()):
            member.start(join_group, name, rank, len(self.members), store, interface)
        for member in self.members.values():
            member.result()

    def __getattr__(self, name):
        return self.members[name]

    def _member(self):
        self.callback((member := Member()).kill)
        return member

    def _connect_hosts(self, delay, loss):
        hub = self._member()
        hub(_make_bridges)
        for number, (name, member) in enumerate(self.members.items(), 1):
            side = "near" if name.startswith("buffer") else "far"
            member(become_host)
            veth = f"ip link add to{number} up master {side} type veth peer eth0 netns {member.pid}"
            hub(shell, veth)
            address = f"ip addr add 10.0.0.{number}/24 dev eth0"
            member(shell, f"{address}; ip link set eth0 up")
        hub.start(_relay, delay, loss)
        self._hub = hub

    def cut(self):
        """Nothing more gets from one side to the other, and nobody is told."""
        os.kill((self._hub if can_make_hosts() else self.buffer0).pid, signal.SIGSTOP)

    def mend(self):
        os.kill((self._hub if can_make_hosts() else self.buffer0).pid, signal.SIGCONT)
