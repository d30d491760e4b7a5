"""Real processes for tests. Every wait has a deadline, and every process is ended by its pid."""

import atexit
import functools
import multiprocessing
import os
import pickle
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
from pathlib import Path

DEADLINE = 60


def wait_for(condition, seconds=DEADLINE):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "the condition never came true"
        time.sleep(0.001)


def is_stopped(pid):
    with open(f"/proc/{pid}/stat") as file:
        return file.read().rpartition(")")[2].split()[0] == "T"


def wait_channel(pid):
    """The name of the kernel function in which it sleeps."""
    return Path(f"/proc/{pid}/wchan").read_text()


def is_asleep_on_a_futex(pid):
    return "futex" in wait_channel(pid)


def shared_integers(count):
    """With no lock, so that a killed process cannot block the test."""
    return multiprocessing.RawArray("q", count)


@functools.cache
def warm_python():
    """The path of a `python` that starts at once, with TorchRL imported; see warm_python.py.

    It is for any program whose imports and pid are not the subject.
    """
    folder, script = Path(tempfile.mkdtemp()), Path(__file__).with_name("warm_python.py")
    executable, address = folder / "python", str(folder / "socket")
    command = shlex.join([sys.executable, "-IS", str(script), "command", address])
    executable.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    executable.chmod(0o700)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        server = subprocess.Popen(
            [sys.executable, script, "server", str(listener.fileno()), executable],
            env=os.environ | {"PYTHONPATH": ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )

    @atexit.register
    def end():
        with server:
            server.kill()
        shutil.rmtree(folder)

    return str(executable)


def _report(pipe, function, args):
    os.nice(5)  # busy children would leave their test little time to kill and check them
    try:
        outcome = True, function(*args)
    except BaseException as error:
        traceback.print_exc()
        outcome = False, error
    pipe.send_bytes(pickle.dumps(outcome))


class Child:
    def __init__(self, function, args, method):
        context = multiprocessing.get_context(method)
        self._pipe, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=_report, args=(theirs, function, args))
        self.process.start()
        self.pid = self.process.pid
        theirs.close()

    def result(self):
        """What the function returned or raised."""
        assert self._pipe.poll(DEADLINE), "the child hangs"
        returned, value = pickle.loads(self._pipe.recv_bytes())
        self.process.join(DEADLINE)
        if not returned:
            raise value
        return value

    def pause(self):
        os.kill(self.pid, signal.SIGSTOP)
        wait_for(lambda: not self.process.is_alive() or is_stopped(self.pid))

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.join(DEADLINE)


class Processes:
    def __init__(self):
        self._started = []

    def start(self, function, *args, method="fork"):
        self._started.append(Child(function, args, method))
        return self._started[-1]

    def call(self, function, *args, method="fork"):
        return self.start(function, *args, method=method).result()

    def program(self, source, *args, wrapper=(), env=None, warm=False):
        """A separate Python program, which shares nothing with this one."""
        python = warm_python() if warm else sys.executable
        command = [*wrapper, python, "-c", textwrap.dedent(source), *map(str, args)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self._started.append(subprocess.Popen(command, text=True, env=env, **pipes))
        return self._started[-1]

    def end(self):
        for process in self._started:
            process.kill()
        for process in self._started:
            if isinstance(process, subprocess.Popen):
                process.communicate(timeout=DEADLINE)


def output_of(program):
    out, errors = program.communicate(timeout=2 * DEADLINE)
    assert program.returncode == 0, errors
    return out


def can_unshare(*options):
    return subprocess.run(["unshare", *options, "true"], timeout=DEADLINE).returncode == 0


def innermost(pid):
    """The last of a chain of processes that each started the next."""
    with open(f"/proc/{pid}/task/{pid}/children") as file:
        children = file.read().split()
    return innermost(int(children[0])) if children else pid
