import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.processes import Processes

ROOT = Path(__file__).parent.parent

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def shared_dir(monkeypatch):
    """Keeps each test's buffers apart from all others, and in memory."""
    path = Path(tempfile.mkdtemp(prefix="test-", dir="/dev/shm"))
    monkeypatch.setenv("TRL_SHARED_DIR", str(path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    yield path
    shutil.rmtree(path, ignore_errors=True)


@pytest.fixture
def processes():
    started = Processes()
    yield started
    started.end()
