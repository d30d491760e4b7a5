"""However a writer dies, others notice (G3). While it lives, they never take it for dead (G4)."""

import ctypes
import fcntl
import os
import platform
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.processes import DEADLINE, output_of, wait_for
from tests.ring.rows import append, contents, make_ring, read

APPEND = "append(ring, [1, 2, 3])"
QEMU = f"qemu-{platform.machine()}-static"

PTRACE_DETACH, PTRACE_SEIZE, PTRACE_O_TRACEEXIT, PTRACE_EVENT_EXIT = 17, 0x4206, 0x40, 6
SYS_PROCESS_MRELEASE = 448
libc = ctypes.CDLL(None, use_errno=True)


@pytest.fixture
def ring():
    return make_ring(4, name="ring")


def check_only_death_frees_its_slots(ring, writer, kill):
    with pytest.raises(TimeoutError, match=rf"process {writer.pid}\b"):
        append(ring, [4, 5], timeout=0)
    kill()
    append(ring, [4, 5], timeout=0)
    assert contents(ring)[0] == [2, 3, 4, 5]


def call_or_skip(what, function, *arguments):
    if function(*map(ctypes.c_long, arguments)) != 0:
        pytest.skip(f"cannot {what}: {os.strerror(ctypes.get_errno())}")


def kill_and_reap(writer):
    """As earlyoom kills. A tracer holds it at its exit, so its memory surely goes first."""

    def is_exiting():
        return os.waitpid(writer.pid, os.WNOHANG)[1] >> 16 == PTRACE_EVENT_EXIT

    pidfd = os.pidfd_open(writer.pid)
    call_or_skip("trace", libc.ptrace, PTRACE_SEIZE, writer.pid, 0, PTRACE_O_TRACEEXIT)
    os.kill(writer.pid, signal.SIGKILL)
    wait_for(is_exiting)
    try:
        call_or_skip("reap", libc.syscall, SYS_PROCESS_MRELEASE, pidfd, 0)
    finally:
        os.close(pidfd)
        libc.ptrace(PTRACE_DETACH, writer.pid, None, None)
    writer.wait()


def test_writer_whose_memory_is_reaped(ring, stop_at):
    writer = stop_at("copying", APPEND)
    check_only_death_frees_its_slots(ring, writer, lambda: kill_and_reap(writer))


@pytest.mark.skipif(not shutil.which(QEMU), reason="qemu-user-static is not installed")
@pytest.mark.slow
def test_writer_under_qemu(ring, stop_at):
    writer = stop_at("copying", APPEND, wrapper=[QEMU])
    check_only_death_frees_its_slots(ring, writer, writer.kill)


# The mutex is left unmarked, so only the token can tell. The child lives until its input closes.
FORK = """
os.environ["LEAVE_UNMARKED"] = "1"
ring.restart()  # takes a token
ready = os.pipe()
if os.fork() == 0:
    os.write(ready[1], b"x")
    os.read(0, 1)
    os._exit(0)
os.read(ready[0], 1)
"""


def test_writer_whose_forked_child_lives_on(ring, stop_at):
    writer = stop_at("copying", APPEND, setup=FORK)
    check_only_death_frees_its_slots(ring, writer, writer.kill)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's mark is read")
def test_mark_frees_the_journal_before_the_tokens_lock_has_gone(ring, stop_at):
    writer = stop_at("copying", APPEND)
    with open(ring.segment.path / "control") as control:

        def kill_and_keep_every_token_locked():
            writer.kill()
            fcntl.lockf(control, fcntl.LOCK_SH)

        check_only_death_frees_its_slots(ring, writer, kill_and_keep_every_token_locked)


def test_writer_in_another_thread_of_the_handle_is_alive():
    """A descriptor cannot see its own lock. Large rows are copied without the GIL."""
    ring = make_ring(2, words=100_000)

    def write(first):
        for row in range(first, first + 200):
            append(ring, [row], timeout=DEADLINE)
            read(ring, [0])

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, [1000, 2000, 3000], timeout=DEADLINE))
    assert ring.state().written == 600


LOADED_TWICE = """
    import importlib.util, os, signal
    from trl_shared._native import core
    importlib.util.module_from_spec(importlib.util.spec_from_file_location("core", core.__file__))
    signal.alarm(10)
    if os.fork():
        os.wait()
"""


def test_process_that_loaded_the_extension_under_two_names_can_fork(processes):
    output_of(processes.program(LOADED_TWICE))
