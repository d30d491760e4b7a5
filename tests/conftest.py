import gc
import multiprocessing.resource_tracker
import multiprocessing.spawn
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.offline import can_go_offline, run_offline
from tests.processes import Processes, warm_python

ROOT = Path(__file__).parent.parent

# Each program that a test starts would compile the package anew, and let its idle threads spin.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_WAIT_POLICY="passive")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of the tests that run again on another route, those that start processes are slow."""
    for item in items:
        if hasattr(item.cls, "module") and "processes" in item.fixturenames:
            item.add_marker("slow")


def pytest_collection_finish():
    """A full collection would otherwise walk all of torch's objects, in every forked child too."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """TorchRL's wheel is built for one torch. With others, its prioritized samplers are missing."""
    try:
        return (yield)
    except (AssertionError, RuntimeError) as error:
        is_stocks = "SumSegmentTreeFp32 is not available" in str(error)
        if is_stocks and "torchrl._torchrl" not in sys.modules:
            item.add_marker("skip")  # for fixtures that check what the test did
            pytest.skip("needs TorchRL's C++ extension, which does not load with this torch")
        raise


@pytest.fixture(autouse=True)
def shared_dir(monkeypatch):
    """Keeps each test's buffers apart from all others, and in memory."""
    path = Path(tempfile.mkdtemp(prefix="test-", dir="/dev/shm"))
    monkeypatch.setenv("TRL_SHARED_DIR", str(path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("TRL_SHARED_TOKEN", "the tests' token")
    yield path
    shutil.rmtree(path, ignore_errors=True)


@pytest.fixture
def processes():
    started = Processes()
    yield started
    started.end()


@pytest.fixture
def warm_spawn():
    """Spawned children still inherit nothing and unpickle everything, but have TorchRL imported."""
    before = multiprocessing.spawn.get_executable()
    multiprocessing.resource_tracker.ensure_running()  # it outlives the test and the fork server
    multiprocessing.set_executable(warm_python())
    yield
    multiprocessing.set_executable(before)


@pytest.fixture
def run_with_ray():
    """`subprocess.run` for a program that starts Ray."""
    pytest.importorskip("ray")
    if not can_go_offline():
        pytest.skip("Ray starts only in a network namespace, and none can be made")
    return run_offline
