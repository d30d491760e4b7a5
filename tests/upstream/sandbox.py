"""Runs one Python program offline, under a deadline, on the stock storages or on ours."""

import contextlib
import ctypes
import dataclasses
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.offline import run_offline

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
_SET_CHILD_SUBREAPER = 36


@dataclasses.dataclass
class Run:
    status: int | None  # None if the deadline passed
    writers: int  # how many processes wrote rows to a SharedStorage


def run(arguments, folder, log, *, swapped, seconds, variables=None):
    """Ends every process that the program leaves, so the caller must have no other children."""
    # Orphans then become this process's children, even those that left the process group.
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as buffers,
        tempfile.TemporaryDirectory() as temporary,
        open(log, "w") as output,
    ):
        uses = Path(temporary, "uses")
        uses.touch()
        path = [HERE / "startup", ROOT] if swapped else [ROOT]
        environment = {
            **os.environ,
            **(variables or {}),
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "PYTHONHASHSEED": "0",
            "OMP_NUM_THREADS": "1",
            "TMPDIR": temporary,
            "TRL_SHARED_DIR": buffers,
            "UPSTREAM_USES": str(uses),
        }
        try:
            status = run_offline(
                [sys.executable, *arguments],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=seconds,
            ).returncode
        except subprocess.TimeoutExpired:
            status = None
        finally:
            _end_descendants()
        writers = {line for line in uses.read_text().splitlines() if line.startswith("wrote")}
        return Run(status, len(writers))


def _children():
    for stat in (Path("/proc", pid, "stat") for pid in os.listdir("/proc") if pid.isdigit()):
        with contextlib.suppress(OSError):
            if int(stat.read_text().rpartition(")")[2].split()[1]) == os.getpid():
                yield int(stat.parent.name)


def _end_descendants():
    while children := list(_children()):
        for pid in children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
