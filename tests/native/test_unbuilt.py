"""Python that is started in a clone finds the clone's package first."""

import shutil
import subprocess
import sys

from tests.conftest import ROOT
from tests.processes import DEADLINE


def test_clone_with_no_extension_says_how_to_build_it(tmp_path):
    unbuilt = shutil.ignore_patterns("*.so", "*.[ch]", "__pycache__")
    shutil.copytree(ROOT / "trl_shared", tmp_path / "trl_shared", ignore=unbuilt)
    command = [sys.executable, "-c", "from trl_shared import unlink"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=DEADLINE)
    last = done.stderr.splitlines()[-1]
    assert last.startswith(f"ImportError: trl_shared was imported from {str(tmp_path)!r}")
    assert "pip install --editable ." in last
