import contextlib
import functools
import subprocess
import sys
from pathlib import Path

import pytest

import trl_shared
from tests.processes import DEADLINE

COMMAND = Path(sys.executable).with_name("trl-shared")

connect = functools.partial(trl_shared.rpc.connect, transport="network")


class Served:
    """`trl-shared serve`, in a process of its own."""

    def __init__(self, name, *options):
        self._command, self.address = [COMMAND, "serve", *options, name], "0"
        self.start()

    def start(self):
        self.process = subprocess.Popen([*self._command, self.address], stdout=subprocess.PIPE)
        with self.process.stdout as output:
            self.address = output.readline().split()[-1].decode()

    def kill(self):
        self.process.kill()
        self.process.wait(DEADLINE)


@pytest.fixture
def command():
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            stack.callback((served := Served(*arguments)).kill)
            return served

        yield start


@pytest.fixture
def serve():
    """In this process, on a free port of loopback unless told otherwise."""
    with contextlib.ExitStack() as stack:

        def start(rb=None, address=0, **options):
            rb = trl_shared.SharedReplayBuffer(1000) if rb is None else rb
            return stack.enter_context(trl_shared.rpc.serve(rb, address, **options))

        yield start
