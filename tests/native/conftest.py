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
    exec(sys.argv[4])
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

    def __init__(self, program, is_wrapped):
        self._program, self._is_wrapped = program, is_wrapped
        self._await_stop()

    @property
    def pid(self):
        return innermost(self._program.pid) if self._is_wrapped else self._program.pid

    def _await_stop(self):
        program = self._program
        wait_for(lambda: program.poll() is not None or is_stopped(self.pid))
        assert program.poll() is None, f"it never reached its step: {output_of(program)}"

    def advance(self):
        """Lets it run until it stops again."""
        os.kill(self.pid, signal.SIGCONT)
        self._await_stop()

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        self.wait()

    def wait(self):
        self._program.wait(DEADLINE)

    def finish(self):
        os.kill(self.pid, signal.SIGCONT)
        return output_of(self._program).strip()


@pytest.fixture
def stop_at(processes, stepping_build):
    """A program opens the ring named "ring", runs `setup`, and then `call` up to `step`."""

    def start(step, call, wrapper=(), setup=""):
        program = processes.program(VICTIM, stepping_build, step, call, setup, wrapper=wrapper)
        return Stopped(program, is_wrapped=bool(wrapper))

    return start
