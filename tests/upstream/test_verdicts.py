"""What `make upstream` counts as a pass. These tests need no checkout."""

import subprocess
import sys

import pytest

from tests.offline import can_go_offline
from tests.upstream import report, scripts
from tests.upstream.scripts import Script

CHILD_WRITES = """
import multiprocessing

ROWS = 5

def write():
    import torch
    from torchrl.data import ReplayBuffer
    from torchrl.data.replay_buffers.storages import LazyMemmapStorage

    rb = ReplayBuffer(storage=LazyMemmapStorage(10))
    rb.extend(torch.arange(ROWS))
    print(type(rb.storage).__name__, len(rb))

if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=write).start()
"""


@pytest.fixture
def run_swapped(tmp_path):
    """Runs from a new process, as a run ends all of its caller's children."""
    if not can_go_offline():
        pytest.skip("no network namespace can be made")

    def run(source, **changes):
        (tmp_path / "script.py").write_text(source)
        program = (
            "from pathlib import PosixPath; from tests.upstream.scripts import *;"
            f"print(run({Script('script.py', **changes)!r}, {tmp_path!r}, {log!r}, True))"
        )
        command = [sys.executable, "-c", program]
        return subprocess.check_output(command, text=True).strip(), log.read_text()

    log = tmp_path / "log"
    return run


@pytest.mark.slow
def test_swap_and_shrinking_reach_a_spawned_child(run_swapped):
    failure, output = run_swapped(CHILD_WRITES, constants={"ROWS": 3})
    assert not failure
    assert "SharedStorage 3" in output


def test_script_that_writes_nothing_fails(run_swapped):
    assert run_swapped("pass")[0] == "0 processes wrote to a SharedStorage, not 1"


def test_script_that_cannot_be_shrunk_is_refused():
    with pytest.raises(LookupError, match="does not assign frames"):
        scripts.shrink("steps = 1000", Script("script.py", constants={"frames": 1}))


@pytest.mark.parametrize(
    ("name", "stock", "ours", "is_accepted"),
    [
        ("td3", "", "", True),
        ("td3", "", "KeyError", False),
        ("td3", "KeyError", "KeyError", True),
        ("dreamer", "KeyError", "KeyError", False),
    ],
)
def test_scripts_failure_is_accepted_only_with_a_cause(name, stock, ours, is_accepted):
    assert (not report.on_scripts({name: (stock, ours)})) == is_accepted


def test_case_that_is_missing_on_ours_is_a_problem():
    stock = {"test_add#1": {"case": "test_add#1", "outcome": "passed"}}
    assert report.on_tests({"test_file": (stock, {})}) == ["test_add#1: not collected"]
