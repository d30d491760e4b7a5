import secrets
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.processes import Processes

ROOT = Path(__file__).parent.parent

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """TorchRL's wheel is built for one torch. With others, its prioritized samplers are missing."""
    try:
        return (yield)
    except (AssertionError, RuntimeError) as error:
        is_stocks = "SumSegmentTreeFp32 is not available" in str(error)
        if is_stocks and "torchrl._torchrl" not in sys.modules:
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
def ray_settings(monkeypatch):
    """Keeps Ray on loopback, with its files in a folder whose path is short enough for sockets."""
    pytest.importorskip("ray")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Left to itself, some releases of Ray give the head a token that the other nodes lack.
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(16))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        yield
