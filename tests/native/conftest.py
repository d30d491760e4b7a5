import os
import signal
from pathlib import Path

import pytest

from tests.builds import build, copy_project
from tests.processes import DEADLINE, innermost, is_stopped, output_of, wait_for

VICTIM = """
    import os, sys
    sys.path.insert(0, sys.argv[1])
    from tests.ring import draws, values
    from tests.ring.rows import *
    ring = reopen("ring")
    ring.require_schema()
    os.environ["STOP_AT"] = sys.argv[2]
    print(eval(sys.argv[3]))
"""


@pytest.fixture(scope="session")
def stepping_build(tmp_path_factory):
    project = copy_project(tmp_path_factory.mktemp("stepping"))
    build(project, "-include", Path(__file__).parent / "steps.h")
    return project


class Stopped:
    """A program that has stopped itself in the middle of a call."""

    def __init__(self, program):
        self._program = program
        wait_for(lambda: program.poll() is not None or is_stopped(innermost(program.pid)))
        assert program.poll() is None, f"it never reached its step: {output_of(program)}"
        self.pid = innermost(program.pid)

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        self._program.wait(DEADLINE)

    def finish(self):
        os.kill(self.pid, signal.SIGCONT)
        return output_of(self._program).strip()


@pytest.fixture
def stop_at(processes, stepping_build):
    """Evaluates `call` in another program, on the ring named "ring", up to `step`."""

    def start(step, call, wrapper=()):
        program = processes.program(VICTIM, stepping_build, step, call, wrapper=wrapper)
        return Stopped(program)

    return start
